"""Sorted, counted lists of records, of which a page costs the same at any length.

    idx/COLLECTION/DIGEST/SORT KEY/NAME    a record's place in one order of one group
    count/COLLECTION/SCOPE/FACETS/EXPIRY   how many records a group has

A group is the records of one scope that have the same facets. A search reads the counts, which
also tell it what groups there are, and merges those that it wants. A store scans only upwards, so
each direction has rows of its own.
"""

import asyncio
import hashlib
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from operator import itemgetter
from typing import Any, TypedDict, TypeVar
from urllib.parse import unquote

import msgspec

from adcp_http import json
from adcp_http.core.paging import (
    DEFAULT_PAGE_SIZE,
    MAX_PAGE_BYTES,
    Page,
    PageFiller,
    bad_cursor,
    cursor_at,
    position_in,
)
from adcp_http.json import Json
from adcp_http.store import Delete, Operation, Put, Store, key_of
from adcp_http.store.counters import NEVER, count, read_counts, ttl_until

Found = TypeVar("Found")

MOST_COUNTED = 5_000
"""A filter is tried on every record of a list up to this long, so that its total is exact."""
MOST_EXAMINED = 1_000
"""In a longer list, one page tries it on this many."""

_MOST_BYTES_EXAMINED = 32 * 1024 * 1024
_BATCH = 100
_SORTED_BYTES = 200
_INVERTED = str.maketrans("0123456789abcdef", "fedcba9876543210")


class Listing(TypedDict):
    """Where `search` finds a document."""

    scopes: Sequence[str]
    """The lists that it is in, such as its account's."""
    facets: Mapping[str, str | bool]
    """Fields with few values, such as a status: to filter, count and sort by."""
    sort: Mapping[str, str]
    """Texts to sort by. The first also breaks the ties of a sort by a facet."""


class Entry(msgspec.Struct, omit_defaults=True, gc=False):
    """A `Listing` as it is stored."""

    scopes: Sequence[str]
    facets: Mapping[str, str | bool]
    sort: Mapping[str, str]
    expiry: int = NEVER
    directions: tuple[bool, ...] = (False, True)
    """True is descending."""


def relisting(collection: str, name: str, old: Entry | None, new: Entry | None) -> list[Operation]:
    """Moves a record, in a commit that checks that it is still as `old` found it."""
    rows, ttl = list(_rows(collection, name, new)), ttl_until(new.expiry) if new else None
    operations: list[Operation] = [Put(row, b"", ttl) for row in rows]
    operations += (Delete(row) for row in _rows(collection, name, old) if row not in rows)
    for entry, amount in ((old, -1), (new, 1)):
        if entry:
            group = _group(tuple(entry.facets.items()))
            for scope in entry.scopes:
                operations.append(count(_counts(collection, scope) + group, amount, entry.expiry))
    return operations


async def group_sizes(store: Store, collection: str, scope: str) -> list[tuple[Json, int]]:
    """The facets of each group in a scope, and how many records it has."""
    counts = await read_counts(store, _counts(collection, scope))
    return [(json.decode(unquote(group)), size) for group, size in counts.items()]


@dataclass(frozen=True)
class Results(Page[Any]):
    """`total_count` is None where a filter could not be tried on every record."""

    matched: int = 0
    """The total if that is known, else how many matches have been seen so far."""
    breakdown: Mapping[str, Counter[Any]] | None = None
    """For each facet, the matches with each of its values, where that is known."""


@dataclass(frozen=True)
class Search:
    store: Store
    collection: str
    load: Callable[[list[str]], Awaitable[Sequence[tuple[Any, int] | None]]]
    """Gives each named record with its size in bytes, or None if it has gone."""
    groups: list[tuple[Json, int]]
    scope: str
    order: str
    descending: bool
    first_by_facet: str | None = None
    between: tuple[str | None, str | None] = (None, None)

    async def page(
        self,
        *,
        keep: Callable[[Any], Awaitable[bool]] | None = None,
        show: Callable[[Any], Awaitable[Any]] | None = None,
        limit: int = DEFAULT_PAGE_SIZE,
        cursor: str | None = None,
        max_bytes: int = MAX_PAGE_BYTES,
    ) -> Results:
        passed, last = _read_cursor(cursor)
        size = sum(size for _, size in self.groups)
        filtered = keep is not None or any(self.between)
        rows_left = MOST_COUNTED + 1 if filtered and size <= MOST_COUNTED else MOST_EXAMINED
        bytes_left = _MOST_BYTES_EXAMINED
        filler, more, ended = PageFiller(limit, max_bytes), False, True
        matches: list[tuple[Json, int]] = []
        async for position, facets, loaded in self._walk(last, _BATCH if filtered else limit + 1):
            if rows_left <= 0 or bytes_left <= 0:
                ended = False
                break
            rows_left -= 1
            if loaded is not None:
                record, length = loaded
                bytes_left -= length
                if keep is None or await keep(record):
                    matches.append((facets, 1))
                    more = more or filler.is_full
                    if not more:
                        item = (await show(record), None) if show else (record, length)
                        more = not filler.add(*item)
            if not more:
                last = position
            elif not filtered:
                break

        items = filler.items
        following = cursor_at(f"{passed + len(items)} {last}") if more or not ended else None
        if not filtered:
            return Results(items, following, size, size, _breakdown(self.groups))
        matched = passed + len(matches)
        breakdown = _breakdown(matches) if ended and not cursor else None
        return Results(items, following, matched if ended else None, matched, breakdown)

    async def _walk(self, after: str, batch: int) -> AsyncIterator[tuple[str, Json, Any]]:
        while rows := await self._rows_after(after, batch):
            records = await self.load([position.rpartition("/")[2] for position, _ in rows])
            for (position, facets), loaded in zip(rows, records, strict=True):
                yield position, facets, loaded
            if len(rows) < batch:
                return
            after = rows[-1][0]

    async def _rows_after(self, after: str, limit: int) -> list[tuple[str, Json]]:
        scans = await together([self._scan(facets, after, limit) for facets, _ in self.groups])
        return sorted(chain(*scans), key=itemgetter(0))[:limit]

    async def _scan(self, facets: Json, after: str, limit: int) -> list[tuple[str, Json]]:
        descending, facet = self.descending, self.first_by_facet
        lead = _sort_key(str(facets[facet]), descending) if facet else ""
        if not after.startswith(lead) and lead < after:
            return []
        bounds = [_sort_key(text, descending)[:-1] if text else "" for text in self.between]
        start, end = reversed(bounds) if descending else bounds
        start = max(start, after.removeprefix(lead) if after.startswith(lead) else "")
        group = _group(tuple(facets.items()))
        prefix = _order(self.collection, self.scope, group, self.order, descending)
        rows = await self.store.scan(prefix, after=prefix + start, limit=limit)
        places = (key.removeprefix(prefix) for key, _ in rows)
        return [(lead + place, facets) for place in places if place[: len(end)] <= end]


async def together(reads: Sequence[Awaitable[Found]]) -> list[Found]:
    """Like `gather`, which makes a task even for one."""
    return [await reads[0]] if len(reads) == 1 else await asyncio.gather(*reads)


def _read_cursor(cursor: str | None) -> tuple[int, str]:
    """How many matches earlier pages held, and the last place that they looked at."""
    passed, _, position = position_in(cursor).partition(" ") if cursor else ("0", "", "/")
    if not passed.isdecimal() or len(passed) > 18 or "/" not in position:
        raise bad_cursor()
    return int(passed), position if cursor else ""


def _breakdown(groups: list[tuple[Json, int]]) -> dict[str, Counter[Any]]:
    breakdown: defaultdict[str, Counter[Any]] = defaultdict(Counter)
    for facets, size in groups:
        for name, value in facets.items():
            breakdown[name][value] += size
    return breakdown


def _rows(collection: str, name: str, entry: Entry | None) -> Iterator[str]:
    if entry is None:
        return
    group = _group(tuple(entry.facets.items()))
    for order, text in entry.sort.items():
        for descending in entry.directions:
            place = f"{_sort_key(text, descending)}/{name}"
            for scope in entry.scopes:
                yield _order(collection, scope, group, order, descending) + place


def _sort_key(text: str, descending: bool) -> str:
    """The last character puts a text before, or after, the longer ones that start with it."""
    digits = text.encode(errors="surrogatepass")[:_SORTED_BYTES].hex()
    return digits.translate(_INVERTED) + "~" if descending else digits + "."


@lru_cache(maxsize=256)
def _group(facets: tuple[tuple[str, Any], ...]) -> str:
    return key_of(json.encode(dict(sorted(facets))).decode())


@lru_cache(maxsize=1024)
def _order(collection: str, *which: str | bool) -> str:
    return f"idx/{collection}{digest(json.encode(which))}/"


@lru_cache(maxsize=256)
def _counts(collection: str, scope: str) -> str:
    return f"count/{collection}{digest(json.encode(scope))}/"


def digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()
