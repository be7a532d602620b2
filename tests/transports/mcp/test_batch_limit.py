"""A batch counts towards the rate limit as its calls."""

from tests.support.rpc import Rpc, request
from tests.transports.mcp.agent import ALICE, adcp_agent
from tests.transports.mcp.serving import app_of


async def post_batch(rpc, size):
    batch = [request("ping") for _ in range(size)]
    return await rpc.http.post("http://localhost/mcp", json=batch, headers=rpc.headers)


async def test_a_batch_over_the_limit_is_refused_whole():
    server = adcp_agent("memory://")
    async with Rpc(app=app_of(server, stateless=True, rate_limit_max=5), token=ALICE) as rpc:
        refused, served, after = [await post_batch(rpc, size) for size in (32, 4, 1)]
    await server.close()
    assert refused.status_code == 429 and "counts as its 32 calls" in refused.text
    assert (len(served.json()), served.headers["ratelimit-remaining"]) == (4, "0")
    assert after.status_code == 429


async def test_workers_share_the_count_of_batches(sqlite_url):
    servers = [adcp_agent(sqlite_url) for _ in range(2)]
    a, b = (Rpc(app=app_of(s, stateless=True, rate_limit_max=40), token=ALICE) for s in servers)
    async with a, b:
        statuses = [(await post_batch(rpc, 32)).status_code for rpc in (a, b)]
    for server in servers:
        await server.close()
    assert statuses == [200, 429]
