import uuid

import pytest

from tests.support.bookings import servers_at


@pytest.fixture
def postgresql_url(postgresql_server):
    """A namespace is much quicker to make than a database."""
    return f"{postgresql_server.url}?namespace=test{uuid.uuid4().hex}"


@pytest.fixture
async def on_each_store(store_url):
    async with servers_at(store_url) as server_with:
        yield server_with


@pytest.fixture
async def on_sqlite(sqlite_url):
    async with servers_at(sqlite_url) as server_with:
        yield server_with
