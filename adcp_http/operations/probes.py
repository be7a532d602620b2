"""What `/health`, `/ready` and `/metrics` answer."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from hmac import compare_digest

from adcp_http.exchange import Exchange, Refusal
from adcp_http.json import Json
from adcp_http.middleware.auth.authentication import read_credentials
from adcp_http.operations.gauges import GaugeReader
from adcp_http.operations.metrics import Metrics, as_prometheus_text
from adcp_http.settings import ConfigError
from adcp_http.store import Identity, Store, StoreUnavailable

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 2
PROBE_SECONDS = 0.05
"""Between two writes for `/ready`, which anyone may ask for as often as they like."""
METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


async def health(exchange: Exchange) -> Json:
    return {"status": "ok"}


async def refuse_unfit(store: Store) -> Identity | None:
    """Raises `ConfigError` for a store that can never work. One that is down may come back."""
    try:
        return await store.probe()
    except StoreUnavailable as error:
        if isinstance(error, ConfigError):
            raise
        return None


class Readiness:
    def __init__(
        self, store: Store, start: Callable[[], Awaitable[None]], is_stopping: Callable[[], bool]
    ) -> None:
        self._start = start
        self._store = store
        self._is_stopping = is_stopping
        self._next: asyncio.Task[str | None] | None = None
        self._due = 0.0

    async def __call__(self, exchange: Exchange) -> Json:
        if self._is_stopping():
            raise Refusal(503, "unavailable", "This worker is stopping", retry_after=1)
        if self._next is None or self._next.get_loop() is not asyncio.get_running_loop():
            self._next = asyncio.create_task(self._probe())
        if problem := await asyncio.shield(self._next):
            raise Refusal(503, "unavailable", problem, retry_after=1)
        return {"status": "ready"}

    async def _probe(self) -> str | None:
        """What is wrong, for all who asked before it began."""
        await asyncio.sleep(self._due - time.monotonic())
        self._next, self._due = None, time.monotonic() + PROBE_SECONDS
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                await self._store.probe()
        except (StoreUnavailable, TimeoutError):
            return "The store is out of reach or unfit for use: the worker's log says why"
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                await self._start()
        except Exception as error:
            log.error("The agent's lifespan has not yielded", exc_info=error)
            return "The agent has not started: the worker's log says why"
        return None


class Scrape:
    """Totals show how much business is done, so a buyer's credentials do not open them."""

    def __init__(
        self, metrics: Metrics, gauges: GaugeReader, token: str | None, flush: Callable[[], None]
    ) -> None:
        self._gauges = gauges
        self._metrics = metrics
        self._token = token
        self._flush = flush

    async def __call__(self, exchange: Exchange) -> bytes:
        _, given = read_credentials(exchange.fields)
        if not (given and self._token and compare_digest(given, self._token.encode())):
            problem = "Metrics need the bearer token that MCP_METRICS_TOKEN sets"
            raise Refusal(401, "auth_invalid" if given else "auth_missing", problem)
        self._flush()
        totals, gauges = await self._metrics.totals(), await self._gauges.read()
        return await asyncio.to_thread(as_prometheus_text, totals, gauges)
