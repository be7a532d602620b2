"""What the history keeps of calls, how it is searched, and its bounds."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from msgspec import json

from adcp_http import AdcpError, AdcpServer, AuthInfo, StoreUnavailable, ToolResponse
from adcp_http.history import recorder
from tests.operations import agent
from tests.support.clock import Clock
from tests.support.samples import buy_reply, buy_request, products_request

pytestmark = pytest.mark.anyio
ACME, BOLT = AuthInfo("acme"), AuthInfo("bolt")
BAD = buy_request(budget="lots")


async def outcomes(server, **filters):
    return [record.outcome async for record in server.calls.each(**filters)]


async def book(server, caller=ACME, **changes):
    return (
        await server.invoke("create_media_buy", buy_request(**changes), caller)
    ).structured_content


async def test_a_booking_its_replay_and_a_failure_are_kept_and_a_read_is_not(serve, store_url):
    server, rpc = serve(store_url)
    request = buy_request("abcdefgh-and-the-secret-rest")
    made = await rpc.call("create_media_buy", request, headers={"x-request-id": "first"})
    await rpc.call("create_media_buy", request)
    await rpc.call("get_products", products_request())
    await rpc.call("create_media_buy", BAD | {"end_time": "soon"})

    failure, replay, booking = await server.calls.search()
    assert (booking.caller, booking.ip, booking.tool) == ("acme", "127.0.0.1", "create_media_buy")
    assert (booking.outcome, booking.failed, booking.request_id) == ("completed", False, "first")
    assert booking.key == "abcdefgh" and booking.account
    assert booking.ids == {"media_buy_id": [made["media_buy_id"]], "package_id": ["pkg_1"]}
    assert abs(datetime.now(UTC) - booking.at) < timedelta(minutes=5)
    assert (replay.outcome, replay.failed, replay.ids) == ("replayed", False, booking.ids)
    assert (failure.outcome, failure.failed) == ("VALIDATION_ERROR", True)
    said = [failure.message, *failure.issues]
    assert sorted(text.split()[0] for text in said) == ["end_time", "packages[0].budget"]
    assert failure.message.startswith(failure.field)

    assert await outcomes(server, failed=True) == ["VALIDATION_ERROR"]
    assert await outcomes(server, outcome="validation_error") == ["VALIDATION_ERROR"]
    assert await outcomes(server, request_id="first") == ["completed"]
    assert await outcomes(server, media_buy=made["media_buy_id"]) == ["replayed", "completed"]
    assert await outcomes(server, since=replay.at, until=replay.at) == ["replayed"]
    assert await outcomes(server, tool="get_products") == []
    assert await outcomes(server, caller="ACME") == await outcomes(server, caller="first") == []


async def test_a_bookings_record_is_in_its_own_commit(serve, tmp_path):
    url = f"sqlite:///{tmp_path}/store.db"
    (server, _), (other, _) = serve(url), serve(url)
    commits, commit = [], server.store.commit
    server.store.commit = lambda ops, **how: commits.append(ops) or commit(ops, **how)
    await book(server)
    assert [[op.key for op in ops if op.key.startswith("calls/")] != [] for ops in commits[:2]] == [
        False,
        True,
    ]
    assert await outcomes(other) == ["completed"]


async def test_pages_join_both_kinds_in_order_with_no_gap(serve):
    server, _ = serve()
    for number in range(210):
        caller = BOLT if number % 7 else ACME
        await book(
            server,
            caller,
            key=f"{number:08}" * 2,
            budget="lots" if number % 3 == 0 or number > 150 else 1,
        )
    for filters, step in ({}, 1), ({"caller": "acme"}, 7):
        found, cursor = [], None
        while True:
            page = await server.calls.search(limit=13, cursor=cursor, **filters)
            found += [int(record.key) for record in page]
            if (cursor := page.cursor) is None:
                break
        assert found == list(range(0, 210, step))[::-1]
    for caller, expected in ("acme", list(range(0, 210, 7))[::-1]), ("nobody", []):
        pages = [await server.calls.search(caller=caller, scan_limit=1)]
        while cursor := pages[-1].cursor:
            assert pages[-1].searched_to <= datetime.now(UTC)
            pages.append(await server.calls.search(caller=caller, scan_limit=1, cursor=cursor))
        assert len(pages) > 1 and pages[-1].searched_to is None
        assert [int(record.key) for page in pages for record in page] == expected
    with pytest.raises(TypeError, match="not by buyer"):
        await server.calls.search(buyer="acme")


async def test_it_holds_no_credentials_or_audience_data_even_if_a_handler_quotes_them(serve):
    server = AdcpServer("acme", "1", store="memory://")
    email, secret = "a1" * 32, "s3cret" * 8

    @server.tool
    async def sync_audiences(request, ctx):
        member = request["audiences"][0]["add"][0]
        raise AdcpError(
            "INVALID_REQUEST", f"Unknown: {member['hashed_email']} {member['external_id']}"
        )

    @server.tool
    async def create_media_buy(request, ctx):
        raise RuntimeError(secret)

    serve(server=server)
    for hashed in email, email + "!":
        audience = {
            "audience_id": "a",
            "add": [{"external_id": "crm-123456", "hashed_email": hashed}],
        }
        request = {
            "idempotency_key": "k" * 16,
            "account": {"account_id": "1"},
            "audiences": [audience],
        }
        await server.invoke("sync_audiences", request, ACME)
    await book(server)
    await book(server, ext={"api_key": secret})
    records = (await server.calls.search()).items
    assert [record.cause for record in records] == [None, "RuntimeError", None, None]
    assert records[-1].message == "Unknown: *** ***"
    for hidden in email, secret, "crm-123456", "k" * 9:
        assert hidden.encode() not in json.encode(records)


async def test_a_flood_of_failures_is_counted_and_pushes_out_no_mutation(serve, monkeypatch):
    monkeypatch.setattr(recorder, "IN_FULL_PER_HOUR", 40)
    server, _ = serve(history_max_records=20)
    await book(server)
    for _ in range(100):
        await book(server, budget="lots")
        await server.runtime.history.flush()
    for number in range(30):
        await book(server, ext={"error": f"CODE_{number}"})
    await book(server, BOLT, budget="lots")

    failures = (await server.calls.search(failed=True, limit=1000)).items
    assert {(r.outcome, r.times) for r in failures if r.times > 1} == {
        ("VALIDATION_ERROR", 60),
        ("OTHER", 21),
    }
    assert await outcomes(server, caller="bolt") == ["VALIDATION_ERROR"]
    assert await outcomes(server, outcome="completed") == ["completed"]


async def test_each_kind_is_bounded_in_size_over_all_workers(serve, store_url):
    first, _ = serve(store_url, history_max_records=6)
    second = first if store_url == "memory://" else serve(store_url, history_max_records=6)[0]
    for number in range(16):
        server = (first, second)[number % 2]
        await book(server, key=f"{number:08}" * 2)
        await book(server, budget="lots")
        await server.runtime.history.flush()
    kept = [int(record.key) async for record in first.calls.each(outcome="completed")]
    assert kept == [15, 14, 13, 12, 11, 10]
    assert len(await outcomes(first, failed=True)) == 6


async def test_it_is_bounded_in_age_and_can_be_turned_off(serve):
    for days in 0.2 / 86_400, 0:
        server, rpc = serve(history_days=days)
        await rpc.call("create_media_buy", buy_request())
        await rpc.call("create_media_buy", BAD)
        await server.runtime.history.flush()
        async with asyncio.timeout(30):
            while days and await outcomes(server):
                await asyncio.sleep(0.05)
        assert await outcomes(server) == []
    assert await server.store.scan("calls/", limit=1) == []


async def test_erasing_a_caller_leaves_the_others(serve):
    server, _ = serve()
    for caller in ACME, BOLT, AuthInfo("acme2"):
        await book(server, caller)
        await book(server, caller, budget="lots")
    assert await server.calls.erase("acme") == 2
    assert await server.calls.erase("") == 0
    assert [r.caller for r in await server.calls.search()] == ["acme2"] * 2 + ["bolt"] * 2


async def test_counts_cover_reads_and_every_worker_by_local_hour_and_day(
    serve, tmp_path, monkeypatch
):
    start = datetime(2030, 3, 30, 18, 20, tzinfo=UTC)  # 23:50 in Kolkata
    clock, url = Clock(monkeypatch, stopped_at=start.timestamp()), f"sqlite:///{tmp_path}/store.db"
    (first, one), (second, two) = serve(url), serve(url)
    await one.call("get_products", products_request())
    await two.call("create_media_buy", BAD)
    clock.advance(20 * 60)
    await two.call("create_media_buy", buy_request())
    await second.runtime.history.flush()

    hours = await first.calls.counts()
    assert [(each.calls, each.errors) for each in hours] == [(0, 0)] * 23 + [(3, 1)]
    assert hours[-1].start == start.replace(minute=0)
    days = await first.calls.counts(by="day", since=start, timezone="Asia/Kolkata")
    assert [(each.start.day, each.calls, each.errors) for each in days] == [(30, 2, 1), (31, 1, 0)]
    noon = start.replace(day=31, hour=12)  # Paris has lost an hour by then.
    paris = await first.calls.counts(since=start, until=noon, timezone="Europe/Paris")
    assert [each.start.hour for each in paris] == [*range(19, 24), 0, 1, *range(3, 15)]


async def test_failures_wait_out_an_outage_and_count_once(serve):
    server, _ = serve()
    await book(server, budget="lots")
    commit = server.store.commit

    async def lands_unheard(operations, **how):
        await commit(operations, **how)
        raise StoreUnavailable("no answer")

    server.store.commit = lands_unheard
    await server.runtime.history.save()
    await book(server, budget="lots")
    server.store.commit = commit
    assert await outcomes(server) == ["VALIDATION_ERROR"] * 2
    assert sum(each.errors for each in await server.calls.counts()) == 2


async def test_a_serverless_host_has_stored_a_failure_before_it_replies(serve, tmp_path):
    url = f"sqlite:///{tmp_path}/store.db"
    server = agent.build(url)
    server.store.shared_between_hosts = True
    (_, rpc), (other, _) = serve(server=server, serverless=True), serve(url)
    await rpc.call("create_media_buy", BAD)
    assert await outcomes(other) == ["VALIDATION_ERROR"]
    await rpc.http.post("http://localhost/mcp", headers=rpc.headers, content=b"{")
    assert await outcomes(other) == ["INVALID_REQUEST", "VALIDATION_ERROR"]


@pytest.mark.parametrize("ending", ["completed", "BUDGET_TOO_LOW"])
async def test_a_mutation_whose_caller_left_is_followed_to_its_end(serve, ending):
    server = AdcpServer("acme", "1", store="memory://")
    began, go_on = asyncio.Event(), asyncio.Event()

    @server.tool
    async def create_media_buy(request, ctx):
        began.set()
        await go_on.wait()
        if ending != "completed":
            raise AdcpError(ending, "No")
        return buy_reply()

    serve(server=server)
    call = asyncio.create_task(book(server))
    await began.wait()
    call.cancel()
    await asyncio.wait([call])
    go_on.set()
    async with asyncio.timeout(30):
        while len(await outcomes(server)) < 2:
            await asyncio.sleep(0.01)
    assert await outcomes(server) == [ending, "cancelled"]


async def test_a_reply_of_any_shape_from_middleware_is_sent_and_recorded(serve):
    server, odd = agent.build("memory://"), ToolResponse(b'{"errors": 7}', "CLOSED", True)

    @server.middleware
    async def closed(call, call_next):
        return odd

    serve(server=server)
    assert await server.invoke("get_products", products_request(), ACME) is odd
    assert await outcomes(server) == ["CLOSED"]
