"""An agent that says who called it."""

from adcp_http import AdcpServer
from tests.support import samples


def build(store=None):
    server = AdcpServer(name="Seller", version="1", store=store)

    # Public, so that nothing but the signing rules stands between a stranger and the handler.
    @server.tool(public=True)
    async def get_products(request, ctx):
        caller = ctx.auth_info
        about = {"principal": caller.principal, "scopes": caller.scopes, **caller.claims}
        return samples.products_reply(ext={"caller": about})

    @server.tool(rerunnable=True)
    async def create_media_buy(request, ctx):
        return samples.buy_reply()

    return server


server = build()
