"""What the hooks that translate another kind return."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kthena.api.problems import Problem
from kthena.plugins.results import Condition


@dataclass(frozen=True, kw_only=True)
class Translation:
    """The ModelServing for another object. It gets that object's name and namespace."""

    spec: dict[str, Any]
    labels: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)
    left_out: Sequence[Problem] = ()
    """What could not be carried over, by its path in the source."""
    origins: Mapping[str, str] = field(default_factory=dict)
    """For a path in the ModelServing, the path in the source that it was copied from, so that an error has its line."""


@dataclass(frozen=True, kw_only=True)
class SourceStatus:
    """The status of a translated object. The controller adds `observedGeneration` and the conditions' times."""

    fields: Mapping[str, Any] = field(default_factory=dict)
    conditions: Sequence[Condition] = ()
