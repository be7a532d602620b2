"""The `mcp` SDK's low-level server, its fastest. It knows no AdCP, and validates none."""

import hmac
from functools import cache

import mcp_types as types
import msgspec
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings
from mcp.server.lowlevel import Server

from benchmarks import handlers
from benchmarks.peers import read_setup, run_uvicorn

setup = read_setup()


async def list_tools(ctx, params):
    tools = [types.Tool(name=name, input_schema={"type": "object"}) for name in handlers.TOOLS]
    return types.ListToolsResult(tools=tools)


async def call_tool(ctx, params):
    if params.name == "get_products" and handlers.reports_progress(params.arguments):
        await ctx.session.report_progress(1, 2, "Searching")
    reply = handlers.answer(params.name, params.arguments)
    text = types.TextContent(type="text", text=msgspec.json.encode(reply).decode())
    return types.CallToolResult(content=[text], structured_content=reply)


class Tokens:
    async def verify_token(self, token):
        if hmac.compare_digest(token, setup.token):
            return AccessToken(token=token, client_id="buyer", scopes=[])
        return None


class Jwts:
    async def verify_token(self, token):
        import jwt

        key = _key(jwt.get_unverified_header(token)["kid"])
        claims = jwt.decode(token, key, issuer=setup.issuer, audience=setup.audience)
        return AccessToken(token=token, client_id=claims["sub"], scopes=[])


@cache
def _key(key_id):
    import jwt

    return jwt.PyJWKClient(f"{setup.issuer}/keys").get_signing_key(key_id)


def legacy_app():
    """Only the high-level server has an app for this transport."""
    from mcp.server.mcpserver import MCPServer

    high_level = MCPServer("bench", log_level="WARNING", **auth)

    @high_level.tool()
    async def get_products(buying_mode: str, brief: str) -> types.CallToolResult:
        params = types.CallToolRequestParams(name="get_products", arguments={"brief": brief})
        return await call_tool(None, params)

    return high_level.sse_app()


server = Server("bench", on_list_tools=list_tools, on_call_tool=call_tool)
auth = {
    "auth": AuthSettings(issuer_url="https://issuer.example", resource_server_url=None),
    "token_verifier": Jwts() if setup.auth == "jwt" else Tokens(),
}
how = {"json_response": not setup.streams, "stateless_http": setup.mode == "stateless", **auth}
if setup.mode == "legacy":
    app = legacy_app()
else:
    app = server.streamable_http_app(max_sessions=None, **how)

if __name__ == "__main__":
    run_uvicorn(app if setup.workers == 1 else "benchmarks.peers.mcp_sdk:app", setup)
