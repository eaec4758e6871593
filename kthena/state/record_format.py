"""The record as JSON in a ConfigMap, version 1. Units in the same state share one entry, which keeps it small."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import itemgetter
from typing import Annotated, Any, Literal, TypeVar

import orjson
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, OnErrorOmit, ValidationError

from kthena.api.models import PluginEntry
from kthena.api.validation import MAX_PODS
from kthena.k8s.kinds import Kind
from kthena.k8s.objects import Object, canonical, format_path
from kthena.state.record import (
    FailedOn,
    Failures,
    GroupRecord,
    LastProgress,
    Parked,
    PastFailure,
    Record,
    ReplicaRecord,
    Steering,
    Teardown,
)

RECORD_VERSION = 1
DATA_KEY = "record"
# Far above any real record. An edited range of ordinals must not be able to exhaust our memory.
_MAX_UNITS = 4 * MAX_PODS
# These came after the first release, which stores every other top-level key even at its default.
_OMITTED_AT_DEFAULT = ("chain", "recovery", "parked", "totals", "size", "failures", "failed_on", "last_progress")
_T = TypeVar("_T", bound=Hashable)
# One that can be printed as a date.
_Time = Annotated[int, Field(ge=0, lt=2**37)]


class NewerRecordError(Exception):
    """A later release wrote the record. Acting without it could break a budget."""


class DamagedRecordError(Exception):
    """It is not JSON, or a field has the wrong type. The message names the field."""


class _Stored(BaseModel):
    """The types of what is stored. The defaults are those in `record`, so only the fields that are set are used."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False, defer_build=True)

    def fields(self, *without: str) -> Object:
        known = self.model_fields_set.intersection(type(self).model_fields).difference(without)
        unknown = {"unknown": canonical(self.model_extra)} if self.model_extra else {}
        return {name: getattr(self, name) for name in known} | unknown


class _Failures(_Stored):
    rebuilds: NonNegativeInt = 0
    blamed: int | None = None
    failing: tuple[tuple[int, int], ...] = ()
    forgiven: tuple[tuple[int, int], ...] = ()
    ready_since: int | None = None
    left_traffic: int | None = None
    evicted: bool = False


class _Units(_Stored):
    ordinals: list[tuple[NonNegativeInt, NonNegativeInt]]
    """As `[first, last]` ranges."""
    revision: str
    surge: bool = False
    teardown: Teardown | None = None
    scaled: bool = False
    draining: bool = False
    drained_at: float | None = None
    held_since: float | None = None
    abandoned: bool = False
    position: NonNegativeInt | None = None

    @property
    def count(self) -> int:
        return sum(max(0, last - first + 1) for first, last in self.ordinals)

    def each_with(self, state: _T) -> list[tuple[int, _T]]:
        return [(ordinal, state) for first, last in self.ordinals for ordinal in range(first, last + 1)]


class _Replicas(_Units):
    role: str
    whole: bool = False
    newcomer: bool = False
    added: bool = False
    founding: bool = False
    in_place: tuple[str, int] | None = None
    health: _Failures = Field(default_factory=_Failures)


class _Groups(_Units):
    replicas: list[_Replicas]
    shares: tuple[tuple[str, NonNegativeInt], ...] = ()


class _Steering(_Stored):
    plugin: str = ""
    state: Object = {}
    keep: tuple[str, ...] = ()
    check: str | None = None
    accepts: tuple[str, ...] = ()
    summary: str = ""
    deadline: float | None = None
    failure: str | None = None
    waiting: str | None = None
    drain_seconds: float | None = None


class _PastFailure(_Stored):
    at: _Time
    pod: str
    uid: str = ""
    node: str = ""
    reason: str = ""
    message: str = ""
    log: str = ""
    rebuilds: NonNegativeInt = 0
    next_try: _Time | None = None


class _FailedOn(_Stored):
    at: _Time
    node: str
    role: str
    reason: str


class _LastProgress(_Stored):
    at: _Time
    goal: str
    counts: str
    best: tuple[int, int]
    awaited: int | None = None


class _Record(_Stored):
    version: int
    update: str = ""
    digest: str = ""
    verdicts: dict[str, dict[str, bool | None]] = {}
    counts: dict[str, NonNegativeInt] = {}
    reached: dict[str, int] = {}
    rolling: bool = False
    routed: bool = False
    kinds: list[tuple[str, str, str, bool]]
    steering: _Steering = Field(default_factory=_Steering)
    request: str = ""
    annotations: str = ""
    invalid: bool = False
    inherited: Object = {}
    parents: dict[str, str] = {}
    groups: list[_Groups]
    chain: tuple[PluginEntry, ...] | None = None
    recovery: tuple[Literal["None", "RoleRecreate", "ServingGroupRecreate"], int] | None = None
    parked: Parked = {}
    totals: dict[str, NonNegativeInt] = {}
    size: NonNegativeInt | None = None
    failures: list[OnErrorOmit[_PastFailure]] = []
    """A damaged entry is not worth the rest of the record."""
    failed_on: list[OnErrorOmit[_FailedOn]] = []
    last_progress: _LastProgress | None = None


class _Version(_Stored):
    version: int


def decode(config_map: Object) -> Record:
    """Raises `NewerRecordError` or `DamagedRecordError`."""
    name, text = config_map["metadata"]["name"], (config_map.get("data") or {}).get(DATA_KEY, "")
    try:
        if (version := _Version.model_validate_json(text).version) > RECORD_VERSION:
            raise NewerRecordError(f"ConfigMap {name} has format {version}, from a later release")
        stored = _Record.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        place = format_path(("data", DATA_KEY, *first["loc"]))
        raise DamagedRecordError(f"ConfigMap {name}, {place}: {first['msg']}") from None
    if sum(groups.count * max(1, sum(each.count for each in groups.replicas)) for groups in stored.groups) > _MAX_UNITS:
        raise DamagedRecordError(f"ConfigMap {name}, data.{DATA_KEY}.groups: has more than {_MAX_UNITS} units")
    try:
        record = _record(stored)
        encode(record)
    except TypeError as error:
        # JSON that can be read but not written again, such as an integer of more than 64 bits.
        raise DamagedRecordError(f"ConfigMap {name}, data.{DATA_KEY}: {error}") from None
    return record


def _record(stored: _Record) -> Record:
    return Record(
        **stored.fields("version", "kinds", "steering", "groups", "chain", "failures", "failed_on", "last_progress"),
        failed_on=tuple(FailedOn(**each.fields()) for each in stored.failed_on),
        last_progress=LastProgress(**stored.last_progress.fields()) if stored.last_progress else None,
        failures=tuple(PastFailure(**each.fields()) for each in stored.failures),
        kinds=frozenset(Kind(*kind) for kind in stored.kinds),
        steering=Steering(**stored.steering.fields()) if stored.steering.plugin else None,
        groups=dict(pair for groups in stored.groups if groups.count for pair in groups.each_with(_group(groups))),
        chain=None if stored.chain is None else tuple(entry.to_json() for entry in stored.chain),
    )


def _group(stored: _Groups) -> GroupRecord:
    replicas = [
        pair
        for each in stored.replicas
        for pair in each.each_with(
            ReplicaRecord(**each.fields("ordinals", "health"), health=Failures(**each.health.fields()))
        )
    ]
    replicas.sort(key=lambda pair: (pair[1].role, pair[0]))
    return GroupRecord(**stored.fields("ordinals", "replicas"), replicas=tuple(replicas))


def encode(record: Record) -> str:
    blank = vars(Record())
    fields = {
        key: value for key, value in vars(record).items() if key not in _OMITTED_AT_DEFAULT or value != blank[key]
    }
    fields |= {
        "version": RECORD_VERSION,
        "kinds": sorted([kind.api_version, kind.kind, kind.plural, kind.namespaced] for kind in record.kinds),
        "steering": _encode_steering(record.steering) if record.steering else {},
        "groups": _entries(record.groups.items(), _encode_group),
    }
    fields |= {key: list(map(_not_at_default, fields[key])) for key in ("failures", "failed_on") if key in fields}
    if record.last_progress:
        fields["last_progress"] = _not_at_default(record.last_progress)
    return canonical(_with_unknown(fields)).decode()


def _with_unknown(fields: Object) -> Object:
    unknown: Object = orjson.loads(fields.pop("unknown", b"") or b"{}")
    return unknown | fields


def _not_at_default(value: Any) -> Object:
    defaults = value._field_defaults
    return _with_unknown({key: item for key, item in value._asdict().items() if item != defaults.get(key, ...)})


def _encode_steering(steering: Steering) -> Object:
    fields = steering._asdict()
    return _with_unknown({key: value for key, value in fields.items() if (key, value) != ("drain_seconds", None)})


def _encode_group(group: GroupRecord) -> Object:
    return _not_at_default(group) | {"replicas": _entries(group.replicas, _encode_replica)}


def _encode_replica(replica: ReplicaRecord) -> Object:
    fields = _not_at_default(replica)
    return fields | {"health": _not_at_default(replica.health)} if "health" in fields else fields


def _entries(units: Iterable[tuple[int, _T]], encode_unit: Callable[[_T], Object]) -> Sequence[Object]:
    """One entry for each state, with its ordinals."""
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
