"""Leaves out of a plan the groups that it could not change, so that an event costs little however many there are.

A group is put to rest when a plan has had nothing to do or say about it, and no clock is running for it. It is planned
again once anything that it was judged by differs: its objects, its entry in the record, the terms that hold for all
groups, or a field that scaling and rolling set. A plan from an empty memo decides the same; the fault simulation
checks that at every step.
"""

from collections.abc import Iterator
from operator import attrgetter

from kthena.k8s.kinds import Kind
from kthena.plan.memo import Memo, Recall
from kthena.plan.units import Group, Rest, Summary, assemble_group
from kthena.state.record import Record
from kthena.state.snapshot import Holdings

stance = attrgetter("revision", "surge", "teardown", "draining", "drained_at", "protected")
"""The fields that the stages which look at all groups together may set."""


def groups(
    terms: object, record: Record, holdings: Holdings, numbers: dict[str, int], memo: Memo, recall: Recall
) -> Iterator[Group]:
    """In ordinal order: each as the last plan left it if it may rest, and otherwise put together anew."""
    if terms != memo.terms or not recall.still_holds(memo.resting_reads):
        memo.terms, memo.resting_reads = terms, {}
        for remembered in memo.groups.values():
            remembered.resting = None
    ordinals = sorted({ordinal for ordinal, members in holdings.groups.items() if members.pods} | record.groups.keys())
    for ordinal in memo.groups.keys() - ordinals:
        del memo.groups[ordinal]
    for ordinal in ordinals:
        members, stored, group = holdings.groups.get(ordinal), record.groups.get(ordinal), memo.groups[ordinal].resting
        rest, stamp = group and group.rest, members.stamp if members else 0
        # The stance too: a plan may have set it and then been abandoned.
        if group and rest and (rest.stamp, rest.summary.record, rest.stance) == (stamp, stored, stance(group)):
            yield group
        else:
            yield assemble_group(ordinal, stored, members.pods.values() if members else (), numbers)


def rouse(groups: list[Group]) -> None:
    for group in groups:
        if group.rest and group.rest.stance != stance(group):
            group.rest = None


def is_still(group: Group) -> bool:
    """It has all its pods, and nothing about it is under way or timed."""
    return (
        group.teardown is None
        and not group.draining
        and all(
            replica.teardown is None and replica.intact and not replica.health.failing and not replica.health.rebuilds
            for replica in group.replicas
        )
    )


def put_to_rest(group: Group, summary: Summary, kinds: frozenset[Kind], holdings: Holdings, memo: Memo) -> None:
    members, remembered = holdings.groups.get(group.ordinal), memo.groups[group.ordinal]
    group.rest = Rest(members.stamp if members else 0, stance(group), summary, kinds)
    remembered.resting = group
    memo.resting_reads |= remembered.rendered.reads if remembered.rendered else {}
