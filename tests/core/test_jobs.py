"""Scheduled jobs, in one process. Workers that are killed are in `tests/chaos/test_jobs.py`."""

import asyncio
import threading
import time
from contextlib import asynccontextmanager

import pytest

from adcp_http import (
    AdcpServer,
    DocumentChanged,
    HttpTransportOptions,
    StoreUnavailable,
    create_app,
)
from adcp_http.core import jobs
from tests.support.stores import until


@pytest.fixture
async def server():
    server = AdcpServer("acme", "1", store="memory://")
    yield server
    await server.close()


def app_for(server, **options):
    return create_app(server, HttpTransportOptions(auth="none", **options))


def at(monkeypatch, seconds):
    """Sets the schedule's clock, and leaves the store's alone."""
    clock = type("Clock", (), {"time": lambda: 1e9 + seconds, "monotonic": time.monotonic})
    monkeypatch.setattr(jobs, "time", clock)


async def test_a_job_has_the_state_and_runs_when_asked():
    @asynccontextmanager
    async def lifespan(server):
        yield {"rate": 7}

    server = AdcpServer("acme", "1", store="memory://", lifespan=lifespan)

    @server.every(seconds=3600)
    async def rates(ctx):
        await ctx.shared.put("rates", "today", ctx.state["rate"])
        return "done"

    assert [await server.jobs.run("rates") for _ in "12"] == ["done", "done"]
    assert await server.shared.get("rates", "today") == 7
    assert await server.jobs.run_due() == {}
    with pytest.raises(LookupError, match="did you mean rates"):
        await server.jobs.run("rate")
    await server.close()


@pytest.mark.parametrize(
    ("asked", "ran"),
    [
        ([0, 1, 1800, 3600, 3601, 7200], [0, 3600, 7200]),
        ([5, 3601, 7209, 10_800], [5, 3601, 7209, 10_800]),  # An unpunctual scheduler.
        ([0, 36_000, 36_001, 39_000, 39_600], [0, 36_000, 39_600]),  # Nothing is caught up.
        ([0, 4000, 7200], [0, 4000, 7200]),  # A late run does not shift the rest.
    ],
)
async def test_what_is_due_runs_once_a_period(server, monkeypatch, asked, ran):
    runs = []

    @server.every(seconds=3600)
    async def hourly(ctx):
        runs.append(moment)

    for moment in asked:
        at(monkeypatch, moment)
        await asyncio.gather(server.jobs.run_due(), server.jobs.run_due())
    assert runs == ran


async def test_a_run_that_is_asked_for_waits_for_the_one_under_way(server):
    events = []

    @server.every(seconds=60)
    async def slow(ctx):
        events.append("in")
        await asyncio.sleep(0.02)
        events.append("out")

    await asyncio.gather(*(server.jobs.run("slow") for _ in range(3)))
    assert events == ["in", "out"] * 3


@pytest.mark.parametrize("error", [KeyError("secret"), SystemExit(1), asyncio.CancelledError()])
async def test_a_failure_is_logged_and_stops_neither_that_job_nor_another(server, caplog, error):
    runs = []

    @server.every(seconds=0.02)
    async def failing(ctx):
        runs.append("failing")
        raise error

    @server.every(seconds=0.02)
    def sound(ctx):
        runs.append("sound")

    async with app_for(server).lifespan():
        await until(lambda: min(runs.count("failing"), runs.count("sound")) >= 3)
    assert "Job failing failed" in caplog.text
    failed, succeeded = await server.jobs.list()
    assert failed.error in ("KeyError", "RuntimeError")
    assert (failed.succeeded_at, succeeded.error, succeeded.running) == (None, None, False)


async def test_a_run_that_hangs_is_stopped(server):
    @server.every(seconds=60, timeout=0.01)
    async def hangs(ctx):
        await asyncio.Event().wait()

    assert await server.jobs.run_due() == {"hangs": "failed"}
    with pytest.raises(TimeoutError):
        await server.jobs.run("hangs")


async def test_a_job_walks_a_collection_over_all_callers(server):
    callers = ["a", "a0", "a-b", "a/b", "~", "é %", "x" * 400]
    for caller in callers:
        for id in "12":
            await server.store_for(caller).put("buys", id, caller, index={"live": id == "1"})
    await server.store_for("other").put("creatives", "1", {})
    await server.shared.put("buys", "1", "shared", index={"live": True})

    @server.every(seconds=60)
    async def walk(ctx):
        async for principal, id, buy in ctx.each("buys", where={"live": True}):
            await ctx.store_for(principal).put("seen", id, buy)
        return [principal async for principal in ctx.callers()]

    found = await server.jobs.run("walk")
    assert len(found) == len(callers) + 1
    assert set(found) > {*callers[:-1], "other"}
    for caller in callers:
        assert [pair async for pair in server.store_for(caller).items("seen")] == [("1", caller)]


async def test_a_plain_job_runs_in_a_thread_with_no_await(server):
    await server.store_for("acme").put("buys", "1", 5)

    @server.every(seconds=60)
    def plain(ctx):
        for principal, id, buy in ctx.each("buys"):
            with ctx.transaction() as together:
                together.store_for(principal).put("buys", id, buy + 1)
                together.shared.put("totals", "all", together.store_for(principal).hold("buys", id))
        with pytest.raises(ZeroDivisionError), ctx.transaction() as together:
            together.shared.put("totals", "all", 0)
            raise ZeroDivisionError
        assert ctx.send_webhook(None, {}) is False
        return threading.current_thread(), ctx.store_for("acme").get("buys", "1")

    thread, buy = await server.jobs.run("plain")
    assert thread is not threading.current_thread()
    assert buy == await server.shared.get("totals", "all") == 6


async def test_a_transaction_does_not_overwrite_a_change_made_meanwhile(server):
    @server.every(seconds=60)
    async def racing(ctx):
        async with ctx.transaction() as together:
            await together.shared.get("totals", "all")
            await server.shared.put("totals", "all", "theirs")
            await together.shared.put("totals", "all", "ours")

    with pytest.raises(DocumentChanged):
        await server.jobs.run("racing")
    assert await server.shared.get("totals", "all") == "theirs"


async def test_shutdown_lets_a_run_finish_before_the_lifespan_ends():
    events = []

    @asynccontextmanager
    async def lifespan(server):
        yield
        events.append("closed")

    server = AdcpServer("acme", "1", store="memory://", lifespan=lifespan)

    @server.every(seconds=0.01)
    async def job(ctx):
        events.append("in")
        await asyncio.sleep(0.1)
        events.append("out")

    before = asyncio.all_tasks()
    async with app_for(server).lifespan():
        await until(lambda: events[-1:] == ["in"])
    assert events[-3:] == ["in", "out", "closed"]
    assert not [task for task in asyncio.all_tasks() - before if task.get_name() == "job"]


async def test_a_run_that_is_cut_short_is_made_again_but_not_for_ever(sqlite_url):
    server, runs = AdcpServer("acme", "1", store=sqlite_url), []

    @server.every(seconds=86_400)
    async def daily(ctx):
        runs.append(1)
        await asyncio.Event().wait()

    for count in range(1, jobs.MOST_TRIES + 1):
        async with app_for(server, shutdown_grace_seconds=0.01).lifespan():
            await until(lambda count=count: len(runs) == count)
    assert await server.jobs.run_due() == {}
    await server.close()


async def test_a_run_that_has_passed_to_another_worker_is_stopped_and_cannot_write(server):
    contexts = []

    @server.every(seconds=60)
    async def job(ctx):
        contexts.append(ctx)
        if len(contexts) == 1:
            await asyncio.Event().wait()

    app_for(server, lease_seconds=0.3)
    first = asyncio.create_task(server.jobs.run_due())
    await until(lambda: contexts)

    async def taken_over():
        await server.store.commit([jobs.Delete(jobs.LEASES + "job")])  # As when a worker is frozen.
        await server.jobs.run_due()
        return len(contexts) == 2

    await until(taken_over)
    assert await first == {"job": "interrupted"}
    with pytest.raises(RuntimeError, match="passed to another worker"):
        await contexts[0].shared.put("totals", "all", 1)


async def test_a_job_that_is_registered_late_runs_too(server):
    runs = []
    async with app_for(server).lifespan():

        @server.every(seconds=60)
        async def late(ctx):
            runs.append(1)

        await until(lambda: runs)


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), float("inf"), "60", None])
def test_a_period_must_be_a_positive_number(seconds):
    with pytest.raises(ValueError, match="seconds is a number above 0"):
        AdcpServer("acme", "1").every(seconds=seconds)(lambda ctx: None)


def test_other_mistakes_are_named_at_once():
    server = AdcpServer("acme", "1")

    def job(ctx):
        pass

    with pytest.raises(TypeError, match=r"must take \(ctx\)"):
        server.every(seconds=1)(lambda: None)
    with pytest.raises(ValueError, match="cannot be timed out"):
        server.every(seconds=1, timeout=1)(job)
    server.every(seconds=1)(job)
    with pytest.raises(ValueError, match="already has a job named job"):
        server.every(seconds=2)(job)


async def test_a_job_goes_on_after_an_outage_of_the_store(server, monkeypatch, caplog):
    runs = []

    async def unavailable(*_, **__):
        raise StoreUnavailable("down")

    @server.every(seconds=0.02)
    async def job(ctx):
        runs.append(1)
        if len(runs) == 1:
            outage.setattr(server.store, "get", unavailable)
            outage.setattr(server.store, "commit", unavailable)

    monkeypatch.setattr(jobs, "PAUSE_SECONDS", 0.01)
    async with app_for(server, lease_seconds=0.1).lifespan():
        with monkeypatch.context() as outage:
            await until(lambda: "Job job is waiting for the store" in caplog.text)
        assert len(runs) == 1
        await until(lambda: len(runs) >= 3)


@pytest.mark.parametrize("step", ["put", "send_webhook"])
async def test_a_job_that_forgets_an_await_fails(server, step):
    @server.every(seconds=60)
    async def forgetful(ctx):
        if step == "put":
            ctx.store_for("ann").put("notes", "a", 1)
        else:
            ctx.send_webhook({"url": "https://buyer.example/hook"}, {})

    with pytest.raises(RuntimeError, match=rf"await is missing before \.{step}"):
        await server.jobs.run("forgetful")
