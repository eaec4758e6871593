"""Hands plugins' exceptions to a test. The core passes on only their messages, as text in problems and conditions."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from kthena.plugins.base import Plugin


class Failure(NamedTuple):
    plugin: type[Plugin]
    message: str
    """What the user is told."""
    error: BaseException


_collected = ContextVar[list[Failure] | None]("failures", default=None)


def note_failure(plugin: type[Plugin], message: str, error: BaseException) -> None:
    """Does nothing outside `collect_failures`, so the controller holds on to no traceback."""
    if (failures := _collected.get()) is not None:
        failures.append(Failure(plugin, message, error))


@contextmanager
def collect_failures() -> Iterator[list[Failure]]:
    failures: list[Failure] = []
    token = _collected.set(failures)
    try:
        yield failures
    finally:
        _collected.reset(token)
