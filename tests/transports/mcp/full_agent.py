"""The test agent, with plain MCP tools, resources and prompts too."""

import warnings

import mcp_types as types
from mcp.server.mcpserver import Context
from mcp.shared.exceptions import MCPDeprecationWarning
from pydantic import BaseModel

from tests.transports.mcp.agent import Gate, adcp_agent


class Name(BaseModel):
    name: str


def full_agent(store=None):
    server = adcp_agent(store)
    mcp = server.mcp

    @mcp.tool()
    async def whoami(ctx: Context) -> str:
        return ctx.request_context.request.auth_info.principal

    @mcp.tool()
    async def greet(ctx: Context) -> str:
        return f"Hello, {(await ctx.elicit('Your name?', Name)).data.name}"

    @mcp.tool()
    async def roots_outside_the_request(ctx: Context) -> str:
        result = await ctx.session.send_request(types.ListRootsRequest(), types.ListRootsResult)
        return str(result.roots[0].uri)

    @mcp.tool()
    async def two_rounds(ctx: Context) -> str | types.InputRequiredResult:
        return ctx.request_state or types.InputRequiredResult(request_state="from round one")

    @mcp.tool()
    async def chatter(ctx: Context) -> str:
        with warnings.catch_warnings(action="ignore", category=MCPDeprecationWarning):
            await ctx.debug("quiet")
            await ctx.error("loud")
        return "said"

    @mcp.tool()
    async def change(ctx: Context, uris: list[str]) -> str:
        for uri in uris:
            await ctx.notify_resource_updated(uri)
        return "changed"

    @mcp.tool()
    async def change_tools(ctx: Context) -> str:
        await ctx.notify_tools_changed()
        return "changed"

    @mcp.tool()
    async def poll(ctx: Context, gate: str) -> str:
        await ctx.close_sse_stream()
        await Gate(gate).hold()
        return "polled"

    @mcp.tool()
    async def crash() -> str:
        raise RuntimeError("marker-42")

    @mcp.resource("rates://{channel}")
    async def rates(channel: str) -> str:
        if channel == "crash":
            raise RuntimeError("marker-42")
        return f"{channel}: 12 USD"

    @mcp.prompt()
    async def pitch(brand: str) -> str:
        if brand == "crash":
            raise RuntimeError("marker-42")
        return f"Pitch to {brand}"

    @mcp.completion()
    async def complete(ref, argument, context):
        return types.Completion(values=[f"{argument.value}me"])

    return server


server = full_agent()
