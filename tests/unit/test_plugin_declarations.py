"""What a plugin declares about its entries, and what it can learn and say about its companions."""

import pytest

from kthena import CONFIG_MAP, DEPLOYMENT, SERVICE, Condition, Live, Plugin, hookimpl, stamp
from kthena.testing import Rejected, render
from tests.builtin.serving_bench import Bench, other, verdict
from tests.support.specs import plugin, serving


class Tally(Plugin):
    mark: str = "x"

    @hookimpl
    def on_pod_create(self, pod):
        annotations = pod["metadata"]["annotations"]
        annotations["tally"] = annotations.get("tally", "") + self.mark


def declaring(**declarations):
    return {"tally": type("Declaring", (Tally,), {"__module__": __name__, **declarations})}


ROLES, TARGET = {"roles": ["server"]}, {"target": "Entry"}


@pytest.mark.parametrize(
    ("declarations", "scope", "error"),
    [
        ({"takes_no_scope": True}, ROLES, "scope: cannot be set: tally takes no scope"),
        ({"takes_no_scope": "it counts groups"}, TARGET, "scope: cannot be set: it counts groups"),
        ({"takes_no_scope": True}, {"roles": [], "target": "All"}, None),
        ({"takes_no_roles": True}, ROLES, "scope.roles: must be unset: tally takes no scope.roles"),
        ({"takes_no_roles": True}, TARGET, None),
        ({"takes_no_target": True}, TARGET, "scope.target: cannot be set: tally takes no scope.target"),
        ({"takes_no_target": True}, ROLES, None),
    ],
)
def test_only_the_declared_part_of_a_scope_is_refused(declarations, scope, error):
    manifest = serving(plugins=[plugin("tally", scope)])
    if error is None:
        assert render(manifest, declaring(**declarations)).pods
    else:
        with pytest.raises(Rejected, match=rf"spec.plugins\[0\].{error}$"):
            render(manifest, declaring(**declarations))


def test_a_plugin_that_is_listed_once_refuses_another_entry_and_runs_an_exact_repeat_once():
    once = declaring(listed_once=True)
    with pytest.raises(Rejected, match=r"spec.plugins\[1\]: can be listed only once$"):
        render(serving(plugins=[plugin("tally"), plugin("tally", mark="y")]), once)

    (pod,) = render(serving(plugins=[plugin("tally")] * 2), once).pods
    assert pod["metadata"]["annotations"]["tally"] == "x"


class Cache(Plugin):
    writes = (CONFIG_MAP,)

    data: Live[dict[str, str]] = {}

    def _object(self):
        return stamp(other(CONFIG_MAP, "cache", data=self.data))

    @hookimpl
    def serving_companions(self):
        yield self._object()

    @hookimpl
    def status_conditions(self, ctx):
        yield Condition("Applied", ctx.cluster.is_applied(self._object()))


def test_a_companion_is_applied_only_after_its_write_and_not_while_it_is_deleted():
    bench = Bench(plugins={"cache": Cache})

    for data in ({"a": "1", "b": "2"}, {"a": "1"}):
        bench.apply(serving(plugins=[plugin("cache", data=data)]))
        seen = [found[0] for _ in bench.plans() if (found := verdict(bench, "Applied"))]
        assert (seen[0], seen[-1]) == ("False", "True")

    bench.patch(CONFIG_MAP, "cache", metadata={"deletionTimestamp": "2030-01-01T00:00:00Z"})
    assert verdict(bench, "Applied")[0] == "False"


def test_a_stamp_leaves_out_metadata_and_the_keys_that_it_ignores():
    def stamped(name, **spec):
        return stamp(other(DEPLOYMENT, name, spec=spec), ignoring=["replicas"])["metadata"]["annotations"]

    assert stamped("a", replicas=1) == stamped("b", replicas=2) != stamped("a", replicas=1, paused=True)


@pytest.mark.parametrize(
    ("obj", "error"),
    [(other(CONFIG_MAP, "a"), "pass it through kthena.stamp"), (stamp(other(SERVICE, "a")), "not in the plugin's")],
)
def test_a_question_that_has_no_answer_is_explained(obj, error):
    class Asking(Cache):
        @hookimpl
        def status_conditions(self, ctx):
            ctx.cluster.is_applied(obj)

    with pytest.raises(Rejected, match=error):
        render(serving(plugins=[plugin("asking")]), {"asking": Asking})


class Worker(Plugin):
    writes = (DEPLOYMENT, CONFIG_MAP)

    @hookimpl
    def serving_companions(self):
        yield other(DEPLOYMENT, "worker", spec={})

    @hookimpl
    def status_conditions(self, ctx):
        yield Condition("WorkerUp", "status" in (ctx.cluster.get(DEPLOYMENT, "worker") or {}))


class SimulatedWorker(Worker):
    @hookimpl
    def simulate_status(self, obj):
        assert obj["kind"] == DEPLOYMENT.kind, "the controller's record is no companion"
        return {"readyReplicas": 1} if obj["metadata"]["name"] == "worker" else None


@pytest.mark.parametrize(("worker", "expected"), [(Worker, "False"), (SimulatedWorker, "True")])
def test_offline_a_companion_has_a_status_only_if_a_plugin_simulates_one(worker, expected):
    made = render(serving(plugins=[plugin("endpoint-picker"), plugin("worker")]), {"worker": worker})

    assert (verdict(made, "WorkerUp")[0], verdict(made, "SchedulerWorkloadReady")[0]) == (expected, "True")
