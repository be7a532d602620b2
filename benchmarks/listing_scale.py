"""How a page of each listing grows when one caller has a hundred times the records.

python -m benchmarks.listing_scale [--records 100000] [LISTING ...]
"""

import argparse
import asyncio
import logging
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack
from pathlib import Path

from adcp_http import new_id
from adcp_http.core.call import begin
from adcp_http.core.documents.collections import Workspace
from adcp_http.core.tasks import records as task_records
from adcp_http.seller import Seller
from adcp_http.seller.creatives import library
from adcp_http.seller.creatives.library import CREATIVES, Creative
from adcp_http.seller.media_buys import buys
from adcp_http.transports.a2a.records import Records
from adcp_http.transports.a2a.tasks import Task, random_id
from adcp_http.transports.options import A2aOptions
from benchmarks.seller_scale import report
from tests.seller.buyer import GUARANTEED, Buyer, banner
from tests.support.a2a import A2a, serving

ROUNDS = 50
MOST_GROWTH = 1.5
BATCH = 500


async def store_copies(seller, count, save):
    for first in range(0, count, BATCH):
        transaction = begin(seller)
        for number in range(first, min(first + BATCH, count)):
            await save(transaction, number)
        await transaction.commit(durable=False)


def documents_of(transaction):
    return Workspace(transaction).store_for("ann")


def asking(buyer, tool, field):
    async def page(**request):
        return (await buyer.call(tool, **request))[field]

    return page


async def tasks(buyer, http, count):
    made = await buyer.buy(GUARANTEED)
    stored = task_records.stored_tasks(buyer.seller)
    model = await stored.get(task_records.SUMMARIES, made["task_id"])
    page = asking(buyer, "list_tasks", "tasks")
    await page()

    async def save(transaction, number):
        now, status = task_records.now(), "completed" if number % 5 else "submitted"
        copy = {"task_id": new_id("task"), "created_at": now, "updated_at": now, "status": status}
        summary = task_records.as_summary(model | copy)
        await task_records.save_summary(task_records.task_documents(transaction), summary)

    await store_copies(buyer.seller, count - 1, save)
    return {
        "`list_tasks`": page,
        "`list_tasks`, by status": lambda: page(filters={"status": "submitted"}),
        "`list_tasks`, by time": lambda: page(filters={"created_after": "2001-01-01T00:00:00Z"}),
    }


async def creatives(buyer, http, count):
    await buyer.call("sync_creatives", creatives=[banner()])
    [model] = await buyer.seller.store_for("ann").list(CREATIVES)
    page = asking(buyer, "list_creatives", "creatives")
    await page()

    async def save(transaction, number):
        id = f"banner {number:07}"
        copy = {"creative_id": id, "name": id, "key": f"{model['account_id']}/{id}"}
        await library.put(documents_of(transaction), Creative.from_json(model | copy))

    await store_copies(buyer.seller, count - 1, save)
    return {
        "`list_creatives`": page,
        "`list_creatives`, sorted by name": lambda: page(sort={"field": "name"}),
        "`list_creatives`, by part of a name": lambda: page(filters={"name_contains": "7"}),
    }


async def media_buys(buyer, http, count):
    made = await buyer.buy()
    model = await buyer.seller.store_for("ann").get(buys.BUYS, made["media_buy_id"])

    async def save(transaction, number):
        copy = buys.Buy.from_json(model | {"media_buy_id": new_id("mb")})
        await buys.save(documents_of(transaction), copy)

    await store_copies(buyer.seller, count - 1, save)
    page = asking(buyer, "get_media_buys", "media_buys")
    return {"`get_media_buys`": lambda: page(status_filter=model["status"])}


async def accounts(buyer, http, count):
    await buyer.buy()
    [model] = await buyer.seller.store_for("ann").list("accounts")

    async def save(transaction, number):
        id = new_id("account")
        await documents_of(transaction).put("accounts", id, model | {"account_id": id})

    await store_copies(buyer.seller, count - 1, save)
    return {"`list_accounts`": asking(buyer, "list_accounts", "accounts")}


async def a2a_tasks(buyer, http, count):
    async def page():
        return (await A2a(http).result("ListTasks", {}))["tasks"]

    await page()
    records = Records(buyer.seller.runtime, A2aOptions())
    for first in range(0, count, BATCH):
        ended = [
            Task(id := random_id(), id, False, False) for _ in range(min(BATCH, count - first))
        ]
        for task in ended:
            task.end("completed")
        await asyncio.gather(*(records.add("ann", task) for task in ended))
    return {"A2A `ListTasks`": page}


LISTINGS = {each.__name__: each for each in (creatives, tasks, media_buys, a2a_tasks, accounts)}


async def compare(listing, count):
    """The median seconds for a page of 50 at a hundredth of the size, and at the full size."""
    async with AsyncExitStack() as stack:
        folder, sides = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for size in (count // 100, count):
            seller, url = Seller(), f"sqlite:///{folder}/{size}.db"
            http = await stack.enter_async_context(serving(seller, store_url=url))
            sides.append(await LISTINGS[listing](Buyer(seller), http, size))
        medians = {}
        for name in sides[0]:
            samples = [], []
            for _ in range(ROUNDS):
                # In turns, so that a busy moment weighs on both sizes alike.
                for pages, taken in zip(sides, samples, strict=True):
                    began = time.perf_counter()
                    items = await pages[name]()
                    taken.append(time.perf_counter() - began)
                    assert len(items) == 50, f"{name} has no full page: give more --records"
            medians[name] = [statistics.median(taken) for taken in samples]
    return medians


def measure(listing, count):
    logging.getLogger("adcp_http.calls").setLevel(logging.WARNING)
    return asyncio.run(compare(listing, count))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--records", type=int, default=100_000)
    parser.add_argument("listings", nargs="*", help=f"any of {', '.join(LISTINGS)}; by default all")
    given = parser.parse_args()
    names = given.listings or list(LISTINGS)
    with ProcessPoolExecutor() as pool:
        measured = list(pool.map(measure, names, [given.records] * len(names)))
    medians = {name: pair for each in measured for name, pair in each.items()}
    return report(medians, "A hundredth", MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
