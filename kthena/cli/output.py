"""Printing results, and text that came from a spec or a cluster."""

import io
import json
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, redirect_stdout
from enum import StrEnum
from typing import Any

import orjson
import yaml

# Control characters, and those that reorder text, could redraw the terminal or forge a log line.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


class ObjectFormat(StrEnum):
    YAML = "yaml"
    JSON = "json"


def printable(text: str, *, keep_lines: bool = False) -> str:
    return _UNPRINTABLE.sub(lambda match: "\n" if keep_lines and match[0] == "\n" else ascii(match[0])[1:-1], text)


def log_lines(text: str) -> list[str]:
    """Tabs stay and colours go. A carriage return, as a progress bar writes, ends a line."""
    lines = io.StringIO(_COLOURS.sub("", text), newline=None)
    return ["\t".join(map(printable, line.removesuffix("\n").split("\t"))) for line in lines]


def plugin_output_aside() -> AbstractContextManager[object]:
    """Sends what plugins print to standard error, where it cannot spoil a result that is piped on."""
    return redirect_stdout(sys.stderr)


class _Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _text(dumper: yaml.SafeDumper, value: str) -> yaml.ScalarNode:
    # kubectl reads more as a number or a boolean than PyYAML knows to quote, such as `1e3` and `y`.
    ambiguous = re.fullmatch(r"[yYnN]|[-+.0-9][-+.0-9a-fA-FxXoO_]*", value)
    return dumper.represent_scalar("tag:yaml.org,2002:str", value, "|" if "\n" in value else "'" if ambiguous else None)


_Dumper.add_representer(str, _text)


def to_yaml(documents: Iterable[Any]) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=1_000_000)


def print_json(value: Any) -> None:
    text = orjson.dumps(value, option=orjson.OPT_INDENT_2).decode()
    # ASCII is safe in any terminal and any encoding.
    print(re.sub("[^\x00-\x7e]+", lambda match: json.dumps(match[0])[1:-1], text))


def print_objects(objects: Sequence[Any], output: ObjectFormat, *, sort_keys: bool = True) -> None:
    """Sorted keys are as the API server keeps them, so their order in the input leaves no trace."""
    if sort_keys:
        objects = orjson.loads(orjson.dumps(objects, option=orjson.OPT_SORT_KEYS))
    if output is ObjectFormat.JSON:
        print_json({"apiVersion": "v1", "kind": "List", "items": objects})
    else:
        print(to_yaml(objects), end="")


def table_rows(rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in cells]


def print_table(rows: Sequence[Sequence[object]], indent: str = "") -> None:
    for row in table_rows(rows):
        print(indent + row)
