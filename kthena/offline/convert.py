"""Turns the documents of other kinds into ModelServings, and points the rest at those."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

from kthena.api.names import MODEL_SERVING
from kthena.api.problems import Problem
from kthena.k8s.objects import Object
from kthena.manifests.documents import Document
from kthena.manifests.files import is_misspelt
from kthena.plugins.instance import HookError
from kthena.plugins.translation import Translation
from kthena.plugins.translator import BadSourceError, Translator, in_source, manifest

# `kubectl get` prints them. With the first, an apply fails once the object has changed, and with the second always
# if it is on the server's side.
_SERVERS_OWN = ("resourceVersion", "managedFields")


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
        elif kind := next((each.kind for each in translators if is_misspelt(obj, each.kind.kind)), None):
            result.errors += _located(document, [Problem("kind", f"did you mean {kind.kind!r}?")])
    result.errors += _clashes(documents, made)
    if result.errors:
        return result
    for document in documents:
        translation = made.get(id(document))
        obj = manifest(document.value, translation) if translation else _appliable(document.value)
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
    try:
        if isinstance(_metadata(document.value).get("name"), str):
            return translator.translate(document.value)
        problems = [Problem("metadata.name", "is required")]
    except BadSourceError as error:
        problems = error.problems
    except HookError as error:
        problems = [Problem("", str(error))]
    result.errors += _located(document, problems)
    return None


def _clashes(documents: Sequence[Document], made: Collection[int]) -> Iterator[str]:
    first: dict[tuple[str, str], Document] = {}
    for document in documents:
        obj = document.value
        if (id(document) in made or obj.get("kind") == MODEL_SERVING.kind) and (name := _metadata(obj).get("name")):
            earlier = first.setdefault((_namespace(obj), str(name)), document)
            if earlier is not document:
                why = f"is already used at {earlier.place('metadata.name')}, and one would overwrite the other"
                yield from _located(document, [Problem("metadata.name", why)])


def _appliable(obj: Object) -> Object:
    metadata = {key: value for key, value in _metadata(obj).items() if key not in _SERVERS_OWN}
    return obj | {"metadata": metadata} if metadata else obj


def _near(names: dict[tuple[str, str], set[str]], translator: Translator, obj: Object) -> set[str]:
    """The converted objects that this one can mean. One with no namespace may be applied to any."""
    own, resource = _namespace(obj), translator.kind.resource
    near = (found for key, found in names.items() if key[0] == resource and (own == key[1] or "" in (own, key[1])))
    return set[str]().union(*near)


def _namespace(obj: Object) -> str:
    return str(_metadata(obj).get("namespace") or "")


def _metadata(obj: Object) -> Object:
    metadata = obj.get("metadata")
    return metadata if isinstance(metadata, dict) else {}


def _located(document: Document, problems: Sequence[Problem]) -> list[str]:
    # One template may stand for both the entry pod and the workers.
    return list(dict.fromkeys(f"{document.place(each.path)}: {each}" for each in problems))
