from ipaddress import ip_address

from pydantic import Field

from kthena import Label, Plugin, Pod, PodContext, hookimpl
from plugins_builtin.routing.config import DEFAULT_PORT, Port


class RequestDrain(Plugin):
    """Holds a planned stop until the engine's metrics show no running or waiting request."""

    port: Port = DEFAULT_PORT
    """Where the pod serves `/metrics`."""
    timeout_seconds: float = Field(default=300, gt=0, allow_inf_nan=False)
    """How long a pod may be held, after the route's drain time."""
    metric: str | None = Field(default=None, max_length=253, pattern="^[a-zA-Z_:][a-zA-Z0-9_:]*$")
    """A gauge of the requests in flight, for an engine other than vLLM, SGLang and llama.cpp."""

    def drain_limit(self) -> float:
        return self.timeout_seconds

    @hookimpl
    async def on_pod_drain(self, pod: Pod, ctx: PodContext) -> None:
        # aiohttp is slow to import, and the offline commands never get here.
        from plugins_builtin.request_drain.polling import wait_until_idle

        if not (ctx.is_entry or pod["metadata"]["labels"].get(Label.TAKES_REQUESTS) == "true"):
            return
        if not (address := pod["status"].get("podIP")):
            raise ConnectionError("the pod has no IP address")
        await wait_until_idle(ip_address(address), self.port, self.metric)
