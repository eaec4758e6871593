import pytest

from kthena.plugins.registry import Registry
from kthena.testing import Sandbox
from tests.support.plugins import CLASSES, FLAGS
from tests.support.site import Site


@pytest.fixture(scope="session")
def sandbox():
    """The one control plane that the tests share. It is the public fixture, with our test plugins added."""
    with Sandbox(Registry(CLASSES)) as box:
        box.start_controller(*FLAGS)
        yield box


@pytest.fixture
def site(sandbox):
    site = Site(sandbox)
    yield site
    site.close()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("last") is not None)
