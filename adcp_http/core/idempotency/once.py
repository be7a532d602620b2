"""Runs a call at most once for its idempotency key, and answers its retries."""

import asyncio
import time
from contextlib import AbstractAsyncContextManager, suppress

from adcp_http import json
from adcp_http.concurrency import pauses
from adcp_http.core import replies
from adcp_http.core.call import Call
from adcp_http.core.caps import Caps, NewKeyLimit, UsageByCaller
from adcp_http.core.errors import AdcpError
from adcp_http.core.execution import execute
from adcp_http.core.idempotency.attempts import Attempt, in_flight
from adcp_http.core.idempotency.claims import (
    EXACT,
    KeySlot,
    fingerprint_of,
    read_claim,
    slot_of,
    split_record,
)
from adcp_http.core.options import CoreOptions
from adcp_http.core.replies import ToolResponse
from adcp_http.core.turns import Name, must_wait, names_in, ready_to_run
from adcp_http.store import StoreUnavailable
from adcp_http.store.retries import Backlog

_RECENT_KEYS = 10_000
_LOOKS_WITHOUT_A_PAUSE = 4


class _NotUsed(Exception):
    pass


class Idempotency:
    def __init__(self, options: CoreOptions, caps: Caps) -> None:
        self._caps = caps
        self._limit = NewKeyLimit(options)
        self._usages = UsageByCaller(options)
        self._backlog = Backlog()
        # Only a hint, which saves a trip: a key seen here is looked up first, any other is taken.
        self._recent: set[str] = set()

    async def run_once(self, call: Call, key: str) -> ToolResponse:
        fingerprint = fingerprint_of(call.tool.name, call.text, call.arguments)
        usage = self._usages[call.principal]
        slot = KeySlot(call, slot_of(call, call.account_id, key), fingerprint, usage)
        call.downstream_key = slot.downstream_key
        attempt = Attempt(call, slot, self._backlog, self._caps)
        try:
            if call.former_account_id and not call.sandbox_caller:
                id = slot_of(call, call.former_account_id, key)
                with suppress(_NotUsed):
                    return await self._answer_as_before(call, KeySlot(call, id, fingerprint, usage))
            return await self._run_or_answer(call, slot, attempt)
        except StoreUnavailable:
            # A read is safe to repeat, so it need not fail with the store.
            if call.tool.mutating or call.transaction.writes:
                raise
            if attempt.produced:
                return attempt.produced
            if attempt.started:
                raise
            return await execute(call, call.tool.handler, rerunnable=True)

    async def _answer_as_before(self, call: Call, former: KeySlot) -> ToolResponse:
        """Answers from the slot that the first release would have used, but never takes it."""
        # Its first try may have left no record here, and yet have reached the ad server.
        call.downstream_key = former.downstream_key
        attempt = Attempt(call, former, self._backlog, self._caps)
        try:
            return await self._run_or_answer(call, former, attempt, is_former=True)
        finally:
            if attempt.started:
                call.transaction.discard()
                call.arguments = json.decode(call.text)

    async def _run_or_answer(
        self, call: Call, slot: KeySlot, attempt: Attempt, *, is_former: bool = False
    ) -> ToolResponse:
        give_up_at = time.monotonic() + call.options.in_flight_wait_seconds
        waits, spare_looks = pauses(), _LOOKS_WITHOUT_A_PAUSE
        names, is_plain = names_in(call), call.tool.handler_is_plain
        looks_free = not is_former and self._first_sight(slot.id)
        if queues := bool(names) or is_plain:
            # A replay waits in no queue, so the key is looked up before joining one.
            looks_free &= not must_wait(call, names, needs_thread=is_plain)
        while True:
            no_room = looks_free and slot.usage.is_full(call)
            too_many = looks_free and not no_room and not self._limit.take(call)
            if looks_free and not (no_room or too_many):
                if queues:
                    response = await self._queue_and_run(call, slot, attempt, names)
                elif await attempt.take():
                    response = await attempt.run()
                else:
                    response = None
                    self._limit.give_back(call)
                if response:
                    return response

            reply, spent, claim, lease, *marks = await call.store.get(*slot.keys, *slot.other_marks)
            if is_former and (spent == EXACT or reply is spent is claim is lease is None):
                raise _NotUsed
            if reply is not None:
                fingerprint, body = split_record(reply)
                _require_same_request(slot, fingerprint)
                return replies.replay(call, body)
            if spent is not None or any(mark is not None for mark in marks):
                raise _expired()
            looks_free = claim is None and lease is None
            if lease is not None:
                _require_same_request(slot, split_record(lease)[0])
            elif claim is not None:
                _require_same_request(slot, read_claim(claim).fingerprint)
                if call.tool.reconcile is None:
                    raise in_flight("is being checked by the seller")
                async with _queue(call, slot, names, call.tool.reconcile_is_plain, claim) as ready:
                    if ready:
                        await attempt.reconcile(claim)
            elif too_many:
                raise self._limit.error()
            elif no_room:
                await slot.usage.refresh(call.store)
                if slot.usage.is_full(call):
                    raise slot.usage.error()

            if lease is None and spare_looks:
                spare_looks -= 1
            elif time.monotonic() >= give_up_at:
                raise in_flight("is still running", retry_after=1)
            else:
                await asyncio.sleep(next(waits))

    async def _queue_and_run(
        self, call: Call, slot: KeySlot, attempt: Attempt, names: list[Name]
    ) -> ToolResponse | None:
        taken = False
        try:
            async with _queue(call, slot, names, call.tool.handler_is_plain, None) as ready:
                taken = ready and await attempt.take()
                return await attempt.run() if taken else None
        finally:
            if not taken:
                self._limit.give_back(call)

    def _first_sight(self, slot_id: str) -> bool:
        if slot_id in self._recent:
            return False
        if len(self._recent) >= _RECENT_KEYS:
            self._recent.clear()
        self._recent.add(slot_id)
        return True


def _queue(
    call: Call, slot: KeySlot, names: list[Name], needs_thread: bool, claim: bytes | None
) -> AbstractAsyncContextManager[bool]:
    async def key_has_moved_on() -> bool:
        return await call.store.get(*slot.keys) != [None, None, claim, None]

    return ready_to_run(call, names, needs_thread=needs_thread, unless=key_has_moved_on)


def _require_same_request(slot: KeySlot, fingerprint: str) -> None:
    if fingerprint != slot.fingerprint:
        raise AdcpError(
            "IDEMPOTENCY_CONFLICT",
            "This key was used for a different request. Send that one unchanged, or use a new key",
        )


def _expired() -> AdcpError:
    return AdcpError(
        "IDEMPOTENCY_EXPIRED",
        "This key was used too long ago to replay. Check whether that request took effect "
        "before you send it with a new key",
    )
