"""The pytest plugin. Installing Kthena makes these fixtures available."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from kthena.sandbox.cluster import Sandbox


@pytest.fixture(scope="session")
def sandbox() -> Iterator["Sandbox"]:
    """A real control plane with simulated GPU nodes, and the controller with every installed plugin.

    All tests share it. If it cannot start, they fail.
    """
    from kthena.sandbox.cluster import Sandbox

    with Sandbox() as box:
        box.start_controller()
        yield box
