"""The routing sidecar's container, and how its versions differ."""

import re
from collections.abc import Iterator

from kthena import Context, Problem
from plugins_builtin.endpoint_picker.options import Sidecar
from plugins_builtin.endpoint_picker.pod import hardened, probe
from plugins_builtin.endpoint_picker.pools import allow_list_name, pool_name
from plugins_builtin.routing.objects import Object

SIDECAR = "llm-d-routing-sidecar"
_TAG = re.compile(r"sidecar[^/:]*:v?(\d+)\.(\d+)\.\d+[^/]*$")
_MAX_IMAGE = 512
_NEW_FLAGS = (0, 9)
# The first version that reads the selector of a v1 pool.
_CURRENT = (0, 10)
_CONNECTORS = {
    (0, 5): ("nixlv2", "lmcache", "sglang"),
    **dict.fromkeys([(0, 6), (0, 7), (0, 8)], ("nixlv2", "shared-storage", "sglang")),
    (0, 9): ("nixlv2", "shared-storage", "sglang", "mooncake"),
    (0, 10): ("nixlv2", "shared-storage", "sglang", "mooncake", "offloading"),
}


def _version(image: str) -> tuple[int, int] | None:
    # The pattern is slow on long text, during which no other thread runs. No registry takes a name of this length.
    found = _TAG.search(image[-_MAX_IMAGE:])
    return (int(found[1]), int(found[2])) if found else None


def is_old(image: str) -> bool:
    version = _version(image)
    # Later versions are published under another name.
    return version < _CURRENT if version else "/llm-d-routing-sidecar" in image


def is_current(image: str) -> bool:
    """An image of unknown version is neither old nor current."""
    return (_version(image) or (0, 0)) >= _CURRENT


def connector_problems(sidecar: Sidecar) -> Iterator[Problem]:
    version = _version(sidecar.image)
    if version in _CONNECTORS and sidecar.connector not in (known := _CONNECTORS[version]):
        message = f"{sidecar.connector!r} is unknown to {sidecar.image}, which has: {', '.join(known)}"
        yield Problem("config.sidecar.connector", message)


def sidecar_container(sidecar: Sidecar, ctx: Context) -> Object:
    namespace, version = ctx.model_serving.namespace, _version(sidecar.image)
    container = hardened(SIDECAR, sidecar.image)
    flags: dict[str, int | str] = {"port": sidecar.port}
    if is_old(sidecar.image) and (version is None or version < _NEW_FLAGS):
        flags |= {"vllm-port": sidecar.engine_port, "connector": sidecar.connector}
        env = {"INFERENCE_POOL_NAME": sidecar.pool or pool_name(ctx, None), "INFERENCE_POOL_NAMESPACE": namespace}
        container["env"] = [{"name": name, "value": value} for name, value in env.items()]
    else:
        # An image of unknown version gets the spelling that v0.7 to v0.10 all take.
        flags["model-server-port" if version and version >= _CURRENT else "vllm-port"] = sidecar.engine_port
        pool = sidecar.pool or allow_list_name(ctx)
        flags |= {"kv-connector": sidecar.connector, "inference-pool": f"{namespace}/{pool}"}
    flags |= {"enable-ssrf-protection": "true", "pool-group": sidecar.pool_group, "secure-proxy": "false"}
    return container | {
        "restartPolicy": "Always",
        "command": ["/app/pd-sidecar", *(f"--{name}={value}" for name, value in flags.items())],
        "ports": [{"containerPort": sidecar.port, "protocol": "TCP"}],
        # No liveness probe: a restart of any container fails the whole unit, and reloads the model.
        "readinessProbe": probe({"httpGet": {"path": "/health", "port": sidecar.port}}),
    }
