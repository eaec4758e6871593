"""Turns the documents of other kinds into ModelServings, and points the rest at those."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from kthena.api.problems import Problem
from kthena.k8s.objects import Object
from kthena.manifests.documents import Document
from kthena.plugins.instance import HookError
from kthena.plugins.translation import Translation
from kthena.plugins.translator import BadSourceError, Translator, in_source, manifest


@dataclass
class Conversion:
    objects: list[Object] = field(default_factory=list)
    """In the order of the input."""
    models: list[Object] = field(default_factory=list)
    """Those of them that are new."""
    notes: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


def convert(
    documents: Sequence[Document], translators: Sequence[Translator], check: Callable[[Object], list[Problem]]
) -> Conversion:
    """`check` gives a ModelServing's problems."""
    result, names = Conversion(), defaultdict[tuple[str, str], set[str]](set)
    made: dict[int, Translation] = {}
    for document in documents:
        obj = document.value
        if translator := next((each for each in translators if each.takes(obj)), None):
            if translation := _translate(translator, document, result):
                made[id(document)] = translation
                names[translator.kind.resource, _namespace(obj)].add(obj["metadata"]["name"])
        elif kind := next((each.kind for each in translators if each.kind.kind == obj.get("kind")), None):
            result.errors += _located(document, [Problem("apiVersion", f"must be {kind.api_version}")])
    if result.errors:
        return result
    for document in documents:
        translation = made.get(id(document))
        obj = manifest(document.value, translation) if translation else document.value
        redirected = translators if made else ()
        notes = [note for each in redirected for note in each.redirect(obj, _near(names, each, obj))]
        result.objects.append(obj)
        if translation:
            result.models.append(obj)
            problems = check(obj)
            result.errors += _located(document, [in_source(each, translation) for each in problems if not each.warning])
            notes += [each for each in problems if each.warning]
            notes = [*translation.left_out, *(in_source(each, translation) for each in notes)]
        result.notes += _located(document, notes)
    return result


def _translate(translator: Translator, document: Document, result: Conversion) -> Translation | None:
    metadata = document.value.get("metadata")
    try:
        if isinstance(metadata, dict) and isinstance(metadata.get("name"), str):
            return translator.translate(document.value)
        problems = [Problem("metadata.name", "is required")]
    except BadSourceError as error:
        problems = error.problems
    except HookError as error:
        problems = [Problem("", str(error))]
    result.errors += _located(document, problems)
    return None


def _near(names: dict[tuple[str, str], set[str]], translator: Translator, obj: Object) -> set[str]:
    """The converted objects that this one can mean. One with no namespace may be applied to any."""
    own, resource = _namespace(obj), translator.kind.resource
    near = (found for key, found in names.items() if key[0] == resource and (own == key[1] or "" in (own, key[1])))
    return set[str]().union(*near)


def _namespace(obj: Object) -> str:
    metadata = obj.get("metadata")
    return str(metadata.get("namespace") or "") if isinstance(metadata, dict) else ""


def _located(document: Document, problems: Sequence[Problem]) -> list[str]:
    # One template may stand for both the entry pod and the workers.
    return list(dict.fromkeys(f"{document.place(each.path)}: {each}" for each in problems))
