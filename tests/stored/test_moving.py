"""What each release stored moves to another kind of store, and can be encrypted there."""

import time

import pytest

from adcp_http.core.storage import Storage
from adcp_http.seller import Seller, SellerOptions
from adcp_http.store import open_store
from adcp_http.store.cipher import new_key
from tests.stored.conftest import (
    Upgraded,
    in_postgresql,
    in_redis,
    in_sqlite,
    read_facts,
    read_records,
)
from tests.support.a2a import serving
from tests.support.clock import Clock


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lay_out", "target"),
    [(in_sqlite, "postgresql"), (in_postgresql, "redis"), (in_redis, "sqlite")],
)
async def test_a_seller_moves_whole(lay_out, target, release, request, receiver, monkeypatch):
    then = read_facts(release, "seller")
    records = list(read_records(release, "seller", {then["receiver"]: receiver.origin}))
    old, url = (
        open_store(await lay_out(request, release, records)),
        request.getfixturevalue(f"{target}_url"),
    )

    await Storage(old).copy(url)
    await old.close()

    clock, seller = Clock(monkeypatch), Seller(SellerOptions(catalogue=release / "catalogue.toml"))
    clock.advance(then["time"] - time.time())
    new = open_store(url)
    kept = [each for each in records if each.expires is None or each.expires > time.time() + 3600]
    # A store has its own identity and receipts.
    kept = [each for each in kept if not each.key.startswith(("receipt/", "identity"))]
    assert await new.get(*(each.key for each in kept)) == [each.value for each in kept]
    await new.close()
    async with serving(seller, store_url=url, encryption_keys=new_key()) as http:
        moved = Upgraded(seller, http, then, clock)
        await seller.storage.encrypt()
        for name in "running", "cancel", "approved", "waiting order":
            assert await moved.repeat(name) == moved.reply(name) | {"replayed": True}
        await seller.tasks.approve(task := moved.reply("waiting order")["task_id"])
        assert (await seller.tasks.get(task)).status == "completed"
