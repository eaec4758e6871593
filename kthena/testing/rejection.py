"""Turns what a user would be told into a failed test that points into the plugin."""

from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_tb

from kthena.api.problems import UserError
from kthena.plugins.base import InvalidSpecError, Plugin
from kthena.plugins.failures import Failure, collect_failures


class Rejected(AssertionError):
    """The controller would refuse the manifest, or a hook failed. The message is the one that a user would see.

    For an exception in a plugin it ends with the file and line, and that exception is its `__cause__`.
    """


@contextmanager
def as_rejection() -> Iterator[None]:
    with collect_failures() as failures:
        try:
            yield
        except UserError as error:
            # The core survives some failures, and those are not why the manifest is refused.
            shown = [each for each in failures if each.message in str(error)]
            crashes = [each for each in shown if not isinstance(each.error, InvalidSpecError)]
            places = dict.fromkeys(filter(None, map(_place, crashes)))
            raise Rejected("\n".join([str(error), *places])) from (crashes[0].error if crashes else error)


def _place(failure: Failure) -> str | None:
    """The innermost line in the plugin's own package, since a library's is seldom the one to mend."""
    packages = {_package(cls.__module__) for cls in failure.plugin.__mro__ if cls not in Plugin.__mro__}
    for frame, line in reversed(list(walk_tb(failure.error.__traceback__))):
        if _package(frame.f_globals.get("__name__", "")) in packages:
            return f"  at {frame.f_code.co_filename}:{line}, in {frame.f_code.co_name}"
    return None


def _package(module: str) -> str:
    return module.partition(".")[0]
