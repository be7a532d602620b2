"""How a call ends, and what it prints. What an agent sent reaches the terminal as plain text."""

import json
import sys
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any, NamedTuple, TextIO

from adcp_http.cli.common import printable
from adcp_http.json import Json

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


MAX_DEPTH = 40


def show(content: Any, *, as_json: bool) -> None:
    """The result, which is all that goes to standard output."""
    if as_json:
        print(json.dumps(content, indent=2))
    else:
        _write(sys.stdout, content if isinstance(content, str) else "\n".join(_lines(content, 0)))


def note(text: str) -> None:
    _write(sys.stderr, text)


def progress(done: Any, total: Any, message: Any) -> None:
    try:
        amount = f"{done / total:4.0%}"
    except (TypeError, ArithmeticError):
        amount = "..." if done is None else str(done)
    note(printable(f"[{amount}] {message or ''}").rstrip())


def _write(stream: TextIO, text: str) -> None:
    text = "\n".join(map(printable, text.replace("\r\n", "\n").split("\n")))
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def _lines(value: Any, depth: int) -> Iterator[str]:
    """An outline in the manner of YAML."""
    if _fits_a_line(value, depth):
        yield _inline(value)
    elif isinstance(value, list):
        for member in value:
            for number, line in enumerate(_lines(member, depth + 1)):
                yield ("  " if number else "- ") + line
    else:
        for name, member in value.items():
            if _fits_a_line(member, depth + 1):
                yield f"{printable(name)}: {_inline(member)}"
            else:
                yield f"{printable(name)}:"
                yield from ("  " + line for line in _lines(member, depth + 1))


def _fits_a_line(value: Any, depth: int) -> bool:
    return not value or not isinstance(value, dict | list) or depth >= MAX_DEPTH


def _inline(value: Any) -> str:
    return printable(value) or '""'
