"""Shares out a worker's time, so that neither strangers nor large requests crowd buyers out."""

import asyncio
import math
import types
from collections.abc import Awaitable, Generator, Hashable
from contextlib import suppress
from time import monotonic
from typing import Any
from weakref import WeakValueDictionary

from starlette.types import ASGIApp, Receive, Scope, Send

from adcp_http.exchange import EXCHANGE, Exchange, Refusal
from adcp_http.middleware.options import SecurityOptions

HAD_TURN = "adcp_http.had_turn"
"""In the scope of a request that has been charged for."""

SMALL_BYTES = 2 * 1024
LARGE_BYTES = 32 * 1024
LONGEST_WAIT_SECONDS = 10
_BURST_SECONDS = 0.15
_BUSY_SECONDS = 2

# What cannot be timed from here: the HTTP server's work, and that of tasks which a call starts.
_REQUEST_SECONDS = 150e-6
_LOGIN_SECONDS = 1e-3
_STRANGER_BYTE_SECONDS = 250e-9
_CALLER_BYTE_SECONDS = 20e-9
_UNREAD_BYTE_SECONDS = 2e-9


class Share:
    """A token bucket of seconds. While it is empty, clients wait and then take turns."""

    def __init__(self, rate: float, spare_rate: float, most_per_step: float, option: str) -> None:
        """`rate` holds while others want the worker, and `spare_rate` when they do not."""
        self.busy_until = 0.0
        self._rate, self._spare_rate = rate, max(rate, spare_rate)
        self._most_per_step = most_per_step
        self._option = option
        self._balance, self._refilled = _BURST_SECONDS, monotonic()
        self._queues: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()

    def charge(self, seconds: float) -> None:
        self._balance -= min(seconds, self._most_per_step)

    async def take_turn(self, client: str, seconds: float, patience: float) -> None:
        if self._delay() or self._queues:
            try:
                # Each client has one place in the common queue, however much it sends.
                async with asyncio.timeout(patience), self._queue(client), self._queue(None):
                    while delay := self._delay():  # noqa: ASYNC110
                        await asyncio.sleep(max(delay, 0.001))  # uvloop takes less for none
            except TimeoutError:
                problem = f"Requests like this one have used their share of time ({self._option})"
                raise Refusal(429, "rate_limited", problem, retry_after=5) from None
        self.charge(seconds)

    @types.coroutine
    def metered(self, work: Awaitable[None]) -> Generator[Any, Any, None]:
        """Awaits the work, and charges for the time that each of its steps holds the loop."""
        steps = work.__await__()
        resume: Any = steps.send
        value: Any = None
        while True:
            began = monotonic()
            try:
                awaited = resume(value)
            except StopIteration:
                return
            finally:
                value = None
                self.charge(monotonic() - began)
            try:
                resume, value = steps.send, (yield awaited)
            except BaseException as error:
                resume, value = steps.throw, error

    def _queue(self, client: str | None) -> asyncio.Lock:
        return self._queues.setdefault(client, asyncio.Lock())

    def _delay(self) -> float:
        now = monotonic()
        rate = self._rate if now < self.busy_until else self._spare_rate
        earned = math.inf if rate >= 1 else (now - self._refilled) * rate
        self._balance, self._refilled = min(self._balance + earned, _BURST_SECONDS), now
        return max(-self._balance / rate, 0)


class Shares:
    """The innermost layer. A small request with credentials passes straight through."""

    def __init__(self, app: ASGIApp, options: SecurityOptions, *, signatures_count: bool) -> None:
        self.app = app
        self._signatures_count = signatures_count
        self._most_unread = 4 * options.body_size_limit
        self._buyer_seen = False
        # Handshakes have a half to themselves, so that they never queue behind heavier requests.
        # A step is charged only so much, since the first call to a tool compiles its schemas.
        half = 1 if options.anonymous_share == 1 else options.anonymous_share / 2
        self._small_strangers = Share(half, 0.4, 0.1, "MCP_ANONYMOUS_SHARE")
        self._other_strangers = Share(half, 0.2, 0.1, "MCP_ANONYMOUS_SHARE")
        self._large = Share(options.large_request_share, 1, 2, "MCP_LARGE_REQUEST_SHARE")

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        exchange: Exchange = scope[EXCHANGE]
        size, caller = len(exchange.body), exchange.auth_info
        # A signature that fails is refused further in, and `hold_reply` charges for it.
        if caller is None and not (self._signatures_count and b"signature" in exchange.fields):
            share = self._small_strangers if size <= SMALL_BYTES else self._other_strangers
            cost = _REQUEST_SECONDS + size * _STRANGER_BYTE_SECONDS
            scope[HAD_TURN] = True
            return self._in_turn(share, exchange.ip, cost, scope, receive, send)
        if size > LARGE_BYTES:
            client, cost = caller.principal if caller else exchange.ip, size * _CALLER_BYTE_SECONDS
            return self._in_turn(self._large, client, cost, scope, receive, send)
        self._buyer_seen = True
        return self.app(scope, receive, send)

    async def hold_reply(self, exchange: Exchange, *, is_probe: bool) -> None:
        """Charges a stranger that was answered further out, and makes it wait before its next."""
        fields = exchange.fields
        unread = min(_unread_bytes(exchange), self._most_unread)
        cost = _REQUEST_SECONDS + unread * _UNREAD_BYTE_SECONDS
        cost += (len(exchange.body) + sum(map(len, fields.values()))) * _STRANGER_BYTE_SECONDS
        if b"authorization" in fields or b"x-adcp-auth" in fields or b"signature" in fields:
            cost += _LOGIN_SECONDS
        share = self._small_strangers if cost < _LOGIN_SECONDS else self._other_strangers
        self._notice_buyers()
        with suppress(Refusal):
            patience = 0.25 if is_probe else LONGEST_WAIT_SECONDS
            await share.take_turn(getattr(exchange, "ip", ""), cost, patience)

    def leaves_much_unread(self, exchange: Exchange) -> bool:
        """Whether to hang up after the reply. Otherwise the server reads the body to its end."""
        return _unread_bytes(exchange) > self._most_unread

    async def _in_turn(
        self, share: Share, client: str, cost: float, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self._notice_buyers()
        await share.take_turn(client, cost, LONGEST_WAIT_SECONDS)
        await share.metered(self.app(scope, receive, send))

    def _notice_buyers(self) -> None:
        if self._buyer_seen:
            self._buyer_seen = False
            for share in (self._small_strangers, self._other_strangers, self._large):
                share.busy_until = monotonic() + _BUSY_SECONDS


def _unread_bytes(exchange: Exchange) -> float:
    if exchange.body:
        return 0
    if b"transfer-encoding" in exchange.fields:
        return math.inf
    declared = exchange.fields.get(b"content-length", b"")
    return float(declared) if declared.isdigit() else 0
