"""The validating webhook. It makes the same call as `kthena validate`, with the cluster in the place of the file."""

import asyncio
from dataclasses import dataclass, field

import orjson
from aiohttp import web

from kthena.api.parsing import without_roles
from kthena.api.problems import Problem, one_line
from kthena.api.validation import annotation_problems
from kthena.client.client import ApiError, Client
from kthena.client.shares import Shares
from kthena.controller.caches import name_selector
from kthena.controller.threads import in_thread
from kthena.k8s.nesting import load_cut, pack_cut
from kthena.k8s.objects import Object, without_nulls
from kthena.offline import render as preview
from kthena.plugins.cluster import ANY_SCHEMA, KindUnavailableError, Read
from kthena.plugins.registry import Registry

_REVIEWS_AT_ONCE = 2
# The API server drops a warning that has a control character. Past 4,096 characters in all, it cuts each to 256 and
# drops the rest.
_MAX_WARNINGS, _MAX_WARNING = 16, 256


class _Surroundings:
    """Other people's objects, for one review on its thread.

    They come from the server and not from a cache, since they may have been applied a moment ago, from the same file.
    As offline, every kind counts as served: a missing CRD is a condition, not a refusal.
    """

    def __init__(self, client: Client, controller_namespace: str) -> None:
        self._client, self._loop, self.controller_namespace = client, asyncio.get_running_loop(), controller_namespace
        self._found: dict[Read, list[bytes]] = {}
        self.unreadable = ""

    def objects(self, read: Read) -> list[Object]:
        if read.owned or read.name == "":
            return []
        if read not in self._found:
            self._found[read] = asyncio.run_coroutine_threadsafe(self._fetch(read), self._loop).result()
        return list(map(orjson.loads, self._found[read]))

    async def _fetch(self, read: Read) -> list[bytes]:
        params = {"fieldSelector": name_selector(read.name)} if read.name else {}
        try:
            return list(map(pack_cut, await self._client.list(read.kind, read.namespace, params)))
        except ApiError as error:
            if error.status == 404:
                return []
            self.unreadable = f"cannot read {read.kind.resource}: {error}"
            raise KindUnavailableError(self.unreadable) from None

    def schema(self, read: Read) -> Object | None:
        return ANY_SCHEMA

    def version(self, read: Read) -> object:
        return None


@dataclass
class Webhook:
    client: Client
    registry: Registry
    controller_namespace: str
    timeout: float
    _shares: Shares = field(default_factory=lambda: Shares(_REVIEWS_AT_ONCE))
    _reviews: set[asyncio.Task[list[Problem]]] = field(default_factory=set)

    async def handle(self, request: web.Request) -> web.Response:
        if request.content_type != "application/json":
            raise web.HTTPBadRequest(text="expected application/json\n")
        try:
            review = load_cut(await request.read())["request"]
            uid, new, old = review["uid"], _read(review["object"]), _read(review.get("oldObject") or {})
            namespace, _ = new["metadata"]["namespace"], new["metadata"]["name"]
        except (ValueError, KeyError, TypeError):
            raise web.HTTPBadRequest(text="expected an AdmissionReview of a ModelServing\n") from None
        surroundings = _Surroundings(self.client, self.controller_namespace)
        if old and old.get("spec") == new.get("spec"):
            # A spec that has gone bad must not block a stop, a pause, or the removal of a finalizer.
            before, after = (list(annotation_problems(without_roles(each))) for each in (old, new))
            problems = [problem for problem in after if problem not in before]
        else:
            problems = await self._problems(namespace, new, surroundings)
        # Our own missing permission is no fault of the manifest's.
        unreadable = surroundings.unreadable
        warnings = [each for each in problems if each.warning or (unreadable and unreadable in each.message)]
        problems = [each for each in problems if each not in warnings]
        shown = [one_line(str(each), _MAX_WARNING) for each in warnings[:_MAX_WARNINGS]]
        response: Object = {"uid": uid, "allowed": not problems, "warnings": shown}
        if problems:
            response["status"] = {"code": 422, "message": "; ".join(map(str, problems))}
        answer = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
        return web.Response(body=orjson.dumps(answer), content_type="application/json")

    async def _problems(self, namespace: str, manifest: Object, surroundings: _Surroundings) -> list[Problem]:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self.timeout

        def check() -> list[Problem]:
            arguments = manifest, self.registry, surroundings
            return preview.check_fully(*arguments) or preview.warnings(*arguments)

        async def review() -> list[Problem]:
            async with asyncio.timeout_at(deadline) as limit, self._shares.slot(namespace):
                # A thread cannot be stopped, so it keeps its slot until it ends.
                limit.reschedule(None)
                return await asyncio.wrap_future(in_thread(check, "review"))

        self._reviews.add(task := asyncio.create_task(review()))
        task.add_done_callback(self._reviews.discard)
        async with asyncio.timeout_at(deadline):
            return await asyncio.shield(task)


def _read(obj: Object) -> Object:
    """Cut first, since a deep one would overflow the stack."""
    readable: Object = without_nulls(orjson.loads(pack_cut(obj)))
    return readable
