"""A buyer's own limit, counted by caller over all workers.

A worker reserves requests in the store before it admits them, so together they never admit more
than the limit. What one has reserved and not used is lost to the others until the window ends.
"""

from time import time

from adcp_http.concurrency import LoopLock
from adcp_http.exchange import Exchange, Refusal
from adcp_http.middleware.buyers.records import Limit, hash_of
from adcp_http.middleware.rate_limit import SharedCounts, Window, describing, seconds_until

BLOCKS = 100
"""A worker reserves a hundredth of the limit at a time, so a limit below 200 is exact."""


class BuyerLimit:
    def __init__(self, name: str, terms: Limit, shared: SharedCounts, serverless: bool) -> None:
        self.terms = terms
        self._client = f"buyer-{hash_of(name.encode())[:32]}-{terms.requests}-{terms.seconds}"
        self._shared = shared
        self._headers = describing(terms.requests, terms.seconds)
        # A serverless instance may never get another request.
        self._block = 1 if serverless else max(1, terms.requests // BLOCKS)
        self._window = Window(0)
        self._reserved = 0
        self._turn = LoopLock()

    def count_at_once(self, exchange: Exchange) -> bool:
        """False if this worker has nothing reserved."""
        if self._reserved and (now := time()) < self._window.ends:
            self._reserved -= 1
            self._report_to(exchange, now)
            return True
        return False

    async def count_more(self, exchange: Exchange, requests: int) -> None:
        if not self._has_enough(requests):
            async with self._turn.get():
                await self._reserve(requests)
        if admitted := self._reserved >= requests:
            self._reserved -= requests
        self._report_to(exchange, now := time())
        if not admitted:
            terms, wait = self.terms, seconds_until(self._window.ends, now)
            batch = f"A batch counts as its {requests + 1} calls. " if requests > 1 else ""
            message = (
                f"{batch}Over {terms.requests} requests in {terms.seconds} s, which is your limit "
                f"with this seller: try again in {wait} s"
            )
            raise Refusal(429, "rate_limited", message, retry_after=wait)

    def take_back(self, exchange: Exchange) -> None:
        """A request that has been admitted stays counted."""

    def _has_enough(self, requests: int) -> bool:
        return self._reserved >= requests and time() < self._window.ends

    async def _reserve(self, requests: int) -> None:
        if (now := time()) >= self._window.ends:
            self._window, self._reserved = Window(now + self.terms.seconds), 0
        window, most = self._window, self.terms.requests
        missing = requests - self._reserved
        if 0 < missing <= most - window.count:
            wanted = max(missing, self._block)
            window.count += wanted
            window.unreported += wanted
            await self._shared.report(self._client, window)
            self._reserved += max(wanted - max(window.count - most, 0), 0)

    def _report_to(self, exchange: Exchange, now: float) -> None:
        """Takes the place of the address's limit, in the count and in the headers."""
        if exchange.rate_limit is not None:
            exchange.rate_limit.take_back(exchange)
        exchange.rate_limit = self
        window = self._window
        unreserved = self.terms.requests - window.count
        left = self._reserved + (unreserved if unreserved > 0 else 0)
        exchange.quota = self._headers, left, window.ends - now
