"""Runs our contender: under plain uvicorn, or in this process on orders that come on stdin.

An order is {"job", "seconds"}. With no seconds, it makes one call and sends back the reply.
"""

import json
import sys
import time
import tracemalloc

from benchmarks.peers import read_setup, run_uvicorn


def _orders():
    for line in sys.stdin:
        order = json.loads(line)
        yield order["job"], _Tally(order["seconds"])


class _Tally:
    def __init__(self, seconds):
        self.seconds, self.start, self.calls, self.wrong = seconds, time.perf_counter(), 0, 0

    def goes_on(self):
        return not self.calls or time.perf_counter() - self.start < self.seconds

    def count(self, wrong):
        self.calls += 1
        self.wrong += wrong

    def report(self, reply, **more):
        elapsed = time.perf_counter() - self.start
        figures = {"calls": self.calls, "wrong": self.wrong, "seconds": elapsed, **more}
        print(json.dumps(figures | {"reply": None if self.seconds else reply}), flush=True)


def serve_lambda(handler):
    for job, tally in _orders():
        while tally.goes_on():
            response = handler(job["event"], None)
            tally.count(response["statusCode"] != 200 or job["mark"] not in response["body"])
        tally.report(response["body"])


def serve_traced(app):
    """Gives the peak of Python's heap during one request to an ASGI app."""
    import uvloop

    async def serve():
        for job, tally in _orders():
            request = {"type": "http.request", "body": job["body"].encode()}
            tracemalloc.start()
            sent = await post(app, job["headers"], request)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            body = b"".join(message["body"] for message in sent[1:]).decode()
            tally.count(sent[0]["status"] != 200 or job["mark"] not in body)
            tally.report(body, heap=peak / 2**20)

    uvloop.run(serve())


async def post(app, headers, request):
    import asyncio

    incoming, sent = asyncio.Queue(), []
    incoming.put_nowait(request)

    async def send(message):
        sent.append(message)

    fields = [(name.encode(), value.encode()) for name, value in headers.items()]
    scope = {"type": "http", "method": "POST", "scheme": "http", "path": "/mcp", "headers": fields}
    await app(scope | {"query_string": b"", "client": ("127.0.0.1", 1)}, incoming.get, send)
    return sent


if __name__ == "__main__":
    setup = read_setup()
    if setup.mode == "lambda":
        from adcp_http.aws import handler

        serve_lambda(handler)
    elif setup.mode == "traced":
        from adcp_http import app

        serve_traced(app)
    else:
        run_uvicorn("adcp_http:app", setup)
