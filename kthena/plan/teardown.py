"""Carries on with deletions that were decided earlier, and says what takes each unit's place once it is gone."""

from kthena.api import names
from kthena.plan import fleet
from kthena.plan.judging import judge_group
from kthena.plan.situation import Situation
from kthena.plan.units import Group, Replica, Unit
from kthena.state.record import Teardown


def reconsider(situation: Situation) -> bool:
    """Withdraws each teardown that has not touched a pod yet, and says whether there was one.

    The controller may have stopped right after recording it, and what the budget allowed then it may not allow now.
    """
    untouched: list[Unit] = []
    for group in situation.active:
        untouched += [replica for replica in group.replicas if replica.teardown and replica.intact]
        members = (
            [replica for replica in group.replicas if not replica.leaving or replica.intact] if group.teardown else []
        )
        if members and all(replica.intact for replica in members):
            untouched.append(group)
    for unit in untouched:
        unit.teardown = None
    return bool(untouched)


def finish(situation: Situation) -> None:
    """Drops or restarts the units whose pods and companions are all gone."""
    for group in situation.active:
        remains = {child.role_id for _, child in situation.companions_in(situation.holdings.groups.get(group.ordinal))}
        if group.teardown is None:
            gone = [
                replica
                for replica in group.replicas
                if replica.teardown and not replica.pods and names.role_id(replica.role, replica.ordinal) not in remains
            ]
            for replica in gone:
                _finish_replica(situation, group, replica)
            if gone:
                judge_group(situation, group)
        elif not remains and not any(group.pods):
            _finish_group(situation, group)
    fleet.protect(situation.groups, 0 if situation.by_role else situation.budget.partition)


def _finish_replica(situation: Situation, group: Group, replica: Replica) -> None:
    revision = replica.revision
    if replica.teardown is Teardown.UPDATE and not replica.protected:
        revision = situation.update if situation.by_role and situation.may_update else group.revision
    data = situation.catalog.data(revision)
    if replica.leaving:
        group.replicas.remove(replica)
    else:
        _restart(replica, revision if data and replica.role in data.roles else replica.revision)


def _restart(replica: Replica, revision: str) -> None:
    if revision != replica.revision:
        replica.health = replica.health._replace(rebuilds=0)
    replica.start_over(revision)


def _finish_group(situation: Situation, group: Group) -> None:
    if group.leaving:
        situation.groups.remove(group)
        return
    if group.teardown is Teardown.UPDATE and situation.may_update and not group.protected:
        group.revision, group.replicas = situation.update, []
    group.replicas = group.staying
    for replica in group.replicas:
        replica.start_over(replica.revision)
    group.teardown, group.draining, group.drained_at = None, False, None
    judge_group(situation, group)
