from collections.abc import Iterable, Iterator

from kthena import (
    CONFIG_MAP,
    DEPLOYMENT,
    SERVICE,
    SERVICE_ACCOUNT,
    Check,
    Condition,
    Context,
    Drain,
    Label,
    Picker,
    Pod,
    PodContext,
    Problem,
    ServingContext,
    hookimpl,
)
from plugins_builtin.endpoint_picker import model_pods, rbac
from plugins_builtin.endpoint_picker.flags import has_flag
from plugins_builtin.endpoint_picker.health import PICKER_READY, picker_condition, stuck_condition
from plugins_builtin.endpoint_picker.istio import DESTINATION_RULE
from plugins_builtin.endpoint_picker.model_ports import ModelPorts
from plugins_builtin.endpoint_picker.old_sidecars import OldSidecars
from plugins_builtin.endpoint_picker.options import Options, PickerSettings, Sidecar, options_in
from plugins_builtin.endpoint_picker.pod import pod_spec, ports
from plugins_builtin.endpoint_picker.pools import (
    ALPHA_POOL,
    POOL,
    POOL_READY,
    allow_list_name,
    pool,
    pool_condition,
    pool_name,
    served_kinds,
)
from plugins_builtin.endpoint_picker.rbac import CLUSTER_BINDING, ROLE, ROLE_BINDING
from plugins_builtin.endpoint_picker.scheduling import ConfigNotFoundError
from plugins_builtin.endpoint_picker.template import MAIN, account_of, containers_by_path
from plugins_builtin.endpoint_picker.workload import (
    LEASE,
    Workload,
    deployment_name,
    is_available,
    service_name,
)
from plugins_builtin.routing.backends import live_revisions, scope_problems, serving_groups
from plugins_builtin.routing.conditions import missing_crd, not_ready, ready, stopped, worst
from plugins_builtin.routing.objects import Object, app_labels, has_component
from plugins_builtin.routing.selectors import Selectors, scoped_role, selector_of


class EndpointPicker(Options):
    """Runs llm-d's endpoint picker and its InferencePool, with which a gateway chooses a pod for each request."""

    reads = (SERVICE_ACCOUNT, CONFIG_MAP, POOL, ALPHA_POOL)
    writes = (
        *(SERVICE_ACCOUNT, ROLE, ROLE_BINDING, CLUSTER_BINDING, LEASE),
        *(DEPLOYMENT, SERVICE, DESTINATION_RULE, POOL, ALPHA_POOL),
    )
    # Not the Deployment or the accounts: making one again would stop a picker, or void the tokens of running pods.
    replaceable = (SERVICE, ROLE_BINDING, CLUSTER_BINDING)
    grants = rbac.GRANTS
    routes_traffic = True
    listed_once = True

    class Settings(PickerSettings):
        pass

    @hookimpl
    def validate_spec(self, ctx: Context) -> Iterator[Problem]:
        yield from scope_problems(ctx)
        yield from self.split_problems(ctx)
        yield from model_pods.split_problems(self, ctx)
        yield from self._port_problems(ctx)
        yield from self._account_problems(ctx)
        yield from self.template.privilege_problems()
        yield from self._container_problems()
        yield from _rename_warnings(ctx)

    def _container_problems(self) -> Iterator[Problem]:
        for flag in ("pool-name", "pool-namespace"):
            if has_flag(self.template.container(MAIN) or {}, flag):
                yield Problem("config.template", f"cannot set --{flag}; for a pool of your own, use poolRef")
        written = [each["name"] for _, each in containers_by_path(self.template.pod_spec())]
        merged = [each for _, each in containers_by_path(pod_spec(self, ()))]
        for names in (written, [each["name"] for each in merged]):
            if twice := next((name for name in names if names.count(name) > 1), None):
                yield Problem("config.template", f"gives the pod the container {twice!r} twice")
                return
        for each in merged:
            if not each.get("image"):
                message = f"adds the container {each['name']!r} with no image; the picker's own is {MAIN!r}"
                yield Problem("config.template", message)

    def _port_problems(self, ctx: Context) -> Iterator[Problem]:
        port = self.target_port(ctx)
        source = "sidecar.port" if self.split(ctx.model_serving) else "port"
        of_routes = [(f"the port of {route.plugin}", route.port) for route in ctx.routes()]
        for what, written in (("port", self.port), *of_routes):
            if written not in (None, port):
                yield Problem(f"config.{source}", f"is {port}, but {what} is {written}; they must be the same")

    def _account_problems(self, ctx: Context) -> Iterator[Problem]:
        own, named = rbac.own_picker_account(ctx), self.template.account
        if named not in (None, own) and not self.settings.allows(ctx, named):
            yield Problem(
                "config.template.spec.serviceAccountName",
                f"needs the operator to list {ctx.model_serving.namespace}/{named} in the setting existingAccounts",
            )
        for index, role in enumerate(ctx.model_serving.spec.template.roles):
            for key, template in (("entryTemplate", role.entry_template), ("workerTemplate", role.worker_template)):
                if template is not None and account_of(template.spec) == own:
                    path = f"spec.template.roles[{index}].{key}.spec.serviceAccountName"
                    yield Problem(path, f"cannot be {own}, which is the picker's account")

    @hookimpl
    def on_pod_create(self, pod: Pod, ctx: PodContext) -> None:
        model_pods.shape(self, pod, ctx)

    @hookimpl
    def serving_companions(self, ctx: ServingContext) -> Iterator[Object]:
        # Once this entry is removed or edited, it is asked only for the sake of the pods that it shaped.
        is_live = options_in(ctx) is self
        workloads, sidecars, old = self._workloads(ctx) if is_live else [], _sidecars(ctx), OldSidecars(ctx)
        selectors = _selectors(ctx)
        if is_live and self.pool_ref is None:
            yield from rbac.picker_access(self, ctx, [each.lease_name for each in workloads if each.needs_lease])
        if sidecars:
            yield from rbac.sidecar_access(self, ctx, sorted({account for _, account in sidecars}))
        for workload in () if self._account_is_taken(ctx) else workloads:
            for obj in workload.objects():
                if obj["kind"] == DEPLOYMENT.kind:
                    old.remember(obj)
                yield obj
            # An old sidecar answers 403 to split requests. Without the rule Istio cannot reach the picker, so it
            # sends requests unsplit, and they succeed.
            if not old.are_behind(selectors.reach(workload.revision)):
                yield from workload.destination_rules()
        revisions = [workload.revision for workload in workloads]
        if any(sidecar.pool is None for sidecar, _ in sidecars):
            # Not only the serving pods, or a request for a pod that has just joined or left could be refused.
            yield from self._pools(ctx, None, allow_list_name(ctx), {Label.NAME: ctx.model_serving.name})
            # Older sidecars name the shared pool instead, so it must exist even with no picker.
            if None not in revisions:
                revisions.append(None)
        for revision in revisions:
            for each in self._pools(ctx, revision, pool_name(ctx, revision), selectors.labels(revision)):
                yield selectors.remember(each, revision)

    @hookimpl
    def drain_traffic(self, ctx: ServingContext) -> Drain | None:
        """A route plugin sets the drain time. With none, the route is hand-written, so ask for the default time."""
        others = (plugin for plugin in ctx.plugins.values() if not isinstance(plugin, Options))
        return None if ctx.routes() or any(plugin.routes_traffic for plugin in others) else Drain()

    @hookimpl
    def simulate_status(self, obj: Object) -> Object | None:
        is_picker = obj["kind"] == DEPLOYMENT.kind and has_component(obj, rbac.COMPONENT)
        return {"availableReplicas": obj["spec"]["replicas"]} if is_picker else None

    @hookimpl
    def describe_picker(self, ctx: Context) -> Picker:
        role = self.decode_role if self.split(ctx.model_serving) else None
        if not isinstance(ctx, ServingContext):
            return Picker(port=self.target_port(ctx), role=role)
        if self.pool_ref is not None:
            pools: dict[str | None, str] = {None: self.pool_ref.name}
        else:
            pools = {revision: pool_name(ctx, revision) for revision in self._offered(ctx)}
        return Picker(
            port=ModelPorts(self, ctx).port(None),
            role=role,
            kinds=served_kinds(ctx),
            backends=pools,
            unavailable=self._unavailable(ctx, pools),
            external=self.pool_ref is not None,
        )

    def _account_is_taken(self, ctx: Context) -> bool:
        account = rbac.picker_account(self, ctx)
        return account == rbac.own_picker_account(ctx) and rbac.is_ours(ctx, account) is False

    def _workloads(self, ctx: ServingContext) -> list[Workload]:
        """When the mode changes, the other mode's pickers stay until no route refers to their pools."""
        if self.pool_ref is not None:
            return []
        wanted: list[str | None] = [*live_revisions(ctx)] if _by_revision(ctx) else [None]
        routed = _routed_names(ctx)
        known = (None, *live_revisions(ctx), *_selectors(ctx).promoted(routed))
        kept = (each for each in known if each in wanted or pool_name(ctx, each) in routed)
        return [Workload(self, ctx, revision) for revision in kept]

    def _offered(self, ctx: ServingContext) -> list[str | None]:
        running = [each.revision for each in self._workloads(ctx)]
        if _by_revision(ctx):
            return running
        # Some gateways fail every request for a pool with no picker, so a route does not move to one too early.
        routed = _routed_names(ctx)
        if pool_name(ctx, None) in routed or self.replicas == 0 or is_available(ctx, None):
            return [None]
        leaving = [revision for revision in running if revision]
        return [*leaving] if leaving or (routed and serving_groups(ctx)) else [None]

    def _unavailable(self, ctx: ServingContext, offered: Iterable[str | None]) -> list[str]:
        revisions = [revision for revision in offered if revision]
        # With no replicas no picker will come. If the route is on such pools already, a new revision has to join it.
        if self.replicas == 0 and any(pool_name(ctx, revision) in _routed_names(ctx) for revision in revisions):
            return []
        return [revision for revision in revisions if not is_available(ctx, revision)]

    def _pools(self, ctx: ServingContext, revision: str | None, name: str, pods: dict[str, str]) -> Iterator[Object]:
        model, reach = ModelPorts(self, ctx), _selectors(ctx).reach(revision)
        service, labels = (service_name(ctx, revision), ports(self)["grpc"]), app_labels(ctx, rbac.COMPONENT)
        # With neither CRD installed, return the v1 pool anyway, so that the core reports the missing CRD.
        for kind in served_kinds(ctx) or [POOL]:
            yield model.remember(pool(kind, name, labels, pods, model.port(reach), service))

    @hookimpl
    def check_rollout(self, revision: str, ctx: ServingContext) -> Check:
        """A revision gets no traffic without its picker, so the others must not shrink any further meanwhile."""
        can_run = self.pool_ref is None and self.replicas != 0 and served_kinds(ctx) and revision in live_revisions(ctx)
        own = revision if _by_revision(ctx) else None
        if not can_run or is_available(ctx, own):
            return Check(True)
        return Check(None, f"the picker {deployment_name(ctx, own)} is not available yet")

    @hookimpl
    def status_conditions(self, ctx: ServingContext) -> Iterator[Condition]:
        needed = self._needed(ctx)
        yield stopped(POOL_READY) if ctx.stopped else self._pool_condition(ctx, needed)
        if self.pool_ref is None:
            yield stopped(PICKER_READY) if ctx.stopped else self._picker_condition(ctx, needed)
        named = {account for _, account in _sidecars(ctx)} - {rbac.own_sidecar_account(ctx)}
        unbound = sorted(account for account in named if not self.settings.allows(ctx, account))
        if unbound and not ctx.stopped:
            message = (
                f"the routing sidecar runs as {', '.join(unbound)}, which the setting existingAccounts does not list; "
                f"it works only if you bind the Role {rbac.sidecar_role(ctx)} to that account yourself"
            )
            yield Condition("SidecarAccountBound", None, "AccountNotListed", message)
        if not ctx.stopped:
            yield from OldSidecars(ctx).conditions()
            yield from model_pods.worker_conditions(self, ctx)

    def _needed(self, ctx: ServingContext) -> list[Workload]:
        """The pickers that requests depend on. Judging one that is still starting would fail Ready in every rollout."""
        running, offered, routed = self._workloads(ctx), self._offered(ctx), _routed_names(ctx)
        serving = {None, *serving_groups(ctx)}
        used = [each for each in running if pool_name(ctx, each.revision) in routed]
        workloads = used or [each for each in running if each.revision in offered] or running
        return [each for each in workloads if each.revision in serving] or workloads

    def _pool_condition(self, ctx: ServingContext, workloads: list[Workload]) -> Condition:
        served = served_kinds(ctx)
        if not served:
            return missing_crd(POOL_READY, POOL)
        for sidecar, _ in _sidecars(ctx):
            if sidecar.pool_group not in (kind.group for kind in served):
                missing = missing_crd(POOL_READY, ALPHA_POOL if POOL in served else POOL)
                remedy = f", or set sidecar.poolGroup to {served[0].group}"
                return not_ready(POOL_READY, missing.reason, missing.message + remedy)
        if differing := ModelPorts(self, ctx).disagreement():
            return differing
        has_route = bool(ctx.routes())
        if self.pool_ref is not None:
            return pool_condition(ctx, self.pool_ref.name, routed=has_route, external=True)
        names, routed = [pool_name(ctx, each.revision) for each in workloads], _routed_names(ctx)
        is_sole = has_route and not _by_revision(ctx) and None in self._offered(ctx)
        found = [pool_condition(ctx, name, routed=name in routed or is_sole) for name in names]
        return worst(found, found[0] if found else ready(POOL_READY))

    def _picker_condition(self, ctx: ServingContext, workloads: list[Workload]) -> Condition:
        account = rbac.picker_account(self, ctx)
        if account != rbac.own_picker_account(ctx) and ctx.cluster.get(SERVICE_ACCOUNT, account) is None:
            return not_ready(PICKER_READY, "ServiceAccountNotFound", f"ServiceAccount {account} does not exist")
        if self._account_is_taken(ctx):
            return not_ready(PICKER_READY, "NameTaken", f"ServiceAccount {account} is not this ModelServing's")
        try:
            stuck = filter(None, map(stuck_condition, self._workloads(ctx)))
            return worst([*stuck, *map(picker_condition, workloads)], ready(PICKER_READY))
        except ConfigNotFoundError as error:
            return not_ready(PICKER_READY, "ConfigNotFound", str(error))


def _by_revision(ctx: ServingContext) -> bool:
    """Whether each revision has a pool and a picker of its own."""
    return ctx.steered and all(route.by_revision for route in ctx.routes())


def _selectors(ctx: ServingContext) -> Selectors:
    return Selectors(ctx, "endpoint-picker", served_kinds(ctx), pool_name)


def _rename_warnings(ctx: Context) -> Iterator[Problem]:
    kinds = served_kinds(ctx) if scoped_role(ctx.scope) else []
    shared = ctx.cluster.get(kinds[0], pool_name(ctx, None)) if kinds else None
    if shared and (old := selector_of(shared).get(Label.ROLE)) and not ctx.model_serving.spec.role(old):
        message = (
            f"replaces the role {old!r}, but a shared pool selects one role at a time, so some or all groups get no "
            "requests during the rollout; add the new role first, then move the scope, then remove the old role"
        )
        yield Problem("scope.roles", message, warning=True)


def _routed_names(ctx: ServingContext) -> set[str]:
    return {name for route in ctx.routes() for name in route.backends}


def _sidecars(ctx: ServingContext) -> list[tuple[Sidecar, str]]:
    """Those of the live spec and of every revision that still has pods, each with its account."""
    return [each for own in (ctx, *ctx.revisions.values()) for each in model_pods.sidecars_in(own)]
