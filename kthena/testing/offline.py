"""Renders a manifest through its chain with the controller's own code, and checks what plugins promise."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kthena.api.documents import Document
from kthena.api.manifests import Manifests, read_manifests
from kthena.api.pod_schema import pod_spec_problems
from kthena.api.problems import UserError
from kthena.k8s.kinds import Kind
from kthena.k8s.objects import Object, clone, differences, format_path
from kthena.plan import preview
from kthena.plugins.base import Plugin
from kthena.plugins.cluster import StaticSource
from kthena.plugins.operator import OperatorChoices
from kthena.plugins.registry import Registry

Manifest = Object | str | os.PathLike[str]
Plugins = Mapping[str, type[Plugin]]
_LABEL_VALUE = re.compile(r"([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?")


class Rejected(AssertionError):
    """The controller would refuse the manifest, or a hook failed. The message is the one that a user would see."""


@dataclass(frozen=True)
class Rendered:
    """What exists once the ModelServing has come up."""

    objects: list[Object]
    status: Object

    @property
    def pods(self) -> list[Object]:
        return self.of_kind("Pod")

    def of_kind(self, kind: str) -> list[Object]:
        return [obj for obj in self.objects if obj["kind"] == kind]

    def get(self, kind: str, name: str) -> Object:
        found = {obj["metadata"]["name"]: obj for obj in self.of_kind(kind)}
        if name not in found:
            raise AssertionError(f"no {kind} {name!r} was rendered, only: {', '.join(found) or 'none'}")
        return found[name]


def render(
    manifest: Manifest,
    plugins: Plugins | None = None,
    *,
    objects: Iterable[Object] = (),
    absent: Iterable[Kind] = (),
    settings: Mapping[str, Any] | None = None,
) -> Rendered:
    """Brings a ModelServing up in memory. Raises `Rejected`. Hooks that do I/O are taken to succeed, and not called.

    `manifest` is a dict, YAML text or a path. `plugins` adds classes that are not installed. `objects` are there for
    hooks to read, `absent` kinds are not served, and `settings` is what a `--plugin-settings` file would hold.
    """
    try:
        choices = {name: OperatorChoices.model_validate(choice) for name, choice in (settings or {}).items()}
        registry, manifests, absent = Registry(plugins, choices=choices), _read(manifest), tuple(absent)
        document, others = manifests.servings[0], [*manifests.others, *objects]
        problems = preview.check(document.value, registry, StaticSource(others, absent))
        if errors := [*manifests.errors, *manifests.located(document, problems)]:
            raise UserError("\n".join(errors))
        rehearsal = preview.rehearse(document.value, registry, others, absent)
    except UserError as error:
        raise Rejected(str(error)) from error
    return Rendered(preview.rendered_objects(rehearsal), rehearsal.serving["status"])


def _read(manifest: Manifest) -> Manifests:
    if isinstance(manifest, dict):
        return Manifests([Document("manifest", clone(manifest))], [], [])
    if isinstance(manifest, str) and "\n" in manifest:
        return read_manifests(manifest.encode(), "manifest")
    return read_manifests(Path(manifest).read_bytes(), str(manifest))


def check_contract(
    manifest: Manifest,
    plugins: Plugins | None = None,
    *,
    objects: Iterable[Object] = (),
    absent: Iterable[Kind] = (),
    settings: Mapping[str, Any] | None = None,
) -> Rendered:
    """Renders as `render` does, and asserts that the chain is deterministic, keeps identity and yields valid pods."""
    objects, absent = list(objects), list(absent)
    first, second = (render(manifest, plugins, objects=objects, absent=absent, settings=settings) for _ in range(2))
    faults = [
        f"not deterministic: {one['kind']} {one['metadata']['name']} {format_path(path)} was {old!r}, then {new!r}"
        for one, other in zip(first.objects, second.objects, strict=False)
        for path, old, new in differences(one, other)
    ]
    if len(first.objects) != len(second.objects):
        faults.append(f"not deterministic: {len(first.objects)} objects, then {len(second.objects)}")
    if not first.pods:
        faults.append("the manifest makes no pod, so nothing was checked")
    faults += [f"invalid pod {pod['metadata']['name']}: {fault}" for pod in first.pods for fault in _pod_faults(pod)]
    if faults:
        raise AssertionError("\n".join(faults[:20]))
    return first


def _pod_faults(pod: Object) -> Iterator[str]:
    spec, metadata = pod["spec"], pod["metadata"]
    mistyped = pod_spec_problems(spec, ("spec",))
    yield from map(str, mistyped)
    for key, value in metadata["labels"].items():
        if not (isinstance(value, str) and _LABEL_VALUE.fullmatch(value)):
            yield f"metadata.labels.{key}: {value!r} is not a label value"
    for key, value in metadata.get("annotations", {}).items():
        if not isinstance(value, str):
            yield f"metadata.annotations.{key}: must be a string"
    if mistyped:
        return
    containers = [*spec.get("initContainers", ()), *spec["containers"]]
    volumes = [volume.get("name") for volume in spec.get("volumes", ())]
    yield from _repeats("volume", volumes)
    yield from _repeats("container", [container.get("name") for container in containers])
    for container in containers:
        mounts = container.get("volumeMounts", ())
        yield from _repeats("mount path", [mount.get("mountPath") for mount in mounts])
        yield from (f"a container has no {key}" for key in ("name", "image") if not container.get(key))
        yield from (
            f"the volume {mount.get('name')!r} is mounted but not defined"
            for mount in mounts
            if mount.get("name") not in volumes
        )


def _repeats(what: str, names: list[Any]) -> Iterator[str]:
    return (f"the {what} {name!r} is used twice" for name in dict.fromkeys(names) if names.count(name) > 1)
