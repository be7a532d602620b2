"""A page costs the page, however long the caller's history, and is bounded in bytes."""

import random
from itertools import product

import pytest

from adcp_http import AdcpError, paginate
from adcp_http.core.documents import listings
from tests.support.bookings import ask, buy
from tests.support.samples import ACCOUNT, buy_reply, buy_request
from tests.support.stores import until

LARGE = "x" * 400_000


async def hand_off(request, ctx):
    return await ctx.submit()


async def put(documents, item, **more):
    facets, sort = {"colour": item["colour"]}, {"name": item["name"]}
    listing = {"scopes": ["all"], "facets": facets, "sort": sort}
    await documents.put("items", item["id"], item, listing=listing, **more)


async def fill(server, count, save=put):
    chance = random.Random(1)
    items = [
        {
            "id": f"{number:04}",
            "colour": chance.choice(["red", "re", "green"]),
            "name": "".join(chance.choices("ab é/~", k=chance.randrange(4))),
        }
        for number in range(count)
    ]
    async with server.transaction() as work:
        for item in items:
            await save(work.shared, item)
    return items


async def pages(server, **query):
    found = [await server.shared.search("items", "all", sort="name", **query)]
    while cursor := found[-1].cursor:
        found.append(
            await server.shared.search("items", "all", sort="name", cursor=cursor, **query)
        )
    return found


def joined(found):
    return [item for page in found for item in page]


@pytest.mark.parametrize("descending", [False, True])
async def test_pages_are_in_order_after_changes(on_each_store, descending):
    server = on_each_store()
    items = await fill(server, 40)
    for item in items[:5]:
        item |= {"colour": "blue", "name": "renamed"}
        await put(server.shared, item)
    await server.shared.delete("items", items.pop()["id"])
    query = {"descending": descending, "limit": 7}

    by_name = sorted(items, key=lambda item: item["name"], reverse=descending)
    found = await pages(server, **query)
    assert (joined(found), {page.total_count for page in found}) == (by_name, {39})
    by_colour = sorted(by_name, key=lambda item: item["colour"], reverse=descending)
    assert joined(await pages(server, first_by="colour", **query)) == by_colour
    reds = [item for item in by_name if item["colour"] == "red"]
    assert joined(await pages(server, where={"colour": "red"}, **query)) == reds
    middle = [item for item in by_name if "a" <= item["name"][:1] <= "b"]
    found = await pages(server, between=("a", "b"), **query)
    assert (joined(found), {page.total_count for page in found}) == (middle, {len(middle)})


async def test_a_filter_on_a_long_list_reads_a_part_and_misses_nothing(on_sqlite, monkeypatch):
    async def keep(item):
        return item["id"].endswith("7")

    server = on_sqlite()
    wanted = sorted([i for i in await fill(server, 400) if await keep(i)], key=lambda i: i["name"])
    assert {page.total_count for page in await pages(server, keep=keep, limit=15)} == {40}

    monkeypatch.setattr(listings, "MOST_COUNTED", 300)
    monkeypatch.setattr(listings, "MOST_EXAMINED", 90)
    server.store.keys_read = 0
    first = await server.shared.search("items", "all", sort="name", keep=keep)
    assert (first.total_count, server.store.keys_read) == (None, 100)
    found = await pages(server, keep=keep, limit=5)
    assert (joined(found), found[-1].total_count) == (wanted, 40)


async def test_a_total_drops_when_a_document_expires(on_each_store):
    server = on_each_store()
    for id, ttl in [("a", 0.05), ("b", 1000), ("c", None)]:
        await put(server.shared, {"id": id, "colour": "red", "name": id}, ttl=ttl)

    async def one_has_gone():
        [page] = await pages(server)
        return page.total_count == len(page) == 2

    await until(one_has_gone)


async def test_a_backfill_lists_earlier_documents_once_and_outlasts_a_failure(on_sqlite):
    server, saved = on_sqlite(), []
    items = await fill(
        server, 250, lambda documents, item: documents.put("items", item["id"], item)
    )

    async def save(documents, item):
        saved.append(item["id"])
        if len(saved) == 150:
            raise ConnectionError
        await put(documents, item)

    with pytest.raises(ConnectionError):
        await server.shared.backfill("items", save)
    await server.shared.backfill("items", save)
    found = await pages(server)
    assert joined(found) == sorted(items, key=lambda item: item["name"])
    assert (found[0].total_count, saved.count("0000")) == (250, 1)
    server.store.trips = 0
    await server.shared.backfill("items", save)
    assert server.store.trips == 1


@pytest.mark.parametrize("cursor", ["x", paginate([1, 2], limit=1).cursor])
async def test_a_cursor_from_elsewhere_is_refused(on_sqlite, cursor):
    with pytest.raises(AdcpError, match="not issued here"):
        await on_sqlite().shared.search("items", "all", sort="name", cursor=cursor)


async def test_a_page_of_tasks_reads_only_its_tasks(on_sqlite):
    server = on_sqlite(hand_off, rerunnable=True)
    ids = [(await buy(server, buy_request()))["task_id"] for _ in range(60)]
    for id in ids[:20]:
        await server.tasks.complete(id, buy_reply())
    await ask(server, "list_tasks", {})
    for request, first, total in [
        ({}, ids[-1], 60),
        ({"account": ACCOUNT, "sort": {"direction": "asc"}}, ids[0], 60),
        ({"sort": {"field": "updated_at"}}, ids[19], 60),
        ({"sort": {"field": "status", "direction": "asc"}}, ids[0], 60),
        ({"filters": {"status": "completed", "task_type": "create_media_buy"}}, ids[19], 20),
    ]:
        server.store.keys_read = 0
        reply = await ask(server, "list_tasks", request | {"pagination": {"max_results": 5}})
        assert server.store.keys_read <= 7
        assert reply["tasks"][0]["task_id"] == first
        assert reply["query_summary"]["total_matching"] == total
        assert sum(reply["query_summary"]["status_breakdown"].values()) == total


@pytest.mark.parametrize("by_id", [False, True])
async def test_a_page_of_large_histories_ends_early(on_sqlite, by_id):
    server = on_sqlite(hand_off)
    ids = [(await buy(server, buy_request(ext={"a": LARGE})))["task_id"] for _ in range(3)]
    request = {"include_history": True, "filters": {"task_ids": ids} if by_id else {}}
    first = await ask(server, "list_tasks", request)
    assert len(first["tasks"]) == 2
    request["pagination"] = {"cursor": first["pagination"]["cursor"]}
    tasks = first["tasks"] + (await ask(server, "list_tasks", request))["tasks"]
    assert [task["task_id"] for task in tasks] == ids[::-1]


async def test_the_paging_helpers_end_a_large_page_early(on_sqlite):
    values, shared = [LARGE, LARGE, LARGE * 3, "small", LARGE], on_sqlite().shared
    for number, value in enumerate(values):
        await shared.put("values", str(number), value)
    in_memory = stored = None
    for expected in (values[:2], values[2:3], values[3:]):
        in_memory = paginate(values, cursor=in_memory and in_memory.cursor)
        stored = await shared.list("values", cursor=stored and stored.cursor)
        assert [len(in_memory), len(stored)] == [len(expected)] * 2
        assert in_memory.items == stored.items == expected
    assert in_memory.cursor is stored.cursor is None
    assert len([value async for value in shared.each("values")]) == 5
    assert len(paginate([object()] * 3)) == 3


def test_a_known_largest_item_changes_no_page():
    items = ["x" * size for size in (10, 98, 3, 98, 98, 1)]
    for limit, max_bytes in product(range(1, 7), (1, 99, 150, 310, 1000)):
        measured = paginate(items, limit=limit, max_bytes=max_bytes)
        assert paginate(items, limit=limit, max_bytes=max_bytes, largest=100) == measured
