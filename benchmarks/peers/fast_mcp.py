"""FastMCP, with tools that take their arguments as they come. It validates no AdCP."""

import logging

import msgspec
from fastmcp import FastMCP
from fastmcp.server.auth.providers.jwt import JWTVerifier, StaticTokenVerifier
from fastmcp.server.dependencies import get_context
from fastmcp.tools import Tool, ToolResult

from benchmarks import handlers
from benchmarks.peers import read_setup, run_uvicorn

setup = read_setup()
logging.disable(logging.INFO)


class Handler(Tool):
    async def run(self, arguments):
        if self.name == "get_products" and handlers.reports_progress(arguments):
            await get_context().report_progress(1, 2, "Searching")
        reply = handlers.answer(self.name, arguments)
        return ToolResult(msgspec.json.encode(reply).decode(), structured_content=reply)


if setup.auth == "jwt":
    keys = f"{setup.issuer}/keys"
    auth = JWTVerifier(
        jwks_uri=keys, issuer=setup.issuer, audience=setup.audience, algorithm="ES256"
    )
else:
    auth = StaticTokenVerifier({setup.token: {"client_id": "buyer", "scopes": []}})

tools = [Handler(name=name, parameters={"type": "object"}) for name in handlers.TOOLS]
server = FastMCP("bench", auth=auth, tools=tools)
if setup.mode == "legacy":
    app = server.http_app(transport="sse")
else:
    app = server.http_app(json_response=not setup.streams, stateless_http=setup.mode == "stateless")

if __name__ == "__main__":
    run_uvicorn(app if setup.workers == 1 else "benchmarks.peers.fast_mcp:app", setup)
