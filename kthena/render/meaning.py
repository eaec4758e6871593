"""One spelling for each meaning of a pod template, so that respelling a spec restarts nothing.

The result is only compared, never stored or sent, so these rules can grow from one release to the next.
A rule belongs here only if the two spellings make the same pod.
"""

from typing import Any

from kthena.api.models import PodTemplate
from kthena.k8s.objects import Object
from kthena.k8s.quantity import holds_quantity, parse_quantity

# Their keys are the user's, so an empty value is a value and a key is never a field name.
_FREE_MAPS = frozenset({"labels", "annotations", "nodeSelector", "matchLabels", "volumeAttributes", "options"})
# Empty selects everything, or asks for no storage class, where absent does not.
_EMPTY_COUNTS = frozenset(
    {"labelSelector", "namespaceSelector", "selector", "storageClassName", "downwardAPI", "projected"}
)
# Fields whose false or 0 is what an absent field means. Go drops most of them when it stores a revision.
_ZERO_IS_ABSENT = frozenset(
    {
        *("hostNetwork", "hostPID", "hostIPC", "shareProcessNamespace", "setHostnameAsFQDN"),
        *("stdin", "stdinOnce", "tty", "privileged", "readOnlyRootFilesystem", "readOnly", "optional", "hostPort"),
        *(
            "initialDelaySeconds",
            "timeoutSeconds",
            "periodSeconds",
            "successThreshold",
            "failureThreshold",
            "partition",
        ),
    }
)
_PROBE = {"timeoutSeconds": 1, "periodSeconds": 10, "successThreshold": 1, "failureThreshold": 3}
_CONTAINER = {"terminationMessagePath": "/dev/termination-log", "terminationMessagePolicy": "File"}
# What the API server or upstream's CRD fills in, by the name of the field that holds it.
_DEFAULTS: dict[str, Object] = {
    "": {
        "restartPolicy": "Always",
        "dnsPolicy": "ClusterFirst",
        "terminationGracePeriodSeconds": 30,
        "enableServiceLinks": True,
    },
    "containers": _CONTAINER,
    "initContainers": _CONTAINER,
    "ports": {"protocol": "TCP"},
    "livenessProbe": _PROBE,
    "readinessProbe": _PROBE,
    "startupProbe": _PROBE,
    "httpGet": {"scheme": "HTTP", "path": "/"},
    "fieldRef": {"apiVersion": "v1"},
    "resourceFieldRef": {"divisor": "0"},
    "tolerations": {"operator": "Equal"},
    **{source: {"defaultMode": 0o644} for source in ("configMap", "secret", "projected", "downwardAPI")},
    "serviceAccountToken": {"expirationSeconds": 3600},
    "azureDisk": {"fsType": "ext4"},
    "iscsi": {"iscsiInterface": "default"},
    "rbd": {"keyring": "/etc/ceph/keyring", "pool": "rbd", "user": "admin"},
    "scaleIO": {"fsType": "xfs", "storageMode": "ThinProvisioned"},
}


def template_meaning(template: PodTemplate) -> Object:
    # The ModelServing's scheduler overwrites the template's.
    spec = {key: value for key, value in template.spec.items() if key != "schedulerName"}
    return {"metadata": template.metadata.to_json(), "spec": _normal(spec, "")}


def _normal(value: Any, field: str) -> Any:
    if isinstance(value, list):
        return [_normal(item, field) for item in value]
    if not isinstance(value, dict) or field in _FREE_MAPS:
        return value
    defaults = _DEFAULTS.get(field, {})
    if defaults is _CONTAINER:
        defaults = {**defaults, "imagePullPolicy": _pull_policy(str(value.get("image", "")))}
    normal = {}
    for key, written in value.items():
        item = _amount(written) if holds_quantity(field, key) else _normal(written, key)
        if item is None or item == defaults.get(key):
            continue
        if item in ("", [], {}) and key not in _EMPTY_COUNTS:
            continue
        if key in _ZERO_IS_ABSENT and not item:
            continue
        normal[key] = item
    return normal


def _amount(written: Any) -> Any:
    try:
        return str(parse_quantity(written))
    except ValueError:
        return written


def _pull_policy(image: str) -> str:
    reference, _, pinned = image.partition("@")
    tag = reference.rpartition("/")[2].partition(":")[2]
    return "Always" if tag == "latest" or not (tag or pinned) else "IfNotPresent"
