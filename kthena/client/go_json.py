"""JSON as the API server would write it again.

A ControllerRevision's `data` is compared byte for byte, after the server has re-encoded it for a patch. Stored in any
other spelling it counts as changed, and neither we nor the garbage collector could ever patch the object.
"""

from decimal import Decimal
from typing import Any

import orjson


def go_json(value: Any) -> bytes:
    text = orjson.dumps(_with_go_floats(value), option=orjson.OPT_SORT_KEYS)
    for character in "<>&\u2028\u2029":
        text = text.replace(character.encode(), b"\\u%04x" % ord(character))
    return text


def _with_go_floats(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: item if isinstance(item, str) else _with_go_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_go_floats(item) for item in value]
    if not isinstance(value, float):
        return value
    in_full = value == 0 or 1e-6 <= abs(value) < 1e21
    return orjson.Fragment(f"{Decimal(repr(value)).normalize():f}" if in_full else repr(value).replace("e-0", "e-"))
