"""The groups as the hooks about a whole ModelServing see them, and the calls to hooks that do I/O."""

from dataclasses import replace

from kthena.plan.actions import Effects, HookCall
from kthena.plan.context import PlanContext
from kthena.plan.units import Fleet, Group
from kthena.plugins.cluster import Cluster
from kthena.plugins.contexts import ServingContext
from kthena.state.pods import Trouble
from kthena.state.snapshot import CallId

MAX_RETRY_SECONDS = 60
# A drain hook may rightly run for minutes. Its last failure is no longer reported once its retry has run this long.
_RECOVERED_SECONDS = 15


def serving_context(ctx: PlanContext, groups: Fleet[Group], cluster: Cluster | None = None) -> ServingContext:
    protected, base = groups.protected, ctx.live.context(cluster or ctx.cache.cluster())
    states = tuple(each.state(ctx.serving.name, protected=each.ordinal in protected) for each in groups.units)
    revisions = {
        label: replace(base, model_serving=blueprint.serving, plugins=blueprint.chain.plugins)
        for label in dict.fromkeys(state.revision for state in states)
        if (blueprint := ctx.revisions.blueprint(label))
    }
    return ServingContext(
        **vars(base),
        groups=states,
        revisions=revisions,
        update_revision=ctx.update,
        steered=bool(ctx.live.chain.implementing("steer_rollout")),
        stopped=ctx.stopped,
    )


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
