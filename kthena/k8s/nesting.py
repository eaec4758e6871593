"""Objects that the API server stores and that we cannot read whole.

A free-form field may be 10,000 levels deep, while orjson reads 1,024 and writes 254. A ControllerRevision's data may
hold text that is not Unicode. One such object must not fail the list or the watch that it arrives in, so that part of
it is cut out, and a mark is left in its place.
"""

import re
from typing import Any

import orjson

from kthena.k8s.objects import NESTED, Object, Path, pack

MAX_DEPTH = 100
"""Of a manifest. A large CRD nests about 30 deep."""
CUT_DEPTH = 200
"""Well past `MAX_DEPTH`, so that what is cut is still seen to be too deep, and well short of what orjson writes."""
_MARK = b'"(cut here by kthena: unreadable)"'
_TOKENS = re.compile(rb'"(?:[^"\\]++|\\.)*+"|([\[{])|([\]}])')


def load_cut(text: bytes) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return orjson.loads(_cut_text(text))


def pack_cut(obj: Object) -> bytes:
    try:
        return pack(obj)
    except orjson.JSONEncodeError:
        return pack(_cut_value(obj, CUT_DEPTH))


def is_cut(packed: bytes) -> bool:
    """Such an object must never be written back, or what was cut off would be lost."""
    return _MARK in packed


def too_deep(value: Any, path: Path = ()) -> Path | None:
    """The first place that lies deeper than `MAX_DEPTH`."""
    if len(path) > MAX_DEPTH:
        return path
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        if isinstance(item, NESTED) and (found := too_deep(item, (*path, key))):
            return found
    return None


def _cut_text(text: bytes) -> bytes:
    kept, depth, start = [], 0, 0
    for token in _TOKENS.finditer(text):
        if token[1]:
            depth += 1
            if depth == CUT_DEPTH + 1:
                kept += [text[start : token.start()], _MARK]
        elif token[2]:
            depth -= 1
            if depth == CUT_DEPTH:
                start = token.end()
        elif depth <= CUT_DEPTH and not _is_readable(token[0]):
            kept += [text[start : token.start()], _MARK]
            start = token.end()
    return b"".join([*kept, text[start:]])


def _is_readable(string: bytes) -> bool:
    try:
        orjson.loads(string)
    except orjson.JSONDecodeError:
        return False
    return True


def _cut_value(value: Any, levels: int) -> Any:
    if not isinstance(value, NESTED):
        return value
    if not levels:
        return orjson.Fragment(_MARK)
    if isinstance(value, list):
        return [_cut_value(item, levels - 1) for item in value]
    return {key: _cut_value(item, levels - 1) for key, item in value.items()}
