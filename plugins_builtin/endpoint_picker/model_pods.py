"""What the picker needs on the model's own pods. Nothing here may depend on a live field or on another plugin."""

import re
from collections.abc import Iterator

from kthena import Context, Pod, PodContext, Problem
from plugins_builtin.endpoint_picker.options import Options, Sidecar, options_in
from plugins_builtin.endpoint_picker.pod import hardened, probe
from plugins_builtin.endpoint_picker.pools import pool_name
from plugins_builtin.endpoint_picker.rbac import own_sidecar_account
from plugins_builtin.endpoint_picker.template import account_of, containers_by_path
from plugins_builtin.routing.config import DEFAULT_PORT
from plugins_builtin.routing.objects import Object

ROLE_LABEL = "llm-d.ai/role"
SIDECAR = "llm-d-routing-sidecar"
# Also inside a shell script, where the value may be quoted or on the next line.
_PORT_FLAG = re.compile(r"""(?<![-\w])--port[=\s\\]+["']?([^\s"';&|]+)""")


def shape(options: Options, pod: Pod, ctx: PodContext) -> None:
    split = options.split(ctx.model_serving)
    # The picker takes a pod with no label for a decoder, so a third role needs one that both filters refuse.
    phase = {split.prefill: "prefill", split.decode: "decode"}.get(ctx.role_name, "none") if split else "both"
    pod["metadata"]["labels"].setdefault(ROLE_LABEL, phase)
    if phase != "decode" or not ctx.is_entry:
        return
    spec = pod["spec"]
    if account_of(spec) is None:
        spec["serviceAccountName"] = own_sidecar_account(ctx)
    if not _has_sidecar(spec):
        sidecar = _sidecar(options.sidecar, ctx)
        # Engines often run as root, and the kubelet would not start a sidecar that inherits that and forbids it.
        if (spec.get("securityContext") or {}).get("runAsUser") == 0:
            del sidecar["securityContext"]["runAsNonRoot"]
        if options.sidecar.resources:
            sidecar["resources"] = options.sidecar.resources
        spec.setdefault("initContainers", []).append(sidecar)


def _has_sidecar(spec: Object) -> bool:
    return any(each.get("name") == SIDECAR for _, each in containers_by_path(spec))


def _sidecar(sidecar: Sidecar, ctx: Context) -> Object:
    health = {"httpGet": {"path": "/health", "port": sidecar.port}}
    flags = {
        "port": sidecar.port,
        "vllm-port": sidecar.engine_port,
        "connector": sidecar.connector,
        "enable-ssrf-protection": "true",
        "pool-group": sidecar.pool_group,
        "secure-proxy": "false",
    }
    return hardened(SIDECAR, sidecar.image) | {
        "restartPolicy": "Always",
        "command": ["/app/pd-sidecar", *(f"--{name}={value}" for name, value in flags.items())],
        "env": [
            {"name": "INFERENCE_POOL_NAME", "value": sidecar.pool or pool_name(ctx, None)},
            {"name": "INFERENCE_POOL_NAMESPACE", "value": ctx.model_serving.namespace},
        ],
        "ports": [{"containerPort": sidecar.port, "protocol": "TCP"}],
        # No liveness probe: a restart of any container fails the whole unit, and reloads the model.
        "readinessProbe": probe(health),
    }


def sidecar_in(ctx: Context) -> tuple[Sidecar, str] | None:
    """The sidecar of the pods that `ctx` describes, and the account that it runs as."""
    options = options_in(ctx)
    decode = options and options.split(ctx.model_serving) and ctx.model_serving.spec.role(options.decode_role)
    if not (options and decode):
        return None
    return options.sidecar, account_of(decode.entry_template.spec) or own_sidecar_account(ctx)


def decode_problems(options: Options, ctx: Context) -> Iterator[Problem]:
    split = options.split(ctx.model_serving)
    for index, role in enumerate(ctx.model_serving.spec.template.roles):
        spec, path = role.entry_template.spec, f"spec.template.roles[{index}].entryTemplate.spec"
        if split is None or role.name != split.decode or _has_sidecar(spec):
            continue
        if spec.get("automountServiceAccountToken") is False:
            yield Problem(f"{path}.automountServiceAccountToken", "cannot be false: the routing sidecar needs a token")
        sidecar = options.sidecar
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
