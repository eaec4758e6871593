"""Runs the planner against a cluster in memory, where every write succeeds and every pod comes up.

This is how the offline commands know what the controller would do.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import count

from kthena.api import names
from kthena.api.problems import UserError
from kthena.k8s.kinds import CONFIG_MAP, POD, Kind
from kthena.k8s.objects import Object, clone, merge_patch
from kthena.k8s.times import format_time
from kthena.offline.fallback_statuses import fallback_chain
from kthena.plan.actions import Write
from kthena.plan.assess import Assessment, assess
from kthena.plan.cache import Cache
from kthena.plan.planner import Plan, plan, status_after
from kthena.plugins.cluster import Read, Source, StaticSource
from kthena.plugins.registry import Registry
from kthena.plugins.results import Event
from kthena.plugins.steering import Check
from kthena.state.objects import Holdings, ObjectView, view_object
from kthena.state.pods import PodView, view_pod
from kthena.state.snapshot import Outcome, Outcomes, Snapshot

PLACEHOLDER_UID = "00000000-0000-0000-0000-000000000000"
# A plan that does nothing this many times in a row is waiting for something that only a real cluster can give.
_IDLE_PLANS = 20
# Companions may build on one another, a plan for each link. After this many, one of them never comes to rest.
_COMPANION_PLANS = 50
_SET_BY_SERVER = ("uid", "resourceVersion", "creationTimestamp", "generation")
# As in the sandbox, so that a hook under test can reach a server that the test has started.
_POD_IP = "127.0.0.1"


class MemoryWorld:
    """A `World` of one ModelServing's own objects, set in a `Source` of everyone else's."""

    def __init__(self, outside: Source, owned: Holdings | None = None) -> None:
        self._outside, self._owned = outside, Holdings() if owned is None else owned
        self.controller_namespace = outside.controller_namespace
        self._changes = Counter[Kind]()

    def put(self, kind: Kind, obj: Object) -> None:
        if obj["metadata"]["name"] in self._views(kind):
            self.remove(kind, obj["metadata"]["name"])
        self._changes[kind] += 1
        self._owned.add(kind, view_pod(obj) if kind == POD else view_object(obj))

    def remove(self, kind: Kind, name: str) -> None:
        self._changes[kind] += 1
        self._owned.remove(kind, self._views(kind)[name])

    def body(self, kind: Kind, name: str) -> Object:
        return self._views(kind)[name].body

    def pods(self) -> Sequence[PodView]:
        return list(self._owned.pods.values())

    def children(self, kind: Kind) -> Mapping[str, ObjectView]:
        return self._owned.objects.get(kind, {})

    def holdings(self) -> Holdings:
        return self._owned

    def objects(self, read: Read) -> list[Object]:
        given, own = self._outside.objects(read), self._views(read.kind)
        named = {obj["metadata"]["name"] for obj in given}
        wanted = own if read.name is None else [read.name] * (read.name in own)
        return given + [own[name].body for name in wanted if name not in named]

    def schema(self, read: Read) -> Object | None:
        return self._outside.schema(read)

    def version(self, read: Read) -> object:
        return self._outside, 0 if read.schema else self._changes[read.kind]

    def _views(self, kind: Kind) -> Mapping[str, PodView] | Mapping[str, ObjectView]:
        return self._owned.pods if kind == POD else self.children(kind)


class Simulator:
    def __init__(self, registry: Registry, now: float) -> None:
        self.world = MemoryWorld(StaticSource())
        self.cache, self.outcomes = Cache(registry), Outcomes()
        self.now = now
        self.serving: Object = {}
        self.created: dict[tuple[Kind, str], Object] = {}
        """The objects that exist, as sent: pods when made or given new images, the rest when last written."""
        self.starts_only: Collection[str] | None = None
        """If set, the only pods and companions that come up. Time then stands still, or the rest would time out."""
        self._versions = count(1)
        self._edited: set[tuple[Kind, str]] = set()
        """The companions whose spec has changed since their status was simulated."""

    def apply(self, manifest: Object, outside: Source | None = None) -> None:
        self.world = MemoryWorld(outside or StaticSource(), self.world.holdings())
        generation = self.serving.get("metadata", {}).get("generation", 0) + 1
        metadata = {"namespace": "default", **manifest["metadata"], "uid": PLACEHOLDER_UID, "generation": generation}
        metadata.pop("deletionTimestamp", None)
        self.serving = {**clone(manifest), "metadata": metadata, "status": self.serving.get("status", {})}

    def snapshot(self) -> Snapshot:
        return Snapshot(self.serving, self.world, self.outcomes, self.now)

    def assess(self) -> Assessment:
        return assess(self.snapshot(), self.cache)

    def settle(self) -> None:
        for _ in self.plans():
            pass

    def plans(self) -> Iterator[Plan]:
        """Each plan, after it has been carried out. New pods turn ready only when there is nothing else to do."""
        idle = restless = 0
        while idle < _IDLE_PLANS:
            made = plan(self.snapshot(), self.cache)
            effects = made.effects
            if effects.hook_errors:
                raise UserError("\n".join(dict.fromkeys(map(str, effects.hook_errors))))
            if made.dry_run is not None:
                self.outcomes.dry_runs[made.dry_run.key] = Outcome(self.now)
                continue
            restless = 0 if any(write.kind == POD for write in made.writes) else restless + any(made.steps)
            if restless > _COMPANION_PLANS and effects.wake_at != self.now:
                _blame_restless_companions(made)
            self.carry_out(made, Check(True))
            yield made
            if made.writes or effects.calls or self._start_pods():
                idle = 0 if any(made.steps) else idle + 1
            elif effects.wake_at is None or (self.starts_only is not None and effects.wake_at > self.now):
                return
            else:
                self.now, idle = effects.wake_at, idle + 1

    def carry_out(self, made: Plan, verdict: Check) -> list[Event]:
        """Every hook call ends at once, a check with this verdict. Gives the new warnings."""
        for write in made.writes:
            self._write(write)
        for call in made.effects.calls:
            self.outcomes.hooks[call.id] = Outcome(self.now, verdict)
        self.outcomes.announced = made.announced
        if (report := status_after(made)) is None:
            return []
        self.serving["status"], self.outcomes.warned = report.status, report.warned
        return report.warnings

    def _write(self, write: Write) -> None:
        if write.verb == "delete":
            self.world.remove(write.kind, write.name)
            self.created.pop(write.key, None)
            return
        assert write.body is not None
        body = (
            merge_patch(self.world.body(write.kind, write.name), write.body)
            if write.verb == "patch"
            else clone(write.body)
        )
        if write.kind != POD or write.verb == "create":
            sent = {key: value for key, value in body["metadata"].items() if key not in _SET_BY_SERVER}
            self.created[write.key] = clone(body | {"metadata": sent})
            self.created[write.key].pop("status", None)
        elif body["spec"] != self.world.body(POD, write.name)["spec"]:
            # An update in place: its containers start again.
            self.created[write.key] = merge_patch(self.created[write.key], {"spec": body["spec"]})
            body.pop("status", None)
        if write.verb == "create":
            body["metadata"] |= {"uid": f"uid-{next(self._versions)}", "creationTimestamp": format_time(self.now)}
        if write.kind != POD:
            old = {} if write.verb == "create" else self.world.body(write.kind, write.name)
            is_edit = not old or old.get("spec") != body.get("spec")
            body["metadata"]["generation"] = old.get("metadata", {}).get("generation", 0) + is_edit
            if is_edit and "status" in old:
                self._edited.add(write.key)
        self._put(write.kind, body)

    def _put(self, kind: Kind, body: Object) -> None:
        body["metadata"]["resourceVersion"] = str(next(self._versions))
        self.world.put(kind, body)

    def _may_start(self, name: str) -> bool:
        return self.starts_only is None or name in self.starts_only

    def _start_pods(self) -> bool:
        starting = [pod for pod in self.world.pods() if not pod.ready and self._may_start(pod.name)]
        for pod in starting:
            ready = {"type": "Ready", "status": "True", "lastTransitionTime": format_time(self.now)}
            status = {"phase": "Running", "conditions": [ready], "podIP": _POD_IP}
            self._put(POD, pod.body | {"status": status})
        return self._start_companions() or bool(starting)

    def _start_companions(self) -> bool:
        """Gives each new or edited companion the status that a plugin simulates for it, if any."""
        chains, started = (self.assess().ctx.live.chain, fallback_chain()), False
        edited, self._edited = self._edited, set()
        serving = self.serving["metadata"]["name"]
        for kind in sorted({kind for chain in chains for kind in chain.simulated_kinds}, key=repr):
            for body in [view.body for view in self.world.children(kind).values()]:
                name = body["metadata"]["name"]
                if (kind == CONFIG_MAP and names.is_own_config_map(serving, name)) or not self._may_start(name):
                    continue
                if body.pop("status", None) is not None and (kind, name) not in edited:
                    continue
                answers = (chain.simulate_status(kind, body) for chain in chains)
                if (status := next((each for each in answers if each is not None), None)) is not None:
                    self._put(kind, body | {"status": status})
                    started = True
        return started


def _blame_restless_companions(made: Plan) -> None:
    for companion in filter(None, (write.companion for write in made.writes)):
        raise UserError(
            f"plugin {companion.plugin!r} returns something else on each call, such as {companion.kind.kind} "
            f"{companion.name}; the controller would never stop writing it"
        )
