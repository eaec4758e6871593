"""From a ModelServing's JSON to its model."""

import typing
from typing import Any

from pydantic import ValidationError

from kthena.api.models import GroupTemplate, Metadata, ModelServing, ModelServingSpec, RecoveryPolicy
from kthena.api.names import MODEL_SERVING
from kthena.api.pod_schema import pod_spec_problems
from kthena.api.problems import Problem, model_problems, suggest
from kthena.k8s.nesting import MAX_DEPTH, too_deep
from kthena.k8s.objects import Object, format_path, without_nulls

_SHOWN_STEPS = 8
_TOP_FIELDS = ("apiVersion", "kind", "metadata", "spec", "status")
_SERVER_METADATA = (
    *("generateName", "resourceVersion", "creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds"),
    *("finalizers", "managedFields", "selfLink"),
)


def parse(raw: Object) -> tuple[ModelServing | None, list[Problem]]:
    """The model, or why there is none. Unknown fields pass, since a newer CRD may have admitted them."""
    if deep := depth_problems(raw):
        return None, deep
    try:
        return ModelServing.model_validate(without_nulls(raw), by_name=False), []
    except ValidationError as error:
        return None, model_problems(error, ModelServing)


def depth_problems(raw: Object) -> list[Problem]:
    path = too_deep(raw.get("spec"), ("spec",))
    return (
        [Problem(format_path(path[:_SHOWN_STEPS]), f"is nested deeper than the limit of {MAX_DEPTH}")] if path else []
    )


def without_roles(raw: Object) -> ModelServing:
    """What can be kept of a stored ModelServing whose spec does not parse: enough to heal its groups."""
    spec = raw.get("spec") or {}
    policy = spec.get("recoveryPolicy")
    grace = (spec.get("template") or {}).get("restartGracePeriodSeconds")
    return ModelServing(
        metadata=Metadata.model_validate(without_nulls(raw["metadata"])),
        spec=ModelServingSpec(
            # A policy that we do not know restarts the least.
            recovery_policy=policy if policy in typing.get_args(RecoveryPolicy) else "None",
            template=GroupTemplate(roles=[], restart_grace_period_seconds=grace if isinstance(grace, int) else 0),
        ),
    )


def spelling_problems(raw: Object) -> list[Problem]:
    """Unknown fields and mistyped pod fields in a manifest that no API server has checked."""
    raw = without_nulls(raw)
    problems = [Problem(key, "unknown field" + suggest(key, _TOP_FIELDS)) for key in raw if key not in _TOP_FIELDS]
    if raw.get("apiVersion") != MODEL_SERVING.api_version:
        problems.append(Problem("apiVersion", f"must be {MODEL_SERVING.api_version}"))
    written = {key: raw[key] for key in ("metadata", "spec") if key in raw}
    if isinstance(written.get("metadata"), dict):
        written["metadata"] = {key: value for key, value in raw["metadata"].items() if key not in _SERVER_METADATA}
    try:
        ModelServing.model_validate(written, by_name=False, extra="forbid")
    except ValidationError as error:
        problems += model_problems(error, ModelServing)
    roles = _child(_child(_child(raw, "spec"), "template"), "roles")
    for index, role in enumerate(roles if isinstance(roles, list) else ()):
        for key in ("entryTemplate", "workerTemplate"):
            problems += pod_spec_problems(
                _child(_child(role, key), "spec"), ("spec", "template", "roles", index, key, "spec")
            )
    return problems


def _child(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None
