"""AdCP's cursor pagination."""

import base64
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import TYPE_CHECKING, Any, Generic, TypedDict, TypeVar

from adcp_http.core.errors import AdcpError
from adcp_http.core.models import Fields, fields_of
from adcp_http.json import encode
from adcp_http.store import Store

if TYPE_CHECKING:
    from adcp_http.types import PaginationResponse

Item = TypeVar("Item")

DEFAULT_PAGE_SIZE = 50
MAX_PAGE_BYTES = 1024 * 1024
"""A page ends before the item that would take its JSON past this, unless that is its first."""

_MARK = "after:"
_LONGEST_CURSOR = 1200


@dataclass(frozen=True)
class Page(Generic[Item]):
    items: list[Item]
    cursor: str | None = None
    """Where the next page starts; None on the last."""
    total_count: int | None = None
    ids: Sequence[str] = field(default=(), kw_only=True)
    """The id of each item, on a page from `list`."""

    def __iter__(self) -> Iterator[Item]:
        return iter(self.items)

    def __len__(self) -> int:
        return len(self.items)

    @property
    def pagination(self) -> "PaginationResponse":
        """The `pagination` field of a response."""
        block: PaginationResponse = {"has_more": self.cursor is not None}
        if self.cursor is not None:
            block["cursor"] = self.cursor
        if self.total_count is not None:
            block["total_count"] = self.total_count
        return block


@dataclass(frozen=True)
class Slice(Page[Item]):
    """A page of a sequence."""

    start: int = field(default=0, repr=False)
    max_bytes: int = field(default=MAX_PAGE_BYTES, repr=False)

    async def shown(self, show: Callable[[Item], Awaitable[Any]]) -> Page[Any]:
        """The page with each item as `show` gives it, ended early if that makes it large."""
        filler = PageFiller(len(self) or 1, self.max_bytes)
        for item in self:
            if not filler.add(await show(item)):
                following = cursor_at(str(self.start + len(filler.items)))
                return Page(filler.items, following, self.total_count)
        return Page(filler.items, self.cursor, self.total_count)


class PageFiller:
    """Gathers a page's items until it is full, in number or in bytes."""

    def __init__(self, limit: int, max_bytes: float) -> None:
        if limit < 1:
            raise ValueError("limit must be at least 1")
        self.items: list[Any] = []
        self._limit = limit
        self._room = max_bytes

    @property
    def is_full(self) -> bool:
        return len(self.items) >= self._limit or self._room < 0

    def add(self, item: Any, size: int | None = None) -> bool:
        """False if the item belongs on the next page."""
        self._room -= _size_of(item) if size is None else size
        if self.items and self.is_full:
            return False
        self.items.append(item)
        return True


class Paging(TypedDict):
    limit: int
    cursor: str | None


def paging(request: Fields) -> Paging:
    """The page that a request asks for, as keyword arguments of `list` and `paginate`."""
    asked = fields_of(fields_of(request).get("pagination") or {})
    limit = int(asked.get("max_results") or DEFAULT_PAGE_SIZE)
    return {"limit": limit, "cursor": asked.get("cursor")}


def paginate(
    items: Sequence[Item],
    *,
    limit: int = DEFAULT_PAGE_SIZE,
    cursor: str | None = None,
    max_bytes: int = MAX_PAGE_BYTES,
    largest: float = math.inf,
) -> Slice[Item]:
    """One page of a sequence that is already in memory.

    `largest` is the most bytes that an item has. A page that must then fit is not measured.
    """
    position = position_in(cursor) if cursor else "0"
    if not position.isdecimal():
        raise bad_cursor()
    start = int(position)
    page = list(items[start : start + limit])
    if len(page) * largest > max_bytes and _size_of(page) > max_bytes:
        page = list(takewhile(PageFiller(limit, max_bytes).add, page))
    end = start + len(page)
    following = cursor_at(str(end)) if end < len(items) else None
    return Slice(page, following, len(items), start, max_bytes)


async def scan_page(store: Store, prefix: str, limit: int, cursor: str | None) -> Page[bytes]:
    """One page of the values whose keys have this prefix."""
    if limit < 1:
        raise ValueError("limit must be at least 1")
    after = prefix + position_in(cursor) if cursor else None
    rows = await store.scan(prefix, after=after, limit=limit + 1)
    following = cursor_at(rows[limit - 1][0].removeprefix(prefix)) if len(rows) > limit else None
    return Page([value for _, value in rows[:limit]], following)


async def each_item(read: Callable[..., Awaitable[Page[Item]]]) -> AsyncIterator[Item]:
    """The items of every page of `read(cursor=…)`. A page is read only when it is needed."""
    cursor = None
    while True:
        for item in (page := await read(cursor=cursor)):
            yield item
        if (cursor := page.cursor) is None:
            return


def _size_of(value: Any) -> int:
    try:
        return len(encode(value))
    except TypeError:  # an object of the seller's own, which only the seller can turn into JSON
        return 0


def cursor_at(position: str) -> str:
    return base64.urlsafe_b64encode((_MARK + position).encode()).decode()


def position_in(cursor: str) -> str:
    try:
        text = base64.urlsafe_b64decode(cursor).decode("ascii")
    except ValueError:
        raise bad_cursor() from None
    if not text.startswith(_MARK) or not text.isprintable() or len(text) > _LONGEST_CURSOR:
        raise bad_cursor()
    return text.removeprefix(_MARK)


def bad_cursor() -> AdcpError:
    message = "This cursor was not issued here: send the last reply's cursor, or none"
    return AdcpError("INVALID_REQUEST", message, field="pagination.cursor")
