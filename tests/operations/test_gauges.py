import asyncio

import pytest

from adcp_http.webhooks.outbox import enqueue
from tests.operations.agent import METRICS_TOKEN
from tests.support.clock import Clock
from tests.support.operating import scrape
from tests.support.samples import buy_reply, buy_request

pytestmark = pytest.mark.anyio


async def test_gauges_show_what_waits_and_fall_when_it_is_dealt_with(serve, monkeypatch):
    app, rpc = serve()
    server, clock, broken = app.server, Clock(monkeypatch), [True]
    for part in app.runtime.jobs, app.runtime.webhooks:
        monkeypatch.setattr(part, "start", lambda: None)

    @server.every(seconds=60)
    async def report(ctx):
        assert not broken

    async def gauges():
        found = await scrape(rpc.http, "http://localhost", METRICS_TOKEN)
        return {" ".join(key).removeprefix("adcp_"): value for key, value in found.items()}

    async def hangs_up(request, ctx):
        raise ConnectionError

    await rpc.call("create_media_buy", buy_request(ext={"crash_unless": "none"}))
    handed_off = [
        await rpc.call("create_media_buy", buy_request(ext={"hand_off": 1})) for _ in "ab"
    ]
    failures = await asyncio.gather(
        server.tasks.complete(handed_off[0]["task_id"], hangs_up),
        server.jobs.run("report"),
        return_exceptions=True,
    )
    assert [type(each) for each in failures] == [ConnectionError, AssertionError]
    unsendable = {"url": "https://buyer.test/", "authentication": {"schemes": ["none"]}}
    await server.store.commit(enqueue(unsendable, {}, owner="acme"))
    await rpc.initialize()
    clock.advance(1000)

    now = await gauges()
    assert [now[name] for name in ("unknown_outcomes", "open_tasks", "outbox_depth")] == [2, 2, 1]
    assert [now["job_failing report"], now["dead_letters"]] == [1, 0]
    assert [now["sessions known"], now["sessions anonymous"]] == [1, 0]
    assert now["sessions_limit anonymous"] == 50_000
    for name in "unknown_outcome_oldest_age", "open_task_oldest_age", "outbox_oldest_overdue":
        assert 1000 <= now[f"{name}_seconds"] < 1200
    assert 940 <= now["job_overdue_seconds report"] < 1140

    broken.clear()
    await server.jobs.run("report")
    await server.unsettled.release((await server.unsettled.list())[0].id)
    for reply in handed_off:
        await server.tasks.complete(reply["task_id"], buy_reply())
    await server.webhooks.drain()
    await rpc.delete()
    after = await gauges()
    assert after["dead_letters"] == 1
    fallen = [
        name
        for name in after
        if name.startswith(("unknown", "open", "outbox", "job_fail", "job_over", "sessions "))
    ]
    assert [after[name] for name in fallen] == [0] * 10

    [letter] = await server.webhooks.dead_letters()
    await server.webhooks.retry(letter["id"], send_now=False)
    assert (await gauges())["dead_letters"] == 0
    assert [each.action for each in await server.actions.list(target=letter["id"])] == [
        "webhooks.retry"
    ]
