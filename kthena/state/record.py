"""The record: what a ModelServing's children cannot show, kept in a ConfigMap that it owns.

It is written before the action that relies on it. Where it disagrees with running pods, the pods win, and if it is
lost it is rebuilt from them. Units in the same state share one entry, which keeps it small.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import orjson

from kthena.api import names
from kthena.api.validation import MAX_PODS
from kthena.k8s.kinds import Kind
from kthena.k8s.objects import Object, canonical, digest

RECORD_VERSION = 1
DATA_KEY = "record"
_T = TypeVar("_T", bound=Hashable)


class NewerRecordError(Exception):
    """A later release wrote the record. Acting without it could break a budget."""


class Teardown(StrEnum):
    """Why a unit's pods are being deleted, which says what happens once they are gone."""

    REMOVE = "remove"
    UPDATE = "update"
    REBUILD = "rebuild"


class Health(NamedTuple):
    """Pods go by worker index and times by whole seconds, so that units which fail alike share an entry."""

    rebuilds: int = 0
    """Rebuilds after a failure since it was last healthy for long."""
    blamed: int | None = None
    """The pod behind the last of them, so that a retried deletion counts once."""
    failing: tuple[tuple[int, int], ...] = ()
    """When each pod that is failing was first seen to."""
    forgiven: tuple[tuple[int, int], ...] = ()
    """The restart count that each pod was last seen ready with, where its own times would not show that."""


class ReplicaRecord(NamedTuple):
    role: str
    revision: str
    whole: bool = False
    """All its pods have existed at once, so a missing one was lost and not merely never made."""
    surge: bool = False
    teardown: Teardown | None = None
    health: Health = Health()


class GroupRecord(NamedTuple):
    revision: str
    replicas: tuple[tuple[int, ReplicaRecord], ...] = ()
    surge: bool = False
    teardown: Teardown | None = None
    draining: bool = False
    drained_at: float | None = None


@dataclass
class Record:
    update: str = ""
    """The revision that the spec last stood for, and the digest of that spec's text."""
    digest: str = ""
    verdicts: dict[str, dict[str, bool | None]] = field(default_factory=dict)
    """For each other revision in use, whether each role is the same as in `update`. Upgrades cannot then change it."""
    counts: dict[str, int] = field(default_factory=dict)
    """The last replica count of each role, for those that have left the spec."""
    reached: dict[str, int] = field(default_factory=dict)
    """How many replicas of each role have been available at once."""
    rolling: bool = False
    routed: bool = False
    kinds: frozenset[Kind] = frozenset()
    """The kinds of its companions, to find them after their plugin has left the chain."""
    steering: Object = field(default_factory=dict)
    request: str = ""
    """The last rollout request that was acted on."""
    annotations: str = ""
    """A digest of the annotations that were acted on. Unlike the spec, they have no observed generation."""
    invalid: bool = False
    """The spec no longer stands for `update`, or for any revision."""
    inherited: Object = field(default_factory=dict)
    """What the status said at first sight, until there is a valid spec to take over with."""
    parents: dict[str, str] = field(default_factory=dict)
    """Where plugins' conditions sit in the tree, which the status stores flat."""
    groups: dict[int, GroupRecord] = field(default_factory=dict)


def annotations_digest(annotations: Mapping[str, str]) -> str:
    return digest({key: value for key, value in annotations.items() if key.startswith(names.PREFIX)})


def encode(record: Record) -> str:
    kinds = sorted([kind.api_version, kind.kind, kind.plural, kind.namespaced] for kind in record.kinds)
    groups = _runs(list(record.groups.items()), _encode_group)
    return canonical({**vars(record), "version": RECORD_VERSION, "kinds": kinds, "groups": groups}).decode()


def decode(config_map: Object) -> Record | None:
    """`None` when it is damaged."""
    try:
        stored = orjson.loads(config_map["data"][DATA_KEY])
        if (version := stored.pop("version")) > RECORD_VERSION:
            raise NewerRecordError(
                f"ConfigMap {config_map['metadata']['name']} has format {version}, from a later release"
            )
        stored["kinds"] = frozenset(Kind(*kind) for kind in stored["kinds"])
        stored["groups"] = dict(_unrun(stored["groups"], _decode_group))
        record = Record(**stored)
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
    well_typed = all(
        type(value) is type(default)
        for value, default in zip(vars(record).values(), vars(Record()).values(), strict=True)
    )
    return (
        record if well_typed and sum(len(group.replicas) for group in record.groups.values()) <= 4 * MAX_PODS else None
    )


def _set_fields(value: Any) -> Object:
    defaults: Mapping[str, Any] = value._field_defaults
    return {key: item for key, item in value._asdict().items() if key not in defaults or item != defaults[key]}


def _encode_group(group: GroupRecord) -> Object:
    return _set_fields(group) | {"replicas": _runs(list(group.replicas), _encode_replica)}


def _encode_replica(replica: ReplicaRecord) -> Object:
    fields = _set_fields(replica)
    return fields | {"health": _set_fields(replica.health)} if "health" in fields else fields


def _decode_group(stored: Object) -> GroupRecord:
    replicas = sorted(_unrun(stored["replicas"], _decode_replica), key=lambda pair: (pair[1].role, pair[0]))
    return GroupRecord(**stored)._replace(replicas=tuple(replicas), teardown=_teardown(stored))


def _decode_replica(stored: Object) -> ReplicaRecord:
    health = {
        key: tuple(map(tuple, value)) if isinstance(value, list) else value
        for key, value in stored.get("health", {}).items()
    }
    return ReplicaRecord(**stored | {"health": Health(**health), "teardown": _teardown(stored)})  # type: ignore[arg-type]


def _teardown(stored: Object) -> Teardown | None:
    return Teardown(stored["teardown"]) if "teardown" in stored else None


def _runs(units: list[tuple[int, _T]], encode_unit: Callable[[_T], Object]) -> list[Object]:
    """One entry for each state, with its ordinals as `[first, last]` ranges."""
    ranges: dict[_T, list[list[int]]] = {}
    previous, runs = None, list[list[int]]()
    for ordinal, state in sorted(units, key=itemgetter(0)):
        # Comparing is much quicker than hashing, and neighbours are mostly alike.
        if state != previous:
            previous, runs = state, ranges.setdefault(state, [])
        if runs and runs[-1][1] == ordinal - 1:
            runs[-1][1] = ordinal
        else:
            runs.append([ordinal, ordinal])
    return [encode_unit(state) | {"ordinals": runs} for state, runs in ranges.items()]


def _unrun(entries: list[Object], decode_unit: Callable[[Object], _T]) -> list[tuple[int, _T]]:
    units: list[tuple[int, _T]] = []
    for entry in entries:
        runs = entry.pop("ordinals")
        state = decode_unit(entry)
        for first, last in runs:
            if first < 0 or len(units) + last - first > 4 * MAX_PODS:
                raise ValueError("too many units")
            units += [(ordinal, state) for ordinal in range(first, last + 1)]
    return units
