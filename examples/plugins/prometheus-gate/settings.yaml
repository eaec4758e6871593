prometheus-gate:
  settings:
    url: https://prometheus.example.com
    # token: {fromFile: /etc/kthena/secrets/prometheus-token}
