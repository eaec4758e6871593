"""Builds JSON values from YAML or JSON text as kubectl does, and remembers the line of every field.

Values are built from the parser's events rather than by PyYAML's constructor, whose scalars and merges differ from
kubectl's (dates, `1:30`), which hides duplicate keys, and which has no limits.
"""

import base64
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import yaml

from kthena.api.problems import UserError
from kthena.k8s.nesting import MAX_DEPTH
from kthena.k8s.objects import Path, format_path

# A large CRD has 50,000 values.
MAX_VALUES = 1_000_000
MAX_ALIASED_VALUES = 200_000

_WORDS: dict[str, Any] = {
    spelling: value
    for value, words in ((True, "y yes true on"), (False, "n no false off"), (None, "null ~"))
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
} | {"": None}
_INTEGER = re.compile(r"[-+]?(0[xX][0-9a-fA-F]+|0[oO]?[0-7]+|0[bB][01]+|0|[1-9][0-9]*)")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
_TAG = "tag:yaml.org,2002:"
_TYPED_TAGS = (_TAG + "int", _TAG + "float", _TAG + "bool", _TAG + "null")
_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[\[\]{}\n]|[^\s,:\[\]{}"]+')
_SURROGATE = re.compile("[\ud800-\udfff]")


class Lines(NamedTuple):
    """Where a value is written, and where each of its fields or items is."""

    line: int
    children: Mapping[str | int, "Lines"] = {}

    def of(self, path: str) -> int:
        """The line of the field, or of the nearest parent that is written."""
        # A key may hold dots, so the longest one that fits is the one meant.
        for end in reversed([match.start() for match in re.finditer(r"[.\[]|$", path)]):
            step = path[:end]
            index = re.fullmatch(r"\[([0-9]{1,9})\]", step)
            if child := self.children.get(int(index[1]) if index else step):
                return child.of(path[end:].removeprefix("."))
        return self.line


@dataclass
class Document:
    """One value from a file."""

    source: str
    value: Any
    lines: Lines | None = None
    errors: list[str] = field(default_factory=list)

    def place(self, path: str) -> str:
        """`file:line` of the field, or of the nearest parent that is written."""
        return f"{self.source}:{self.lines.of(path)}" if self.lines else self.source


def from_yaml(text: str, source: str) -> list[Document]:
    """Raises `yaml.YAMLError` for bad syntax, and `UserError` past a limit."""
    return list(_Builder(yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)), source).documents())


def from_json(text: str, source: str) -> list[Document]:
    """One value or several in a row, which must be valid. A YAML parser would refuse or alter some JSON strings."""
    return list(_Builder(_json_events(text), source).documents())


def _json_events(text: str) -> Iterator[yaml.Event]:
    mark, depth = yaml.Mark("", 0, 0, 0, None, 0), 0
    for token in (match[0] for match in _JSON_TOKEN.finditer(text)):
        if token == "\n":
            mark = yaml.Mark("", 0, mark.line + 1, 0, None, 0)
            continue
        if depth == 0:
            yield yaml.DocumentStartEvent()
        depth += (token in "[{") - (token in "]}")
        if token in "[{":
            yield (yaml.SequenceStartEvent if token == "[" else yaml.MappingStartEvent)(None, None, True, mark)
        elif token in "]}":
            yield yaml.SequenceEndEvent() if token == "]" else yaml.MappingEndEvent()
        elif token[0] == '"':
            yield yaml.ScalarEvent(
                None, _TAG + "str", (False, False), _SURROGATE.sub("\ufffd", json.loads(token)), mark
            )
        else:
            yield yaml.ScalarEvent(None, None, (True, False), token, mark)


def _resolve(text: str) -> Any:
    """What an unquoted scalar stands for."""
    if text in _WORDS:
        return _WORDS[text]
    if text[0] not in "+-.0123456789" or text.startswith("._"):
        return text
    digits = text.replace("_", "")
    if len(digits) < 70 and _INTEGER.fullmatch(digits):
        number = int(digits, 8 if re.fullmatch(r"[-+]?0[0-7]+", digits) else 0)
        return number if -(2**63) <= number < 2**63 else float(number)
    if _FLOAT.fullmatch(digits) and math.isfinite(real := float(digits)):
        return int(real) if real.is_integer() and abs(real) < 2**63 else real
    return text


class _Builder:
    def __init__(self, events: Iterator[Any], source: str) -> None:
        self._events, self._source = events, source
        self._errors: list[str] = []
        self._anchors: dict[str, tuple[Any, Lines]] = {}
        self._values = self._aliased = 0

    def documents(self) -> Iterator[Document]:
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                self._errors, self._anchors = [], {}
                yield Document(self._source, *self._value(next(self._events), ()), self._errors)

    def _message(self, event: Any, text: str, path: Path = ()) -> str:
        return ": ".join(filter(None, [f"{self._source}:{event.start_mark.line + 1}", format_path(path), text]))

    def _value(self, event: Any, path: Path) -> tuple[Any, Lines]:
        self._values += 1
        if len(path) > MAX_DEPTH:
            raise UserError(self._message(event, f"is nested deeper than the limit of {MAX_DEPTH}"))
        if self._values > MAX_VALUES:
            raise UserError(self._message(event, f"is past the limit of {MAX_VALUES:,} keys and values in a file"))
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise UserError(self._message(event, f"*{event.anchor} has no finished anchor before it", path))
            anchored, lines = self._anchors[str(event.anchor)]
            return self._copy(anchored, event, len(path)), lines
        value: Any
        children: dict[str | int, Lines] = {}
        if isinstance(event, yaml.ScalarEvent):
            value = self._scalar(event, path)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = []
            for index, start in enumerate(self._until(yaml.SequenceEndEvent)):
                item, children[index] = self._value(start, (*path, index))
                value.append(item)
        else:
            value = self._mapping(path, children)
        lines = Lines(event.start_mark.line + 1, children)
        if event.anchor:
            self._anchors[event.anchor] = value, lines
        return value, lines

    def _scalar(self, event: Any, path: Path) -> Any:
        if event.tag == _TAG + "binary":
            try:
                return base64.b64decode(event.value).decode(errors="replace")
            except ValueError:
                self._errors.append(self._message(event, "is tagged !!binary but is not base64", path))
        if not (event.tag in _TYPED_TAGS or (event.tag is None and not event.style)):
            return event.value
        value = _resolve(event.value)
        if isinstance(value, str) and (event.tag or _NOT_FINITE.fullmatch(value)):
            self._errors.append(self._message(event, "is not a value that JSON can hold; quote it, with no tag", path))
        return value

    def _until(self, end: type) -> Iterator[Any]:
        while not isinstance(event := next(self._events), end):
            yield event

    def _mapping(self, path: Path, children: dict[str | int, Lines]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        written: dict[str, int] = {}
        for event in self._until(yaml.MappingEndEvent):
            if _is_merge_key(event):
                # kubectl departs from the YAML standard here: a merge overrides the keys written above it.
                for merged, lines in reversed(self._merged(event, path)):
                    mapping.update(merged)
                    children.update(lines.children)
                continue
            key, line = self._key(event, path), event.start_mark.line + 1
            if key in written:
                self._errors.append(
                    self._message(event, f"repeats the key on line {written[key]}; keep one", (*path, key))
                )
            written.setdefault(key, line)
            mapping[key], lines = self._value(next(self._events), (*path, key))
            children[key] = Lines(line, lines.children)
        return mapping

    def _key(self, event: Any, path: Path) -> str:
        key = self._value(event, path)[0] if isinstance(event, yaml.ScalarEvent | yaml.AliasEvent) else []
        if isinstance(key, list | dict):
            raise UserError(self._message(event, "a key must be text; is this a template not filled in?", path))
        if key is None:
            self._errors.append(self._message(event, "has a key that reads as null; put it in quotes", path))
        return key if isinstance(key, str) else json.dumps(key)

    def _merged(self, event: Any, path: Path) -> list[tuple[Any, Lines]]:
        value, lines = self._value(next(self._events), (*path, "<<"))
        sources = (
            list(zip(value, lines.children.values(), strict=True)) if isinstance(value, list) else [(value, lines)]
        )
        if not all(isinstance(mapping, dict) for mapping, _ in sources):
            raise UserError(self._message(event, "'<<' can only merge mappings", path))
        return sources

    def _copy(self, value: Any, event: Any, depth: int) -> Any:
        # Each 256 characters count as one more value, since rendering writes out every copy of a long string.
        texts = value if isinstance(value, dict) else [value] if isinstance(value, str) else []
        self._aliased += 1 + sum(map(len, texts)) // 256
        if self._aliased > MAX_ALIASED_VALUES:
            raise UserError(self._message(event, f"aliases expand past the limit of {MAX_ALIASED_VALUES:,} values"))
        if depth > MAX_DEPTH:
            raise UserError(self._message(event, f"is nested deeper than the limit of {MAX_DEPTH}"))
        if isinstance(value, dict):
            return {key: self._copy(item, event, depth + 1) for key, item in value.items()}
        return [self._copy(item, event, depth + 1) for item in value] if isinstance(value, list) else value


def _is_merge_key(event: Any) -> bool:
    if not isinstance(event, yaml.ScalarEvent) or event.value != "<<":
        return False
    return event.tag == _TAG + "merge" or (event.tag is None and not event.style)
