"""Expands one shell word: quotes, variables, arithmetic, and the splitting of what is not quoted."""

import re
from collections.abc import Callable, Iterator

from plugins_builtin.engines import arithmetic
from plugins_builtin.engines.flags import rate_changed
from plugins_builtin.engines.shell import closed
from plugins_builtin.engines.unknown import Holds, unknown

Lookup = Callable[[str], str]

_PLAIN = re.compile(r"""[^$`"'\\]+""")
_BARE = re.compile(r"\$([A-Za-z_]\w*|[-0-9@*#?$!])", re.ASCII)
_BRACED = re.compile(r"([A-Za-z_]\w*)(?:(:?)([-=?])(.*))?", re.ASCII | re.DOTALL)
_MANY_WORDS = re.compile(r"\$\{?([@*]|\w+\[[@*]\])")
_BLANKS = re.compile("[ \t\n]+")


def fields(written: str, value_of: Lookup) -> list[str]:
    """The arguments that the word becomes, which may be none or several."""
    found: list[list[str]] = [[]]
    for text, splits in _pieces(written, value_of):
        if not splits:
            found[-1].append(text)
            continue
        for index, part in enumerate(_BLANKS.split(text)):
            if index:
                found.append([])
            if part:
                found[-1].append(part)
    return ["".join(parts) for parts in found if parts]


def joined(written: str, value_of: Lookup) -> str:
    """As on the right of an assignment, where nothing is split."""
    return "".join(text for text, _ in _pieces(written, value_of))


def _pieces(written: str, value_of: Lookup) -> Iterator[tuple[str, bool]]:
    """Each piece's text, and whether blanks split it."""
    position, quoted = 0, False
    while position < len(written):
        character, pair, end = written[position], written[position : position + 2], position + 1
        if plain := _PLAIN.match(written, position):
            end = plain.end()
            yield plain[0], False
        elif character == '"':
            quoted = not quoted
            yield "", False
        elif character == "\\":
            end += 1
            if pair != "\\\n":
                yield pair if quoted and pair[1:] not in '$`"\\' else pair[1:], False
        elif character == "'" and not quoted:
            end = closed(written, position, "'")
            yield written[position + 1 : end - 1], False
        elif pair in ("$(", "${") or character == "`":
            end = closed(written, position, pair if character == "$" else character)
            yield _substitute(written[position:end], value_of), not quoted
        elif bare := _BARE.match(written, position):
            end = bare.end()
            yield _substitute(bare[0], value_of), not quoted
        elif pair in ("$'", '$"', "$[") and not quoted:
            yield unknown(f"shells differ on {pair}"), False
        else:
            yield character, False
        position = end


def _substitute(written: str, value_of: Lookup) -> str:
    if written.startswith("$((") and written.endswith("))"):
        return arithmetic.evaluate(joined(written[3:-2], value_of), value_of)
    if written.startswith(("$(", "`")):
        return unknown(f"{written} is the output of a command")
    if _MANY_WORDS.search(written):
        return unknown(f"{written} stands for any number of arguments", Holds.FLAGS)
    variable = _BRACED.fullmatch(written[2:-1] if written.startswith("${") else written[1:])
    if variable:
        name, colon, operator, default = variable.groups()
        value = value_of(name)
        # A name that we do not know may be set by the image, so its default is never taken.
        if value or not colon:
            return value
        if operator == "-" and not re.search(r"""["'\\]""", default):
            return joined(default, value_of)
    used = "".join(f" {value_of(name)}" for name in re.findall(r"\$\{?([A-Za-z_]\w*)", written))
    return unknown(f"{written} is a kind of expansion that is not read", rate_changed(used))
