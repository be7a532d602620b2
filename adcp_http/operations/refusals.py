"""Who is told of a request that was turned away: the history, or for a stranger's the log."""

import logging
import time

from adcp_http.core.errors import refusal_error
from adcp_http.exchange import Exchange, Refusal
from adcp_http.history.recorder import Recorder
from adcp_http.history.requests import asked_in
from adcp_http.middleware.request_ids import give_id

log = logging.getLogger("adcp_http.refusals")

LINES_PER_MINUTE = 10
"""Of each status, so that a scanner's 404s hide no buyer's 401."""


class Refusals:
    def __init__(self, history: Recorder) -> None:
        self._history = history
        self._seen: dict[int, int] = {}
        self._minute_ends = 0.0

    async def note(self, exchange: Exchange, refusal: Refusal, caller: str | None) -> None:
        if refusal.status == 405 and exchange.auth_info and not exchange.body:
            return  # How an MCP client learns that there is no stream or session to be had.
        named = caller or refusal.claimed_caller
        if named is None or not self._history.is_on:
            self._log(exchange, refusal, named)
            return
        if exchange.request_id is None:
            give_id(exchange)
        error = refusal.error or refusal_error(refusal.reason, refusal.message)[1]
        await self._history.refused(
            named,
            error["code"],
            refusal.message,
            exchange,
            asked_in(exchange.body),
            status=refusal.status,
            verified=caller is not None,
        )

    def _log(self, exchange: Exchange, refusal: Refusal, caller: str | None) -> None:
        if (now := time.monotonic()) >= self._minute_ends:
            if unlogged := sum(max(n - LINES_PER_MINUTE, 0) for n in self._seen.values()):
                log.warning("%d more requests were refused, and not logged", unlogged)
            self._seen, self._minute_ends = {}, now + 60
        seen = self._seen[refusal.status] = self._seen.get(refusal.status, 0) + 1
        if seen <= LINES_PER_MINUTE:
            # The address is missing if the proxy's guard itself refused. A path may hold a token.
            log.warning(
                "Refused %s at %s with %d: %a",
                ascii(caller) if caller else "a stranger",
                getattr(exchange, "ip", "an unknown address"),
                refusal.status,
                refusal.message[:300],
            )
