"""A program written against a release keeps working."""

from pathlib import Path

import pytest

from tests.released.surface import breaks, surface

RELEASES = sorted(Path(__file__).parent.glob("*/surface.txt"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.parent.name)
def test_no_released_name_is_gone_and_nothing_new_is_required(release, sandbox):
    assert breaks(set(release.read_text().splitlines()), surface(sandbox)) == []


def test_what_counts_as_a_break():
    released = {"f", "f: a", "f: a is required", "f: b", "f: b is argument 2", "g"}
    today = {"f", "f: a", "f: b", "f: b is argument 3", "f: c", "f: c is required", "h", "h: a", "h: a is required"}

    assert breaks(released, today) == ["gone: f: b is argument 2", "gone: g", "new: f: c is required"]
