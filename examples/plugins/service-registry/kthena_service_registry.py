"""Each hook may run more than once, so each request is safe to repeat.

An entry is keyed by the pod's uid. A replacement has the same name, and a late removal must not take its entry.
"""

import json
import time
from collections.abc import Iterator
from contextlib import closing
from http.client import HTTPConnection, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from pydantic import Field, HttpUrl, SecretStr, field_validator

from kthena import ConfigModel, Label, Plugin, Pod, Problem, hookimpl

RETRY_SECONDS = 30


class ServiceRegistry(Plugin):
    """Keeps an outside service's list of the pods that take requests."""

    listed_once = "a pod has one entry in the registry"

    port: int = Field(default=8000, ge=1, le=65535)
    """The port that is registered."""
    settle_seconds: float = Field(default=10, ge=0, le=300)
    """How long a pod runs on after it is deregistered, so that the registry's clients can notice."""

    class Settings(ConfigModel):
        url: HttpUrl | None = None
        """The collection. A pod's entry is at `URL/UID`."""
        token: SecretStr | None = None
        """Sent as a bearer token."""
        timeout_seconds: float = Field(default=10, gt=0)
        """How long the server may stay silent."""

        @field_validator("token")
        @classmethod
        def _fits_a_header(cls, token: SecretStr | None) -> SecretStr | None:
            # http.client would refuse it too, but quoting it in an error that ends up in the ModelServing's status.
            if token is not None and not all("!" <= letter <= "~" for letter in token.get_secret_value()):
                raise ValueError("must be printable ASCII with no spaces")
            return token

    def drain_limit(self) -> float:
        return self.settle_seconds + RETRY_SECONDS

    @hookimpl
    def validate_spec(self) -> Iterator[Problem]:
        if self.settings.url is None:
            yield Problem("", "the operator has not given this plugin a url in --plugin-settings")

    @hookimpl
    def on_pod_ready(self, pod: Pod) -> None:
        if _takes_requests(pod):
            metadata = pod["metadata"]
            entry = {"namespace": metadata["namespace"], "service": metadata["labels"][Label.NAME]}
            entry |= {"role": metadata["labels"][Label.ROLE], "address": pod["status"]["podIP"], "port": self.port}
            self._send("PUT", pod, entry)

    @hookimpl
    def on_pod_drain(self, pod: Pod) -> None:
        if _takes_requests(pod):
            self._send("DELETE", pod)
            time.sleep(self.settle_seconds)

    @hookimpl
    def on_pod_removed(self, pod: Pod) -> None:
        # A pod that failed or was evicted had no drain.
        if _takes_requests(pod):
            self._send("DELETE", pod)

    def _send(self, method: str, pod: Pod, entry: dict[str, Any] | None = None) -> None:
        settings: ServiceRegistry.Settings = self.settings
        if settings.url is None:
            raise LookupError("the operator has given no url")
        url, headers = urlsplit(str(settings.url)), {"Content-Type": "application/json"}
        if settings.token:
            headers["Authorization"] = f"Bearer {settings.token.get_secret_value()}"
        # http.client follows no redirect, so the token goes to this server only.
        connect = HTTPSConnection if url.scheme == "https" else HTTPConnection
        server = connect(url.hostname or "", url.port or connect.default_port, timeout=settings.timeout_seconds)
        with closing(server):
            path = f"{url.path.rstrip('/')}/{pod['metadata']['uid']}"
            server.request(method, path, json.dumps(entry) if entry else None, headers)
            with server.getresponse() as answer:
                status = answer.status
        if not (200 <= status < 300 or (method, status) == ("DELETE", 404)):
            raise ConnectionError(f"the registry gave status {status} to a {method}")


def _takes_requests(pod: Pod) -> bool:
    labels = pod["metadata"]["labels"]
    return "true" in (labels.get(Label.ENTRY), labels.get(Label.TAKES_REQUESTS))
