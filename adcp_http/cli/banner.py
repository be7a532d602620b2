"""What `adcp-http serve` says at start: where the agent is, and a call to try."""

import shlex
import shutil
import sys
from pathlib import Path

from adcp_http.factory import AdcpApp

_REACHED_AT = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def banner(app: AdcpApp, host: str, port: int, *, store_is_new: bool) -> str:
    name = _REACHED_AT.get(host, host).strip("[]")
    url = f"http://[{name}]:{port}/mcp" if ":" in name else f"http://{name}:{port}/mcp"
    everywhere = ", on every interface" if host in _REACHED_AT else ""
    lines = [f"Serving {app.server.name} {app.server.version} at {url}{everywhere}"]
    if store_is_new:
        lines.append(f"Made a new, empty store: {app.runtime.store}")
    else:
        lines.append(f"The store is {app.runtime.store}")
    token_file, is_open = app.edge.token_file, app.options.auth == "none"
    call = ["get_adcp_capabilities"]
    if "get_products" in app.runtime.tools and (token_file or is_open):
        call = ["get_products", '{"buying_mode": "brief", "brief": "video"}']
    if token_file:
        lines.append(f"No auth is set up, so the bearer token is in {token_file}")
        call += ["--token-file", str(token_file)]
    elif is_open:
        lines.append("MCP_AUTH is none: every tool is open to everyone")
    return "\n".join([*lines, "Try it:", f"  {shlex.join([*_program(), 'call', url, *call])}"])


def _program() -> list[str]:
    """How to run us from another terminal, where no virtual environment may be active."""
    script = shutil.which("adcp-http", path=Path(sys.executable).parent)
    return [script] if script else [sys.executable, "-m", "adcp_http"]
