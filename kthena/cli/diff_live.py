"""Reads what `kthena diff --live` starts from. Every request is a GET."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any, TypeVar

from kthena.api import names
from kthena.api.names import MODEL_SERVING, Label
from kthena.api.parsing import spelling_problems
from kthena.api.problems import UserError
from kthena.cli.offline import problems_in
from kthena.client.client import ApiError, Client
from kthena.controller.adoption import is_adoptable_pod
from kthena.k8s.kinds import CONFIG_MAP, CONTROLLER_REVISION, CRD, POD, Kind
from kthena.k8s.objects import Object, clone
from kthena.manifests.apply import applied
from kthena.manifests.documents import Document
from kthena.manifests.files import Manifests
from kthena.offline.diff import Impact, impact
from kthena.offline.live import Running, WithFiles, live_impact
from kthena.offline.render import warnings
from kthena.offline.simulator import PLACEHOLDER_UID
from kthena.plugins.cluster import ANY_SCHEMA, KindUnavailableError, Read, schema_in
from kthena.plugins.registry import Registry
from kthena.state.objects import view_object
from kthena.state.pods import view_pod
from kthena.state.record_format import NewerRecordError

_T = TypeVar("_T")
# A busy rollout may never hold still, and the planner copes with a record that lags.
_READ_TRIES = 3


class Reader:
    """Blocks, as the planner's hooks do, so it is used from a thread beside the client's loop."""

    def __init__(self, client: Client) -> None:
        self.client, self._loop = client, asyncio.get_running_loop()
        self._answers: dict[object, Any] = {}

    def get(self, kind: Kind, namespace: str | None, name: str) -> Object | None:
        return self._wait(self.client.get(kind, namespace, name)) if name else None

    def list(self, kind: Kind, namespace: str | None, selector: str = "") -> Sequence[Object]:
        params = {"labelSelector": selector} if selector else None
        return self._wait(self.client.list(kind, namespace, params)) if self.serves(kind) else []

    def serves(self, kind: Kind) -> bool:
        """From discovery, which every user may read."""

        def plurals() -> set[str]:
            try:
                listed = self._wait(self.client.request("GET", kind.path().rpartition("/")[0]))
            except ApiError as error:
                if error.status != 404:
                    raise
                return set()
            return {each["name"] for each in listed["resources"]}

        return kind.plural in self.once(kind.api_version, plurals)

    def once(self, key: object, ask: Callable[[], _T]) -> _T:
        if key not in self._answers:
            self._answers[key] = ask()
        answer: _T = self._answers[key]
        return answer

    def _wait(self, request: Coroutine[Any, Any, _T]) -> _T:
        return asyncio.run_coroutine_threadsafe(request, self._loop).result()


class Surroundings:
    """Other people's objects, each read once when a plugin first asks. The ModelServing's own are the simulator's."""

    def __init__(self, reader: Reader, uid: str, controller_namespace: str) -> None:
        self._reader, self._uid, self.controller_namespace = reader, uid, controller_namespace
        self.refusals: dict[str, None] = {}

    def objects(self, read: Read) -> list[Object]:
        if read.owned:
            return []
        found = self._reader.once(read, lambda: self._fetch(read))
        if isinstance(found, ApiError):
            # A plugin may make do without it, as it would in the controller.
            self.refusals[str(found)] = None
            raise KindUnavailableError(str(found))
        return [clone(obj) for obj in found if view_object(obj).owner_uid != self._uid]

    def _fetch(self, read: Read) -> Sequence[Object] | ApiError:
        try:
            if read.name is None:
                return self._reader.list(read.kind, read.namespace)
            return list(filter(None, [self._reader.get(read.kind, read.namespace, read.name)]))
        except ApiError as error:
            return error

    def schema(self, read: Read) -> Object | None:
        return self._reader.once(read.kind, lambda: self._schema(read.kind))

    def _schema(self, kind: Kind) -> Object | None:
        if not self._reader.serves(kind):
            return None
        try:
            definition = self._reader.get(CRD, None, kind.resource) if "." in kind.group else None
        except ApiError as error:
            # Few users may read CRDs. The kind then counts as served in full, as it does offline.
            if error.status != 403:
                raise
            definition = None
        return schema_in(definition, kind) if definition else ANY_SCHEMA

    def version(self, read: Read) -> object:
        return id(self)


class LiveModel:
    """One ModelServing of the files, and what the cluster has under its name."""

    def __init__(
        self, reader: Reader, document: Document, manifests: Manifests, registry: Registry, controller_namespace: str
    ) -> None:
        self._reader, self._registry, self._new = reader, registry, document.value
        metadata = self._new["metadata"] if isinstance(self._new.get("metadata"), dict) else {}
        self._namespace, self._name = str(metadata.get("namespace")), str(metadata.get("name", ""))
        is_readable = names.DNS_1035.fullmatch(self._name) and not spelling_problems(self._new)
        self._serving = reader.get(MODEL_SERVING, self._namespace, self._name) if is_readable else None
        uid = self._serving["metadata"]["uid"] if self._serving else PLACEHOLDER_UID
        self._cluster = Surroundings(reader, uid, controller_namespace)
        self._outside = WithFiles(self._cluster, manifests.others)
        merged = applied(self._serving, self._new) if self._serving else self._new
        self.errors = manifests.located(document, problems_in(merged, registry, self._outside))
        self.warnings = [] if self.errors else manifests.located(document, warnings(merged, registry, self._outside))

    def impact(self) -> Impact:
        try:
            running = self._read()
            if running is None:
                result = impact(None, self._new, self._registry, self._cluster, self._outside)
            else:
                new = applied(running.serving, self._new)
                result = live_impact(running, new, self._registry, self._cluster, self._outside)
        except NewerRecordError as error:
            raise UserError(str(error)) from None
        if self._serving is None:
            result.model = "added"
        result.notes += (f"a plugin went on without an answer: {refusal}" for refusal in self._cluster.refusals)
        return result

    def _read(self) -> Running | None:
        """`None` when nothing runs under its name."""
        for _ in range(_READ_TRIES):
            record = self._reader.get(CONFIG_MAP, self._namespace, names.record_name(self._name))
            serving = self._reader.get(MODEL_SERVING, self._namespace, self._name)
            if serving and "deletionTimestamp" in serving["metadata"]:
                raise UserError("it is being deleted; try again when it is gone")
            running = self._with_children(serving)
            # The record is written before each action, so if it is the same, the pods are those that it describes.
            if record == self._reader.get(CONFIG_MAP, self._namespace, names.record_name(self._name)):
                break
        return running if serving or any(kind == POD for kind, _ in running.owned) else None

    def _with_children(self, serving: Object | None) -> Running:
        # A new ModelServing adopts the pods that an earlier one of its name has left.
        serving = serving or self._new | {"metadata": self._new["metadata"] | {"uid": PLACEHOLDER_UID, "generation": 1}}
        basic = (CONFIG_MAP, CONTROLLER_REVISION, POD)
        running = Running(serving, self._owned(serving, basic), self._reader.client.clock())
        ctx = running.forecast(self._registry, self._cluster).assess().ctx
        kinds = ctx.record.kinds if ctx.record.update else ctx.live.chain.writes
        companions = self._owned(serving, sorted(kinds.difference(basic), key=repr))
        return Running(serving, [*running.owned, *companions], running.now)

    def _owned(self, serving: Object, kinds: Iterable[Kind]) -> list[tuple[Kind, Object]]:
        return [
            (kind, obj)
            for kind in kinds
            for obj in self._reader.list(kind, self._namespace, f"{Label.NAME}={self._name}")
            if self._is_own(kind, obj, serving["metadata"]["uid"])
        ]

    def _is_own(self, kind: Kind, obj: Object, uid: str) -> bool:
        """With the orphans whose loss would restart pods. The simulator just makes other companions again."""
        if kind == POD:
            pod = view_pod(obj)
            return pod.owner_uid == uid or is_adoptable_pod(pod, self._name)
        view = view_object(obj)
        is_memory = kind == CONTROLLER_REVISION or (
            kind == CONFIG_MAP and names.is_own_config_map(self._name, view.name)
        )
        return view.owner_uid == uid or (view.owner_uid is None and is_memory)
