"""slowapi's limiter, for the user's own routes. Imported when `app.state.limiter` is first read."""

from collections.abc import Callable
from pathlib import Path
from time import time
from typing import Any, NoReturn

from limits import parse_many
from slowapi import Limiter
from slowapi.errors import RateLimitExceeded
from starlette.applications import Starlette
from starlette.requests import Request

from adcp_http.exchange import EXCHANGE, Refusal
from adcp_http.middleware.rate_limit import client_of, seconds_until
from adcp_http.settings import ConfigError

NO_SETTINGS = Path(__file__).with_name("empty.cfg")
"""Given no file, slowapi would read the user's `.env`."""


class RouteLimiter(Limiter):
    """Counts by the true client address, and refuses as the agent's own limit does."""

    def __init__(self, app: Starlette, ipv6_prefix: int) -> None:
        super().__init__(
            key_func=lambda request: client_of(request.scope[EXCHANGE].ip, ipv6_prefix),
            key_style="endpoint",  # or each value of a path parameter would have its own count
            config_filename=str(NO_SETTINGS),
        )
        app.exception_handlers.setdefault(RateLimitExceeded, self._refuse)

    def limit(self, limit_value: Any, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        return super().limit(_checked(limit_value), *args, **kwargs)

    def shared_limit(self, limit_value: Any, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        return super().shared_limit(_checked(limit_value), *args, **kwargs)

    async def _refuse(self, request: Request, error: Any) -> NoReturn:
        limit, key = request.state.view_rate_limit
        wait = seconds_until(self.limiter.get_window_stats(limit, *key).reset_time, time())
        problem = f"Over {limit.amount} requests in {limit.get_expiry()} s to this route"
        message = error.detail if error.limit.error_message else f"{problem}: try again in {wait} s"
        raise Refusal(429, "rate_limited", message, retry_after=wait)


def _checked(limit: Any) -> Any:
    """slowapi leaves a route unlimited if it cannot read the limit."""
    if not callable(limit):
        try:
            parse_many(limit)
        except ValueError:
            raise ConfigError(f"Bad rate limit {limit!r}: write it like 20/minute") from None
    return limit
