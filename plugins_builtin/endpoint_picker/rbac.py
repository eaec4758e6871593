"""Accounts and their rights. The rules are fixed here, and only the operator can have them given to other accounts.

A binding refers to its Role and its account by name, and the author picks the name that those are made from. So it is
written only once both are seen to be ours.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from kthena import SERVICE_ACCOUNT, Context, Grant, Kind
from plugins_builtin.endpoint_picker.options import Options
from plugins_builtin.endpoint_picker.pools import ALPHA_POOL, POOL
from plugins_builtin.endpoint_picker.template import account_of
from plugins_builtin.routing.names import backend_name
from plugins_builtin.routing.objects import PREFIX, Object, annotate, app_labels, manifest

_RBAC = "rbac.authorization.k8s.io"
ROLE = Kind(f"{_RBAC}/v1", "Role", "roles")
ROLE_BINDING = Kind(f"{_RBAC}/v1", "RoleBinding", "rolebindings")
CLUSTER_BINDING = Kind(f"{_RBAC}/v1", "ClusterRoleBinding", "clusterrolebindings", namespaced=False)

COMPONENT = "router-scheduler"
_SIDECAR_COMPONENT = "routing-sidecar"
_AUTH_DELEGATOR = "system:auth-delegator"
_READ = ("get", "list", "watch")
_OF_POOLS = ("inferencepools", "inferenceobjectives", "inferencemodels")
_PICKER_READS = {
    "": ("pods",),
    POOL.group: _OF_POOLS,
    ALPHA_POOL.group: (*_OF_POOLS, "inferencemodelrewrites", "inferencepoolimports"),
    "discovery.k8s.io": ("endpointslices",),
}
_SIDECAR_READS = {"": ("pods",), POOL.group: (POOL.plural,), ALPHA_POOL.group: (POOL.plural,)}
# These describe the object that they are on, not an identity.
_UNCOPIED = (PREFIX, "kubectl.kubernetes.io/", "meta.helm.sh/", "argocd.argoproj.io/", "openshift.io/")

GRANTS = (
    *(Grant(group, resource, _READ) for group, resources in _PICKER_READS.items() for resource in resources),
    Grant(_RBAC, "clusterroles", ("bind",), (_AUTH_DELEGATOR,), cluster_wide=True),
)


def own_picker_account(ctx: Context) -> str:
    return backend_name(ctx, None, "-epp-sa")


def own_sidecar_account(ctx: Context) -> str:
    return backend_name(ctx, None, "-sidecar-sa")


def sidecar_role(ctx: Context) -> str:
    return backend_name(ctx, None, "-sidecar-role")


def picker_account(options: Options, ctx: Context) -> str:
    return options.template.account or own_picker_account(ctx)


def _model_account(ctx: Context) -> str | None:
    named = (account_of(role.entry_template.spec) for role in ctx.model_serving.spec.template.roles)
    return next(filter(None, named), None)


def model_secrets(ctx: Context) -> list[str]:
    """The Secrets that the model pods' account lists."""
    source = ctx.cluster.get(SERVICE_ACCOUNT, _model_account(ctx) or "default") or {}
    return [each["name"] for each in source.get("secrets") or () if each.get("name")]


def picker_access(options: Options, ctx: Context, leases: Sequence[str]) -> Iterator[Object]:
    labels, name, settings = app_labels(ctx, COMPONENT), picker_account(options, ctx), options.settings
    if name == own_picker_account(ctx):
        named = _model_account(ctx)
        source = ctx.cluster.get(SERVICE_ACCOUNT, named or "default") or {}
        account = _account(name, labels, source)
        if named and source and settings.copy_account_annotations:
            for key, value in (source["metadata"].get("annotations") or {}).items():
                if not key.startswith(_UNCOPIED):
                    annotate(account, key, value)
        yield account
    rules = _reading(_PICKER_READS)
    # An empty list of names would mean every Lease.
    if leases:
        own_leases = {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "resourceNames": list(leases)}
        rules.append(own_leases | {"verbs": ["get", "update", "patch"]})
    role = backend_name(ctx, None, "-epp-role")
    yield manifest(ROLE, role, labels, rules=rules)
    if not _is_bindable(options, ctx, name):
        return
    if ctx.cluster.get(ROLE, role):
        binding = backend_name(ctx, None, "-epp-rb")
        yield manifest(ROLE_BINDING, binding, labels, **_binding(ctx, ROLE.kind, role, [name]))
    if settings.auth_delegator:
        # Neither part can hold a colon, so no two ModelServings share this name.
        binding = f"kthena:epp-auth:{ctx.model_serving.namespace}:{ctx.model_serving.name}"
        yield manifest(CLUSTER_BINDING, binding, labels, **_binding(ctx, "ClusterRole", _AUTH_DELEGATOR, [name]))


def is_ours(ctx: Context, account: str) -> bool | None:
    """`None` while there is no such account."""
    if (found := ctx.cluster.get(SERVICE_ACCOUNT, account)) is None:
        return None
    return any(each["uid"] == ctx.model_serving.metadata.uid for each in found["metadata"].get("ownerReferences", ()))


def _is_bindable(options: Options, ctx: Context, account: str) -> bool:
    return bool(is_ours(ctx, account) or options.settings.allows(ctx, account))


def sidecar_access(options: Options, ctx: Context, accounts: Sequence[str]) -> Iterator[Object]:
    """`accounts` are those that decode pods run as."""
    labels, role = app_labels(ctx, _SIDECAR_COMPONENT), sidecar_role(ctx)
    if own_sidecar_account(ctx) in accounts:
        yield _account(own_sidecar_account(ctx), labels, ctx.cluster.get(SERVICE_ACCOUNT, "default") or {})
    yield manifest(ROLE, role, labels, rules=_reading(_SIDECAR_READS))
    bound = [account for account in accounts if _is_bindable(options, ctx, account)]
    if bound and ctx.cluster.get(ROLE, role):
        name = backend_name(ctx, None, "-sidecar-rb")
        yield manifest(ROLE_BINDING, name, labels, **_binding(ctx, ROLE.kind, role, bound))


def _account(name: str, labels: dict[str, str], source: Object) -> Object:
    inherited = {key: source[key] for key in ("secrets", "imagePullSecrets") if source.get(key)}
    return manifest(SERVICE_ACCOUNT, name, labels, **inherited)


def _reading(resources: Mapping[str, tuple[str, ...]]) -> list[Object]:
    return [{"apiGroups": [group], "resources": list(each), "verbs": list(_READ)} for group, each in resources.items()]


def _binding(ctx: Context, kind: str, role: str, accounts: Iterable[str]) -> Object:
    namespace = ctx.model_serving.namespace
    return {
        "roleRef": {"apiGroup": _RBAC, "kind": kind, "name": role},
        "subjects": [{"kind": SERVICE_ACCOUNT.kind, "name": account, "namespace": namespace} for account in accounts],
    }
