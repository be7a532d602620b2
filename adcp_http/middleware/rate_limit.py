"""Limits requests per client address, over all workers, before the body is read."""

import asyncio
import heapq
import logging
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from math import ceil
from time import monotonic, time

from starlette.types import ASGIApp, Receive, Scope, Send

from adcp_http.concurrency import TaskSet, is_running
from adcp_http.exchange import EXCHANGE, Exchange, Header, Refusal
from adcp_http.middleware.options import SecurityOptions
from adcp_http.middleware.proxy import parse_address
from adcp_http.store import Add, Check, Conflict, Put, Store, key_of

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Window:
    """One client's fixed window, which opens with its first request."""

    ends: float
    count: int = 0
    unreported: int = 0
    """The part of `count` that other workers have not been told of."""
    agreed: bool = False
    """Whether `ends` is the time that all workers use."""
    report: asyncio.Task[None] | None = None


class Windows:
    """The windows of as many clients as a worker keeps count of."""

    def __init__(self, seconds: float, capacity: int) -> None:
        self._seconds = seconds
        self._capacity = capacity
        self._windows: dict[str, Window] = {}

    def current(self, key: str, now: float) -> Window:
        window = self._windows.get(key)
        if window is None or window.ends <= now:
            if window is None and len(self._windows) >= self._capacity:
                self._keep_busiest_half(now)
            window = self._windows[key] = Window(now + self._seconds)
        return window

    def _keep_busiest_half(self, now: float) -> None:
        """A flood of new addresses pushes out its own kind, not a client at its limit."""
        running = [entry for entry in self._windows.items() if entry[1].ends > now]
        self._windows = dict(heapq.nlargest(self._capacity // 2, running, lambda e: e[1].count))


PATIENCE_SECONDS = 1.0
"""How long a request waits for the store before the worker limits alone."""
GIVE_UP_SECONDS = 5.0
RETRY_SECONDS = 1.0


class SharedCounts:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._reports = TaskSet()
        self._alone = False
        self._retry_at = 0.0

    async def report(self, client: str, window: Window) -> bool:
        """Brings `window` up to date. False if the store is out, and the worker is on its own."""
        if self._alone:
            if monotonic() >= self._retry_at and not is_running(window.report):
                self._retry_at = monotonic() + RETRY_SECONDS
                self._start(client, window)
            return False
        task = window.report if is_running(window.report) else self._start(client, window)
        done, _ = await asyncio.wait([task], timeout=PATIENCE_SECONDS)
        if not done:
            self._go_alone("no answer")
        return not self._alone

    def report_soon(self, client: str, window: Window) -> None:
        if not self._alone and not is_running(window.report):
            self._start(client, window)

    async def close(self) -> None:
        self._reports.cancel()
        await self._reports.finish()

    def _start(self, client: str, window: Window) -> asyncio.Task[None]:
        window.report = self._reports.spawn(self._try_to_add(client, window))
        return window.report

    async def _try_to_add(self, client: str, window: Window) -> None:
        try:
            async with asyncio.timeout(GIVE_UP_SECONDS):
                await self._add(client, window)
        except Exception as error:
            self._go_alone(type(error).__name__)
        else:
            if self._alone:
                log.info("The store answers again: workers share the rate limit")
            self._alone = False
        finally:
            window.report = None

    async def _add(self, client: str, window: Window) -> None:
        if not window.agreed:
            await self._agree_on_end(key_of("rate", client), window)
        amount = window.unreported
        counter = Add(key_of("rate", client, repr(window.ends)), amount, _time_left(window) + 1)
        try:
            (total,) = await self._store.commit([counter], durable=False)
        finally:
            # A commit that fails may have landed, and no request may count twice.
            window.unreported -= amount
        window.count = max(window.count, total + window.unreported)

    async def _agree_on_end(self, key: str, window: Window) -> None:
        """The first worker to report a client decides when its window ends."""
        proposal = Put(key, repr(window.ends).encode(), _time_left(window))
        try:
            await self._store.commit([Check(key, None), proposal], durable=False)
        except Conflict:
            (ends,) = await self._store.get(key)
            if ends is not None and float(ends) > time():
                window.ends = float(ends)
        window.agreed = True

    def _go_alone(self, cause: str) -> None:
        if not self._alone:
            log.warning("The store failed (%s): this worker counts the rate limit alone", cause)
        self._alone = True
        self._retry_at = monotonic() + RETRY_SECONDS


def _time_left(window: Window) -> float:
    return max(window.ends - time(), 0.001)


BATCHES = 20
"""A worker reports after each twentieth of the limit: the most that it can admit unawares."""
ROUNDING = 1e-6
"""What float arithmetic on the clock can add, which would turn 60 seconds into 61."""


@lru_cache(4096)
def client_of(ip: str, ipv6_prefix: int) -> str:
    """What an address is counted as: itself, or for IPv6 its subnet."""
    address = parse_address(ip) if ":" in ip else None
    return f"{int(address) >> (128 - ipv6_prefix):x}::" if address else ip


def seconds_until(end: float, now: float = 0) -> int:
    return max(ceil(end - now - ROUNDING), 1)


def describing(requests: int, seconds: float) -> tuple[Header, Header]:
    policy = b"%d;w=%d" % (requests, ceil(seconds))
    return (b"ratelimit-policy", policy), (b"ratelimit-limit", b"%d" % requests)


def with_reply_headers(own: Iterable[Header], exchange: Exchange) -> list[Header]:
    """A limit's are worded only now, since a buyer's limit may take the place of its address's."""
    if exchange.quota is None:
        return [*own, *exchange.reply_headers]
    terms, left, seconds = exchange.quota
    remaining = b"ratelimit-remaining", b"%d" % left
    reset = b"ratelimit-reset", b"%d" % seconds_until(seconds)
    return [*own, *exchange.reply_headers, *terms, remaining, reset]


class RateLimit:
    def __init__(
        self,
        app: ASGIApp,
        options: SecurityOptions,
        shared: SharedCounts | None,
        has_own_limit: Callable[[Scope], Awaitable[bool]] | None = None,
    ) -> None:
        """`has_own_limit` is asked of a request from an address that has used up its limit."""
        self.app = app
        self._has_own_limit = has_own_limit
        self._shared = shared
        self._max = options.rate_limit_max
        self._batch = max(1, self._max // BATCHES)
        self._seconds = options.rate_limit_window_ms / 1000
        self._prefix = options.rate_limit_ipv6_prefix
        self._windows = Windows(self._seconds, options.rate_limit_max_clients)
        self._headers = describing(self._max, self._seconds)

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        exchange: Exchange = scope[EXCHANGE]
        exchange.rate_limit = self
        client = client_of(exchange.ip, self._prefix) if ":" in exchange.ip else exchange.ip
        now = time()
        window = self._windows.current(client, now)
        if window.count >= self._max or (self._shared and window.unreported >= self._batch):
            return self._ask_first(client, scope, receive, send)
        self._count(exchange, window, now)
        return self.app(scope, receive, send)

    async def count_more(self, exchange: Exchange, requests: int) -> None:
        """For a batch, which is admitted whole or not at all."""
        client = client_of(exchange.ip, self._prefix)
        window = self._windows.current(client, time())
        if self._shared and window.unreported + requests > self._batch:
            await self._shared.report(client, window)
        window = self._windows.current(client, now := time())
        if window.count + requests > self._max:
            wait = seconds_until(window.ends, now)
            message = (
                f"A batch counts as its {requests + 1} calls, which is over {self._max} requests "
                f"in {self._seconds:g} s from one address (MCP_RATE_LIMIT_MAX): "
                f"send fewer, or try again in {wait} s"
            )
            raise Refusal(429, "rate_limited", message, retry_after=wait)
        window.count += requests
        window.unreported += requests
        exchange.quota = self._headers, self._max - window.count, window.ends - now
        if self._shared and window.unreported >= self._batch:
            await self._shared.report(client, window)

    def take_back(self, exchange: Exchange) -> None:
        client = client_of(exchange.ip, self._prefix)
        window = self._windows.current(client, time())
        if window.count:
            window.count -= 1
            window.unreported -= 1
            if self._shared and window.unreported < 0:  # The others have been told of it.
                self._shared.report_soon(client, window)

    async def _ask_first(self, client: str, scope: Scope, receive: Receive, send: Send) -> None:
        shared = self._shared
        while True:
            now = time()
            window = self._windows.current(client, now)
            if not shared or window.unreported < self._batch or window.count >= self._max:
                break
            if not await shared.report(client, window):
                shared = None
        if window.count >= self._max and self._has_own_limit and await self._has_own_limit(scope):
            scope[EXCHANGE].rate_limit = None
        else:
            self._count(scope[EXCHANGE], window, now)
        await self.app(scope, receive, send)

    def _count(self, exchange: Exchange, window: Window, now: float) -> None:
        admitted = window.count < self._max
        window.count += admitted
        left = self._max - window.count if admitted else 0
        exchange.quota = self._headers, left, window.ends - now
        if not admitted:
            reset = seconds_until(window.ends, now)
            message = (
                f"Over {self._max} requests in {self._seconds:g} s from one address "
                f"(MCP_RATE_LIMIT_MAX): try again in {reset} s"
            )
            raise Refusal(429, "rate_limited", message, retry_after=reset)
        window.unreported += 1
