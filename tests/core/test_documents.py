import asyncio
import datetime
import enum

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adcp_http import AdcpError, DocumentChanged, new_id
from tests.support.bookings import BOB, bookings, buy, code, servers_at
from tests.support.samples import buy_reply, buy_request
from tests.support.stores import until

AWKWARD = ["a", "a/b", "a%2Fb", "..", " ", "\0", "é", "%%", "x" * 5000, "x" * 5000 + "y"]


async def everything(documents, collection, **query):
    found, cursor = [], None
    while True:
        page = await documents.list(collection, cursor=cursor, **query)
        found += page
        if (cursor := page.cursor) is None:
            return found


async def test_a_document_comes_back_as_it_was_put(on_each_store):
    documents = on_each_store().store_for("alice")
    value = {"big": 10**30, "text": "é\0", "nested": [None, 1.5, {}]}
    await documents.put("things", "one", value)
    assert await on_each_store().store_for("alice").get("things", "one") == value
    await documents.delete("things", "one")
    assert await documents.get("things", "one") is None


async def test_what_is_read_ahead_comes_with_the_next_read_and_is_checked(on_each_store):
    server = on_each_store()
    await server.shared.put("stock", "video", 1)
    with pytest.raises(DocumentChanged, match="video"):
        async with server.transaction() as work:
            await work.shared.read_ahead("stock", ["video"])
            await server.shared.put("stock", "video", 2)
            await work.store_for("alice").get("things", "one")
            await server.shared.put("stock", "video", 3)
            await work.shared.put("stock", "seen", await work.shared.get("stock", "video"))
            assert await work.shared.get("stock", "seen") == 2
    assert (await server.shared.list("stock", convert=str)).items == ["3"]


async def test_documents_with_new_ids_are_listed_oldest_first(on_each_store):
    documents = on_each_store().store_for("alice")
    for number in range(30):
        await documents.put("things", new_id("thing"), number)
    assert await everything(documents, "things", limit=7) == list(range(30))


def test_new_ids_of_one_instant_differ_and_begin_with_it(monkeypatch):
    monkeypatch.setattr("time.time_ns", lambda: 0xABC * 1000)
    ids = {new_id("mb") for _ in range(1000)}
    assert len(ids) == 1000
    assert {(id[:17], len(id)) for id in ids} == {("mb_00000000000abc", 37)}


async def test_no_name_can_pass_for_another(on_each_store):
    server = on_each_store()
    names = [(text, "c", "d") for text in [*AWKWARD, "shared", "tasks", "a/c"]]
    names += [("p", text, "d") for text in AWKWARD] + [("p", "c", text) for text in AWKWARD]
    async with server.transaction() as work:
        for number, (owner, collection, id) in enumerate(names):
            await work.store_for(owner).put(collection, id, number, index={"all": True})
    for number, (owner, collection, id) in enumerate(names):
        assert await server.store_for(owner).get(collection, id) == number
    assert await everything(server.store_for("a"), "c", where={"all": True}) == [0]
    assert len(await everything(server.store_for("p"), "c", limit=1)) == len(AWKWARD)
    assert await everything(server.shared, "c") == []


async def test_a_call_sees_its_own_writes_and_nobody_else_does_until_it_ends(on_sqlite):
    async def handler(request, ctx):
        reply = buy_reply()
        await ctx.store.put("buys", reply["media_buy_id"], reply)
        await ctx.shared.put("queue", "next", 1)
        assert await ctx.store.get("buys", reply["media_buy_id"]) == reply
        assert (await bookings(server), await server.shared.get("queue", "next")) == ([], None)
        return reply

    server = on_sqlite(handler)
    assert [(await buy(server, buy_request()))["media_buy_id"]] == await bookings(server)
    assert (await bookings(server, BOB), await server.shared.get("queue", "next")) == ([], 1)


async def test_a_write_that_would_be_lost_is_refused(on_sqlite):
    accepted, writers = [], []

    async def keep_writing(ctx):
        while True:
            await ctx.store.put("late", str(len(accepted)), len(accepted))
            accepted.append(len(accepted))
            await asyncio.sleep(0)

    async def handler(request, ctx):
        writers.append(asyncio.create_task(keep_writing(ctx)))
        await asyncio.sleep(0)
        return buy_reply()

    server = on_sqlite(handler)
    assert code(await buy(server, buy_request())) is None
    with pytest.raises(RuntimeError, match="would be lost"):
        await writers[0]
    assert sorted(await everything(server.store_for("alice"), "late")) == accepted


async def test_a_transaction_lands_whole_or_not_at_all(on_each_store):
    server = on_each_store()
    with pytest.raises(DocumentChanged):
        async with server.transaction() as work:
            assert await work.shared.get("seats", "1") is None
            await work.store_for("alice").put("tickets", "1", "mine")
            await server.shared.put("seats", "1", "taken")
    with pytest.raises(ZeroDivisionError):
        async with server.transaction() as work:
            await work.store_for("alice").put("tickets", "1", "mine")
            raise ZeroDivisionError
    assert await server.store_for("alice").get("tickets", "1") is None


async def test_concurrent_writes_leave_the_index_true(on_each_store):
    a, b = on_each_store(), on_each_store()
    await asyncio.gather(
        *((a, b)[n % 2].shared.put("things", "one", n, index={"n": n}) for n in range(20))
    )
    last = await a.shared.get("things", "one")
    assert await everything(a.shared, "things", where={"n": last}) == [last]
    assert len(await a.store.scan("idx/", limit=50)) == 1


async def test_a_document_expires_with_its_index(on_each_store):
    server = on_each_store()
    await server.shared.put("things", "one", 1, index={"kind": "a"}, ttl=0.02)

    async def gone():
        return not await server.store.scan("", limit=1)

    await until(gone)


async def test_a_document_can_be_marked_as_test_data(on_sqlite):
    server = on_sqlite(options={"sandbox": True})
    await server.shared.put("things", "live", "live")
    await server.shared.put("things", "promoted", "test", sandbox=True)
    await server.shared.put("things", "promoted", "promoted", sandbox=False)
    async with server.transaction() as work:
        await work.shared.put("things", "test", "draft", sandbox=True)
        await work.shared.put("things", "test", "test")
    await server.compliance.reset()
    assert await everything(server.shared, "things") == ["live", "promoted"]


async def test_a_page_reads_only_itself(on_sqlite):
    server = on_sqlite()
    async with server.transaction() as work:
        for n in range(600):
            await work.shared.put("things", f"{n:03}", n, index={"odd": n % 2, "tens": n // 10})
    server.store.keys_read = 0
    page = await server.shared.list("things", where={"odd": 1, "tens": [59, 58]}, limit=6)
    assert (page.items, server.store.keys_read) == ([581, 583, 585, 587, 589, 591], 7)
    assert [n async for n in server.shared.each("things")] == list(range(600))

    server.store.trips = 0
    long_lists = {"odd": list(range(1, 200)), "tens": list(range(59, 300))}
    assert await everything(server.shared, "things", where=long_lists, limit=500) == [
        *range(591, 600, 2)
    ]
    assert server.store.trips < 500


async def test_an_enum_or_a_date_is_indexed_as_its_json(on_sqlite):
    kind, day = enum.Enum("Kind", {"VIDEO": "video"}).VIDEO, datetime.date(2030, 1, 1)
    documents = on_sqlite().shared
    await documents.put("things", "one", 1, index={"kind": kind, "day": day})
    for where in ({"kind": kind, "day": day}, {"kind": "video", "day": "2030-01-01"}):
        assert await everything(documents, "things", where=where) == [1]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"id": ""}, "cannot be empty"),
        ({"id": 7}, "is a string"),
        ({"value": float("nan")}, "JSON cannot carry"),
        ({"value": object()}, "no JSON form"),
        ({"ttl": 0}, "positive"),
        ({"ttl": float("inf")}, "positive"),
        ({"index": {"tags": ["a"]}}, "not list"),
        ({"index": dict.fromkeys("abcde", 1)}, "at most"),
    ],
)
async def test_a_bad_put_is_refused_at_once(on_sqlite, arguments, complaint):
    async with on_sqlite().transaction() as work:
        with pytest.raises((TypeError, ValueError), match=complaint):
            await work.shared.put("things", **{"id": "one", "value": 1} | arguments)


async def test_a_bad_cursor_is_the_buyers_error(on_sqlite):
    with pytest.raises(AdcpError, match="INVALID_REQUEST"):
        await on_sqlite().shared.list("things", cursor="not one of ours")


small = st.integers(0, 2)
indexes = st.none() | st.dictionaries(st.sampled_from("xy"), small)
changes = st.lists(st.tuples(st.sampled_from("abcdef"), st.booleans(), indexes), max_size=10)
filters = st.dictionaries(st.sampled_from("xy"), st.lists(small, max_size=3))


@settings(max_examples=60)
@given(changes, changes, filters, st.integers(1, 4))
def test_listing_agrees_with_a_dict_before_and_after_the_commit(stored, pending, where, limit):
    model = {}

    async def apply(documents, steps):
        for id, present, index in steps:
            if present:
                await documents.put("things", id, id, index=index)
                model[id] = model.get(id, {}) if index is None else index
            else:
                await documents.delete("things", id)
                model.pop(id, None)

    async def compare(documents):
        wanted = [id for id in sorted(model) if all(model[id].get(f) in where[f] for f in where)]
        assert await everything(documents, "things", where=where, limit=limit) == wanted

    async def run():
        async with servers_at("memory://") as server_with:
            server = server_with()
            await apply(server.shared, stored)
            async with server.transaction() as work:
                await apply(work.shared, pending)
                await compare(work.shared)
            await compare(server.shared)

    asyncio.run(run())
