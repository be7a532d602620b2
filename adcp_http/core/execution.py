"""Runs a handler and commits what it wrote."""

import asyncio
from collections.abc import Awaitable, Callable
from itertools import count

from adcp_http import jsontext
from adcp_http.core.call import Call
from adcp_http.core.context import Context
from adcp_http.core.replies import narrow
from adcp_http.core.response import ToolResponse
from adcp_http.core.tools import Handler
from adcp_http.core.transaction import DocumentChanged

Commit = Callable[[ToolResponse], Awaitable[None]]

MAX_RUNS = 8


async def execute(
    call: Call, handler: Handler, *, rerunnable: bool, commit: Commit | None = None
) -> ToolResponse:
    """`commit` replaces the plain commit of the writes, so that more can land with them."""
    transaction, request = call.transaction, call.arguments
    for run in count(1):
        try:
            async with asyncio.timeout(call.options.call_timeout_seconds):
                result = await handler(request, Context(call))
            response = narrow(call, result)
            if commit:
                await commit(response)
            elif transaction.writes:
                await transaction.commit()
            break
        except DocumentChanged as changed:
            if not rerunnable or run == MAX_RUNS:
                raise
            await transaction.start_again(changed)
            request = jsontext.decode(call.text)
    return response
