"""The names and types of a pod spec's fields, and a check against them that needs no cluster.

The controller does not use the check: a cluster may know newer fields, and its own verdict is the one that counts.
"""

from collections.abc import Iterator
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

import orjson

from kthena.api.problems import Problem, suggest, type_advice
from kthena.k8s.objects import Path, format_path
from kthena.k8s.quantity import parse_quantity

POD_SPEC = "V1PodSpec"
QUANTITY = "Quantity"
SCALARS: dict[str, type] = {"str": str, "datetime": str, "int": int, "bool": bool}


class Struct(NamedTuple):
    """One type of Kubernetes' API: each field's type by name, and the fields that must be written."""

    fields: dict[str, str]
    required: list[str]


@cache
def structs() -> dict[str, Struct]:
    table = orjson.loads((resources.files("kthena.api") / "pod_fields.json").read_bytes())
    return {name: Struct(**struct) for name, struct in table.items()}


def item_type(type_name: str) -> str:
    """What a `List[...]` or a `Dict[str, ...]` holds."""
    return type_name.partition("[")[2].removeprefix("str, ")[:-1]


def pod_spec_problems(spec: Any, path: Path) -> list[Problem]:
    return [] if spec is None else [Problem(format_path(at), message) for at, message in _faults(spec, POD_SPEC, path)]


def _faults(value: Any, type_name: str, path: Path) -> Iterator[tuple[Path, str]]:
    if type_name == QUANTITY:
        try:
            parse_quantity(value)
        except ValueError as error:
            yield path, str(error)
    elif type_name == "IntOrString":
        if type(value) not in (int, str):
            yield path, "must be a whole number or a name"
    elif type_name != "object":
        expected = SCALARS.get(type_name) or (list if type_name.startswith("List[") else dict)
        if type(value) is not expected:
            yield path, type_advice(expected, value)
        elif isinstance(value, list):
            for index, item in enumerate(value):
                yield from _faults(item, item_type(type_name), (*path, index))
        elif isinstance(value, dict):
            yield from _mapping_faults({k: v for k, v in value.items() if v is not None}, type_name, path)


def _mapping_faults(value: dict[str, Any], type_name: str, path: Path) -> Iterator[tuple[Path, str]]:
    struct = structs().get(type_name) or Struct(dict.fromkeys(value, item_type(type_name)), [])
    for key, item in value.items():
        if key in struct.fields:
            yield from _faults(item, struct.fields[key], (*path, key))
        else:
            yield (*path, key), "unknown field" + suggest(key, struct.fields)
    for key in struct.required:
        if key not in value:
            yield (*path, key), "is required"
