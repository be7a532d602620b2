import uuid

import pytest

from adcp_http.store import open_store


@pytest.fixture
async def opened():
    """`open_store`, closed after the test."""
    stores = []

    def open_one(url):
        stores.append(open_store(url))
        return stores[-1]

    yield open_one
    for store in stores:
        await store.close()


@pytest.fixture
def postgresql_url(postgresql_server):
    """A namespace is much quicker to make than a database."""
    return f"{postgresql_server.url}?namespace=test{uuid.uuid4().hex}"


@pytest.fixture(params=["memory", "sqlite", "redis", "postgresql"])
def store(request, opened):
    kind = request.param
    return opened("memory://" if kind == "memory" else request.getfixturevalue(f"{kind}_url"))
