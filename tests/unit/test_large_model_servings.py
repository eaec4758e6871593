"""The work of a plan, counted in hook calls and groups, not timed."""

from kthena import Plugin, hookimpl
from kthena.k8s.kinds import POD
from kthena.plan.actions import MAX_CREATES
from kthena.plan.memo import Memo
from kthena.plan.observed import Observed
from kthena.plan.planner import plan, survey
from kthena.plan.rehearsal import Rehearsal
from kthena.plugins.registry import Registry
from tests.support.site import SERVICE
from tests.support.specs import plugin, role, serving

PARSED = []


class Counted(Plugin):
    def model_post_init(self, context):
        PARSED.append(self)

    @hookimpl
    def on_pod_create(self):
        pass


def test_work_is_bounded_in_a_bring_up_an_event_and_a_restart():
    registry = Registry({"counted": Counted})
    usage, rehearsal = registry.get("counted").usage["on_pod_create"], Rehearsal(registry, 0)
    rehearsal.apply(serving(role(workers=4), replicas=240, plugins=[plugin("counted")]))

    creates = [sum(write.kind == POD for write in made.writes) for made in rehearsal.plans()]
    assert [count for count in creates if count] == [MAX_CREATES, MAX_CREATES, 200] and usage.calls < 1200 * 1.5
    assert len(rehearsal.world.children(SERVICE)) == 240 and len(PARSED) == 1

    rehearsal.settle()
    rehearsal.world.remove(POD, "llm-77-server-0-3")
    observed, calls = Observed(rehearsal.serving, rehearsal.world), usage.calls
    assert [group.ordinal for group in survey(observed, rehearsal.memo, 0).active] == [77]
    rehearsal.settle()
    assert usage.calls == calls + 5 and rehearsal.serving["status"]["availableReplicas"] == 240

    rehearsal.world.remove(SERVICE, "llm-239-server-0-0")
    memo, plans = Memo(registry), []
    while not plans or plans[-1].wake_at == 0:
        calls = usage.calls
        plans.append(plan(Observed(rehearsal.serving, rehearsal.world), memo, 0))
        assert usage.calls - calls <= MAX_CREATES + 2
    assert [list(map(str, made.writes)) for made in plans] == [[], [], ["create Service llm-239-server-0-0"]]
