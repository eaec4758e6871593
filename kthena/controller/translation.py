"""The reconciler for a translated kind: it keeps a ModelServing for each object, and reports back on that object."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from kthena.api.names import MODEL_SERVING
from kthena.client.client import ApiError, Client
from kthena.client.events import Recorder
from kthena.client.informer import Informer
from kthena.client.queue import Result, WorkQueue
from kthena.client.store import State, Store
from kthena.controller.brake import Brake
from kthena.controller.caches import Caches
from kthena.controller.readers import ServingKey
from kthena.controller.threads import in_thread
from kthena.controller.translated import dropped_fields, is_as_wanted, is_orphan, source_status, wanted_serving
from kthena.k8s.objects import Object, controller_of, controller_uid, digest
from kthena.plan.actions import Write
from kthena.plan.status.conditions import listing
from kthena.plugins.instance import HookError
from kthena.plugins.results import Condition
from kthena.plugins.translation import SourceStatus, Translation
from kthena.plugins.translator import BadSourceError, Translator
from kthena.state.objects import ObjectView, view_object

log = logging.getLogger(__name__)

_WORKERS = 4
_REMINDER_SECONDS = 60
_MAX_NOTES = 20
# No more than a status stores, or a stored message would never be recognised.
_MAX_MESSAGE = 4000


@dataclass
class _Memory:
    uid: str
    stored: tuple[str, str] = ("", "")
    """Digests of what was last wanted and of what the server made of it, since a CRD may drop or add fields."""
    said: Condition | None = None
    reported: Sequence[str] = ()
    """The status's fields that came from the ModelServing."""
    spec_brake: Brake = field(default_factory=Brake)
    status_brake: Brake = field(default_factory=Brake)


class TranslationReconciler:
    def __init__(self, client: Client, caches: Caches, translator: Translator, recorder: Recorder) -> None:
        self._client, self._caches, self._translator, self._recorder = client, caches, translator, recorder
        self._queue: WorkQueue[ServingKey] = WorkQueue(self._reconcile, _WORKERS, tenant=lambda key: key[0])
        namespaces: Sequence[str | None] = caches.namespaces or (None,)
        self._stores = {namespace: Store(view_object) for namespace in namespaces}
        self._memory: dict[ServingKey, _Memory] = {}

    async def run(self) -> None:
        """Only the leader watches, so its first list is newer than its predecessor's last write."""
        log.info("translating %s", self._translator.kind.resource)
        self._caches.on_serving.append(self._wake)
        await asyncio.gather(self._queue.run(), *(self._watch(*each) for each in self._stores.items()))

    async def _watch(self, namespace: str | None, store: Store[ObjectView]) -> None:
        def state_changed() -> None:
            if store.state is State.ABSENT:
                log.warning("the cluster does not serve %s yet, so none is translated", self._translator.kind.resource)
            for view in store.all():
                self._wake((view.namespace, view.name))

        def changed(*views: ObjectView | None) -> None:
            for view in filter(None, views):
                self._queue.add((view.namespace, view.name))

        store.on_change, store.on_state = changed, state_changed
        informer = Informer(self._client, store, self._translator.kind, namespace, {})
        informer.expected = lambda: True
        await asyncio.gather(informer.run(), self._remind(namespace, store))

    async def _remind(self, namespace: str | None, store: Store[ObjectView]) -> None:
        """Not through `/readyz`, which would take the webhook from every tenant."""
        kind = self._translator.kind
        while True:
            await asyncio.sleep(_REMINDER_SECONDS)
            if store.state is not State.FAILING:
                continue
            message = f"no {kind.kind} is followed, so edits and scaling have no effect: {store.error}"
            log.error("%s", message)
            # The sources cannot be listed, but their ModelServings name them.
            for view in self._caches.stores[self._caches.watch_for(MODEL_SERVING, namespace or "", owned=False)].all():
                if self._translator.takes(owner := controller_of(view.body)):
                    source = owner | {"metadata": owner | {"namespace": view.namespace}}
                    self._recorder.emit(source, "Warning", "KindUnavailable", message)

    def _store(self, namespace: str) -> Store[ObjectView]:
        return self._stores[namespace if self._caches.namespaces else None]

    def _wake(self, key: ServingKey) -> None:
        if any(store.get(*key) for store in self._stores.values()):
            self._queue.add(key)

    async def _serving(self, key: ServingKey) -> tuple[Object | None, bool]:
        """With whether the cache can be trusted."""
        watch = self._caches.watch_for(MODEL_SERVING, key[0], owned=False)
        await self._caches.settled(watch)
        view = (store := self._caches.stores[watch]).get(*key)
        return view and view.body, store.state is State.SYNCED

    async def _translate(self, source: Object, serving: Object | None) -> Translation:
        work = partial(self._translator.translate, source, live=True, current=serving)
        return await asyncio.wrap_future(in_thread(work, "translate"))

    async def _reconcile(self, key: ServingKey) -> Result:
        serving, is_known = await self._serving(key)
        view = self._store(key[0]).get(*key)
        # The garbage collector deletes the ModelServing, or orphans it if it was asked to.
        if view is None or view.terminating:
            self._memory.pop(key, None)
            return Result()
        if not is_known or self._store(key[0]).state is not State.SYNCED:
            return Result(failed=True)
        if key not in self._memory or self._memory[key].uid != view.uid:
            self._memory[key] = _Memory(view.uid)
        source, memory, now = view.body, self._memory[key], self._client.clock()
        edit = digest([source["metadata"].get(each) for each in ("generation", "labels", "annotations")])
        memory.spec_brake.begin(now, edit, {}, None)
        memory.status_brake.begin(now, edit, {}, serving["metadata"]["resourceVersion"] if serving else None)
        try:
            verdict, serving = await self._follow(source, serving, memory)
            await self._report(source, serving, verdict, memory)
        except ApiError as error:
            # After a conflict, the cache is behind, and its next event brings another pass.
            if error.status not in (404, 409):
                log.warning("%s/%s: cannot write its status: %s", *key, error)
            return Result(failed=True)
        wakes = [at - now for each in (memory.spec_brake, memory.status_brake) if (at := each.wake_at())]
        is_retried = not verdict.status and verdict.reason not in ("NameTaken", "InvalidSpec", "RepeatedWrites")
        return Result(failed=is_retried, again_in=min(wakes, default=None))

    async def _follow(self, source: Object, serving: Object | None, memory: _Memory) -> tuple[Condition, Object | None]:
        """Gives the `Translated` condition, and the ModelServing if it is this object's."""
        failed, name = partial(Condition, "Translated", False), source["metadata"]["name"]
        own = serving if serving and controller_uid(serving) == memory.uid else None
        if serving and not own:
            if not is_orphan(serving):
                advice = f"rename this {source['kind']}, or delete that ModelServing, which stops its pods"
                return failed("NameTaken", f"the ModelServing {name} is not this {source['kind']}'s; {advice}"), None
            await self._confirm_alive(source)
        if serving and "deletionTimestamp" in serving["metadata"]:
            return failed("Terminating", f"the ModelServing {name} is being deleted, and will be made again"), None
        try:
            translation = await self._translate(source, serving)
        except BadSourceError as error:
            return failed("InvalidSpec", str(error)), own
        except HookError as error:
            log.warning("%s/%s: %s", source["metadata"]["namespace"], name, error.for_log())
            return failed("InvalidSpec" if error.blames_spec else error.reason, str(error)), own
        wanted = wanted_serving(source, translation, serving)
        if not (serving and own and await _is_current(serving, wanted, memory)):
            write = Write("update" if serving else "create", MODEL_SERVING, name, wanted)
            if memory.spec_brake.holds(write):
                return failed(*memory.spec_brake.troubles()[0]), own
            try:
                send = self._client.update if serving else self._client.create
                # One field that the installed CRD lacks must not hold up a scale. It is named below.
                serving = await send(MODEL_SERVING, source["metadata"]["namespace"], wanted, prune=True)
            except ApiError as error:
                if error.status == 409:
                    raise
                return failed(f"{write.verb.title()}Refused", f"cannot {write}: {error}"), own
            memory.spec_brake.note(write)
            memory.stored = _digests(wanted, serving)
        notes = listing([*translation.left_out, *_dropped(wanted, serving)], "; ", _MAX_NOTES)
        return Condition("Translated", True, "PartlyTranslated" if notes else "Translated", notes), serving

    async def _confirm_alive(self, source: Object) -> None:
        """An orphaning deletion may not be cached yet, and the garbage collector deletes what a dead owner has."""
        metadata = source["metadata"]
        found = await self._client.get(self._translator.kind, metadata["namespace"], metadata["name"])
        if not found or found["metadata"]["uid"] != metadata["uid"] or "deletionTimestamp" in found["metadata"]:
            raise ApiError(409, "the cache is behind")

    async def _report(self, source: Object, serving: Object | None, verdict: Condition, memory: _Memory) -> None:
        theirs = None
        if serving and (serving.get("status") or {}).get("observedGeneration") == serving["metadata"]["generation"]:
            try:
                work = partial(self._translator.status, source, serving)
                theirs = await asyncio.wrap_future(in_thread(work, "translate"))
            except HookError as error:
                verdict = Condition("Translated", False, error.reason, str(error))
        elif verdict.status:
            # The ModelServing's status is about an earlier spec, and the source's generation must not vouch for it.
            return
        old, verdict = source.get("status") or {}, replace(verdict, message=verdict.message[:_MAX_MESSAGE])
        if theirs:
            memory.reported = list(theirs.fields)
        elif serving is None:
            # Its counts would go on claiming pods that are gone, or no longer its own.
            theirs = SourceStatus(fields={key: None for key in memory.reported if key in old})
        status = source_status(source, theirs or SourceStatus(), verdict, self._client.clock())
        if status == old:
            memory.said = verdict
            return
        metadata = source["metadata"]
        patch = {"metadata": {"resourceVersion": metadata["resourceVersion"]}, "status": status}
        write = Write("patch", self._translator.kind, metadata["name"], patch)
        if memory.status_brake.holds(write):
            return
        await self._client.patch(self._translator.kind, metadata["namespace"], metadata["name"], patch, "status")
        was_slowed = memory.status_brake.troubles()
        memory.status_brake.note(write)
        for trouble in () if was_slowed else memory.status_brake.troubles():
            log.warning("%s/%s: its status is %s", metadata["namespace"], metadata["name"], trouble.message)
            self._recorder.emit(source, "Warning", trouble.reason, f"its status is {trouble.message}")
        shown = [(each.get("type"), each.get("message")) for each in old.get("conditions") or ()]
        if verdict.message and verdict != memory.said and (verdict.type, verdict.message) not in shown:
            self._recorder.emit(source, "Warning", verdict.reason, verdict.message)
        memory.said = verdict

    async def preview(self) -> list[str]:
        """What a first pass would do to each object's ModelServing."""
        kind, lines = self._translator.kind, []
        try:
            sources = [each for namespace in self._stores for each in await self._client.list(kind, namespace)]
        except ApiError as error:
            if error.status != 404:
                raise
            return [f"warning: the cluster does not serve {kind.resource} yet, so none would be translated"]
        for source in sources:
            key = source["metadata"]["namespace"], source["metadata"]["name"]
            serving, _ = await self._serving(key)
            try:
                said = await self._would(source, serving)
            except (BadSourceError, HookError) as error:
                said = [f"warning: {error}"]
            lines += [f"{kind.kind} {key[0]}/{key[1]}: {each}" for each in said]
        return lines

    async def _would(self, source: Object, serving: Object | None) -> list[str]:
        if serving and controller_uid(serving) != source["metadata"]["uid"] and not is_orphan(serving):
            return ["warning: NameTaken: the ModelServing of that name is not its own"]
        translation = await self._translate(source, serving)
        notes = [f"warning: {each}" for each in translation.left_out]
        is_same = serving and is_as_wanted(serving, wanted_serving(source, translation, serving))
        if serving and is_orphan(serving):
            return [f"would adopt {'' if is_same else 'and update '}its ModelServing", *notes]
        if is_same:
            return ["nothing to do", *notes]
        return [f"would {'update' if serving else 'create'} its ModelServing", *notes]


async def _is_current(serving: Object, wanted: Object, memory: _Memory) -> bool:
    """Parsing a large spec takes long, so it is done once, and on a thread."""
    digests = _digests(wanted, serving)
    if memory.stored != digests and await asyncio.wrap_future(
        in_thread(partial(is_as_wanted, serving, wanted), "translate")
    ):
        memory.stored = digests
    return memory.stored == digests


def _digests(*servings: Object) -> tuple[str, str]:
    sent, stored = (
        digest([each["spec"], *(each["metadata"].get(key) or {} for key in ("labels", "annotations"))])
        for each in servings
    )
    return sent, stored


def _dropped(wanted: Object, serving: Object) -> Iterator[str]:
    for path in dropped_fields(wanted["spec"], serving["spec"], ("spec",)):
        yield f"the installed ModelServing CRD has no field {path}"
