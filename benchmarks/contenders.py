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

PIPED = ("stdio", "invoke", "lambda", "traced")
OUT_OF_REACH = 10**9


@dataclass(frozen=True)
class Setup:
    """How a contender is started. Cases with the same setup share a process."""

    mode: str = "stateless"
    """Or session, legacy, a2a, or one of `PIPED`."""
    streams: bool = False
    auth: str = "token"
    """Or jwt, or signed."""
    store: str = "default"
    """SQLite for us and memory for a peer. Or redis, or postgresql."""
    workers: int = 1
    server: str = "benchmarks.agent:server"
    plain_uvicorn: bool = False
    """Starts ours as the Python peers are started, not with `adcp-http serve`."""
    lean: bool = False
    """Turns off our rate limit, CORS, call log and metrics."""
    variables: tuple[tuple[str, str], ...] = ()
    """More of our settings."""
    apart: str = ""
    """Any name gets a process that other cases have not used."""


def launch(contender, details):
    """The command and its variables. `details` is a `Setup`, with the port, the keys and so on."""
    variables = {"BENCH_SETUP": json.dumps(vars(details))}
    if contender == OURS:
        variables |= _our_variables(details) | dict(details.variables)
        return _our_command(details), variables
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
    serve = [sys.executable, "-m", "adcp_http", "serve"]
    if details.mode == "stdio":
        return [*serve, "--stdio"]
    if details.mode in PIPED:
        return [sys.executable, "-m", "benchmarks.agent", details.mode]
    if details.plain_uvicorn:
        return [sys.executable, "-m", "benchmarks.agent", "uvicorn"]
    return [*serve, "--port", str(details.port), "--workers", str(details.workers)]


def _our_variables(details):
    """Every guard, the log and the metrics are on. Only the ceilings are raised."""
    variables = {
        "MCP_SERVER": "__main__:server" if details.mode == "lambda" else details.server,
        "MCP_AUTH_TOKENS": f"buyer:{details.token}",
        "MCP_STATELESS": details.mode not in ("session", "legacy"),
        "MCP_LEGACY_SSE_ENABLED": details.mode == "legacy",
        "MCP_CORS_ORIGIN": ORIGIN,
        "MCP_TRUST_PROXY": "loopback",
        "MCP_RATE_LIMIT_MAX": OUT_OF_REACH,
        "MCP_MAX_SESSIONS": OUT_OF_REACH,
        "MCP_MAX_SESSIONS_PER_CALLER": OUT_OF_REACH,
    }
    if details.lean:
        variables |= {"MCP_RATE_LIMIT_MAX": 0, "MCP_CORS_ORIGIN": ""}
        variables |= {"MCP_CALL_LOG": False, "MCP_METRICS": False}
    if details.store_url:
        variables["MCP_STORE_URL"] = details.store_url
    if details.auth == "jwt":
        variables["MCP_AUTH_JWT_ISSUER"] = details.issuer
        variables["MCP_AUTH_JWT_AUDIENCE"] = details.audience
    if details.auth == "signed":
        buyer = {"name": "buyer", "keys": [details.public_key]}
        variables["MCP_SIGNING_BUYERS"] = json.dumps([buyer])
    return variables
