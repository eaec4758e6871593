"""What hooks may see of the cluster.

Every read is noted with the version that it saw. That tells the controller which changes concern a ModelServing,
and tells the planner when a remembered result is out of date.
"""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from kthena.api.problems import UserError
from kthena.k8s.kinds import CRD, Kind
from kthena.k8s.objects import Object, clone
from kthena.plugins.base import Plugin
from kthena.plugins.declarations import declarations
from kthena.plugins.stamps import stamp_of

ANY_SCHEMA: Object = {"x-kubernetes-preserve-unknown-fields": True}


class UnreadableError(UserError):
    """A hook asked for a kind that it did not declare, or that the controller cannot watch."""


class KindUnavailableError(UnreadableError):
    """The controller may not list the kind, or that list keeps failing."""


class Read(NamedTuple):
    """One object, the objects of a kind, or the kind's schema. `None` matches any namespace or name."""

    kind: Kind
    namespace: str | None = None
    name: str | None = None
    owned: bool = False
    schema: bool = False
    derived: bool = False
    """With `owned`: whatever has the ModelServing's name label, whoever owns it."""


class Source(Protocol):
    """The objects behind a `Cluster`: watch caches in the controller, the YAML stream offline."""

    @property
    def controller_namespace(self) -> str: ...

    def objects(self, read: Read) -> list[Object]:
        """Copies, which the caller may keep."""

    def schema(self, read: Read) -> Object | None:
        """The kind's OpenAPI schema, or `None` when it is not served."""

    def version(self, read: Read) -> object:
        """A value that changes whenever the read's answer does."""


Reads = dict[Read, object]


class Cluster:
    """Cached, read-only access, which makes no request.

    It shows every object of the kinds in the plugin's `reads`, and the ModelServing's own objects of those in its
    `derived` and of those that any plugin in the chain `writes`.
    """

    def __init__(
        self,
        source: Source,
        namespace: str,
        noted: Reads,
        plugin: Plugin | None = None,
        chain: Iterable[Plugin] = (),
    ) -> None:
        self._source, self._namespace, self._noted = source, namespace, noted
        self._plugin, self._chain = plugin, chain

    @property
    def controller_namespace(self) -> str:
        return self._source.controller_namespace

    def get(self, kind: Kind, name: str, namespace: str | None = None) -> Object | None:
        """One object, by default in the ModelServing's namespace."""
        return next(iter(self._source.objects(self._note(kind, namespace or self._namespace, name))), None)

    def list(self, kind: Kind, namespace: str | None = None) -> tuple[Object, ...]:
        """The objects in one namespace, by default the ModelServing's, sorted by name."""
        found = self._source.objects(self._note(kind, namespace or self._namespace))
        return tuple(sorted(found, key=lambda obj: obj["metadata"]["name"]))

    def serves(self, kind: Kind, field: str | None = None) -> bool:
        """Whether the cluster has this kind and, if given, a field of it such as `spec.subGroupPolicy`."""
        node = self._source.schema(self._note(kind, schema=True))
        for key in field.split(".") if field else ():
            if node is None:
                break
            keeps_unknown = node.get("x-kubernetes-preserve-unknown-fields")
            node = node.get("properties", {}).get(key, ANY_SCHEMA if keeps_unknown else None)
        return node is not None

    def is_applied(self, obj: Object) -> bool:
        """Whether the cluster has this companion as it was stamped, and is not deleting it.

        Hooks run before the writes of their pass. While this is false, the live status is about an older version.
        """
        what, identity = f"{obj['kind']} {obj['metadata']['name']!r}", (obj["apiVersion"], obj["kind"])
        writes = self._plugin.writes if self._plugin else ()
        kind = next((each for each in writes if (each.api_version, each.kind) == identity), None)
        if kind is None:
            raise UnreadableError(f"cannot tell whether {what} is applied: its kind is not in the plugin's `writes`")
        if stamp_of(obj) is None:
            raise UserError(f"cannot tell whether {what} is applied: pass it through kthena.stamp first")
        live = self.get(kind, obj["metadata"]["name"])
        return live is not None and "deletionTimestamp" not in live["metadata"] and stamp_of(live) == stamp_of(obj)

    def _note(self, kind: Kind, namespace: str | None = None, name: str | None = None, *, schema: bool = False) -> Read:
        plugin = self._plugin
        reads, writes = (plugin.reads, plugin.writes) if plugin else ((), ())
        derived = declarations(type(plugin)).derived if plugin else ()
        if not (kind in reads + writes + derived or (kind.namespaced and any(kind in p.writes for p in self._chain))):
            raise UnreadableError(
                f"cannot read {kind.resource}: declare the kind in the plugin's `reads`; on_pod_create reads nothing"
            )
        read = Read(kind, namespace if kind.namespaced else None, name, kind not in reads, schema, kind in derived)
        # The cluster may change during a plan. With the first version seen, the next plan finds that out.
        self._noted.setdefault(read, self._source.version(read))
        return read

    def _for_plugin(self, plugin: Plugin, chain: Iterable[Plugin]) -> "Cluster":
        return Cluster(self._source, self._namespace, self._noted, plugin, chain)


def schema_in(definition: Object, kind: Kind) -> Object | None:
    """The schema that a CRD serves for the kind's version."""
    for version in definition.get("spec", {}).get("versions", ()):
        if version.get("name") == kind.version and version.get("served"):
            schema: Object = version.get("schema", {}).get("openAPIV3Schema", ANY_SCHEMA)
            return schema
    return None


class StaticSource:
    """A fixed set of objects. A kind is served in full unless it is `absent` or its CRD is among the objects."""

    def __init__(
        self, objects: Iterable[Object] = (), absent: Iterable[Kind] = (), controller_namespace: str | None = None
    ) -> None:
        self._objects = [obj for obj in objects if isinstance(obj.get("metadata"), dict) and "name" in obj["metadata"]]
        self._absent = frozenset(absent)
        self.controller_namespace = controller_namespace or "kthena-system"

    def objects(self, read: Read) -> list[Object]:
        return [
            clone(obj)
            for obj in self._objects
            if (obj.get("apiVersion"), obj.get("kind")) == (read.kind.api_version, read.kind.kind)
            and read.name in (None, obj["metadata"]["name"])
            # kubectl puts an object with no namespace in the same one as the rest of its file.
            and read.namespace in (None, obj["metadata"].get("namespace", read.namespace))
        ]

    def schema(self, read: Read) -> Object | None:
        if read.kind in self._absent:
            return None
        definitions = self.objects(Read(CRD, name=read.kind.resource))
        return schema_in(definitions[0], read.kind) if definitions else ANY_SCHEMA

    def version(self, read: Read) -> object:
        return id(self)
