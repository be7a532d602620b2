"""Keys that a scan meets newest first."""

from random import getrandbits

_END_OF_TIME = 16**14 - 1


def position_at(seconds: float) -> str:
    """Unique, and below every position of an earlier time."""
    return f"{start_at(seconds)}-{getrandbits(32):08x}"


def start_at(seconds: float) -> str:
    """A scan after this finds all that is from this time or before."""
    return f"{_END_OF_TIME - max(round(seconds * 1e6), 0):014x}"


def time_of(position: str) -> float:
    return (_END_OF_TIME - int(position[:14], 16)) / 1e6
