"""The way of a call: version, validate, account, idempotency, handler, response, commit."""

import asyncio
from collections.abc import Awaitable, Callable

from adcp_http.concurrency import background_tasks
from adcp_http.core import accounts, limits, replies
from adcp_http.core.admission import admit, idempotency_key, scope_refusal
from adcp_http.core.call import Call, Handler
from adcp_http.core.caps import Caps
from adcp_http.core.errors import AdcpError
from adcp_http.core.execution import execute
from adcp_http.core.idempotency.once import Idempotency
from adcp_http.core.options import CoreOptions
from adcp_http.core.protocol.versions import Versions
from adcp_http.core.replies import ToolResponse
from adcp_http.core.tasks import webhooks as task_webhooks
from adcp_http.core.turns import names_in, ready_to_run

Run = Callable[[Call], Awaitable[ToolResponse]]


class Pipeline:
    def __init__(self, options: CoreOptions, versions: Versions, resolver: Handler | None) -> None:
        self._versions = versions
        self._resolver = resolver
        self._caps = Caps(options)
        self._idempotency = Idempotency(options, self._caps)

    async def run(self, call: Call) -> ToolResponse:
        """Every failure comes back as a response."""
        if call.tool.scopes and (refusal := scope_refusal(call)):
            return self.refuse(call, refusal)
        self.examine(call)
        if call.refusal is not None:
            return replies.failure(call, call.refusal)
        try:
            key = idempotency_key(call)
            task_webhooks.check_registration(call)
        except Exception as error:
            return replies.failure(call, error)
        if len(call.text) > limits.HEAVY_BYTES:
            await limits.give_way()
        if (key is None and not call.tool.mutating) or call.has_own_task:
            return await self._serve(call, key)
        # In a task of its own, so that a caller who hangs up cancels nothing.
        return await asyncio.shield(background_tasks.spawn(self._serve(call, key)))

    def examine(self, call: Call) -> None:
        """Finds the call's release, or its `refusal`. Only the first time does anything."""
        if not call.examined:
            call.examined = True
            try:
                admit(call, self._versions)
            except AdcpError as error:
                call.refusal = error.with_traceback(None)  # which would keep the call in memory
            except Exception as error:
                call.refusal = error

    def refuse(self, call: Call, cause: Exception) -> ToolResponse:
        """For a call that is not to run. The reply is still in its release, with its context."""
        self.examine(call)
        return replies.failure(call, cause)

    async def _serve(self, call: Call, key: str | None) -> ToolResponse:
        try:
            if call.tool.admit:
                await call.tool.admit(call)
            elif "account" in call.arguments and "account" in call.contract.request_fields:
                await accounts.resolve(call, call.arguments["account"], self._resolver)
            tool = call.tool
            if key is not None:
                response = await self._idempotency.run_once(call, key)
            elif self._caps.applies_to(call) and (refusal := await self._caps.refusal(call)):
                raise refusal
            elif not tool.mutating:
                response = await execute(call, tool.handler, rerunnable=tool.rerunnable)
            else:
                async with ready_to_run(call, names_in(call), needs_thread=tool.handler_is_plain):
                    response = await execute(call, tool.handler, rerunnable=tool.rerunnable)
            if response.outcome == "submitted":
                await self._caps.opened_task(call)
            return response
        except Exception as error:
            response = replies.failure(call, error)
            if call.report_failure:
                call.report_failure(call, response)
            return response
        finally:
            await call.transaction.end()
