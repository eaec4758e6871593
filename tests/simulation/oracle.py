"""The invariants, checked before each write. They are worked out from pods and specs, not by the planner's code."""

from collections import defaultdict
from typing import NamedTuple

from kthena import MODEL_SERVING, Label
from kthena.k8s.kinds import CONTROLLER_REVISION, POD
from kthena.k8s.objects import controller_uid
from tests.simulation.cluster import KEY, is_ready


class Limits(NamedTuple):
    desired: int
    max_unavailable: int
    max_surge: int
    partition: int


def limits(spec, role=None):
    """Of the groups, or of one role's replicas in a group."""
    desired = (role or spec)["replicas"]
    for entry in spec["plugins"]:
        if entry["name"] == "progressive-rollout" and role is None:
            stage = max(1, -(-desired * entry["config"]["stepPercent"] // 100))
            partition = spec["rolloutStrategy"]["rollingUpdateConfiguration"]["partition"]
            grows_first = entry["config"]["strategy"] == "availability"
            return Limits(desired, 0 if grows_first else stage, stage if grows_first else 0, partition)
    settings = role or spec["rolloutStrategy"]["rollingUpdateConfiguration"]
    return Limits(desired, settings["maxUnavailable"], settings["maxSurge"], settings["partition"])


def by_role(spec):
    return spec["rolloutStrategy"]["type"] == "RoleRollingUpdate"


def place(pod):
    return tuple(pod["metadata"]["labels"][key] for key in (Label.GROUP_NAME, Label.ROLE, Label.ROLE_ID))


def made_from(pod):
    """Its image, and the number of pods in its role replica."""
    container = pod["spec"]["containers"][0]
    return container["image"], next(int(each["value"]) for each in container["env"] if each["name"] == "GROUP_SIZE")


def shapes(spec):
    return {
        (role["name"], role["entryTemplate"]["spec"]["containers"][0]["image"], role["workerReplicas"] + 1)
        for role in spec["template"]["roles"]
    }


class Oracle:
    def __init__(self):
        self.simulation = None
        self._templates = []
        self._ceilings = {}
        self._desired, self._lowered = {}, set()
        self._deleted = set()

    def edited(self, spec):
        """Units that an earlier spec allowed cannot vanish at once, so ceilings only rise."""
        self._templates.append(shapes(spec))
        for role in [None, *(spec["template"]["roles"] if by_role(spec) else ())]:
            key, desired = role and role["name"], (role or spec)["replicas"]
            surge = limits(spec, role).max_surge if role or not by_role(spec) else 0
            self._ceilings[key] = max(self._ceilings.get(key, 0), desired + surge)
            self._lowered |= {key} if desired < self._desired.get(key, 0) else set()
            self._desired[key] = desired

    def has_seen(self, image):
        return any(shape[1] == image for template in self._templates for shape in template)

    def pods(self):
        server = self.simulation.server
        uid = server.objects[MODEL_SERVING][KEY[1]]["metadata"]["uid"]
        return [pod for pod in server.pods.values() if controller_uid(pod) == uid]

    def before_write(self, verb, kind, subject):
        serving = self.simulation.server.objects[MODEL_SERVING][KEY[1]]
        assert kind == MODEL_SERVING or controller_uid(subject) == serving["metadata"]["uid"], (
            "touched what is not ours"
        )
        # The controller cannot act on an edit or a failure that has not reached it.
        spec = self.simulation.reconciler.serving(KEY)["spec"]
        if kind == POD and verb == "create":
            self._check_create(spec, subject)
        if kind == POD and verb == "delete":
            self._check_delete(spec, subject)

    def _check_create(self, spec, new):
        group, role, _ = place(new)
        pods = [*self.pods(), new]
        assert len({made_from(pod) for pod in pods if place(pod) == place(new)}) == 1, (
            "mixed a role replica's templates"
        )
        if by_role(spec):
            replicas = {place(pod) for pod in pods if place(pod)[:2] == (group, role)}
            assert len(replicas) <= self._ceilings.get(role, len(replicas)), "exceeded a role's maxSurge"
            return
        used = {(place(pod)[1], *made_from(pod)) for pod in pods if place(pod)[0] == group}
        assert any(used <= template for template in self._templates), "mixed a group's templates"
        assert len({place(pod)[0] for pod in pods}) <= self._ceilings[None], "exceeded maxSurge"

    def _check_delete(self, spec, victim):
        bodies = {event["object"]["metadata"]["uid"]: event["object"] for event in self.simulation.server.log[POD]}
        ready = {
            name: bodies[view.uid]
            for name, view in self.simulation.caches.cached(POD).items()
            if view.ready and view.owner_uid and view.uid not in self._deleted
        }
        self._deleted.add(victim["metadata"]["uid"])
        without = {name: pod for name, pod in ready.items() if name != victim["metadata"]["name"]}
        group, role_name, _ = place(victim)
        if by_role(spec):
            role = next((each for each in spec["template"]["roles"] if each["name"] == role_name), None)
            if role is None or None in self._lowered:
                return
            allowed = limits(spec, role)
            before, after = (self._ready_replicas(pods)[group, role_name] for pods in (ready, without))
        else:
            allowed = limits(spec)
            before, after = (self._ready_groups(spec, pods) for pods in (ready, without))
        # A scale-down takes unprotected units first, whatever their health.
        scaling_around_partition = allowed.partition and (role_name if by_role(spec) else None) in self._lowered
        if after < before and not scaling_around_partition:
            assert after >= allowed.desired - allowed.max_unavailable, "broke maxUnavailable"

    def _ready_replicas(self, pods):
        members, counts = defaultdict(list), defaultdict(int)
        for pod in pods.values():
            members[place(pod)].append(pod)
        for (group, role, _), found in members.items():
            counts[group, role] += len(found) == made_from(found[0])[1]
        return counts

    def _ready_groups(self, spec, pods):
        replicas = self._ready_replicas(pods)
        wanted = {role["name"]: role["replicas"] for role in spec["template"]["roles"]}
        stored = self.simulation.server.objects[CONTROLLER_REVISION]
        revisions = {
            place(pod)[0]: stored.get(f"llm-{pod['metadata']['labels'][Label.REVISION]}") for pod in pods.values()
        }
        return sum(
            all(replicas[group, role["name"]] >= wanted.get(role["name"], 1) for role in revision["data"]["data"])
            for group, revision in revisions.items()
            if revision
        )

    def check_converged(self, spec):
        pods = self.pods()
        groups = sorted({place(pod)[0] for pod in pods}, key=lambda name: int(name.rpartition("-")[2]))
        assert len(groups) == spec["replicas"] == self.simulation.status["availableReplicas"]
        assert all(map(is_ready, pods))
        for group in groups[0 if by_role(spec) else limits(spec).partition :]:
            members = [pod for pod in pods if place(pod)[0] == group]
            assert {place(pod)[1] for pod in members} == {role["name"] for role in spec["template"]["roles"]}
            for role in spec["template"]["roles"]:
                ids = sorted({place(pod)[2] for pod in members if place(pod)[1] == role["name"]})
                assert len(ids) == role["replicas"]
                updated = ids[limits(spec, role).partition if by_role(spec) else 0 :]
                used = {(role["name"], *made_from(pod)) for pod in members if place(pod)[2] in updated}
                assert used <= shapes(spec), "did not end on the last template"
