"""Runs a call at most once for its idempotency key, and answers its retries."""

import asyncio
import hashlib
import time
from collections import Counter

from adcp_http.core import replies
from adcp_http.core.attempts import Attempt
from adcp_http.core.call import Call
from adcp_http.core.claims import Slot, fingerprint_of, read_claim, slot_of, split_record
from adcp_http.core.errors import AdcpError
from adcp_http.core.execution import execute
from adcp_http.core.leases import pauses
from adcp_http.core.response import ToolResponse
from adcp_http.store import StoreUnavailable


class NewKeyLimit:
    """Keeps one caller from filling the store with keys, from however many addresses."""

    def __init__(self, per_minute: int | None) -> None:
        self._per_minute = per_minute
        self._taken: Counter[tuple[str, str | None]] = Counter()
        self._window_end = 0.0

    def reached(self, call: Call) -> bool:
        if (now := time.monotonic()) >= self._window_end:
            self._taken.clear()
            self._window_end = now + 60
        return 0 < (self._per_minute or 0) <= self._taken[call.principal, call.account_id]

    def count(self, call: Call) -> None:
        self._taken[call.principal, call.account_id] += 1

    def error(self) -> AdcpError:
        wait = max(self._window_end - time.monotonic(), 1)
        return AdcpError("RATE_LIMITED", "Too many new idempotency keys", retry_after=wait)


async def run_once(call: Call, key: str, limit: NewKeyLimit) -> ToolResponse:
    fingerprint = hashlib.sha256(f"{call.tool.name} {fingerprint_of(call.arguments)}".encode())
    slot = Slot(call, slot_of(call, key), fingerprint.hexdigest())
    fingerprint.update(slot.id.encode())
    call.downstream_key = fingerprint.hexdigest()[:32]
    attempt = Attempt(call, slot)
    try:
        return await _run_or_answer(call, slot, attempt, limit)
    except StoreUnavailable:
        if call.tool.mutating or attempt.started:
            raise
        # A read is safe to repeat, so it need not fail with the store.
        return await execute(call, call.tool.handler, rerunnable=True)


async def _run_or_answer(
    call: Call, slot: Slot, attempt: Attempt, limit: NewKeyLimit
) -> ToolResponse:
    give_up_at = time.monotonic() + call.options.in_flight_wait_seconds
    waits = pauses()
    looks_free = True
    while True:
        if looks_free and not limit.reached(call) and await attempt.take():
            limit.count(call)
            if response := await attempt.run():
                return response

        reply, spent, claim, lease = await call.store.get(*slot.keys)
        looks_free = spent is None and claim is None and lease is None
        if reply is not None:
            fingerprint, body = split_record(reply)
            _require_same_request(slot, fingerprint)
            return replies.replay(call, body)
        if spent is not None:
            raise AdcpError(
                "IDEMPOTENCY_EXPIRED",
                "This key was used too long ago to replay. Check whether that request took "
                "effect before you send it with a new key",
            )
        if lease is not None:
            _require_same_request(slot, split_record(lease)[0])
        elif claim is not None:
            _require_same_request(slot, read_claim(claim).fingerprint)
            if call.tool.reconcile is None:
                raise _in_flight("is being checked by the seller", retry_after=60)
            if await attempt.take_over(claim) and (response := await attempt.reconcile()):
                return response
            looks_free = True
            continue
        elif limit.reached(call):
            raise limit.error()
        elif not attempt.started:
            continue
        if time.monotonic() >= give_up_at:
            raise _in_flight("is still running", retry_after=1)
        await asyncio.sleep(next(waits))


def _require_same_request(slot: Slot, fingerprint: str) -> None:
    if fingerprint != slot.fingerprint:
        raise AdcpError(
            "IDEMPOTENCY_CONFLICT",
            "This key was used for a different request. Send that one unchanged, or use a new key",
        )


def _in_flight(state: str, *, retry_after: int) -> AdcpError:
    message = f"The first request with this key {state}. Retry with the same key"
    return AdcpError("IDEMPOTENCY_IN_FLIGHT", message, retry_after=retry_after)
