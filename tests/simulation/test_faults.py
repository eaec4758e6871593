"""A state machine over the real planner and executor. KTHENA_LONG=N runs N random examples of each mode."""

import os
from dataclasses import replace
from itertools import compress

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from kthena import MODEL_SERVING, Label
from kthena.api import names
from kthena.api.budget import Budget
from kthena.client.store import State
from kthena.controller import reconciler
from kthena.k8s.kinds import CONFIG_MAP, CONTROLLER_REVISION, POD
from kthena.plan import budgets as limits
from kthena.plan import drain, scaling
from kthena.plan.cache import Cache
from kthena.plan.planner import plan, status_after
from kthena.state.snapshot import Outcome
from plugins_builtin import role_rollout
from plugins_builtin.autoscaler.role_scale import ROLE_SCALE
from tests.builtin.test_volume_claims import claim
from tests.simulation.cluster import KEY, Simulation
from tests.simulation.oracle import ROLES, Oracle, is_labelled, place, uid
from tests.support.site import POD_GROUP, SERVICE
from tests.support.specs import BY_ROLE, plugin, role, rolling, serving, template

LONG = int(os.environ.get("KTHENA_LONG", 0))
SETTINGS = settings(
    max_examples=LONG or 6,
    stateful_step_count=40,
    derandomize=not LONG,
    deadline=None,
    database=None,
    # Shrinking takes minutes, and the steps that failed are printed without it.
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)

budgets = st.tuples(st.integers(0, 2), st.integers(0, 2), st.sampled_from([0, 0, 1, 2])).filter(lambda b: b[0] or b[1])
shapes = st.tuples(st.sampled_from(["v1", "v2", "v3", "bad"]), st.integers(0, 1))
faults = st.lists(st.sampled_from(["ok"] * 4 + ["refused", "dropped", "unanswered", "crash"]), max_size=10)
some = st.integers(0, 1000)
CHILDREN = [POD, CONFIG_MAP, CONTROLLER_REVISION, SERVICE, POD_GROUP]
PACED = plugin("role-rollout", maxUnavailableGroups=1, maxSkewPercent=25)
EXTRAS = [
    plugin("in-place-update"),
    plugin("start-order", after={"a": ["b"]}, workersAfterEntry="Running"),
    plugin("volume-claims", templates=[claim()]),
    plugin("autoscaler", {"roles": ["b"]}, maxReplicas=20),
    PACED,
    plugin("node-failover"),
]


class Machine(RuleBasedStateMachine):
    mode, offered = "groups", EXTRAS

    def __init__(self):
        super().__init__()
        self.oracle = Oracle()
        self.simulation = self.oracle.simulation = Simulation(self.oracle.before_write)
        self.server = self.simulation.server
        self.shapes = {"a": ("v1", 1), "b": ("v1", 0)}
        self.counts = {"a": 3 if self.mode == "roles" else 1, "b": 1, "c": 1}
        self.hooked, self.stopped, self.mistake = False, False, None

    def manifest(self):
        budget = dict(zip(("maxUnavailable", "maxSurge", "partition"), self.budget, strict=True))
        listed = {} if self.mode == "roles" else {"metadata": {"annotations": {ROLES: " ".join(self.shapes)}}}
        roles = [
            role(name, self.counts[name], workers, template(image) | listed, **(budget if self.mode == "roles" else {}))
            for name, (image, workers) in self.shapes.items()
        ]
        chain = [plugin("routed", drainSeconds=self.drain[0]), *[plugin("cool")] * self.drain[1]]
        chain += [each for each in self.extras if each["name"] != "role-rollout" or self.mode == "roles"]
        if self.hooked or self.mistake == "hook config":
            chain.append(plugin("warm", typo=1) if self.mistake == "hook config" else plugin("warm"))
        if self.mistake == "plugin name":
            chain.append(plugin("typo"))
        if self.mistake == "role name":
            roles.append(role("Not A Name"))
        if self.mode in ("availability", "resourceUtil"):
            chain.append(plugin("progressive-rollout", strategy=self.mode, stepPercent=25, stageTimeoutSeconds=600))
        strategy = BY_ROLE if self.mode == "roles" else rolling(**budget)
        return serving(
            *roles,
            replicas=self.replicas,
            rolloutStrategy=strategy,
            recoveryPolicy=self.policy,
            plugins=chain,
            annotations={names.STOP: "true"} if self.stopped else None,
        )

    def apply(self):
        self.server.apply(self.manifest())
        self.oracle.edited(self.server.objects[MODEL_SERVING][KEY[1]], valid=self.mistake is None)

    def catch_up(self):
        """The controller sees all that has happened, so there is no doubt about which valid spec it saw last."""
        self.server.unlistable.clear()
        self.simulation.quiesce()

    def remove_strangers(self):
        for name in self.server.pods.keys() - {pod["metadata"]["name"] for pod in self.oracle.pods()}:
            self.server.remove(POD, name)

    def pick(self, choice):
        ours = sorted(pod["metadata"]["name"] for pod in self.oracle.pods())
        return ours[choice % len(ours) :][:1] if ours else []

    @initialize(
        replicas=st.integers(1, 5),
        budget=budgets,
        policy=st.sampled_from(["RoleRecreate", "None", "ServingGroupRecreate"]),
        hooked=st.booleans(),
        drain=st.tuples(st.sampled_from([0, 10, 10]), st.booleans()),
        extras=st.tuples(*[st.booleans()] * len(EXTRAS)),
    )
    def start(self, replicas, budget, policy, hooked, drain=(0, False), extras=()):
        """`drain` is the route's seconds, and whether there is a drain hook."""
        self.hooked, self.drain, self.extras = hooked, drain, list(compress(self.offered, extras))
        self.replicas, self.budget = min(replicas, 2) if self.mode == "roles" else replicas, budget
        self.policy = "RoleRecreate" if (self.mode, policy) == ("roles", "ServingGroupRecreate") else policy
        self.apply()
        self.simulation.settle()

    @rule(name=st.sampled_from("abc"), shape=shapes, then=faults)
    def edit_template(self, name, shape, then):
        self.shapes[name] = shape
        self.apply()
        self.step(then, nodes=False)

    @rule()
    def remove_role(self):
        self.shapes.pop("c", None)
        self.apply()

    @rule(replicas=st.integers(0, 5))
    def scale(self, replicas):
        self.replicas = min(replicas, 2) if self.mode == "roles" else replicas
        self.apply()

    @rule(name=st.sampled_from("ab"), replicas=st.integers(1, 3))
    def scale_role(self, name, replicas):
        self.counts[name] = replicas
        self.apply()

    @precondition(lambda self: self.server.objects[ROLE_SCALE])
    @rule(total=st.integers(0, 7))
    def autoscale(self, total):
        self.server.put(ROLE_SCALE, self.server.objects[ROLE_SCALE]["llm-b"] | {"spec": {"replicas": total}})

    @rule(name=st.sampled_from(["a", "b", None]), seconds=st.sampled_from([0, 700]))
    def scale_up_with_no_room(self, name, seconds):
        """A role or the groups grow, and the new pods stay Pending, perhaps for longer than a stage may take."""
        self.simulation.room = 0
        if name is None:
            self.scale(min(5, self.replicas + 1))
        else:
            self.scale_role(name, min(3, self.counts[name] + 1))
        self.run_without_faults(2)
        self.wait(seconds)

    @precondition(lambda self: self.mistake is None)
    @rule(mistake=st.sampled_from(["hook config", "plugin name", "role name"]))
    def break_spec(self, mistake):
        self.catch_up()
        in_traffic = {uid(pod) for pod in self.oracle.pods() if is_labelled(pod)}
        self.mistake = mistake
        self.apply()
        self.catch_up()
        assert in_traffic <= {uid(pod) for pod in self.oracle.pods() if is_labelled(pod)}, "a typo cost traffic"

    @precondition(lambda self: self.mistake)
    @rule()
    def mend_spec(self):
        self.mistake = None
        self.apply()

    @precondition(lambda self: self.mistake is None)
    @rule(calls=st.sampled_from(["pass", "fail", "hang", None]))
    def set_ready_hook(self, calls):
        """Has the hook in the chain, with calls that end this way, or takes it out."""
        self.simulation.hooks = calls or "pass"
        if self.hooked != bool(calls):
            self.catch_up()
            self.hooked = bool(calls)
            self.apply()
            self.catch_up()

    @rule(kind=st.sampled_from(CHILDREN), state=st.sampled_from([State.FAILING, State.STARTING]), then=faults)
    def fail_a_list(self, kind, state, then):
        """The list is refused, or gets no answer."""
        self.server.unlistable = {kind: state}
        self.step(then, nodes=True)

    @precondition(
        lambda self: self.stopped or self.simulation.room == 0 or self.server.unlistable or self.simulation.stuck
    )
    @rule()
    def end_outages(self):
        self.server.unlistable.clear()
        self.simulation.stuck.clear()
        self.simulation.room, self.stopped = None, False
        self.apply()

    @rule(then=faults, briefly=st.booleans())
    def stop(self, then, briefly):
        self.stopped = True
        self.apply()
        self.step(then, nodes=False)
        self.stopped = not briefly
        self.apply()

    @precondition(lambda self: not self.stopped and self.mistake is None)
    @rule(then=faults, restart=st.booleans())
    def stop_fully_and_start(self, then, restart):
        self.remove_strangers()
        self.simulation.stuck.clear()
        self.catch_up()
        self.simulation.run()
        spec = self.manifest()["spec"]
        before = self.oracle.protected(spec)
        self.stop(then, briefly=False)
        self.simulation.settle()
        assert not self.oracle.pods(), "a pod outlived the stop"
        if restart:
            self.simulation.restart()
        self.stopped = False
        self.apply()
        self.simulation.quiesce()
        after = self.oracle.protected(spec)
        for key in before.keys() & after.keys():
            if len(before[key]) == len(after[key]):
                assert after[key] == before[key], "a stop moved protected units to another revision"

    @rule(budget=budgets)
    def edit_budget(self, budget):
        self.budget = budget
        self.apply()

    @rule(choice=some, what=st.sampled_from(["ready", "unready", "exited", "crashed", "evicted", "deleted", "gone"]))
    def pod_event(self, choice, what):
        for name in self.pick(choice):
            self.oracle.disturb(place(self.server.pods[name])[0])
            if self.policy == "ServingGroupRecreate" and what not in ("ready", "unready"):
                self.oracle.forfeit(place(self.server.pods[name])[0])
            if what in ("deleted", "gone"):
                (self.server.delete if what == "deleted" else self.server.remove)(POD, name)
            elif self.server.pods[name].get("status", {}).get("phase") != "Failed":
                self.server.report(name, what)

    @rule(choice=some, seconds=st.sampled_from([0, 200]))
    def node_dies(self, choice, seconds):
        for name in self.pick(choice):
            self.simulation.stuck.add(uid(self.server.pods[name]))
        self.pod_event(choice, "deleted")
        self.run_without_faults(1)
        self.wait(seconds)
        self.run_without_faults(1)

    @rule(group=st.integers(0, 5))
    def stranger_takes_a_name(self, group):
        name, labels = f"llm-{group}-a-0-0", {Label.NAME: "llm", Label.GROUP_NAME: f"llm-{group}"}
        if name not in self.server.pods:
            self.server.put(POD, {"metadata": {"name": name, "labels": labels}, **template()})

    @rule(seconds=st.sampled_from([1, 10, 400]))
    def wait(self, seconds):
        self.server.now += seconds

    @rule(
        kinds=st.sets(st.sampled_from([MODEL_SERVING, *CHILDREN])),
        limit=st.sampled_from([1, 3, None]),
        then=faults,
    )
    def reconcile_on_stale_caches(self, kinds, limit, then):
        self.simulation.caches.deliver(kinds, limit)
        self.simulation.reconcile(then)
        self.simulation.reconcile()

    @rule(then=faults, nodes=st.booleans())
    def step(self, then, nodes):
        for injected in ((), then):
            self.simulation.caches.deliver()
            self.simulation.reconcile(injected)
        self.simulation.run_hooks()
        if nodes:
            self.simulation.run_nodes()

    @rule(rounds=st.integers(1, 3))
    def run_without_faults(self, rounds):
        for _ in range(rounds):
            self.simulation.run_nodes()
            self.simulation.quiesce()
            self.server.now += self.drain[0] / 2

    def teardown(self):
        """The faults stop, and the user ends on a template that works."""
        if not hasattr(self, "policy"):
            return
        self.remove_strangers()
        self.mistake, self.simulation.hooks = None, "pass"
        self.end_outages()
        self.shapes = {name: ("final", 1) if name == "a" else ("v1", 0) for name in self.shapes}
        # A partition would keep a bad template for good.
        if self.oracle.has_seen("bad"):
            self.budget = (*self.budget[:2], 0)
        self.apply()
        self.simulation.settle()
        self.oracle.check_converged(self.manifest()["spec"])
        assert not self.simulation.activity()
        self.simulation.restart()
        assert self.simulation.quiesce() == []
        if self.budget[2]:
            self.stop_fully_and_start((), restart=False)


def machine(mode, without=(), offered=EXTRAS):
    return type(
        "Machine", (Machine,), {"mode": mode, "offered": offered} | dict.fromkeys(without, lambda *_, **__: None)
    )


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["groups", "roles", "availability", "resourceUtil"])
def test_invariants_hold_under_faults_and_it_converges_and_plans_as_from_scratch(mode, monkeypatch):
    hits = []

    def checked_plan(snapshot, cache):
        before = cache.hits
        made = plan(snapshot, cache)
        hits.append(cache.hits - before)
        empty = Cache(cache.builder.registry)
        # Chains are told apart by identity, and a dry run's outcome is kept under its chain.
        empty.builder = cache.builder
        dry_runs = dict(snapshot.outcomes.dry_runs)
        if made.dry_run is None:
            afresh = replace(snapshot, outcomes=replace(snapshot.outcomes, dry_runs=dry_runs))
            while (expected := plan(afresh, empty)).dry_run:
                dry_runs[expected.dry_run.key] = Outcome(snapshot.now)
            assert decisions(made) == decisions(expected)
        return made

    monkeypatch.setattr(reconciler, "plan", checked_plan)

    run_state_machine_as_test(machine(mode), settings=SETTINGS)

    assert sum(hits) > 100


def decisions(made):
    effects = replace(made.effects, calls=[call.id for call in made.effects.calls])
    return made.memory, made.steps, effects, made.announced, status_after(made)


def looser(function, **change):
    def loosened(budget):
        return replace(budget, **{key: getattr(budget, key) + n for key, n in change.items()})

    return lambda *arguments: function(*(loosened(each) if isinstance(each, Budget) else each for each in arguments))


def hasty(ctx, stop, record, rules, effects):
    return record.drained_at is not None


@pytest.mark.parametrize(
    ("module", "name", "broken", "complaint"),
    [
        (
            limits,
            "next_to_replace",
            looser(limits.next_to_replace, max_unavailable=1),
            "broke maxUnavailable",
        ),
        (limits, "surge_ordinals", looser(limits.surge_ordinals, max_surge=1), "exceeded maxSurge"),
        (scaling, "_revision_for_new_replica", lambda ctx, *_: ctx.update, "mixed a group's templates"),
        (drain, "_is_drained", hasty, "was not drained"),
    ],
    ids=["max-unavailable", "max-surge", "templates", "drain"],
)
@pytest.mark.slow
def test_a_broken_planner_is_caught(monkeypatch, module, name, broken, complaint):
    monkeypatch.setattr(module, name, broken)
    until_caught = settings(SETTINGS, max_examples=300, derandomize=True, report_multiple_bugs=False)
    # These hold rollouts up, and so only make the search longer.
    slow = ("stop", "stop_fully_and_start", "break_spec", "fail_a_list", "set_ready_hook", "scale_up_with_no_room")
    slow += ("node_dies",)

    with pytest.raises(AssertionError, match=complaint):
        run_state_machine_as_test(machine("groups", without=slow, offered=()), settings=until_caught)


@pytest.mark.parametrize(
    ("name", "broken", "image_of_b", "complaint"),
    [
        ("groups_in", lambda limit, groups: limit + 1, "v1", "broke maxUnavailableGroups"),
        ("_limits", lambda roles, skew: (), "bad", "broke maxSkewPercent"),
    ],
    ids=["groups", "skew"],
)
def test_a_broken_pace_is_caught(monkeypatch, name, broken, image_of_b, complaint):
    def roll():
        run = machine("roles", offered=[PACED])()
        run.start(replicas=2, budget=(1, 0, 0), policy="RoleRecreate", hooked=False, extras=[True])
        run.shapes = {"a": ("v2", 1), "b": (image_of_b, 0)}
        run.apply()
        run.simulation.run()

    roll()
    monkeypatch.setattr(role_rollout, name, broken)

    with pytest.raises(AssertionError, match=complaint):
        roll()
