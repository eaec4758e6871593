"""What gateways say about themselves and about the route."""

from collections.abc import Iterator, Sequence

from kthena import Condition, Context
from plugins_builtin.routing.conditions import (
    being_taken_up,
    entry_of,
    is_stale,
    missing_crd,
    not_ready,
    objection,
    ready,
)
from plugins_builtin.routing.config import ParentReference
from plugins_builtin.routing.kinds import GATEWAY, HTTP_ROUTE
from plugins_builtin.routing.objects import Object

GATEWAYS_READY = "GatewaysReady"
ROUTES_READY = "HTTPRoutesReady"
_VERDICTS = ("Accepted", "ResolvedRefs")


def gateways_condition(ctx: Context, parents: Sequence[ParentReference]) -> Condition:
    if not ctx.cluster.serves(GATEWAY):
        return missing_crd(GATEWAYS_READY, GATEWAY)
    for parent in parents:
        if (parent.group, parent.kind) != (GATEWAY.group, GATEWAY.kind):
            continue
        namespace = parent.namespace or ctx.model_serving.namespace
        gateway, what = ctx.cluster.get(GATEWAY, parent.name, namespace), f"Gateway {namespace}/{parent.name}"
        if gateway is None:
            return not_ready(GATEWAYS_READY, "RefsInvalid", f"{what} does not exist")
        if why := objection(gateway.get("status") or {}, "Programmed", gateway):
            return not_ready(GATEWAYS_READY, "GatewaysNotReady", f"{what}: {why}")
    return ready(GATEWAYS_READY)


def route_condition(ctx: Context, wanted: Object) -> Condition:
    if not ctx.cluster.serves(HTTP_ROUTE):
        return missing_crd(ROUTES_READY, HTTP_ROUTE)
    name = wanted["metadata"]["name"]
    live = ctx.cluster.get(HTTP_ROUTE, name)
    if live is None or not ctx.cluster.is_applied(wanted):
        why: str | None = f"it is being {'updated' if live else 'created'}"
    else:
        why = next(_objections(ctx, live), None)
    if why is None:
        return ready(ROUTES_READY)
    condition = not_ready(ROUTES_READY, "HTTPRoutesNotReady", f"HTTPRoute {name}: {why}")
    is_expected = live and _front(ctx, live) == _front(ctx, wanted) and _was_accepted(ctx, live)
    return being_taken_up(condition) if is_expected else condition


def _front(ctx: Context, route: Object) -> object:
    """Where clients find the route. After a change to this, the gateway's older form of it is of no use to them."""
    spec = route["spec"]
    parents = [identity(ctx, parent) for parent in spec.get("parentRefs", ())]
    return parents, spec.get("hostnames"), [rule.get("matches") for rule in spec.get("rules", ())[-1:]]


def _was_accepted(ctx: Context, route: Object) -> bool:
    """Every parent has accepted the route and its backends, at whatever generation."""
    by_parent = [_verdicts(ctx, route, parent) for parent in route["spec"].get("parentRefs", ())]
    found = (entry_of(entry, each) for entries in by_parent for entry in entries for each in _VERDICTS)
    return all(by_parent) and all(each and each.get("status") == "True" for each in found)


def _objections(ctx: Context, route: Object) -> Iterator[str]:
    for parent in route["spec"].get("parentRefs", ()):
        verdicts = _verdicts(ctx, route, parent)
        if not verdicts:
            yield f"{parent['name']} has not accepted it yet"
        for entry in verdicts:
            for condition_type in _VERDICTS:
                if why := objection(entry, condition_type, route):
                    yield f"at {parent['name']}, {why}"


def awaited_uptake(ctx: Context, wanted: Object) -> str | None:
    """What must happen before the gateways that use the route have it as `wanted`."""
    name = wanted["metadata"]["name"]
    live = ctx.cluster.get(HTTP_ROUTE, name)
    if live is None:
        return None
    for parent, acceptance in _acceptances(ctx, live):
        if is_stale(acceptance, live) or not ctx.cluster.is_applied(wanted):
            return f"{parent} to accept the change to HTTPRoute {name}"
    return None


def is_in_use(ctx: Context, name: str) -> bool:
    live = ctx.cluster.get(HTTP_ROUTE, name)
    return live is not None and any(_acceptances(ctx, live))


def controllers(ctx: Context, name: str) -> set[str]:
    """The `controllerName` of each parent's GatewayClass, from the route's status, which needs no further rights."""
    live = ctx.cluster.get(HTTP_ROUTE, name) or {"spec": {}}
    parents = live["spec"].get("parentRefs", ())
    return {entry.get("controllerName", "") for parent in parents for entry in _verdicts(ctx, live, parent)}


def _acceptances(ctx: Context, route: Object) -> Iterator[tuple[str, Object]]:
    """The parents that have accepted some generation of the route, with the condition that says so."""
    for parent in route["spec"].get("parentRefs", ()):
        for entry in _verdicts(ctx, route, parent):
            if (accepted := entry_of(entry, "Accepted")) and accepted.get("status") == "True":
                yield parent["name"], accepted


def _verdicts(ctx: Context, route: Object, parent: Object) -> list[Object]:
    # Policy controllers add entries of their own, with other conditions. Those of a former parent may linger.
    return [
        entry
        for entry in _entries(route)
        if identity(ctx, entry.get("parentRef", {})) == identity(ctx, parent) and entry_of(entry, "Accepted")
    ]


def identity(ctx: Context, reference: Object) -> tuple[object, ...]:
    """A parent reference after its defaults: group, kind, namespace, name, section and port."""
    return (
        reference.get("group", GATEWAY.group),
        reference.get("kind", GATEWAY.kind),
        reference.get("namespace", ctx.model_serving.namespace),
        *map(reference.get, ("name", "sectionName", "port")),
    )


def refuses_backend_kind(route: Object) -> bool:
    verdicts = filter(None, (entry_of(entry, "ResolvedRefs") for entry in _entries(route)))
    return any(
        (each.get("status"), each.get("reason")) == ("False", "InvalidKind") and not is_stale(each, route)
        for each in verdicts
    )


def _entries(route: Object) -> list[Object]:
    return (route.get("status") or {}).get("parents") or []
