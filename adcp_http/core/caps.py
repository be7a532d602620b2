"""Caps what a caller's new calls can leave in the store: tasks, webhooks and long texts.

Nobody knows beforehand which call will open a task, and counting before each would cost every
booking a trip. So tasks and webhooks are counted after a task is opened, and a caller who is near
a cap gets a mark in the store. The commit that takes a key checks that there is none.
"""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from adcp_http.core.call import Call
from adcp_http.core.documents.records import key_part
from adcp_http.core.errors import AdcpError
from adcp_http.core.options import CoreOptions
from adcp_http.core.protocol.schemas import ENVELOPE_FIELDS
from adcp_http.core.tasks.records import OPEN_STATUSES, SUMMARIES, scope_of, stored_tasks
from adcp_http.store import Check, Delete, Operation, Put, StoreUnavailable
from adcp_http.webhooks.outbox import count_webhooks

log = logging.getLogger(__name__)

NEAR_CAP = "near-cap/"

_NEAR = 0.9
_TRUSTED_SECONDS = 1
_MOST_CALLERS = 10_000
_RETRY_SECONDS = 600
_STOPPING = ENVELOPE_FIELDS | {
    "account", "media_buy_id", "revision", "paused", "canceled", "cancellation_reason",
}  # fmt: skip
_FREE_FORM = frozenset({"assets", "artifact", "context", "ext"})


class Held(NamedTuple):
    tasks: int
    task_types: set[str]
    webhooks: int


class Caps:
    def __init__(self, options: CoreOptions) -> None:
        self._options = options
        self._near: set[str] = set()
        self._trusted_until: dict[str, float] = {}

    def applies_to(self, call: Call) -> bool:
        """Whether `refusal` has to be asked. It seldom has."""
        return len(call.text) > self._options.max_text_length or (
            bool(self._near) and call.principal in self._near
        )

    async def refusal(self, call: Call) -> AdcpError | None:
        options = self._options
        if call.tool.mutating and len(call.text) > options.max_text_length:
            for field in _long_texts(call.arguments, options.max_text_length):
                message = (
                    f"A text is over {options.max_text_length:,} characters (MCP_MAX_TEXT_LENGTH)"
                )
                return AdcpError("INVALID_REQUEST", message, field=field.lstrip(".")[:200])
        if call.principal not in self._near or not call.contract.can_hand_off or _only_stops(call):
            return None
        held = await self._count(call)
        hands_off = call.tool.name in held.task_types
        if hands_off and held.tasks >= options.max_tasks_per_caller:
            return _full(call, "tasks", "MCP_MAX_TASKS_PER_CALLER", "ended ones expire")
        has_webhook = call.push is not None or "push_notification_config" in call.arguments
        may_send = has_webhook and (hands_off or call.tool.mutating)
        if may_send and held.webhooks >= options.max_webhooks_per_caller:
            relief = "they are delivered or expire. A request with no webhook is served"
            return _full(call, "undelivered webhooks", "MCP_MAX_WEBHOOKS_PER_CALLER", relief)
        return None

    def checks(self, call: Call) -> list[Operation]:
        """What fails a commit if another worker has marked the caller. Then call `marked`."""
        principal, now = call.principal, time.monotonic()
        if now < self._trusted_until.get(principal, 0) or principal in self._near:
            return []
        return [Check(_mark(principal), None)]

    def checks_passed(self, call: Call) -> None:
        if len(self._trusted_until) >= _MOST_CALLERS:
            self._trusted_until.clear()
        self._trusted_until[call.principal] = time.monotonic() + _TRUSTED_SECONDS

    def marked(self, call: Call) -> None:
        self._near.add(call.principal)

    async def opened_task(self, call: Call) -> None:
        self._trusted_until.pop(call.principal, None)
        with suppress(StoreUnavailable):  # The task has landed, and the next one counts again.
            await self._count(call)

    async def _count(self, call: Call) -> Held:
        """Also marks the caller, or takes the mark off."""
        principal, options = call.principal, self._options
        groups, letters = await asyncio.gather(
            stored_tasks(call.agent).counts(SUMMARIES, scope_of(principal)),
            count_webhooks(call.store, principal),
        )
        promised = (n for f, n in groups if f["has_webhook"] and f["status"] in OPEN_STATUSES)
        held = Held(
            sum(size * int(facets.get("weight", 1)) for facets, size in groups),
            {facets["task_type"] for facets, _ in groups},
            letters + sum(promised),
        )
        if (
            held.tasks >= _NEAR * options.max_tasks_per_caller
            or held.webhooks >= _NEAR * options.max_webhooks_per_caller
        ):
            self._near.add(principal)
            await call.store.commit([Put(_mark(principal), b"")], durable=False)
        elif principal in self._near:
            self._near.discard(principal)
            await call.store.commit([Delete(_mark(principal))], durable=False)
        return held


def _mark(principal: str) -> str:
    return NEAR_CAP + key_part(principal)


def _only_stops(call: Call) -> bool:
    """No cap keeps a buyer from pausing or cancelling what it pays for."""
    request = call.arguments
    return request.keys() <= _STOPPING and bool(request.get("paused") or request.get("canceled"))


def _full(call: Call, what: str, setting: str, relief: str) -> AdcpError:
    log.warning("%r is refused a new %s by %s", call.principal, call.tool.name, setting)
    message = (
        f"Your {what} have reached this seller's limit ({setting}). "
        f"Retries still work, and room returns as {relief}"
    )
    return AdcpError("RATE_LIMITED", message, retry_after=_RETRY_SECONDS)


def _long_texts(value: Any, limit: int) -> Iterator[str]:
    """The paths to texts and field names that are over the limit."""
    members = value.items() if type(value) is dict else enumerate(value)
    for name, member in members:
        if type(name) is str and len(name) > limit:
            yield ""
        elif type(member) is str:
            if len(member) > limit:
                yield _step(name)
        elif type(member) in (dict, list) and name not in _FREE_FORM:
            for rest in _long_texts(member, limit):
                yield _step(name) + rest


def _step(name: str | int) -> str:
    return f".{name}" if isinstance(name, str) else f"[{name}]"
