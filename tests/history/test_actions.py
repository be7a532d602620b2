"""The operators' record."""

import getpass

import pytest

from adcp_http import AdcpError, AdcpServer, AuthInfo, acting_as
from tests.support.samples import buy_reply, buy_request

pytestmark = pytest.mark.anyio
ACME = AuthInfo("acme")


async def done(server, **filters):
    return [(a.operator, a.action, a.target) for a in await server.actions.list(**filters)][::-1]


async def test_each_way_to_end_a_task_is_recorded_with_who_did_it(serve):
    server, down = AdcpServer("acme", "1", store="memory://"), [True]

    async def book(request, ctx):
        if down and down.pop():
            raise AdcpError("SERVICE_UNAVAILABLE", "No answer")
        return buy_reply(media_buy_id="mb_1")

    @server.tool(approve=book)
    async def create_media_buy(request, ctx):
        return await ctx.submit()

    @server.every(seconds=3600)
    async def expire(ctx):
        await server.tasks.fail(d, AdcpError("INVALID_STATE", "Too late"))

    serve(server=server)
    replies = [await server.invoke("create_media_buy", buy_request(), ACME) for _ in range(4)]
    a, b, c, d = [reply.handed_off_as for reply in replies]
    with acting_as("ann"):
        with pytest.raises(AdcpError):
            await server.tasks.approve(a)
        await server.tasks.approve(a, again=True)
        await server.tasks.reject(b, AdcpError("TERMS_REJECTED", "Not for us"))
        with pytest.raises(LookupError):
            await server.tasks.approve(b)
        await server.jobs.run("expire")
    await server.tasks.complete(c, buy_reply())

    assert await done(server) == [
        ("ann", "tasks.approve", a),
        ("ann", "tasks.approve", a),
        ("ann", "tasks.reject", b),
        ("job expire", "tasks.fail", d),
        ("ann", "jobs.run", "expire"),
        (getpass.getuser(), "tasks.complete", c),
    ]
    approved, tried = await server.actions.list(target=a)
    assert (tried.details["outcome"], approved.details["media_buy_id"]) == ("unknown", "mb_1")
    assert (await server.actions.list(target=b)).items[0].details["reason"] == "Not for us"
    [booked] = await server.calls.search(media_buy="mb_1")
    assert (booked.caller, booked.ids["task_id"]) == ("acme", [a])


async def test_settling_and_a_new_key_are_recorded(serve):
    server, _ = serve()
    for _ in range(2):
        await server.invoke("create_media_buy", buy_request(ext={"crash_unless": "none"}), ACME)
    first, second = [each.id for each in await server.unsettled.list()]
    with acting_as("ann"):
        await server.unsettled.accept(first, buy_reply(media_buy_id="mb_1"))
        await server.unsettled.release(second)
        key = await server.webhooks.rotate_key()
    assert await done(server) == [
        ("ann", "unsettled.accept", first),
        ("ann", "unsettled.release", second),
        ("ann", "webhooks.rotate_key", key),
    ]
    assert len(await server.calls.search(media_buy="mb_1")) == 1


async def test_the_record_is_filtered_and_paged(serve, store_url):
    server, _ = serve(store_url)
    for number in range(9):
        with acting_as("ann" if number % 2 else "bob"):
            await server.actions.record("orders.pause", f"é/{number % 3}", number=number)
    await server.actions.record("ordersx.pause", "x" * 5000)

    async def numbers(**filters):
        found, cursor = [], None
        while True:
            page = await server.actions.list(limit=2, cursor=cursor, **filters)
            found += [each.details["number"] for each in page]
            if (cursor := page.cursor) is None:
                return found

    assert await numbers(action="orders") == [8, 7, 6, 5, 4, 3, 2, 1, 0]
    assert await numbers(operator="ann") == [7, 5, 3, 1]
    assert await numbers(target="é/1", operator="ann") == [7, 1]
    _, _, until, _, since = await server.actions.list(limit=5)
    assert await numbers(since=since.at, until=until.at) == [7, 6, 5]
    assert len(await server.actions.list(target="x" * 5000)) == 1
