"""Points selectors and autoscalers at the ModelServings that take the LeaderWorkerSets' place."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from kthena import MODEL_SERVING, Label, Problem
from plugins_builtin.leaderworkerset.api import LEADER_WORKER_SET, NAME, PREFIX
from plugins_builtin.leaderworkerset.pods import CARRIED

_OWN_NAME = "metadata.labels['{}']"
# Their selectors are for Services, whose labels stay as they are.
_SELECT_SERVICES = ("ServiceMonitor",)
# Labels that the operator and its StatefulSets put on pods. In Prometheus's spelling, only the name is looked for.
_ABSENT = re.compile(
    re.escape(PREFIX)
    + rf"(?!(?:name|{'|'.join(CARRIED)})(?![\w-]))[\w-]+"
    + r"|statefulset\.kubernetes\.io/pod-name|apps\.kubernetes\.io/pod-index"
    + r"|(?<=pod_label_)leaderworkerset_sigs_k8s_io_name"
)
# A number or a variable.
_INDEX = r"-(?:\d+|\$[({]?\w+[)}]?)"


def redirect(obj: dict[str, Any], names: Collection[str]) -> Iterator[Problem]:
    # In a list, since what is looked up in it may be unhashable.
    sources = sorted(names)
    metadata = obj["metadata"] if isinstance(obj.get("metadata"), dict) else {}
    is_converted = obj.get("kind") == MODEL_SERVING.kind and metadata.get("name") in sources
    owners = (owner for _, owner in _mappings(metadata.get("ownerReferences"), ""))
    if any(each.get("kind") == LEADER_WORKER_SET.kind and each.get("name") in sources for each in owners):
        yield Problem("metadata.ownerReferences", "is the LeaderWorkerSet's, so it is left as it is and goes with that")
        return
    if obj.get("kind") in _SELECT_SERVICES:
        return
    # The labels of a document itself select nothing.
    body = {key: value for key, value in obj.items() if key not in ("metadata", "status")}
    for path, node in list(_mappings(body, "")):
        if _rewrite(path, node, sources, is_converted=is_converted):
            yield Problem(path, "now refers to the ModelServing")
        elif node.get("kind") == LEADER_WORKER_SET.kind and path:
            yield Problem(path, "refers to a LeaderWorkerSet, and is left as it is")
    for path, text in texts_in(body, ""):
        if NAME in text:
            yield Problem(path, f"is left as it is, and converted pods have {Label.NAME} in place of {NAME}")
        elif not is_converted and (why := lost_in(text, sources)):
            yield Problem(path, why)


def lost_in(text: str, names: Collection[str]) -> str | None:
    """What the text takes for granted of the operator's pods, and ours lack."""
    for name in (re.escape(each) for each in names if each in text):
        if found := re.search(rf"(?<![\w-]){name}{_INDEX}(?:{_INDEX})?\.{name}(?!\w)", text):
            return f"{found[0]} will not resolve; only the leader has a name, which its pods have as LWS_LEADER_ADDRESS"
    return f"{found[0]} is not carried over" if (found := _ABSENT.search(text)) else None


def _rewrite(path: str, node: dict[str, Any], names: list[str], *, is_converted: bool) -> bool:
    if path.lower().endswith(("selector", "matchlabels")) and node.get(NAME) in names:
        renamed = {Label.NAME if key == NAME else key: value for key, value in node.items()}
        node.clear()
        node.update(renamed)
    elif node.get("key") == NAME and isinstance(values := node.get("values"), list) and values:
        if not all(each in names for each in values):
            return False
        node["key"] = Label.NAME
    elif path.endswith(("scaleTargetRef", "targetRef")) and node.get("kind") == LEADER_WORKER_SET.kind:
        if node.get("name") not in names:
            return False
        node.update(apiVersion=MODEL_SERVING.api_version, kind=MODEL_SERVING.kind)
    elif is_converted and node.get("fieldPath") == _OWN_NAME.format(NAME):
        node["fieldPath"] = _OWN_NAME.format(Label.NAME)
    elif is_converted and isinstance(keys := node.get("matchLabelKeys"), list) and NAME in keys:
        keys[keys.index(NAME)] = Label.NAME
    else:
        return False
    return True


def _children(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        yield from ((f"{path}.{key}" if path else str(key), child) for key, child in value.items())
    elif isinstance(value, list):
        yield from ((f"{path}[{index}]", child) for index, child in enumerate(value))


def _mappings(value: Any, path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(value, dict):
        yield path, value
    for place, child in _children(value, path):
        yield from _mappings(child, place)


def texts_in(value: Any, path: str) -> Iterator[tuple[str, str]]:
    """Each string with its path, and each key with its mapping's."""
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, dict):
        yield from ((path, str(key)) for key in value)
    for place, child in _children(value, path):
        yield from texts_in(child, place)
