"""Our contender. Served by `adcp-http serve`, or run as a program to be called in process."""

import sys

from adcp_http import AdcpServer, AuthInfo
from benchmarks import handlers

server = AdcpServer("bench", "1.0.0")


@server.tool
async def get_products(request, ctx):
    if handlers.reports_progress(request):
        await ctx.progress(1, 2, "Searching")
    return handlers.get_products(request)


@server.tool(rerunnable=True)
async def create_media_buy(request, ctx):
    buy = handlers.create_media_buy(request)
    if "po_number" in request:  # Only some cases ask for this: the peers store just the reply.
        await ctx.store.put("media_buys", buy["media_buy_id"], buy)
    return buy


@server.tool(rerunnable=True)
async def sync_creatives(request):
    return handlers.sync_creatives(request)


@server.tool
async def get_media_buys(request):
    return handlers.get_media_buys(request)


def _serve_in_process(mode):
    from benchmarks import in_process

    if mode == "invoke":
        buyer = AuthInfo("buyer")
        in_process.serve_invoke(
            lambda tool, request: server.invoke(tool, request, buyer),
            failed=lambda response: response.is_error,
            content=lambda response: response.structured_content,
        )
    elif mode == "lambda":
        from adcp_http.aws import handler

        in_process.serve_lambda(handler)
    else:
        from adcp_http import create_app

        in_process.serve_traced(create_app(server))


if __name__ == "__main__":
    if sys.argv[1] == "uvicorn":
        from benchmarks.peers import read_setup, run_uvicorn

        run_uvicorn("adcp_http:app", read_setup())
    else:
        _serve_in_process(sys.argv[1])
