"""A blocking client for the sandbox's API server, for tests and demos."""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from kthena.client.client import ApiError, Client
from kthena.client.credentials import Credentials
from kthena.k8s.kinds import Kind
from kthena.k8s.objects import Object

log = logging.getLogger(__name__)
_T = TypeVar("_T")


class Api:
    """Objects are plain JSON. A refusal raises `ApiError`."""

    def __init__(self, kubeconfig: Path) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="sandbox", daemon=True)
        self._thread.start()
        self._kinds: dict[tuple[str, str], Kind] = {}
        self.client = Client(Credentials(str(kubeconfig)))
        self.run(self.client.__aenter__())

    def spawn(self, work: Coroutine[Any, Any, _T]) -> Future[_T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def run(self, work: Coroutine[Any, Any, _T]) -> _T:
        return self.spawn(work).result()

    def close(self) -> None:
        async def shut_down() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            await self.client.__aexit__()

        self.run(shut_down())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def kind_of(self, obj: Object) -> Kind:
        key = (obj["apiVersion"], obj["kind"])
        if key not in self._kinds:
            path = f"/apis/{key[0]}" if "/" in key[0] else f"/api/{key[0]}"
            for resource in self.run(self.client.request("GET", path))["resources"]:
                if "/" not in resource["name"]:
                    self._kinds[key[0], resource["kind"]] = Kind(
                        key[0], resource["kind"], resource["name"], resource["namespaced"]
                    )
        if key not in self._kinds:
            raise LookupError(f"the sandbox does not serve {key[1]} in {key[0]}")
        return self._kinds[key]

    def get(self, kind: Kind, name: str, namespace: str = "default") -> Object | None:
        return self.run(self.client.get(kind, namespace, name))

    def list(
        self, kind: Kind, namespace: str | None = "default", labels: Mapping[str, str] | None = None
    ) -> list[Object]:
        selector = ",".join(f"{key}={value}" for key, value in (labels or {}).items())
        return self.run(self.client.list(kind, namespace, {"labelSelector": selector}))

    def create(self, obj: Object, namespace: str = "default") -> Object:
        return self.run(self.client.create(self.kind_of(obj), obj["metadata"].get("namespace", namespace), obj))

    def apply(self, obj: Object, namespace: str = "default") -> Object:
        """Creates the object, or makes it match, by server-side apply."""
        path = self.kind_of(obj).path(obj["metadata"].get("namespace", namespace), obj["metadata"]["name"])
        params = {"fieldManager": "sandbox", "force": "true", "fieldValidation": "Strict"}
        return self.run(self.client.request("PATCH", path, obj, params, "application/apply-patch+yaml"))

    def patch(self, kind: Kind, name: str, patch: Any, namespace: str = "default", subresource: str = "") -> Object:
        """A merge patch, or a JSON patch when given a list."""
        return self.run(self.client.patch(kind, namespace, name, patch, subresource))

    def delete(self, kind: Kind, name: str, namespace: str = "default", **options: Any) -> None:
        """`options` are those of `DeleteOptions`, such as `propagationPolicy`."""
        self.run(self.client.delete(kind, namespace, name, **options))


def wait_for(
    condition: Callable[[], _T | None], what: str = "the condition", timeout: float = 30, every: float = 0.02
) -> _T:
    """Polls until the condition gives something true, and returns that."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what}")
        time.sleep(every)
    return result


async def insist(request: Callable[[], Awaitable[object]]) -> None:
    """Repeats a request until the API server has given its last word on it."""
    while True:
        try:
            await request()
            return
        except ApiError as error:
            if not error.outcome_unknown and error.status not in (403, 429):
                log.debug("the sandbox gives up on a request: %s", error)
                return
            await asyncio.sleep(0.5)
