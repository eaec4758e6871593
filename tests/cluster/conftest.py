import pytest

from tests.support.plugins import FLAGS
from tests.support.proxy import Proxy
from tests.support.site import Site


@pytest.fixture(scope="module")
def no_shared_controller(sandbox):
    sandbox.stop_controller()
    yield
    sandbox.start_controller(*FLAGS)


@pytest.fixture
def neighbour(site):
    """Another tenant's namespace."""
    other = Site(site.box)
    yield other
    other.close()


@pytest.fixture
def proxy(site):
    proxy = Proxy(site.box)
    site.cleanup.callback(proxy.close)
    return proxy
