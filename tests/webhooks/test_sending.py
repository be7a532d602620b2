"""`ctx.send_webhook`: the seller's own webhooks share the fate of the call's writes."""

from datetime import date

import pytest
from pydantic import BaseModel

from adcp_http import AdcpError, AdcpServer, AuthInfo, HttpTransportOptions, create_app
from tests.support import samples
from tests.support.receiver import Receiver
from tests.support.signing import verify_webhook
from tests.support.stores import until

ACME = AuthInfo("acme")
NEWS = {"event": "booked"}


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
async def seller():
    servers = []

    def build(handler, store="memory://", options=None, **traits):
        servers.append(server := AdcpServer("acme-sales", "1", store=store))
        handler.__name__ = "create_media_buy"
        server.tool(**traits)(handler)
        given = {"outbound_loopback_only": True} | (options or {})
        create_app(server, HttpTransportOptions(auth="none", **given))
        return server

    yield build
    for server in servers:
        await server.close()


async def book(server, request=None, caller=ACME):
    return await server.invoke("create_media_buy", request or samples.buy_request(), caller)


async def sent(server, receiver):
    await server.webhooks.drain()
    return [request.json for request in receiver.requests]


def sending(config, payload=NEWS, results=None):
    async def handler(request, ctx):
        ([] if results is None else results).append(await ctx.send_webhook(config, payload))
        return samples.buy_reply()

    return handler


async def test_it_arrives_signed_and_once_for_a_call_and_its_replay(seller, receiver, store_url):
    server, request = seller(sending({"url": receiver.url}), store_url), samples.buy_request()
    outcomes = [(await book(server, request)).outcome for _ in "12"]
    [payload] = await sent(server, receiver)
    assert outcomes == ["completed", "replayed"]
    assert payload == NEWS | {"idempotency_key": payload["idempotency_key"]}
    assert verify_webhook(receiver.requests[0], await server.webhooks.jwks())


@pytest.mark.parametrize("rerunnable", [True, False])
@pytest.mark.parametrize("ending", ["refusal", "crash", "invalid reply", "discard"])
async def test_it_is_not_sent_for_a_call_that_stores_nothing(seller, receiver, ending, rerunnable):
    async def handler(request, ctx):
        assert await ctx.send_webhook({"url": receiver.url}, NEWS)
        if ending == "discard":
            ctx.discard_writes()
            return samples.buy_reply()
        if ending == "invalid reply":
            return {}
        raise AdcpError("BUDGET_TOO_LOW", "No") if ending == "refusal" else KeyError

    server = seller(handler, rerunnable=rerunnable)
    assert ((await book(server)).outcome == "completed") == (ending == "discard")
    assert await sent(server, receiver) == []


async def test_only_the_last_run_of_a_call_that_is_rerun_sends(seller, receiver):
    async def handler(request, ctx):
        seen = await ctx.shared.get("stock", "video")
        await ctx.send_webhook({"url": receiver.url}, {"seen": seen})
        if seen is None:
            await server.shared.put("stock", "video", 1)
        return samples.buy_reply()

    server = seller(handler, rerunnable=True)
    assert (await book(server)).outcome == "completed"
    assert [payload["seen"] for payload in await sent(server, receiver)] == [1]


@pytest.mark.parametrize(("settling", "count"), [("accept", 1), ("drop", 0), ("release", 0)])
async def test_it_waits_with_an_unknown_outcome(seller, receiver, settling, count):
    async def handler(request, ctx):
        await ctx.send_webhook({"url": receiver.url}, NEWS)
        raise KeyError

    server = seller(handler)
    await book(server)
    [unknown] = await server.unsettled.list()
    assert unknown.writes == [f"a webhook to {receiver.origin}"]
    assert await sent(server, receiver) == []
    if settling == "release":
        await server.unsettled.release(unknown.id)
    else:
        keep = settling == "accept"
        await server.unsettled.accept(unknown.id, samples.buy_reply(), keep_writes=keep)
    assert len(await sent(server, receiver)) == count


@pytest.mark.parametrize(
    "config",
    [
        {"url": "ftp://127.0.0.1/secret"},
        {"url": "not a secret url"},
        {"url": "http://user:secret@127.0.0.1/"},
        {"url": "http://127.0.0.1/secret", "authentication": {"schemes": ["Basic"]}},
        {},
    ],
)
async def test_an_unusable_registration_never_spoils_a_booking(seller, caplog, config):
    server = seller(sending(config, results=(results := [])))
    assert (await book(server)).outcome == "completed"
    assert results == [False]
    assert "is not sent" in caplog.text and "secret" not in caplog.text
    assert await server.webhooks.drain() == {"delivered": 0, "retrying": 0, "dead": 0}


async def test_by_default_nothing_goes_to_this_machine(seller, receiver):
    handler = sending({"url": receiver.url}, results=(results := []))
    server = seller(handler, options={"outbound_loopback_only": False})
    assert (await book(server)).outcome == "completed"
    assert (results, await sent(server, receiver)) == ([False], [])


async def test_a_handler_can_refuse_a_registration_before_it_books(seller):
    async def handler(request, ctx):
        ctx.check_webhook(None)
        ctx.check_webhook({"url": "ftp://127.0.0.1/"}, field="reporting_webhook.url")

    server = seller(handler)
    error = (await book(server)).structured_content["adcp_error"]
    assert (error["code"], error["field"]) == ("INVALID_REQUEST", "reporting_webhook.url")
    assert await server.unsettled.list() == []


async def test_the_cap_counts_what_is_queued_and_what_the_call_has_added(seller, receiver, caplog):
    results = []

    async def handler(request, ctx):
        await ctx.store.put("buys", "1", {})
        results.append([await ctx.send_webhook({"url": receiver.url}, NEWS) for _ in "12"])
        return samples.buy_reply()

    server = seller(handler, options={"max_webhooks_per_caller": 3})
    for caller in ACME, ACME, AuthInfo("other"):
        assert (await book(server, caller=caller)).outcome == "completed"
    assert results == [[True, True], [True, False], [True, True]]
    assert "MCP_MAX_WEBHOOKS_PER_CALLER" in caplog.text
    assert len(await sent(server, receiver)) == 5
    await book(server)
    assert results[-1] == [True, True]


async def test_a_task_envelope_echoes_its_registration_and_request(seller, receiver):
    async def handler(request, ctx):
        event = {"task_id": "t1", "task_type": "create_media_buy", "status": "working"}
        await ctx.send_webhook(request["push_notification_config"], event)
        return samples.buy_reply()

    server, echoed = seller(handler), {"token": "t" * 16, "operation_id": "op"}
    hook = {"url": receiver.url} | echoed
    await book(server, samples.buy_request(push_notification_config=hook, context={"n": 1}))
    [payload] = await sent(server, receiver)
    assert payload.items() > echoed.items() and payload["context"] == {"n": 1}
    assert payload["timestamp"]


@pytest.mark.parametrize(
    ("changes", "count"),
    [({}, 1), ({"active": False}, 0), ({"event_types": ["creative.status_changed"]}, 0)],
)
async def test_a_subscription_gets_only_what_it_asked_for(seller, receiver, changes, count):
    config = {"url": receiver.url, "subscriber_id": "s1", "event_types": ["creative.purged"]}
    event = {"notification_type": "creative.purged", "idempotency_key": "mine"}
    server = seller(sending(config | changes, event))
    await book(server)
    payloads = await sent(server, receiver)
    assert len(payloads) == count
    for payload in payloads:
        assert payload == event | {"subscriber_id": "s1", "fired_at": payload["fired_at"]}


async def test_a_plain_handler_sends_models_with_a_legacy_login(seller, receiver):
    class Hook(BaseModel):
        url: str = receiver.url
        authentication: dict = {"schemes": ["Bearer"], "credentials": "c" * 32}

    def handler(request, ctx):
        assert ctx.send_webhook(Hook(), {"day": date(2030, 1, 2)}) is True
        return samples.buy_reply()

    server = seller(handler)
    await book(server)
    assert [payload["day"] for payload in await sent(server, receiver)] == ["2030-01-02"]
    assert receiver.requests[0].headers["authorization"] == "Bearer " + "c" * 32


async def test_a_forgotten_await_is_named(seller, receiver, caplog):
    async def handler(request, ctx):
        ctx.send_webhook({"url": receiver.url}, NEWS)
        return samples.buy_reply()

    assert (await book(seller(handler, rerunnable=True))).outcome != "completed"
    assert "An await is missing before .send_webhook()" in caplog.text


async def test_a_function_that_completes_a_task_sends_only_if_it_does(seller, receiver):
    async def handler(request, ctx):
        return await ctx.submit()

    async def refusing(request, ctx):
        await ctx.send_webhook({"url": receiver.url}, {"event": "wrong"})
        raise AdcpError("BUDGET_TOO_LOW", "No")

    server = seller(handler, rerunnable=True)
    task_id = (await book(server)).structured_content["task_id"]
    with pytest.raises(AdcpError):
        await server.tasks.complete(task_id, refusing)
    await server.tasks.complete(task_id, sending({"url": receiver.url}))
    assert [payload["event"] for payload in await sent(server, receiver)] == ["booked"]


async def test_a_jobs_webhooks_count_against_a_caller_or_their_receiver(seller, receiver):
    server = seller(sending(None), options={"max_webhooks_per_caller": 1})
    hook = {"url": receiver.url}

    @server.every(seconds=60)
    async def report(ctx):
        with pytest.raises(KeyError):
            async with ctx.transaction() as together:
                await together.send_webhook(hook, NEWS)
                raise KeyError
        owners = None, None, "acme", "acme"
        return [await ctx.send_webhook(hook, NEWS, principal=owner) for owner in owners]

    assert await server.jobs.run("report") == [True, False, True, False]
    assert len(await sent(server, receiver)) == 2


async def test_a_running_worker_delivers_it_unasked(seller, receiver):
    server = seller(sending({"url": receiver.url}))
    server.webhooks.start()
    await book(server)
    await until(lambda: receiver.accepted)
