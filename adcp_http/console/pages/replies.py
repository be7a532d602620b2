"""A tool's reply that an operator types in."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from adcp_http.console.visit import Visit
from adcp_http.core.replies import InvalidReply
from adcp_http.json import Json
from adcp_http.settings import syntax_problem


@contextmanager
def reply_in(visit: Visit[Any], *, required: bool) -> Iterator[Json | None]:
    """The field `reply`, for a block that may find it not to be valid."""
    text = visit.field("reply", required=required)
    try:
        reply = json.loads(text) if text else None
    except ValueError as error:
        raise ValueError(f"The reply is not JSON: {syntax_problem(text, error)}") from None
    if text and not isinstance(reply, dict):
        raise ValueError("The reply must be a JSON object: the tool's response")
    try:
        yield reply
    except InvalidReply as error:
        raise ValueError(f"That reply is not valid: {error}") from None
