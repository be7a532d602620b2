"""Runs a handler and commits what it wrote."""

import asyncio
import enum
from collections.abc import Awaitable, Callable
from typing import Any

from adcp_http import json
from adcp_http.core.call import Call, Handler
from adcp_http.core.call_records import recording
from adcp_http.core.context import Context
from adcp_http.core.documents.transaction import DocumentChanged
from adcp_http.core.errors import AdcpError
from adcp_http.core.replies import InvalidReply, ToolResponse, build_response
from adcp_http.core.tasks.records import names_no_task
from adcp_http.json import Json

Commit = Callable[[ToolResponse], Awaitable[None]]

MAX_RUNS = 8


class _NoEffect(enum.Enum):
    NO_EFFECT = enum.auto()


NO_EFFECT = _NoEffect.NO_EFFECT
"""What a reconcile function returns when the call never took effect and may run again."""


class NeverHappened(Exception):
    pass


async def execute(
    call: Call, handler: Handler, *, rerunnable: bool, commit: Commit | None = None
) -> ToolResponse:
    """`commit` replaces the plain commit of the writes, so that more can land with them."""
    transaction, request, runs = call.transaction, call.arguments, 1
    transaction.rerunnable = rerunnable
    while True:
        try:
            async with asyncio.timeout(call.options.call_timeout_seconds):
                result = await handler(request, Context(call))
            transaction.require_awaited()
            response = build_response(call, result)
            if transaction.opens_task and response.outcome != "submitted":
                # The buyer would have a booking, and whoever approves the task would make another.
                raise InvalidReply("it called ctx.submit(), so it must return what that gave")
            if response.outcome == "submitted" and await names_no_task(
                call, response.structured_content
            ):
                raise InvalidReply("its task_id names no task: return what ctx.submit() gives")
            writes = bool(transaction.writes)
            if commit:
                await commit(response)
            elif writes:
                await transaction.commit(recording(call, response.body))
            call.wrote = writes
            return response
        except DocumentChanged as changed:
            if not rerunnable or (runs := runs + 1) > MAX_RUNS:
                raise
            await transaction.start_again(changed)
            request = json.decode(call.text)
        except asyncio.CancelledError as cancelled:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise RuntimeError("The handler awaited something that was cancelled") from cancelled


async def reconcile(call: Call, commit: Commit) -> ToolResponse:
    """Commits the reply that the tool's `reconcile` finds, or raises `NeverHappened`."""

    async def ask(request: Json, context: Any) -> Any:
        assert call.tool.reconcile is not None
        if (result := await call.tool.reconcile(request, context)) is NO_EFFECT:
            raise NeverHappened
        return result

    return await execute(call, ask, rerunnable=True, commit=commit)


def had_no_effect(cause: BaseException) -> bool:
    """Whether a handler that raised this is known to have changed nothing outside the store."""
    # SERVICE_UNAVAILABLE often wraps an ad server's time-out, after which anything may be true.
    return isinstance(cause, AdcpError) and all(
        error.code != "SERVICE_UNAVAILABLE" or error.no_effect for error in (cause, *cause.others)
    )
