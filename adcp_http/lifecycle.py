"""Starts what an app needs on each event loop that serves it, and stops it in good order."""

import asyncio
import logging
import sys
from contextlib import suppress

from starlette.types import Receive, Scope, Send

from adcp_http.concurrency import background_tasks
from adcp_http.core import turns
from adcp_http.exchange import EXCHANGE, Refusal, send_json
from adcp_http.middleware.rate_limit import with_reply_headers
from adcp_http.middleware.stack import MiddlewareStack
from adcp_http.operations.observer import Observer
from adcp_http.operations.options import SERVERLESS_MARKS
from adcp_http.options import HttpTransportOptions
from adcp_http.shutdown import RELEASE_SECONDS, Shutdown, Work
from adcp_http.transports.jsonrpc import render_refusal
from adcp_http.transports.mcp.endpoints import McpEndpoints
from adcp_http.transports.mcp.runtime import McpRuntime, serving

log = logging.getLogger(__name__)

LAST_REPORT_SECONDS = 0.5
"""The last second's metrics are not worth holding up a shutdown for a store that hangs."""


class AppLifecycle:
    """An ASGI app around the middleware. It needs no lifespan: the first request starts it."""

    def __init__(
        self,
        stack: MiddlewareStack,
        runtime: McpRuntime,
        mcp: McpEndpoints,
        observer: Observer,
        options: HttpTransportOptions,
    ) -> None:
        self.token_announced = stack.token_file is None
        self.told_of_end = False
        """Whether the server, or an outer app, runs our ASGI lifespan."""
        self._stack = stack
        self._runtime = runtime
        self._mcp = mcp
        self._observer = observer
        self._options = options
        self._shutdown: Shutdown | None = None
        if unread := options.unread_file:
            log.warning("%s", unread)
        if (mark := options.origin_of("serverless")) in SERVERLESS_MARKS:
            log.warning(
                "Serverless mode is on because %s is set: bookings need PostgreSQL or Redis, and "
                "webhooks wait for `adcp-http webhooks drain` and jobs for `adcp-http jobs run`. "
                "MCP_SERVERLESS=true confirms it, and false turns it off",
                mark,
            )

    @property
    def stopping(self) -> bool:
        return self._shutdown is not None and self._shutdown.begun

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        shutdown = self.start()
        task = asyncio.current_task(shutdown.loop)
        if scope["type"] == "http":
            shutdown.requests.add(task)
        elif scope["type"] == "lifespan":
            shutdown.owns_server = True
            return await self._stack(scope, receive, send)
        outer = serving.set(self._runtime)
        try:
            await self._stack(scope, receive, send)
        except asyncio.CancelledError:
            if not (
                shutdown.overdue and task in shutdown.requests and task and task.uncancel() == 0
            ):
                raise
            await _say_cut_short(scope, send)
        finally:
            serving.reset(outer)
            shutdown.requests.discard(task)
            if shutdown.heard and (work := self._last_chance()):
                await work  # The server waits for a request, so the last one does it.

    async def close(self) -> None:
        """Lets mutations finish within the grace period, then releases everything."""
        shutdown, self._shutdown = self._shutdown, None
        self._runtime.jobs.stop()
        seconds = shutdown.seconds_left if shutdown else self._options.shutdown_grace_seconds
        deadline = asyncio.get_running_loop().time() + max(seconds, 0)
        try:
            async with asyncio.timeout_at(deadline):
                await background_tasks.finish()
        except TimeoutError:
            log.error("Stopping with calls unfinished: see `adcp-http unsettled list`")
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(deadline + RELEASE_SECONDS):
                    await self._release()
        finally:
            self._observer.hurried = False
            if shutdown is not None:
                shutdown.stop_listening()

    async def _release(self) -> None:
        await self._runtime.jobs.close()
        await self._runtime.leave_lifespan()
        with suppress(TimeoutError):
            async with asyncio.timeout(LAST_REPORT_SECONDS):
                await self._observer.close()
        await self._mcp.close()
        await self._stack.close()
        await self._runtime.close()

    def start(self) -> Shutdown:
        """Does nothing if the app has already started on this loop."""
        options = self._options
        if self._shutdown is not None:
            if self._shutdown.loop is asyncio.get_running_loop():
                return self._shutdown
            self._shutdown.stop_listening()
        seconds = options.shutdown_delay_seconds + options.shutdown_grace_seconds
        self._shutdown = Shutdown(seconds, self._drain, self._last_chance)
        self._shutdown.listen()
        self._runtime.owner.serving = True
        if not options.serverless:
            self._runtime.webhooks.start()
            self._runtime.jobs.start()
        if not self.token_announced:
            self.token_announced = True
            notice = f"no auth is set up, so the bearer token is in {self._stack.token_file}"
            print(f"adcp-http: {notice}", file=sys.stderr)
        return self._shutdown

    def _last_chance(self) -> Work | None:
        """If nothing will tell us of the end, the seller's lifespan is left as soon as we idle."""
        shutdown = self._shutdown
        if self.told_of_end or not self._runtime.lifespan_is_open:
            return None
        return self._leave_lifespan(shutdown) if shutdown and not shutdown.requests else None

    async def _leave_lifespan(self, shutdown: Shutdown) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(max(shutdown.seconds_left, RELEASE_SECONDS)):
                await self._runtime.jobs.close()
                await background_tasks.finish()
                if not shutdown.requests:
                    await self._runtime.leave_lifespan()

    def _drain(self) -> None:
        # With no lifespan, nothing tells us when the process is about to end.
        self._observer.hurried = True
        self._observer.flush()
        self._runtime.jobs.stop()
        self._mcp.drain()  # A2A shares its streams.
        delay = self._options.shutdown_delay_seconds
        asyncio.get_running_loop().call_later(delay, turns.turn_away_waiting_calls)


async def _say_cut_short(scope: Scope, send: Send) -> None:
    problem = "The worker stopped before it could answer. Send the request again, unchanged"
    body = render_refusal(Refusal(503, "unavailable", problem, retry_after=1))
    headers = with_reply_headers([(b"retry-after", b"1")], scope[EXCHANGE])
    with suppress(RuntimeError, OSError, TimeoutError):  # The reply may be under way already.
        async with asyncio.timeout(0.1):
            await send_json(send, 503, body, headers)
