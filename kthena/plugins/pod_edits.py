"""Helpers for the usual things that a plugin does to a pod. They keep what the pod's author wrote."""

from collections import Counter
from fractions import Fraction
from functools import lru_cache

import orjson

from kthena.api.problems import suggest
from kthena.k8s.objects import Object, clone
from kthena.k8s.pods import is_sidecar
from kthena.k8s.quantity import parse_quantity
from kthena.k8s.variables import define_before_use, references
from kthena.plugins.base import InvalidSpecError
from kthena.plugins.results import Pod


def containers(pod: Pod, *, init: bool = False) -> list[Object]:
    """The pod's containers, after its init containers if `init` is set."""
    return [*(pod["spec"].get("initContainers", ()) if init else ()), *pod["spec"]["containers"]]


def container(pod: Pod, name: str | None = None) -> Object:
    """The container of that name, or the first one. Raises `InvalidSpecError` when there is no such container."""
    candidates = containers(pod)
    for candidate in candidates:
        if name in (None, candidate.get("name")):
            return candidate
    known = [str(candidate.get("name")) for candidate in candidates]
    raise InvalidSpecError(f"the pod has no container {name!r}" + suggest(name or "", known))


def set_env(container: Object, name: str, value: str, *, overwrite: bool = False) -> None:
    """Adds a variable. One that is already there stays, unless `overwrite` is set.

    It goes last, or ahead of the first value that refers to it as `$(NAME)`.
    """
    if not isinstance(value, str):
        raise TypeError(f"the value of {name} must be a str, not {type(value).__name__}")
    env = container.setdefault("env", [])
    present = [entry for entry in env if entry.get("name") == name]
    if present and not overwrite:
        return
    if not present:
        env.append({"name": name, "value": value})
    for entry in present:
        entry.pop("valueFrom", None)
        entry["value"] = value
    # An overwritten variable keeps its place, which may be ahead of those that its new value refers to.
    for each in (*(references(value) if present else ()), name):
        define_before_use(env, each)


def mount_volume(pod: Pod, container: Object, volume: Object, path: str, *, read_only: bool = False) -> None:
    """Mounts a volume, adding it to the pod if need be. Does nothing when something is mounted at that path."""
    mounts = container.setdefault("volumeMounts", [])
    if any(str(mount.get("mountPath")).rstrip("/") == path.rstrip("/") for mount in mounts):
        return
    volumes = pod["spec"].setdefault("volumes", [])
    same_name = next((other for other in volumes if other.get("name") == volume["name"]), None)
    if same_name is None:
        volumes.append(clone(volume))
    elif same_name != volume:
        raise InvalidSpecError(f"the pod already has another volume named {volume['name']!r}; rename it")
    mounts.append({"name": volume["name"], "mountPath": path} | ({"readOnly": True} if read_only else {}))


def effective_requests(pod: Pod) -> dict[str, Fraction]:
    """What the scheduler reserves for the pod: limits where requests are missing, init containers and overhead."""
    spec = pod["spec"]
    relevant = {key: spec.get(key) for key in ("resources", "overhead")} | {
        key: [{field: each.get(field) for field in ("resources", "restartPolicy")} for each in spec.get(key) or ()]
        for key in ("containers", "initContainers")
    }
    return dict(_effective_requests(orjson.dumps(relevant)))


# Exact arithmetic is slow, and thousands of pods share a few shapes.
@lru_cache(maxsize=256)
def _effective_requests(packed: bytes) -> dict[str, Fraction]:
    spec = orjson.loads(packed)
    sidecars: Counter[str] = Counter()
    peak: Counter[str] = Counter()
    for init in spec.get("initContainers", ()):
        # An init container runs beside the sidecars that started before it.
        peak |= sidecars + _requests(init)
        if is_sidecar(init):
            sidecars += _requests(init)
    total = sum(map(_requests, spec["containers"]), sidecars) | peak
    pod_level = spec.get("resources") or {}
    for name, amount in _requests(spec).items():
        # A pod-level limit stands in for a request only where the containers ask for nothing.
        if name in pod_level.get("requests", {}) or name not in total:
            total[name] = amount
    return {name: Fraction(amount) for name, amount in (total + _amounts(spec.get("overhead") or {})).items()}


def _requests(holder: Object) -> Counter[str]:
    resources = holder.get("resources") or {}
    return _amounts({**resources.get("limits", {}), **resources.get("requests", {})})


def _amounts(quantities: Object) -> Counter[str]:
    # Counter's arithmetic works on any number, though its type says int.
    return Counter({name: parse_quantity(value) for name, value in quantities.items()})
