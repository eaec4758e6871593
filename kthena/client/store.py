"""A cache of one kind of object."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from enum import Enum, auto
from itertools import count
from typing import Generic, Protocol, TypeVar

from kthena.k8s.objects import Object


class View(Protocol):
    """What is kept of an object."""

    @property
    def name(self) -> str: ...
    @property
    def namespace(self) -> str: ...
    @property
    def uid(self) -> str: ...
    @property
    def resource_version(self) -> str: ...


V = TypeVar("V", bound=View)
_stamps = count()


class State(Enum):
    STARTING = auto()
    SYNCED = auto()
    ABSENT = auto()
    """The server does not serve the kind."""
    FAILING = auto()
    """It may not be listed, or its list keeps failing. What the store holds is out of date."""


class Store(Generic[V]):
    """Never goes back in time: it holds the server's state as of `version`."""

    def __init__(
        self, view: Callable[[Object], V], index: Callable[[V], Hashable] = lambda view: view.namespace
    ) -> None:
        self.view = view
        self._index = index
        self._views: dict[tuple[str, str], V] = {}
        self._indexed: dict[Hashable, dict[str, V]] = {}
        self.state = State.STARTING
        self.error = ""
        self.version = 0
        self.stamp = next(_stamps)
        """Changes whenever an object does. No two stores have the same."""
        self.on_change: Callable[[V | None, V | None], None] = lambda old, new: None
        self.on_state: Callable[[], None] = lambda: None

    def get(self, namespace: str, name: str) -> V | None:
        return self._views.get((namespace, name))

    def unchanged(self, obj: Object) -> V | None:
        """The view of this very version, if it is here."""
        view = self.get(obj["metadata"].get("namespace", ""), obj["metadata"]["name"])
        return view if view and view.resource_version == obj["metadata"]["resourceVersion"] else None

    def all(self) -> list[V]:
        return list(self._views.values())

    def indexed(self, key: Hashable) -> Mapping[str, V]:
        return self._indexed.get(key, {})

    def apply(self, event: Object) -> None:
        """Takes in one watch event."""
        metadata = event["object"]["metadata"]
        self.version = int(metadata["resourceVersion"])
        if event["type"] != "BOOKMARK":
            view = None if event["type"] == "DELETED" else self.view(event["object"])
            self._set((metadata.get("namespace", ""), metadata["name"]), view)

    def replace(self, views: Iterable[V], version: int, state: State = State.SYNCED, error: str = "") -> None:
        """Takes in a whole list at once, which also shows the deletions that were missed."""
        fresh = {(view.namespace, view.name): view for view in views}
        self.version = version
        for key in self._views.keys() - fresh.keys():
            self._set(key, None)
        for key, view in fresh.items():
            if (old := self._views.get(key)) is None or old.resource_version != view.resource_version:
                self._set(key, view)
        self.set_state(state, error)

    def set_state(self, state: State, error: str = "") -> None:
        changed, self.error, self.state = state is not self.state, error, state
        if changed:
            self.on_state()

    def _set(self, key: tuple[str, str], view: V | None) -> None:
        # In this order, so that a reader on another thread never misses an object that is only being changed.
        old = self._views.get(key)
        if view is None:
            self._views.pop(key, None)
        else:
            self._views[key] = view
            self._indexed.setdefault(self._index(view), {})[view.name] = view
        if old is not None and (view is None or self._index(view) != self._index(old)):
            bucket = self._indexed[self._index(old)]
            del bucket[old.name]
            if not bucket:
                del self._indexed[self._index(old)]
        self.stamp = next(_stamps)
        self.on_change(old, view)
