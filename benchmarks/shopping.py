"""A buyer of the reference seller who goes through MCP or A2A, and its console's main pages."""

from types import SimpleNamespace

from tests.seller.proposals.negotiator import Negotiator
from tests.support.a2a import A2a, data_of
from tests.support.samples import ACCOUNT

PAGES = (
    "", "/orders", "/tasks", "/creatives", "/proposals", "/stock", "/stock/homepage_takeover",
    "/delivery", "/invoices", "/rate-card", "/buyers", "/buyers/nike", "/calls", "/activity",
    "/webhooks", "/jobs", "/settings",
)  # fmt: skip


def shopper(seller, rpc, protocol="MCP", account=ACCOUNT):
    """`seller` only says which tools need a key. For A2A, `rpc.http` needs a base URL."""
    a2a = A2a(rpc.http)
    a2a.headers["Authorization"] = rpc.headers["authorization"]

    async def invoke(tool, request, _):
        if protocol == "MCP":
            return SimpleNamespace(structured_content=await rpc.call(tool, request))
        return SimpleNamespace(structured_content=data_of(await a2a.send(tool, request)))

    return Negotiator(SimpleNamespace(tools=seller.tools, invoke=invoke), account=account)
