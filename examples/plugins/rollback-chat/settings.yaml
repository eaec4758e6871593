rollback-chat:
  settings:
    # Whoever has the URL can post, so a real one belongs in a Secret: {fromFile: /etc/kthena/secrets/chat-webhook}
    url: https://chat.example.com/hooks/replace-me
