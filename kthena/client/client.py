"""Requests to the API server, as plain JSON."""

import asyncio
import random
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import lru_cache, partial
from typing import Any, Self
from urllib.parse import quote, urlencode

import aiohttp
import orjson
from yarl import URL

from kthena.client.clock import ServerClock
from kthena.client.credentials import Access, Credentials, CredentialsError
from kthena.client.go_json import go_json
from kthena.client.shares import Shares
from kthena.client.throttle import Throttle
from kthena.k8s.kinds import CONTROLLER_REVISION, POD, Kind
from kthena.k8s.nesting import load_cut
from kthena.k8s.objects import Object

# Enough to keep an API server busy, and a small share of the 200 writes that it takes at once by default.
MAX_IN_FLIGHT = 32
PAGE_SIZE = 500
# The server gives up on a request after 60 s, so after this one a write can no longer land.
REQUEST_SECONDS = 65
# The server sends most watches a bookmark every minute. One that is quiet for longer may be dead, and is opened again.
WATCH_SILENCE_SECONDS = 90.0
_TIMEOUT = aiohttp.ClientTimeout(total=REQUEST_SECONDS, sock_connect=10)
UNREACHABLE = "Unreachable"
"""The reason of an `ApiError` when no connection could be made."""
_MAX_THROTTLED_TRIES = 8
# A path's namespace, and its end as far as the resource.
_SCOPE = re.compile(r"/namespaces/([^/]+)/[^/]+")
_STRICT = {"fieldValidation": "Strict", "fieldManager": "kthena"}
_PRUNING = _STRICT | {"fieldValidation": "Ignore"}
# An aggregated API may know only the second.
_METADATA = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json"

Params = Mapping[str, str]


class ApiError(Exception):
    """A refusal, or with `status` 0 a request that got no answer."""

    def __init__(self, status: int, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.status, self.reason = status, reason

    @property
    def outcome_unknown(self) -> bool:
        """A write that failed like this may have been applied."""
        return self.status == 0 or self.status >= 500


class Client:
    def __init__(self, credentials: Credentials, *, max_in_flight: int = MAX_IN_FLIGHT) -> None:
        self.credentials = credentials
        self.on_response: Callable[[str, int], None] = lambda method, status: None
        self.before_request: Callable[[str], Any] | None = None
        """Awaited with the method just before each request is sent. It may wait, or raise `ApiError`."""
        self.clock = ServerClock()
        self.throttle = Throttle()
        self._shares = Shares(max_in_flight)

    async def __aenter__(self) -> Self:
        await self.credentials.access()
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=60)
        self._session = aiohttp.ClientSession(
            connector=connector, headers={"User-Agent": "kthena"}, cookie_jar=aiohttp.DummyCookieJar()
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def get(self, kind: Kind, namespace: str | None, name: str) -> Object | None:
        try:
            return await self.request("GET", _path(kind, namespace, name))
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def pages(self, kind: Kind, namespace: str | None, params: Params | None = None) -> AsyncGenerator[Object]:
        """A consistent list, a page at a time. Items get the `apiVersion` and `kind` that lists leave out."""
        get = partial(self.request, "GET", _path(kind, namespace))
        query = {**(params or {}), "limit": str(PAGE_SIZE)}
        page = await get(params=query)
        while token := page["metadata"].get("continue"):
            # The server makes the next page while the caller reads this one. The pause lets the request go out.
            ahead = asyncio.create_task(get(params=query | {"continue": token}))
            try:
                await asyncio.sleep(0)
                yield _with_kind(page, kind)
                page = await ahead
            finally:
                ahead.cancel()
        yield _with_kind(page, kind)

    async def list(self, kind: Kind, namespace: str | None, params: Params | None = None) -> list[Object]:
        return [item async for page in self.pages(kind, namespace, params) for item in page["items"]]

    async def version(self, kind: Kind, namespace: str | None, params: Params | None = None) -> int:
        """The resourceVersion that a list would have now."""
        # Without the label selector: the server would read on until an object matches it.
        query = {key: value for key, value in (params or {}).items() if key != "labelSelector"} | {"limit": "1"}
        return int((await self.request("GET", _path(kind, namespace), params=query))["metadata"]["resourceVersion"])

    async def create(
        self,
        kind: Kind,
        namespace: str | None,
        body: Object,
        *,
        dry_run: bool = False,
        prune: bool = False,
        metadata_only: bool = False,
    ) -> Object:
        """With `prune`, here and in `update`, the server drops unknown fields in place of refusing them."""
        data = orjson.Fragment(go_json(body)) if kind == CONTROLLER_REVISION else body
        params = (_PRUNING if prune else _STRICT) | ({"dryRun": "All"} if dry_run else {})
        return await self.request("POST", _path(kind, namespace), data, params, metadata_only=metadata_only)

    async def update(
        self, kind: Kind, namespace: str | None, body: Object, *, prune: bool = False, metadata_only: bool = False
    ) -> Object:
        path = _path(kind, namespace, body["metadata"]["name"])
        return await self.request("PUT", path, body, _PRUNING if prune else _STRICT, metadata_only=metadata_only)

    async def patch(
        self,
        kind: Kind,
        namespace: str | None,
        name: str,
        patch: Any,
        subresource: str = "",
        *,
        metadata_only: bool = False,
    ) -> Object:
        """A merge patch, or a JSON patch when given a list."""
        path = _path(kind, namespace, name) + (subresource and f"/{subresource}")
        style = "merge-patch" if isinstance(patch, dict) else "json-patch"
        return await self.request(
            "PATCH", path, patch, {"fieldManager": "kthena"}, f"application/{style}+json", metadata_only=metadata_only
        )

    async def delete(
        self,
        kind: Kind,
        namespace: str | None,
        name: str,
        uid: str | None = None,
        *,
        metadata_only: bool = False,
        **options: Any,
    ) -> Object:
        body = {"propagationPolicy": "Background", **options} | ({"preconditions": {"uid": uid}} if uid else {})
        return await self.request("DELETE", _path(kind, namespace, name), body, metadata_only=metadata_only)

    async def request(
        self,
        method: str,
        path: str,
        body: Any = None,
        params: Params | None = None,
        content_type: str = "application/json",
        *,
        metadata_only: bool = False,
    ) -> Object:
        """With `metadata_only` the answer may have nothing else, which saves both sides the rest of its JSON."""
        data = None if body is None else orjson.dumps(body)
        headers = {"Content-Type": content_type, "Accept": _METADATA if metadata_only else "*/*"}
        namespace, _ = _scope(path)
        # Before it takes a slot, or all that had waited out a pause would be sent at once.
        await self.throttle.unpaused()
        async with self._shares.slot(namespace), self._send(method, path, params, _TIMEOUT, data, headers) as response:
            try:
                answer: Object = await _parse(await response.read())
            except orjson.JSONDecodeError:
                raise ApiError(0, "the API server's answer is not JSON") from None
            return answer

    async def watch(self, kind: Kind, namespace: str | None, since: str, params: Params) -> AsyncGenerator[Object]:
        """Events until the watch ends or goes quiet. An error event, such as 410, is raised."""
        query = {"watch": "true", "resourceVersion": since, "allowWatchBookmarks": "true"}
        query |= {"timeoutSeconds": str(random.randint(1800, 3000)), **params}
        timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=WATCH_SILENCE_SECONDS)
        async with self._send("GET", _path(kind, namespace), query, timeout) as response:
            with suppress(aiohttp.SocketTimeoutError):
                # Split here, as one object can outgrow aiohttp's line limit. A line cut short is dropped.
                rest = b""
                async for chunk in response.content.iter_any():
                    *lines, rest = (rest + chunk).split(b"\n")
                    for line in filter(None, lines):
                        try:
                            event = await _parse(line)
                        except orjson.JSONDecodeError:
                            raise ApiError(0, "the watch sent a line that is not JSON") from None
                        if event["type"] == "ERROR":
                            raise ApiError(event["object"].get("code", 500), event["object"].get("message", ""))
                        yield event

    async def log(self, namespace: str, pod: str, params: Params) -> AsyncGenerator[bytes]:
        """A container's log, in pieces that may end anywhere. One that is followed may be quiet for any time."""
        timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=None if "follow" in params else REQUEST_SECONDS)
        async with self._send("GET", f"{_path(POD, namespace, pod)}/log", params, timeout) as response:
            async for chunk in response.content.iter_any():
                yield chunk

    @asynccontextmanager
    async def _send(
        self,
        method: str,
        path: str,
        params: Params | None,
        timeout: aiohttp.ClientTimeout,
        data: bytes | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        _, collection = _scope(path)
        if (message := self.throttle.refusal(method, collection)) is not None:
            raise ApiError(429, message)
        refused: Access | None = None
        try:
            for _try in range(_MAX_THROTTLED_TRIES):
                await self.throttle.turn()
                access = await self.credentials.access(refused=refused)
                if self.before_request is not None:
                    await self.before_request(method)
                sent = {"Accept-Encoding": "identity", **(headers or {})}
                sent |= {"Authorization": access.authorization} if access.authorization else {}
                asked_at = time.monotonic()
                async with self._session.request(
                    method,
                    URL(access.server + path + _query(*(params or {}).items()), encoded=True),
                    data=data,
                    headers=[*sent.items(), *access.impersonation],
                    timeout=timeout,
                    ssl=access.tls,
                    server_hostname=access.server_name,
                    proxy=access.proxy,
                    allow_redirects=False,
                ) as response:
                    self.on_response(method, response.status)
                    self.clock.observe(response.headers.get("Date", ""), asked_at)
                    if response.status < 300:
                        yield response
                        return
                    error = _refusal(response.status, await response.read())
                    if response.status == 401 and refused is None:
                        refused = access
                    elif response.status != 429 or not await self._hold_back(method, collection, response, error):
                        break
            raise error
        except CredentialsError as failure:
            raise ApiError(401, str(failure)) from failure
        except (aiohttp.ClientError, TimeoutError, OSError) as failure:
            self.on_response(method, 0)
            message = f"no answer from the API server: {str(failure) or type(failure).__name__}"
            no_connection = isinstance(failure, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
            raise ApiError(0, message, UNREACHABLE if no_connection else "") from failure

    async def _hold_back(self, method: str, collection: str, response: aiohttp.ClientResponse, error: ApiError) -> bool:
        """Heeds a 429, and says whether to send the request again.

        The server answers its own overload in plain text, before it has looked at the request. A Status comes from
        further in, such as from one namespace's admission webhook, and is no reason for others to wait.
        """
        asked = response.headers.get("Retry-After", "")
        seconds, is_overload = int(asked) if asked.isdecimal() else 1, response.content_type != "application/json"
        if is_overload:
            self.throttle.pause_all(seconds)
        elif method == "GET":
            # The server is still filling its cache of this kind.
            await asyncio.sleep(min(seconds, 2))
        elif asked:
            self.throttle.refuse(method, collection, seconds, str(error))
        return is_overload or method == "GET"


async def _parse(text: bytes) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        # Cutting takes far longer than parsing.
        return await asyncio.to_thread(load_cut, text)


def _with_kind(page: Object, kind: Kind) -> Object:
    items = [{"apiVersion": kind.api_version, "kind": kind.kind, **item} for item in page.get("items") or ()]
    return page | {"items": items}


def _scope(path: str) -> tuple[str, str]:
    """The namespace that a request is for, if any, and the path of its collection."""
    found = _SCOPE.search(path)
    return (found[1], path[: found.end()]) if found else ("", path)


@lru_cache(maxsize=16)
def _query(*params: tuple[str, str]) -> str:
    return f"?{urlencode(params)}" if params else ""


def _path(kind: Kind, namespace: str | None, name: str = "") -> str:
    return kind.path(namespace and quote(namespace, safe=""), quote(name, safe=""))


def _refusal(status: int, body: bytes) -> ApiError:
    try:
        answer = orjson.loads(body)
        return ApiError(status, answer["message"], answer.get("reason", ""))
    except (ValueError, KeyError, TypeError):
        return ApiError(status, f"HTTP {status}: {body[:200].decode(errors='replace').strip()}")
