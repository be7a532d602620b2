"""Limits requests per client address, before the body is read."""

from collections.abc import Awaitable
from functools import lru_cache
from math import ceil
from pathlib import Path
from time import time
from typing import Any, cast

from limits import RateLimitItemPerSecond
from slowapi import Limiter
from starlette.types import ASGIApp, Receive, Scope, Send

from adcp_http.edge.addresses import parse_address
from adcp_http.edge.options import EdgeOptions
from adcp_http.edge.shared_counts import SharedCounts
from adcp_http.edge.windows import SCHEME, Window, Windows
from adcp_http.exchange import EXCHANGE, Exchange, Refusal

BATCHES = 20
"""A worker reports after each twentieth of the limit: the most that it can admit unawares."""
ROUNDING = 1e-6
"""What float arithmetic on the clock can add, which would turn 60 seconds into 61."""


class _PerClient(RateLimitItemPerSecond):
    def key_for(self, *identifiers: Any) -> str:
        """The storage holds one limit, so the client alone is the key."""
        client: str = identifiers[0]
        return client


class RateLimit:
    def __init__(self, app: ASGIApp, options: EdgeOptions, shared: SharedCounts | None) -> None:
        self.app = app
        self._shared = shared
        self._max = options.rate_limit_max
        self._batch = max(1, self._max // BATCHES)
        self._seconds = options.rate_limit_window_ms / 1000
        self._host_bits = 128 - options.rate_limit_ipv6_prefix
        self._subnet_of = lru_cache(4096)(self._find_subnet)
        self._limit = _PerClient(self._max, ceil(self._seconds))
        self._limiter = Limiter(
            key_func=str,
            strategy="fixed-window",
            storage_uri=f"{SCHEME}://",
            storage_options={
                "seconds": str(self._seconds),
                "capacity": str(options.rate_limit_max_clients),
            },
            # A file with no settings in it, or slowapi would read the user's `.env`.
            config_filename=str(Path(__file__).with_name("__init__.py")),
        ).limiter
        self._windows = cast(Windows, self._limiter.storage)
        self._policy = (b"ratelimit-policy", b"%d;w=%d" % (self._max, ceil(self._seconds)))
        self._ceiling = (b"ratelimit-limit", b"%d" % self._max)

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        exchange: Exchange = scope[EXCHANGE]
        exchange.rate_limit = self
        client = self._subnet_of(exchange.ip) if ":" in exchange.ip else exchange.ip
        now = time()
        window = self._windows.current(client, now)
        if self._shared and window.unreported >= self._batch and window.count < self._max:
            return self._report_first(self._shared, client, scope, receive, send)
        self._count(exchange, client, window, now)
        return self.app(scope, receive, send)

    async def count_more(self, exchange: Exchange, requests: int) -> None:
        """For a batch, which is admitted whole or not at all."""
        client = self._subnet_of(exchange.ip) if ":" in exchange.ip else exchange.ip
        window = self._windows.current(client, time())
        if self._shared and window.unreported + requests > self._batch:
            await self._shared.report(client, window)
        window = self._windows.current(client, now := time())
        if window.count + requests > self._max:
            wait = ceil(window.ends - now - ROUNDING) or 1
            message = (
                f"A batch counts as its {requests + 1} calls, which is over {self._max} requests "
                f"in {self._seconds:g} s from one address (MCP_RATE_LIMIT_MAX): "
                f"send fewer, or try again in {wait} s"
            )
            raise Refusal(429, "rate_limited", message, retry_after=wait)
        window.count += requests
        window.unreported += requests
        remaining = (b"ratelimit-remaining", b"%d" % (self._max - window.count))
        exchange.reply_headers = [
            remaining if header[0] == remaining[0] else header for header in exchange.reply_headers
        ]
        if self._shared and window.unreported >= self._batch:
            await self._shared.report(client, window)

    async def _report_first(
        self, shared: SharedCounts, client: str, scope: Scope, receive: Receive, send: Send
    ) -> None:
        in_touch = True
        while True:
            now = time()
            window = self._windows.current(client, now)
            if not in_touch or window.unreported < self._batch or window.count >= self._max:
                break
            in_touch = await shared.report(client, window)
        self._count(scope[EXCHANGE], client, window, now)
        await self.app(scope, receive, send)

    def _count(self, exchange: Exchange, client: str, window: Window, now: float) -> None:
        admitted = self._limiter.hit(self._limit, client)
        reset = ceil(window.ends - now - ROUNDING) or 1
        exchange.reply_headers += (
            self._policy,
            self._ceiling,
            (b"ratelimit-remaining", b"%d" % (self._max - window.count) if admitted else b"0"),
            (b"ratelimit-reset", b"%d" % reset),
        )
        if not admitted:
            message = (
                f"Over {self._max} requests in {self._seconds:g} s from one address "
                f"(MCP_RATE_LIMIT_MAX): try again in {reset} s"
            )
            raise Refusal(429, "rate_limited", message, retry_after=reset)
        window.unreported += 1

    def _find_subnet(self, ip: str) -> str:
        address = parse_address(ip)
        return f"{int(address) >> self._host_bits:x}::" if address else ip
