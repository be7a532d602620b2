import asyncio
import threading
import time
from types import SimpleNamespace

import pytest

from adcp_http import NO_EFFECT, AdcpError
from adcp_http.core.replies import InvalidReply
from tests.support.bookings import Gate, book, bookings, buy, code, lapse
from tests.support.clock import Clock
from tests.support.samples import buy_reply, buy_request
from tests.support.stores import until

KEY = "a-key-of-some-length"
SHORT_LEASE = {"lease_seconds": 0.1}
IN_FLIGHT = "IDEMPOTENCY_IN_FLIGHT"


async def crash(request, ctx):
    await book(request, ctx)
    raise ConnectionError


async def never_happened(request, ctx):
    return NO_EFFECT


def later_by(seconds):
    return SimpleNamespace(time=lambda: time.time() + seconds, monotonic=time.monotonic)


def gated(gate):
    async def handler(request, ctx):
        await gate.wait()
        return await book(request, ctx)

    return handler


async def left_unknown(server_with, handler=crash, **changes):
    server = server_with(handler)
    await buy(server, buy_request(KEY, **changes))
    (outcome,) = await server.unsettled.list()
    return outcome


async def test_an_outcome_is_described_without_secrets(on_sqlite):
    authentication = {"schemes": ["Bearer"], "credentials": "s" * 40}
    webhook = {"url": "https://buyer.example/hook", "operation_id": "1", "token": "t" * 20}
    webhook["authentication"] = authentication
    outcome = await left_unknown(on_sqlite, push_notification_config=webhook)
    assert (outcome.tool, outcome.principal) == ("create_media_buy", "alice")
    assert (outcome.reason, outcome.reply) == ("it raised ConnectionError", None)
    assert outcome.request["packages"] == buy_request()["packages"]
    assert outcome.writes[0].startswith("buys/mb_") and outcome.downstream_key
    assert not any(secret in repr(outcome) for secret in (KEY, "s" * 40, "t" * 20))


@pytest.mark.parametrize("keep_writes", [True, False])
async def test_accepting_answers_retries_with_the_reply_given(on_each_store, keep_writes):
    outcome, operator = await left_unknown(on_each_store), on_each_store(book)
    with pytest.raises(ValueError, match="produced no reply"):
        await operator.unsettled.accept(outcome.id)
    with pytest.raises(InvalidReply, match="packages"):
        await operator.unsettled.accept(outcome.id, {"media_buy_id": "mb_1"})
    assert await operator.unsettled.list() == [outcome]
    assert await operator.unsettled.get(outcome.id) == outcome

    reply = buy_reply()
    await operator.unsettled.accept(outcome.id, reply, keep_writes=keep_writes)
    assert await operator.unsettled.get(outcome.id) is None
    retry = await buy(operator, buy_request(KEY))
    assert (retry["media_buy_id"], retry["replayed"]) == (reply["media_buy_id"], True)
    assert len(await bookings(operator)) == int(keep_writes)
    assert await operator.unsettled.list() == []


@pytest.mark.parametrize("version", [{"adcp_major_version": 3}, {"adcp_version": "3.2"}])
async def test_accepting_uses_the_reply_that_the_call_produced(on_sqlite, version):
    async def overtaken(request, ctx):
        await ctx.shared.get("stock", "video")
        await operator.shared.put("stock", "video", 1)
        return await book(request, ctx)

    operator = on_sqlite(book)
    outcome = await left_unknown(on_sqlite, overtaken, **version)
    await operator.unsettled.accept(outcome.id)
    assert await buy(operator, buy_request(KEY, **version)) == outcome.reply | {"replayed": True}
    assert await bookings(operator) == [outcome.reply["media_buy_id"]]


async def test_releasing_lets_a_retry_run_and_only_one_operator_wins(on_each_store):
    outcome, a, b = await left_unknown(on_each_store), on_each_store(book), on_each_store(book)
    releases = (server.unsettled.release(outcome.id) for server in (a, b))
    results = await asyncio.gather(*releases, return_exceptions=True)
    assert sorted(isinstance(result, LookupError) for result in results) == [False, True]
    assert [(await buy(a, buy_request(KEY)))["media_buy_id"]] == await bookings(a)


@pytest.mark.parametrize("id", ["0" * 40, "", "é/../x"])
async def test_an_unknown_id_is_named(on_sqlite, id):
    with pytest.raises(LookupError, match="No call"):
        await on_sqlite(book).unsettled.release(id)


async def test_a_call_that_is_running_cannot_be_settled(on_sqlite):
    gate = Gate()
    worker, operator = on_sqlite(gated(gate), options=SHORT_LEASE), on_sqlite(book)
    running = await gate.behind(buy(worker, buy_request(KEY)))
    await lapse(worker)
    (outcome,) = await operator.unsettled.list()

    worker.store.down, worker.store.scale["lease"] = False, 600
    await until(lambda: operator.store.scan("lease/", limit=1))
    assert await operator.unsettled.list() == []
    with pytest.raises(LookupError, match="is running"):
        await operator.unsettled.release(outcome.id)
    gate.opened.set()
    assert code(await running) is None


async def test_a_paused_worker_cannot_commit_after_its_call_was_settled(on_each_store, caplog):
    gate = Gate()
    paused, operator = on_each_store(gated(gate), options=SHORT_LEASE), on_each_store(book)
    late = await gate.behind(buy(paused, buy_request(KEY)))
    await lapse(paused)
    (outcome,) = await operator.unsettled.list()
    await operator.unsettled.accept(outcome.id, reply := buy_reply())

    paused.store.down = False
    gate.opened.set()
    assert (await late)["media_buy_id"] == reply["media_buy_id"]
    assert await bookings(operator) == []
    assert outcome.downstream_key in caplog.text


async def test_reconciling_stores_what_the_ad_server_has(on_each_store):
    asked = []

    async def found(request, ctx):
        asked.append(ctx.downstream_key)
        return await book(request, ctx)

    outcome = await left_unknown(on_each_store)
    patient = {"in_flight_wait_seconds": 60}
    workers = [on_each_store(crash, reconcile=found, options=patient) for _ in range(2)]
    replies = await asyncio.gather(*(buy(workers[n % 2], buy_request(KEY)) for n in range(10)))
    assert all(reply == replies[0] and reply["replayed"] for reply in replies)
    assert await bookings(workers[0]) == [replies[0]["media_buy_id"]]
    assert asked == [outcome.downstream_key]


async def test_reconciling_to_no_effect_runs_the_handler_afresh(on_each_store, monkeypatch):
    async def untidy(request, ctx):
        await book(request, ctx)
        request.clear()
        return NO_EFFECT

    async def handler(request, ctx):
        assert request["packages"]
        return await book(request, ctx)

    await left_unknown(on_each_store)
    server = on_each_store(handler, reconcile=untidy, options={"in_flight_wait_seconds": 0})
    # The ad server may yet take the order that the handler gave up on.
    assert code(await buy(server, buy_request(KEY))) == IN_FLIGHT
    monkeypatch.setattr("adcp_http.core.idempotency.attempts.time", later_by(121))
    assert [(await buy(server, buy_request(KEY)))["media_buy_id"]] == await bookings(server)


@pytest.mark.parametrize("verdict", [ConnectionError(), AdcpError("BUDGET_TOO_LOW", "No"), None])
async def test_a_failure_to_reconcile_settles_nothing(on_sqlite, verdict):
    async def unsure(request, ctx):
        if verdict:
            raise verdict

    outcome, server = await left_unknown(on_sqlite), on_sqlite(book, reconcile=unsure)
    assert code(await buy(server, buy_request(KEY))) == IN_FLIGHT
    assert await server.unsettled.list() == [outcome]


async def test_no_effect_is_not_believed_while_a_silent_worker_may_still_act(on_sqlite):
    gate = Gate()
    slow = on_sqlite(gated(gate), options=SHORT_LEASE)
    other = on_sqlite(book, reconcile=never_happened)
    running = await gate.behind(buy(slow, buy_request(KEY)))
    await lapse(slow)
    assert code(await buy(other, buy_request(KEY))) == IN_FLIGHT

    slow.store.down = False
    gate.opened.set()
    assert [(await running)["media_buy_id"]] == await bookings(other)


async def test_no_effect_is_not_believed_if_it_was_asked_too_early(on_sqlite, monkeypatch):
    async def slow_to_answer(request, ctx):
        monkeypatch.setattr("adcp_http.core.idempotency.attempts.time", later_by(121))
        return NO_EFFECT

    outcome, server = await left_unknown(on_sqlite), on_sqlite(book, reconcile=slow_to_answer)
    assert code(await buy(server, buy_request(KEY))) == IN_FLIGHT
    assert await server.unsettled.list() == [outcome]


async def test_no_effect_is_not_believed_straight_after_a_time_out(on_sqlite, monkeypatch):
    finished = threading.Event()
    Clock(monkeypatch, stopped_at=time.time())
    stuck = on_sqlite(lambda *_: finished.wait(60), options={"call_timeout_seconds": 0.05})
    other = on_sqlite(book, reconcile=never_happened)
    await buy(stuck, buy_request(KEY))
    assert code(await buy(other, buy_request(KEY))) == IN_FLIGHT
    finished.set()
    Clock(monkeypatch).advance(1)
    assert [(await buy(other, buy_request(KEY)))["media_buy_id"]] == await bookings(other)
