"""Renders one group: its pods, its gang and its companions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kthena.api import names
from kthena.plugins.cluster import Cluster
from kthena.plugins.contexts import GroupContext, RoleContext
from kthena.plugins.instance import HookError
from kthena.plugins.results import Pod
from kthena.render.blueprint import Blueprint, unit_labels
from kthena.render.companions import Companion, Key, own


class Slot(NamedTuple):
    """A role replica that the group should have."""

    role: str
    ordinal: int
    blueprint: Blueprint
    """What its pods are made from."""
    companions_from: Blueprint
    """The newest revision that makes the same pods."""
    added: bool = False
    held: frozenset[int] = frozenset()
    """The worker indexes of the pods that are not to be made yet."""
    from_scratch: bool = False
    """Some are held, and the group has no pod."""


@dataclass
class GroupObjects:
    """The objects around a group's pods."""

    gang: dict[Key, Companion] = field(default_factory=dict)
    of_group: list[Companion] = field(default_factory=list)
    of_replica: dict[tuple[str, int], list[Companion]] = field(default_factory=dict)
    errors: list[HookError] = field(default_factory=list)

    def all(self) -> list[Companion]:
        return [*self.gang.values(), *self.of_group, *(each for own in self.of_replica.values() for each in own)]


def render_group(
    index: int, blueprint: Blueprint, slots: Sequence[Slot], cluster: Cluster
) -> tuple[Mapping[str, Pod], GroupObjects]:
    """The pods by name, and the objects. If any pod or the gang cannot be rendered, there are no pods."""
    objects = GroupObjects()
    ctx = blueprint.group_context(cluster, index)
    try:
        pods = _pods_and_gang(ctx, blueprint, slots, objects)
    except HookError as error:
        pods = {}
        objects.errors.append(error)
    objects.of_group = unit_companions(blueprint, ctx, objects)
    for slot in slots:
        role_ctx = slot.companions_from.role_context(cluster, index, slot.role, slot.ordinal)
        objects.of_replica[slot.role, slot.ordinal] = unit_companions(slot.companions_from, role_ctx, objects)
    return pods, objects


def _pods_and_gang(
    ctx: GroupContext, blueprint: Blueprint, slots: Sequence[Slot], objects: GroupObjects
) -> dict[str, Pod]:
    by_source: dict[Blueprint, list[Pod]] = {}
    everyone, held = list[Pod](), list[Pod]()
    added = frozenset(names.role_id(slot.role, slot.ordinal) for slot in slots if slot.added)
    for slot in slots:
        for worker in range(slot.blueprint.roles[slot.role].worker_replicas + 1):
            pod = slot.blueprint.pod(
                slot.blueprint.pod_context(ctx.cluster, ctx.group_index, slot.role, slot.ordinal, worker)
            )
            (held if worker in slot.held else everyone).append(pod)
            by_source.setdefault(slot.companions_from, []).append(pod)
    # In a role rollout each revision's strategy sees the whole group, and marks only its own pods.
    # Where two declare the same object, the group's own revision, which goes last, wins.
    gangs = []
    for source in sorted(by_source or [blueprint], key=lambda source: source is blueprint):
        source_ctx = _spanning(source.group_context(ctx.cluster, ctx.group_index), slots)
        if gang := source.chain.podgroup_strategy(
            everyone, source_ctx, added, held, any(slot.from_scratch for slot in slots)
        ):
            gangs.append((gang, by_source.get(source, [])))
    for gang, members in gangs:
        for declared in gang.objects:
            companion = own(declared, ctx.model_serving, unit_labels(ctx), blocking=False)
            objects.gang[companion.key] = companion
        for pod in members:
            labels, annotations = gang.metadata.get(pod["metadata"]["name"], ({}, {}))
            pod["metadata"]["labels"].update(labels)
            pod["metadata"].setdefault("annotations", {}).update(annotations)
    return {pod["metadata"]["name"]: pod for pod in everyone}


def _spanning(ctx: GroupContext, slots: Sequence[Slot]) -> GroupContext:
    """The context with the roles that the group has from other revisions too."""
    spec = ctx.model_serving.spec
    others = {slot.role: slot.blueprint.roles[slot.role] for slot in slots if spec.role(slot.role) is None}
    if not others:
        return ctx
    template = spec.template.model_copy(update={"roles": [*spec.template.roles, *others.values()]})
    serving = ctx.model_serving.model_copy(update={"spec": spec.model_copy(update={"template": template})})
    return replace(ctx, model_serving=serving)


def unit_companions(blueprint: Blueprint, ctx: GroupContext, objects: GroupObjects) -> list[Companion]:
    """Of a group, or of a role replica. Failures are added to `objects`."""
    chain = blueprint.chain
    answers = chain.role_companions(ctx) if isinstance(ctx, RoleContext) else chain.group_companions(ctx)
    objects.errors += answers.errors
    return [own(each, ctx.model_serving, unit_labels(ctx)) for each in answers.values]
