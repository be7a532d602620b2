"""Runs a call at most once for its idempotency key, and answers its retries."""

import asyncio
import time

from adcp_http.core import replies
from adcp_http.core.call import Call
from adcp_http.core.data.backoff import pauses
from adcp_http.core.errors import AdcpError
from adcp_http.core.execution import execute
from adcp_http.core.idempotency.attempts import Attempt, in_flight
from adcp_http.core.idempotency.claims import (
    KeySlot,
    fingerprint_of,
    read_claim,
    slot_of,
    split_record,
)
from adcp_http.core.idempotency.new_keys import NewKeyLimit
from adcp_http.core.response import ToolResponse
from adcp_http.store import StoreUnavailable

_RECENT_KEYS = 10_000
_LOOKS_WITHOUT_A_PAUSE = 3


class Idempotency:
    def __init__(self, new_keys_per_minute: int | None) -> None:
        self._limit = NewKeyLimit(new_keys_per_minute)
        # Only a hint, which saves a trip: a key seen here is looked up first, any other is taken.
        self._recent: set[str] = set()

    async def run_once(self, call: Call, key: str) -> ToolResponse:
        slot = KeySlot(call, slot_of(call, key), fingerprint_of(call.tool.name, call.text))
        call.downstream_key = slot.downstream_key
        attempt = Attempt(call, slot)
        try:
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

    async def _run_or_answer(self, call: Call, slot: KeySlot, attempt: Attempt) -> ToolResponse:
        give_up_at = time.monotonic() + call.options.in_flight_wait_seconds
        waits, spare_looks = pauses(), _LOOKS_WITHOUT_A_PAUSE
        looks_free = self._first_sight(slot.id)
        while True:
            over_limit = looks_free and not self._limit.take(call)
            if looks_free and not over_limit:
                if not await attempt.take():
                    self._limit.give_back(call)
                elif response := await attempt.run():
                    return response

            reply, spent, claim, lease = await call.store.get(*slot.keys)
            if reply is not None:
                fingerprint, body = split_record(reply)
                _require_same_request(slot, fingerprint)
                return replies.replay(call, body)
            if spent is not None:
                raise _expired()
            looks_free = claim is None and lease is None
            if lease is not None:
                _require_same_request(slot, split_record(lease)[0])
            elif claim is not None:
                _require_same_request(slot, read_claim(claim).fingerprint)
                if call.tool.reconcile is None:
                    raise in_flight("is being checked by the seller")
                await attempt.reconcile(claim)
            elif over_limit:
                raise self._limit.error()

            if lease is None and spare_looks:
                spare_looks -= 1
            elif time.monotonic() >= give_up_at:
                raise in_flight("is still running", retry_after=1)
            else:
                await asyncio.sleep(next(waits))

    def _first_sight(self, slot_id: str) -> bool:
        if slot_id in self._recent:
            return False
        if len(self._recent) >= _RECENT_KEYS:
            self._recent.clear()
        self._recent.add(slot_id)
        return True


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
