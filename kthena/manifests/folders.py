"""From the paths on a command line to the files that they stand for."""

import os
from collections.abc import Iterable, Iterator

from kthena.api.problems import UserError

# The ones that `kubectl apply -f FOLDER` reads.
_SUFFIXES = (".yaml", ".yml", ".json")


def files_in(paths: Iterable[str]) -> Iterator[str]:
    """Each file once. A folder stands for its manifests at any depth, in name order, without what is hidden."""
    return _walk(paths, set())


def _walk(paths: Iterable[str], seen: set[str]) -> Iterator[str]:
    for path in paths:
        # By real path, so that a link to a parent ends the walk.
        if (real := os.path.realpath(path)) in seen:
            continue
        seen.add(real)
        if path == "-" or not os.path.isdir(path):
            yield path
            continue
        try:
            inside = [os.path.join(path, name) for name in sorted(os.listdir(path)) if not name.startswith(".")]
        except OSError as error:
            raise UserError(f"{path}: {error.strerror}") from None
        yield from _walk((each for each in inside if each.endswith(_SUFFIXES) or os.path.isdir(each)), seen)
