"""Refuses what this seller will not take: unsupported fields, and what costs too much to handle."""

from collections.abc import Iterable
from typing import Any

import msgspec

from adcp_http import AdcpError, Json

CREATIVE_BYTES = 512 * 1024
BUY_BYTES = 2 * 1024 * 1024
SMALL_REQUEST_BYTES = 2048
QUERY_BYTES = 256 * 1024
FEEDBACK_BYTES = 256 * 1024
ASSIGNMENTS_BYTES = 1024 * 1024
MOST_ASSIGNMENTS = 5_000
MOST_INLINE_CREATIVES = 1_000
MOST_CREATIVE_VALUES = 5_000
LONGEST_CREATIVE_ID = 1_024


def size_of(value: Any) -> int:
    return len(msgspec.json.encode(value))


def count_values(value: Any) -> int:
    found = [value]
    for each in found:
        if type(each) is dict:
            found.extend(each.values())
        elif type(each) is list:
            found.extend(each)
    return len(found)


def require_at_most(limit: int, value: Any, what: str, *, field: str) -> None:
    if (size := size_of(value)) > limit:
        message = f"{what} can take {limit:,} bytes as JSON, and this takes {size:,}"
        suggestion = "Shorten its texts and lists, and give large assets by URL"
        raise AdcpError("INVALID_REQUEST", message, field=field, suggestion=suggestion)


def require_few(limit: int, count: int, what: str, *, field: str, of: str = "A request") -> None:
    if count > limit:
        message = f"{of} can have {limit:,} {what}, and this has {count:,}"
        raise AdcpError("INVALID_REQUEST", message, field=field)


def require_short_query(request: Json, *names: str) -> None:
    for name in names:
        if name in request:
            require_at_most(QUERY_BYTES, request[name], name, field=name)


def require_few_assignments(assignments: list[Json], field: str) -> None:
    require_few(MOST_ASSIGNMENTS, len(assignments), "assignments", field=field)
    require_at_most(ASSIGNMENTS_BYTES, assignments, "A request's assignments", field=field)


def refuse_unsupported(asked: Json, names: Iterable[str], prefix: str = "") -> None:
    """A buyer must not spend in the belief that such a field is being honoured."""
    for name in sorted(names):
        if asked.get(name) is not None:
            message = f"This seller does not support {name[:100]}: leave it out"
            raise AdcpError("UNSUPPORTED_FEATURE", message, field=prefix + name[:100])
