"""The pytest plugin. Installing Kthena makes these fixtures available."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from kthena.sandbox.cluster import Sandbox
    from kthena.sandbox.real.cluster import RealSandbox


@pytest.fixture(scope="session")
def sandbox() -> Iterator["Sandbox"]:
    """A real control plane with simulated GPU nodes, and the controller with every installed plugin.

    All tests share it. If it cannot start, they fail.
    """
    from kthena.sandbox.cluster import Sandbox

    with Sandbox() as box:
        box.start_controller()
        yield box


@pytest.fixture(scope="session")
def real_sandbox() -> Iterator["RealSandbox"]:
    """The same with a real node and a gateway, and the webhook. It needs Linux and containerd."""
    from kthena.sandbox.real.cluster import RealSandbox

    with RealSandbox() as box:
        box.start_controller()
        yield box
