"""One worker's turn with an idempotency key: take it, run, and record the outcome."""

import asyncio
import enum
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from adcp_http import jsontext
from adcp_http.core import background
from adcp_http.core.call import Call
from adcp_http.core.claims import Slot
from adcp_http.core.errors import AdcpError
from adcp_http.core.execution import execute
from adcp_http.core.leases import pauses
from adcp_http.core.replies import InvalidReply, public_error
from adcp_http.core.response import ToolResponse
from adcp_http.core.transaction import DocumentChanged
from adcp_http.jsontext import Json
from adcp_http.store import Conflict, Operation, StoreUnavailable

log = logging.getLogger(__name__)


class _Verdict(enum.Enum):
    NO_EFFECT = enum.auto()


NO_EFFECT = _Verdict.NO_EFFECT
"""What a reconcile function returns when the call never took effect and may run again."""


class _NeverHappened(Exception):
    pass


class Attempt:
    def __init__(self, call: Call, slot: Slot) -> None:
        self.started = False
        self._call = call
        self._slot = slot
        self._produced: bytes | None = None

    async def take(self) -> bool:
        return await self._take(self._slot.taking(), undo=True)

    async def take_over(self, claim: bytes) -> bool:
        return await self._take(self._slot.taking_over(claim), undo=False)

    async def run(self) -> ToolResponse | None:
        """Runs the handler. None means that the key passed on meanwhile, so look again."""
        call, tool = self._call, self._call.tool
        if self.started:
            call.transaction.discard()
            call.arguments = jsontext.decode(call.text)
        self.started = True
        try:
            return await execute(
                call, tool.handler, rerunnable=tool.rerunnable, commit=self._commit
            )
        except Conflict:
            return None
        except Exception as cause:
            if tool.rerunnable or _had_no_effect(cause):
                await self._record(self._slot.freeing())
                raise
            error = public_error(call, cause)
            await self._leave_unknown(cause)
            raise _unknown_outcome(error) from None
        finally:
            self._slot.lease.stop()

    async def reconcile(self) -> ToolResponse | None:
        """Asks the tool what became of the call. None means that the key is not ours now."""
        call, ask = self._call, self._call.tool.reconcile
        assert ask is not None
        self.started = True

        async def handler(request: Json, context: Any) -> Any:
            if (result := await ask(request, context)) is NO_EFFECT:
                raise _NeverHappened
            return result

        try:
            return await execute(call, handler, rerunnable=True, commit=self._commit)
        except _NeverHappened:
            await self._record(self._slot.freeing())
        except Conflict:
            pass
        except Exception as cause:
            log.error(
                "Could not reconcile %s call %s", call.tool.name, self._slot.id, exc_info=cause
            )
            await self._slot.lease.release()
            message = "The first request with this key is being checked. Retry with the same key"
            raise AdcpError("IDEMPOTENCY_IN_FLIGHT", message, retry_after=60) from None
        finally:
            self._slot.lease.stop()
        return None

    async def _take(self, operations: list[Operation], *, undo: bool) -> bool:
        call, slot = self._call, self._slot
        try:
            # Only a claim must survive a crash of the store. A lost lease fails the last commit.
            await call.store.commit(operations, durable=slot.claim is not None)
        except Conflict:
            return False
        except StoreUnavailable:
            if undo and slot.claim is not None:
                background.spawn(self._record(slot.freeing()))  # It may have landed all the same.
            raise
        slot.lease.keep()
        return True

    async def _commit(self, response: ToolResponse) -> None:
        self._produced = response.body
        try:
            await self._finish(response.body)
        except Conflict:
            # The key slipped away, as when a handler blocks the loop for a whole lease. If
            # nobody has used it since, this reply is still the one to keep.
            await self._call.store.commit(self._slot.taking(), durable=False)
            await self._finish(response.body)

    async def _finish(self, body: bytes) -> None:
        call, finishing = self._call, self._slot.finishing(body)
        if self._slot.claim is not None:
            await self._persist(lambda: call.transaction.commit(finishing))
        else:
            durable = call.tool.mutating or bool(call.transaction.writes)
            await call.transaction.commit(finishing, durable=durable)

    async def _leave_unknown(self, cause: Exception) -> None:
        name, slot = self._call.tool.name, self._slot
        log.error("The outcome of %s call %s is unknown: settle it", name, slot.id)
        await self._record(slot.leaving_unknown(_reason(cause), self._produced))

    async def _record(self, operations: list[Operation]) -> None:
        """If this fails, a lease lapses and a claim stays unknown: both are safe."""
        store = self._call.store
        with suppress(Conflict, StoreUnavailable):
            if self._slot.claim is None:
                await store.commit(operations, durable=False)
            else:
                await self._persist(lambda: store.commit(operations))

    async def _persist(self, commit: Callable[[], Awaitable[object]]) -> None:
        """Outlasts a short outage, since only this worker knows the outcome.

        Repeating is safe: the commit checks the claim, which a commit that landed has changed.
        """
        give_up_at = time.monotonic() + self._call.options.lease_seconds
        for pause in pauses(longest=0.5):
            try:
                await commit()
                return
            except StoreUnavailable:
                if time.monotonic() >= give_up_at:
                    raise
            await asyncio.sleep(pause)


def _had_no_effect(cause: Exception) -> bool:
    # SERVICE_UNAVAILABLE often wraps an ad server's time-out, after which anything may be true.
    return isinstance(cause, AdcpError) and (cause.code != "SERVICE_UNAVAILABLE" or cause.no_effect)


def _unknown_outcome(error: AdcpError) -> AdcpError:
    if error.code == "SERVICE_UNAVAILABLE":
        return error
    message = "The seller is checking the outcome of this request. Retry with the same key"
    return AdcpError("SERVICE_UNAVAILABLE", message, retry_after=60)


def _reason(cause: Exception) -> str:
    if isinstance(cause, InvalidReply):
        return f"its reply was invalid: {cause}"
    if isinstance(cause, DocumentChanged):
        return str(cause)
    if isinstance(cause, TimeoutError):
        return "it timed out"
    return f"it raised {cause.code if isinstance(cause, AdcpError) else type(cause).__name__}"
