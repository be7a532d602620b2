"""An agent whose every buy waits for approval."""

from adcp_http import AdcpServer

server = AdcpServer(name="Acme Sales!", version="1")


@server.tool(rerunnable=True)
async def create_media_buy(request, ctx):
    return await ctx.submit("Waiting for approval")
