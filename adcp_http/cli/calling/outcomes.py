"""How a call ends."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

from adcp_http.jsontext import Json

Report = Callable[[Any, Any, Any], None]
"""Takes progress as the agent sent it: how much is done, of what total, and a message."""


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    REFUSED = 3
    NO_ANSWER = 4


class Answer(NamedTuple):
    content: Any
    is_error: bool


class Failure(Exception):
    """A call that gave no result. `error` is the JSON-RPC error, if the agent sent one."""

    def __init__(
        self, code: Exit, message: str, *, status: int | None = None, error: Json | None = None
    ) -> None:
        super().__init__(message)
        self.code = code
        self.status = status
        self.error = error or {}


def as_object(value: Any) -> Json:
    """What an agent sends may have any shape."""
    return value if isinstance(value, dict) else {}


def as_objects(value: Any) -> list[Json]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
