"""What a plugin is made of."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeAlias, TypeVar

import pluggy
from pydantic import BaseModel, BeforeValidator, ConfigDict, PrivateAttr, WithJsonSchema
from pydantic.alias_generators import to_camel

from kthena.k8s.kinds import Kind
from kthena.k8s.quantity import format_quantity, parse_quantity

PROJECT = "kthena"
hookimpl = pluggy.HookimplMarker(PROJECT)

_T = TypeVar("_T")
_LIVE = "kthena.Live"

Live: TypeAlias = Annotated[_T, _LIVE]
"""Marks a top-level config field as no part of a revision: editing it replaces no pod."""


def _canonical_quantity(value: object) -> str:
    return format_quantity(parse_quantity(value))


Quantity: TypeAlias = Annotated[
    str, BeforeValidator(_canonical_quantity), WithJsonSchema({"type": ["string", "number"], "format": "quantity"})
]
"""A config field such as `8Gi`. It is held in one spelling, so `1024Mi` and `1Gi` are the same revision."""


class InvalidSpecError(Exception):
    """Raised by a hook when the ModelServing is at fault. The message, shown as it is, says what to change."""


@dataclass(frozen=True)
class Grant:
    """A right that a plugin passes on in a Role or a binding. Kubernetes lets the controller give only what it has."""

    group: str
    resource: str
    verbs: tuple[str, ...]
    names: tuple[str, ...] = ()
    cluster_wide: bool = False
    """Held only when the operator has set `allowClusterScoped` for the plugin."""


class ConfigModel(BaseModel):
    """The base for nested config and for settings: frozen, camelCase in YAML, and no unknown keys."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=to_camel,
        validate_by_name=True,
        use_attribute_docstrings=True,
        protected_namespaces=(),
    )


class Plugin(ConfigModel):
    """A plugin. Its fields are its `config`, and its `@hookimpl` methods are its behaviour.

    A nested class named `Settings`, based on `ConfigModel`, holds what only the operator may decide.
    """

    # Names added since the first release have no value here, or pydantic would make it the default of an older
    # plugin's field of that name. `declarations` has their defaults.
    reads: ClassVar[tuple[Kind, ...]] = ()
    """Kinds of other people's objects that hooks read through `ctx.cluster`."""
    derived: ClassVar[tuple[Kind, ...]]
    """Kinds that other controllers make from companions, with their labels, as EndpointSlices from a Service.
    `ctx.cluster` shows those that carry the ModelServing's name label, and no others are cached."""
    writes: ClassVar[tuple[Kind, ...]] = ()
    """Kinds of the objects that hooks return. `ctx.cluster` shows the ModelServing's own objects of these kinds."""
    replaceable: ClassVar[tuple[Kind, ...]]
    """Kinds in `writes` whose objects may be deleted and made again when an immutable field has to change."""
    crds: ClassVar[tuple[dict[str, Any], ...]]
    """CustomResourceDefinitions of kinds in `writes` that are its own. They are installed with the controller. Give
    them no status subresource: a companion of such a kind is written with its `status`."""
    translates: ClassVar[Kind]
    """The kind that `translate` turns into ModelServings. The controller gets rights to it only with `--translate`."""
    grants: ClassVar[tuple[Grant, ...]] = ()
    """Rights that its companions hand to others. The controller's own RBAC includes them."""
    routes_traffic: ClassVar[bool] = False
    """Asks the core to keep `Label.SERVING` on the pods that should get requests, and to drain them."""
    listed_once: ClassVar[bool | str]
    """Refuses a second, different entry for this plugin. Here and below, text in place of `True` tells the user why."""
    takes_no_scope: ClassVar[bool | str]
    """Refuses an entry that sets `scope.roles` or `scope.target`."""
    takes_no_roles: ClassVar[bool | str]
    """Refuses an entry that sets `scope.roles`."""
    takes_no_target: ClassVar[bool | str]
    """Refuses an entry whose `scope.target` is not `All`."""

    _settings: Any = PrivateAttr(default=None)

    @property
    def settings(self) -> Any:
        """The operator's settings: an instance of this plugin's `Settings` class."""
        return self._settings if self._settings is not None else settings_model(type(self))()

    if TYPE_CHECKING:

        def drain_limit(self) -> float:
            """For how many seconds `on_pod_drain` may hold a pod, retries included: 60 unless it is defined."""

    # A name may be listed twice with equal config, and pluggy must still tell the two apart.
    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)


def settings_model(plugin: type[Plugin]) -> type[BaseModel]:
    model: type[BaseModel] = getattr(plugin, "Settings", ConfigModel)
    return model


def live_fields(plugin: type[Plugin]) -> dict[str, str]:
    """The fields typed `Live`, each with its key in YAML."""
    return {
        name: field.alias or name
        for name, field in plugin.model_fields.items()
        # `Live[int] | None` keeps the mark inside the union.
        if _LIVE in field.metadata
        or any(_LIVE in getattr(part, "__metadata__", ()) for part in getattr(field.annotation, "__args__", ()))
    }
