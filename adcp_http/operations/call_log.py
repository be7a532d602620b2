"""One line of JSON for each call."""

import json
import logging
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime

import msgspec

log = logging.getLogger("adcp_http.calls")

Finished = tuple[str, str, float, float, str | None, str | None, str | None]
"""Tool, outcome, start and end by `time.perf_counter`, caller, request id, client address."""


class _Line(msgspec.Struct, gc=False):
    time: datetime
    request_id: str | None
    caller: str | None
    ip: str | None
    tool: str
    outcome: str
    duration_ms: float


_encode_lines = msgspec.json.Encoder().encode_lines


def write(calls: Sequence[Finished]) -> None:
    """Through `logging` if it is set up to show these lines; otherwise straight to stderr.

    A `logging` record costs more than all the rest, so only those who ask for one pay for it.
    """
    if log.level > logging.INFO:
        return
    epoch, at = time.time() - time.perf_counter(), datetime.fromtimestamp
    lines = [
        _Line(at(epoch + end, UTC), id, caller, ip, tool, outcome, int((end - start) * 1e6) / 1e3)
        for tool, outcome, start, end, caller, id, ip in calls
    ]
    text = _as_text(lines)
    if log.isEnabledFor(logging.INFO) and log.hasHandlers():
        for line, message in zip(lines, text.splitlines(), strict=True):
            log.info("%s", message, extra=msgspec.structs.asdict(line))
    elif sys.stderr is not None:
        with suppress(OSError, ValueError):  # A closed stderr must not fail a call.
            _write_whole_lines(text)


def _as_text(lines: Sequence[_Line]) -> str:
    """ASCII, so that no name can hold a character that some reader takes for a line break."""
    with suppress(UnicodeError):
        return _encode_lines(lines).decode("ascii")
    fields = (msgspec.structs.asdict(line) for line in lines)
    return "".join(
        json.dumps(each, separators=(",", ":"), default=msgspec.to_builtins) + "\n"
        for each in fields
    )


def _write_whole_lines(text: str) -> None:
    """Workers share a pipe, which keeps a write together only up to 4,096 bytes."""
    start = 0
    while start < len(text):
        end = text.rfind("\n", start, start + 4096) + 1 or text.index("\n", start) + 1
        sys.stderr.write(text[start:end])
        sys.stderr.flush()
        start = end
