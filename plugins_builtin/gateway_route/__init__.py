"""The `gateway-route` plugin: a Gateway API HTTPRoute to the ModelServing."""

from plugins_builtin.gateway_route.plugin import GatewayRoute

__all__ = ["GatewayRoute"]
