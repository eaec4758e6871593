"""The validating webhook. It makes the same call as `kthena validate`, with the cluster in the place of the file."""

import asyncio
from dataclasses import dataclass

import orjson
from aiohttp import web

from kthena.api.parsing import without_roles
from kthena.api.problems import Problem
from kthena.api.validation import restart_problems
from kthena.controller.caches import Caches, NotSynced
from kthena.controller.world import CachedWorld
from kthena.k8s.objects import Object, without_nulls
from kthena.offline.render import check_fully
from kthena.plugins.cluster import ANY_SCHEMA, Read, UnreadableError
from kthena.plugins.registry import Registry

# Something that the chain reads may have been applied a moment ago, from the same file.
_CACHE_LAG_SECONDS = 0.3


class _Surroundings(CachedWorld):
    """Other people's objects. As offline, every kind counts as served: a missing CRD is a condition, not a refusal."""

    was_read = False
    unreadable = ""

    def objects(self, read: Read) -> list[Object]:
        self.was_read = self.was_read or not read.owned
        try:
            return [] if read.owned else super().objects(read)
        except UnreadableError as error:
            self.unreadable = str(error)
            raise

    def schema(self, read: Read) -> Object | None:
        return ANY_SCHEMA

    def version(self, read: Read) -> object:
        return None


@dataclass
class Webhook:
    caches: Caches
    registry: Registry
    controller_namespace: str
    timeout: float

    async def handle(self, request: web.Request) -> web.Response:
        if request.content_type != "application/json":
            raise web.HTTPBadRequest(text="expected application/json\n")
        try:
            review = orjson.loads(await request.read())["request"]
            uid, new, old = review["uid"], without_nulls(review["object"]), without_nulls(review.get("oldObject"))
            key = new["metadata"]["namespace"], new["metadata"]["name"]
        except (ValueError, KeyError, TypeError):
            raise web.HTTPBadRequest(text="expected an AdmissionReview of a ModelServing\n") from None
        surroundings = _Surroundings(self.caches, key, "", self.controller_namespace)
        if old and old.get("spec") == new.get("spec"):
            # A spec that has gone bad must not block a stop, a pause, or the removal of a finalizer.
            before, after = (list(restart_problems(without_roles(each))) for each in (old, new))
            problems = [problem for problem in after if problem not in before]
        else:
            async with asyncio.timeout(self.timeout):
                problems = await self._problems(new, surroundings)
        # Our own missing permission is no fault of the manifest's.
        warnings = [
            str(each) for each in problems if surroundings.unreadable and surroundings.unreadable in each.message
        ]
        problems = [each for each in problems if str(each) not in warnings]
        response: Object = {"uid": uid, "allowed": not problems, "warnings": warnings}
        if problems:
            response["status"] = {"code": 422, "message": "; ".join(map(str, problems))}
        answer = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
        return web.Response(body=orjson.dumps(answer), content_type="application/json")

    async def _problems(self, manifest: Object, surroundings: _Surroundings) -> list[Problem]:
        waited = False
        while True:
            try:
                problems = check_fully(manifest, self.registry, surroundings)
            except NotSynced as waiting:
                await self.caches.settled(waiting.watch)
                continue
            if waited or not (problems and surroundings.was_read):
                return problems
            await asyncio.sleep(_CACHE_LAG_SECONDS)
            waited = True
