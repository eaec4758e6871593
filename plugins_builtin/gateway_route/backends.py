"""Where the route sends requests now, and in what shares."""

from kthena import SERVICE, Kind, ServingContext, percentages
from plugins_builtin.endpoint_picker.options import Options
from plugins_builtin.endpoint_picker.pools import ALPHA_POOL, POOL, pool_name, served_kinds
from plugins_builtin.endpoint_picker.workload import is_available
from plugins_builtin.gateway_route.health import refuses_backend_kind
from plugins_builtin.routing.backends import live_revisions, routed_names, serving_groups
from plugins_builtin.routing.kinds import HTTP_ROUTE
from plugins_builtin.routing.names import backend_name, route_name
from plugins_builtin.routing.objects import PREFIX, Object, annotation

POOL_VERSION = PREFIX + "pool-version"
Shares = dict[str | None, int]
"""Weights by revision. `None` is the backend over all of them."""


def service_name(ctx: ServingContext, revision: str | None) -> str:
    return backend_name(ctx, revision, "-kthena-workload-svc")


def service_shares(ctx: ServingContext) -> Shares:
    counts = serving_groups(ctx) if ctx.steered else {}
    # The shared Service is right whenever the others are not: it reaches the pods that are left of a group that is
    # not whole, and with no pod at all it gives 503 where a rule with no backend gives 500.
    if counts and all(ctx.cluster.get(SERVICE, service_name(ctx, revision)) for revision in counts):
        return percentages(counts)
    return {None: 100}


def pool_shares(ctx: ServingContext, picker: Options, kind: Kind) -> Shares:
    """Empty while no pool can serve."""
    if picker.pool_ref is not None:
        return {None: 100}
    if not ctx.steered:
        return {None: 100} if ctx.cluster.get(kind, pool_name(ctx, None)) else {}
    routed, counts = routed_names(ctx), serving_groups(ctx)
    if not counts and len(revisions := live_revisions(ctx)) == 1 and pool_name(ctx, revisions[0]) in routed:
        # While a role scales up no group is whole, but the pool has all the pods that serve, and picks better.
        counts = {revisions[0]: 1} if any(not (each.draining or each.terminating) for each in ctx.groups) else {}
    # A pool that has joined stays while its picker restarts: it fails open, and the others could not take its load.
    joined: Shares = {
        revision: count
        for revision, count in counts.items()
        if ctx.cluster.get(kind, name := pool_name(ctx, revision)) and (name in routed or is_available(ctx, revision))
    }
    is_split = any(pool_name(ctx, revision) in routed for revision in counts)
    # A route that is not split yet reaches every revision. Splitting it early would overload the first to be ready.
    if joined and (is_split or len(joined) == len(counts)):
        return percentages(joined)
    return {None: 100} if pool_name(ctx, None) in routed else {}


def pool_kind(ctx: ServingContext) -> tuple[Kind | None, str | None]:
    """The version of InferencePool to refer to, and the annotation that remembers why.

    v1 comes first. A gateway that refuses it gets v1alpha2, and once that is refused too, v1 for good.
    """
    served = served_kinds(ctx)
    if len(served) < 2:
        return next(iter(served), None), None
    route = ctx.cluster.get(HTTP_ROUTE, route_name(ctx))
    version = annotation(route, POOL_VERSION)
    if route is not None and refuses_backend_kind(route):
        groups = {each.get("group") for rule in route["spec"]["rules"] for each in rule.get("backendRefs", ())}
        if ALPHA_POOL.group in groups:
            version = POOL.version
        elif POOL.group in groups and version is None:
            version = ALPHA_POOL.version
    return ALPHA_POOL if version == ALPHA_POOL.version else POOL, version


def backend(kind: Kind, name: str, port: int, weight: int) -> Object:
    return {"group": kind.group, "kind": kind.kind, "name": name, "port": port, "weight": weight}
