"""The CPU time of a small call with a stored buyer's token, against one with a static token.

One app on SQLite is called in this process, with no HTTP server, whose cost would hide a
difference. The callers take short turns, so a busy machine slows them all alike.
"""

import asyncio
import json
import statistics
import tempfile
import time

from adcp_http import AdcpServer, HttpTransportOptions, create_app
from benchmarks.in_process import post

ROUNDS, CALLS = 300, 100
PARAMS = {"name": "get_products", "arguments": {"buying_mode": "brief", "brief": "video"}}
BODY = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": PARAMS}).encode()


async def get_products(request, ctx):
    return {"products": [], "cache_scope": "public"}


async def cpu_seconds(app, token):
    headers = {"host": "localhost", "content-type": "application/json"}
    headers |= {"accept": "application/json", "authorization": f"Bearer {token}"}
    began = time.process_time()
    for _ in range(CALLS):
        head, body = await post(app, headers, {"type": "http.request", "body": BODY})
        assert head["status"] == 200 and b'"products"' in body["body"], body
    return (time.process_time() - began) / CALLS


async def main(folder):
    server = AdcpServer("acme", "1", store=f"sqlite:///{folder}/adcp.db")
    server.tool(get_products)
    tokens = {"static": "a" * 53}
    settings = {"stateless": True, "call_log": False, "rate_limit_max": 10**9}
    app = create_app(server, HttpTransportOptions(auth_tokens=tokens, **settings))
    async with app.lifespan():
        tokens["stored"] = (await server.buyers.add("stored")).token
        tokens["limited"] = (await server.buyers.add("limited", limit="10000000/hour")).token
        rounds = []
        for number in range(ROUNDS):
            order = list(tokens)[:: 1 if number % 2 else -1]
            rounds.append({name: await cpu_seconds(app, tokens[name]) for name in order})
    for name in tokens:
        each = statistics.median(times[name] for times in rounds) * 1e6
        ratio = statistics.median(times[name] / times["static"] for times in rounds)
        print(f"{name:8} {each:6.1f} µs  {ratio - 1:+.1%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(folder))
