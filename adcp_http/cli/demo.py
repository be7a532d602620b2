"""`adcp-http serve --demo`: the reference seller with an invented past, in a folder of its own."""

import asyncio
import os
import signal
import sys
from argparse import Namespace
from contextlib import chdir
from importlib import import_module
from tempfile import TemporaryDirectory

from adcp_http.cli.common import read_options, with_store
from adcp_http.cli.workers import serve
from adcp_http.server import AdcpServer

_SELLER, _DEMO = "adcp_http.seller", "adcp_http.seller.demo"
_OPERATOR = "demo"


def serve_demo(chosen: Namespace) -> int:
    """It reads none of the user's settings, which name their store and where their notices go."""
    for name in [name for name in os.environ if name.upper().startswith("MCP_")]:
        del os.environ[name]
    os.environ |= import_module(_DEMO).SETTINGS | {"MCP_OUTBOUND_LOOPBACK_ONLY": "true"}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # so that the folder is removed
    with TemporaryDirectory(prefix="adcp-demo-") as folder, chdir(folder):
        options = read_options(chosen)
        print("Making up a publisher's last two months…", file=sys.stderr)
        seller = import_module(_SELLER).Seller()
        password = asyncio.run(with_store(seller, _fill(seller)))
        note = (
            f"\nThis is a demo: all of it is invented, and is deleted when you stop it.\n"
            f"Sign in to the console as {_OPERATOR}, with the password {password}"
        )
        return serve(options, workers=chosen.workers, reload=False, note=note)


async def _fill(seller: AdcpServer) -> str:
    await import_module(_DEMO).fill(seller)
    return await seller.operators.add(_OPERATOR)
