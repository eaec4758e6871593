"""Checks a pod spec's field names and types without a cluster.

The controller does not use this: a cluster may know newer fields, and its own verdict is the one that counts.
"""

from collections.abc import Iterator
from functools import cache
from importlib import resources
from typing import Any

import orjson

from kthena.api.problems import Problem, suggest
from kthena.k8s.objects import Path, format_path
from kthena.k8s.quantity import holds_quantity, parse_quantity

_SCALARS = {
    "str": (str, "a string"),
    "datetime": (str, "a time"),
    "int": (int, "a whole number"),
    "bool": (bool, "true or false"),
}


@cache
def _types() -> dict[str, dict[str, str]]:
    table: dict[str, dict[str, str]] = orjson.loads((resources.files("kthena.api") / "pod_fields.json").read_bytes())
    return table


def pod_spec_problems(spec: Any, path: Path) -> list[Problem]:
    return list(_check(spec, "V1PodSpec", path))


def _check(value: Any, type_name: str, path: Path) -> Iterator[Problem]:
    if value is None or type_name == "object":
        return
    if type_name in _SCALARS:
        if message := _scalar_fault(value, type_name, path):
            yield Problem(format_path(path), message)
    elif type_name.startswith("List["):
        if not isinstance(value, list):
            yield Problem(format_path(path), "must be a list")
            return
        for index, item in enumerate(value):
            yield from _check(item, type_name[len("List[") : -1], (*path, index))
    elif not isinstance(value, dict):
        yield Problem(format_path(path), "must be a mapping")
    elif type_name.startswith("Dict[str, "):
        for key, item in value.items():
            yield from _check(item, type_name[len("Dict[str, ") : -1], (*path, key))
    else:
        fields = _types()[type_name]
        for key, item in value.items():
            if key in fields:
                yield from _check(item, fields[key], (*path, key))
            else:
                yield Problem(format_path((*path, key)), "unknown field" + suggest(key, fields))


def _scalar_fault(value: Any, type_name: str, path: Path) -> str | None:
    if holds_quantity(path[-2], path[-1]):
        try:
            parse_quantity(value)
        except ValueError as error:
            return str(error)
        return None
    expected, description = _SCALARS[type_name]
    if type(value) is expected:
        return None
    if expected is str and isinstance(value, int | float):
        return "must be a string; put it in quotes"
    return f"must be {description}" + ("; remove the quotes" if isinstance(value, str) else "")
