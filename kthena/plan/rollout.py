"""Replaces outdated units within their budgets."""

from collections.abc import Iterator

from kthena.plan import fleet
from kthena.plan.actions import DryRun
from kthena.plan.judging import judge_availability, judge_group
from kthena.plan.scaling import add_group, put_in_order
from kthena.plan.situation import Situation
from kthena.plan.units import Group, Replica
from kthena.render.group import Slot, render_group
from kthena.state.pods import Trouble
from kthena.state.record import Teardown

# A refusal may be lifted from outside: a RuntimeClass is created, a policy is changed.
RETRY_DRY_RUN_SECONDS = 30


def has_work(situation: Situation, group: Group) -> bool:
    if group.protected or group.leaving or (group.rest and not group.outdated):
        return False
    if not situation.by_role:
        return group.outdated or any(replica.teardown is Teardown.UPDATE for replica in group.replicas)
    lacks_role = any(desired and not group.of_role(role) for role, desired in group.wanted.items()) and group.outdated
    return lacks_role or any(replica.outdated and not replica.protected for replica in group.staying)


def preflight(situation: Situation) -> None:
    """Holds the rollout until the API server has accepted one pod of each of the update revision's shapes."""
    if not situation.valid or situation.stopped or not any(has_work(situation, group) for group in situation.groups):
        return
    key = (situation.update, tuple(situation.restart_times.items()), situation.live.chain)
    outcome = situation.memo.dry_runs.get(key)
    if outcome is not None and outcome.error is None:
        return
    if outcome is not None and situation.waits_until(outcome.at + min(RETRY_DRY_RUN_SECONDS, 2**outcome.failures)):
        situation.refusal = Trouble("PodRefused", f"revision {situation.update} is not rolled out: {outcome.error}")
        return
    blueprint = situation.catalog.blueprint(situation.update)
    assert blueprint is not None
    slots = [Slot(role.name, 0, blueprint, blueprint) for role in blueprint.roles.values() if role.replicas]
    pods, objects = render_group(0, blueprint, slots, situation.recall.cluster())
    if objects.errors:
        situation.refusal = Trouble(
            "PluginFailed", f"revision {situation.update} is not rolled out: {objects.errors[0]}"
        )
        situation.plan.hook_errors += objects.errors
    else:
        samples = [pod for name, pod in pods.items() if name.endswith(("-0", "-1"))]
        # An account that a plugin declares is created with the rollout's first writes, after this.
        excuses = [f'serviceaccount "{name}" not found' for name in _declared_accounts(situation)]
        situation.plan.dry_run = DryRun(key, samples, excuses)


def _declared_accounts(situation: Situation) -> Iterator[str]:
    for declared in situation.live.chain.serving_companions(situation.serving_context()).values:
        if declared.kind.resource == "serviceaccounts":
            yield declared.body["metadata"]["name"]


def promote(situation: Situation) -> None:
    """Moves to the update revision the groups whose pods it would make anyway. No pod is touched."""
    update = situation.catalog.data(situation.update)
    for group in situation.active if situation.may_update and update else ():
        if group.revision == situation.update or group.teardown is Teardown.UPDATE:
            continue
        kept = [
            each for each in group.staying if each.teardown is not Teardown.UPDATE or group.protected or each.protected
        ]
        roles = {replica.role for replica in group.replicas}
        data = situation.catalog.data(group.revision)
        # A protected group must also keep the templates of the roles that it has no replica of now.
        unseen = [role.name for role in situation.spec.template.roles if role.name not in roles]
        fits = all(
            situation.catalog.is_current(group.revision, role)
            if group.protected
            else (data is not None and role in data.roles) or not situation.catalog.counts[role]
            for role in unseen
        )
        if fits and all(replica.current for replica in kept):
            group.revision = situation.update
            judge_group(situation, group)


def recognise_surge(situation: Situation) -> None:
    """With the record lost in mid-rollout, takes the highest new units for the surge that they were."""
    fleets = [(list[Group | Replica](situation.groups), situation.budget)]
    for group in situation.groups if situation.by_role else ():
        fleets += [(list(group.of_role(role)), situation.role_budget(role, n)) for role, n in group.wanted.items()]
    for units, budget in fleets:
        extra = min(budget.max_surge, len(units) - budget.desired)
        if extra > 0 and not all(unit.available and unit.current for unit in units):
            for unit in [unit for unit in units if unit.current][-extra:]:
                unit.surge = True


def roll_groups(situation: Situation) -> None:
    groups, budget = situation.groups, situation.budget
    fleet.retire_surge(groups, budget)
    if situation.by_role:
        return
    for ordinal in fleet.surge_ordinals(groups, budget):
        add_group(situation, ordinal, situation.update, surge=True)
    put_in_order(situation)
    for group in fleet.next_to_update(groups, budget):
        _update_group(situation, group)


def _update_group(situation: Situation, group: Group) -> None:
    stale = [replica for replica in group.staying if replica.outdated]
    # A restart of one role leaves the others running, unless the recovery policy says that they stand or fall together.
    spares_some = group.revision == situation.update and group.current and len(stale) < len(group.staying)
    if spares_some and group.teardown is None and situation.spec.recovery_policy != "ServingGroupRecreate":
        for replica in stale:
            replica.tear_down(Teardown.UPDATE)
        judge_availability(group)
    else:
        group.tear_down(Teardown.UPDATE)


def roll_roles(situation: Situation, group: Group) -> None:
    if not any(replica.outdated or replica.surge for replica in group.replicas):
        return
    for role, desired in group.wanted.items():
        budget = situation.role_budget(role, desired)
        fleet.retire_surge(group.of_role(role), budget)
        if not situation.by_role:
            continue
        for ordinal in fleet.surge_ordinals(group.of_role(role), budget):
            group.replicas.append(Replica(role=role, ordinal=ordinal, revision=situation.update, surge=True))
        for replica in fleet.next_to_update(group.of_role(role), budget):
            replica.tear_down(Teardown.UPDATE)
    judge_group(situation, group)
