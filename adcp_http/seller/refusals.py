"""Refuses what this seller will not take: unsupported fields, and things too large to store."""

from collections.abc import Iterable
from typing import Any

import msgspec

from adcp_http import AdcpError, Json

CREATIVE_BYTES = 512 * 1024
BUY_BYTES = 2 * 1024 * 1024
SMALL_REQUEST_BYTES = 2048


def size_of(value: Any) -> int:
    return len(msgspec.json.encode(value))


def require_at_most(limit: int, value: Any, what: str, *, field: str) -> None:
    if (size := size_of(value)) > limit:
        message = f"{what} can take {limit:,} bytes as JSON, and this takes {size:,}"
        suggestion = "Shorten its texts, and give large assets by URL"
        raise AdcpError("INVALID_REQUEST", message, field=field, suggestion=suggestion)


def refuse_unsupported(asked: Json, names: Iterable[str], prefix: str = "") -> None:
    """A buyer must not spend in the belief that such a field is being honoured."""
    for name in sorted(names):
        if asked.get(name) is not None:
            message = f"This seller does not support {name[:100]}: leave it out"
            raise AdcpError("UNSUPPORTED_FEATURE", message, field=prefix + name[:100])
