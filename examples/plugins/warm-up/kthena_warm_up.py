"""The request leaves from the controller, which can reach places that a ModelServing's author cannot.

So the author chooses only the port, the path and the body. The address is always the pod's own: no URL is built,
and `http.client` follows no redirect and uses no proxy.
"""

import json
from collections.abc import Iterator
from contextlib import closing
from http.client import HTTPConnection
from ipaddress import ip_address
from typing import Any

from pydantic import Field

from kthena import Context, InvalidSpecError, Plugin, Pod, PodContext, Problem, hookimpl

HOST_NETWORK = "warm-up sends nothing to a pod with hostNetwork, whose address is its node's"
# Far more than a short completion, and a limit on what a pod can make the controller hold.
MAX_ANSWER_BYTES = 1024 * 1024


class WarmUp(Plugin):
    """Sends each entry pod its first requests, so that no user waits for kernels to compile."""

    port: int = Field(default=8000, ge=1, le=65535)
    """The engine's port."""
    path: str = Field(default="/v1/completions", pattern="^/[!-~]*$")
    """Where the request is posted."""
    body: dict[str, Any] = {"prompt": "Hello", "max_tokens": 8}
    """The request's JSON."""
    requests: int = Field(default=1, ge=1, le=20)
    """How many to send, one after the other."""
    timeout_seconds: float = Field(default=50, gt=0, le=600)
    """How long the engine may stay silent. The controller's --hook-timeout limits all the requests together."""

    @hookimpl
    def validate_spec(self, ctx: Context) -> Iterator[Problem]:
        if ctx.scope.target == "Worker":
            yield Problem("scope.target", "only entry pods are warmed up, as workers serve no requests")
        for index, role in enumerate(ctx.model_serving.spec.template.roles):
            if ctx.scope.covers(role.name) and role.entry_template.spec.get("hostNetwork"):
                yield Problem(f"spec.template.roles[{index}].entryTemplate.spec.hostNetwork", HOST_NETWORK)

    @hookimpl
    def on_pod_ready(self, pod: Pod, ctx: PodContext) -> None:
        if not ctx.is_entry:
            return
        # Checked again on the real pod: an older revision, another plugin or a webhook may have set it.
        if pod["spec"].get("hostNetwork"):
            raise InvalidSpecError(HOST_NETWORK)
        address = str(ip_address(pod["status"]["podIP"]))
        for _ in range(self.requests):
            self._post(address)

    def _post(self, address: str) -> None:
        with closing(HTTPConnection(address, self.port, timeout=self.timeout_seconds)) as connection:
            connection.request("POST", self.path, json.dumps(self.body), {"Content-Type": "application/json"})
            with connection.getresponse() as answer:
                # A streaming engine gives up on a request whose client has left.
                answer.read(MAX_ANSWER_BYTES)
        if not 200 <= answer.status < 300:
            raise ConnectionError(f"POST {self.path} on port {self.port} gave status {answer.status}")
