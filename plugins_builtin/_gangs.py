"""What the gang strategies share: which pods of a group must start together, and what they need."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

from kthena import Context, GroupContext, Label, Pod, Problem, Role, effective_requests, format_quantity
from plugins_builtin._templates import pod_specs


@dataclass(frozen=True)
class RoleGang:
    """One role's part in a gang."""

    role: Role
    replicas: list[list[Pod]]
    minimum: int

    @property
    def required(self) -> list[list[Pod]]:
        return self.replicas[: self.minimum]


def role_gangs(pods: Sequence[Pod], ctx: GroupContext, added: Collection[str]) -> list[RoleGang]:
    """The roles in the plugin's scope, in the spec's order.

    The `added` replicas are left out. A gang that waited for one which does not fit could not place a lost pod again.
    """
    template = ctx.model_serving.spec.template
    minimums = (template.gang_policy and template.gang_policy.min_role_replicas) or {}
    by_role: defaultdict[str, defaultdict[str, list[Pod]]] = defaultdict(lambda: defaultdict(list))
    for pod in pods:
        labels = pod["metadata"]["labels"]
        if labels[Label.ROLE_ID] not in added:
            by_role[labels[Label.ROLE]][labels[Label.ROLE_ID]].append(pod)
    gangs = []
    for role in template.roles:
        if ctx.scope.covers(role.name):
            # In a role rollout the replicas may differ in size. Counting the smallest lets either shape start.
            replicas = sorted(by_role[role.name].values(), key=len)
            minimum = min(minimums.get(role.name, role.replicas), role.replicas, len(replicas))
            gangs.append(RoleGang(role, replicas, minimum))
    return gangs


def required_pods(gangs: Iterable[RoleGang]) -> list[Pod]:
    return [pod for gang in gangs for replica in gang.required for pod in replica]


def total_requests(pods: Iterable[Pod]) -> dict[str, str]:
    total: defaultdict[str, Fraction] = defaultdict(Fraction)
    for pod in pods:
        for resource, amount in effective_requests(pod).items():
            total[resource] += amount
    return {resource: format_quantity(amount) for resource, amount in sorted(total.items())}


def priority_problems(ctx: Context, why: str, *, unset_is_a_class: bool) -> Iterator[Problem]:
    """The templates in scope whose priority class is not that of the first."""
    classes = [
        (f"{each.path}.priorityClassName", each.spec.get("priorityClassName") or None)
        for each in pod_specs(ctx)
        if ctx.scope.covers(each.role)
    ]
    classes = [(path, name) for path, name in classes if name or unset_is_a_class]
    for path, name in classes:
        if name != classes[0][1]:
            first_path, first = classes[0]
            yield Problem(path, f"is {name or 'unset'}, but {first_path} is {first or 'unset'}; {why}")
