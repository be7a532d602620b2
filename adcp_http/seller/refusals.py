"""How large the things are that a buyer can make this seller store."""

from typing import Any

import msgspec

from adcp_http import AdcpError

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
