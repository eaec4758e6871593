"""The names, labels and annotations that the controller puts in a cluster.

Everything here is stored, so a later release must keep reading it.
"""

import re

from kthena.k8s.kinds import Kind

MODEL_SERVING = Kind("workload.serving.volcano.sh/v1alpha1", "ModelServing", "modelservings")
# Not `ms`, which Cluster API's MachineSets have.
SHORT_NAME = "msv"
PREFIX = "modelserving.volcano.sh/"


class Label:
    """Label keys on the children of a ModelServing."""

    NAME = PREFIX + "name"
    GROUP_NAME = PREFIX + "group-name"
    ROLE = PREFIX + "role"
    ROLE_ID = PREFIX + "role-id"
    ENTRY = PREFIX + "entry"
    REVISION = PREFIX + "revision"
    ROLE_TEMPLATE_HASH = PREFIX + "role-template-hash"
    # On pods that should get traffic, when a plugin in the chain sets `routes_traffic`.
    SERVING = PREFIX + "serving"
    SERVING_REVISION = PREFIX + "serving-revision"
    # "true" on a worker that answers requests as its entry pod does. A template or a plugin sets it.
    TAKES_REQUESTS = PREFIX + "takes-requests"


IDENTITY_LABELS = tuple(value for key, value in vars(Label).items() if key.isupper() and key != "TAKES_REQUESTS")

# "true" on one entry pod of each group, while the scale subresource cannot select replica 0.
SAMPLE = PREFIX + "sample"

# A cluster-scoped companion cannot have a namespaced owner, and a retained one may have none, so these labels name it.
OWNER_UID = PREFIX + "owner-uid"
OWNER_NAMESPACE = PREFIX + "owner-namespace"

# Annotations that users put on a ModelServing.
PAUSE = PREFIX + "pause"
STOP = PREFIX + "stop"
RESTARTED_AT = PREFIX + "restarted-at"
ROLLOUT_REQUEST = PREFIX + "rollout-request"
PROGRESS_DEADLINE = PREFIX + "progress-deadline-seconds"
# On a translated one: the labels and annotations that came from its source, so that they can go with it too.
TRANSLATED_KEYS = PREFIX + "translated-keys"

# Annotations that the controller puts on children.
READY_HOOKS_REQUIRED = PREFIX + "ready-hooks-required"
READY_HOOKS_DONE = PREFIX + "ready-hooks-done"
APPLIED_FIELDS = PREFIX + "applied-fields"
ADOPTED = PREFIX + "adopted"
RETAINED_UNTIL = PREFIX + "retained-until"
UPDATED_IN_PLACE = PREFIX + "updated-in-place"

DNS_1035 = re.compile(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?")
_POD_SUFFIX = re.compile(r"(0|[1-9]\d*)-(.+)-(0|[1-9]\d*)-(0|[1-9]\d*)")


def role_restarted_at(role: str) -> str:
    return f"{RESTARTED_AT}.{role}"


def group_name(serving: str, group: int) -> str:
    return f"{serving}-{group}"


def parse_group_name(serving: str, name: str) -> int | None:
    ordinal = name.removeprefix(serving + "-")
    return int(ordinal) if ordinal.isdecimal() and name == group_name(serving, int(ordinal)) else None


def role_id(role: str, replica: int) -> str:
    return f"{role}-{replica}"


def pod_name(serving: str, group: int, role: str, replica: int, worker: int) -> str:
    return f"{serving}-{group}-{role}-{replica}-{worker}"


def pod_labels(serving: str, group: int, role: str, replica: int, worker: int) -> dict[str, str | None]:
    """The labels that follow from a pod's name, and that Services and routes select on. `None` stands for absent."""
    unit = {Label.GROUP_NAME: group_name(serving, group), Label.ROLE: role, Label.ROLE_ID: role_id(role, replica)}
    return {Label.NAME: serving, **unit, Label.ENTRY: None if worker else "true"}


def parse_pod_name(serving: str, name: str) -> tuple[int, str, int, int] | None:
    """The group, role, replica and worker index. Unlike labels, a name cannot be edited."""
    match = _POD_SUFFIX.fullmatch(name, len(serving) + 1) if name.startswith(serving + "-") else None
    return (int(match[1]), match[2], int(match[3]), int(match[4])) if match else None


def revision_name(serving: str, revision: str) -> str:
    return f"{serving}-{revision}"


def record_name(serving: str) -> str:
    return f"{serving}-kthena-record"


def roster_prefix(serving: str) -> str:
    return f"{serving}-kthena-pods-"


def is_own_config_map(serving: str, name: str) -> bool:
    """The record and the roster are the controller's, and no plugin's."""
    return name == record_name(serving) or name.startswith(roster_prefix(serving))
