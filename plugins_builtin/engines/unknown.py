"""Stands in for text that is known only once the container runs.

A stand-in is part of a string, so it passes through the kubelet's expansion and the shell's as the real text would.
It lies between two NULs, which no argument can hold, and has no character that means anything to a shell.
"""

import re
from enum import Enum
from typing import NamedTuple

_STAND_IN = re.compile("\0([AFH])([0-9a-f]*)\0")
# Reasons quote the user's text, which may be of any length.
_MAX_REASON = 200


class Holds(Enum):
    ANYTHING = "A"
    FLAGS = "F"
    """There is a sign of flags that matter, so it is not taken for a value even where one is due."""
    HARMLESS = "H"
    """One of several texts, of which none has a flag that matters."""


class Unknown(NamedTuple):
    holds: Holds
    reason: str


def unknown(reason: str, holds: Holds = Holds.ANYTHING) -> str:
    reason = _STAND_IN.sub("...", reason)
    return f"\0{holds.value}{reason[:_MAX_REASON].encode(errors='replace').hex()}\0"


def unknowns(text: str) -> list[Unknown]:
    return [Unknown(Holds(holds), bytes.fromhex(reason).decode()) for holds, reason in _STAND_IN.findall(text)]


def is_unknown(text: str) -> bool:
    """Whether it is one stand-in and nothing else."""
    return bool(_STAND_IN.fullmatch(text))


def first_unknown(text: str) -> str | None:
    found = _STAND_IN.search(text)
    return found[0] if found else None
