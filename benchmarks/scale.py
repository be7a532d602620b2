"""A page of 50 from each listing of the reference seller, when it has very many records."""

import argparse
import asyncio
import random
import sys
from contextlib import AsyncExitStack
from functools import partial

from adcp_http import new_id
from adcp_http.core.call import begin
from adcp_http.core.documents.collections import Workspace
from adcp_http.core.paging import cursor_at
from adcp_http.core.tasks import records as tasks
from adcp_http.seller.creatives import library
from adcp_http.seller.media_buys import buys
from adcp_http.transports.a2a.records import Records
from adcp_http.transports.a2a.tasks import Task, random_id
from adcp_http.transports.options import A2aOptions
from benchmarks import wire
from benchmarks.features import compare, connect
from benchmarks.shop import Shop
from benchmarks.stage import Stage
from tests.seller.buyer import GUARANTEED, banner
from tests.support.a2a import A2a

TOPICS = ["sport", "news", "travel", "food", "finance", "music", "cars", "health"]
BATCH = 200


async def store_copies(seller, buyer, count):
    """Makes one record of each kind as a buyer does, and the rest directly. Gives the buys' ids."""
    await buyer.call("sync_creatives", creatives=[banner()])
    task_id, _ = (await buyer.buy(GUARANTEED))["task_id"], await buyer.buy()
    store, ids = seller.store_for("ann"), [new_id("mb") for _ in range(count)]
    [creative], [buy], [account] = [
        await store.list(name) for name in (library.CREATIVES, buys.BUYS, "accounts")
    ]
    task = await tasks.stored_tasks(seller).get(tasks.SUMMARIES, task_id)
    a2a_records = Records(seller.runtime, A2aOptions())
    for first in range(0, count, BATCH):
        transaction, ended = begin(seller), []
        store = Workspace(transaction).store_for("ann")
        for number, id in enumerate(ids[first : first + BATCH], first):
            name, now = f"banner {number:07}", tasks.now()
            copy = {"creative_id": name, "name": name, "key": f"{creative['account_id']}/{name}"}
            await library.put(store, library.Creative.from_json(creative | copy))
            copy = {"media_buy_id": id, "status": "completed" if number % 10 else "active"}
            await buys.save(store, buys.Buy.from_json(buy | copy))
            await store.put("accounts", f"acc_{id}", account | {"account_id": f"acc_{id}"})
            copy = {"task_id": new_id("task"), "created_at": now, "updated_at": now}
            copy["status"] = "completed" if number % 5 else "submitted"
            await tasks.save_summary(
                tasks.task_documents(transaction), tasks.as_summary(task | copy)
            )
            ended.append(Task(a2a_id := random_id(), a2a_id, False, False))
            ended[-1].end("completed")
        await transaction.commit(durable=False)
        await asyncio.gather(*(a2a_records.add("ann", each) for each in ended))
    return ids


async def listings(stack, stage, products, records):
    """By name, a call for a full page."""
    chance = random.Random(1)
    shop = Shop(stage, products, keywords=lambda n: [*chance.sample(TOPICS, 2), f"k{n}"])
    rpc = await connect(stack, shop.seller)
    buyer, a2a = shop.shopper(rpc), A2a(rpc.http)
    a2a.headers["Authorization"] = wire.HEADERS["authorization"]

    async def page(tool, **request):
        reply = await (buyer.call(tool, **request) if "_" in tool else a2a.result(tool, request))
        return len(reply[tool.partition("_")[2] or "tasks"])

    async def full_page(tool, **request):
        assert await page(tool, **request) == 50, f"{tool} has no full page: give more --records"

    for tool in "list_tasks", "list_creatives", "ListTasks":
        await page(tool)  # So that none later looks for the records of an earlier release.
    ids = await store_copies(shop.seller, buyer, records)
    brief = {"buying_mode": "brief", "brief": "video about sport and travel"}
    middle = {"cursor": cursor_at(str(products // 2))}, {"cursor": cursor_at(ids[records // 2])}
    asked = {
        "get_products by brief": brief,
        "get_products by brief and filter": brief | {"filters": {"channels": ["olv"]}},
        "get_products in the middle": {"buying_mode": "wholesale", "pagination": middle[0]},
        "get_media_buys that are active": {},
        "get_media_buys in the middle": {"status_filter": "completed", "pagination": middle[1]},
        "list_creatives": {},
        "list_creatives sorted by name": {"sort": {"field": "name"}},
        "list_creatives by part of a name": {"filters": {"name_contains": "7"}},
        "list_tasks": {},
        "list_tasks by status": {"filters": {"status": "submitted"}},
        "list_tasks by time": {"filters": {"created_after": "2001-01-01T00:00:00Z"}},
        "list_accounts": {},
        "ListTasks of A2A": {},
    }
    return {name: partial(full_page, name.split()[0], **each) for name, each in asked.items()}


async def main():
    parser = argparse.ArgumentParser("python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--products", type=int, default=10_000, help="against a tenth of them")
    parser.add_argument("--records", type=int, default=100_000, help="of each kind, against 1,000")
    given, missed = parser.parse_args(), False
    with Stage() as stage:
        async with AsyncExitStack() as stack:
            small = await listings(stack, stage, given.products // 10, 1000)
            large = await listings(stack, stage, given.products, given.records)
            for name in small:
                cost = await compare(small[name], large[name], with_heap=False)
                missed |= cost.time > (2 if name.startswith("get_products") else 1.5)
                print(f"{name:36} {cost.small_ms:6.2f} {cost.large_ms:6.2f} ms {cost.time:5.2f}x")
    return missed


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
