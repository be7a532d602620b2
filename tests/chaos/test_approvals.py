"""Approvals that a kill cuts short, with real processes and no operator."""

import pytest

from tests.chaos.approving import seller
from tests.chaos.seller import orders
from tests.support.bookings import buy
from tests.support.samples import buy_request
from tests.support.stores import until
from tests.support.worker import Worker

COUNT = 100


@pytest.mark.slow
@pytest.mark.parametrize("store", ["sqlite", "redis", "postgresql"])
async def test_each_approved_task_ends_with_exactly_one_order(request, tmp_path, store):
    office = seller(url := request.getfixturevalue(f"{store}_url"))
    for number in range(COUNT):
        await buy(office, buy_request(po_number=str(number)))

    def worker():
        short = {"MCP_LEASE_SECONDS": 1, "MCP_CALL_TIMEOUT_SECONDS": 3}
        name = "tests.chaos.approving:server"
        return Worker(tmp_path, MCP_SERVER=name, MCP_STORE_URL=url, MCP_AUTH="none", **short)

    async def none_is_open():
        return not await office.tasks.list()

    for ordered in 6, 25, 45, 70:
        with worker():
            await until(lambda enough=ordered: len(orders(tmp_path)) >= enough)
    with worker(), worker():
        await until(none_is_open)

    booked = {task.state: task.result for task in await office.tasks.list(status="completed")}
    await office.close()
    assert len(booked) == COUNT
    assert sorted((number, id) for number, _, id in orders(tmp_path)) == sorted(
        (number, result["media_buy_id"]) for number, result in booked.items()
    )
    assert (tmp_path / "found").exists() and (tmp_path / "not found").exists()
