"""What one caller may leave in the store: new keys, their bytes, tasks, webhooks and long texts."""

import asyncio
import hashlib
import logging
import math
import time
from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from adcp_http.core.call import Call
from adcp_http.core.documents.records import key_part
from adcp_http.core.errors import AdcpError
from adcp_http.core.options import CoreOptions
from adcp_http.core.protocol.schemas import ENVELOPE_FIELDS
from adcp_http.core.tasks.records import OPEN_STATUSES, SUMMARIES, scope_of, stored_tasks
from adcp_http.store import Add, Check, Delete, Operation, Put, Store, StoreUnavailable
from adcp_http.webhooks.outbox import count_webhooks

log = logging.getLogger(__name__)

USAGE, NEAR_CAP = "usage/", "near-cap/"

_TRUSTED_SECONDS = 1
"""How long a worker goes by what it last saw of a caller, before a commit checks that again."""
_MOST_CALLERS = 10_000
_RECORD_OVERHEAD = 256
"""Roughly what a key's names, digests and marker take beside its reply."""
_PERIODS_PER_TTL = 8
_UNREPORTED_SHARE = 1000
_NEAR = 0.9
_RETRY_SECONDS = 600
_STOPPING = ENVELOPE_FIELDS | {
    "account", "media_buy_id", "revision", "paused", "canceled", "cancellation_reason",
}  # fmt: skip
_FREE_FORM = frozenset({"assets", "artifact", "context", "ext"})


class Allowance:
    """How much each may spend in one period, counted by this worker alone."""

    def __init__(self, limit: float, seconds: float) -> None:
        self.renews_at = 0.0
        self._limit = limit
        self._seconds = seconds
        self._spent: dict[Hashable, int] = {}

    def has_room(self, spender: Hashable, amount: int = 0) -> bool:
        if (now := time.monotonic()) >= self.renews_at:
            self._spent, self.renews_at = {}, now + self._seconds
        return self._spent.get(spender, 0) + amount < self._limit

    def spend(self, spender: Hashable, amount: int = 1) -> None:
        self._spent[spender] = self._spent.get(spender, 0) + amount

    def give_back(self, spender: Hashable) -> bool:
        """False if it has spent nothing in this period."""
        if spent := self._spent.get(spender):
            self._spent[spender] = spent - 1
        return bool(spent)


class NewKeyLimit:
    """An allowance for each account, within one for the caller, who can make accounts up."""

    def __init__(self, options: CoreOptions) -> None:
        per_account = options.new_keys_per_minute or math.inf
        per_caller = options.new_keys_per_caller_per_minute
        self._accounts = Allowance(per_account, 60)
        self._callers = Allowance(
            2 * per_account if per_caller is None else per_caller or math.inf, 60
        )

    def take(self, call: Call) -> bool:
        # Reads count apart, so that a buyer who polls with keys can still book.
        caller = call.principal, call.tool.mutating
        account = caller, call.account_id
        if has_room := self._callers.has_room(caller) and self._accounts.has_room(account):
            self._callers.spend(caller)
            self._accounts.spend(account)
        return has_room

    def give_back(self, call: Call) -> None:
        caller = call.principal, call.tool.mutating
        if self._accounts.give_back((caller, call.account_id)):
            self._callers.give_back(caller)

    def error(self) -> AdcpError:
        wait = max(self._callers.renews_at - time.monotonic(), 1)
        return AdcpError("RATE_LIMITED", "Too many new idempotency keys", retry_after=wait)


def counting_unknown(principal: str, size: int) -> Add:
    return Add(_prefix(principal) + "unknown", size)


class Usage:
    """The bytes of one caller's replies and unknown outcomes, as far as this worker knows.

        usage/CALLER/unknown   its unknown outcomes, until each is settled
        usage/CALLER/START     its replies that still exist in the period that begins at that second

    A reply is added to every period until it expires, so nothing is ever subtracted for it.
    Additions and checks ride on commits that a call makes anyway, and only on a few of those.
    """

    def __init__(self, principal: str, options: CoreOptions) -> None:
        self._principal = principal
        self._prefix = _prefix(principal)
        self._limit = options.max_stored_per_caller
        self._period = options.replay_ttl_seconds // _PERIODS_PER_TTL
        self._counts: dict[str, int] = {}
        self._total = 0
        self._unreported = 0
        self._trusted_until = self._warn_at = 0.0

    def is_full(self, call: Call) -> bool:
        # Reads stop at half, so that a buyer who polls with keys can still book.
        return 0 < self._limit <= self._total * (1 if call.tool.mutating else 2)

    def checks(self) -> list[Operation]:
        """Checks that fail a commit if the counts are not as last seen. Usually there are none."""
        if time.monotonic() < self._trusted_until or not self._limit:
            return []
        seen = ((key, self._counts.get(key)) for key in self._keys())
        return [Check(key, None if count is None else b"%d" % count) for key, count in seen]

    def checks_passed(self) -> None:
        self._trusted_until = time.monotonic() + _TRUSTED_SECONDS

    async def refresh(self, store: Store) -> None:
        keys = self._keys()
        stored = zip(keys, await store.get(*keys), strict=True)
        self._counts = {key: int(count) for key, count in stored if count is not None}
        self._total = sum(self._counts.values())

    def adding_reply(self, size: int, ttl: int) -> list[Operation]:
        self._unreported += size + _RECORD_OVERHEAD
        if not 0 < self._limit <= self._unreported * _UNREPORTED_SHARE:
            return []
        size, self._unreported = self._unreported, 0
        now, period = int(time.time()), self._period
        starts = range(now - now % period, now + ttl + 1, period)
        additions = [Add(f"{self._prefix}{at}", size, at + period - now) for at in starts]
        self._expect(additions[0])
        return [*additions]

    def adding_unknown(self, size: int) -> Add:
        self._expect(addition := counting_unknown(self._principal, size))
        return addition

    def error(self) -> AdcpError:
        if (now := time.monotonic()) >= self._warn_at:
            self._warn_at = now + 60
            log.warning("%r is refused new keys by MCP_MAX_STORED_PER_CALLER", self._principal)
        return AdcpError(
            "RATE_LIMITED",
            "The replies kept for your idempotency keys have reached this seller's limit "
            "(MCP_MAX_STORED_PER_CALLER). Retries still work, and room returns as keys expire",
            retry_after=self._period - time.time() % self._period,
        )

    def _expect(self, addition: Add) -> None:
        self._counts[addition.key] = self._counts.get(addition.key, 0) + addition.amount
        self._total += addition.amount
        self._trusted_until = 0

    def _keys(self) -> list[str]:
        now = int(time.time())
        return [f"{self._prefix}{now - now % self._period}", self._prefix + "unknown"]


class UsageByCaller(dict[str, Usage]):
    def __init__(self, options: CoreOptions) -> None:
        self._options = options

    def __missing__(self, principal: str) -> Usage:
        if len(self) >= _MOST_CALLERS:
            self.clear()
        return self.setdefault(principal, Usage(principal, self._options))


def _prefix(principal: str) -> str:
    return f"{USAGE}{hashlib.sha256(principal.encode(errors='replace')).hexdigest()[:32]}/"


class _Counts(NamedTuple):
    tasks: int
    task_types: set[str]
    webhooks: int


class Caps:
    """Caps a caller's tasks, webhooks and long texts.

    Nobody knows beforehand which call will open a task, and counting before each would cost every
    booking a trip. So tasks and webhooks are counted after a task is opened, and a caller who is
    near a cap gets a mark in the store. The commit that takes a key checks that there is none.
    """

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
        if call.tool.mutating and _may_hold_long_text(call.text, options.max_text_length):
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
        return [Check(near_cap_key(principal), None)]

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

    async def _count(self, call: Call) -> _Counts:
        """Also marks the caller, or takes the mark off."""
        principal, options = call.principal, self._options
        groups, queued = await asyncio.gather(
            stored_tasks(call.agent).counts(SUMMARIES, scope_of(principal)),
            count_webhooks(call.store, principal),
        )
        promised = (n for f, n in groups if f["has_webhook"] and f["status"] in OPEN_STATUSES)
        held = _Counts(
            sum(size * int(facets.get("weight", 1)) for facets, size in groups),
            {facets["task_type"] for facets, _ in groups},
            queued + sum(promised),
        )
        if (
            held.tasks >= _NEAR * options.max_tasks_per_caller
            or held.webhooks >= _NEAR * options.max_webhooks_per_caller
        ):
            self._near.add(principal)
            await call.store.commit([Put(near_cap_key(principal), b"")], durable=False)
        elif principal in self._near:
            self._near.discard(principal)
            await call.store.commit([Delete(near_cap_key(principal))], durable=False)
        return held


def near_cap_key(principal: str) -> str:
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


def _may_hold_long_text(text: bytes, limit: int) -> bool:
    """A text over the limit covers a whole stretch of half that, with no quotation mark in it."""
    if len(text) <= limit:
        return False
    half = max(1, limit // 2)
    starts = range(0, len(text) - half, half)
    escapes_one = b"\\" in text and b'\\"' in text  # One byte is found far faster than two.
    return escapes_one or any(text.find(b'"', at, at + half) < 0 for at in starts)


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
