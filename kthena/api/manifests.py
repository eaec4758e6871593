"""A file of manifests: its ModelServings, and the other objects that plugins may read."""

from collections.abc import Iterable
from dataclasses import dataclass

from kthena.api.documents import Document, read_documents
from kthena.api.names import MODEL_SERVING
from kthena.api.problems import Problem, UserError
from kthena.k8s.objects import Object, without_nulls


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
            found.errors.append(f"{document.place('')}: kind: is required; this is not a Kubernetes object")
        elif value["kind"] == MODEL_SERVING.kind:
            found.servings.append(document)
        elif value["kind"].lower().removesuffix("s") == MODEL_SERVING.kind.lower():
            found.errors.append(f"{document.place('kind')}: kind: did you mean {MODEL_SERVING.kind!r}?")
        else:
            found.others.append(value)
    if not found.servings:
        raise UserError("\n".join(found.errors) or f"{source}: holds no {MODEL_SERVING.kind}")
    return found
