service-registry:
  settings:
    url: https://registry.example.com/endpoints
    # token: {fromFile: /etc/kthena/secrets/registry-token}
