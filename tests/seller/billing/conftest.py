import pytest

from tests.seller.billing.publisher import Publisher


@pytest.fixture
async def publisher(monkeypatch):
    publisher = Publisher(monkeypatch)
    yield publisher
    await publisher.seller.close()
