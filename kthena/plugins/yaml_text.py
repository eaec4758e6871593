"""YAML that plugins find inside objects, such as a ConfigMap's value."""

from typing import Any

from kthena.api.problems import UserError
from kthena.manifests.documents import read_documents
from kthena.plugins.base import InvalidSpecError


def load_yaml(text: str, source: str) -> Any:
    """One document, read as manifests are and within their limits. A fault raises `InvalidSpecError` with its line."""
    try:
        documents = read_documents(text.encode(errors="replace"), source)
    except UserError as error:
        raise InvalidSpecError(str(error)) from None
    if errors := [error for document in documents for error in document.errors]:
        raise InvalidSpecError("; ".join(errors))
    if len(documents) > 1:
        raise InvalidSpecError(f"{source}: must hold one YAML document, not {len(documents)}")
    return documents[0].value if documents else None
