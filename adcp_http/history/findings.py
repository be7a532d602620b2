"""A page of a search that reads back through time."""

from dataclasses import dataclass
from datetime import UTC, datetime

from adcp_http.core.paging import Item, Page, cursor_at
from adcp_http.store.timelines import time_of


@dataclass(frozen=True)
class Findings(Page[Item]):
    searched_to: datetime | None = None
    """How far back it got, if `scan_limit` ended the page. It may then be short, or empty."""


def found_so_far(items: list[Item], position: str) -> Findings[Item]:
    at = datetime.fromtimestamp(time_of(position), UTC)
    return Findings(items, cursor_at(position), searched_to=at)
