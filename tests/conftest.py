import pytest

from kthena.plugins.registry import Registry
from kthena.testing import Sandbox
from tests.support.plugins import CLASSES, FLAGS
from tests.support.site import Site

# They need containerd, so they run only when they are named: `tox -e e2e`.
collect_ignore = ["e2e"]


@pytest.fixture(scope="session")
def sandbox():
    """The control plane that a worker's tests share. It is the public fixture, with our test plugins added."""
    with Sandbox(Registry(CLASSES)) as box:
        box.start_controller(*FLAGS)
        yield box


@pytest.fixture
def site(sandbox):
    site = Site(sandbox)
    yield site
    site.close()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("last") is not None)
    # These tests mostly wait, so under `-n 3 --dist loadgroup` two workers have a control plane each.
    for item in items:
        if "sandbox" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("core" if item.path.parent.name == "cluster" else "rest"))
