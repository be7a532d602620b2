"""Ids for what an agent makes."""

import secrets
import time


def new_id(prefix: str) -> str:
    """Ids sort by time, so lists come in the order things were made, and an index grows at one end.

    Each shows the microsecond in which it was made. Its other 80 bits are random.
    """
    return f"{prefix}_{time.time_ns() // 1000:014x}{secrets.token_hex(10)}"
