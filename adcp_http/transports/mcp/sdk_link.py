"""A transport of the `mcp` SDK as a link."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any

import anyio
from mcp.shared.message import SessionMessage
from mcp_types import jsonrpc_message_adapter

from adcp_http.transports.mcp.duplex import Write

Transport = AbstractAsyncContextManager[tuple[Any, Any]]


@asynccontextmanager
async def sdk_link(transport: Transport) -> AsyncIterator[tuple[AsyncIterator[Any], Write]]:
    async with transport as (incoming, outgoing), incoming, outgoing:

        async def write(message: bytes) -> None:
            with suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
                await outgoing.send(SessionMessage(jsonrpc_message_adapter.validate_json(message)))

        yield _messages_in(incoming), write


async def _messages_in(incoming: Any) -> AsyncIterator[Any]:
    with suppress(anyio.ClosedResourceError):
        async for item in incoming:
            if not isinstance(item, Exception):  # the transport has answered those
                yield item.message.model_dump(mode="json", by_alias=True, exclude_unset=True)
