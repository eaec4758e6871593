"""These tests share the public `real_sandbox` fixture: one real node, a gateway, and the controller beside them."""

import pytest

from tests.e2e import images
from tests.e2e.real_site import RealSite


@pytest.fixture
def site(real_sandbox):
    site = RealSite(real_sandbox)
    yield site
    site.close()


@pytest.fixture(scope="session")
def kthena_image(real_sandbox, tmp_path_factory):
    real_sandbox.load_image(images.build_kthena(tmp_path_factory.mktemp("kthena-image")))
    return images.KTHENA
