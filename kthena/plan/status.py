"""The status and the events: what the plan found, for people and for autoscalers."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import chain

from kthena.api import names
from kthena.api.names import Label
from kthena.api.validation import restart_problems
from kthena.k8s.objects import Object
from kthena.plan.actions import Event
from kthena.plan.conditions import (
    MAX_LISTED,
    by_type,
    listing,
    role_condition_type,
    roll_up,
    stored_conditions,
    summarise,
    valid_reason,
)
from kthena.plan.rollout import has_work
from kthena.plan.situation import Situation
from kthena.plan.units import Summary
from kthena.plugins import checks
from kthena.plugins.instance import HookError
from kthena.plugins.results import Condition
from kthena.state.pods import Trouble

_RESERVED = frozenset(
    {
        "Available",
        "Progressing",
        "UpdateInProgress",
        "Ready",
        "WorkloadsReady",
        "RouterReady",
        "SpecValid",
        "Reconciled",
        "PodsHealthy",
    }
)


class Report:
    """Gathers what it needs while planning, and is finished once the writes have been tried."""

    def __init__(self, situation: Situation, summaries: Collection[Summary]) -> None:
        self._situation = situation
        self._standing = [group for group in situation.groups if group.teardown is None]
        self._causes = list(chain.from_iterable(each.causes for each in summaries))
        self._available = Counter(chain.from_iterable(each.available for each in summaries))
        self._track_progress()
        self._plugin_conditions = by_type([*situation.conditions, *self._ask_plugins()])
        situation.record.parents = {each.type: each.parent for each in self._plugin_conditions if each.parent}

    def _track_progress(self) -> None:
        situation, record = self._situation, self._situation.record
        if situation.valid:
            reached = situation.old_record.reached
            record.reached = {
                role: desired if self._available[role] >= desired else min(desired, reached.get(role, 0))
                for role, desired in self._desired().items()
            }
        unsettled = (
            any(not group.available for group in situation.groups) or len(situation.groups) < situation.budget.desired
        )
        record.rolling = (
            (record.rolling and unsettled)
            or bool(record.steering.get("waiting"))
            or any(has_work(situation, group) for group in situation.groups)
        )

    def _desired(self) -> dict[str, int]:
        situation = self._situation
        if situation.valid:
            return {role.name: situation.budget.desired * role.replicas for role in situation.spec.template.roles}
        return dict(sum((Counter(group.wanted) for group in situation.staying if not group.surge), Counter()))

    def _ask_plugins(self) -> Iterator[Condition]:
        situation = self._situation
        instances = situation.live.chain.implementing("status_conditions")
        ctx = situation.serving_context() if instances else None
        for instance in instances:
            try:
                yield from instance.call("status_conditions", plugin_conditions, ctx=ctx)
            except HookError as error:
                situation.hook_failed(error)
                yield Condition("PluginsReporting", None, "PluginFailed", str(error), "Ready")

    def __call__(self, failures: Sequence[Trouble]) -> tuple[Object, list[Event]]:
        situation = self._situation
        live, catalog = situation.live, situation.catalog
        spec_troubles = [Trouble(live.reason, str(problem)) for problem in live.problems]
        spec_troubles += [Trouble("PluginFailed", str(error)) for error in catalog.hook_errors]
        spec_troubles += filter(None, [situation.refusal])
        malformed = [Trouble("InvalidSpec", str(problem)) for problem in restart_problems(situation.serving)]
        troubles = list(
            dict.fromkeys([*spec_troubles, *failures, *situation.troubles, *catalog.troubles.values(), *malformed])
        )
        conditions = [
            *self._upstream_conditions(),
            summarise("Reconciled", troubles, reason="Paused" if situation.paused else "Reconciled"),
            summarise("PodsHealthy", self._causes, reason="NoPodInTrouble"),
            *self._tree(summarise("SpecValid", spec_troubles, "Ready", "Valid"), troubles),
        ]
        old = situation.old_status.get("conditions") or []
        status = self._counts() | {
            "conditions": stored_conditions(conditions, old, situation.serving.metadata.generation, situation.now)
        }
        failed_steps = [Trouble(each.reason, each.message) for each in situation.conditions if each.status is False]
        return status, self._warnings([*troubles[:MAX_LISTED], *self._causes[:MAX_LISTED], *failed_steps], old)

    def _warnings(self, troubles: list[Trouble], old_conditions: list[Object]) -> list[Event]:
        memo = self._situation.memo
        if memo.warned is None:
            shown = " ".join(str(entry.get("message")) for entry in old_conditions)
            memo.warned = {trouble for trouble in troubles if trouble.message in shown}
        new = [
            Event("Warning", valid_reason(each.reason), each.message) for each in troubles if each not in memo.warned
        ]
        memo.warned = set(troubles)
        return new

    def _counts(self) -> Object:
        situation, spec = self._situation, self._situation.spec
        existing, available = len(situation.groups), sum(group.available for group in self._standing)
        updated = sum(group.current is True for group in self._standing)
        finished = spec.rolling_update.partition is None and existing == updated == available == spec.replicas
        status: Object = {
            "observedGeneration": situation.serving.metadata.generation,
            "replicas": existing,
            "availableReplicas": available,
            "updatedReplicas": updated,
            "currentReplicas": updated if finished else len(self._standing) - updated,
        }
        # One pod from each group. A scale-down may remove that role's replica 0, and the group is then missed.
        roles = sorted(spec.template.roles, key=lambda role: role.replicas <= 0) if situation.valid else []
        selector = roles and (
            f"{Label.ENTRY}=true,{Label.NAME}={situation.serving.name},"
            f"{Label.ROLE_ID}={names.role_id(roles[0].name, 0)},{Label.ROLE}={roles[0].name}"
        )
        optional = {
            "currentRevision": situation.current_revision,
            "updateRevision": situation.update,
            "labelSelector": selector or situation.old_status.get("labelSelector"),
            "collisionCount": situation.old_status.get("collisionCount", 0) + situation.catalog.collided,
        }
        return status | {key: value for key, value in optional.items() if value}

    def _upstream_conditions(self) -> Iterator[Condition]:
        """Each is absent until it is first True, and keeps its reason when False."""
        situation = self._situation
        unready = [group.ordinal for group in situation.groups if not group.available]
        desired = situation.budget.desired if situation.valid or situation.groups else situation.spec.replicas
        complete = not unready and len(situation.groups) >= desired and not situation.stopped
        updating = bool(unready) and any(has_work(situation, group) for group in situation.groups)
        message = (
            f"Groups not ready: {listing(unready, limit=20)}"
            if unready
            else "All groups are ready"
            if complete
            else "Groups are missing"
        )
        if updating:
            message += (
                f"; updated: {listing([each.ordinal for each in self._standing if each.current], limit=20) or 'none'}"
            )
        known = {entry.get("type") for entry in situation.old_status.get("conditions") or ()}
        for name, reason, holds in (
            ("Available", "AllGroupsReady", complete),
            ("UpdateInProgress", "GroupsUpdating", updating),
            ("Progressing", "GroupProgressing", bool(unready) and not updating),
        ):
            if holds or name in known:
                yield Condition(name, holds, reason, message)

    def _tree(self, spec_valid: Condition, troubles: Sequence[Trouble]) -> list[Condition]:
        roles = sorted(
            (self._role_condition(role, desired, troubles) for role, desired in self._desired().items()),
            key=lambda condition: condition.status is True,
        )
        leaves = [*roles, *self._plugin_conditions]
        if not roles:
            leaves.append(Condition("WorkloadsReady", False, spec_valid.reason, spec_valid.message, "WorkloadsReady"))
        middle = [roll_up("WorkloadsReady", leaves, "Ready"), roll_up("RouterReady", leaves, "Ready")]
        # A plugin's gate, such as a missing preset, says more than the invalid spec that follows from it.
        gates = [each for each in self._plugin_conditions if each.parent == "Ready"]
        ready = roll_up("Ready", [*gates, spec_valid, *middle], None)
        if self._situation.stopped:
            ready = Condition("Ready", False, "Stopped", f"The annotation {names.STOP} is set")
        return [ready, spec_valid, *middle, *leaves]

    def _role_condition(self, role: str, desired: int, troubles: Sequence[Trouble]) -> Condition:
        situation, name = self._situation, role_condition_type(role)
        if situation.stopped:
            return Condition(name, False, "Stopped", f"The annotation {names.STOP} is set", "WorkloadsReady")
        available, reached = self._available[role], situation.record.reached
        # What it has had before, not what is asked for now, so that a scale-up does not count against it.
        needed = reached.get(role) or desired
        if situation.record.rolling and reached.get(role):
            needed = max(1, needed - self._rollout_allowance(role, desired))
        elif situation.record.rolling and any(reached.values()):
            # The rollout is bringing this role in.
            needed = 0
        if available >= needed:
            return Condition(name, True, parent="WorkloadsReady")
        causes = (
            each.cause
            for group in (self._standing if self._causes else ())
            for each in group.of_role(role)
            if not each.ready and not each.leaving
        )
        cause = next(filter(None, causes), None) or next(iter(troubles), None)
        message = f"{available} of {desired} {role} replicas are available" + (f": {cause.message}" if cause else "")
        return Condition(name, False, cause.reason if cause else "Progressing", message, "WorkloadsReady")

    def _rollout_allowance(self, role: str, desired: int) -> int:
        situation = self._situation
        groups = max(1, situation.budget.desired)
        if situation.by_role:
            return groups * situation.role_budget(role, desired // groups).max_unavailable
        step = situation.step
        return (step.max_unavailable if step and step.counts is not None else situation.budget.max_unavailable) * (
            desired // groups
        )


def plugin_conditions(result: object) -> list[Condition]:
    conditions = checks.conditions(result)
    for condition in conditions:
        if condition.type in _RESERVED or condition.type.endswith("RoleReady"):
            raise checks.ContractError(f"returned the condition {condition.type}, which is the controller's own")
    return conditions


def groups_by_state(situation: Situation) -> dict[str, int]:
    counts = dict.fromkeys(("available", "starting", "failing", "draining", "terminating"), 0)
    for group in situation.groups:
        going = "terminating" if group.teardown else "draining" if group.draining else None
        counts[going or ("available" if group.available else "failing" if group.cause else "starting")] += 1
    return counts


def replica_events(situation: Situation) -> list[Event]:
    """Upstream's three events, one for each change in a role replica's state."""
    events = []
    for group in situation.active:
        remembered, states = situation.memo.groups[group.ordinal], {}
        for replica in group.replicas:
            key, going = (replica.role, replica.ordinal), group.teardown or replica.teardown
            state = states[key] = "Deleting" if going else "Running" if replica.available else "Creating"
            # A replica that is seen for the first time is news only if it is about to be made.
            if state != remembered.replica_states.get(key, state if replica.pods else None) and group.teardown is None:
                who = f"{replica.role}/{names.role_id(*key)} in ServingGroup {situation.group_name(group)}"
                events.append(Event("Normal", f"Role{state}", f"Role {who} is now {state}"))
        remembered.replica_states = states
    return events
