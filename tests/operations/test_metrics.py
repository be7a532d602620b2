import asyncio
from pathlib import Path

import pytest

from adcp_http import ConfigError
from adcp_http.store import Add, StoreUnavailable, open_store
from adcp_http.store import batches as groups
from tests.operations.agent import METRICS_TOKEN, SETTINGS, TOKEN
from tests.support.operating import scrape, stop
from tests.support.rpc import Rpc, tool_call
from tests.support.samples import products_request
from tests.support.services import RedisServer
from tests.support.worker import Worker

URL = "http://localhost"
COMPLETED = ("adcp_calls_total", "completed", "get_products")


@pytest.mark.slow
async def test_any_worker_reports_the_totals_of_all_even_those_that_stopped(tmp_path):
    settings = SETTINGS | {"MCP_METRICS_TOKEN": METRICS_TOKEN}
    with Worker(tmp_path, **settings) as one, Worker(tmp_path, **settings) as two:
        async with Rpc(one.url, two.url, token=TOKEN) as rpc, asyncio.timeout(60):
            for _ in range(10):
                await rpc.call("get_products", products_request())
            while (await scrape(rpc.http, one.url, METRICS_TOKEN))[COMPLETED] < 10:
                await asyncio.sleep(0.1)
            await rpc.call("get_products", products_request(), url=two.url)
            stop(two)
            totals = await scrape(rpc.http, one.url, METRICS_TOKEN)
    assert totals[COMPLETED] == 11
    assert totals["adcp_call_duration_seconds_count", "get_products"] == 11
    assert totals["adcp_call_duration_seconds_bucket", "120.0", "get_products"] == 11
    assert totals["adcp_call_duration_seconds_sum", "get_products"] > 0


async def test_labels_are_bounded_whatever_handlers_and_callers_invent(serve):
    _, rpc = serve()
    for code in "PRODUCT_NOT_FOUND", *(f"INVENTED_{n}" for n in range(20)):
        await rpc.call("get_products", products_request(ext={"error": code}))
        await rpc.post(tool_call(f"tool_{code}"))
    await rpc.post(tool_call("get_products"), headers={"authorization": "Bearer wrong"})
    totals = await scrape(rpc.http, URL, METRICS_TOKEN)
    assert {key: n for key, n in totals.items() if key[0].endswith("_total")} == {
        ("adcp_calls_total", "PRODUCT_NOT_FOUND", "get_products"): 1,
        ("adcp_calls_total", "other_error", "get_products"): 20,
        ("adcp_refusals_total", "auth_invalid", "401"): 1,
    }


@pytest.mark.parametrize("token", ["", TOKEN, METRICS_TOKEN[:-1]])
@pytest.mark.parametrize(
    "options", [{}, {"metrics_token": None}, {"auth": "none", "auth_tokens": {}}]
)
async def test_they_are_not_public_nor_open_to_buyers(serve, token, options):
    _, rpc = serve(**options)
    headers = {"authorization": f"Bearer {token}"} if token else {}
    response = await rpc.http.get(f"{URL}/metrics", headers=headers)
    assert response.status_code == 401
    assert "MCP_METRICS_TOKEN" in response.text


async def test_the_generated_token_reads_them_at_any_host(serve):
    _, rpc = serve(auth_tokens={}, metrics_token=None)
    await rpc.post(tool_call("get_adcp_capabilities"), headers={"authorization": ""})
    totals = await scrape(rpc.http, "http://pod.invalid", Path(".adcp/token").read_text().strip())
    assert totals["adcp_calls_total", "completed", "get_adcp_capabilities"] == 1


@pytest.mark.parametrize("lands", [True, False])
async def test_a_failed_report_is_counted_exactly_once(serve, lands):
    store = open_store("memory://")
    commit, failures = store.commit, [StoreUnavailable("It hung up")]

    async def unsure_commit(operations, **how):
        if failures and any(isinstance(each, Add) for each in operations):
            if lands:
                await commit(operations, **how)
            raise failures.pop()
        return await commit(operations, **how)

    store.commit = unsure_commit
    _, rpc = serve(store)
    for _ in range(2):
        await rpc.call("get_products", products_request())
        totals = await scrape(rpc.http, URL, METRICS_TOKEN)
    assert not failures
    assert totals[COMPLETED] == 2


async def test_turned_off_they_have_no_route_and_take_no_token(serve):
    _, rpc = serve(metrics=False, metrics_token=None)
    assert (await rpc.http.get(f"{URL}/metrics")).status_code == 404
    with pytest.raises(ConfigError, match="MCP_METRICS_TOKEN"):
        serve(metrics=False)


@pytest.mark.slow
async def test_closing_does_not_wait_out_a_hung_store_for_the_last_report(serve, monkeypatch):
    monkeypatch.setattr(groups, "TIMEOUT", 3600)
    with RedisServer() as redis:
        app, rpc = serve(redis.url, shutdown_grace_seconds=3600)
        await scrape(rpc.http, URL, METRICS_TOKEN)
        redis.pause()
        await rpc.call("get_products", products_request())
        await asyncio.wait_for(app.close(), 60)
        redis.resume()
        assert (await scrape(rpc.http, URL, METRICS_TOKEN))[COMPLETED] == 1
        await app.close()


async def test_a_jobs_runs_are_counted_by_outcome(serve):
    app, rpc = serve()
    divisors = [0, 0, 1]

    @app.server.every(seconds=3600)
    async def divide(ctx):
        return 1 / divisors.pop()

    await app.server.jobs.run("divide")
    for _ in "12":
        with pytest.raises(ZeroDivisionError):
            await app.server.jobs.run("divide")
    totals = await scrape(rpc.http, URL, METRICS_TOKEN)
    runs = [totals["adcp_job_runs_total", "divide", each] for each in ("completed", "failed")]
    assert runs == [1, 2]
    assert totals["adcp_job_last_success_timestamp_seconds", "divide"] > 1e9
