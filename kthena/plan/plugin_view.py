"""The groups as the hooks about a whole ModelServing see them, and the calls to hooks that do I/O."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from kthena.plan.actions import Effects, HookCall
from kthena.plan.context import PlanContext
from kthena.plan.health import is_due_for_restart
from kthena.plan.units import Fleet, Group
from kthena.plugins.cluster import Cluster
from kthena.plugins.contexts import ServingContext
from kthena.plugins.roles import RoleState
from kthena.revisions.equality import Comparison
from kthena.state.pods import Trouble
from kthena.state.snapshot import CallId

MAX_RETRY_SECONDS = 60
# A drain hook may rightly run for minutes. Its last failure is no longer reported once its retry has run this long.
_RECOVERED_SECONDS = 15


def serving_context(ctx: PlanContext, groups: Fleet[Group], cluster: Cluster | None = None) -> ServingContext:
    protected, base = groups.protected, ctx.live.context(cluster or ctx.cache.cluster())
    states = tuple(each.state(ctx.serving.name, protected=each.ordinal in protected) for each in groups.units)
    labels = dict.fromkeys(state.revision for state in states)
    blueprints = {label: each for label in labels if (each := ctx.revisions.blueprint(label))}
    revisions = {
        label: replace(base, model_serving=each.serving, plugins=each.chain.plugins)
        for label, each in blueprints.items()
    }
    return ServingContext(
        **vars(base),
        groups=states,
        revisions=revisions,
        update_revision=ctx.update,
        steered=bool(ctx.live.chain.implementing("steer_rollout")),
        stopped=ctx.stopped,
        roles=_RoleStates(ctx, groups),
        stored_plugins={label: each.data.plugins for label, each in blueprints.items()},
    )


class _RoleStates(Mapping[str, RoleState]):
    """Each is counted when it is first asked for, which most hooks never do."""

    def __init__(self, ctx: PlanContext, groups: Fleet[Group]) -> None:
        self._roles, self._groups = {role.name: role for role in ctx.spec.template.roles}, groups.staying
        self._totals = {name: ctx.total(role, groups.budget.desired) for name, role in self._roles.items()}
        # Compared now, since a hook on another thread must not touch the plan's cache.
        behind = {group.revision for group in groups.staying} - {ctx.update}
        self._edited = {
            role for role in self._roles for each in behind if ctx.revisions.compare(each, role) is Comparison.REPLACE
        }
        self._ctx, self._states = ctx, dict[str, RoleState]()

    def __getitem__(self, role: str) -> RoleState:
        if role not in self._states:
            fleets = [group.roles[role] for group in self._groups if role in group.roles]
            free = [each for fleet in fleets for each in fleet.staying if each.ordinal not in fleet.protected]
            unplaced = sum(each.scaling_up for each in free)
            # Those that a scale-down has yet to remove count in the whole, since they count among the updated.
            whole = max(self._totals[role], sum(max(len(fleet.regular), fleet.budget.desired) for fleet in fleets))
            self._states[role] = RoleState(
                desired=self._totals[role],
                replicas=sum(len(fleet.staying) for fleet in fleets),
                changed=role in self._edited or any(each.outdated for each in free) or self._is_restarting(role),
                unprotected=max(0, whole - unplaced - sum(len(fleet.protected) for fleet in fleets)),
                updated=sum(each.available and not each.outdated for each in free),
            )
        return self._states[role]

    def _is_restarting(self, role: str) -> bool:
        """A restart changes no revision. The role's lasts until all that were asked for with it or before are over."""
        times = self._ctx.restart_times
        outdated = ((group, x) for group in self._groups if group.outdated for x in group.staying if x.outdated)
        return role in times and any(
            is_due_for_restart(self._ctx, each.role, each.pods) and times[each.role] <= times[role]
            for group, each in outdated
            if not group.protects(each)
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self._roles)

    def __len__(self) -> int:
        return len(self._roles)


def cluster_for_call(ctx: PlanContext) -> Cluster:
    """For a hook that runs on another thread, after this plan is over."""
    return Cluster(ctx.snapshot.world, ctx.serving.namespace, {})


def has_passed(ctx: PlanContext, call: CallId, effects: Effects) -> bool:
    """Whether the call has succeeded. A success is kept for the next plan."""
    outcome = ctx.snapshot.outcomes.hooks.get(call)
    if passed := outcome is not None and not outcome.error:
        effects.awaited.append(call)
    return passed


def request_call(ctx: PlanContext, call: HookCall, effects: Effects, *, not_before: float | None = None) -> None:
    """By default a call that has failed is tried again after a back-off."""
    effects.awaited.append(call.id)
    outcome = ctx.snapshot.outcomes.hooks.get(call.id)
    if not_before is None:
        not_before = outcome.at + min(MAX_RETRY_SECONDS, 2.0 ** min(outcome.failures - 2, 16)) if outcome else 0
    if outcome and outcome.error and (call.deadline is None or effects.waits_until(not_before + _RECOVERED_SECONDS)):
        effects.troubles.append(Trouble(outcome.reason, f"{call.subject}: {outcome.error}"))
    if not effects.waits_until(not_before):
        effects.calls.append(call)
