"""Int-or-percent rollout settings, resolved against a replica count."""

import re
from dataclasses import dataclass

from kthena.api.models import Role, RollingUpdateConfiguration

_PERCENT = re.compile(r"(\d{1,3})%", re.A)


def is_well_formed(value: int | str) -> bool:
    if isinstance(value, int):
        return value >= 0
    match = _PERCENT.fullmatch(value)
    return match is not None and int(match[1]) <= 100


def resolve(value: int | str | None, total: int, *, round_up: bool) -> int:
    """The count that a value stands for. One that is unset or malformed is 0."""
    if value is None or not is_well_formed(value):
        return 0
    if isinstance(value, int):
        return value
    hundredths = int(value[:-1]) * total
    return -(-hundredths // 100) if round_up else hundredths // 100


@dataclass(frozen=True, slots=True)
class Budget:
    """What a rollout may do to a set of groups, or to the replicas of one role in a group."""

    desired: int
    max_unavailable: int
    max_surge: int
    partition: int

    @classmethod
    def of(cls, settings: Role | RollingUpdateConfiguration, desired: int) -> "Budget":
        surge = min(desired, resolve(settings.max_surge, desired, round_up=True))
        unavailable = resolve(settings.max_unavailable, desired, round_up=False)
        # Scaling can round a percentage down to 0, which would stall a rollout that has no surge.
        unavailable = unavailable if surge else max(1, unavailable)
        return cls(desired, unavailable, surge, resolve(settings.partition, desired, round_up=True))

    @property
    def min_available(self) -> int:
        return max(0, self.desired - self.max_unavailable)
