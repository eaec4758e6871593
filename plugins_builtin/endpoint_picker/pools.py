"""InferencePools, in both of their API groups."""

from kthena import Condition, Context, Kind
from plugins_builtin.routing.conditions import being_taken_up, not_ready, objection, ready
from plugins_builtin.routing.names import backend_name
from plugins_builtin.routing.objects import Object, manifest

POOL = Kind("inference.networking.k8s.io/v1", "InferencePool", "inferencepools")
ALPHA_POOL = Kind("inference.networking.x-k8s.io/v1alpha2", "InferencePool", "inferencepools")
POOL_READY = "InferencePoolReady"


def pool_name(ctx: Context, revision: str | None) -> str:
    return backend_name(ctx, revision, "-inference-pool")


def allow_list_name(ctx: Context) -> str:
    """A pool that no route uses. It tells the sidecars which pods they may call."""
    return backend_name(ctx, None, "-sidecar-pool")


def served_kinds(ctx: Context) -> list[Kind]:
    """The preferred one first."""
    return [kind for kind in (POOL, ALPHA_POOL) if ctx.cluster.serves(kind)]


def pool(
    kind: Kind, name: str, labels: dict[str, str], selector: dict[str, str], port: int, picker: tuple[str, int]
) -> Object:
    # Where the gateway honours it, requests do not fail while the picker is down.
    reference = {"group": "", "kind": "Service", "name": picker[0], "failureMode": "FailOpen"}
    if kind == ALPHA_POOL:
        spec = {"selector": selector, "targetPortNumber": port, "extensionRef": reference | {"portNumber": picker[1]}}
    else:
        spec = {
            "selector": {"matchLabels": selector},
            "targetPorts": [{"number": port}],
            "endpointPickerRef": reference | {"port": {"number": picker[1]}},
        }
    return manifest(kind, name, labels, spec=spec)


def port_of(found: Object) -> int | None:
    spec = found.get("spec", {})
    return next((int(each["number"]) for each in spec.get("targetPorts", ())), spec.get("targetPortNumber"))


def pool_condition(ctx: Context, name: str, *, routed: bool, external: bool = False) -> Condition:
    """`routed` says that our route refers to the pool. One that nothing refers to never gets a parent."""
    versions = [found for kind in served_kinds(ctx) if (found := ctx.cluster.get(kind, name))]
    if not versions:
        reason = "InferencePoolNotFound" if external else "Progressing"
        return not_ready(POOL_READY, reason, f"InferencePool {name} does not exist")
    verdicts = [_objections(version) for version in versions if _parents(version)]
    if [] in verdicts:
        return ready(POOL_READY)
    if verdicts:
        return not_ready(POOL_READY, "InferencePoolNotReady", f"InferencePool {name}: {verdicts[0][0]}")
    if routed:
        message = f"no gateway has taken up InferencePool {name} yet"
        return being_taken_up(not_ready(POOL_READY, "WaitingForGateway", message))
    return ready(POOL_READY, "NotRouted", f"no gateway uses InferencePool {name}")


def _parents(found: Object) -> list[Object]:
    status = found.get("status") or {}
    # v1alpha2 spells it in the singular, and defaults it to a placeholder.
    entries = status.get("parents") or status.get("parent") or ()
    return [entry for entry in entries if entry.get("parentRef", {}).get("kind") != "Status"]


def _objections(found: Object) -> list[str]:
    return [
        f"at {parent.get('parentRef', {}).get('name')}, {why}"
        for parent in _parents(found)
        if (why := objection(parent, "Accepted", found))
    ]
