"""From a file's bytes to its documents, or to a message that says why there are none."""

import json
import re
from collections.abc import Iterator

import yaml
from yaml.reader import Reader, ReaderError

from kthena.api.problems import UserError
from kthena.k8s.nesting import MAX_DEPTH
from kthena.manifests.values import Document, from_json, from_yaml

__all__ = ["MAX_BYTES", "Document", "read_documents"]

# Room for ten objects of the largest size that etcd takes, 1.5 MiB.
MAX_BYTES = 16 * 1024 * 1024

_NOT_TEXT = "is not UTF-8, or UTF-16 with a byte-order mark; save the file as UTF-8"
# Common causes of a syntax error that the parser's own message does not name.
_CAUSES = (
    (re.compile(r"^\s*```"), "remove the Markdown fence"),
    (re.compile(r"^(<{7}|={7}|>{7})"), "resolve the merge conflict"),
    (re.compile("[\xa0\u2000-\u200b\u202f\u3000]"), "replace the non-breaking or invisible space with a plain one"),
)


def read_documents(data: bytes, source: str) -> list[Document]:
    """The documents that are not empty, with the items of a `List` in its place."""
    text = _decode(data, source)
    if _is_json(text):
        return _items(from_json(text, source))
    if unfit := Reader.NON_PRINTABLE.search(text):
        line = text.count("\n", 0, unfit.start()) + 1
        cause = f"holds the control character U+{ord(unfit[0]):04X}"
        raise UserError(f"{source}:{line}: {cause}" + (f", so it {_NOT_TEXT}" if unfit[0] == "\0" else "; remove it"))
    try:
        return _items(from_yaml(text, source))
    except yaml.MarkedYAMLError as error:
        raise UserError(_syntax_error(error, text.splitlines(), source)) from None


class _Decoder(Reader):
    """PyYAML's decoding, without its check for control characters, some of which JSON allows."""

    def check_printable(self, data: str) -> None:
        pass


def _decode(data: bytes, source: str) -> str:
    if len(data) > MAX_BYTES:
        raise UserError(f"{source}: is larger than the limit of {MAX_BYTES // 2**20} MiB")
    try:
        text: str = _Decoder(data).buffer.removesuffix("\0")
    except ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise UserError(f"{source}:{line}: {_NOT_TEXT}") from None
    # Files joined with `cat` each keep their byte-order mark.
    text = text.removeprefix("\ufeff").replace("\n\ufeff", "\n")
    # kubectl adds a missing final newline, and a block scalar at the end of the file includes it.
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


def _syntax_error(error: yaml.MarkedYAMLError, lines: list[str], source: str) -> str:
    marked, column = (error.problem_mark.line, error.problem_mark.column) if error.problem_mark else (0, 0)
    # An error at the end of the file is marked one line past the last.
    index = min(marked, len(lines) - 1)
    # Tabs are allowed in JSON, so one is blamed only if the parser stopped at it.
    if index == marked and lines[index].startswith("\t", column):
        fault = f"has a tab in column {column + 1}" if lines[index][:column].strip() else "is indented with a tab"
        return f"{source}:{index + 1}: {fault}; YAML needs spaces"
    if "nesting depth" in str(error.problem):
        return f"{source}:{index + 1}: is nested deeper than the limit of {MAX_DEPTH}"
    if "".join(lines).lstrip().startswith(("{", "/")):
        for number, line in enumerate(lines[: index + 1], start=1):
            if line.lstrip().startswith(("//", "/*")):
                return f"{source}:{number}: is not valid JSON; remove the comment"
    # The parser may notice a fault only on the next line.
    for suspect in (index, max(0, index - 1)):
        for pattern, advice in _CAUSES:
            if pattern.search(lines[suspect]):
                return f"{source}:{suspect + 1}: is not valid YAML; {advice}"
    began = error.context_mark.line if error.context_mark else index
    context = f" ({error.context} that starts on line {began + 1})" if began < index else ""
    return f"{source}:{index + 1}: is not valid YAML: {error.problem}{context}"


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
