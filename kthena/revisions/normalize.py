"""One spelling for each meaning of a pod template, so that respelling a spec restarts nothing.

The result is only compared, never stored or sent, so these rules can grow from one release to the next.
A rule belongs here only if the two spellings make the same pod. An unknown or mistyped field is kept as written:
the API server refuses it, so the edit that mends it must count as an edit.
"""

from typing import Any

from kthena.api.models import PodTemplate
from kthena.api.names import IDENTITY_LABELS
from kthena.api.pod_schema import POD_SPEC, QUANTITY, SCALARS, item_type, structs
from kthena.k8s.objects import Object
from kthena.k8s.quantity import format_quantity, parse_quantity

# The controller sets these, whatever a template says.
_INJECTED_ENV = ("GROUP_SIZE", "ENTRY_ADDRESS", "WORKER_INDEX")
# Empty means the same as absent only for these. An empty selector selects everything, and an empty probe is invalid.
_EMPTY_IS_ABSENT = frozenset(
    {
        *("V1Affinity", "V1NodeAffinity", "V1PodAffinity", "V1PodAntiAffinity", "V1PodDNSConfig", "V1ObjectMeta"),
        *("V1PodSecurityContext", "V1SecurityContext", "V1Capabilities", "V1SELinuxOptions", "V1Lifecycle"),
        *("V1ResourceRequirements", "V1VolumeResourceRequirements"),
    }
)
# Strings that Kubernetes keeps behind a pointer, where "" is a choice (no storage class) or is invalid.
_EMPTY_TEXT_COUNTS = frozenset(
    {
        *("storageClassName", "volumeAttributesClassName", "volumeMode", "runtimeClassName", "preemptionPolicy"),
        *("hostnameOverride", "mountPropagation", "recursiveReadOnly", "procMount", "stopSignal", "localhostProfile"),
        *("fsGroupChangePolicy", "seLinuxChangePolicy", "supplementalGroupsPolicy", "signerName"),
        *("nodeAffinityPolicy", "nodeTaintsPolicy", "resourceClaimName", "resourceClaimTemplateName"),
    }
)
# Fields whose false or 0 is what an absent field means. Go drops most of them when it stores a revision.
_ZERO_IS_ABSENT = frozenset(
    {
        *("hostNetwork", "hostPID", "hostIPC", "shareProcessNamespace", "setHostnameAsFQDN"),
        *("stdin", "stdinOnce", "tty", "privileged", "readOnlyRootFilesystem", "readOnly", "optional", "hostPort"),
        *("initialDelaySeconds", "timeoutSeconds", "periodSeconds", "successThreshold", "failureThreshold"),
        *("partition", "chapAuthDiscovery", "chapAuthSession", "sslEnabled"),
    }
)
# What the API server, the kubelet or upstream's CRD takes an absent field for.
_DEFAULTS: dict[str, Object] = {
    POD_SPEC: {
        "restartPolicy": "Always",
        "dnsPolicy": "ClusterFirst",
        "terminationGracePeriodSeconds": 30,
        "enableServiceLinks": True,
        "hostUsers": True,
    },
    "V1Container": {"terminationMessagePath": "/dev/termination-log", "terminationMessagePolicy": "File"},
    "V1ContainerPort": {"protocol": "TCP"},
    "V1Probe": {"timeoutSeconds": 1, "periodSeconds": 10, "successThreshold": 1, "failureThreshold": 3},
    "V1HTTPGetAction": {"scheme": "HTTP", "path": "/"},
    "V1ObjectFieldSelector": {"apiVersion": "v1"},
    "V1Toleration": {"operator": "Equal"},
    "V1SecurityContext": {"procMount": "Default"},
    "V1VolumeMount": {"mountPropagation": "None", "recursiveReadOnly": "Disabled"},
    **{f"V1{kind}VolumeSource": {"defaultMode": 0o644} for kind in ("ConfigMap", "Secret", "Projected", "DownwardAPI")},
    "V1ServiceAccountTokenProjection": {"expirationSeconds": 3600},
    "V1PersistentVolumeClaimSpec": {"volumeMode": "Filesystem"},
    "V1AzureDiskVolumeSource": {"fsType": "ext4", "cachingMode": "ReadWrite", "kind": "Shared"},
    "V1ISCSIVolumeSource": {"iscsiInterface": "default"},
    "V1RBDVolumeSource": {"keyring": "/etc/ceph/keyring", "pool": "rbd", "user": "admin"},
    "V1ScaleIOVolumeSource": {"fsType": "xfs", "storageMode": "ThinProvisioned"},
}


def template_meaning(template: PodTemplate) -> Object:
    labels = {key: value for key, value in template.metadata.labels.items() if key not in IDENTITY_LABELS}
    # The ModelServing's scheduler overwrites the template's.
    spec = {key: value for key, value in template.spec.items() if key != "schedulerName"}
    if "serviceAccount" in spec and not spec.get("serviceAccountName"):
        spec["serviceAccountName"] = spec.pop("serviceAccount")
    elif isinstance(spec.get("serviceAccount"), str):
        del spec["serviceAccount"]
    return {
        "metadata": {"labels": labels, "annotations": dict(template.metadata.annotations)},
        "spec": _normal(spec, POD_SPEC, spec.get("hostNetwork") is True),
    }


def _normal(value: Any, type_name: str, host_network: bool) -> Any:
    if type_name == QUANTITY:
        try:
            return format_quantity(parse_quantity(value))
        except ValueError:
            return value
    if isinstance(value, list) and type_name.startswith("List["):
        return [_normal(item, item_type(type_name), host_network) for item in value]
    if isinstance(value, dict) and type_name.startswith("Dict["):
        return {key: _normal(item, item_type(type_name), host_network) for key, item in value.items()}
    if not (isinstance(value, dict) and type_name in structs()):
        return value
    types = structs()[type_name].fields
    fields = {key: _normal(item, types.get(key, ""), host_network) for key, item in value.items() if item is not None}
    defaults = _DEFAULTS.get(type_name, {}) | _settle(fields, type_name, host_network)
    return {key: item for key, item in fields.items() if not _is_absent(key, item, types.get(key, ""), defaults)}


def _settle(fields: Object, type_name: str, host_network: bool) -> Object:
    """Removes in place what follows from other fields, and returns the defaults that depend on them."""
    match type_name:
        case "V1Container":
            if isinstance(env := fields.get("env"), list):
                fields["env"] = [
                    each for each in env if not (isinstance(each, dict) and each.get("name") in _INJECTED_ENV)
                ]
            _drop_implied_requests(fields.get("resources"))
            return {"imagePullPolicy": default_pull_policy(fields.get("image"))}
        case "V1ImageVolumeSource":
            return {"pullPolicy": default_pull_policy(fields.get("reference"))}
        case "V1ContainerPort" if host_network:
            return {"hostPort": fields.get("containerPort")}
        case "V1ResourceFieldSelector":
            # Go writes an absent divisor as 0, and the kubelet reads both as 1.
            return {"divisor": "0" if fields.get("divisor") == "0" else "1"}
        case "V1Volume" if fields.keys() <= {"name", "emptyDir"}:
            return {"emptyDir": {}}
    return {}


def _drop_implied_requests(resources: Any) -> None:
    """A container's limit stands in for a request that it lacks."""
    if isinstance(resources, dict) and all(isinstance(resources.get(key), dict) for key in ("limits", "requests")):
        requests = {
            key: amount for key, amount in resources.pop("requests").items() if resources["limits"].get(key) != amount
        }
        resources.update({"requests": requests} if requests else {})


def _is_absent(key: str, item: Any, type_name: str, defaults: Object) -> bool:
    if key in defaults and type(item) is type(defaults[key]) and item == defaults[key]:
        return True
    if item:
        return False
    if isinstance(item, list):
        return type_name.startswith("List[")
    if isinstance(item, dict):
        return type_name.startswith("Dict[") or type_name in _EMPTY_IS_ABSENT
    if type(item) is not SCALARS.get(type_name):
        return False
    return key not in _EMPTY_TEXT_COUNTS if item == "" else key in _ZERO_IS_ABSENT


def default_pull_policy(image: object) -> str:
    reference, _, pinned = str(image or "").partition("@")
    tag = reference.rpartition("/")[2].partition(":")[2]
    return "Always" if tag == "latest" or not (tag or pinned) else "IfNotPresent"
