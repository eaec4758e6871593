"""What hooks are told. Each context has everything that the one above it has."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from kthena.api.models import ModelServing, PluginEntry, PluginScope, Role
from kthena.plugins.base import Plugin
from kthena.plugins.cluster import Cluster
from kthena.plugins.roles import RoleState
from kthena.plugins.routing import Picker, Route

_P = TypeVar("_P", bound=Plugin)


class Peers(Mapping[str, Plugin]):
    """A chain's plugins by name, which can also answer what one plugin asks about the others."""

    @abstractmethod
    def routes(self, ctx: "Context") -> tuple[Route, ...]: ...

    @abstractmethod
    def picker(self, ctx: "Context") -> Picker | None: ...

    @abstractmethod
    def entries(self) -> tuple[tuple[Plugin, PluginScope], ...]: ...


@dataclass(frozen=True, kw_only=True)
class Context:
    model_serving: ModelServing
    """The live ModelServing. From group level down, its roles and scheduler are those of the unit's own revision."""
    cluster: Cluster
    plugins: Mapping[str, Plugin]
    """The plugins in the chain, by name. Of a name that is listed twice, the first."""
    scope: PluginScope
    """The scope that this plugin is listed with."""

    def entries(self, plugin: type[_P]) -> tuple[tuple[_P, PluginScope], ...]:
        """Each different entry of that class in the chain, with its scope. There are none in `expand_chain`."""
        entries = self.plugins.entries() if isinstance(self.plugins, Peers) else ()
        return tuple((each, scope) for each, scope in entries if isinstance(each, plugin))

    def routes(self) -> tuple[Route, ...]:
        """The answers to `describe_route`, in chain order. There are none in `expand_chain`."""
        return self.plugins.routes(self) if isinstance(self.plugins, Peers) else ()

    def picker(self) -> Picker | None:
        """The first answer to `describe_picker`. There is none in `expand_chain`."""
        return self.plugins.picker(self) if isinstance(self.plugins, Peers) else None


@dataclass(frozen=True, kw_only=True)
class GroupState:
    """One group, as it stands."""

    name: str
    index: int
    revision: str
    """What its entry pods carry in `Label.SERVING_REVISION`. Their `Label.REVISION` may be an older, equal one."""
    size: int
    """The number of pods that it has when whole."""
    available: bool
    """Every role has all its replicas, with their pods ready and their ready hooks passed."""
    can_serve: bool = False
    """Every role that it needs has one such replica. A group that is growing is not available, but it can serve."""
    serving: bool
    """Every role that it needs has such a replica that is not draining, so it should get requests."""
    draining: bool
    """It is leaving traffic, and is deleted when its drain is over."""
    terminating: bool
    """Its pods are being deleted. They may still hold their nodes' resources."""
    leaving: bool
    """It is terminating for good, not to be rebuilt."""
    protected: bool
    """The partition keeps it on its revision."""
    cause: str | None = None
    """Why it is not available, where a pod says: `Unschedulable: pod llm-0-decode-0-0: ...`."""

    def __post_init__(self) -> None:
        # For callers that build one without `can_serve`.
        object.__setattr__(self, "can_serve", self.can_serve or self.available)


@dataclass(frozen=True, kw_only=True)
class ServingContext(Context):
    groups: tuple[GroupState, ...]
    """In ordinal order."""
    revisions: Mapping[str, Context]
    """For each revision in `groups` that can be read, the context with that revision's own roles and chain."""
    update_revision: str
    """The revision of the live spec. Empty while that is invalid and none was stored before."""
    steered: bool
    """A plugin in the chain steers rollouts, so routes should weigh traffic by revision."""
    stopped: bool
    """The ModelServing has the stop annotation."""
    roles: Mapping[str, RoleState] = field(default_factory=dict)
    """For each role in the spec."""
    stored_plugins: Mapping[str, Sequence[PluginEntry]] = field(default_factory=dict)
    """For each of `revisions`, the expanded `spec.plugins` as it was when that revision was made."""


@dataclass(frozen=True, kw_only=True)
class GroupContext(Context):
    group_name: str
    group_index: int
    revision: str


@dataclass(frozen=True, kw_only=True)
class RoleContext(GroupContext):
    """One role replica: an entry pod and its workers."""

    role: Role
    role_id: str

    @property
    def role_name(self) -> str:
        return self.role.name


@dataclass(frozen=True, kw_only=True)
class PodContext(RoleContext):
    worker_index: int
    """0 for the entry pod."""

    @property
    def is_entry(self) -> bool:
        return self.worker_index == 0
