"""Creates, repairs and prunes the objects that plugins declare."""

from kthena.api import names
from kthena.api.names import Label
from kthena.k8s.kinds import CONFIG_MAP, CONTROLLER_REVISION, Kind
from kthena.plan.actions import Write
from kthena.plan.situation import Situation
from kthena.plan.stuck import report_if_stuck
from kthena.plugins.cluster import Read, UnreadableError
from kthena.render.companions import Companion, Key, merged, own
from kthena.state.pods import Trouble
from kthena.state.snapshot import ObjectView

Owner = tuple[int | None, str | None]
"""A group's ordinal and a role id: both for a role replica, neither for the ModelServing itself."""


def find_children(situation: Situation) -> None:
    """Looks up the companions of every kind that the record or a chain in use mentions."""
    labels = {situation.update, *situation.revisions_in_use}
    blueprints = filter(None, (situation.catalog.blueprint(label, report=False) for label in labels))
    for kind in situation.old_record.kinds.union(
        situation.live.chain.writes, *(each.chain.writes for each in blueprints)
    ):
        _look_up(situation, kind)


def _look_up(situation: Situation, kind: Kind) -> None:
    served = Read(kind, owned=True, schema=True)
    situation.recall.reads[served] = situation.memo.resting_reads[served] = situation.world.version(served)
    try:
        children = situation.world.children(kind) if kind != CONTROLLER_REVISION else {}
        if kind == CONFIG_MAP:
            children = dict(children)
            children.pop(names.record_name(situation.serving.name), None)
        situation.children[kind] = children
    except UnreadableError as error:
        situation.unreadable[kind] = str(error)


class Companions:
    """Collects what is wanted, and then what is left over."""

    def __init__(self, situation: Situation) -> None:
        self._situation = situation
        self._wanted: dict[Key, Companion] = {}
        self._held: set[Owner] = set()
        self._resting = {group.ordinal for group in situation.groups if group.rest}

    def hold(self, owner: Owner) -> None:
        """Keeps this owner's objects, since it is not known which of them are still wanted."""
        self._held.add(owner)

    def of_serving(self) -> list[Write]:
        situation, writes = self._situation, list[Write]()
        instances = situation.live.chain.implementing("serving_companions")
        if situation.stopped:
            return writes
        if not situation.valid:
            self.hold((None, None))
            return writes
        declared, errors = (
            situation.live.chain.serving_companions(situation.serving_context()) if instances else ([], [])
        )
        for error in errors:
            situation.hook_failed(error)
            self.hold((None, None))
        for each in declared:
            self.want(own(each, situation.serving, {Label.NAME: situation.serving.name}), writes)
        return writes

    def want(self, companion: Companion, writes: list[Write]) -> bool:
        """Adds the write that the companion needs, if any. Says whether it will exist once that is done."""
        situation, kind, key = self._situation, companion.kind, companion.key
        if kind not in situation.children and kind not in situation.unreadable:
            _look_up(situation, kind)
        child = situation.children.get(kind, {}).get(companion.name)
        # A resting group wants every object that it has.
        is_taken = key in self._wanted or (child is not None and child.group in self._resting)
        if is_taken or key == (CONFIG_MAP, names.record_name(situation.serving.name)):
            if self._wanted.get(key) != companion:
                message = f"{kind.kind} {companion.name} is declared twice, in different forms"
                situation.troubles.append(Trouble("CompanionConflict", message))
            return is_taken
        self._wanted[key] = companion
        if kind in situation.unreadable:
            situation.troubles.append(Trouble("KindUnavailable", situation.unreadable[kind]))
            return False
        if child is None:
            if situation.world.schema(Read(kind, owned=True, schema=True)) is None:
                message = f"the cluster does not serve {kind.api_version} {kind.kind}; install the CRD {kind.resource}"
                situation.troubles.append(Trouble("KindUnavailable", message))
                return False
            writes.append(Write("create", kind, companion.name, companion.body, lane=kind, digest=companion.digest))
        elif not child.terminating and situation.valid:
            self._repair(companion, child, writes)
        return child is None or not child.terminating

    def _repair(self, companion: Companion, child: ObjectView, writes: list[Write]) -> None:
        state = (companion.digest, child.resource_version)
        if self._situation.memo.in_sync.get(companion.key) != state:
            live = child.body
            if (body := merged(companion, live)) != live:
                writes.append(Write("update", companion.kind, child.name, body, child.uid, digest=companion.digest))
                return
            self._situation.memo.in_sync[companion.key] = state

    def prune(self) -> tuple[list[Write], list[Write]]:
        """The deletions of groups' own objects, and of all the others."""
        situation = self._situation
        # One object shows under each version of its kind.
        wanted = {(kind.resource, name) for kind, name in self._wanted}
        kinds = {kind for kind, _ in self._wanted} | (situation.old_record.kinds & situation.unreadable.keys())
        kinds.update(*{group.rest.kinds for group in situation.groups if group.rest})
        of_groups, others = list[Write](), list[Write]()
        holdings = situation.holdings
        for members in (holdings.ungrouped, *map(holdings.groups.get, sorted(holdings.groups.keys() - self._resting))):
            for kind, child in situation.companions_in(members):
                report_if_stuck(situation, kind, child)
                if (kind.resource, child.name) in wanted:
                    continue
                kinds.add(kind)
                situation.memo.in_sync.pop((kind, child.name), None)
                if not child.terminating and (child.group, child.role_id) not in self._held:
                    write = Write("delete", kind, child.name, uid=child.uid)
                    (of_groups if child.group is not None and not child.role_id else others).append(write)
        situation.record.kinds = frozenset(kinds)
        return of_groups, others
