"""A state machine over the real planner and executor. KTHENA_LONG=N runs N random examples of each mode."""

import os
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from kthena import MODEL_SERVING, Label
from kthena.controller import reconciler
from kthena.k8s.kinds import CONFIG_MAP, CONTROLLER_REVISION, POD
from kthena.plan import fleet, scaling
from kthena.plan.memo import Memo, Outcome
from kthena.plan.planner import plan
from tests.simulation.cluster import Simulation
from tests.simulation.oracle import Oracle
from tests.support.site import POD_GROUP, SERVICE
from tests.support.specs import BY_ROLE, plugin, role, rolling, serving, template

LONG = int(os.environ.get("KTHENA_LONG", 0))
SETTINGS = settings(
    max_examples=LONG or 8,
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


class Machine(RuleBasedStateMachine):
    mode = "groups"

    def __init__(self):
        super().__init__()
        self.oracle = Oracle()
        self.simulation = self.oracle.simulation = Simulation(self.oracle.before_write)
        self.server = self.simulation.server
        self.shapes = {"a": ("v1", 1), "b": ("v1", 0)}
        self.counts = {"a": 3 if self.mode == "roles" else 1, "b": 1, "c": 1}

    def manifest(self):
        budget = dict(zip(("maxUnavailable", "maxSurge", "partition"), self.budget, strict=True))
        roles = [
            role(name, self.counts[name], workers, template(image), **(budget if self.mode == "roles" else {}))
            for name, (image, workers) in self.shapes.items()
        ]
        chain = [plugin("routed")]
        if self.mode in ("availability", "resourceUtil"):
            chain.append(plugin("progressive-rollout", strategy=self.mode, stepPercent=25, stageTimeoutSeconds=600))
        strategy = BY_ROLE if self.mode == "roles" else rolling(**budget)
        return serving(
            *roles, replicas=self.replicas, rolloutStrategy=strategy, recoveryPolicy=self.policy, plugins=chain
        )

    def apply(self):
        self.server.apply(self.manifest())
        self.oracle.edited(self.manifest()["spec"])

    def pick(self, choice):
        names = sorted(pod["metadata"]["name"] for pod in self.oracle.pods())
        return names[choice % len(names) :][:1] if names else []

    @initialize(
        replicas=st.integers(1, 5),
        budget=budgets,
        policy=st.sampled_from(["RoleRecreate", "None", "ServingGroupRecreate"]),
    )
    def start(self, replicas, budget, policy):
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

    @rule(budget=budgets)
    def edit_budget(self, budget):
        self.budget = budget
        self.apply()

    @rule(choice=some, what=st.sampled_from(["ready", "unready", "exited", "crashed", "evicted", "deleted", "gone"]))
    def pod_event(self, choice, what):
        for name in self.pick(choice):
            if what in ("deleted", "gone"):
                (self.server.delete if what == "deleted" else self.server.remove)(POD, name)
            elif self.server.pods[name].get("status", {}).get("phase") != "Failed":
                self.server.report(name, what)

    @rule(group=st.integers(0, 5))
    def stranger_takes_a_name(self, group):
        name, labels = f"llm-{group}-a-0-0", {Label.NAME: "llm", Label.GROUP_NAME: f"llm-{group}"}
        if name not in self.server.pods:
            self.server.put(POD, {"metadata": {"name": name, "labels": labels}, **template()})

    @rule(seconds=st.sampled_from([1, 10, 400]))
    def wait(self, seconds):
        self.server.now += seconds

    @rule(
        kinds=st.sets(st.sampled_from([MODEL_SERVING, POD, CONFIG_MAP, CONTROLLER_REVISION, SERVICE, POD_GROUP])),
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
        if nodes:
            self.simulation.run_nodes()

    @rule(rounds=st.integers(1, 3))
    def run_without_faults(self, rounds):
        for _ in range(rounds):
            self.simulation.run_nodes()
            self.simulation.quiesce()

    def teardown(self):
        """The faults stop, and the user ends on a template that works."""
        if not hasattr(self, "policy"):
            return
        for name in self.server.pods.keys() - {pod["metadata"]["name"] for pod in self.oracle.pods()}:
            self.server.remove(POD, name)
        self.shapes = {name: ("final", 1) if name == "a" else ("v1", 0) for name in self.shapes}
        # A partition would keep a bad template for good.
        if self.oracle.has_seen("bad"):
            self.budget = (*self.budget[:2], 0)
        self.apply()
        self.simulation.settle()
        self.oracle.check_converged(self.manifest()["spec"])
        self.simulation.restart()
        assert self.simulation.quiesce() == []


def machine(mode):
    return type("Machine", (Machine,), {"mode": mode})


@pytest.mark.parametrize("mode", ["groups", "roles", "availability", "resourceUtil"])
def test_invariants_hold_under_faults_and_it_converges_and_plans_as_from_scratch(mode, monkeypatch):
    passed_over = []

    def checked_plan(observed, memo, now):
        fresh = Memo(memo.builder.registry)
        fresh.builder, fresh.outcomes, fresh.in_sync = memo.builder, dict(memo.outcomes), dict(memo.in_sync)
        passed_over.extend(each for each in memo.groups.values() if each.resting and each.resting.rest)
        made = plan(observed, memo, now)
        if made.dry_run is None:
            while (expected := plan(observed, fresh, now)).dry_run:
                fresh.dry_runs[expected.dry_run.key] = Outcome(now)
            assert decisions(made) == decisions(expected)
        return made

    monkeypatch.setattr(reconciler, "plan", checked_plan)

    run_state_machine_as_test(machine(mode), settings=SETTINGS)

    assert len(passed_over) > 100


def decisions(made):
    return made.memory, made.steps, made.presumed_lost, made.evidence, made.wake_at, made.groups, made.report(())[0]


def looser(function, **change):
    def broken(units, budget):
        return function(units, replace(budget, **{key: getattr(budget, key) + n for key, n in change.items()}))

    return broken


@pytest.mark.parametrize(
    ("module", "name", "broken", "complaint"),
    [
        (fleet, "next_to_update", looser(fleet.next_to_update, max_unavailable=1), "broke maxUnavailable"),
        (fleet, "surge_ordinals", looser(fleet.surge_ordinals, max_surge=1), "exceeded maxSurge"),
        (scaling, "_revision_for_new_replica", lambda situation, *_: situation.update, "mixed a group's templates"),
    ],
    ids=["max-unavailable", "max-surge", "templates"],
)
def test_a_broken_planner_is_caught(monkeypatch, module, name, broken, complaint):
    monkeypatch.setattr(module, name, broken)
    until_caught = settings(SETTINGS, max_examples=300, derandomize=True, report_multiple_bugs=False)

    with pytest.raises(AssertionError, match=complaint):
        run_state_machine_as_test(machine("groups"), settings=until_caught)
