"""The CustomResourceDefinition, generated from the models."""

from pydantic import BaseModel

from kthena.api.models import ModelServingSpec, ModelServingStatus
from kthena.api.names import MODEL_SERVING, SHORT_NAME
from kthena.k8s.kinds import CRD
from kthena.k8s.objects import Object

_COLUMNS = (
    ("Replicas", "integer", ".status.replicas"),
    ("Available", "integer", ".status.availableReplicas"),
    ("Updated", "integer", ".status.updatedReplicas"),
    ("Ready", "string", '.status.conditions[?(@.type=="Ready")].status'),
    ("State", "string", '.status.conditions[?(@.type=="Reconciling")].reason'),
    ("Reason", "string", '.status.conditions[?(@.type=="Stalled")].reason'),
    ("Age", "date", ".metadata.creationTimestamp"),
)


def crd() -> Object:
    kind = MODEL_SERVING
    schema = {
        "type": "object",
        "description": "Groups of pods that serve one model.",
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
            "spec": _schema_of(ModelServingSpec),
            # kstatus takes an object with no status for a healthy one.
            "status": _schema_of(ModelServingStatus) | {"default": {"observedGeneration": -1}},
        },
    }
    scale = {
        "specReplicasPath": ".spec.replicas",
        "statusReplicasPath": ".status.replicas",
        "labelSelectorPath": ".status.labelSelector",
    }
    version = {
        "name": kind.version,
        "served": True,
        "storage": True,
        "additionalPrinterColumns": [{"name": name, "type": type_, "jsonPath": path} for name, type_, path in _COLUMNS],
        "subresources": {"status": {}, "scale": scale},
        "schema": {"openAPIV3Schema": schema},
    }
    return {
        "apiVersion": CRD.api_version,
        "kind": CRD.kind,
        "metadata": {"name": kind.resource},
        "spec": {
            "group": kind.group,
            "scope": "Namespaced",
            "names": {
                "kind": kind.kind,
                "listKind": f"{kind.kind}List",
                "plural": kind.plural,
                "singular": kind.kind.lower(),
                "shortNames": [SHORT_NAME],
            },
            "versions": [version],
        },
    }


def _schema_of(model: type[BaseModel]) -> Object:
    schema = model.model_json_schema()
    return _structural(schema, schema.pop("$defs", {}))


def _structural(node: Object, definitions: Object) -> Object:
    """JSON Schema as a CRD takes it: no references, no null type and no titles."""
    node = {key: value for key, value in node.items() if key != "title"}
    if "anyOf" in node:
        (real,) = (option for option in node.pop("anyOf") if option.get("type") != "null")
        return _structural({**real, **node}, definitions)
    if "$ref" in node:
        return _structural({**definitions[node.pop("$ref").rpartition("/")[2]], **node}, definitions)
    # Only scalars are defaulted, so that an absent part stays absent.
    if not isinstance(node.get("default"), int | str):
        node.pop("default", None)
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if "properties" in node:
        node["properties"] = {key: _structural(value, definitions) for key, value in node["properties"].items()}
    for key in ("items", "additionalProperties"):
        if key in node:
            node[key] = _structural(node[key], definitions)
    return node
