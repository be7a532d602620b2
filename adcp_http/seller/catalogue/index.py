"""An inverted index whose answers cost about the same however many items it holds.

A set of items is one integer, with a bit for each item, so filters are `&` and `|`.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from itertools import islice
from operator import attrgetter
from typing import Any

from msgspec import Struct

from adcp_http import Json

Term = tuple[Hashable, ...]
"""Something true of an item, such as ("channels", "olv")."""

_MOST_RANKING_TERMS = 64
_RUNG = 128
_score = attrgetter("score")


class Index:
    def __init__(self, entries: Iterable[tuple[Json, Iterable[Term]]]) -> None:
        self.items: list[Json] = []
        self._positions: dict[Term, list[int]] = defaultdict(list)
        self._values: dict[Hashable, set[Any]] = defaultdict(set)
        for position, (item, terms) in enumerate(entries):
            self.items.append(item)
            for term in set(terms):
                self._positions[term].append(position)
                self._values[term[0]].add(term[1])
        self.everything = (1 << len(self.items)) - 1
        self._having = lru_cache(4096)(self._build_set)
        self._ladder = lru_cache(256)(self._build_ladder)

    def values(self, field: str) -> set[Any]:
        return self._values.get(field, set())

    def having_any(self, terms: Iterable[Term]) -> int:
        members = 0
        for term in terms:
            if term in self._positions:
                members |= self._having(term)
        return members

    def having_at_most(self, stem: Term, limit: float) -> int:
        """The items with a term that is `stem` and then a number of no more than `limit`."""
        entries, rungs = self._ladder(stem)
        count = bisect_right(entries, limit, key=lambda entry: entry[0])
        rest = entries[count - count % _RUNG : count]
        return rungs[count // _RUNG] | self._set_of(position for _, position in rest)

    def rank(self, members: int, terms: Iterable[Term]) -> list["Tier"]:
        """Splits a set by how many of the terms each item has."""
        by_score = {0: members}
        known = filter(self._positions.__contains__, terms)
        for having in map(self._having, islice(known, _MOST_RANKING_TERMS)):
            for score in sorted(by_score, reverse=True):
                if risen := by_score[score] & having:
                    by_score[score] ^= risen
                    by_score[score + 1] = by_score.get(score + 1, 0) | risen
        return [Tier(score, self, found) for score, found in by_score.items() if found]

    def _build_ladder(self, stem: Term) -> tuple[list[tuple[Any, int]], list[int]]:
        """Each number with its item, in order, and the set of the items below every rung."""
        entries: list[tuple[Any, int]] = sorted(
            (term[-1], position)
            for term, positions in self._positions.items()
            if term[:-1] == stem
            for position in positions
        )
        rungs = [0]
        for start in range(0, len(entries), _RUNG):
            rungs.append(rungs[-1] | self._set_of(p for _, p in entries[start : start + _RUNG]))
        return entries, rungs

    def _build_set(self, term: Term) -> int:
        return self._set_of(self._positions[term])

    def _set_of(self, positions: Iterable[int]) -> int:
        bits = bytearray(len(self.items) // 8 + 1)
        for position in positions:
            bits[position // 8] |= 1 << position % 8
        return int.from_bytes(bits, "little")


class Tier(Struct, gc=False):
    """The items that have one score, in the index's order."""

    score: float
    index: Index
    members: int

    def first(self, count: int, skipped: int) -> list[Json]:
        items, members, position = self.index.items, self.members, 0
        if skipped:
            position = bisect_right(
                range(len(items)),
                skipped,
                key=lambda n: (self.members & ((2 << n) - 1)).bit_count(),
            )
        members >>= position
        found: list[Json] = []
        while members and len(found) < count:
            # A word at a time, so that the long integer is not copied for every item.
            word = members & 0xFFFF_FFFF_FFFF_FFFF
            while word:
                found.append(items[position + (word & -word).bit_length() - 1])
                word &= word - 1
            members, position = members >> 64, position + 64
        return found[:count]


class Results(Sequence[Json]):
    """Tiers as one list, best first, of which only the slice asked for is ever built."""

    def __init__(self, tiers: Iterable[Tier]) -> None:
        self._tiers = sorted(tiers, key=_score, reverse=True)
        self._sizes = [tier.members.bit_count() for tier in self._tiers]

    def __len__(self) -> int:
        return sum(self._sizes)

    def __getitem__(self, wanted: Any) -> Any:
        positions = range(sum(self._sizes))[wanted]
        if isinstance(positions, int):
            return self[positions : positions + 1][0]
        found: list[Json] = []
        skipped = positions.start
        for tier, size in zip(self._tiers, self._sizes, strict=True):
            if skipped < size and len(found) < len(positions):
                found += tier.first(len(positions) - len(found), skipped)
            skipped = max(skipped - size, 0)
        return found
