"""Checks on what hooks return. Each gives the value in the form that the core uses, or raises."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar, get_args

from kthena.api.models import PluginEntry
from kthena.api.names import IDENTITY_LABELS
from kthena.api.problems import Problem, UserError, suggest
from kthena.k8s.kinds import POD, Kind
from kthena.k8s.objects import Object, canonical, clone, without_nulls
from kthena.plugins.contexts import Context, GroupState, ServingContext
from kthena.plugins.lifetimes import retained_until
from kthena.plugins.registry import Installed
from kthena.plugins.results import Condition, Gang, Pod, PodMetadata
from kthena.plugins.roles import Pace
from kthena.plugins.routing import Drain, Picker, Route
from kthena.plugins.steering import Check, Request, Rollout, Step
from kthena.plugins.translation import SourceStatus, Translation

_T = TypeVar("_T")
# Leaves room in a label value for a collision suffix.
_REVISION_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]{0,48}[a-z0-9])?")
_OBJECT_NAME = re.compile(r"[A-Za-z0-9][-A-Za-z0-9_.:]{0,252}")
_NODE_NAME = re.compile(r"(?=.{1,253}$)[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")
_OWN_CONDITIONS = frozenset(
    {
        *("Available", "Progressing", "UpdateInProgress"),
        *("Ready", "WorkloadsReady", "RouterReady", "SpecValid", "Reconciled", "PodsHealthy"),
    }
)
_MAX_STATE_BYTES = 16 * 1024
_YEAR = 365 * 24 * 3600
_IDENTITY = ("apiVersion", "kind", "name", "namespace", "ownerReferences", *IDENTITY_LABELS)


class ContractError(UserError):
    """A hook did something that its contract forbids."""


@dataclass(frozen=True, slots=True)
class Declared:
    """A companion object as its plugin returned it."""

    kind: Kind
    body: Object
    plugin: str
    replaceable: bool


def _wrong(value: object, expected: str) -> ContractError:
    return ContractError(f"returned {type(value).__name__}, not {expected}")


def _items(value: Any, item_type: type[_T], expected: str) -> list[_T]:
    if value is None:
        return []
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise _wrong(value, f"a list of {expected}")
    items = list(value)
    for item in items:
        if not isinstance(item, item_type):
            raise ContractError(f"returned a list with {type(item).__name__} in it, not only {expected}")
    return items


def nothing(value: object) -> None:
    if value is not None:
        raise _wrong(value, "None")


def cost(value: object) -> int | None:
    if value is None or (isinstance(value, int) and not isinstance(value, bool)):
        return value
    raise _wrong(value, "an int or None")


def revision_label(value: object) -> str | None:
    if not isinstance(value, str | None):
        raise _wrong(value, "a str or None")
    if value is not None and not _REVISION_LABEL.fullmatch(value):
        raise ContractError(f"returned {value[:80]!r}, which is not 1 to 50 of a-z, 0-9 and inner '-'")
    return value


def problems(value: object) -> list[Problem]:
    found = _items(value, Problem, "Problem")
    if not all(isinstance(text, str) for problem in found for text in (problem.path, problem.message)):
        raise ContractError("returned a Problem whose path or message is not a str")
    if not _all_of(bool, (problem.warning for problem in found)):
        raise ContractError("returned a Problem whose warning is not a bool")
    return found


def conditions(value: object) -> list[Condition]:
    found = _items(value, Condition, "Condition")
    for condition in found:
        if condition.type in _OWN_CONDITIONS or condition.type.endswith("RoleReady"):
            raise ContractError(f"returned the condition {condition.type}, which is the controller's own")
    return found


def translation(value: object) -> Translation:
    if not isinstance(value, Translation):
        raise _wrong(value, "a Translation")
    pairs = (pair for each in (value.labels, value.annotations, value.origins) for pair in each.items())
    if not (isinstance(value.spec, dict) and _all_of(str, (text for pair in pairs for text in pair))):
        raise ContractError("returned a Translation whose spec is not a dict, or whose mappings hold more than str")
    # The copy shares nothing with the source, and is sure to be JSON.
    return replace(value, spec=clone(value.spec), left_out=problems(value.left_out))


def source_status(value: object) -> SourceStatus:
    if not isinstance(value, SourceStatus):
        raise _wrong(value, "a SourceStatus")
    if not _all_of(Condition, found := list(value.conditions)):
        raise ContractError("returned a SourceStatus whose conditions are not all Condition")
    return SourceStatus(fields=clone(dict(value.fields)), conditions=found)


def entries(value: object) -> list[PluginEntry] | None:
    if value is None:
        return None
    found = _items(value, PluginEntry, "PluginEntry")
    # A revision stores them, so a config that is not JSON must fail here, where the plugin gets the blame.
    canonical([entry.to_json() for entry in found])
    return found


def companions(value: object, installed: Installed, namespace: str) -> list[Declared]:
    assert installed.plugin is not None
    kinds = {(kind.api_version, kind.kind): kind for kind in installed.plugin.writes}
    declared = []
    for body in without_nulls(clone(_items(value, dict, "objects as dicts"))):
        kind = kinds.get((body.get("apiVersion"), body.get("kind")))
        metadata = body["metadata"] if isinstance(body.get("metadata"), dict) else {}
        what = f"{body.get('kind')} {metadata.get('name')!r}"
        if kind is None:
            raise ContractError(f"returned {what} of {body.get('apiVersion')}, a kind that is not in its `writes`")
        if kind == POD:
            raise ContractError(f"returned {what}; a pod cannot be a companion, but a Deployment or Job can")
        if not (isinstance(metadata.get("name"), str) and _OBJECT_NAME.fullmatch(metadata["name"])):
            raise ContractError(f"returned {what}, which has no valid metadata.name")
        if metadata.get("namespace", namespace) != namespace:
            raise ContractError(f"returned {what} outside the ModelServing's namespace")
        if not kind.namespaced and not installed.allow_cluster_scoped:
            raise ContractError(
                f"returned the cluster-scoped {what}; that needs allowClusterScoped in --plugin-settings"
            )
        for key in ("labels", "annotations"):
            text_map(metadata.get(key, {}), f"{what} metadata.{key}")
        is_retained = retained_until(body) is not None
        if is_retained and not kind.namespaced:
            raise ContractError(f"retained the cluster-scoped {what}; only an object in the namespace can be retained")
        if not installed.declarations.brings(kind):
            body.pop("status", None)
        replaceable = kind in installed.declarations.replaceable and not is_retained
        declared.append(Declared(kind, body, installed.name, replaceable))
    return declared


def gang(value: object) -> Gang | None:
    if value is None or isinstance(value, Gang):
        return value
    raise _wrong(value, "a Gang or None")


def route(value: object) -> Route | None:
    if value is None:
        return None
    if not isinstance(value, Route):
        raise _wrong(value, "a Route or None")
    if value.port is not None:
        _check_port(value.port)
    _check_items(value.backends, str, "backends")
    return value


def picker(value: object, installed: Installed, ctx: Context) -> Picker | None:
    if value is None:
        return None
    if not isinstance(value, Picker):
        raise _wrong(value, "a Picker or None")
    _check_port(value.port)
    _check_items(value.kinds, Kind, "kinds")
    _check_items(value.unavailable, str, "unavailable revisions")
    if not (isinstance(value.backends, Mapping) and _all_of(str, value.backends.values())):
        raise ContractError("gave backends that are not a mapping from revisions to names")
    if not isinstance(value.role, str | None):
        raise ContractError("gave a role that is not a str")
    assert installed.plugin is not None
    if not value.external and (unwritten := [kind for kind in value.kinds if kind not in installed.plugin.writes]):
        raise ContractError(f"gave the kind {unwritten[0].resource}; add it to `writes`, or set `external`")
    # Only a ServingContext is sure to have the live roles. An older revision may lack one that the config names.
    roles = [role.name for role in ctx.model_serving.spec.template.roles] if isinstance(ctx, ServingContext) else []
    if roles and value.role is not None and value.role not in roles:
        raise ContractError(f"gave the role {value.role!r}, which does not exist" + suggest(value.role, roles))
    return replace(value, kinds=tuple(value.kinds))


def drain(value: object) -> list[Drain]:
    if value is None:
        return []
    if not isinstance(value, Drain):
        raise _wrong(value, "a Drain or None")
    _check_items(value.listed, str, "listed pods")
    return [replace(value, seconds=seconds(value.seconds), waiting=str(value.waiting) if value.waiting else None)]


def seconds(value: object) -> float:
    if not (isinstance(value, int | float) and 0 <= value < math.inf):
        raise ContractError(f"gave {value!r} seconds, which is not a number from 0")
    return value


def wait(value: object) -> float | None:
    return None if value is None else seconds(value)


def node_names(value: object) -> list[str]:
    names = _items(value, str, "node name")
    for name in names:
        if not _NODE_NAME.fullmatch(name):
            raise ContractError(f"returned {name!r}, which no node can be named")
    return names


def time_limit(value: object) -> float | None:
    return None if value is None else min(seconds(value), _YEAR)


def reason(value: object) -> str | None:
    if not isinstance(value, str | None):
        raise _wrong(value, "a str or None")
    return value or None


def role_counts(value: object, roles: Collection[str]) -> dict[str, int]:
    if not isinstance(value, Mapping | None):
        raise _wrong(value, "a mapping from roles to counts")
    for role, count in (value or {}).items():
        if role not in roles:
            raise ContractError(f"gave a count for {role!r}, which names no role" + suggest(str(role), roles))
        if type(count) is not int or count < 0:
            raise ContractError(f"gave the count {count!r} for {role!r}; counts are whole numbers from 0")
    return dict(value or {})


def pace(value: object, roles: Collection[str]) -> list[Pace]:
    if value is None:
        return []
    if not isinstance(value, Pace):
        raise _wrong(value, "a Pace or None")
    if (groups := value.max_unavailable_groups) is not None and (type(groups) is not int or groups < 0):
        raise ContractError(f"gave {groups!r} groups, which is not a whole number from 0")
    text_map(value.waiting, "waits")
    return [replace(value, most_updated=role_counts(value.most_updated, roles))]


def _check_port(port: object) -> None:
    if type(port) is not int or not 0 < port < 2**16:
        raise ContractError(f"gave the port {port!r}; ports are whole numbers from 1 to 65535")


def _check_items(items: object, item_type: type, what: str) -> None:
    if isinstance(items, str) or not (isinstance(items, Collection) and _all_of(item_type, items)):
        raise ContractError(f"gave {what} that are not a collection of {item_type.__name__}")


def status(value: object) -> Object | None:
    if not isinstance(value, dict | None):
        raise _wrong(value, "a dict or None")
    copied: Object | None = clone(value)
    return copied


def step(value: object, rollout: Rollout, groups: Sequence[GroupState]) -> Step | None:
    if value is None:
        return None
    if not isinstance(value, Step):
        raise _wrong(value, "a Step or None")
    if not (isinstance(value.counts, Mapping | None) and isinstance(value.check, str | None)):
        raise ContractError("gave counts that are not a mapping, or a check that is not a str")
    if value.making_room_for not in (None, *rollout.revisions):
        raise ContractError(f"makes room for {value.making_room_for!r}, which is not a revision that can be rendered")
    for revision, count in (value.counts or {}).items():
        if not isinstance(revision, str) or type(count) is not int or count < 0:
            raise ContractError(f"gave the count {count!r} for {revision!r}; counts are whole numbers from 0")
    numbers = (value.drain_seconds or 0, value.max_unavailable, value.wake_at or 0, value.deadline or 0)
    if not all(isinstance(number, int | float) and math.isfinite(number) for number in numbers):
        raise ContractError("gave a drain_seconds, max_unavailable, wake_at or deadline that is not a number")
    if len(canonical(dict(value.state))) > _MAX_STATE_BYTES:
        raise ContractError(f"gave a state of more than {_MAX_STATE_BYTES} bytes")
    if unknown := [request for request in value.accepts if request not in get_args(Request)]:
        raise ContractError(f"accepts {unknown[0]!r}, which is not one of {', '.join(get_args(Request))}")
    _check_counts(value.counts or {}, rollout, groups)
    return replace(
        value,
        state=clone(dict(value.state)),
        conditions=conditions(value.conditions),
        keep=_items(value.keep, str, "revisions"),
        summary=str(value.summary),
    )


def _check_counts(counts: Mapping[str, int], rollout: Rollout, groups: Sequence[GroupState]) -> None:
    running = [group.revision for group in groups if not (group.protected or group.leaving)]
    for revision, wanted in counts.items():
        if wanted > running.count(revision) and revision not in rollout.revisions:
            raise ContractError(f"asked for groups of {revision!r}, which is not a revision that can be rendered")
    if sum(counts.values()) > max(2 * rollout.replicas, len(running)):
        raise ContractError(f"asked for {sum(counts.values())} groups, more than twice the {rollout.replicas} wanted")


def check(value: object) -> Check:
    if isinstance(value, Check) and isinstance(value.passed, bool | None):
        return replace(value, message=str(value.message))
    raise _wrong(value, "a Check")


def pod_metadata(value: PodMetadata | None, pod: Pod, what: str) -> Mapping[str, str]:
    pairs = text_map(value(pod) if callable(value) else value or {}, what)
    if reserved := sorted(set(pairs).intersection(IDENTITY_LABELS)):
        raise ContractError(f"set {reserved[0]}, which only the controller may set")
    return pairs


def text_map(value: Any, what: str) -> Mapping[str, str]:
    if not (isinstance(value, dict | Mapping) and _all_of(str, [*value, *value.values()])):
        raise ContractError(f"gave {what} that are not all strings")
    return value


def _all_of(kind: type, items: Iterable[object]) -> bool:
    return all(isinstance(item, kind) for item in items)


def identity_guard(pod: Pod) -> Callable[[Pod], None]:
    """A check, to run after a hook, that the pod is still the same pod."""
    expected = _identity(pod)

    def check(shaped: Pod) -> None:
        if (found := _identity(shaped)) != expected:
            key = next(key for key, old, new in zip(_IDENTITY, expected, found, strict=True) if old != new)
            raise ContractError(f"changed the pod's {key}, which only the controller may set")
        _check_outline(shaped)

    return check


def _check_outline(pod: Pod) -> None:
    """The parts that the core and later plugins rely on. The API server judges the rest."""
    if not (isinstance(pod.get("spec"), dict) and pod["spec"].get("containers")):
        raise ContractError("left the pod with no containers")
    for key in ("containers", "initContainers"):
        listed = pod["spec"].get(key, [])
        if not (isinstance(listed, list | tuple) and (not listed or _all_of(dict, listed))):
            raise ContractError(f"left spec.{key} as something other than a list of dicts")
    text_map(pod["metadata"]["labels"], "pod labels")
    if pod["metadata"].setdefault("annotations", {}) != {}:
        text_map(pod["metadata"]["annotations"], "pod annotations")


def _identity(pod: Pod) -> tuple[object, ...]:
    metadata = pod.get("metadata") or {}
    names = pod.get("apiVersion"), pod.get("kind"), metadata.get("name"), metadata.get("namespace")
    return *names, canonical(metadata.get("ownerReferences")), *map((metadata.get("labels") or {}).get, IDENTITY_LABELS)
