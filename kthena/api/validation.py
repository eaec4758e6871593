"""The rules that a ModelServing must meet, apart from those of its plugins."""

import re
from collections.abc import Iterator

from kthena.api import names
from kthena.api.budget import Budget, is_well_formed, resolve
from kthena.api.models import (
    MAX_ROLE_NAME,
    MAX_ROLES,
    MAX_TIER_NAME,
    Metadata,
    ModelServing,
    ModelServingSpec,
    PodTemplate,
    Role,
    RollingUpdateConfiguration,
    TemplateMetadata,
)
from kthena.api.problems import Problem, suggest
from kthena.k8s.labels import NAMESPACE, is_label_key, is_label_value
from kthena.k8s.times import parse_time

DEFAULT_PROGRESS_DEADLINE = 1800
_SECONDS = re.compile("[1-9][0-9]{0,8}")
# A third of the pods that Kubernetes supports in a whole cluster.
MAX_PODS = 50_000
# A group is rendered in one go.
MAX_GROUP_PODS = 5_000
_MAX_POD_NAME = 63
_LABEL_ADVICE = "at most 63 letters, digits, '-', '_' and '.', starting and ending with a letter or digit"


def validate(serving: ModelServing, *, admitting: bool) -> list[Problem]:
    """Every broken rule.

    Some rules hold only when `admitting` an edit. Scaling can break them later without passing admission,
    and the controller has a safe reading for each.
    """
    spec = serving.spec
    problems = [*_counts(spec), *_template(spec), *_strategy(spec, admitting)]
    for index, role in enumerate(spec.template.roles):
        problems += _role(role, f"spec.template.roles[{index}]", spec, admitting)
    problems += _name(serving)
    if admitting:
        problems += [*annotation_problems(serving), *_left_to_the_server(serving)]
    return problems


def annotation_problems(serving: ModelServing) -> Iterator[Problem]:
    for key, value in serving.metadata.annotations.items():
        if (key == names.RESTARTED_AT or key.startswith(names.role_restarted_at(""))) and parse_time(value) is None:
            yield Problem(f"metadata.annotations.{key}", "must be a time such as 2030-01-31T12:00:00Z")
        if key == names.PROGRESS_DEADLINE and not _SECONDS.fullmatch(value):
            yield Problem(f"metadata.annotations.{key}", "must be a whole number of seconds from 1 to 999999999")


def progress_deadline(serving: ModelServing) -> int:
    """In seconds."""
    written = serving.metadata.annotations.get(names.PROGRESS_DEADLINE, "")
    return int(written) if _SECONDS.fullmatch(written) else DEFAULT_PROGRESS_DEADLINE


def _left_to_the_server(serving: ModelServing) -> Iterator[Problem]:
    """What the API server would refuse, in the ModelServing or in its pods."""
    if serving.namespace and not NAMESPACE.fullmatch(serving.namespace):
        yield Problem("metadata.namespace", "must be at most 63 of a-z, 0-9 and inner '-'")
    yield from _metadata(serving.metadata, "metadata")
    for index, role in enumerate(serving.spec.template.roles):
        workers = role.worker_template if role.worker_replicas else None
        for key, template in (("entryTemplate", role.entry_template), ("workerTemplate", workers)):
            if template is not None:
                yield from _metadata(template.metadata, f"spec.template.roles[{index}].{key}.metadata")
    if (serving.spec.revision_history_limit or 0) >= 2**31:
        yield Problem("spec.revisionHistoryLimit", f"must be at most {2**31 - 1}")


def _metadata(metadata: Metadata | TemplateMetadata, path: str) -> Iterator[Problem]:
    bad_key = f"the key must be an optional 'example.com/' and then {_LABEL_ADVICE}"
    for key, value in metadata.labels.items():
        if not is_label_key(key):
            yield Problem(f"{path}.labels.{key}", bad_key)
        elif not is_label_value(value):
            yield Problem(f"{path}.labels.{key}", f"must be {_LABEL_ADVICE}; an annotation can hold any text")
    for key in metadata.annotations:
        if not is_label_key(key.lower()):
            yield Problem(f"{path}.annotations.{key}", bad_key)


def _name(serving: ModelServing) -> Iterator[Problem]:
    spec = serving.spec
    if not re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", serving.name):
        yield Problem("metadata.name", "must start with a letter and hold only a-z, 0-9 and inner '-'")
    # As upstream does, this goes by the counts and not by the highest ordinals.
    groups = _with_surge(spec.rolling_update, spec.replicas)
    pod_names = [
        names.pod_name(serving.name, groups, role.name, _with_surge(role, role.replicas), max(0, role.worker_replicas))
        for role in spec.template.roles
        if names.DNS_1035.fullmatch(role.name)
    ]
    longest = max(pod_names, key=len, default="")
    if (excess := len(longest) - _MAX_POD_NAME) > 0:
        yield Problem("metadata.name", f"makes pod names such as {longest!r}, {excess} over {_MAX_POD_NAME} characters")


def _with_surge(settings: Role | RollingUpdateConfiguration, replicas: int) -> int:
    replicas = max(0, replicas)
    return replicas + Budget.of(settings, replicas).max_surge


def _counts(spec: ModelServingSpec) -> Iterator[Problem]:
    yield from _not_negative(spec.replicas, "spec.replicas")
    yield from _not_negative(spec.revision_history_limit or 0, "spec.revisionHistoryLimit")
    # A role with no replicas still has a shape, and a group with no pods still has a record.
    per_group = sum(max(1, role.replicas) * (1 + max(0, role.worker_replicas)) for role in spec.template.roles)
    pods = max(1, spec.replicas) * per_group
    if per_group > MAX_GROUP_PODS:
        yield Problem(
            "spec.template.roles", f"asks for {per_group:,} pods; one group may have at most {MAX_GROUP_PODS:,}"
        )
    elif pods > MAX_PODS:
        yield Problem("spec.replicas", f"asks for {pods:,} pods; one ModelServing may have at most {MAX_PODS:,}")


def _not_negative(value: int, path: str) -> Iterator[Problem]:
    if value < 0:
        yield Problem(path, "must be 0 or more")


def _template(spec: ModelServingSpec) -> Iterator[Problem]:
    template = spec.template
    role_names = [role.name for role in template.roles]
    if not 1 <= len(role_names) <= MAX_ROLES:
        yield Problem("spec.template.roles", f"must list 1 to {MAX_ROLES} roles")
    for index, name in enumerate(role_names):
        if name in role_names[:index]:
            yield Problem(f"spec.template.roles[{index}].name", f"{name!r} is used twice")
    minimums = (template.gang_policy and template.gang_policy.min_role_replicas) or {}
    for name, minimum in minimums.items():
        path = f"spec.template.gangPolicy.minRoleReplicas.{name}"
        if (role := spec.role(name)) is None:
            yield Problem(path, "names no role" + suggest(name, role_names))
        elif not 0 <= minimum <= max(0, role.replicas):
            yield Problem(path, f"must be between 0 and the role's replicas ({role.replicas})")
    if topology := template.network_topology:
        for key, policy in (("groupPolicy", topology.group_policy), ("rolePolicy", topology.role_policy)):
            if policy is None:
                continue
            path = f"spec.template.networkTopology.{key}"
            yield from _not_negative(policy.highest_tier_allowed or 0, f"{path}.highestTierAllowed")
            if len(policy.highest_tier_name or "") > MAX_TIER_NAME:
                yield Problem(f"{path}.highestTierName", f"must be at most {MAX_TIER_NAME} characters")


def _strategy(spec: ModelServingSpec, admitting: bool) -> Iterator[Problem]:
    path = "spec.rolloutStrategy.rollingUpdateConfiguration"
    if not spec.rolls_by_role:
        yield from _formats(spec.rolling_update, path) or _progress(spec.rolling_update, spec.replicas, path, admitting)
        return
    if spec.rollout_strategy and spec.rollout_strategy.rolling_update_configuration:
        yield Problem(path, "does not apply to RoleRollingUpdate; set these fields on each role")
    if spec.recovery_policy == "ServingGroupRecreate":
        yield Problem("spec.recoveryPolicy", "ServingGroupRecreate cannot be combined with RoleRollingUpdate")


def _role(role: Role, path: str, spec: ModelServingSpec, admitting: bool) -> Iterator[Problem]:
    if len(role.name) > MAX_ROLE_NAME or not names.DNS_1035.fullmatch(role.name):
        yield Problem(f"{path}.name", f"must start with a letter and be at most {MAX_ROLE_NAME} of a-z, 0-9 and '-'")
    yield from _not_negative(role.replicas, f"{path}.replicas")
    yield from _not_negative(role.worker_replicas, f"{path}.workerReplicas")
    yield from _pod_template(role.entry_template, f"{path}.entryTemplate", is_used=True)
    if role.worker_template is not None:
        yield from _pod_template(role.worker_template, f"{path}.workerTemplate", is_used=role.worker_replicas > 0)
    elif role.worker_replicas > 0:
        yield Problem(f"{path}.workerTemplate", "is required when workerReplicas is above 0")
    if not spec.rolls_by_role:
        for key, value in (("partition", role.partition), ("maxSurge", role.max_surge or None)):
            if value is not None:
                yield Problem(f"{path}.{key}", "needs spec.rolloutStrategy.type: RoleRollingUpdate")
        return
    yield from _formats(role, path) or _progress(role, role.replicas, path, admitting)
    if admitting and 0 < role.replicas < resolve(role.max_unavailable, role.replicas, round_up=False):
        yield Problem(f"{path}.maxUnavailable", f"must be at most the role's replicas ({role.replicas})")


def _formats(settings: Role | RollingUpdateConfiguration, path: str) -> list[Problem]:
    values = {
        "maxUnavailable": settings.max_unavailable,
        "maxSurge": settings.max_surge,
        "partition": settings.partition,
    }
    return [
        Problem(f"{path}.{key}", "must be an unquoted number from 0, or a percentage from 0% to 100%")
        for key, value in values.items()
        if value is not None and not is_well_formed(value)
    ]


def _progress(settings: Role | RollingUpdateConfiguration, desired: int, path: str, admitting: bool) -> list[Problem]:
    # Against 100, only a value that is 0 at every size resolves to 0.
    total = desired if admitting and desired > 0 else 100
    if resolve(settings.max_unavailable, total, round_up=False) or resolve(settings.max_surge, total, round_up=True):
        return []
    return [Problem(f"{path}.maxUnavailable", "comes to 0 and so does maxSurge, so a rollout could never start")]


def _pod_template(template: PodTemplate, path: str, *, is_used: bool) -> Iterator[Problem]:
    # With no workers, a worker template only asks for the headless Service, and ModelBooster leaves it empty.
    if is_used and template.spec.get("containers", []) == []:
        yield Problem(f"{path}.spec.containers", "must list at least one container")
    # The CRD keeps any JSON here, so check the parts that rendering relies on.
    for key in ("containers", "initContainers"):
        containers = template.spec.get(key, [])
        if not _is_list_of_mappings(containers):
            yield Problem(f"{path}.spec.{key}", "must be a list of containers")
            continue
        for index, container in enumerate(containers):
            if not _is_list_of_mappings(container.get("env", [])):
                yield Problem(f"{path}.spec.{key}[{index}].env", "must be a list of names and values")
            image = container.get("image")
            if key == "containers" and isinstance(image, str) and _has_space(image, is_used=is_used):
                yield Problem(f"{path}.spec.{key}[{index}].image", "must not be blank or hold a space")


def _has_space(image: str, *, is_used: bool) -> bool:
    """Upstream lets a tab or a line end pass, although no pod can run with one."""
    return any(map(str.isspace, image)) if is_used else " " in image or image.isspace()


def _is_list_of_mappings(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)
