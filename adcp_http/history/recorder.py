"""Writes, in batches, the part of the history that no commit of a call's own carries.

    calls/count/PERIOD/calls, …/errors   over all workers, in a quarter of an hour
    calls/total/KIND                     how many records of a kind were ever written
    calls/mark/KIND/POSITION             what that total was then

Nothing counts the records that are there. All that is older than a mark whose total has fallen
`history_max_records` behind is deleted.
"""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from contextvars import Context
from typing import Any

from adcp_http import json
from adcp_http.concurrency import SingleFlight, TaskSet
from adcp_http.core import call_records
from adcp_http.core.call import Call, HttpInfo
from adcp_http.core.call_records import MADE, OTHER, SUCCESSES, Entry
from adcp_http.core.caps import Allowance
from adcp_http.core.options import CoreOptions
from adcp_http.core.replies import ToolResponse
from adcp_http.store import (
    Add,
    Conflict,
    Operation,
    Put,
    Store,
    StoreUnavailable,
    delete_all,
    scan_all,
)
from adcp_http.store.retries import only_once
from adcp_http.store.timelines import position_at

COUNTS = "calls/count/"
PERIOD_SECONDS = 900
"""Every time zone's hours and days begin on such a period."""

IN_FULL_PER_HOUR = 1000
"""A worker keeps this many of one caller's failures one by one, and as many of its replays."""
MOST_KINDS_PER_MINUTE = 10
"""Past that, like ones share a record, of which a caller gets this many."""
MOST_WAITING = 10_000

_RECORD_SECONDS, _COUNT_SECONDS, _SERVERLESS_COUNT_SECONDS = 0.05, 1, 10
_PATIENCE_SECONDS = 0.5
_MARKS = 50


class Recorder:
    def __init__(self, store: Store, options: CoreOptions, *, counts_reads: bool) -> None:
        """Without `counts_reads`, an agent that is only read never opens its store."""
        self.is_on = bool(options.history_days)
        self.serverless = False
        """If so, nothing is left running: a call waits for any write that is due."""
        self._store = store
        self._options = options
        self._counts_reads = counts_reads
        self._waiting: dict[str, Entry] = {}
        self._calls: dict[float, int] = {}
        self._errors: Counter[float] = Counter()
        self._written: Counter[str] = Counter()
        self._unconfirmed: list[Operation] = []
        self._allowance = Allowance(IN_FULL_PER_HOUR, 3600)
        self._floods: dict[str, dict[object, tuple[str, Entry]]] = {}
        self._flood_ends = 0.0
        self._due = float("inf")
        self._timer: asyncio.TimerHandle | None = None
        self._writing = SingleFlight(self._write)
        self._tasks = TaskSet()

    def note(self, call: Call, response: ToolResponse) -> bool:
        """Notes a call that has ended. True if it is to wait for `save`."""
        if not self.is_on:
            return False
        outcome = response.outcome
        if not call.tool.mutating and outcome in SUCCESSES:
            return self._counts_reads and self._count(failed=False)
        if call.recorded and outcome in ("completed", "submitted"):
            self._written[MADE] += 1
        else:
            self.note_result(call, response)
        return self._count(failed=outcome not in SUCCESSES)

    def note_result(self, call: Call, response: ToolResponse) -> None:
        if call.principal:
            entry = call_records.entry_of(call, response.outcome)
            # A middleware may have made this reply, in any shape, and must still get it sent.
            with suppress(AttributeError, LookupError, TypeError, ValueError):
                call_records.add_reply(entry, call, response.structured_content)
            self._add(entry)

    def note_cancelled(self, call: Call) -> None:
        if not self.is_on:
            return
        if call.principal:
            entry = call_records.entry_of(call, "cancelled")
            entry.message = "The caller left, or the worker stopped, before the reply"
            self._add(entry)
            call.report_failure = self.note_result
        self._count(failed=True)

    async def refused(
        self,
        caller: str,
        code: str,
        message: str,
        http: HttpInfo | None,
        request: tuple[str | None, Any] = (None, None),
        *,
        status: int | None = None,
        verified: bool = True,
    ) -> None:
        """Notes a request that reached no tool. `request` is what it called, and with what."""
        if self.is_on:
            entry = call_records.entry_of_request(caller, code, *request, http)
            entry.message = call_records.shortened(message)
            entry.status, entry.verified = status, verified
            self._add(entry)
            if self._count(failed=True):
                await self.save()

    async def flush(self) -> None:
        """Writes all that is waiting, or raises `StoreUnavailable` and keeps it."""
        if self._writing.running:
            await self._writing.run()
        if self._waiting or self._calls or self._unconfirmed:
            await self._writing.run()

    async def save(self) -> None:
        """Like `flush`, for whoever must not be held up or failed by the store."""
        with suppress(StoreUnavailable, TimeoutError):
            async with asyncio.timeout(4 * _PATIENCE_SECONDS):
                await self.flush()

    async def close(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await self.save()
        self._tasks.cancel()
        self._writing.cancel()
        if self._timer is not None:
            self._timer.cancel()
        self._due = float("inf")

    def _count(self, *, failed: bool) -> bool:
        now = time.time()
        period = now // PERIOD_SECONDS
        self._calls[period] = self._calls.get(period, 0) + 1
        if failed:
            self._errors[period] += 1
        if self.serverless:
            self._due = min(self._due, now + _SERVERLESS_COUNT_SECONDS)
            return bool(self._waiting) or now >= self._due
        if not now - _COUNT_SECONDS < self._due <= now + _COUNT_SECONDS:
            self._write_in(_COUNT_SECONDS)
        return False

    def _add(self, entry: Entry) -> None:
        kind = MADE if entry.outcome in ("completed", "submitted") else OTHER
        key, spender = None, (entry.caller, entry.verified, entry.outcome == "replayed")
        if kind == MADE or self._allowance.has_room(spender):
            self._allowance.spend(spender, kind == OTHER)
        else:
            key, entry = self._shared_record(entry)
        if entry.times == 1:
            self._written[kind] += 1
        if len(self._waiting) < MOST_WAITING:
            self._waiting[key or kind + position_at(time.time())] = entry
        if not self.serverless:
            self._write_in(_RECORD_SECONDS if entry.times == 1 else _COUNT_SECONDS)

    def _shared_record(self, entry: Entry) -> tuple[str, Entry]:
        """The first of this minute that is like it, counted once more."""
        if (now := time.time()) >= self._flood_ends:
            self._floods, self._flood_ends = {}, now + 60
        kinds = self._floods.setdefault(entry.caller, {})
        kind: object = entry.outcome, entry.tool, entry.field, entry.verified
        if kind not in kinds and len(kinds) >= MOST_KINDS_PER_MINUTE:
            kind, entry = None, Entry(entry.caller, "OTHER", message="Too many kinds to keep apart")
        if kind in kinds:
            kinds[kind][1].times += 1
        return kinds.setdefault(kind, (OTHER + position_at(now), entry))

    def _write_in(self, seconds: float) -> None:
        now = time.time()
        # By the clock too, since the timer is lost if its event loop ends first.
        if now - _COUNT_SECONDS < self._due <= now + seconds:
            return
        if self._timer is not None:
            self._timer.cancel()
        self._due = now + seconds
        self._timer = asyncio.get_running_loop().call_later(
            seconds, lambda: self._tasks.spawn(self._flush_or_retry()), context=Context()
        )

    async def _flush_or_retry(self) -> None:
        self._due = float("inf")
        try:
            await self.flush()
        except StoreUnavailable:
            self._write_in(_COUNT_SECONDS)

    async def _write(self) -> None:
        if self.serverless:
            self._due = float("inf")
        if self._unconfirmed:
            await self._confirm()
        if self._waiting or self._calls:
            self._unconfirmed = only_once("calls/receipt/", self._take())
            await self._confirm()

    def _take(self) -> list[Operation]:
        ttl = self._options.history_days * 86_400
        writes: list[Operation] = [Add(_total(kind), n) for kind, n in self._written.items()]
        for name, counts in ("calls", self._calls), ("errors", self._errors):
            writes += [Add(f"{COUNTS}{at:.0f}/{name}", n, ttl) for at, n in counts.items()]
        for key, entry in self._waiting.items():
            with suppress(UnicodeError):  # Only code in this process can have sent such text.
                writes.append(call_records.storing(key, entry, self._options))
        self._waiting, self._calls, self._errors, self._written = {}, {}, Counter(), Counter()
        return writes

    async def _confirm(self) -> None:
        batch, totals = self._unconfirmed, []
        with suppress(Conflict):  # It had landed.
            totals = await self._store.commit(batch, durable=False)
        self._unconfirmed = []
        step = max(self._options.history_max_records // _MARKS, 1)
        for add, total in zip((each for each in batch if type(each) is Add), totals, strict=False):
            for kind in MADE, OTHER:
                if add.key == _total(kind) and total // step > (total - add.amount) // step:
                    await self._mark_and_trim(kind, total)

    async def _mark_and_trim(self, kind: str, total: int) -> None:
        store, options, marks = self._store, self._options, kind.replace("/", "/mark/", 1)
        mark = Put(
            marks + position_at(time.time()), json.encode(total), options.history_days * 86_400
        )
        await store.commit([mark], durable=False)
        async for key, then in scan_all(store, marks):
            if total - int(then) >= options.history_max_records:
                for prefix in kind, marks:
                    after = prefix + key.removeprefix(marks)
                    await delete_all(store, prefix, after=after, durable=False)
                return


def _total(kind: str) -> str:
    return kind.replace("/", "/total/", 1).rstrip("/")
