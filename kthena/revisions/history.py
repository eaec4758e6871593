"""A ModelServing's revisions, as a value. Each change gives a new history, which lists the writes that it needs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

from kthena.k8s.objects import Object
from kthena.plugins.chain_builder import ChainBuilder
from kthena.revisions.equality import same_revision
from kthena.revisions.stored import Revision, RevisionData

DEFAULT_LIMIT = 10


class Change(NamedTuple):
    revision: Revision
    patch: Object | None = None
    """`None` creates the revision."""


@dataclass(frozen=True)
class History:
    revisions: Mapping[str, Revision]
    """By label."""
    changes: tuple[Change, ...] = ()

    def data(self, label: str) -> RevisionData | None:
        revision = self.revisions.get(label)
        return revision.data if revision else None

    def adding(self, label: str, data: RevisionData, role_hashes: Mapping[str, str] | None = None) -> "History":
        revision = Revision(label, self._next_number(), data, role_hashes=role_hashes or {})
        return self.having(revision, Change(revision))

    def having(self, revision: Revision, *changes: Change) -> "History":
        return History({**self.revisions, revision.label: revision}, self.changes + changes)

    def with_newest(self, label: str) -> "History":
        """Going back to a revision gives it the next number, as in a StatefulSet."""
        revision = self.revisions[label]
        if all(other.number < revision.number for other in self.revisions.values() if other is not revision):
            return self
        number = self._next_number()
        return self.having(replace(revision, number=number), Change(revision, {"revision": number}))

    def matching(self, data: RevisionData, preferred: Collection[object], builder: ChainBuilder) -> str | None:
        """The label of a revision that means the same: a preferred one, or else the newest."""
        ranked = sorted(self.revisions.values(), key=lambda each: (each.label not in preferred, -each.number))
        return next((each.label for each in ranked if each.data and same_revision(each.data, data, builder)), None)

    def free_label(self, name: str, also_taken: Collection[str]) -> str:
        labels = (f"{name}-{collisions}" if collisions else name for collisions in count())
        return next(label for label in labels if label not in self.revisions and label not in also_taken)

    def surplus(self, in_use: Collection[str], limit: int | None) -> list[Revision]:
        """The oldest of those that nothing uses."""
        unused = [each for each in self.revisions.values() if each.label not in in_use and each.uid]
        unused.sort(key=lambda each: (each.number, each.created), reverse=True)
        return unused[DEFAULT_LIMIT if limit is None else limit :]

    def _next_number(self) -> int:
        return 1 + max((revision.number for revision in self.revisions.values()), default=0)
