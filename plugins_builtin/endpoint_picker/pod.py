"""The picker's pod: the default, the tokenizer with its model files, and the author's template over both."""

import json
from collections.abc import Sequence
from posixpath import dirname

from plugins_builtin.endpoint_picker.options import Options
from plugins_builtin.endpoint_picker.scheduling import TOKENIZER_MODEL, TOKENIZER_SOCKET
from plugins_builtin.endpoint_picker.template import MAIN, TOKENIZER, merge
from plugins_builtin.routing.objects import Object

# Later pickers rename their plugins and drop the tokenizer, so these and the default configs move together.
PICKER_IMAGE = "ghcr.io/llm-d/llm-d-inference-scheduler:v0.7.1"
TOKENIZER_IMAGE = "ghcr.io/llm-d/llm-d-uds-tokenizer:v0.7.1"
INITIALIZER_IMAGE = "docker.io/kserve/storage-initializer:v0.18.0"

PORTS = {"grpc": 9002, "grpc-health": 9003, "metrics": 9090, "zmq": 5557}
INITIALIZER = "storage-initializer"
_TOKENIZER_PORT = 8082
_MODELS = "/mnt/models"
_MODEL_VOLUME = "model-files"
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "vocab.json", "merges.txt"),
    *("config.json", "generation_config.json"),
)
# No Python files: the tokenizer would run them, with the picker's account.
_FURTHER_FILES = (
    *("chat_template.jinja", "chat_template.json", "added_tokens.json", "tokenizer.model", "spiece.model"),
    *("sentencepiece.bpe.model", "vocab.txt", "tekken.json"),
)
# Model images often name no user, and would be refused as root.
_NOBODY = 65534


def has_tokenizer(options: Options) -> bool:
    return options.model is not None or options.template.container(TOKENIZER) is not None


def ports(options: Options) -> dict[str, int]:
    """The picker's ports by name, as the template leaves them."""
    written = (options.template.container(MAIN) or {}).get("ports", ())
    return PORTS | {port["name"]: port["containerPort"] for port in written if port.get("name") in PORTS}


def pod_spec(options: Options, secrets: Sequence[str], *, first_defaults: bool = False) -> Object:
    """All but the account, the picker's flags and how it stops. `secrets` may hold credentials for the model's files.

    `first_defaults` gives the pod that the first release made, so that it can be recognised and left running.
    """
    default: Object = {"containers": [_main(ports(options), first_defaults)]}
    if first_defaults:
        default["terminationGracePeriodSeconds"] = 30
    if has_tokenizer(options):
        _add_tokenizer(default, options, secrets, _TOKENIZER_FILES + (() if first_defaults else _FURTHER_FILES))
    written = options.template.pod_spec()
    written.pop("serviceAccount", None)
    # A template written for KServe has the tokenizer among the ordinary containers.
    starters = {each["name"] for each in default.get("initContainers", ())}
    if moved := [each for each in written.get("containers", ()) if each["name"] in starters]:
        written["containers"] = [each for each in written["containers"] if each not in moved]
        written["initContainers"] = [*written.get("initContainers", ()), *moved]
    spec: Object = merge(default, written)
    if has_tokenizer(options):
        # The author's own init containers may be what fetches its files.
        spec["initContainers"].sort(key=lambda each: each["name"] == TOKENIZER)
    return spec


def hardened(name: str, image: str) -> Object:
    """A container that passes the `restricted` Pod Security level."""
    return {
        "name": name,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "runAsNonRoot": True,
            "readOnlyRootFilesystem": True,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }


def probe(handler: Object, *, period: int = 10, timeout: int = 5, failures: int = 3, delay: int = 0) -> Object:
    timing = {"periodSeconds": period, "timeoutSeconds": timeout, "failureThreshold": failures}
    return handler | timing | ({"initialDelaySeconds": delay} if delay else {})


def _container(name: str, image: str) -> Object:
    return hardened(name, image) | {"resources": {"requests": {"cpu": "256m", "memory": "500Mi"}}}


def _main(numbers: dict[str, int], first_defaults: bool) -> Object:
    def health(service: str, **timing: int) -> Object:
        return probe({"grpc": {"port": numbers["grpc-health"], "service": service}}, timeout=1, **timing)

    # Quick to join, and slow to leave: a busy picker is better than none.
    readiness = {"delay": 30} if first_defaults else {"period": 2, "failures": 15}
    return _container(MAIN, PICKER_IMAGE) | {
        "command": ["/app/epp"],
        "ports": [{"name": name, "containerPort": number, "protocol": "TCP"} for name, number in numbers.items()],
        "livenessProbe": health("liveness", delay=5),
        "readinessProbe": health("readiness", **readiness),
    }


def _add_tokenizer(spec: Object, options: Options, secrets: Sequence[str], names: Sequence[str]) -> None:
    health = {"httpGet": {"path": "/healthz", "port": _TOKENIZER_PORT}}
    socket = {"name": "tokenizer-uds", "mountPath": dirname(TOKENIZER_SOCKET)}
    scratch = {"name": "tokenizer-tmp", "mountPath": "/tmp"}
    mounts: list[Object] = [scratch, {"name": "tokenizer-cache", "mountPath": "/.cache"}, socket]
    tokenizer = _container(TOKENIZER, TOKENIZER_IMAGE) | {
        # As a native sidecar it is up before the picker, which would otherwise crash once on the missing socket.
        "restartPolicy": "Always",
        "workingDir": _MODELS,
        "env": [{"name": "TOKENIZERS_DIR", "value": _MODELS}],
        "ports": [{"name": "health", "containerPort": _TOKENIZER_PORT, "protocol": "TCP"}],
        "startupProbe": probe(health, failures=60, delay=5),
        "livenessProbe": probe(health, period=15),
        "readinessProbe": probe(health),
        "volumeMounts": mounts,
    }
    spec["containers"][0]["volumeMounts"] = [socket]
    spec["volumes"] = [{"name": mount["name"], "emptyDir": {}} for mount in mounts]
    spec["initContainers"] = [tokenizer]
    if (model := options.model) is None:
        return
    files: Object = {"name": _MODEL_VOLUME, "mountPath": f"{_MODELS}/{TOKENIZER_MODEL}", "readOnly": True}
    mounts.append(files)
    scheme, _, place = model.partition("://")
    if scheme == "pvc":
        claim, _, path = place.partition("/")
        files |= {"subPath": path.rstrip("/")} if path else {}
        spec["volumes"].append({"name": _MODEL_VOLUME, "persistentVolumeClaim": {"claimName": claim, "readOnly": True}})
        return
    fetcher = _copier(place, names) if scheme == "oci" else _downloader(model, secrets, names)
    if scheme == "oci" and not options.settings.cluster_assigns_users:
        fetcher["securityContext"]["runAsUser"] = _NOBODY
    fetcher["volumeMounts"] = [{"name": _MODEL_VOLUME, "mountPath": _MODELS}, scratch]
    spec["initContainers"].insert(0, fetcher)
    spec["volumes"].append({"name": _MODEL_VOLUME, "emptyDir": {}})


def _downloader(uri: str, secrets: Sequence[str], names: Sequence[str]) -> Object:
    env = {"STORAGE_ALLOW_PATTERNS": json.dumps(names), "HF_HOME": "/tmp"}
    # The kubelet reads them, so the controller needs no right to any Secret.
    credentials = [{"secretRef": {"name": name, "optional": True}} for name in secrets]
    return (
        _container(INITIALIZER, INITIALIZER_IMAGE)
        | {"args": [uri, _MODELS], "env": [{"name": name, "value": value} for name, value in env.items()]}
        | ({"envFrom": credentials} if credentials else {})
    )


def _copier(image: str, names: Sequence[str]) -> Object:
    """A model image keeps its files in /models. Copying the few that matter needs no shared process namespace."""
    script = f'cd /models && for file; do if [ -e "$file" ]; then cp "$file" {_MODELS} || exit; fi; done'
    return _container(INITIALIZER, image) | {"command": ["sh", "-c", script, "sh", *names]}
