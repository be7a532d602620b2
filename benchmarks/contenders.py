"""Who takes part, what each can do, and the command that starts it."""

import json
import shutil
import sys
from dataclasses import dataclass

from benchmarks import install
from benchmarks.wire import ORIGIN
from tests.support.programs import ROOT, program

OURS, LIMIT = "adcp-http", "limit"
TYPESCRIPT, PYTHON, MCP, FASTMCP = "@adcp/sdk", "adcp", "mcp", "FastMCP"
ADCP_SDKS = (TYPESCRIPT, PYTHON)
PEERS = (*ADCP_SDKS, MCP, FASTMCP)

PIPED = ("lambda", "traced")
OUT_OF_REACH = 10**9


@dataclass(frozen=True)
class Setup:
    """How a contender is started. Cases with the same setup share a process."""

    mode: str = "stateless"
    """Or session, a2a, or one of `PIPED`."""
    streams: bool = False
    auth: str = "token"
    """Or jwt, or signed."""
    store: str = "default"
    """SQLite for us and memory for a peer. Or redis, or postgresql."""
    workers: int = 1
    server: str = "benchmarks.agent:server"
    serve: bool = False
    """Starts ours with `adcp-http serve`, and not with plain uvicorn as the Python peers are."""
    apart: str = ""
    """Any name gets a process that other cases have not used."""


def launch(contender, details):
    """The command and its variables. `details` is a `Setup`, with the port, the keys and so on."""
    variables = {"BENCH_SETUP": json.dumps(vars(details))}
    if contender == OURS:
        return _our_command(details), variables | _our_variables(details)
    if contender == TYPESCRIPT:
        return [program("node"), _typescript_program()], variables | {"NODE_ENV": "production"}
    module, venv = {
        LIMIT: ("limit", None),
        PYTHON: ("adcp_python", "adcp"),
        MCP: ("mcp_sdk", None),
        FASTMCP: ("fast_mcp", "fastmcp"),
    }[contender]
    python = install.python_with(venv) if venv else sys.executable
    return [python, "-m", f"benchmarks.peers.{module}"], variables


def _typescript_program():
    """Copied to where Node will find its packages."""
    folder = install.typescript_folder()
    for source in (ROOT / "benchmarks/peers").glob("*.mjs"):
        shutil.copy(source, folder)
    return folder / "typescript.mjs"


def _our_command(details):
    if details.serve:
        return [sys.executable, "-m", "adcp_http", "serve", "--port", str(details.port)]
    return [sys.executable, "-m", "benchmarks.ours"]


def _our_variables(details):
    """Every guard, the log and the metrics are on. Only the ceilings are raised."""
    variables = {
        "MCP_SERVER": details.server,
        "MCP_AUTH_TOKENS": f"buyer:{details.token}",
        "MCP_STATELESS": details.mode != "session",
        "MCP_CORS_ORIGIN": ORIGIN,
        "MCP_TRUST_PROXY": "loopback",
        "MCP_RATE_LIMIT_MAX": OUT_OF_REACH,
        "MCP_MAX_SESSIONS": OUT_OF_REACH,
        "MCP_MAX_SESSIONS_PER_CALLER": OUT_OF_REACH,
    }
    if details.store_url:
        variables["MCP_STORE_URL"] = details.store_url
    if details.auth == "jwt":
        variables["MCP_AUTH_JWT_ISSUER"] = details.issuer
        variables["MCP_AUTH_JWT_AUDIENCE"] = details.audience
    if details.auth == "signed":
        buyer = {"name": "buyer", "keys": [details.public_key]}
        variables["MCP_SIGNING_BUYERS"] = json.dumps([buyer])
    return variables
