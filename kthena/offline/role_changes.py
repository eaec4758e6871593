"""What has become of each role's pods between two states of a simulation, and why."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from kthena.api.names import Label
from kthena.k8s.kinds import POD
from kthena.k8s.objects import Object, differences, format_path
from kthena.offline.simulator import Simulator
from kthena.plan.assess import Assessment
from kthena.plan.context import PlanContext
from kthena.plan.health import is_due_for_restart
from kthena.plugins.instance import HookError
from kthena.render.blueprint import Blueprint
from kthena.revisions.equality import Comparison, applied_plugins
from kthena.revisions.normalize import template_meaning
from kthena.revisions.stored import RevisionData
from kthena.state.pods import PodView


@dataclass
class RoleImpact:
    role: str
    replaced: int = 0
    updated: int = 0
    """In place."""
    added: int = 0
    removed: int = 0
    rebuilt: int = 0
    """Made again as they were, because their unit has failed."""
    reasons: list[str] = field(default_factory=list)
    old_pods: list[Object] = field(default_factory=list)
    """An entry pod and a worker that are replaced or updated, as they were and as they become."""
    new_pods: list[Object] = field(default_factory=list)

    def shows(self, *, entry: bool) -> bool:
        return any((Label.ENTRY in seen["metadata"]["labels"]) == entry for seen in self.old_pods)


@dataclass(frozen=True)
class Before:
    """What has to be noted of the first state, since the simulator changes its objects in place."""

    roles: Sequence[str] = ()
    pods: Mapping[str, PodView] = field(default_factory=dict)
    """Without those that are on their way out already."""
    sent: Mapping[str, Object] = field(default_factory=dict)
    """The pods that the simulator made."""
    blueprints: Mapping[str | None, Blueprint | None] = field(default_factory=dict)
    unwell: Collection[int] = ()
    """The groups that are not available."""

    @classmethod
    def of(cls, simulator: Simulator, state: Assessment) -> "Before":
        ctx = state.ctx
        pods = {pod.name: pod for pod in simulator.world.pods() if pod.place and not pod.terminating}
        return cls(
            [role.name for role in ctx.spec.template.roles],
            pods,
            {name: body for (kind, name), body in simulator.created.items() if kind == POD},
            {label: ctx.revisions.blueprint(label or "") for label in {pod.revision for pod in pods.values()}},
            {group.ordinal for group in state.groups.units if not group.available},
        )


def role_changes(before: Before, simulator: Simulator, after: PlanContext) -> list[RoleImpact]:
    olds, news = _by_role(list(before.pods.values())), _by_role(simulator.world.pods())
    restarted = [pod for pod in before.pods.values() if _is_restarted(after, pod)]
    # A restart of one role may take its whole group along.
    recovering = set(before.unwell).difference(pod.group for pod in restarted)
    roles = []
    for name in dict.fromkeys([*(role.name for role in after.spec.template.roles), *before.roles, *olds, *news]):
        role, old, new = RoleImpact(name), olds[name], news[name]
        changed = []
        for was, now in ((pod, new[key]) for key, pod in old.items() if key in new):
            if was.uid == now.uid:
                if was.revision != now.revision and was.body["spec"] != now.body["spec"]:
                    role.updated += 1
                    changed.append((was, now))
            elif was.revision == now.revision and was.group in recovering:
                role.rebuilt += 1
            else:
                role.replaced += 1
                changed.append((was, now))
        # A staged rollout may leave the groups under other ordinals.
        gone, come = ([pod for key, pod in a.items() if key not in b] for a, b in ((old, new), (new, old)))
        moved = list(zip(gone, come, strict=False))
        role.replaced, role.removed, role.added = (
            role.replaced + len(moved),
            len(gone) - len(moved),
            len(come) - len(moved),
        )
        _show(role, changed + moved, before, simulator, after)
        for labels in dict.fromkeys((was.revision, now.revision) for was, now in changed + moved):
            role.reasons += _reasons(name, before.blueprints[labels[0]], labels[1] or "", after)
        if (changed or moved) and any(pod.name in old for pod in restarted):
            role.reasons.append("a restart was asked for")
        if (changed or moved) and not role.reasons:
            steered = after.live.chain.implementing("steer_rollout")
            role.reasons.append(
                "its group is replaced as a whole" + "; RoleRollingUpdate would spare it" * (not steered)
            )
        role.reasons = list(dict.fromkeys(role.reasons))
        roles.append(role)
    return roles


def _by_role(pods: Sequence[PodView]) -> defaultdict[str, dict[str, PodView]]:
    found = defaultdict[str, dict[str, PodView]](dict)
    for pod in sorted(pods, key=lambda pod: pod.place or ()):
        if pod.place:
            found[pod.place[1]][pod.name] = pod
    return found


def _is_restarted(ctx: PlanContext, pod: PodView) -> bool:
    return pod.place is not None and is_due_for_restart(ctx, pod.place[1], {0: pod})


def _show(
    role: RoleImpact, pairs: Sequence[tuple[PodView, PodView]], before: Before, simulator: Simulator, after: PlanContext
) -> None:
    for was, now in pairs:
        assert was.place is not None
        if role.shows(entry=was.place[3] == 0):
            continue
        shown = []
        blueprints = before.blueprints[was.revision], after.revisions.blueprint(now.revision or "")
        if was.name == now.name and was.name in before.sent:
            shown = [before.sent[was.name], simulator.created[POD, now.name]]
        elif all(each and role.role in each.roles for each in blueprints):
            # Rendered afresh and under one name, since a cluster's pod has the server's defaults and others' additions.
            with suppress(HookError):
                shown = [each.pod(each.pod_context(after.cache.cluster(), *was.place)) for each in blueprints if each]
        role.old_pods += shown[:1]
        role.new_pods += shown[1:]


def _reasons(role: str, before: Blueprint | None, label: str, after: PlanContext) -> list[str]:
    new = after.revisions.data(label)
    if before is None or new is None or role not in before.data.roles or role not in new.roles:
        return ["the revision that its pods run is missing or cannot be read"]
    reasons = list(_written_differences(role, before.data, new, after))
    if not reasons and label == after.update and after.revisions.compare(before.label, role) is Comparison.REPLACE:
        reasons.append("the plugins shape its pods differently, as other roles have changed")
    return reasons


def _written_differences(role: str, old: RevisionData, new: RevisionData, ctx: PlanContext) -> Iterator[str]:
    if old.scheduler_name != new.scheduler_name:
        yield "schedulerName changed"
    was, now = old.roles[role], new.roles[role]
    if was.worker_replicas != now.worker_replicas:
        yield f"workerReplicas changed from {was.worker_replicas} to {now.worker_replicas}"
    templates = [("entryTemplate", was.entry_template, now.entry_template)]
    if was.worker_template and now.worker_template and now.worker_replicas:
        templates.append(("workerTemplate", was.worker_template, now.worker_template))
    for key, left, right in templates:
        changed = differences(template_meaning(left), template_meaning(right), (key,))
        yield from (f"{format_path(path)} changed" for path, _, _ in changed)
    chains = [applied_plugins(data, role, ctx.cache.builder) for data in (old, new)]
    if chains[0] != chains[1]:
        edited = sorted({name for left, right in zip(*chains, strict=True) for name, _ in set(left) ^ set(right)})
        yield from [f"plugin {name} changed" for name in edited] or ["the plugins' order changed"]
