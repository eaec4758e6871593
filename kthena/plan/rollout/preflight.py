"""Holds a rollout until the API server has accepted one pod of each of the update revision's shapes."""

from kthena.plan.actions import DryRun, Effects
from kthena.plan.context import PlanContext
from kthena.plan.plugin_view import serving_context
from kthena.plan.rollout.strategy import Strategy
from kthena.plan.units import Fleet, Group
from kthena.plugins.cluster import UnreadableError
from kthena.render.group import Slot, render_group
from kthena.state.pods import Trouble

# A refusal may be lifted from outside: a RuntimeClass is created, a policy is changed.
RETRY_DRY_RUN_SECONDS = 30


def preflight(ctx: PlanContext, strategy: Strategy, groups: Fleet[Group], effects: Effects) -> DryRun | Trouble | None:
    """The pods to try first, or why the rollout cannot go on, or `None` if nothing stands in its way."""
    key = (ctx.update, tuple(ctx.restart_times.items()), ctx.live.chain)
    outcome = ctx.snapshot.outcomes.dry_runs.get(key)
    unreadable, is_accepted = _unreadable_kind(ctx), outcome and outcome.error is None
    if not ctx.valid or ctx.stopped or (is_accepted and not unreadable) or not strategy.has_work(groups):
        return None
    if unreadable:
        return Trouble("KindUnavailable", f"revision {ctx.update} is not rolled out: {unreadable}")
    if outcome and effects.waits_until(outcome.at + min(RETRY_DRY_RUN_SECONDS, 2**outcome.failures)):
        return Trouble("PodRefused", f"revision {ctx.update} is not rolled out: {outcome.error}")
    blueprint = ctx.revisions.blueprint(ctx.update)
    assert blueprint is not None
    slots = [Slot(role.name, 0, blueprint, blueprint) for role in blueprint.roles.values() if role.replicas]
    pods, objects = render_group(0, blueprint, slots, ctx.cache.cluster())
    if objects.errors:
        effects.hook_errors += objects.errors
        return Trouble(objects.errors[0].reason, f"revision {ctx.update} is not rolled out: {objects.errors[0]}")
    # A pod may refer to a companion, such as its account, which is created only with the rollout's first writes.
    declared = ctx.live.chain.serving_companions(serving_context(ctx, groups)).values
    coming = [(each.kind, each.body["metadata"]["name"]) for each in declared] + [each.key for each in objects.all()]
    excuses = [f'{kind.kind} "{name}" not found'.lower() for kind, name in coming]
    return DryRun(key, [pod for name, pod in pods.items() if name.endswith(("-0", "-1"))], excuses)


def _unreadable_kind(ctx: PlanContext) -> str | None:
    """Why some of its companions cannot be listed. A gang or a route would then not follow the pods."""
    for kind in sorted(ctx.record.kinds & ctx.live.chain.writes, key=repr):
        try:
            ctx.snapshot.world.children(kind)
        except UnreadableError as error:
            return str(error)
    return None
