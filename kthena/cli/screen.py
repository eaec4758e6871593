"""Lines of styled text, wrapped to a terminal's width and thinned out to its height."""

from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple

from rich.console import Console
from rich.text import Text

# One long message must not push everything else off the screen.
_ROWS_AT_FULL_RANK = 3


class Rank(IntEnum):
    """The later ones are dropped first."""

    VITAL = 0
    USEFUL = 1
    DETAIL = 2
    EXTRA = 3


class Line(NamedTuple):
    text: Text
    rank: Rank
    indent: int = 0
    wraps: bool = True


def whole(lines: Iterable[Line], console: Console) -> Text:
    return Text("\n").join(row for line in lines for _, row in _rows(line._replace(wraps=True), console))


def fitted(lines: Iterable[Line], console: Console) -> Text:
    rows = [row for line in lines for row in _rows(line, console)]
    # The cursor needs a row, or the first one would scroll away on exit.
    if len(rows) < console.height:
        return Text("\n").join(row for _, row in rows)
    kept = sorted(sorted(range(len(rows)), key=lambda index: rows[index][0])[: max(1, console.height - 2)])
    note = _cut(Text(f"{len(rows) - len(kept)} more lines; leave out --watch to see them", "dim"), console.width)
    return Text("\n").join([*(rows[index][1] for index in kept), note])


def _rows(line: Line, console: Console) -> Iterator[tuple[Rank, Text]]:
    width = max(1, console.width - line.indent)
    if line.text.cell_len <= width or not line.wraps:
        yield line.rank, Text(" " * line.indent) + _cut(line.text, width)
        return
    for number, row in enumerate(line.text.wrap(console, max(1, width - 2), overflow="fold")):
        row.rstrip()
        rank = line.rank if number < _ROWS_AT_FULL_RANK else Rank.EXTRA
        yield rank, Text(" " * (line.indent + 2 * bool(number))) + row


def _cut(text: Text, width: int) -> Text:
    text = text.copy()
    text.truncate(width, overflow="ellipsis")
    return text
