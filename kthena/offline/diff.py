"""What an edit would do to a running ModelServing, found by simulating it."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from kthena.api.names import Label
from kthena.k8s.kinds import POD
from kthena.k8s.objects import Object, differences, format_path
from kthena.offline.render import require_reconciled, simulate
from kthena.plan.actions import Draining
from kthena.plan.assess import Assessment
from kthena.plan.context import PlanContext
from kthena.plugins.cluster import Source
from kthena.plugins.registry import Registry
from kthena.revisions.equality import Comparison, applied_plugins
from kthena.revisions.normalize import template_meaning
from kthena.state.observed_units import ReplicaId

_NEVER = 1e9


@dataclass
class RoleImpact:
    role: str
    replaced: int = 0
    updated: int = 0
    """In place."""
    added: int = 0
    removed: int = 0
    reasons: list[str] = field(default_factory=list)
    old_pods: list[Object] = field(default_factory=list)
    """An entry pod and a worker that are replaced or updated, as they were and as they become."""
    new_pods: list[Object] = field(default_factory=list)

    def show(self, old: Object, new: Object) -> None:
        is_entry = Label.ENTRY in old["metadata"]["labels"]
        if all((Label.ENTRY in seen["metadata"]["labels"]) != is_entry for seen in self.old_pods):
            self.old_pods.append(old)
            self.new_pods.append(new)


@dataclass
class Drains:
    """The units that are drained, and the longest that one of them takes."""

    groups: int
    replicas: int
    seconds: float
    hook_seconds: float


@dataclass
class Impact:
    roles: list[RoleImpact]
    fewest_serving: int
    most_existing: int
    outage: bool
    stages: list[str]
    drains: Drains
    on_empty_claims: list[str]
    """The pods that start on a claim which is made for them."""
    deleted_claims: list[str]
    holds: list[str]
    """What plugins keep from happening, for good."""


def impact(old: Object, new: Object, registry: Registry, old_others: Source, new_others: Source) -> Impact:
    simulator = simulate(old, registry, old_others)
    before, old_uids = simulator.assess(), {pod.name: pod.uid for pod in simulator.world.pods()}
    old_pods = {name: body for (kind, name), body in simulator.created.items() if kind == POD}
    # The running pods are older than anything that the edit asks for.
    simulator.now += 1
    simulator.apply(new, new_others)
    serving, existing = [_serving(before)], [len(before.groups.units)]
    stages: list[str] = []
    drains: dict[tuple[int, ReplicaId | None], Draining] = {}
    claims, on_empty_claims, holds = defaultdict[str, set[str]](set), dict[str, None](), list[str]()
    for made in simulator.plans():
        holds = [each.message for each in made.effects.holds]
        for write in made.writes:
            new_pod = write.body if write.verb == "create" and write.kind == POD else None
            if write.kind.resource == "persistentvolumeclaims":
                claims[write.verb].add(write.name)
            elif new_pod and claims["create"].intersection(_claims(new_pod)):
                on_empty_claims[write.name] = None
        drains |= {(each.decision.group, each.decision.replica): each for each in made.effects.draining}
        for call in made.effects.calls:
            # Every check passes here, so there is no need to play each of its repeats through a long pause.
            simulator.outcomes.hooks[call.id] = replace(simulator.outcomes.hooks[call.id], at=simulator.now + _NEVER)
        state = simulator.assess()
        serving.append(_serving(state))
        existing.append(sum(any(group.pods) for group in state.groups.units))
        stages += filter(None, [state.ctx.record.steering and state.ctx.record.steering.summary])
    require_reconciled(simulator)
    after = simulator.assess()
    roles = {
        name: RoleImpact(name)
        for each in (after, before)
        for name in (role.name for role in each.ctx.spec.template.roles)
    }
    new_uids = {pod.name: pod.uid for pod in simulator.world.pods()}
    for name in dict.fromkeys([*old_uids, *new_uids]):
        old_pod, new_pod = old_pods.get(name), simulator.created.get((POD, name))
        labels = (old_pod or new_pod or {})["metadata"]["labels"]
        role = roles[labels[Label.ROLE]]
        role.added += name not in old_uids
        role.removed += name not in new_uids
        if old_pod and new_pod and old_uids[name] != new_uids[name]:
            role.replaced += 1
            role.show(old_pod, new_pod)
        elif old_pod and new_pod and old_pod != new_pod:
            role.updated += 1
            role.show(old_pod, new_pod)
    for role in roles.values():
        # A staged rollout may leave the groups under other ordinals.
        moved = min(role.added, role.removed)
        role.replaced, role.added, role.removed = role.replaced + moved, role.added - moved, role.removed - moved
        role.reasons = _reasons(role.role, before.ctx, after.ctx) if role.replaced or role.updated else []
    if unshown := {role.role for role in roles.values() if role.replaced and not role.old_pods}:
        # No name was used again, so compare with the pods of a fresh start, which have the old names.
        fresh = simulate(new, registry, new_others).created
        for name, old_pod in old_pods.items():
            role = roles[old_pod["metadata"]["labels"][Label.ROLE]]
            if role.role in unshown and name not in new_uids and (POD, name) in fresh:
                role.show(old_pod, fresh[POD, name])
    outage = min(serving) == 0 and serving[0] > 0
    counts, stages = (min(serving), max(existing)), list(dict.fromkeys(stages))
    warnings = list(on_empty_claims), sorted(claims["delete"]), holds
    return Impact(list(roles.values()), *counts, outage, stages, _sum(drains.values()), *warnings)


def _claims(pod: Object) -> list[str]:
    return [(each.get("persistentVolumeClaim") or {}).get("claimName", "") for each in pod["spec"].get("volumes") or ()]


def _sum(drains: Collection[Draining]) -> Drains:
    groups = sum(each.decision.replica is None for each in drains)
    seconds = max((each.seconds for each in drains), default=0)
    return Drains(groups, len(drains) - groups, seconds, max((each.hook_seconds for each in drains), default=0))


def _serving(state: Assessment) -> int:
    return sum(group.serving for group in state.groups.units if group.replicas)


def _reasons(role: str, before: PlanContext, after: PlanContext) -> list[str]:
    old, new = before.live.data, after.live.data
    assert old is not None and new is not None
    reasons = []
    if old.scheduler_name != new.scheduler_name:
        reasons.append("schedulerName changed")
    was, now = old.roles[role], new.roles[role]
    if was.worker_replicas != now.worker_replicas:
        reasons.append(f"workerReplicas changed from {was.worker_replicas} to {now.worker_replicas}")
    templates = [("entryTemplate", was.entry_template, now.entry_template)]
    if was.worker_template and now.worker_template and now.worker_replicas:
        templates.append(("workerTemplate", was.worker_template, now.worker_template))
    for key, left, right in templates:
        changed = differences(template_meaning(left), template_meaning(right), (key,))
        reasons += [f"{format_path(path)} changed" for path, _, _ in changed]
    chains = [applied_plugins(data, role, after.cache.builder) for data in (old, new)]
    if chains[0] != chains[1]:
        edited = sorted({name for left, right in zip(*chains, strict=True) for name, _ in set(left) ^ set(right)})
        reasons += [f"plugin {name} changed" for name in edited] or ["the plugins' order changed"]
    if not reasons and after.revisions.compare(before.update, role) is Comparison.REPLACE:
        reasons.append("the plugins shape its pods differently, as other roles have changed")
    if after.restart_times.get(role) != before.restart_times.get(role):
        reasons.append("a restart was asked for")
    steered = after.live.chain.implementing("steer_rollout")
    return reasons or ["its group is replaced as a whole" + "; RoleRollingUpdate would spare it" * (not steered)]
