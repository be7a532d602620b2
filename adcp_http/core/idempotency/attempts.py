"""One worker's turn with an idempotency key: take it, run, and record the outcome."""

import logging
import time
from collections.abc import Awaitable
from functools import partial

from adcp_http import json
from adcp_http.concurrency import background_tasks
from adcp_http.core.call import Call
from adcp_http.core.caps import NEAR_CAP, USAGE, Caps
from adcp_http.core.documents.transaction import DocumentChanged
from adcp_http.core.errors import AdcpError
from adcp_http.core.execution import NeverHappened, execute, had_no_effect, reconcile
from adcp_http.core.idempotency.claims import KeySlot, read_claim
from adcp_http.core.replies import InvalidReply, ToolResponse, public_error
from adcp_http.store import Conflict, Operation, StoreUnavailable
from adcp_http.store.retries import Backlog, Commit, through_outage

log = logging.getLogger(__name__)

RECHECK_SECONDS = 60


class _KeyPassedOn(Exception):
    pass


class Attempt:
    def __init__(self, call: Call, slot: KeySlot, backlog: Backlog, caps: Caps) -> None:
        self.started = False
        self.produced: ToolResponse | None = None
        """The handler's valid reply, whether or not it could be stored."""
        self._call = call
        self._slot = slot
        self._backlog = backlog
        self._caps = caps

    async def take(self, *, check_usage: bool = True) -> bool:
        """False means that the key is in use, or that the caller has no room for it."""
        call, slot = self._call, self._slot
        if self._caps.applies_to(call) and (refusal := await self._caps.refusal(call)):
            if any(each is not None for each in await call.store.get(*slot.keys)):
                return False
            raise refusal
        unmarked = self._caps.checks(call)
        taking = slot.taking() + unmarked
        checks = slot.usage.checks() if check_usage else []
        try:
            # Only a claim must survive a crash of the store. A lost lease fails the last commit.
            await call.store.commit(taking + checks, durable=slot.claim is not None)
        except Conflict as conflict:
            if conflict.key.startswith(NEAR_CAP):
                self._caps.marked(call)
                return await self.take(check_usage=check_usage)
            if not conflict.key.startswith(USAGE):
                return False
            await slot.usage.refresh(call.store)
            return not slot.usage.is_full(call) and await self.take(check_usage=False)
        except StoreUnavailable:
            background_tasks.spawn(self._record(slot.freeing()))  # It may have landed all the same.
            raise
        if unmarked:
            self._caps.checks_passed(call)
        if checks:
            slot.usage.checks_passed()
        return True

    async def run(self) -> ToolResponse | None:
        """Runs the handler. None means that the key passed on meanwhile, so look again."""
        call, tool = self._call, self._call.tool
        self._begin()
        try:
            return await execute(
                call, tool.handler, rerunnable=tool.rerunnable, commit=self._commit
            )
        except _KeyPassedOn:
            if not tool.rerunnable:
                log.warning(
                    "%s call %s was settled while it ran: check downstream key %s for a duplicate",
                    *(tool.name, self._slot.id, call.downstream_key),
                )
            await call.transaction.release_holds()
            return None
        except Exception as cause:
            if tool.rerunnable or had_no_effect(cause):
                await self._record(self._slot.freeing())
                raise
            error = public_error(call, cause)
            if self.produced and isinstance(cause, StoreUnavailable):
                self._backlog.add(partial(self._finish_late, self.produced.body))
            else:
                await self._record(self._leaving_unknown(cause))
            raise _unknown_outcome(error) from None
        finally:
            self._slot.lease.stop()

    async def reconcile(self, claim: bytes) -> None:
        """Asks the tool what became of the call. Unless that is still unknown, look again."""
        call, slot = self._call, self._slot
        try:
            await call.store.commit(slot.taking_over(claim), durable=False)
        except Conflict:
            return
        self._begin()
        asked_at = time.time()
        try:
            await reconcile(call, self._commit)
        except _KeyPassedOn:
            await slot.lease.release()
        except NeverHappened:
            if (wait := read_claim(claim).may_act_until - asked_at) > 0:
                await slot.lease.release()
                raise in_flight("may still be running", retry_after=wait) from None
            await self._record(slot.freeing())
        except Exception as cause:
            log.error("Could not reconcile %s call %s", call.tool.name, slot.id, exc_info=cause)
            await slot.lease.release()
            raise in_flight("is being checked by the seller") from None
        finally:
            slot.lease.stop()
            await call.transaction.release_holds()

    def _begin(self) -> None:
        if self.started:
            self._call.transaction.discard()
            self._call.arguments = json.decode(self._call.text)
        self.started, self.produced = True, None
        self._slot.keep()

    async def _commit(self, response: ToolResponse) -> None:
        self.produced = response
        try:
            try:
                await self._finish(response.body)
            except Conflict:
                # The key slipped away, as when a handler blocks the loop for a whole lease. If
                # nobody has used it since, this reply is still the one to keep.
                slot = self._slot
                await self._call.store.commit(slot.taking(), durable=slot.claim is not None)
                slot.keep()
                await self._finish(response.body)
        except Conflict:
            raise _KeyPassedOn from None

    def _finish(self, body: bytes) -> Awaitable[object]:
        call, finishing = self._call, self._slot.finishing(body)
        if self._slot.claim is not None:
            return self._persist(lambda: call.transaction.commit(finishing))
        durable = call.tool.mutating or bool(call.transaction.writes)
        return call.transaction.commit(finishing, durable=durable)

    async def _finish_late(self, body: bytes) -> None:
        try:
            await self._call.transaction.commit(self._slot.finishing(body))
        except (DocumentChanged, AdcpError) as cause:
            await self._call.store.commit(self._leaving_unknown(cause))

    def _leaving_unknown(self, cause: Exception) -> list[Operation]:
        call, slot, reason = self._call, self._slot, _reason(cause)
        log.error("The outcome of %s call %s is unknown, as %s", call.tool.name, slot.id, reason)
        # A thread cannot be stopped, and an ad server may still serve a request that failed here.
        may_act_until = time.time() + call.options.call_timeout_seconds
        body = self.produced.body if self.produced else None
        return slot.leaving_unknown(reason, body, may_act_until)

    async def _record(self, operations: list[Operation]) -> None:
        """Until this lands, a lease may lapse and a claim stays unknown: both are safe."""
        store = self._call.store
        try:
            if self._slot.claim is None:
                await store.commit(operations, durable=False)
            else:
                await self._persist(lambda: store.commit(operations))
        except Conflict:
            pass
        except StoreUnavailable:
            if self._slot.claim is not None:
                self._backlog.add(lambda: store.commit(operations))

    def _persist(self, commit: Commit) -> Awaitable[object]:
        """Only this worker knows the outcome. Repeating is safe, as the commit checks the claim."""
        return through_outage(commit, self._call.options.lease_seconds)


def in_flight(state: str, *, retry_after: float = RECHECK_SECONDS) -> AdcpError:
    message = f"The first request with this key {state}. Retry with the same key"
    return AdcpError("IDEMPOTENCY_IN_FLIGHT", message, retry_after=retry_after)


def _unknown_outcome(error: AdcpError) -> AdcpError:
    """Whatever went wrong, the buyer must not be led to send the request with a new key."""
    if error.code == "SERVICE_UNAVAILABLE" and error.recovery == "transient":
        return error
    message = "The seller is checking the outcome of this request. Retry with the same key"
    return AdcpError("SERVICE_UNAVAILABLE", message, retry_after=RECHECK_SECONDS)


def _reason(cause: Exception) -> str:
    if isinstance(cause, InvalidReply):
        return f"its reply was invalid: {cause}"
    if isinstance(cause, DocumentChanged):
        return str(cause)
    if isinstance(cause, TimeoutError):
        return "it timed out"
    return f"it raised {cause.code if isinstance(cause, AdcpError) else type(cause).__name__}"
