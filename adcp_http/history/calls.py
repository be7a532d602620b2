"""`server.calls`: searching the history, counting calls, and forgetting a caller."""

import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Literal, TypedDict, Unpack
from zoneinfo import ZoneInfo

from adcp_http import json
from adcp_http.core.call_records import MADE, OTHER, CallRecord, read_record
from adcp_http.core.paging import DEFAULT_PAGE_SIZE, PageFiller, cursor_at, position_in
from adcp_http.history.findings import Findings, found_so_far
from adcp_http.history.recorder import COUNTS, PERIOD_SECONDS, Recorder
from adcp_http.store import Delete, Store
from adcp_http.store.timelines import start_at

_FEWEST_ROWS, _MOST_ROWS = 64, 2048
_MOST_DAYS_COUNTED = 3660


class Filters(TypedDict, total=False):
    caller: str | None
    since: datetime | None
    until: datetime | None
    tool: str | None
    outcome: str | None
    failed: bool
    request_id: str | None
    media_buy: str | None


@dataclass(frozen=True)
class Count:
    start: datetime
    calls: int
    errors: int


class _ReadEnough(Exception):
    def __init__(self, position: str) -> None:
        self.position = position


class Calls:
    def __init__(self, store: Store, recorder: Recorder) -> None:
        self._store = store
        self._recorder = recorder

    async def search(
        self,
        *,
        limit: int = DEFAULT_PAGE_SIZE,
        cursor: str | None = None,
        scan_limit: float = math.inf,
        **filters: Unpack[Filters],
    ) -> Findings[CallRecord]:
        """Newest first. It reads from `until` back, until the page is full or it meets `since`.

        It also stops, with a cursor, once it has read about `scan_limit` records.
        """
        filler, last = PageFiller(limit, math.inf), ""
        after = position_in(cursor) if cursor else None
        try:
            async for key, record in self._matching(filters, after, scan_limit):
                if not filler.add(record, 0):
                    return Findings(filler.items, cursor_at(last))
                last = _position(key)
        except _ReadEnough as stopped:
            return found_so_far(filler.items, stopped.position)
        return Findings(filler.items)

    async def each(self, **filters: Unpack[Filters]) -> AsyncIterator[CallRecord]:
        """Like `search`, with no pages."""
        async for _, record in self._matching(filters):
            yield record

    async def erase(self, caller: str) -> int:
        """Deletes a caller's records, and says how many. The counts, which name nobody, stay."""
        keys = [key async for key, _ in self._matching({"caller": caller})] if caller else []
        for start in range(0, len(keys), 500):
            await self._store.commit([Delete(key) for key in keys[start : start + 500]])
        return len(keys)

    async def counts(
        self,
        *,
        by: Literal["hour", "day"] = "hour",
        since: datetime | None = None,
        until: datetime | None = None,
        timezone: tzinfo | str = UTC,
    ) -> list[Count]:
        """All calls and errors, reads too, for each hour or day that the range touches.

        Oldest first. By default, the last 24 hours or 30 days.
        """
        if by not in ("hour", "day"):
            raise ValueError(f"Calls are counted by 'hour' or 'day', not {by!r}")
        zone = ZoneInfo(timezone) if isinstance(timezone, str) else timezone
        end = until.timestamp() if until else time.time()
        usual = timedelta(hours=23) if by == "hour" else timedelta(days=29)
        since = since or datetime.fromtimestamp(end, zone) - usual
        if end - since.timestamp() > _MOST_DAYS_COUNTED * 86_400:
            raise ValueError("Count at most ten years at once")

        def start_of(period: int) -> float:
            at = datetime.fromtimestamp(period * PERIOD_SECONDS, zone).replace(minute=0)
            return (at if by == "hour" else at.replace(hour=0, fold=0)).timestamp()

        first = int(start_of(int(since.timestamp() // PERIOD_SECONDS)) // PERIOD_SECONDS)
        starts = dict.fromkeys(map(start_of, range(first, int(end // PERIOD_SECONDS) + 1)))
        totals: Counter[tuple[float, str]] = Counter()
        await self._recorder.flush()
        after = f"{COUNTS}{first:07d}"
        while starts and (rows := await self._store.scan(COUNTS, after=after, limit=_MOST_ROWS)):
            for after, count in rows:
                period, name = after.removeprefix(COUNTS).split("/")
                totals[start_of(int(period)), name] += int(count)
            if start_of(int(period)) > end:
                break
        return [
            Count(datetime.fromtimestamp(at, zone), totals[at, "calls"], totals[at, "errors"])
            for at in starts
        ]

    async def _matching(
        self, filters: Filters, after: str | None = None, scan_limit: float = math.inf
    ) -> AsyncIterator[tuple[str, CallRecord]]:
        if unknown := filters.keys() - Filters.__annotations__.keys():
            known = ", ".join(Filters.__annotations__)
            raise TypeError(f"Calls are searched by {known}, and not by {min(unknown)}")
        await self._recorder.flush()
        since, until = filters.get("since"), filters.get("until")
        after = after or (start_at(until.timestamp()) if until else "")
        last = start_at(since.timestamp()) + "~" if since else "~"
        # Most rows are passed over unread, for lack of these.
        texts = [
            json.encode(each).lower() for each in filters.values() if each and type(each) is str
        ]
        kinds = [OTHER] if filters.get("failed") else [MADE, OTHER]
        async for key, stored in self._rows(kinds, after, last, texts, scan_limit):
            if _matches(record := read_record(_position(key), stored), filters):
                yield key, record

    async def _rows(
        self, kinds: Sequence[str], after: str, last: str, texts: Sequence[bytes], budget: float
    ) -> AsyncIterator[tuple[str, bytes]]:
        """The rows of all these kinds that hold every text, in one order."""
        read_to, size = dict.fromkeys(kinds, after), _FEWEST_ROWS
        found: list[tuple[str, str, bytes]] = []
        while read_to:
            kind = min(read_to, key=read_to.__getitem__)
            rows = await self._store.scan(kind, after=kind + read_to.pop(kind), limit=size)
            budget -= len(rows)
            if len(rows) == size and (position := _position(rows[-1][0])) < last:
                read_to[kind] = position
            for text in texts:
                rows = [row for row in rows if text in row[1].lower()]
            found = sorted(found + [(_position(key), key, stored) for key, stored in rows])
            whole_to = min([last, *read_to.values()])
            for position, key, stored in found:
                if position <= whole_to:
                    yield key, stored
            found = [row for row in found if row[0] > whole_to]
            if budget <= 0 and read_to and whole_to > after:
                raise _ReadEnough(whole_to)
            size = min(size * 2, _MOST_ROWS)


def _position(key: str) -> str:
    return key.rpartition("/")[2]


def _matches(record: CallRecord, filters: Filters) -> bool:
    outcome, buy = filters.get("outcome"), filters.get("media_buy")
    return (
        all(
            filters.get(name) in (None, "", getattr(record, name))
            for name in ("caller", "tool", "request_id")
        )
        and (record.failed or not filters.get("failed"))
        and (not outcome or outcome.lower() == record.outcome.lower())
        and (not buy or buy in record.ids.get("media_buy_id", ()))
    )
