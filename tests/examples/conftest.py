import pytest

from tests.support.ad_server import AdServer, Proxy


@pytest.fixture
def ad_server(tmp_path):
    with AdServer(tmp_path) as running:
        yield running


@pytest.fixture
def proxy(ad_server):
    with Proxy(ad_server) as running:
        yield running
