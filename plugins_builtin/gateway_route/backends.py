"""Where the route sends requests now, and in what shares."""

from collections.abc import Sequence

from kthena import SERVICE, Context, Kind, Picker, ServingContext, percentages
from plugins_builtin.gateway_route.health import refuses_backend_kind
from plugins_builtin.routing.backends import serving_groups
from plugins_builtin.routing.kinds import HTTP_ROUTE
from plugins_builtin.routing.names import backend_name
from plugins_builtin.routing.objects import PREFIX, Object, annotation

POOL_VERSION = PREFIX + "pool-version"
Shares = dict[str | None, int]
"""Weights by revision. `None` is the backend over all of them."""


def route_name(ctx: Context) -> str:
    return backend_name(ctx, None, "-kthena-route")


def routed_names(ctx: Context) -> set[str]:
    """The backends that the HTTPRoute in the cluster refers to."""
    rules = (ctx.cluster.get(HTTP_ROUTE, route_name(ctx)) or {}).get("spec", {}).get("rules", ())
    return {backend["name"] for rule in rules for backend in rule.get("backendRefs", ())}


def service_name(ctx: ServingContext, revision: str | None) -> str:
    return backend_name(ctx, revision, "-kthena-workload-svc")


def service_shares(ctx: ServingContext) -> Shares:
    counts = serving_groups(ctx) if ctx.steered else {}
    # Until every revision's Service exists, or when no group serves, use the shared Service. It reaches any pod that
    # still serves, and with none the gateway answers 503, where a rule with no backend would give 500.
    if counts and all(ctx.cluster.get(SERVICE, service_name(ctx, revision)) for revision in counts):
        return percentages(counts)
    return {None: 100}


def pool_shares(ctx: ServingContext, picker: Picker, kind: Kind) -> Shares:
    """Empty while no pool can serve."""
    pools = {key: name for key, name in picker.backends.items() if picker.external or ctx.cluster.get(kind, name)}
    routed, counts = routed_names(ctx), serving_groups(ctx)
    # Keep a routed pool while its picker restarts: the gateway then picks, and the others could not take its load.
    joined: Shares = {
        revision: count
        for revision, count in counts.items()
        if revision in pools and (pools[revision] in routed or revision not in picker.unavailable)
    }
    is_split = any(picker.backends.get(revision) in routed for revision in counts)
    # Split the route by revision only once every pool is ready, or the first to be ready would get all the traffic.
    if joined and (is_split or len(joined) == len(counts)):
        return percentages(joined)
    return {None: 100} if None in pools else {}


def pool_kind(ctx: ServingContext, offered: Sequence[Kind]) -> tuple[Kind | None, str | None]:
    """The kind of pool to refer to, and the annotation that remembers the choice.

    A gateway that refuses the preferred kind gets the second. If it refuses that too, it gets the first for good.
    """
    if len(offered) < 2:
        return next(iter(offered), None), None
    first, second = offered[:2]
    route = ctx.cluster.get(HTTP_ROUTE, route_name(ctx))
    choice = annotation(route, POOL_VERSION)
    # The annotation names the chosen kind by its version or, if both have the same one, by its resource.
    for_first, for_second = (each.version if first.version != second.version else each.resource for each in offered[:2])
    if route is not None and refuses_backend_kind(route):
        references = [each for rule in route["spec"]["rules"] for each in rule.get("backendRefs", ())]
        in_use = {(each.get("group"), each.get("kind")) for each in references}
        if (second.group, second.kind) in in_use:
            choice = for_first
        elif (first.group, first.kind) in in_use and choice is None:
            choice = for_second
    return second if choice == for_second else first, choice


def backend(kind: Kind, name: str, port: int, weight: int) -> Object:
    return {"group": kind.group, "kind": kind.kind, "name": name, "port": port, "weight": weight}
