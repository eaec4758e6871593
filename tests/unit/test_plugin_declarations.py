"""What a plugin declares about its entries, and what it can learn and say about its companions."""

from typing import ClassVar

import pytest

from kthena import CONFIG_MAP, DEPLOYMENT, POD, SERVICE, Condition, Live, Plugin, PluginEntry, hookimpl, stamp
from kthena.offline.simulator import Simulator
from kthena.plugins.class_checks import HOOKS
from kthena.plugins.declarations import Declarations
from kthena.plugins.registry import Registry
from kthena.testing import Rejected, render
from tests.builtin.serving_bench import Bench, other, route, verdict
from tests.support.specs import plugin, serving
from tests.unit.command_line import kthena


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


def test_a_stamp_refuses_one_key_in_place_of_a_list():
    with pytest.raises(TypeError, match=r"such as \['replicas'\]"):
        stamp(other(DEPLOYMENT, "a", spec={}), ignoring="replicas")


def test_an_exact_repeat_of_a_plugin_that_is_listed_once_expands_the_chain_once():
    class Adding(Plugin):
        listed_once = True

        @hookimpl
        def expand_chain(self, rest):
            return [PluginEntry(name="tally"), *rest]

    (pod,) = render(serving(plugins=[plugin("adding")] * 2), {"adding": Adding, "tally": Tally}).pods
    assert pod["metadata"]["annotations"]["tally"] == "x"


class Worker(Plugin):
    writes = (DEPLOYMENT, SERVICE, CONFIG_MAP)

    replicas: int = 2

    @hookimpl
    def serving_companions(self):
        yield other(DEPLOYMENT, "worker", spec={"replicas": self.replicas})
        yield other(SERVICE, "worker", spec={})


class SimulatedWorker(Worker):
    @hookimpl
    def simulate_status(self, obj):
        assert obj["kind"] != CONFIG_MAP.kind, "the controller's record is no companion"
        assert "status" not in obj
        return {"observedGeneration": obj["metadata"]["generation"]}


def simulated(worker, *replicas):
    """The statuses of the Deployment and the Service, after an edit for each number."""
    simulator = Simulator(Registry({"worker": worker}), now=0)
    for count in replicas:
        simulator.apply(serving(plugins=[plugin("worker", replicas=count)]))
        simulator.settle()
    assert not any("generation" in obj["metadata"] for obj in simulator.created.values())
    return [simulator.world.body(kind, "worker").get("status") for kind in (DEPLOYMENT, SERVICE)]


def test_offline_only_a_deployment_has_a_status_that_no_plugin_simulates():
    assert simulated(Worker, 2) == [{"availableReplicas": 2}, None]


def test_a_simulated_status_follows_the_generation():
    assert simulated(SimulatedWorker, 2, 2) == [{"observedGeneration": 1}] * 2
    assert simulated(SimulatedWorker, 2, 3) == [{"observedGeneration": 2}, {"observedGeneration": 1}]


NEWER_NAMES = (
    *("describe_route", "describe_picker", "simulate_status", "drain_traffic"),
    *("on_event", "on_pod_drain", "on_pod_removed", "drain_limit", *Declarations._fields),
)
MEMBERS = {
    "method": lambda name: {name: lambda self: "own"},
    "property": lambda name: {name: property(lambda self: "own")},
    "constant": lambda name: {name: 7, "__annotations__": {name: ClassVar[int]}},
    "field": lambda name: {name: "own", "__annotations__": {name: str}},
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("member", MEMBERS)
@pytest.mark.parametrize("name", NEWER_NAMES)
def test_an_older_plugin_may_use_a_newer_name_for_its_own_ends(name, member, caplog):
    older = type("Older", (Cache, Tally), {"__module__": __name__, **MEMBERS[member](name)})
    child = type("Child", (older,), {"__module__": __name__})
    chain = [plugin("child", ROLES | TARGET), route()]

    made = render(serving(plugins=chain), {"child": child})

    assert made.pods[0]["metadata"]["annotations"]["tally"] == "x" and verdict(made, "Applied")[0] == "True"
    assert member != "field" or getattr(child(), name) == "own"
    is_harmless = name == "drain_limit" or (member == "field" and name in HOOKS)
    assert (f"plugin 'child': {name} " in caplog.text) != is_harmless


def test_the_plugins_command_shows_the_declarations():
    class Full(Worker):
        derived, replaceable, listed_once, takes_no_roles = (POD,), (SERVICE,), True, "why"

        @hookimpl
        def on_pod_drain(self): ...

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "Full", Full)
        lines = kthena("plugins", "full", f"--plugin=full={__name__}:Full").out.splitlines()

    assert {" ".join(line.split()) for line in lines} >= {
        "Derived: pods",
        "Replaceable: services",
        "Declares: listed once, takes no scope.roles",
        "Drains: for at most 3600 s",
    }
