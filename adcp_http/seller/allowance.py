"""Bounds how much of what is stored one request works through, however small the request."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, TypeVar

from adcp_http import AdcpError
from adcp_http.seller.refusals import count_values, size_of

Found = TypeVar("Found")

# What each step costs, besides the size of its record, in parts of the whole.
BUY = 450
CREATIVE_READ = 30
CREATIVE_WRITTEN = 400
ASSIGNMENTS_LISTED = 130
ASSIGNMENT_READ = 15
ASSIGNMENT_CHANGED = 90

_WHOLE = 750_000
_BYTES_PER_PART = 64
_VALUES_PER_PART = 2
_VALUES_EXAMINED_PER_PART = 4
_AT_ONCE = 50


class Allowance:
    def __init__(self, field: str, suggestion: str) -> None:
        self._left = _WHOLE
        self._field = field
        self._suggestion = suggestion

    @property
    def is_spent(self) -> bool:
        return self._left < 0

    def spend(self, step: int, record: Any = None) -> None:
        """The record that uses it up is let through, so that no single one is out of reach."""
        if self.is_spent:
            message = (
                "A request can work through about 1,500 media buys, 45,000 assignments or 45 MiB "
                "of what is stored, or change 1,000 creatives or 8,000 assignments. This needs more"
            )
            raise AdcpError(
                "INVALID_REQUEST", message, field=self._field, suggestion=self._suggestion
            )
        self._left -= step
        if record is not None:
            self._left -= count_values(record) // _VALUES_PER_PART
            self._left -= size_of(record) // _BYTES_PER_PART

    def examine(self, record: Any) -> None:
        """A record that is only tried against a filter, and not kept, costs less."""
        self.spend(count_values(record) // _VALUES_EXAMINED_PER_PART)


def in_batches(ids: Iterable[str]) -> Iterator[list[str]]:
    """A few at a time: they share a trip to the store, and a refusal comes before all are read."""
    wanted = list(dict.fromkeys(ids))
    return (wanted[start : start + _AT_ONCE] for start in range(0, len(wanted), _AT_ONCE))


async def read_all(read: Callable[[str], Awaitable[Found]], ids: Iterable[str]) -> dict[str, Found]:
    found: dict[str, Found] = {}
    for some in in_batches(ids):
        results = (
            [await read(some[0])] if len(some) == 1 else await asyncio.gather(*map(read, some))
        )
        found.update(zip(some, results, strict=True))
    return found
