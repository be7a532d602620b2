"""Runs our contender as `BENCH_SETUP` says: under plain uvicorn, or as a cold Lambda function."""

import gc
import signal
import sys

from benchmarks.peers import read_setup, run_uvicorn


def compile_every_tool():
    """Leaves the reference seller as it is once each tool has been called in each release."""
    from adcp_http.core.protocol.schemas import contracts
    from adcp_http.seller import server

    for tool in server.tools:
        for contract in contracts(tool).values():
            _ = contract.request, contract.response("completed")


def report_blocks():
    """On SIGUSR1, prints how many blocks of memory Python holds once its garbage is gone."""

    def report(*_):
        gc.collect()
        print("BLOCKS", sys.getallocatedblocks(), flush=True)

    signal.signal(signal.SIGUSR1, report)


def remove_middleware():
    """To price it. What is left trusts everyone, and only reads the headers and the body."""
    from adcp_http import AuthInfo
    from adcp_http.exchange import EXCHANGE, open_exchange
    from adcp_http.middleware.stack import MiddlewareStack

    buyer = AuthInfo("buyer")

    async def unguarded(stack, scope, receive, send):
        if scope["type"] == "http":
            exchange = scope[EXCHANGE] = open_exchange(scope)
            exchange.ip, exchange.scheme, exchange.host = "127.0.0.1", "http", "localhost"
            exchange.auth_info, exchange.body, message = buyer, b"", {"more_body": True}
            while message.get("more_body"):
                message = await receive()
                exchange.body += message.get("body", b"")
        await stack.app(scope, receive, send)

    MiddlewareStack.__call__ = unguarded


if __name__ == "__main__":
    setup = read_setup(is_ours=True)
    if setup.mode == "lambda":
        from adcp_http.aws import handler

        for event in setup.events:
            print("REPLY", handler(event, None)["body"], flush=True)
    else:
        if setup.prepare:
            globals()[setup.prepare]()
        run_uvicorn("adcp_http:app", setup)
