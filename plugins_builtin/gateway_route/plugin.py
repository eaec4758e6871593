import re
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from kthena import (
    SERVICE,
    Condition,
    ConfigModel,
    Context,
    Drain,
    Live,
    Picker,
    Plugin,
    Problem,
    Route,
    ServingContext,
    hookimpl,
    stamp,
)
from plugins_builtin.gateway_route import backends, health
from plugins_builtin.gateway_route.backends import backend, route_name, service_name
from plugins_builtin.routing.backends import at_revision, live_revisions, scope_problems
from plugins_builtin.routing.conditions import stopped
from plugins_builtin.routing.config import DEFAULT_DRAIN_SECONDS, DEFAULT_PORT, DNS_NAME, ParentReference, Port, Seconds
from plugins_builtin.routing.kinds import ENDPOINT_SLICE, GATEWAY, HTTP_ROUTE
from plugins_builtin.routing.objects import Object, annotate, app_labels, manifest

# The picker reads the model and the prompt from the body, and understands only these.
_PICKED_PATHS = ("/v1/completions", "/v1/chat/completions", "/v1/responses")
# Of several pools in one rule, Istio asks only the last one's picker, and Envoy AI Gateway gives an error.
_ONE_POOL_ONLY = frozenset({"istio.io/gateway-controller", "gateway.envoyproxy.io/gatewayclass-controller"})
_COMPONENT = "router"
# The Gateway API's 1024, less room for the paths above.
_MAX_PREFIX = 1000
_SEGMENT = re.compile(r"(?!\.\.?$)([-A-Za-z0-9._~!$&'()*+,;=:@]|%(?!2[fF])[0-9a-fA-F]{2})+")


def _path_prefix(path: str) -> str:
    segments = path.removesuffix("/").split("/")
    if not path.startswith("/") or len(path) > _MAX_PREFIX or not all(map(_SEGMENT.fullmatch, segments[1:])):
        raise ValueError("must be a URL path such as /team/llm, with no empty, '.' or '..' segment")
    return path


def _hostname(name: str) -> str:
    if len(name) > 253 or not re.fullmatch(rf"(\*\.)?{DNS_NAME}", name):
        raise ValueError("must be a lower-case host name such as llm.example.com or *.example.com, with no port")
    return name


class GatewayRoute(Plugin):
    """Routes requests from Gateways to the ModelServing: through its picker if it has one, else through a Service."""

    reads = (GATEWAY,)
    derived = (ENDPOINT_SLICE,)
    writes = (HTTP_ROUTE, SERVICE)
    replaceable = (SERVICE,)
    routes_traffic = True
    listed_once = True

    gateways: Live[Annotated[list[ParentReference], Field(max_length=32)]] = []
    """The route's parents. When empty, the operator's `defaultGateways`."""
    hostnames: Live[Annotated[list[Annotated[str, AfterValidator(_hostname)]], Field(max_length=16)]] = []
    """The hosts to answer for. When empty, all that the listeners take."""
    path_prefix: Live[Annotated[str, AfterValidator(_path_prefix)] | None] = None
    """Where the model is served; it is taken off before a request is passed on. `/NAMESPACE/NAME` when unset."""
    port: Live[Port | None] = None
    """The entry pods' port. When unset, the picker's, else 8000."""
    drain_seconds: Live[Seconds] = DEFAULT_DRAIN_SECONDS
    """How long a pod keeps running after it has left traffic, before a planned stop."""
    pools: Live[Literal["auto", "weighted", "shared"]] = "auto"
    """When steered, a pool for each revision or one over all. `auto` shares where a gateway cannot weigh pools."""

    class Settings(ConfigModel):
        default_gateways: list[ParentReference] = []
        """The parents of a route that names none."""

    @property
    def _parents(self) -> Sequence[ParentReference]:
        return self.gateways or self.settings.default_gateways

    @hookimpl
    def validate_spec(self, ctx: Context) -> Iterator[Problem]:
        yield from scope_problems(ctx)
        if not self._parents:
            yield Problem("config.gateways", "is required, since the operator has set no defaultGateways")
        if self.port and (picker := ctx.picker()) and picker.port != self.port:
            yield Problem("config.port", f"is {self.port}, but the picker's is {picker.port}; they must be the same")
        identities = [health.identity(ctx, parent.to_json()) for parent in self.gateways]
        for (_, one), (index, other) in combinations(enumerate(identities), 2):
            if one[:4] == other[:4] and (one[4] == other[4] or None in (one[4], other[4])):
                yield Problem(f"config.gateways[{index}]", "repeats a parent; give each a sectionName of its own")

    @hookimpl
    def serving_companions(self, ctx: ServingContext) -> Iterator[Object]:
        picker = ctx.picker()
        by_revision = picker is None and backends.weighs_services(ctx)
        in_use = backends.names_in_use(ctx)
        for revision in (None, *live_revisions(ctx), *backends.selectors(ctx).promoted(in_use)):
            if revision is None or by_revision or service_name(ctx, revision) in in_use:
                yield self._service(ctx, revision, self._port(picker))
        yield self._route(ctx, picker)

    @hookimpl
    def describe_route(self, ctx: Context) -> Route:
        if not isinstance(ctx, ServingContext):
            return Route(port=self.port, by_revision=self.pools != "shared")
        return Route(port=self.port, backends=backends.names_in_use(ctx), by_revision=self._weighs_pools(ctx))

    @hookimpl
    def drain_traffic(self, ctx: ServingContext) -> Drain:
        if not health.is_in_use(ctx, route_name(ctx)):
            return Drain(seconds=self.drain_seconds)
        picker = ctx.picker()
        wanted = self._route(ctx, picker)
        waiting = backends.awaited_revision(ctx, picker, wanted) or health.awaited_uptake(ctx, wanted)
        return Drain(seconds=self.drain_seconds, waiting=waiting, listed=backends.listed_pods(ctx))

    @hookimpl
    def status_conditions(self, ctx: ServingContext) -> Iterator[Condition]:
        if ctx.stopped:
            yield from map(stopped, (health.GATEWAYS_READY, health.ROUTES_READY))
        elif self._parents:
            yield health.gateways_condition(ctx, self._parents)
            lacking = ctx.cluster.serves(HTTP_ROUTE) and backends.selectors(ctx).lacking_role(health.ROUTES_READY)
            yield lacking or health.route_condition(ctx, self._route(ctx, ctx.picker()))

    def _weighs_pools(self, ctx: ServingContext) -> bool:
        if self.pools != "auto":
            return self.pools == "weighted"
        controllers, was_shared = health.controllers(ctx, route_name(ctx)), backends.was_shared(ctx)
        if not controllers:
            return not was_shared
        if _ONE_POOL_ONLY.isdisjoint(controllers):
            return True
        # One revision's pool works on any gateway, and replacing its picker would cut the answers under way.
        return ctx.steered and not was_shared and backends.rests_on_one_pool(ctx)

    def _port(self, picker: Picker | None) -> int:
        return picker.port if picker else self.port or DEFAULT_PORT

    def _service(self, ctx: ServingContext, revision: str | None, number: int) -> Object:
        port = {"name": "http", "port": number, "targetPort": number, "protocol": "TCP"}
        selectors = backends.selectors(ctx)
        spec = {"selector": selectors.labels(revision, _unpicked_role(ctx)), "ports": [port]}
        service = manifest(SERVICE, service_name(ctx, revision), app_labels(ctx, _COMPONENT), spec=spec)
        return selectors.remember(service, revision)

    def _route(self, ctx: ServingContext, picker: Picker | None) -> Object:
        serving, port = ctx.model_serving, self._port(picker)
        prefix = (self.path_prefix or f"/{serving.namespace}/{serving.name}").removesuffix("/")
        shares = {None: 100} if picker else backends.service_shares(ctx)
        services = [backend(SERVICE, service_name(ctx, each), port, share) for each, share in shares.items()]
        rules = [_rule(prefix, "", services)]
        kind, version = backends.pool_kind(ctx, picker.kinds) if picker else (None, None)
        if picker and kind:
            pools = [
                backend(kind, picker.backends[each], port, share)
                for each, share in backends.pool_shares(ctx, picker, kind, weighted=self._weighs_pools(ctx)).items()
            ]
            rules[:0] = [_rule(prefix, path, pools) for path in _PICKED_PATHS if pools]
        spec: Object = {"parentRefs": [parent.to_json() for parent in self._parents], "rules": rules}
        if self.hostnames:
            spec["hostnames"] = self.hostnames
        route = manifest(HTTP_ROUTE, route_name(ctx), app_labels(ctx, _COMPONENT), spec=spec)
        if picker and not self._weighs_pools(ctx):
            annotate(route, backends.POOLS, "shared")
        if version:
            annotate(route, backends.POOL_VERSION, version)
        backends.note_former_backends(ctx, picker, stamp(route))
        return route


def _unpicked_role(ctx: ServingContext) -> str | None:
    """The role for requests that bypass the picker, if every revision that has pods agrees on one."""
    roles = set()
    for own in [at_revision(ctx, revision) for revision in live_revisions(ctx)] or [ctx]:
        picker = own.picker()
        roles.add(picker.role if picker else None)
    return roles.pop() if len(roles) == 1 else None


def _rule(prefix: str, path: str, targets: list[Object]) -> Object:
    rule: Object = {
        "matches": [{"path": {"type": "PathPrefix", "value": prefix + path or "/"}}],
        "backendRefs": targets,
        # No limit: an answer may stream for minutes.
        "timeouts": {"request": "0s", "backendRequest": "0s"},
    }
    if prefix:
        rewrite = {"path": {"type": "ReplacePrefixMatch", "replacePrefixMatch": path or "/"}}
        rule["filters"] = [{"type": "URLRewrite", "urlRewrite": rewrite}]
    return rule
