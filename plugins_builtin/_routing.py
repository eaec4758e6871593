"""What the routing plugins share: names, selectors, roles and shares of traffic.

A *backend* is a set of serving entry pods: those of one revision, or of all of them when its revision is `None`.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, NamedTuple

import orjson
from pydantic import Field, StrictInt

from kthena import Condition, ConfigModel, Context, Kind, Label, ModelServing, Plugin, Problem, ServingContext

Object = dict[str, Any]

SERVICE = Kind("v1", "Service", "services")
HTTP_ROUTE = Kind("gateway.networking.k8s.io/v1", "HTTPRoute", "httproutes")
GATEWAY = Kind("gateway.networking.k8s.io/v1", "Gateway", "gateways")

PREFIX = "modelserving.volcano.sh/"
DEFAULT_PORT = 8000
# An HTTPRoute's rule and a ModelRoute's both take this many.
MAX_BACKENDS = 16

_SPEC_DIGEST = PREFIX + "spec-digest"
_MAX_NAME = 63
_HASH_LENGTH = 32
_DNS_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
DNS_NAME = rf"{_DNS_LABEL}(\.{_DNS_LABEL})*"

Port = Annotated[StrictInt, Field(ge=1, le=65535)]
Name = Annotated[str, Field(max_length=253, pattern=f"^{DNS_NAME}$")]


class ParentReference(ConfigModel):
    """A Gateway, or one of its listeners."""

    name: Name
    namespace: Annotated[str, Field(max_length=_MAX_NAME, pattern=f"^{_DNS_LABEL}$")] | None = None
    """The ModelServing's when unset."""
    section_name: Name | None = None
    """The name of one listener."""
    port: Port | None = None
    """The port of the listeners to attach to."""
    group: str = GATEWAY.group
    kind: str = GATEWAY.kind

    def to_json(self) -> Object:
        return self.model_dump(by_alias=True, exclude_none=True)


# Names


def child_name(parent: str, suffix: str) -> str:
    """`parent + suffix`, hashed as Knative and KServe do it when that is too long for a Service or a label."""
    if len(parent + suffix) <= _MAX_NAME:
        return parent + suffix
    room = _MAX_NAME - _HASH_LENGTH
    if len(suffix) < room:
        return parent[: room - len(suffix)] + _md5(parent) + suffix
    return (parent[:room] + _md5(parent + suffix) + suffix)[:_MAX_NAME].rstrip("-._")


def _md5(text: str) -> str:
    return hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()


def backend_name(ctx: Context, revision: str | None, suffix: str) -> str:
    name = ctx.model_serving.name
    return child_name(f"{name}-{revision}" if revision else name, suffix)


def route_name(ctx: Context) -> str:
    return backend_name(ctx, None, "-kthena-route")


# Objects


def app_labels(ctx: Context, component: str) -> dict[str, str]:
    return {
        "app.kubernetes.io/name": ctx.model_serving.name,
        "app.kubernetes.io/component": f"modelserving-{component}",
        "app.kubernetes.io/part-of": "modelserving",
    }


def manifest(kind: Kind, name: str, labels: dict[str, str], **payload: Any) -> Object:
    return {"apiVersion": kind.api_version, "kind": kind.kind, "metadata": {"name": name, "labels": labels}, **payload}


def digest(value: Any) -> str:
    return hashlib.sha256(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)).hexdigest()[:16]


def annotation(obj: Object | None, key: str) -> str | None:
    value: str | None = (obj["metadata"].get("annotations") or {}).get(key) if obj else None
    return value


def annotate(obj: Object, key: str, value: str) -> None:
    obj["metadata"].setdefault("annotations", {})[key] = value


def stamp(obj: Object, spec: Object) -> Object:
    """Notes what was asked for, so that `is_written` need not see through the server's defaults."""
    annotate(obj, _SPEC_DIGEST, digest(spec))
    return obj


def is_written(wanted: Object, live: Object) -> bool:
    """Conditions are worked out before a pass's writes. Until those show, the live status is about an older spec."""
    return annotation(wanted, _SPEC_DIGEST) == annotation(live, _SPEC_DIGEST)


# Backends


def selector(ctx: Context, revision: str | None, role: str | None = None) -> dict[str, str]:
    labels = {Label.NAME: ctx.model_serving.name, Label.SERVING: "true"}
    if revision:
        labels[Label.SERVING_REVISION] = revision
    if role := role or (ctx.scope.roles[0] if len(set(ctx.scope.roles)) == 1 else None):
        labels[Label.ROLE] = role
    return labels


def live_revisions(ctx: ServingContext) -> list[str]:
    """The revisions that have a group, be it starting or terminating. A backend outlives its last request."""
    return sorted({group.revision for group in ctx.groups})


def serving_groups(ctx: ServingContext) -> dict[str | None, int]:
    """By revision, in an order that moves only when the revisions do."""
    counts = Counter(group.revision for group in ctx.groups if group.serving and not group.terminating)
    return {revision: counts[revision] for revision in sorted(dict(counts.most_common(MAX_BACKENDS)))}


def at_revision(ctx: ServingContext, revision: str | None) -> Context:
    """The roles and the chain that a backend's pods were made with."""
    return ctx.revisions.get(revision, ctx) if revision else ctx


def routed_names(ctx: Context) -> set[str]:
    """The backends that the HTTPRoute in the cluster refers to."""
    route = ctx.cluster.get(HTTP_ROUTE, route_name(ctx)) if "gateway-route" in ctx.plugins else None
    rules = (route or {}).get("spec", {}).get("rules", ())
    return {backend["name"] for rule in rules for backend in rule.get("backendRefs", ())}


# Prefill and decode


class Split(NamedTuple):
    prefill: str
    decode: str


class SplitsRoles(Plugin):
    """A plugin that tells prefill from decode."""

    prefill_role: str = "prefill"
    """The role that prefills. Requests are split only when both roles exist."""
    decode_role: str = "decode"
    """The role that decodes."""

    def split(self, serving: ModelServing) -> Split | None:
        roles = Split(self.prefill_role, self.decode_role)
        return roles if all(map(serving.spec.role, roles)) else None

    def split_problems(self, ctx: Context) -> Iterator[Problem]:
        named = {"config.prefillRole": self.prefill_role, "config.decodeRole": self.decode_role}
        known = [role.name for role in ctx.model_serving.spec.template.roles]
        if self.prefill_role == self.decode_role:
            yield Problem("config.decodeRole", "must differ from prefillRole")
        elif tuple(named.values()) != Split._fields:
            for path, role in named.items():
                if role not in known:
                    yield Problem(path, f"{role!r} names no role; the roles are: {', '.join(known)}")
        if self.split(ctx.model_serving) and not all(map(ctx.scope.covers, named.values())):
            yield Problem("scope.roles", f"must include both {self.prefill_role} and {self.decode_role}, or be unset")


def listing_problems(plugin: Plugin, ctx: Context) -> Iterator[Problem]:
    """What no routing plugin can do: be listed twice, or have a scope that equality selectors cannot express."""
    if any(type(other) is type(plugin) and other is not plugin for other in ctx.plugins.values()):
        yield Problem("", "can be listed only once")
    roles = [role.name for role in ctx.model_serving.spec.template.roles]
    if len(set(ctx.scope.roles)) > 1 and not all(map(ctx.scope.covers, roles)):
        yield Problem("scope.roles", "must name one role or all of them, since a backend's selector has no 'or'")
    if ctx.scope.target == "Worker":
        yield Problem("scope.target", "cannot be Worker, since only entry pods get requests")


# Conditions


def ready(name: str, reason: str = "Ready", message: str = "") -> Condition:
    return Condition(name, True, reason, message, "RouterReady")


def not_ready(name: str, reason: str, message: str) -> Condition:
    return Condition(name, False, reason, message, "RouterReady")


def stopped(name: str) -> Condition:
    return not_ready(name, "Stopped", "The ModelServing is stopped")


def missing_crd(name: str, kind: Kind) -> Condition:
    message = f"the cluster does not serve {kind.api_version} {kind.kind}; install the CRD {kind.resource}"
    return not_ready(name, "CRDNotFound", message)


def worst(conditions: Iterable[Condition], otherwise: Condition) -> Condition:
    return next((condition for condition in conditions if not condition.status), otherwise)


def entry_of(holder: Object, condition_type: str) -> Object | None:
    return next((each for each in holder.get("conditions") or () if each.get("type") == condition_type), None)


def is_stale(entry: Object, obj: Object) -> bool:
    return bool(0 < (entry.get("observedGeneration") or 0) < obj["metadata"].get("generation", 0))


def objection(holder: Object, condition_type: str, obj: Object) -> str | None:
    """Why a condition in `holder`, a part of `obj`'s status, does not count as True."""
    entry = entry_of(holder, condition_type)
    if entry is None:
        return f"{condition_type} is not reported yet"
    if is_stale(entry, obj):
        return f"{condition_type} is not reported for generation {obj['metadata']['generation']} yet"
    if entry.get("status") == "True":
        return None
    cause = ": ".join(filter(None, (entry.get("reason"), entry.get("message"))))
    return f"{condition_type} is {entry.get('status')}" + (f" ({cause})" if cause else "")
