"""Everything that one plan knows and has decided so far. Each stage of the planner reads it and adds to it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from kthena.api import names
from kthena.api.budget import Budget
from kthena.api.models import ModelServing, ModelServingSpec
from kthena.k8s.kinds import Kind
from kthena.k8s.objects import Object
from kthena.k8s.times import parse_time
from kthena.plan.actions import HookCall, Plan
from kthena.plan.catalog import Catalog
from kthena.plan.memo import Memo, Recall
from kthena.plan.resting import rouse
from kthena.plan.units import Group
from kthena.plugins.cluster import Read
from kthena.plugins.contexts import GroupState, ServingContext
from kthena.plugins.instance import HookError
from kthena.plugins.results import Condition
from kthena.plugins.steering import Step
from kthena.render.live import LiveSpec
from kthena.state.pods import PodView, Trouble
from kthena.state.record import Record
from kthena.state.snapshot import Holdings, Members, ObjectView, World


@dataclass
class Situation:
    now: float
    live: LiveSpec
    old_status: Object
    world: World
    memo: Memo
    recall: Recall
    catalog: Catalog
    old_record: Record
    record: Record
    holdings: Holdings
    groups: list[Group] = field(default_factory=list)
    plan: Plan = field(default_factory=Plan)
    children: dict[Kind, Mapping[str, ObjectView]] = field(default_factory=dict)
    unreadable: dict[Kind, str] = field(default_factory=dict)
    current_revision: str = ""
    refusal: Trouble | None = None
    """Why the update revision's pods cannot be made."""
    step: Step | None = None
    dead_pods: list[PodView] = field(default_factory=list)
    """To be deleted by themselves, without their unit."""
    troubles: list[Trouble] = field(default_factory=list)
    conditions: list[Condition] = field(default_factory=list)
    found: dict[Group, object] = field(default_factory=dict)
    """The active groups as they were before anything was decided."""
    idle: dict[Group, frozenset[Kind]] = field(default_factory=dict)
    """Active groups that need nothing, with the kinds of their companions."""
    wanted_outcomes: set[tuple[str, str]] = field(default_factory=set)

    @property
    def serving(self) -> ModelServing:
        return self.live.serving

    @property
    def spec(self) -> ModelServingSpec:
        return self.live.serving.spec

    @property
    def update(self) -> str:
        return self.catalog.update

    @property
    def valid(self) -> bool:
        """The spec can be acted on. If not, groups are kept as they are, and healed."""
        return self.catalog.stands_for_spec

    @cached_property
    def paused(self) -> bool:
        return self.live.flag(names.PAUSE)

    @cached_property
    def stopped(self) -> bool:
        return self.live.flag(names.STOP)

    @property
    def may_update(self) -> bool:
        return self.valid and self.refusal is None

    @property
    def may_roll(self) -> bool:
        return self.may_update and not self.paused

    @cached_property
    def by_role(self) -> bool:
        return self.spec.rolls_by_role

    @cached_property
    def budget(self) -> Budget:
        desired = self.spec.replicas if self.valid else sum(not (each.leaving or each.surge) for each in self.groups)
        return Budget.of(self.spec.rolling_update, 0 if self.stopped else desired)

    @cached_property
    def _role_budgets(self) -> dict[str, Budget]:
        return {role.name: Budget.of(role, role.replicas) for role in self.spec.template.roles}

    def role_budget(self, role: str, desired: int) -> Budget:
        return self._role_budgets[role] if self.by_role and role in self._role_budgets else Budget(desired, 1, 0, 0)

    @cached_property
    def restart_times(self) -> dict[str, float]:
        """For each role, the time before which its pods must have been replaced."""
        annotations, times = self.serving.metadata.annotations, dict[str, float]()
        for role in self.spec.template.roles:
            for key in (names.RESTARTED_AT, names.role_restarted_at(role.name)):
                asked = parse_time(annotations.get(key))
                if asked is not None and not self.waits_until(asked):
                    times[role.name] = max(asked, times.get(role.name, 0.0))
        return times

    @property
    def staying(self) -> list[Group]:
        return [group for group in self.groups if not group.leaving]

    @property
    def active(self) -> list[Group]:
        """The groups that are not resting."""
        return [group for group in self.groups if group.rest is None]

    @property
    def revisions_in_use(self) -> set[str]:
        return set[str]().union(*{group.revisions for group in self.groups})

    def companions_in(self, members: Members | None) -> Iterator[tuple[Kind, ObjectView]]:
        for (kind, name), child in members.companions.items() if members else ():
            if name in self.children.get(kind, ()):
                yield kind, child

    def group_name(self, group: Group) -> str:
        return names.group_name(self.serving.name, group.ordinal)

    def waits_until(self, moment: float) -> bool:
        """Whether that moment is still to come. If so, a new plan is made then."""
        if moment <= self.now:
            return False
        self.plan.wake_at = min(moment, self.plan.wake_at or moment)
        return True

    def hook_failed(self, error: HookError) -> None:
        self.troubles.append(Trouble("PluginFailed", str(error)))
        self.plan.hook_errors.append(error)

    def request_call(self, call: HookCall, *, not_before: float) -> None:
        self.wanted_outcomes.add(call.id)
        outcome = self.memo.outcomes.get(call.id)
        if outcome is not None and outcome.error:
            self.troubles.append(Trouble("PluginFailed", f"{call.subject}: {outcome.error}"))
        if not self.waits_until(not_before):
            # The hook runs on another thread, too late to start a watch.
            for kind in call.instance.plugin.reads if call.instance.plugin else ():
                self.world.version(Read(kind))
            self.plan.calls.append(call)

    def _state(self, group: Group) -> GroupState:
        state = (group.rest and group.rest.state) or GroupState(
            name=self.group_name(group),
            index=group.ordinal,
            revision=group.revision,
            size=sum(replica.size for replica in group.staying),
            available=group.available,
            serving=group.available and not group.draining,
            draining=group.draining and group.teardown is None,
            terminating=group.teardown is not None,
            leaving=group.leaving,
            protected=group.protected,
            cause=None if group.available or (cause := group.cause) is None else str(cause),
        )
        if group.rest:
            group.rest.state = state
        return state

    def serving_context(self) -> ServingContext:
        rouse(self.groups)
        states = tuple(map(self._state, self.groups))
        base = self.live.context(self.recall.cluster())
        steered = bool(self.live.chain.implementing("steer_rollout"))
        revisions = {
            label: replace(base, model_serving=blueprint.serving, plugins=blueprint.chain.plugins)
            for label in dict.fromkeys(state.revision for state in states)
            if (blueprint := self.catalog.blueprint(label, report=False))
        }
        return ServingContext(
            **vars(base),
            groups=states,
            revisions=revisions,
            update_revision=self.update,
            steered=steered,
            stopped=self.stopped,
        )
