"""Times as AdCP writes them."""

import time
from datetime import UTC, datetime
from typing import Annotated

import msgspec

Instant = Annotated[datetime, msgspec.Meta(tz=True)]
"""For a struct's field: a time that has an offset."""


def now() -> str:
    at = datetime.fromtimestamp(time.time(), UTC)
    return at.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def to_the_second(at: datetime) -> str:
    """In UTC, so that texts compare as times do."""
    return at.astimezone(UTC).isoformat(timespec="seconds").replace("+00:00", "Z")


def in_seconds(seconds: float = 0) -> str:
    """That long from now, to the second."""
    return to_the_second(datetime.fromtimestamp(time.time() + seconds, UTC))
