"""What the picker needs on the model's own pods. Nothing here may depend on a live field."""

import re
from collections.abc import Iterator

from kthena import Condition, Context, Label, Pod, PodContext, Problem, Role
from plugins_builtin.endpoint_picker.options import Options, Sidecar, options_in
from plugins_builtin.endpoint_picker.rbac import own_sidecar_account
from plugins_builtin.endpoint_picker.serving_workers import has_serving_workers, takes_requests, written_labels
from plugins_builtin.endpoint_picker.sidecar import SIDECAR, connector_problems, sidecar_container
from plugins_builtin.endpoint_picker.template import account_of, containers_by_path
from plugins_builtin.routing.config import DEFAULT_PORT
from plugins_builtin.routing.objects import Object

ROLE_LABEL = "llm-d.ai/role"
# Also inside a shell script, where the value may be quoted or on the next line.
_PORT_FLAG = re.compile(r"""(?<![-\w])--port[=\s\\]+["']?([^\s"';&|]+)""")


def shape(options: Options, pod: Pod, ctx: PodContext) -> None:
    split = options.split(ctx.model_serving)
    # The picker takes a pod with no label for a decoder, so a third role needs one that both filters refuse.
    phase = {split.prefill: "prefill", split.decode: "decode"}.get(ctx.role_name, "none") if split else "both"
    pod["metadata"]["labels"].setdefault(ROLE_LABEL, phase)
    spec = pod["spec"]
    if not ctx.is_entry and _why_left_out(options, ctx.role, ctx):
        pod["metadata"]["labels"][Label.TAKES_REQUESTS] = "false"
    if phase != "decode" or not (ctx.is_entry or takes_requests(pod["metadata"]["labels"], spec, ctx)):
        return
    if account_of(spec) is None:
        spec["serviceAccountName"] = own_sidecar_account(ctx)
    if not has_sidecar(spec):
        sidecar = sidecar_container(options.sidecar, ctx)
        # Engines often run as root, and the kubelet would not start a sidecar that inherits that and forbids it.
        if (spec.get("securityContext") or {}).get("runAsUser") == 0:
            del sidecar["securityContext"]["runAsNonRoot"]
        if options.sidecar.resources:
            sidecar["resources"] = options.sidecar.resources
        spec.setdefault("initContainers", []).append(sidecar)


def has_sidecar(spec: Object) -> bool:
    return any(each.get("name") == SIDECAR for _, each in containers_by_path(spec))


def decode_role(ctx: Context) -> tuple[Options, Role] | None:
    """The role that has sidecars among the pods that `ctx` describes, and the config that they are made with."""
    options = options_in(ctx)
    role = options and options.split(ctx.model_serving) and ctx.model_serving.spec.role(options.decode_role)
    return (options, role) if options and role else None


def sidecars_in(ctx: Context) -> Iterator[tuple[Sidecar, str]]:
    """The sidecar of the pods that `ctx` describes, with each account that it runs as."""
    if (found := decode_role(ctx)) is None:
        return
    options, role = found
    yield options.sidecar, account_of(role.entry_template.spec) or own_sidecar_account(ctx)
    if role.worker_replicas and role.worker_template:
        named = account_of(role.worker_template.spec)
        # Any plugin may label a worker as taking requests, and the pod cannot be created without its account.
        if named is None or (has_serving_workers(role, ctx) and not _why_left_out(options, role, ctx)):
            yield options.sidecar, named or own_sidecar_account(ctx)


def split_problems(options: Options, ctx: Context) -> Iterator[Problem]:
    if (split := options.split(ctx.model_serving)) is None:
        return
    yield from connector_problems(options.sidecar)
    for index, role in enumerate(ctx.model_serving.spec.template.roles):
        is_asked_for = role.worker_replicas and written_labels(role).get(Label.TAKES_REQUESTS) == "true"
        workers = role.worker_template if is_asked_for else None
        if workers and ctx.scope.target == "Entry":
            yield Problem("scope.target", f"cannot be Entry, since the workers of {role.name} take requests too")
        for key, template in (("entryTemplate", role.entry_template), ("workerTemplate", workers)):
            if role.name == split.decode and template and not has_sidecar(template.spec):
                yield from _decode_problems(options.sidecar, template.spec, f"spec.template.roles[{index}].{key}.spec")


def worker_conditions(options: Options, ctx: Context) -> Iterator[Condition]:
    reasons = [
        f"the workers of {role.name} get no requests: {why}"
        for role in ctx.model_serving.spec.template.roles
        if (why := _why_left_out(options, role, ctx))
    ]
    if reasons:
        yield Condition("WorkersTakeRequests", False, "CannotSplit", "; ".join(reasons))


def _why_left_out(options: Options, role: Role, ctx: Context) -> str | None:
    """For workers that only their engine's flags would put in traffic. The spec is valid without them."""
    split, template = options.split(ctx.model_serving), role.worker_template
    if not (split and template and has_serving_workers(role, ctx)) or Label.TAKES_REQUESTS in written_labels(role):
        return None
    if ctx.scope.target == "Entry":
        return "endpoint-picker's scope.target is Entry"
    if role.name != split.decode or has_sidecar(template.spec):
        return None
    problems = _decode_problems(options.sidecar, template.spec, "workerTemplate.spec")
    return next((f"{problem.path} {problem.message}" for problem in problems), None)


def _decode_problems(sidecar: Sidecar, spec: Object, path: str) -> Iterator[Problem]:
    if spec.get("automountServiceAccountToken") is False:
        yield Problem(f"{path}.automountServiceAccountToken", "cannot be false: the routing sidecar needs a token")
    for place, each in containers_by_path(spec):
        keeps_running = place.startswith("containers") or each.get("restartPolicy") == "Always"
        if keeps_running and (how := _takes_port(each, sidecar)):
            yield Problem(
                f"{path}.{place}",
                f"{how}, which the routing sidecar listens on; start the decode engine with "
                f"--port {sidecar.engine_port}, and use that for its containerPort and probes",
            )


def _takes_port(container: Object, sidecar: Sidecar) -> str | None:
    declared = [
        port.get("containerPort")
        for port in container.get("ports") or ()
        if isinstance(port, dict) and port.get("protocol", "TCP") == "TCP"
    ]
    command = " ".join(str(word) for key in ("command", "args") for word in container.get(key) or ())
    flagged = _PORT_FLAG.findall(command)
    if str(sidecar.port) in flagged:
        return f"is started with --port {sidecar.port}"
    if sidecar.port in declared:
        return f"declares port {sidecar.port}"
    is_vllm = "vllm" in (command if container.get("command") else str(container.get("image")))
    if is_vllm and not flagged and not declared and sidecar.port == DEFAULT_PORT:
        return f"runs vLLM on its default port {DEFAULT_PORT}"
    return None
