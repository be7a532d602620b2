"""Our contender without its edge, to price it. Never serve this: it trusts everyone."""

from unittest.mock import patch

from adcp_http import AuthInfo, create_app
from adcp_http.exchange import EXCHANGE, Exchange
from adcp_http.middleware.stack import MiddlewareStack
from benchmarks.agent import server

BUYER = AuthInfo("buyer")


class NoEdge(MiddlewareStack):
    """Does only what the inner layers cannot do without: reads the headers and the body."""

    async def __call__(self, scope, receive, send):
        if scope["type"] == "http":
            exchange = scope[EXCHANGE] = Exchange()
            exchange.fields = dict(scope["headers"])
            exchange.ip, exchange.scheme, exchange.host = "127.0.0.1", "http", "localhost"
            exchange.prefix, exchange.path = "", scope["path"]
            exchange.auth_info, exchange.request_id, exchange.reply_headers = BUYER, None, []
            message = await receive()
            exchange.body = message.get("body", b"")
            while message.get("more_body"):
                message = await receive()
                exchange.body += message.get("body", b"")
        await self.app(scope, receive, send)


with patch("adcp_http.applications.MiddlewareStack", NoEdge):
    app = create_app(server)
