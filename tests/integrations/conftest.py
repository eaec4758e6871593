import pytest

from tests.integrations.states import record
from tests.support.site import Site


@pytest.fixture(scope="session")
def recorded(sandbox, tmp_path_factory):
    site = Site(sandbox)
    try:
        return record(site, tmp_path_factory.mktemp("chart"))
    finally:
        site.close()
