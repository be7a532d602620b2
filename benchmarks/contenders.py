"""Who takes part, how each is installed, and the command that starts it."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.metadata import version

from tests.support.programs import CACHE, ROOT, npm_packages, program

OURS, LIMIT = "adcp-http", "limit"
TYPESCRIPT, PYTHON, MCP, FASTMCP = "@adcp/sdk", "adcp", "mcp", "FastMCP"
ADCP_SDKS = (TYPESCRIPT, PYTHON)
PEERS = (*ADCP_SDKS, MCP, FASTMCP)

HOME = CACHE / "bench"
MODULES = {
    OURS: "ours", LIMIT: "peers.limit",
    PYTHON: "peers.adcp_python", MCP: "peers.mcp_sdk", FASTMCP: "peers.fast_mcp",
}  # fmt: skip
OWN_VENV = {PYTHON: "adcp[pg]==9.3.0", FASTMCP: "fastmcp"}
NPM_PACKAGES = "@adcp/sdk@14.0.0-beta.7", "@a2a-js/sdk@0.3", "express@5", "pg@8", "redis@5"
CEILINGS = "MCP_RATE_LIMIT_MAX", "MCP_MAX_SESSIONS", "MCP_MAX_SESSIONS_PER_CALLER"


@dataclass(frozen=True)
class Setup:
    """How a contender is started. Cases with the same setup share a process."""

    mode: str = "stateless"
    """Or session, legacy, a2a or lambda."""
    streams: bool = False
    auth: str = "token"
    """Or jwt, or signed."""
    store: str = "default"
    """SQLite for us and memory for a peer. Or redis, or postgresql."""
    workers: int = 1
    server: str = "benchmarks.agent:server"
    serve: bool = False
    """Starts ours with `adcp-http serve`, and not with plain uvicorn as the Python peers are."""
    prepare: str = ""
    """A function of ours.py, to call first."""
    apart: str = ""
    """Any name gets a process that other cases have not used."""


def command(contender, details):
    """`details` is a `Setup`, with the port, the keys and so on."""
    if contender == TYPESCRIPT:
        folder = npm_packages("bench/typescript", *NPM_PACKAGES)
        for source in (ROOT / "benchmarks/peers").glob("*.mjs"):
            shutil.copy(source, folder)  # To where Node will find its packages.
        return [program("node"), folder / "typescript.mjs"]
    if details.serve:
        return [sys.executable, "-m", "adcp_http", "serve", "--port", str(details.port)]
    python = _python_with(contender) if contender in OWN_VENV else sys.executable
    return [python, "-m", f"benchmarks.{MODULES[contender]}"]


def _python_with(peer):
    """The Python of a venv that holds one peer, and the same uvicorn as ours."""
    folder = HOME / peer.lower()
    python, stamp = folder / "bin/python", folder / "installed"
    packages = [OWN_VENV[peer], f"uvicorn[standard]=={version('uvicorn')}", "msgspec"]
    if not stamp.exists() or stamp.read_text() != " ".join(packages):
        print(f"Installing {packages[0]}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        stamp.write_text(" ".join(packages))
    return python


def variables(contender, details):
    """Ours has every guard, the log and the metrics on. Only the ceilings are raised."""
    found = {"BENCH_SETUP": json.dumps(vars(details)), "NODE_ENV": "production"}
    if contender != OURS:
        return found
    found |= dict.fromkeys(CEILINGS, 10**9) | {
        "MCP_SERVER": details.server,
        "MCP_AUTH_TOKENS": f"buyer:{details.token}",
        "MCP_STATELESS": details.mode not in ("session", "legacy"),
        "MCP_LEGACY_SSE_ENABLED": details.mode == "legacy",
        "MCP_CORS_ORIGIN": "https://buyer.example",
        "MCP_TRUST_PROXY": "loopback",
    }
    if details.store_url:
        found["MCP_STORE_URL"] = details.store_url
    if details.auth == "jwt":
        found |= {"MCP_AUTH_JWT_ISSUER": details.issuer, "MCP_AUTH_JWT_AUDIENCE": details.audience}
    if details.auth == "signed":
        found["MCP_SIGNING_BUYERS"] = json.dumps([{"name": "buyer", "keys": [details.public_key]}])
    return found
