"""From a file's bytes to its documents, or to a message that says why there are none."""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import yaml

from kthena.api.problems import UserError
from kthena.k8s.objects import format_path
from kthena.manifests.values import MAX_DEPTH, Document, from_json, from_yaml

__all__ = ["MAX_BYTES", "Document", "read_documents"]

# etcd takes 1.5 MiB an object.
MAX_BYTES = 16 * 1024 * 1024

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_IN_YAML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]")
_TAB_INDENT = re.compile(r" *\t[ \t]*")
_TAB_ADVICE = "is indented with a tab; YAML needs spaces"
# What people paste along with a manifest. The parser's own message would not name it.
_PASTED = (
    (re.compile(r"^\s*```"), "remove the Markdown fence"),
    (re.compile(r"^(<{7}|={7}|>{7})"), "resolve the merge conflict"),
    (re.compile("[\xa0\u2000-\u200b\u202f\u3000]"), "replace the non-breaking or invisible space with a plain one"),
)


def read_documents(data: bytes, source: str, count_faults: Callable[[Any], int] = lambda value: 0) -> list[Document]:
    """The documents that are not empty, with the items of a `List` in its place.

    Reading goes on past a tab, so that the other errors come with it. `count_faults` judges the guesses at its width.
    """
    text = _decode(data, source)
    if _is_json(text):
        return _items(from_json(text, source))
    if unfit := _NOT_IN_YAML.search(text):
        line = text.count("\n", 0, unfit.start()) + 1
        advice = "is this UTF-16 with no byte-order mark? Save it as UTF-8" if unfit[0] == "\0" else "remove it"
        raise UserError(f"{source}:{line}: holds the control character U+{ord(unfit[0]):04X}; {advice}")
    try:
        return _items(from_yaml(text, source))
    except yaml.MarkedYAMLError as error:
        lines = text.splitlines()
        index = error.problem_mark.line if error.problem_mark else 0
        if index >= len(lines) or not _TAB_INDENT.match(lines[index]):
            raise UserError(_syntax_error(error, lines, min(index, len(lines) - 1), source)) from None
    guesses = list(_without_tabs(lines, index, source))
    if not guesses:
        raise UserError(f"{source}:{index + 1}: {_TAB_ADVICE}")
    return min(guesses, key=lambda documents: sum(count_faults(document.value) for document in documents))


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
    text = text.replace("\n\ufeff", "\n")
    # kubectl ends the last line, which shows in a script at the end of the file.
    return text if text.endswith("\n") else text + "\n"


def _is_json(text: str) -> bool:
    decoder, space = json.JSONDecoder(), re.compile(r"[ \t\r\n]*")
    position = len(text) - len(text.lstrip(" \t\r\n"))
    try:
        while text.startswith("{", position):
            gap = space.match(text, decoder.raw_decode(text, position)[1])
            position = gap.end() if gap else position
    except (ValueError, RecursionError):
        return False
    return position == len(text)


def _syntax_error(error: yaml.MarkedYAMLError, lines: list[str], index: int, source: str) -> str:
    if "nesting depth" in str(error.problem):
        return f"{source}:{index + 1}: is nested deeper than the limit of {MAX_DEPTH}"
    if "".join(lines).lstrip().startswith(("{", "/")):
        for number, line in enumerate(lines[: index + 1], start=1):
            if line.lstrip().startswith(("//", "/*")):
                return f"{source}:{number}: is not valid JSON; remove the comment"
    # The parser may notice a fault only on the next line.
    for suspect in (index, max(0, index - 1)):
        for pattern, advice in _PASTED:
            if pattern.search(lines[suspect]):
                return f"{source}:{suspect + 1}: is not valid YAML; {advice}"
    began = error.context_mark.line if error.context_mark else index
    context = f" ({error.context} that starts on line {began + 1})" if began < index else ""
    return f"{source}:{index + 1}: is not valid YAML: {error.problem}{context}"


def _without_tabs(lines: list[str], refused: int, source: str) -> Iterator[list[Document]]:
    """The file as it reads under each guess at its tabs that parses, with an error for each line that has one."""
    indents = {index: match[0] for index, line in enumerate(lines) if (match := _TAB_INDENT.match(line))}
    above = next((line for line in reversed(lines[:refused]) if line.strip()), "")
    beside = len(above) - len(above.lstrip(" -"))
    widths = [{index: len(indent.expandtabs(size)) for index, indent in indents.items()} for size in (2, 4, 8)]
    widths += [widths[0] | {refused: max(0, beside + step)} for step in (0, 2, -2)]
    for width in widths:
        mended = [
            " " * width[index] + line.lstrip(" \t") if index in width else line for index, line in enumerate(lines)
        ]
        with suppress(yaml.YAMLError):
            documents = _items(from_yaml("\n".join(mended) + "\n", source))
            # A tab inside a script is fine, and no field starts there.
            fields: dict[int, str] = {}
            for line, path in (place for each in documents if each.lines for place in each.lines.walk()):
                if line - 1 in indents and path:
                    fields.setdefault(line, f"{format_path(path)}: ")
            for document in documents[:1]:
                tabs = sorted(({refused + 1: ""} | fields).items())
                document.errors[:0] = [f"{source}:{line}: {field}{_TAB_ADVICE}" for line, field in tabs]
                yield documents


def _items(documents: list[Document]) -> list[Document]:
    found = []
    for document in documents:
        items = [item for item in _unlisted(document) if item.value is not None]
        for item in items[:1]:
            item.errors = document.errors
        found += items
    return found


def _unlisted(document: Document) -> Iterator[Document]:
    value = document.value
    if not (isinstance(value, dict) and str(value.get("kind")).endswith("List") and "items" in value):
        yield document
        return
    if not isinstance(value["items"], list | None):
        raise UserError(f"{document.place('items')}: items: must be a list")
    assert document.lines is not None
    for item, lines in zip(value["items"] or (), document.lines.children["items"].children.values(), strict=True):
        # The API server leaves the kind out of the items of a typed list, such as a NodeList.
        if isinstance(item, dict) and value["kind"] != "List":
            item = {"apiVersion": value.get("apiVersion"), "kind": value["kind"].removesuffix("List"), **item}
        yield from _unlisted(Document(document.source, item, lines))
