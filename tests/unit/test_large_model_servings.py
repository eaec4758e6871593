"""The work of a plan, counted in hook calls and groups, not timed."""

from kthena import Plugin, hookimpl
from kthena.k8s.kinds import POD
from kthena.offline.simulator import Simulator
from kthena.plan.actions import MAX_CREATES
from kthena.plan.cache import Cache
from kthena.plan.planner import plan
from kthena.plugins.registry import Registry
from tests.support.site import SERVICE
from tests.support.specs import plugin, role, serving

PARSED = []
STEPS_FOR_EACH_GROUP = 4


class Counted(Plugin):
    def model_post_init(self, context):
        PARSED.append(self)

    @hookimpl
    def on_pod_create(self):
        pass


def test_work_is_bounded_in_a_bring_up_an_event_and_a_restart():
    registry = Registry({"counted": Counted})
    usage, simulator = registry.get("counted").usage["on_pod_create"], Simulator(registry, 0)
    simulator.apply(serving(role(workers=4), replicas=240, plugins=[plugin("counted")]))

    creates = [sum(write.kind == POD for write in made.writes) for made in simulator.plans()]
    assert [count for count in creates if count] == [MAX_CREATES, MAX_CREATES, 200] and usage.calls < 1200 * 1.5
    assert len(simulator.world.children(SERVICE)) == 240 and len(PARSED) == 1

    simulator.settle()
    simulator.world.remove(POD, "llm-77-server-0-3")
    calls, hits = usage.calls, simulator.cache.hits
    plan(simulator.snapshot(), simulator.cache)
    assert simulator.cache.hits - hits == STEPS_FOR_EACH_GROUP * 239
    simulator.settle()
    assert usage.calls == calls + 5 and simulator.serving["status"]["availableReplicas"] == 240

    simulator.world.remove(SERVICE, "llm-239-server-0-0")
    cache, plans = Cache(registry), []
    while not plans or plans[-1].effects.wake_at == 0:
        calls = usage.calls
        plans.append(plan(simulator.snapshot(), cache))
        assert usage.calls - calls <= MAX_CREATES + 2
    assert [list(map(str, made.writes)) for made in plans] == [[], [], ["create Service llm-239-server-0-0"]]
