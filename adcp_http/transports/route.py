"""One path of a JSON-RPC transport."""

from collections.abc import Awaitable, Callable, Mapping

from starlette.types import ASGIApp, Receive, Scope, Send

from adcp_http.exchange import EXCHANGE, Exchange, Refusal, let_others_catch_up, send_json
from adcp_http.store import StoreUnavailable
from adcp_http.transports import jsonrpc

Handler = Callable[[Exchange, Receive, Send], Awaitable[None]]


def route(handlers: Mapping[str, Handler]) -> ASGIApp:
    """An app that serves each HTTP method with its handler, and words their failures."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if (handler := handlers.get(scope["method"])) is None:
            raise not_allowed(", ".join(handlers))
        await let_others_catch_up()
        try:
            await handler(scope[EXCHANGE], receive, send)
        except jsonrpc.RpcError as error:
            await send_json(send, 400, jsonrpc.error_message(error.id, error))
        except StoreUnavailable:
            raise jsonrpc.store_refusal() from None

    return serve


def not_allowed(methods: str) -> Refusal:
    allow = [(b"allow", methods.encode())]
    return Refusal(405, "bad_request", f"This address takes only {methods}", headers=allow)
