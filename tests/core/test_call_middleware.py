import asyncio
import copy
import json

import pytest

from adcp_http import AdcpError, AdcpServer, ToolResponse
from tests.support.a2a import A2a, data_of, serving
from tests.support.bookings import ALICE, Gate, ask, book, bookings, buy, code
from tests.support.rpc import BOTH, modern, tool_call
from tests.support.samples import buy_request, products_reply, products_request

FORGED = ToolResponse(b'{"forged": true}', "completed")


@pytest.fixture
async def server():
    server = AdcpServer("acme", "1", store="memory://")
    server.gate = None

    @server.tool
    async def get_products(request, ctx):
        if server.gate:
            await server.gate.wait()
        return await ctx.submit() if request["brief"] == "later" else products_reply()

    @server.tool
    async def create_media_buy(request, ctx):
        if server.gate:
            await server.gate.wait()
        if request["packages"][0]["budget"] == 13:
            raise ConnectionError("the ad server hung up")
        return await book(request, ctx)

    yield server
    await server.close()


async def test_it_wraps_every_call_on_each_transport_and_the_first_is_outermost(server):
    seen = []
    async with serving(server) as http:

        @server.middleware  # after the app was made
        async def outer(call, call_next):
            seen.append((call.tool_name, call.auth_info.principal, call.http.path))
            seen.append((response := await call_next(call)).outcome)
            return response

        @server.middleware
        async def inner(call, call_next):
            seen.append("inner")
            return await call_next()

        body, headers = modern(tool_call("create_media_buy", request := buy_request()))
        headers |= {"accept": BOTH, "authorization": "Bearer ann-token"}
        await http.post("/mcp", json=body, headers=headers)
        assert data_of(await A2a(http).send("create_media_buy", request))["replayed"]
        await A2a(http, "0.3", "bob").send("get_products", {"buying_mode": 7})
    assert seen == [
        *(("create_media_buy", "ann", "/mcp"), "inner", "completed"),
        *(("create_media_buy", "ann", "/a2a"), "inner", "replayed"),
        *(("get_products", "bob", "/a2a"), "inner", server.options.schema_error_code),
    ]


async def test_a_refusal_reaches_outer_middleware_and_the_buyer_and_leaves_the_key_free(server):
    outcomes, closed = [], [True]

    @server.middleware
    async def audit(call, call_next):
        outcomes.append((response := await call_next(call)).outcome)
        return response

    @server.middleware
    async def opening_hours(call, call_next):
        if closed:
            raise AdcpError("POLICY_VIOLATION", "We are closed")
        return await call_next(call)

    request = buy_request(context={"trace": 1}, adcp_version="3.1")
    refusal = await buy(server, request)
    assert (refusal["context"], refusal["adcp_version"]) == ({"trace": 1}, "3.1")
    closed.clear()
    assert [(await buy(server, request))["media_buy_id"]] == await bookings(server)
    assert outcomes == ["POLICY_VIOLATION", "completed"]


@pytest.mark.parametrize(
    "change",
    [
        lambda call: call.arguments.update(brand=None),
        lambda call: call.arguments.__delitem__("idempotency_key"),
        lambda call: call.arguments["packages"].append({}),
        lambda call: call.arguments["packages"][0].__setitem__("budget", 1),
        lambda call: setattr(call, "arguments", {}),
        lambda call: setattr(call, "auth_info", None),
    ],
)
async def test_changing_the_call_fails_and_books_nothing(server, change, caplog):
    @server.middleware
    async def meddle(call, call_next):
        change(call)
        return await call_next(call)

    assert code(await buy(server, buy_request())) == "SERVICE_UNAVAILABLE"
    assert caplog.records[0].exc_info[0] in (TypeError, AttributeError)
    assert not await bookings(server)


async def test_call_next_takes_no_other_call(server, caplog):
    @server.middleware
    async def swap(call, call_next):
        return await call_next(buy_request(budget=1))

    assert code(await buy(server, buy_request())) == "SERVICE_UNAVAILABLE"
    assert "a call cannot be changed" in caplog.text


async def test_the_arguments_are_what_the_handler_gets_and_can_be_copied(server):
    seen = []

    @server.middleware
    async def look(call, call_next):
        copy.deepcopy(call.arguments)["packages"][0]["budget"] = 13
        seen.append(json.loads(json.dumps(call.arguments)))
        return await call_next(call)

    request = buy_request()
    as_text = request | {"packages": json.dumps(request["packages"])}
    assert [(await buy(server, as_text))["media_buy_id"]] == await bookings(server)
    assert seen == [request]


async def test_arguments_that_are_no_object_are_empty(server):
    @server.middleware
    async def look(call, call_next):
        assert call.arguments == {}
        return await call_next(call)

    refusal = await server.runtime.invoke("get_products", [1], ALICE)
    assert refusal.outcome == server.options.schema_error_code


async def twice(call, call_next):
    await call_next(call)
    return await call_next(call)


async def twice_at_once(call, call_next):
    return (await asyncio.gather(call_next(call), call_next(call)))[1]


async def refuses_late(call, call_next):
    await call_next(call)
    raise AdcpError("POLICY_VIOLATION", "Too late")


async def crashes(call, call_next):
    await call_next(call)
    raise OSError("the audit log is full")


async def forges(call, call_next):
    await call_next(call)
    return FORGED


async def forgets_to_return(call, call_next):
    await call_next(call)


async def edits(call, call_next):
    response = await call_next(call)
    response.body = FORGED.body
    return response


async def is_cancelled(call, call_next):
    await call_next(call)
    raise asyncio.CancelledError


async def does_not_wait(call, call_next):
    running = asyncio.ensure_future(call_next(call))
    await asyncio.sleep(0)
    running.cancel()
    return FORGED


MISTAKES = [refuses_late, crashes, forges, forgets_to_return, edits, is_cancelled, does_not_wait]


@pytest.mark.parametrize("middleware", [twice, twice_at_once, *MISTAKES])
async def test_a_booking_is_made_once_and_its_reply_reaches_the_buyer(server, middleware, caplog):
    server.middleware(twice)
    server.middleware(middleware)
    first = await buy(server, request := buy_request())
    assert [first["media_buy_id"]] == await bookings(server) and "replayed" not in first
    assert await buy(server, request) == first | {"replayed": True}
    assert (f"Middleware {middleware.__name__} " in caplog.text) == (middleware in MISTAKES)


async def test_an_unknown_outcome_is_not_turned_into_a_refusal(server):
    server.middleware(refuses_late)
    assert code(await buy(server, buy_request(budget=13))) == "SERVICE_UNAVAILABLE"


async def with_timeout(work):
    async with asyncio.timeout(0.01):
        return await work


@pytest.mark.parametrize("limit", [with_timeout, lambda work: asyncio.wait_for(work, 0.01)])
async def test_its_time_out_ends_a_read_but_not_a_booking(server, limit):
    server.gate, timed_out = Gate(), asyncio.Event()

    @server.middleware
    async def impatient(call, call_next):
        try:
            return await limit(call_next(call))
        except TimeoutError:
            timed_out.set()
            raise AdcpError("RATE_LIMITED", "Too slow") from None

    buying = await server.gate.behind(buy(server, buy_request()))
    await timed_out.wait()
    assert code(await ask(server, "get_products", products_request())) == "RATE_LIMITED"
    server.gate.opened.set()
    assert [(await buying)["media_buy_id"]] == await bookings(server)


async def test_a_buyer_who_hangs_up_cancels_no_booking(server):
    server.gate = Gate()
    server.middleware(twice)
    buying = await server.gate.behind(buy(server, request := buy_request()))
    buying.cancel()
    await asyncio.wait([buying])
    assert buying.cancelled()
    server.gate.opened.set()
    assert (await buy(server, request))["replayed"] and len(await bookings(server)) == 1


async def test_a_task_that_it_left_behind_cannot_book_after_the_refusal(server):
    kept = []

    @server.middleware
    async def later(call, call_next):
        kept.append(call_next)
        raise AdcpError("POLICY_VIOLATION", "No")

    assert code(await buy(server, buy_request())) == "POLICY_VIOLATION"
    with pytest.raises(RuntimeError, match="only until its middleware ends"):
        await kept[0]()
    assert not await bookings(server)


@pytest.mark.parametrize("key", [{}, {"idempotency_key": "a-key-of-16-or-more"}])
async def test_a_read_can_be_withheld_unless_it_opened_a_task(server, key):
    server.middleware(refuses_late)
    assert code(await ask(server, "get_products", products_request(**key))) == "POLICY_VIOLATION"
    handed_off = await ask(server, "get_products", products_request(brief="later"))
    assert [handed_off["task_id"]] == [task.id for task in await server.tasks.list()]


async def test_forgetting_to_return_is_explained(server, caplog):
    server.middleware(forgets_to_return)
    assert code(await ask(server, "get_products", products_request())) == "SERVICE_UNAVAILABLE"
    assert "forgets_to_return returned NoneType: return what call_next gives" in caplog.text


@pytest.mark.parametrize("function", [lambda call, call_next: None, with_timeout, "audit"])
async def test_what_cannot_be_middleware_is_refused_at_once(server, function):
    with pytest.raises(TypeError, match=r"async def that takes \(call, call_next\)"):
        server.middleware(function)


async def test_a_read_that_has_written_cannot_be_withheld():
    server = AdcpServer("acme", "1", store="memory://")
    server.middleware(refuses_late)

    @server.tool
    async def get_products(request, ctx):
        await ctx.shared.put("quotes", "q1", 12)
        return {"products": [], "cache_scope": "public"}

    assert (await ask(server, "get_products", products_request()))["products"] == []
    assert await server.shared.get("quotes", "q1") == 12
    await server.close()
