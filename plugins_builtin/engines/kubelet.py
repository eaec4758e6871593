"""`$(NAME)` as the kubelet expands it, in `env` and then in `command` and `args`, before any shell runs."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from kthena import InvalidSpecError
from plugins_builtin.engines.unknown import unknown

Env = tuple[tuple[str, str | None], ...]
"""Names and values in their order. One with `valueFrom` has `None`."""

# A name runs to the first `)`, so `$(( $(A) * 2 ))` holds no reference to A. An unclosed one is plain text.
_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")
_ESCAPE = re.compile(r"\$\$")
_NAME = re.compile(r"[-.\w]+")
# Twice what Linux allows for one argument. Variables that double each other would otherwise fill the memory.
_MAX_SUBSTITUTED = 256 * 1024


class Budget:
    """Bounds the text that is substituted while one container is read."""

    def __init__(self) -> None:
        self._left = _MAX_SUBSTITUTED

    def spend(self, text: str) -> str:
        self._left -= len(text)
        if self._left < 0:
            raise InvalidSpecError(f"the container's variables expand to over {_MAX_SUBSTITUTED // 1024} KiB")
        return text


class Expanded(NamedTuple):
    text: str
    edits: tuple[tuple[int, int, int], ...]
    """For each substitution: its start and end in `text`, and its end in what was written."""

    def written_offset(self, offset: int) -> int | None:
        """`None` inside a variable's value, unless only blanks follow there."""
        shift = 0
        for start, end, written_end in self.edits:
            if start >= offset:
                break
            if offset < end:
                return None if self.text[offset:end].strip(" \t") else written_end
            shift = written_end - end
        return offset + shift


def environment(env: Env, given: Mapping[str, str], budget: Budget) -> dict[str, str]:
    """A value sees only the entries before it. Of two with one name the later wins, and either beats `envFrom`."""
    values: dict[str, str] = {}
    for name, value in env:
        if name in given:
            values[name] = given[name]
        elif value is None:
            values[name] = unknown(f"{name} comes from valueFrom")
        else:
            values[name] = expand(value, values, budget, f"before {name} in the container's env").text
    return values


def expand(written: str, values: Mapping[str, str], budget: Budget, where: str = "in the container's env") -> Expanded:
    written = written.replace("\0", "\N{REPLACEMENT CHARACTER}")
    pieces, edits, position, length = [], [], 0, 0
    for match in _references(written):
        name = match[0][2:-1]
        if match[0] == "$$":
            value = "$"
        elif name in values:
            value = budget.spend(values[name])
        elif _NAME.fullmatch(name):
            # It may come from `envFrom`, or be a command for the shell.
            value = budget.spend(unknown(f"{name} is not set {where}"))
        else:
            continue
        pieces += [written[position : match.start()], value]
        start = length + match.start() - position
        position, length = match.end(), start + len(value)
        edits.append((start, length, position))
    return Expanded("".join(pieces) + written[position:], tuple(edits))


def _references(written: str) -> Iterable[re.Match[str]]:
    # Looking for names only up to the last `)` keeps the scan linear.
    end = written.rfind(")") + 1
    yield from _REFERENCE.finditer(written, 0, end)
    yield from _ESCAPE.finditer(written, end)
