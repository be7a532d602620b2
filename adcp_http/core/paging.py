"""AdCP's cursor pagination."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypedDict, TypeVar

from adcp_http.core.errors import AdcpError
from adcp_http.jsontext import Json

Item = TypeVar("Item")

DEFAULT_PAGE_SIZE = 50

_MARK = "after:"
_LONGEST_CURSOR = 600


@dataclass(frozen=True)
class Page(Generic[Item]):
    items: list[Item]
    cursor: str | None = None
    """Where the next page starts; None on the last."""
    total_count: int | None = None

    def __iter__(self) -> Iterator[Item]:
        return iter(self.items)

    def __len__(self) -> int:
        return len(self.items)

    @property
    def pagination(self) -> Json:
        """The `pagination` field of a response."""
        known = {"cursor": self.cursor, "total_count": self.total_count}
        block = {name: value for name, value in known.items() if value is not None}
        return {"has_more": self.cursor is not None, **block}


class Paging(TypedDict):
    limit: int
    cursor: str | None


def paging(request: Mapping[str, Any]) -> Paging:
    """The page that a request asks for, as keyword arguments of `list` and `paginate`."""
    asked = request.get("pagination") or {}
    limit = int(asked.get("max_results", DEFAULT_PAGE_SIZE))
    return {"limit": limit, "cursor": asked.get("cursor")}


def paginate(
    items: Sequence[Item], *, limit: int = DEFAULT_PAGE_SIZE, cursor: str | None = None
) -> Page[Item]:
    """One page of a sequence that is already in memory."""
    position = position_in(cursor) if cursor else "0"
    if not position.isdecimal():
        raise _bad_cursor()
    start = int(position)
    end = start + limit
    following = cursor_at(str(end)) if end < len(items) else None
    return Page(list(items[start:end]), following, len(items))


def cursor_at(position: str) -> str:
    return base64.urlsafe_b64encode((_MARK + position).encode()).decode()


def position_in(cursor: str) -> str:
    try:
        text = base64.urlsafe_b64decode(cursor).decode("ascii")
    except ValueError:
        raise _bad_cursor() from None
    if not text.startswith(_MARK) or not text.isprintable() or len(text) > _LONGEST_CURSOR:
        raise _bad_cursor()
    return text.removeprefix(_MARK)


def _bad_cursor() -> AdcpError:
    message = "This cursor was not issued here: send the last reply's cursor, or none"
    return AdcpError("INVALID_REQUEST", message, field="pagination.cursor")
