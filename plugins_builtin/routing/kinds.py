"""The Gateway API's kinds."""

from kthena import Kind

SERVICE = Kind("v1", "Service", "services")
HTTP_ROUTE = Kind("gateway.networking.k8s.io/v1", "HTTPRoute", "httproutes")
GATEWAY = Kind("gateway.networking.k8s.io/v1", "Gateway", "gateways")
