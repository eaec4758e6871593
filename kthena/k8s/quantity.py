"""Resource quantities (`500m`, `8Gi`), as exact numbers."""

import math
import re
from fractions import Fraction
from functools import lru_cache

_BINARY = {suffix: 1024**power for power, suffix in enumerate(("Ki", "Mi", "Gi", "Ti", "Pi", "Ei"), start=1)}
_DECIMAL = {
    suffix: Fraction(1000) ** power
    for power, suffix in enumerate(("n", "u", "m", "", "k", "M", "G", "T", "P", "E"), start=-3)
}
_QUANTITY = re.compile(r"([+-]?(?:\d{1,40}(?:\.\d{0,40})?|\.\d{1,40}))([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d{1,2})?", re.A)


def parse_quantity(value: object) -> Fraction:
    """The exact amount. Raises `ValueError` for anything that is not a quantity."""
    match = _QUANTITY.fullmatch(str(value).strip())
    if match is None:
        raise ValueError(f"{value!r:.60} is not a quantity such as 2, 500m or 8Gi")
    suffix = match[2] or ""
    scale = _BINARY.get(suffix) or _DECIMAL.get(suffix) or Fraction(10) ** int(suffix[1:])
    return Fraction(match[1]) * scale


@lru_cache(maxsize=256)
def format_quantity(amount: Fraction | int) -> str:
    """One spelling for each amount: the largest suffix that leaves a whole number."""
    if amount == 0:
        return "0"
    whole = [
        (scale, suffix)
        for suffix, scale in {**_DECIMAL, **_BINARY}.items()
        if (Fraction(amount) / scale).denominator == 1
    ]
    scale, suffix = max(whole, default=(_DECIMAL["n"], "n"))
    return f"{math.ceil(Fraction(amount) / scale)}{suffix}"


def same_quantity(left: object, right: object) -> bool:
    try:
        return parse_quantity(left) == parse_quantity(right)
    except ValueError:
        return False


def holds_quantity(parent: str | int, key: str | int) -> bool:
    """Whether the field `parent.key` of a Kubernetes object is a quantity."""
    return parent in ("limits", "requests", "overhead", "hard") or key in ("sizeLimit", "divisor", "averageValue")
