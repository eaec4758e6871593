"""Where the route sends requests now, and in what shares."""

from collections.abc import Callable, Mapping, Sequence

from kthena import SERVICE, Context, Kind, Label, Picker, ServingContext, percentages
from plugins_builtin.gateway_route.health import awaited_uptake, refuses_backend_kind
from plugins_builtin.routing.backends import MAX_BACKENDS, live_revisions, serving_groups
from plugins_builtin.routing.kinds import ENDPOINT_SLICE, HTTP_ROUTE
from plugins_builtin.routing.names import backend_name
from plugins_builtin.routing.objects import PREFIX, Object, annotate, annotation
from plugins_builtin.routing.selectors import Selectors, selector_of

POOL_VERSION = PREFIX + "pool-version"
FORMER_BACKENDS = PREFIX + "former-backends"
POOLS = PREFIX + "pools"
_SERVICE_NAME = "kubernetes.io/service-name"
Shares = dict[str | None, int]
"""Weights by revision. `None` is the backend over all of them."""


def route_name(ctx: Context) -> str:
    return backend_name(ctx, None, "-kthena-route")


def routed_names(ctx: Context) -> set[str]:
    """The backends that the HTTPRoute in the cluster refers to."""
    return _names_in(ctx.cluster.get(HTTP_ROUTE, route_name(ctx)) or {})


def names_in_use(ctx: Context) -> set[str]:
    """The routed backends, and those that a gateway may still send to because it has an older form of the route."""
    live = ctx.cluster.get(HTTP_ROUTE, route_name(ctx))
    return _names_in(live or {}) | set((annotation(live, FORMER_BACKENDS) or "").split())


def note_former_backends(ctx: ServingContext, picker: Picker | None, wanted: Object) -> None:
    """Keeps the backends that `wanted` drops in use, until the gateways have taken it up or their pods are stopped."""
    ended = set(live_revisions(ctx)) - {group.revision for group in ctx.groups if not group.terminating}
    spent = {name for each in ended for name in (service_name(ctx, each), picker and picker.backends.get(each))}
    if awaited_uptake(ctx, wanted) and (former := sorted(names_in_use(ctx) - _names_in(wanted) - spent)):
        # A gateway that stays silent through many rollouts must not make the list grow for ever.
        annotate(wanted, FORMER_BACKENDS, " ".join(former[: 2 * MAX_BACKENDS]))


def _names_in(route: Object) -> set[str]:
    rules = route.get("spec", {}).get("rules", ())
    return {backend["name"] for rule in rules for backend in rule.get("backendRefs", ())}


def was_shared(ctx: Context) -> bool:
    return annotation(ctx.cluster.get(HTTP_ROUTE, route_name(ctx)), POOLS) == "shared"


def rests_on_one_pool(ctx: ServingContext) -> bool:
    """No rollout is under way, and the route in the cluster has one pool."""
    pools = routed_names(ctx) - {service_name(ctx, each) for each in (None, ctx.update_revision)}
    return len(pools) == 1 and live_revisions(ctx) == [ctx.update_revision]


def service_name(ctx: Context, revision: str | None) -> str:
    return backend_name(ctx, revision, "-kthena-workload-svc")


def selectors(ctx: ServingContext) -> Selectors:
    return Selectors(ctx, "gateway-route", [SERVICE], service_name)


def weighs_services(ctx: ServingContext) -> bool:
    return ctx.steered or selectors(ctx).roles_differ()


def service_shares(ctx: ServingContext) -> Shares:
    revisions = [*serving_groups(ctx), *selectors(ctx).promoted(routed_names(ctx))] if weighs_services(ctx) else []
    names = {revision: service_name(ctx, revision) for revision in revisions}
    services = {revision: name for revision, name in names.items() if ctx.cluster.get(SERVICE, name)}
    # The shared Service reaches any pod that still serves. With none the gateway answers 503, where a rule with no
    # backend would give 500.
    return _by_revision(ctx, SERVICE, services, lambda each: _has_endpoint(ctx, services[each])) or {None: 100}


def _has_endpoint(ctx: Context, service: str) -> bool:
    """A gateway finds pods in EndpointSlices, which lag behind the labels, and answers 503 for a Service with none."""
    slices = ctx.cluster.list(ENDPOINT_SLICE)
    own = (each for each in slices if each["metadata"].get("labels", {}).get(_SERVICE_NAME) == service)
    endpoints = (endpoint for each in own for endpoint in each.get("endpoints") or ())
    # Even an empty Service has a slice. So if no Service has one, nothing makes them here, as in the offline commands.
    return not slices or any(each.get("conditions", {}).get("ready") is not False for each in endpoints)


def listed_pods(ctx: Context) -> set[str]:
    """The pods that a gateway finds behind the route's Services."""
    used, slices = names_in_use(ctx), ctx.cluster.list(ENDPOINT_SLICE)
    own = (each for each in slices if each["metadata"].get("labels", {}).get(_SERVICE_NAME) in used)
    return {endpoint.get("targetRef", {}).get("name", "") for each in own for endpoint in each.get("endpoints") or ()}


def pool_shares(ctx: ServingContext, picker: Picker, kind: Kind, *, weighted: bool) -> Shares:
    """Empty while no pool can serve."""
    pools = {key: name for key, name in picker.backends.items() if picker.external or ctx.cluster.get(kind, name)}
    shared: Shares = {None: 100} if None in pools else {}
    if weighted:
        return _by_revision(ctx, kind, pools, lambda revision: revision not in picker.unavailable) or shared
    # Until the picker offers the shared pool, those that are in the route stay there.
    return shared or _by_revision(ctx, kind, pools, lambda _: False)


def _by_revision(
    ctx: ServingContext, kind: Kind, names: Mapping[str | None, str], is_ready: Callable[[str | None], bool]
) -> Shares:
    """The weights of the serving revisions whose backends have joined the route, or can."""
    routed = routed_names(ctx)
    counts = {each: n for each, n in serving_groups(ctx).items() if not _finds_no_role(ctx, [kind], names, each)}
    # A routed backend stays, as while its picker restarts: the others could not take its load.
    joined: Shares = {
        revision: count
        for revision, count in counts.items()
        if revision in names and (names[revision] in routed or is_ready(revision))
    }
    known = {None, *live_revisions(ctx)}
    promoted = next((each for each, name in names.items() if each not in known and name in routed), None)
    if promoted and (waiting := sum(counts.values()) - sum(joined.values())):
        # That backend reaches every revision, so it keeps the share of those whose own is not ready.
        return percentages(joined | {promoted: waiting})
    is_split = any(names.get(revision) in routed for revision in counts)
    # Split the route only once every backend is ready, or the first to be ready would get all the traffic.
    return percentages(joined) if joined and (is_split or len(joined) == len(counts)) else {}


def _finds_no_role(
    ctx: ServingContext, kinds: Sequence[Kind], names: Mapping[str | None, str], revision: str | None
) -> bool:
    """Whether the revision's backend selects a role that the revision lacks, and so will never have a pod."""
    own = ctx.revisions.get(revision or "")
    if own is None or revision not in names or ctx.model_serving.spec.rolls_by_role:
        return False
    # The object is asked, since a pool's selector is its picker's to choose.
    roles = (selector_of(ctx.cluster.get(kind, names[revision]) or {}).get(Label.ROLE) for kind in kinds)
    return any(role and not own.model_serving.spec.role(role) for role in roles)


def awaited_revision(ctx: ServingContext, picker: Picker | None, wanted: Object) -> str | None:
    """Names a serving revision that `wanted` leaves out, since its backend is not ready."""
    routed, serving = _names_in(wanted), serving_groups(ctx)
    if picker is None:
        names = {revision: service_name(ctx, revision) for revision in serving if weighs_services(ctx)}
    elif picker.backends.get(None) not in routed and not routed.isdisjoint(picker.backends.values()):
        names = {revision: picker.backends.get(revision) or picker.backends.get(None, "") for revision in serving}
    else:
        # The shared pool reaches every revision, and so does the Service that stands in while no pool is routed.
        names = {}
    kinds, left_out = picker.kinds if picker else [SERVICE], (each for each in names if names[each] not in routed)
    awaited = (each for each in left_out if not _finds_no_role(ctx, kinds, names, each))
    return next((f"revision {each} to join the route" for each in awaited), None)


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
