"""Which ModelServing of the old files each one of the new files is: the one with its namespace and name."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from kthena.api.problems import UserError
from kthena.manifests.documents import Document
from kthena.manifests.files import Manifests


class Pair(NamedTuple):
    namespace: str
    name: str
    old: Document | None
    new: Document | None


def pairs(before: Manifests, after: Manifests) -> list[Pair]:
    """The old ones in their order, then those that are added. Each document gets its pair's namespace."""
    by_name = defaultdict[str, tuple[dict[str, Document], dict[str, Document]]](lambda: ({}, {}))
    for side, manifests in enumerate((before, after)):
        for document in manifests.servings:
            metadata = document.value["metadata"]
            by_name[metadata["name"]][side][metadata.get("namespace") or ""] = document
    found = [pair for name, sides in by_name.items() for pair in _of_name(name, *sides)]
    for pair in found:
        for document in filter(None, (pair.old, pair.new)):
            document.value["metadata"]["namespace"] = pair.namespace
    order = {id(document): index for index, document in enumerate([*before.servings, *after.servings])}
    return sorted(found, key=lambda pair: order[id(pair.old or pair.new)])


def _of_name(name: str, old: dict[str, Document], new: dict[str, Document]) -> Iterator[Pair]:
    # `kubectl get` names the namespace, and a file often leaves it to the context.
    unplaced = [side for side in (old, new) if "" in side]
    if unplaced:
        own = unplaced[0]
        candidates = (old.keys() | new.keys()) - own.keys() if len(unplaced) == 1 else set()
        namespace = min(candidates, default="default")
        if len(candidates) > 1 or any(namespace in side for side in unplaced):
            raise UserError(
                f"{own[''].place('metadata')}: metadata.namespace: is needed to tell which {name} this is; "
                "write it, or give --namespace"
            )
        for side in unplaced:
            side[namespace] = side.pop("")
    return (Pair(namespace, name, old.get(namespace), new.get(namespace)) for namespace in old | new)
