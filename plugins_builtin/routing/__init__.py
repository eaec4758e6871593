"""What `gateway-route`, `model-route` and `endpoint-picker` share."""
