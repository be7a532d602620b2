"""Decides which webhooks to attempt and when, sharing the attempts fairly among receivers."""

import asyncio
import logging
import math
import time
from collections import Counter
from contextlib import suppress

from adcp_http.store import Store, StoreUnavailable
from adcp_http.webhooks.outbox import CHANNEL, DUE, Slot
from adcp_http.webhooks.sender import WebhookSender

log = logging.getLogger(__name__)

PAGE = 200
IDLE_SECONDS = 30
PAUSE_SECONDS = 2


class Scheduler:
    """It belongs to the event loop that runs it."""

    def __init__(self, store: Store, sender: WebhookSender, per_receiver: int) -> None:
        self._store = store
        self._sender = sender
        self._per_receiver = per_receiver
        self._running: dict[str, asyncio.Task[None]] = {}
        self._load: Counter[str] = Counter()
        self._changed = asyncio.Event()
        self._fault: Exception | None = None
        self._outcomes = dict.fromkeys(("delivered", "retrying", "dead"), 0)

    async def run(self) -> None:
        """Delivers until cancelled, through any outage of the store."""
        stop_listening = None
        try:
            while True:
                try:
                    stop_listening = stop_listening or await self._store.listen(
                        CHANNEL, lambda _: self._changed.set()
                    )
                    next_due = await self._sweep(time.time())
                    with suppress(TimeoutError):
                        async with asyncio.timeout(min(next_due - time.time(), IDLE_SECONDS)):
                            await self._changed.wait()
                    continue
                except StoreUnavailable as error:
                    log.warning("Webhooks are waiting for the store: %s", error)
                except Exception:
                    log.exception("Webhook delivery failed and will go on")
                await asyncio.sleep(PAUSE_SECONDS)
        finally:
            if stop_listening:
                stop_listening()
            await self._cancel_attempts()

    async def drain(self) -> dict[str, int]:
        """Makes one attempt at each webhook that is due now."""
        began = time.time()
        try:
            while True:
                await self._sweep(began)
                if not self._running and not self._changed.is_set():
                    return self._outcomes
                await self._changed.wait()
        finally:
            await self._cancel_attempts()

    async def _sweep(self, now: float) -> float:
        """Starts what is due and has room; returns when the next webhook falls due."""
        self._changed.clear()
        if fault := self._fault:
            self._fault = None
            raise fault
        next_due, after = math.inf, None
        while True:
            rows = await self._store.scan(DUE, after=after, limit=PAGE)
            for key, stored in rows:
                slot = Slot.parse(key)
                if slot.due > now:
                    next_due = min(next_due, slot.due)
                elif slot.id in self._running or self._start(slot, stored):
                    after = key
                    continue
                # Nothing later in this queue can start, so a backlog of any length costs one page.
                after = f"{slot.queue}~"
            if len(rows) < PAGE:
                return next_due

    def _start(self, slot: Slot, stored: bytes) -> bool:
        if (
            self._load[slot.queue] >= self._per_receiver
            or self._load[slot.caller] >= 4 * self._per_receiver
            or len(self._running) >= 32 * self._per_receiver
        ):
            return False
        self._load.update((slot.queue, slot.caller))
        self._running[slot.id] = asyncio.create_task(self._attempt(slot, stored))
        return True

    async def _attempt(self, slot: Slot, stored: bytes) -> None:
        try:
            if outcome := await self._sender.attempt(slot, stored):
                self._outcomes[outcome] += 1
        except Exception as error:
            self._fault = error
        finally:
            del self._running[slot.id]
            self._load -= Counter((slot.queue, slot.caller))
            self._changed.set()

    async def _cancel_attempts(self) -> None:
        attempts = list(self._running.values())
        for attempt in attempts:
            attempt.cancel()
        await asyncio.gather(*attempts, return_exceptions=True)
