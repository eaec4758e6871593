"""Objects as plain JSON: copying, comparing and reading their common parts."""

import hashlib
from collections.abc import Iterator
from typing import Any

import orjson

Object = dict[str, Any]
Path = tuple[str | int, ...]
NESTED = (dict, list)
"""The JSON values that hold others. A walk that tests for these saves a call for each of the rest."""


def canonical(value: Any) -> bytes:
    """With sorted keys, and packed."""
    return pack(value, orjson.OPT_SORT_KEYS)


def clone(value: Any) -> Any:
    return orjson.loads(orjson.dumps(value))


def pack(value: Any, option: int = 0) -> bytes:
    """JSON to keep for long. orjson over-allocates its buffer, so this copies it to size."""
    return bytes(memoryview(orjson.dumps(value, option=option)))


def digest(value: Any) -> str:
    return hashlib.sha256(canonical(value)).hexdigest()[:16]


def without_nulls(value: Any) -> Any:
    """A copy in which `null` fields are absent, as the API server reads them."""
    if isinstance(value, dict):
        return {key: without_nulls(x) if isinstance(x, NESTED) else x for key, x in value.items() if x is not None}
    if isinstance(value, list):
        return [without_nulls(x) if isinstance(x, NESTED) else x for x in value]
    return value


def merge_patch(target: Any, patch: Any) -> Any:
    """A JSON merge patch, applied to a copy."""
    if not isinstance(patch, dict):
        return patch
    base = target if isinstance(target, dict) else {}
    merged = base | {key: merge_patch(base.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in merged.items() if value is not None}


def controller_of(obj: Object) -> Object:
    """The owner reference that controls it. Empty if there is none."""
    return next((each for each in obj["metadata"].get("ownerReferences") or () if each.get("controller")), {})


def controller_uid(obj: Object) -> str | None:
    return controller_of(obj).get("uid")


def find_condition(obj: Object, condition_type: str) -> Object | None:
    """The entry of that type in `status.conditions`."""
    conditions = (obj.get("status") or {}).get("conditions") or ()
    return next((entry for entry in conditions if entry.get("type") == condition_type), None)


def format_path(path: Path) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")


def differences(old: Any, new: Any, path: Path = ()) -> Iterator[tuple[Path, Any, Any]]:
    """Each place where two JSON values differ, with both values. `None` stands for absent."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from differences(old.get(key), new.get(key), (*path, key))
    elif isinstance(old, list) and isinstance(new, list):
        for index in range(max(len(old), len(new))):
            before, after = (items[index] if index < len(items) else None for items in (old, new))
            yield from differences(before, after, (*path, index))
    elif old != new:
        yield path, old, new
