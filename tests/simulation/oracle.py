"""The invariants, checked before each write. They are worked out from pods and specs, not by the planner's code."""

from collections import Counter, defaultdict
from fractions import Fraction
from typing import NamedTuple

from kthena import MODEL_SERVING, Label
from kthena.api import names
from kthena.k8s.kinds import CONFIG_MAP, POD
from kthena.k8s.objects import controller_uid
from kthena.k8s.times import format_time
from kthena.state.record_format import decode
from plugins_builtin.autoscaler.role_scale import ROLE_SCALE
from plugins_builtin.volume_claims import CLAIM
from tests.simulation.cluster import KEY, is_ready

# The tests list a group's roles on its pod templates, so that its pods show when a whole role is missing.
ROLES = "example.com/roles"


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


def config_of(spec, name):
    return next((entry.get("config", {}) for entry in spec["plugins"] if entry["name"] == name), None)


def has_ready_hook(spec):
    return config_of(spec, "warm") is not None


def is_autoscaled(spec, role):
    return any(entry["name"] == "autoscaler" and role in entry["scope"]["roles"] for entry in spec["plugins"])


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


def uid(pod):
    return pod["metadata"]["uid"]


def is_labelled(pod):
    return Label.SERVING in pod["metadata"]["labels"]


def is_current(spec, pod):
    return (place(pod)[1], *made_from(pod)) in shapes(spec)


def serving_places(pods):
    """The replicas that serve: all their pods are Ready, and the entry has the serving label."""
    members = defaultdict(list)
    for pod in filter(is_ready, pods):
        members[place(pod)].append(pod)
    return {
        where
        for where, found in members.items()
        if len(found) == made_from(found[0])[1] and any(map(is_labelled, found))
    }


def serving_replicas(pods):
    """How many replicas serve, by group and role."""
    return Counter(where[:2] for where in serving_places(pods))


def serving_groups(pods):
    """The groups in which each role has a replica that serves."""
    replicas = serving_replicas(pods)
    roles = {place(pod)[0]: pod["metadata"]["annotations"][ROLES].split() for pod in pods if is_ready(pod)}
    return {group for group, needed in roles.items() if all(replicas[group, role] for role in needed)}


def check_skew(spec, pods, role, totals):
    """One more replica of `role` is about to be updated."""
    skew = Fraction(config_of(spec, "role-rollout")["maxSkewPercent"], 100)
    current = [pod for pod in pods if is_current(spec, pod) and "deletionTimestamp" not in pod["metadata"]]
    begun, done = (Counter(x[1] for x in set(map(place, each))) for each in (current, filter(is_ready, current)))
    for slow in {place(pod)[1] for pod in pods if not is_current(spec, pod)} & (totals.keys() - {role}):
        share = Fraction(done[slow], totals[slow])
        limit = max(int((share + skew) * totals[role]), int(share * totals[role]) + 1)
        assert share >= 1 or begun[role] < limit, f"broke maxSkewPercent: {role} ran ahead of {slow}"


def ordinal(name):
    return int(name.rpartition("-")[2])


class Oracle:
    def __init__(self):
        self.simulation = None
        self._templates = []
        self._ceilings = {}
        self._desired, self._lowered = {}, set()
        self._in_force = {}
        """The last valid spec as of each generation."""
        self._deleted, self._forfeit, self._cold = set(), set(), set()
        self._disturbed, self._left_traffic = set(), {}
        self._stuck = set()
        self._sizes = defaultdict(set)
        """Every count that the groups, and each role, have had."""

    def edited(self, serving, *, valid):
        generation, spec = serving["metadata"]["generation"], serving["spec"]
        if not valid:
            self._in_force[generation] = self._in_force[max(self._in_force)]
            return
        self._in_force[generation] = spec
        if not has_ready_hook(spec):
            self._cold.clear()
        # Units that an earlier spec allowed cannot vanish at once, so ceilings only rise.
        self._templates.append(shapes(spec))
        for role in [None, *(spec["template"]["roles"] if by_role(spec) else ())]:
            key, desired = role and role["name"], (role or spec)["replicas"]
            surge = limits(spec, role).max_surge if role or not by_role(spec) else 0
            if is_autoscaled(spec, key):
                continue
            self._sizes[key].add(desired)
            self._ceilings[key] = max(self._ceilings.get(key, 0), desired + surge)
            self._lowered |= {key} if desired < self._desired.get(key, 0) else set()
            self._desired[key] = desired

    def forfeit(self, group):
        """The group's present pods may go whatever the budget says, as when recovery is to rebuild it whole."""
        self._forfeit |= {uid(pod) for pod in self.pods() if place(pod)[0] == group}

    def disturb(self, group):
        """One of the group's pods fails, so none of them need be drained."""
        self._disturbed |= {uid(pod) for pod in self.pods() if place(pod)[0] == group}

    def _note_stuck(self):
        """A stand-in comes on top of the budget, for as long as any pod of the stuck replica is left."""
        overdue = format_time(self.simulation.server.now - 120)
        places = {place(pod) for pod in self.pods() if pod["metadata"].get("deletionTimestamp", "never") <= overdue}
        self._stuck |= {uid(pod) for pod in self.pods() if place(pod) in places}

    def has_seen(self, image):
        return any(shape[1] == image for template in self._templates for shape in template)

    def pods(self):
        server = self.simulation.server
        owner = uid(server.objects[MODEL_SERVING][KEY[1]])
        return [pod for pod in server.pods.values() if controller_uid(pod) == owner]

    def before_write(self, verb, kind, subject):
        """For a patch, and for a pod's update, `subject` is the object as the write will leave it."""
        serving = self.simulation.server.objects[MODEL_SERVING][KEY[1]]
        if kind == CLAIM:
            assert verb != "delete" and not controller_uid(subject), "put a retained claim at risk"
        elif kind != MODEL_SERVING:
            assert controller_uid(subject) == uid(serving), "touched what is not ours"
        # The controller cannot act on an edit or a failure that has not reached it.
        seen = self.simulation.reconciler.serving(KEY)["metadata"]
        spec = self._in_force[seen["generation"]]
        if names.STOP in seen["annotations"]:
            assert (verb, kind) != ("create", POD), "made a pod while stopped"
            self._forfeit |= set(map(uid, self.pods()))
        if config_of(spec, "node-failover") is not None:
            self._note_stuck()
        if kind != POD:
            return
        name = subject["metadata"]["name"]
        if verb == "create":
            self._check_create(spec, subject)
            (self._cold.add if has_ready_hook(spec) else self._cold.discard)(name)
        elif verb == "delete":
            self._check_drained(spec, subject)
            self._check_loss(spec, subject, deleting=True)
            self._deleted.add(uid(subject))
        elif subject["spec"] != self.simulation.server.pods[name]["spec"]:
            self._check_drained(spec, subject)
            self._check_loss(spec, subject, deleting=True)
            self.simulation.warmed.discard(uid(subject))
            (self._cold.add if has_ready_hook(spec) else self._cold.discard)(name)
        elif is_labelled(subject) and not is_labelled(self.simulation.server.pods[name]):
            self._check_warm(subject)
        elif not is_labelled(subject) and is_labelled(self.simulation.server.pods[name]):
            self._check_loss(spec, subject, deleting=False)
            self._check_pace(spec, subject)
            self._left_traffic[uid(subject)] = self.simulation.server.now

    def _check_drained(self, spec, victim):
        group = [pod for pod in self.pods() if place(pod)[0] == place(victim)[0]]
        known = {uid(pod) for pod in self._known_pods() if is_ready(pod)}
        if not all(uid(pod) in known and uid(pod) not in self._disturbed for pod in group):
            return
        entry = next(
            (pod for pod in group if place(pod) == place(victim) and pod["metadata"]["name"].endswith("-0")), None
        )
        seconds = spec["plugins"][0]["config"]["drainSeconds"]
        if entry and seconds:
            out_for = self.simulation.server.now - self._left_traffic.get(uid(entry), 0)
            assert not is_labelled(entry) and out_for >= seconds, f"{victim['metadata']['name']} was not drained"

    def _check_warm(self, entry):
        gated = [pod for pod in self.pods() if place(pod) == place(entry) and pod["metadata"]["name"] in self._cold]
        assert set(map(uid, gated)) <= self.simulation.warmed, "put a pod in traffic before its ready hook passed"

    def _check_create(self, spec, new):
        group, role, _ = place(new)
        pods = [*self.pods(), new]
        assert len({made_from(pod) for pod in pods if place(pod) == place(new)}) == 1, (
            "mixed a role replica's templates"
        )
        awaited = (config_of(spec, "start-order") or {"after": {}})["after"].get(role, ())
        if len([pod for pod in pods if place(pod) == place(new)]) == 1 and new["metadata"]["name"].endswith("-0"):
            up = {place(pod)[1] for pod in self._known_pods() if is_ready(pod) and place(pod)[0] == group}
            assert up >= set(awaited), "started a role before one that it waits for"
        stuck = {place(pod) for pod in self.pods() if uid(pod) in self._stuck}
        if by_role(spec):
            replicas = {place(pod) for pod in pods if place(pod)[:2] == (group, role)} - stuck
            assert len(replicas) <= self._ceilings.get(role, len(replicas)), "exceeded a role's maxSurge"
            return
        used = {(place(pod)[1], *made_from(pod)) for pod in pods if place(pod)[0] == group}
        assert any(used <= template for template in self._templates), "mixed a group's templates"
        groups = {place(pod)[0] for pod in pods} - {each[0] for each in stuck}
        assert len(groups) <= self._ceilings[None], "exceeded maxSurge"

    def _known_pods(self):
        """Our pods in the state that the controller has seen, with the patches and deletions that it has written."""
        server = self.simulation.server
        logged = {each["object"]["metadata"]["resourceVersion"]: each["object"] for each in server.log[POD]}
        latest = {uid(pod): pod for pod in logged.values()}
        seen = [logged[view.resource_version] for view in self.simulation.caches.cached(POD).values()]
        return [
            pod | {"metadata": pod["metadata"] | {"labels": last["metadata"]["labels"]}, "spec": last["spec"]}
            for pod, last in ((pod, latest[uid(pod)]) for pod in seen)
            if controller_uid(pod) and uid(pod) not in self._deleted
        ]

    def _check_loss(self, spec, victim, *, deleting):
        """The pod is about to be deleted, or to lose its serving label."""
        pods = self._known_pods()
        without = [pod for pod in pods if uid(pod) != uid(victim)]
        group, role_name, _ = place(victim)
        role = next((each for each in spec["template"]["roles"] if each["name"] == role_name), None)
        if any(uid(pod) in self._forfeit for pod in pods if place(pod)[0] == group):
            return
        if by_role(spec):
            if role is None or None in self._lowered or is_autoscaled(spec, role_name):
                return
            allowed = limits(spec, role)
            before, after = (serving_replicas(each)[group, role_name] for each in (pods, without))
        else:
            allowed = limits(spec)
            before, after = (len(serving_groups(each)) for each in (pods, without))
        floor = allowed.desired - allowed.max_unavailable
        # A scale-down takes unprotected units first, whatever their health.
        scaling_around_partition = allowed.partition and (role_name if by_role(spec) else None) in self._lowered
        if after < before and not scaling_around_partition:
            assert after >= floor, f"broke maxUnavailable: {after} serve without {victim['metadata']['name']}"
        if deleting and not by_role(spec) and is_ready(victim) and len(serving_groups(pods) - {group}) >= floor:
            # A group whose deletion began within the budget is finished, even if others fail meanwhile.
            left = {place(pod) for pod in without if place(pod)[:2] == (group, role_name)} - {place(victim)}
            if role is None or len(left) < role["replicas"] or is_autoscaled(spec, role_name):
                self.forfeit(group)

    def _check_pace(self, spec, entry):
        """Under `role-rollout`, a replica is about to leave traffic."""
        config, pods = config_of(spec, "role-rollout"), self._known_pods()
        if not config or len(self._sizes[None]) > 1 or uid(entry) in self._forfeit:
            return
        # No pod shows whether it is of a scale-up, which is not paced. So only roles that keep their size count.
        first = {name for name, *_ in self._templates[0]}
        roles = [each for each in spec["template"]["roles"] if each["name"] in first]
        counts = {each["name"]: each["replicas"] for each in roles if len(self._sizes[each["name"]]) == 1}
        (group, role, _), have = place(entry), serving_replicas(pods)
        # With a surge up, nothing is lost.
        if role not in counts or place(entry) not in serving_places(pods) or have[group, role] > counts[role]:
            return
        short = {each for each, *_ in map(place, pods) if any(have[each, name] < n for name, n in counts.items())}
        may_be_short = group in short or len(counts) < len(spec["template"]["roles"])
        assert may_be_short or len(short) < config["maxUnavailableGroups"], "broke maxUnavailableGroups"
        if not (is_current(spec, entry) or any(each["partition"] for each in roles)):
            check_skew(spec, pods, role, {name: n * spec["replicas"] for name, n in counts.items()})

    def protected(self, spec):
        """What the units in the partition were made from, in its order. Nothing while there are extra units."""
        made, positions = defaultdict(lambda: defaultdict(set)), self._stand_in_positions()

        def rank(*unit):
            return positions.get(unit, unit[-1]), unit[-1]

        for pod in self.pods():
            group, role, replica = place(pod)
            if by_role(spec):
                made[group, role][rank(ordinal(group), role, ordinal(replica))].add(made_from(pod))
            else:
                made[None][rank(ordinal(group))].add(pod["metadata"]["labels"][Label.REVISION])
        roles, found = {role["name"]: role for role in spec["template"]["roles"]}, defaultdict(list)
        for key in sorted(each for each in made if each is None or each[1] in roles):
            allowed = limits(spec, key and roles[key[1]])
            if len(made[key]) == allowed.desired and not is_autoscaled(spec, key and key[1]):
                found[key and key[1]] += [made[key][each] for each in sorted(made[key])[: allowed.partition]]
        return dict(found)

    def _stand_in_positions(self):
        """No pod shows whose place it has taken."""
        stored = self.simulation.server.objects[CONFIG_MAP].get("llm-kthena-record")
        groups = decode(stored).groups if stored else {}
        units = {(number,): group for number, group in groups.items()}
        units |= {(number, each.role, n): each for number, group in groups.items() for n, each in group.replicas}
        return {key: unit.position for key, unit in units.items() if unit.position is not None}

    def check_converged(self, spec):
        pods = self.pods()
        groups = sorted({place(pod)[0] for pod in pods}, key=ordinal)
        assert len(groups) == spec["replicas"] == self.simulation.status["availableReplicas"]
        assert all(map(is_ready, pods))
        assert serving_replicas(pods).total() == len({place(pod) for pod in pods}), "left a replica out of traffic"
        for name, scale in self.simulation.server.objects[ROLE_SCALE].items() if groups else ():
            replicas = {place(pod) for pod in pods if f"llm-{place(pod)[1]}" == name}
            assert len(replicas) == max(len(groups), scale["spec"]["replicas"]), "missed a role's total"
        if self._stuck:
            # A stand-in keeps its place in the partition, whatever its ordinal.
            outdated = {place(pod) for pod in pods if not is_current(spec, pod)}
            fleets = Counter(each[:2] for each in outdated) if by_role(spec) else {0: len({g for g, *_ in outdated})}
            partition = limits(spec, spec["template"]["roles"][0] if by_role(spec) else None).partition
            assert max(fleets.values(), default=0) <= partition, "did not end on the last template"
            return
        for group in groups[0 if by_role(spec) else limits(spec).partition :]:
            members = [pod for pod in pods if place(pod)[0] == group]
            assert {place(pod)[1] for pod in members} == {role["name"] for role in spec["template"]["roles"]}
            for role in spec["template"]["roles"]:
                ids = sorted({place(pod)[2] for pod in members if place(pod)[1] == role["name"]})
                assert len(ids) == role["replicas"] or is_autoscaled(spec, role["name"])
                updated = ids[limits(spec, role).partition if by_role(spec) else 0 :]
                used = {(role["name"], *made_from(pod)) for pod in members if place(pod)[2] in updated}
                assert used <= shapes(spec), "did not end on the last template"
