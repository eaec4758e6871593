"""A file of manifests: its ModelServings, and the other objects that plugins may read."""

import difflib
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

from kthena.api.names import MODEL_SERVING
from kthena.api.problems import Problem, UserError
from kthena.k8s.objects import Object, without_nulls
from kthena.manifests.documents import Document, read_documents


@dataclass(frozen=True)
class Manifests:
    servings: list[Document]
    others: list[Object]
    errors: list[str]

    def located(self, document: Document, problems: Iterable[Problem]) -> list[str]:
        return [f"{document.place(problem.path)}: {problem}" for problem in problems]


def read_manifests(data: bytes, source: str) -> Manifests:
    found = Manifests([], [], [])
    for document in read_documents(data, source):
        found.errors.extend(document.errors)
        value = document.value = without_nulls(document.value)
        if not isinstance(value, dict) or not isinstance(value.get("kind"), str):
            found.errors.append(f"{document.place('kind')}: kind: is required; this is not a Kubernetes object")
        elif value["kind"] == MODEL_SERVING.kind:
            found.servings.append(document)
        elif _is_misspelt(value):
            found.errors.append(f"{document.place('kind')}: kind: did you mean {MODEL_SERVING.kind!r}?")
            value["kind"] = MODEL_SERVING.kind
            found.servings.append(document)
        else:
            found.others.append(value)
    if not found.servings:
        kinds = ", ".join(sorted({repr(other["kind"]) for other in found.others}))
        summary = (
            f"holds no {MODEL_SERVING.kind}, only {kinds}" if kinds else f"is empty; expected a {MODEL_SERVING.kind}"
        )
        raise UserError("\n".join(found.errors) or f"{source}: {summary}")
    found.errors.extend(_repeats(found.servings))
    return found


def _is_misspelt(obj: Object) -> bool:
    """Whether the kind is a typo for ModelServing. The cutoff excludes ModelServer, a real kind of upstream's."""
    kind = unicodedata.normalize("NFKC", obj["kind"][:100]).strip().lower()
    return bool(difflib.get_close_matches(kind, [MODEL_SERVING.kind.lower()], cutoff=0.9))


def _repeats(servings: list[Document]) -> Iterable[str]:
    first: dict[tuple[str, str], Document] = {}
    for document in servings:
        metadata = document.value.get("metadata")
        if isinstance(metadata, dict) and "name" in metadata:
            earlier = first.setdefault((str(metadata.get("namespace") or ""), str(metadata["name"])), document)
            if earlier is not document:
                yield (
                    f"{document.place('metadata.name')}: metadata.name: is already used at "
                    f"{earlier.place('metadata.name')}, and this one would overwrite it; rename one"
                )
