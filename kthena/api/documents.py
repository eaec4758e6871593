"""Reads YAML and JSON as kubectl does, and remembers the line of every field.

Values are built from the parser's events rather than by PyYAML's constructor, whose scalars differ from kubectl's
(dates, `1:30`), which hides duplicate keys, and which has no limits.
"""

import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

from kthena.api.problems import UserError
from kthena.k8s.objects import Path, format_path

# etcd takes 1.5 MiB an object, and a large CRD nests about 30 deep with 50,000 values.
MAX_BYTES = 16 * 1024 * 1024
MAX_DEPTH = 100
MAX_ALIASED_VALUES = 200_000

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_WORDS: dict[str, Any] = {
    spelling: value
    for value, words in ((True, "y yes true on"), (False, "n no false off"), (None, "null ~"))
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
} | {"": None}
_INTEGER = re.compile(r"[-+]?(0[xX][0-9a-fA-F]+|0[oO]?[0-7]+|0[bB][01]+|0|[1-9][0-9]*)")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]{1,2})?")
_MERGE = object()


@dataclass
class Document:
    """One value from a file."""

    source: str
    value: Any
    lines: dict[str, int] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)

    def place(self, path: str) -> str:
        """`file:line` of the field, or of the nearest parent that is written."""
        while path and path not in self.lines:
            path = path[: max(path.rfind("."), path.rfind("["), 0)]
        return f"{self.source}:{self.lines[path]}" if path in self.lines else self.source


def read_documents(data: bytes, source: str) -> list[Document]:
    """The documents that are not empty, with the items of a `List` in its place."""
    text = _decode(data, source)
    try:
        documents = list(_Builder(text, source).documents())
    except yaml.YAMLError as error:
        documents = _as_json(text, source) or _refuse(error, text, source)
    return [item for document in documents if document.value is not None for item in _unlisted(document)]


def _decode(data: bytes, source: str) -> str:
    if len(data) > MAX_BYTES:
        raise UserError(f"{source}: is larger than the limit of {MAX_BYTES // 2**20} MiB")
    encoding = next((name for bom, name in _BOMS if data.startswith(bom)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{source}:{line}: is not UTF-8 or UTF-16 text; save the file as UTF-8") from None
    # Files joined with `cat` keep their marks at the start of a line.
    return text.replace("\n\ufeff", "\n")


def _as_json(text: str, source: str) -> list[Document]:
    """JSON that YAML refuses: surrogate pairs, or several objects in a row."""
    documents: list[Document] = []
    rest = text.strip()
    try:
        while rest:
            value, end = json.JSONDecoder().raw_decode(rest)
            documents += _Builder(json.dumps(value, ensure_ascii=False), source).documents()
            rest = rest[end:].lstrip()
    except (ValueError, RecursionError, yaml.YAMLError):
        return []
    return [Document(source, document.value) for document in documents]


def _refuse(error: yaml.YAMLError, text: str, source: str) -> list[Document]:
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        raise UserError(f"{source}: is not YAML text ({str(error).splitlines()[0]})")
    line = "".join(text.splitlines()[mark.line : mark.line + 1])
    if "\t" in line[: len(line) - len(line.lstrip())]:
        raise UserError(f"{source}:{mark.line + 1}: is indented with a tab; YAML needs spaces")
    raise UserError(f"{source}:{mark.line + 1}: is not valid YAML: {getattr(error, 'problem', error)}")


def _unlisted(document: Document) -> Iterator[Document]:
    value = document.value
    if not (
        isinstance(value, dict) and str(value.get("kind")).endswith("List") and isinstance(value.get("items"), list)
    ):
        yield document
        return
    for index, item in enumerate(value["items"]):
        prefix = f"items[{index}]"
        lines = {
            path.removeprefix(prefix).removeprefix("."): line
            for path, line in document.lines.items()
            if path.startswith(prefix)
        }
        yield Document(document.source, item, lines, [] if index else document.errors)


def _scalar(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    digits = text.replace("_", "") if text[0] != "_" and len(text) < 64 else ""
    if _INTEGER.fullmatch(digits):
        number = int(digits, 8 if re.fullmatch(r"[-+]?0[0-7]+", digits) else 0)
        return number if abs(number) < 2**63 else float(number)
    if _FLOAT.fullmatch(digits):
        real = float(digits)
        return int(real) if real.is_integer() and abs(real) < 2**63 else real
    return _MERGE if text == "<<" else text


class _Builder:
    def __init__(self, text: str, source: str) -> None:
        self._events: Iterator[Any] = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        self._document = Document(source, None)
        self._anchors: dict[str, Any] = {}
        self._aliased = 0

    def documents(self) -> Iterator[Document]:
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                self._document, self._anchors = Document(self._document.source, None), {}
                self._document.value = self._value(next(self._events), ())
                yield self._document

    def _error(self, event: Any, message: str) -> UserError:
        return UserError(f"{self._document.source}:{event.start_mark.line + 1}: {message}")

    def _value(self, event: Any, path: Path, *, is_key: bool = False) -> Any:
        if len(path) > MAX_DEPTH:
            raise self._error(event, f"is nested deeper than the limit of {MAX_DEPTH}")
        self._document.lines.setdefault(format_path(path), event.start_mark.line + 1)
        value: Any
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(event, f"the alias *{event.anchor} has no finished anchor before it")
            return self._copy(self._anchors[str(event.anchor)], event, len(path))
        if isinstance(event, yaml.ScalarEvent):
            typed = not event.style if event.tag is None else event.tag.endswith((":int", ":float", ":bool", ":null"))
            value = _scalar(event.value) if typed else event.value
            value = event.value if value is _MERGE and not is_key else value
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, (*path, index)) for index, item in enumerate(self._until(yaml.SequenceEndEvent))]
        else:
            value = self._mapping(path)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _until(self, end: type) -> Iterator[Any]:
        while not isinstance(event := next(self._events), end):
            yield event

    def _mapping(self, path: Path) -> dict[str, Any]:
        written: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for event in self._until(yaml.MappingEndEvent):
            key = self._value(event, path, is_key=True) if isinstance(event, yaml.ScalarEvent | yaml.AliasEvent) else []
            if isinstance(key, list | dict):
                raise self._error(event, "a key must be plain text; is this a template that was not filled in?")
            if key is _MERGE:
                sources = self._value(next(self._events), (*path, "<<"))
                for mapping in sources if isinstance(sources, list) else [sources]:
                    if not isinstance(mapping, dict):
                        raise self._error(event, "'<<' can only merge mappings")
                    merged = {**mapping, **merged}
                continue
            key = key if isinstance(key, str) else json.dumps(key)
            place = format_path((*path, key))
            if key in written:
                first = self._document.lines[place]
                self._document.errors.append(
                    str(self._error(event, f"{place}: repeats the key on line {first}; keep one"))
                )
            self._document.lines.setdefault(place, event.start_mark.line + 1)
            written[key] = self._value(next(self._events), (*path, key))
        return {**merged, **written}

    def _copy(self, value: Any, event: Any, depth: int) -> Any:
        # Long text counts for more, since every copy of it is written out in the end.
        self._aliased += 1 + (len(value) // 256 if isinstance(value, str) else 0)
        if self._aliased > MAX_ALIASED_VALUES or depth > MAX_DEPTH:
            raise self._error(
                event, f"aliases expand past the limit of {MAX_ALIASED_VALUES:,} values, {MAX_DEPTH} deep"
            )
        if isinstance(value, dict):
            return {key: self._copy(item, event, depth + 1) for key, item in value.items()}
        return [self._copy(item, event, depth + 1) for item in value] if isinstance(value, list) else value
