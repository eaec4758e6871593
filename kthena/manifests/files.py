"""Files of manifests: their ModelServings, and the other objects that plugins may read."""

import difflib
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain

from kthena.api.names import MODEL_SERVING
from kthena.api.problems import Problem, UserError
from kthena.k8s.objects import Object, without_nulls
from kthena.manifests.documents import Document, read_documents


@dataclass(frozen=True)
class Manifests:
    servings: list[Document]
    others: list[Object]
    errors: list[str]
    sources: list[str] = field(default_factory=list)
    """The files, in the order that they were read."""

    def located(self, document: Document, problems: Iterable[Problem]) -> list[str]:
        return [f"{document.place(problem.path)}: {problem}" for problem in problems]

    def in_order(self, errors: Iterable[str]) -> list[str]:
        """Each once, by file and then by line."""

        def position(error: str) -> tuple[int, int]:
            for index, source in enumerate(self.sources):
                if error.startswith(f"{source}:"):
                    line = error[len(source) + 1 :].partition(":")[0]
                    return index, int(line) if line.isdecimal() else 0
            return 0, 0

        return sorted(dict.fromkeys(errors), key=position)

    def require_serving(self, what: str) -> None:
        if not self.servings:
            kinds = ", ".join(sorted({repr(other["kind"]) for other in self.others}))
            kind = MODEL_SERVING.kind
            summary = f"holds no {kind}, only {kinds}" if kinds else f"is empty; expected a {kind}"
            raise UserError("\n".join(self.errors) or f"{what}: {summary}")


def read_manifests(data: bytes, source: str) -> Manifests:
    found = gather({source: read_documents(data, source)})
    found.require_serving(source)
    return found


def gather(files: Mapping[str, Iterable[Document]], namespace: str | None = None) -> Manifests:
    """The files as one stream. Objects that name no namespace get `namespace`, if there is one."""
    found = Manifests([], [], [], list(files))
    for document in chain.from_iterable(files.values()):
        found.errors.extend(document.errors)
        value = document.value = without_nulls(document.value)
        if not isinstance(value, dict) or not isinstance(value.get("kind"), str):
            found.errors.append(f"{document.place('kind')}: kind: is required; this is not a Kubernetes object")
            continue
        if namespace and isinstance(metadata := value.get("metadata"), dict) and metadata.get("namespace", "") == "":
            metadata["namespace"] = namespace
        if value["kind"] == MODEL_SERVING.kind:
            found.servings.append(document)
        elif is_misspelt(value, MODEL_SERVING.kind):
            found.errors.append(f"{document.place('kind')}: kind: did you mean {MODEL_SERVING.kind!r}?")
            value["kind"] = MODEL_SERVING.kind
            found.servings.append(document)
        else:
            found.others.append(value)
    found.errors.extend(_repeats(found.servings))
    return found


def is_misspelt(obj: Object, meant: str) -> bool:
    """Whether its kind is a typo for that one. The cutoff tells ModelServing from upstream's ModelServer."""
    kind = unicodedata.normalize("NFKC", obj["kind"][:100]).strip().lower()
    return bool(difflib.get_close_matches(kind, [meant.lower()], cutoff=0.9))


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
