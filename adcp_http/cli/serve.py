"""`adcp-http serve`."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from typing import Any

from adcp_http.cli.common import add_server_argument, positive_number, read_options


def add_command(commands: Any) -> None:
    summary = "Serve an agent over HTTP, or over stdio."
    parser: ArgumentParser = commands.add_parser("serve", help=summary, description=summary)
    add_server_argument(parser)
    parser.add_argument("--host", help="the address to listen on (default: MCP_BIND_HOST)")
    parser.add_argument("--port", type=int, help="default: MCP_PORT, or PORT, or 8000")
    parser.add_argument(
        "--demo", action="store_true", help="the reference seller, on a throwaway store of examples"
    )
    way = parser.add_mutually_exclusive_group()
    way.add_argument("--workers", type=positive_number, default=1, metavar="N", help="default: 1")
    way.add_argument("--reload", action="store_true", help="restart when a file changes")
    way.add_argument("--stdio", action="store_true", help="speak MCP on stdin and stdout")

    def run(chosen: Namespace) -> int:
        if chosen.stdio and (chosen.host is not None or chosen.port is not None):
            parser.error("--stdio listens on no host or port")
        if chosen.demo:
            if chosen.server or chosen.stdio or chosen.reload:
                parser.error("--demo takes only --host, --port and --workers")
            from adcp_http.cli.demo import serve_demo

            return serve_demo(chosen)
        return _serve_stdio(chosen) if chosen.stdio else _serve_http(chosen)

    parser.set_defaults(run=run)


def _serve_http(chosen: Namespace) -> int:
    from adcp_http.cli.workers import serve

    return serve(read_options(chosen), workers=chosen.workers, reload=chosen.reload)


def _serve_stdio(chosen: Namespace) -> int:
    import asyncio

    from adcp_http.loading import load_server
    from adcp_http.operations.observer import Observer
    from adcp_http.operations.probes import refuse_unfit
    from adcp_http.transports.mcp.stdio import stdio_link

    options = read_options(chosen)
    with redirect_stdout(sys.stderr):  # stdout is the wire
        server = load_server(options)
    observer = Observer(None, logs=options.call_log, serverless=False)
    server.bind(server.options, observe=observer.observe)

    async def serve() -> None:
        try:
            await refuse_unfit(server.store)
            with redirect_stdout(sys.stderr):
                await server.start()
            await server.connect_link(stdio_link(options, options.body_size_limit))
            server.webhooks.start()
            await server.wait_closed()
        finally:
            await server.close()

    asyncio.run(serve())
    return 0
