import re
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, StrictInt

from kthena import (
    Condition,
    ConfigModel,
    Context,
    Drain,
    Kind,
    Label,
    Live,
    Problem,
    Route,
    ServingContext,
    hookimpl,
    percentages,
    stamp,
)
from plugins_builtin.routing.backends import at_revision, live_revisions, scope_problems, serving_groups
from plugins_builtin.routing.conditions import missing_crd, not_ready, ready, stopped
from plugins_builtin.routing.config import DEFAULT_DRAIN_SECONDS, DEFAULT_PORT, ParentReference, Port, Seconds
from plugins_builtin.routing.names import backend_name
from plugins_builtin.routing.objects import Object, app_labels, digest, manifest
from plugins_builtin.routing.roles import SplitsRoles
from plugins_builtin.routing.selectors import Selectors

MODEL_ROUTE = Kind("networking.serving.volcano.sh/v1alpha1", "ModelRoute", "modelroutes")
MODEL_SERVER = Kind("networking.serving.volcano.sh/v1alpha1", "ModelServer", "modelservers")
ROUTE_READY = "ModelRouteReady"
_COMPONENT = "router"


def _duration(text: str) -> str:
    # The CRD takes any text, and the router then cannot read the object.
    if not re.fullmatch(r"([0-9]+(\.[0-9]+)?(ms|s|m|h))+", text):
        raise ValueError("must be a duration such as 500ms, 30s or 1m30s")
    return text


Duration = Annotated[str, AfterValidator(_duration)]
ModelName = Annotated[str, Field(min_length=1, max_length=256)]


class Retry(ConfigModel):
    attempts: Annotated[StrictInt, Field(ge=0, lt=2**31)]
    retry_interval: Duration = "100ms"


class TrafficPolicy(ConfigModel):
    timeout: Duration | None = None
    """How long the router waits for an answer to start, such as `30s`."""
    retry: Retry | None = None
    """Written to the ModelServers, though upstream's router does not read it."""


class ModelRoute(SplitsRoles):
    """Routes requests through upstream Kthena's router: a ModelRoute over one ModelServer for each revision."""

    writes = (MODEL_ROUTE, MODEL_SERVER)
    routes_traffic = True
    listed_once = True

    model_name: Live[ModelName | None] = None
    """What clients put in a request's `model`. The ModelServing's name when unset."""
    served_model_name: Live[ModelName | None] = None
    """The name that the engine knows the model by, if that is another. The router rewrites requests to it."""
    lora_adapters: Live[Annotated[list[ModelName], Field(max_length=10)]] = []
    """Adapter names that this route also takes."""
    gateways: Live[list[ParentReference]] = []
    """The route's parents, where the router runs with the Gateway API."""
    inference_engine: Live[Literal["vLLM", "SGLang"]] = "vLLM"
    """Tells the router which metrics to read."""
    port: Live[Port] = DEFAULT_PORT
    """The entry pods' port."""
    kv_connector: Live[Literal["http", "lmcache", "nixl", "mooncake"] | None] = None
    """How prefill hands its KV cache to decode. The router's default when unset."""
    traffic_policy: Live[TrafficPolicy | None] = None
    """The router's timeout."""
    prefill_role: Live[str] = "prefill"
    """The role that prefills. Requests are split only when both roles exist."""
    decode_role: Live[str] = "decode"
    """The role that decodes."""
    drain_seconds: Live[Seconds] = DEFAULT_DRAIN_SECONDS
    """How long a pod keeps running after it has left traffic, before a planned stop."""

    @hookimpl
    def validate_spec(self, ctx: Context) -> Iterator[Problem]:
        yield from scope_problems(ctx)
        yield from self.split_problems(ctx)

    @hookimpl
    def serving_companions(self, ctx: ServingContext) -> Iterator[Object]:
        selectors = _selectors(ctx)
        for revision in (*self._backends(ctx), *selectors.promoted(_routed_names(ctx))):
            yield selectors.remember(self._server(ctx, revision), revision)
        yield from self._unrouted_servers(ctx)
        yield self._route(ctx)

    @hookimpl
    def describe_route(self, ctx: Context) -> Route | None:
        """Hidden from pickers, since the router uses none. A picker would copy the port and wait to be routed to."""
        has_picker = any(hasattr(plugin, "describe_picker") for plugin in ctx.plugins.values())
        return None if has_picker else Route(port=self.port)

    @hookimpl
    def drain_traffic(self, ctx: ServingContext) -> Drain:
        """The router writes no status, so new weights count as taken up once they are in the cluster."""
        name = self._route_name(ctx)
        is_behind = ctx.cluster.get(MODEL_ROUTE, name) and not ctx.cluster.is_applied(self._route(ctx))
        return Drain(seconds=self.drain_seconds, waiting=f"ModelRoute {name} to be updated" if is_behind else None)

    @hookimpl
    def status_conditions(self, ctx: ServingContext) -> Iterator[Condition]:
        """The router writes no status, so all that can be known is that the objects are there."""
        wanted = [(MODEL_ROUTE, self._route_name(ctx)), (MODEL_SERVER, _server_name(ctx, None))]
        unserved = [kind for kind, _ in wanted if not ctx.cluster.serves(kind)]
        absent = [f"{kind.kind} {name}" for kind, name in wanted if ctx.cluster.get(kind, name) is None]
        if ctx.stopped:
            yield stopped(ROUTE_READY)
        elif unserved:
            yield missing_crd(ROUTE_READY, unserved[0])
        elif absent:
            yield not_ready(ROUTE_READY, "Progressing", f"{absent[0]} is being created")
        else:
            yield _selectors(ctx).lacking_role(ROUTE_READY) or ready(ROUTE_READY)

    def _backends(self, ctx: ServingContext) -> list[str | None]:
        # A group that rolls by role has pods of two revisions, so there is nothing to tell apart.
        return [None, *(() if ctx.model_serving.spec.rolls_by_role else live_revisions(ctx))]

    def _unrouted_servers(self, ctx: ServingContext) -> Iterator[Object]:
        """The router ignores a change to a pod that no ModelServer selects, and would go on sending it requests.

        These select the pods that can serve, whether they do or not. Other workers are left out, since the router
        asks every selected pod for its metrics.
        """
        selectors = _selectors(ctx)
        dropped = (Label.SERVING, Label.ROLE) if selectors.roles_differ() else (Label.SERVING,)
        pods = {key: value for key, value in selectors.labels(None).items() if key not in dropped}
        marks = {"entries": Label.ENTRY}
        specs = (each.model_serving.spec for each in (ctx, *ctx.revisions.values()))
        if any(role.worker_replicas for spec in specs for role in spec.template.roles):
            marks["workers"] = Label.TAKES_REQUESTS
        for suffix, label in marks.items():
            name = backend_name(ctx, None, f"-model-server-{suffix}")
            spec = self._server_spec({"matchLabels": pods | {label: "true"}})
            yield manifest(MODEL_SERVER, name, app_labels(ctx, _COMPONENT), spec=spec)

    def _server_spec(self, workload: Object) -> Object:
        port = {"port": self.port, "protocol": "http"}
        return {"inferenceEngine": self.inference_engine, "workloadPort": port, "workloadSelector": workload}

    def _server(self, ctx: ServingContext, revision: str | None) -> Object:
        workload: Object = {"matchLabels": _selectors(ctx).labels(revision)}
        spec = self._server_spec(workload) | {
            "model": self.served_model_name,
            "trafficPolicy": self.traffic_policy and self.traffic_policy.model_dump(by_alias=True),
        }
        if pairing := self._pairing(ctx, revision):
            workload["pdGroup"] = pairing
            spec["kvConnector"] = self.kv_connector and {"type": self.kv_connector}
        return manifest(MODEL_SERVER, _server_name(ctx, revision), app_labels(ctx, _COMPONENT), spec=spec)

    def _pairing(self, ctx: ServingContext, revision: str | None) -> Object | None:
        if split := self.split(at_revision(ctx, revision).model_serving):
            return {
                "groupKey": Label.GROUP_NAME,
                "prefillLabels": {Label.ROLE: split.prefill},
                "decodeLabels": {Label.ROLE: split.decode},
            }
        # The role names in the config are live. After a rename they no longer fit the pods that are on their way out.
        is_old = revision not in (None, ctx.update_revision)
        server = ctx.cluster.get(MODEL_SERVER, _server_name(ctx, revision)) if is_old else None
        return server and server["spec"]["workloadSelector"].get("pdGroup")

    def _route_name(self, ctx: Context) -> str:
        # A ModelRoute's modelName cannot be changed, so another model name is another route.
        return backend_name(ctx, None, f"-route-{digest(self.model_name or ctx.model_serving.name)[:8]}")

    def _route(self, ctx: ServingContext) -> Object:
        counts = {each: count for each, count in serving_groups(ctx).items() if _selectors(ctx).can_select(each)}
        # A rule needs a target. The shared one also reaches the pods that are left of a group that lacks a role.
        shares: dict[str | None, int] = {None: 100}
        if counts and all(
            revision in self._backends(ctx) and ctx.cluster.get(MODEL_SERVER, _server_name(ctx, revision))
            for revision in counts
        ):
            shares = percentages(counts)
        targets = [{"modelServerName": _server_name(ctx, each), "weight": share} for each, share in shares.items()]
        spec = {
            "modelName": self.model_name or ctx.model_serving.name,
            "loraAdapters": self.lora_adapters or None,
            "parentRefs": [parent.to_json() for parent in self.gateways] or None,
            "rules": [{"name": "default", "targetModels": targets}],
        }
        return stamp(manifest(MODEL_ROUTE, self._route_name(ctx), app_labels(ctx, _COMPONENT), spec=spec))


def _selectors(ctx: ServingContext) -> Selectors:
    return Selectors(ctx, "model-route", [MODEL_SERVER], _server_name)


def _routed_names(ctx: Context) -> set[str]:
    rules = (rule for route in ctx.cluster.list(MODEL_ROUTE) for rule in route["spec"].get("rules", ()))
    return {target.get("modelServerName", "") for rule in rules for target in rule.get("targetModels", ())}


def _server_name(ctx: Context, revision: str | None) -> str:
    return backend_name(ctx, revision, "-model-server")
