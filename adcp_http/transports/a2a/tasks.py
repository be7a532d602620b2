"""An A2A task: one call of one tool, in neither version's spelling."""

import os
import time
from functools import lru_cache
from typing import Literal

import msgspec

from adcp_http.core.replies import ToolResponse
from adcp_http.json import Json, encode
from adcp_http.timestamps import now

State = Literal["working", "completed", "failed", "canceled"]

_NO_RESULT = msgspec.Raw(b"null")


class Hook(msgspec.Struct, frozen=True):
    """A push notification configuration. `version` is the A2A version that its receiver reads."""

    id: str
    version: str
    url: str
    token: str | None
    authentication: Json | None

    @property
    def webhook(self) -> Json:
        """As the outbox takes it."""
        return {"url": self.url, "authentication": self.authentication}

    @property
    def headers(self) -> dict[str, str]:
        return {"X-A2A-Notification-Token": self.token} if self.token else {}


class Task(msgspec.Struct):
    id: str
    context_id: str
    in_profile: bool
    cancelable: bool
    hooks: tuple[Hook, ...] = ()
    state: State = "working"
    timestamp: str = ""
    progress: Json | None = None
    result: msgspec.Raw = _NO_RESULT
    handed_off_as: str | None = None
    alive_until: float = 0
    """When to give it up, unless its worker has been heard from again."""
    expiry: int | None = None
    """When its record ends. None for one that is not in the caller's listing."""
    in_own_context: bool = False
    """Whether it is also listed under a context that has its id."""

    @property
    def has_result(self) -> bool:
        return self.state in ("completed", "failed")

    def report(self, done: float, total: float | None, message: str | None) -> None:
        progress: Json = {"progress": done}
        if total:
            progress["percentage"] = min(max(100 * done / total, 0), 100)
        if message is not None:
            progress["current_step"] = message
        encode(progress)  # What cannot be stored must fail here, and not the task later.
        self.progress, self.timestamp = progress, now()

    def answer(self, response: ToolResponse) -> None:
        """A hand-off completes this task too: the AdCP task has a life of its own."""
        self.end("failed" if response.is_error else "completed")
        self.result = msgspec.Raw(response.body)
        if not self.in_profile:
            self.handed_off_as = response.handed_off_as

    def end(self, state: State) -> None:
        self.state, self.timestamp, self.progress = (
            state,
            _now_at(time.time_ns() // 1_000_000),
            None,
        )


@lru_cache(maxsize=1)
def _now_at(millisecond: int) -> str:
    """Calls that end in the same millisecond share the work of writing it."""
    return now()


def random_id() -> str:
    return os.urandom(16).hex()
