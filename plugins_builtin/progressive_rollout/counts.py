"""The arithmetic of a stage: from the groups as they stand, the counts to ask for now.

Nothing here remembers which half of a stage is under way. So when a new group fails while an old one drains, the
old one is simply asked for again.
"""

from collections import Counter
from collections.abc import Sequence

from kthena import GroupState

_NO_ROOM = "Unschedulable"


class Fleet:
    """The unprotected groups, on their way to the revision `goal`."""

    def __init__(
        self,
        groups: Sequence[GroupState],
        goal: str,
        *,
        replicas: int,
        step_percent: int,
        grows_first: bool,
        newest_first: Sequence[str],
        stable: str | None,
    ) -> None:
        steered = [group for group in groups if not group.protected]
        age = {revision: position for position, revision in enumerate(newest_first)}
        self.goal, self.replicas, self.stable, self.grows_first = goal, replicas, stable, grows_first
        self.step = max(1, replicas * step_percent // 100)
        self.leaving = [group for group in steered if group.leaving]
        self.new = [group for group in steered if group.revision == goal and not group.leaving]
        # In the order in which they go.
        self.old = sorted(
            (group for group in steered if group.revision != goal and not group.leaving),
            key=lambda group: (group.can_serve, not group.cause, not group.draining, age.get(group.revision, len(age))),
        )
        others = [group for group in groups if not group.leaving and (group.protected or group.revision != goal)]
        self._others_are_short = any(group.can_serve and not group.available for group in others)
        self._all_are_short = not any(group.available for group in groups)
        self.available = sum(map(self._is_up, self.new))
        self.protected_down = [group for group in groups if group.protected and not group.can_serve]

    def _is_up(self, group: GroupState) -> bool:
        """Going forward, only an available group counts. In a rollback, so does one that serves but cannot grow."""
        cannot_grow = group.cause is not None or self._all_are_short
        return group.available or (self.returning and group.can_serve and cannot_grow)

    def waits_for_scale_up(self, size: int) -> bool:
        """The new groups serve, and lack only replicas that the others lack too, or that were added since they had
        `size` pods."""
        blameless = all(group.can_serve and (group.cause or _NO_ROOM).startswith(_NO_ROOM) for group in self.new)
        return bool(self.new) and blameless and (self._others_are_short or any(each.size > size for each in self.new))

    @property
    def returning(self) -> bool:
        """The goal is known to be good, and the rest is being given up."""
        return self.goal == self.stable

    @property
    def is_empty(self) -> bool:
        return not (self.new or self.old)

    @property
    def has_broken_old(self) -> bool:
        """Waiting for room is not being broken: after a night at zero, the nodes may have to come back too."""
        return not all(group.can_serve or (group.cause or _NO_ROOM).startswith(_NO_ROOM) for group in self.old)

    def next_target(self) -> int:
        return min(self.replicas, max(len(self.new), self.available + self.step))

    def scaled(self, target: int, out_of: int) -> int:
        """A stage's target for the present replicas."""
        share = max(1, target * self.replicas // out_of)
        if self.returning or self.stable is None:
            # No other revision may grow. And on the way back, what does not serve is replaced all at once.
            share = max(share, self.replicas - sum(group.can_serve or not self.returning for group in self.old))
        return min(self.replicas, share)

    def has_reached(self, target: int) -> bool:
        return self.available >= target and len(self.old) <= self.replicas - target and not self.leaving

    def toward(self, target: int, *, cleared: bool = True, standby: bool = False) -> dict[str, int]:
        if standby and self.grows_first and target == self.replicas:
            return self._counts(target, self.replicas)
        if not self.grows_first:
            covered = self.available + self.step
        elif self.available >= target and cleared:
            covered = target
        else:
            covered = min(self.available, max(0, target - self.step))
        # The floor is on all the ready groups, so a protected one that is down uses the same allowance.
        covered -= len(self.protected_down)
        # A broken group serves nobody, and may hold the very GPUs that its replacement needs.
        useful = sum(group.can_serve or not (group.cause or self.returning) for group in self.old)
        return self._counts(target, max(self.replicas - target, min(useful, self.replicas - covered)))

    def halted(self, target: int, *, scaled_down: bool) -> dict[str, int]:
        """Nothing moves, except to follow the replicas."""
        new, old = len(self.new), len(self.old)
        if scaled_down and new + old > self.replicas:
            new = max(min(self.available, target), self.replicas - old)
            old = 0
        return self._counts(new, max(old, self.replicas - new))

    def _counts(self, new: int, old: int) -> dict[str, int]:
        counts = Counter(group.revision for group in self.old[max(0, len(self.old) - old) :])
        if self.is_empty and self.stable and old:
            # Groups are made in this order, so those that are known to work get the nodes and the quota first.
            counts[self.stable] = 0
        counts[self.goal] = min(new, len(self.new))
        # Groups that are draining or terminating still hold their GPUs.
        room = self.replicas + self.step * self.grows_first - len(self.new) - len(self.old) - len(self.leaving)
        for revision, short in ((self.stable or self.goal, old - len(self.old)), (self.goal, new - len(self.new))):
            if (added := min(short, room)) > 0:
                counts[revision] += added
                room -= added
        return dict(counts)
