"""What a mutation waits for before anything records that it began: its turn, then a thread.

So a wait that is refused, cut short or killed has had no effect, and blocks no key.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from adcp_http.core import blocking
from adcp_http.core.call import Call
from adcp_http.core.data.backoff import pauses
from adcp_http.core.errors import busy
from adcp_http.core.turns import Name, Turn

Superseded = Callable[[], Awaitable[bool]]

_waits: set[asyncio.Task[None]] = set()


@asynccontextmanager
async def ready_to_run(
    call: Call, names: list[Name], *, needs_thread: bool, unless: Superseded | None = None
) -> AsyncIterator[bool]:
    """Gives False if `unless`, which is asked now and then, found that the wait has no point."""
    turn = Turn(call.store, call.options.lease_seconds, call.principal, names)
    seconds = call.options.turn_wait_seconds

    async def queue() -> None:
        if names:
            await _take(turn, seconds)
        if needs_thread:
            call.reserved_thread = await blocking.reserve_thread(call)

    try:
        if must_wait(call, names, needs_thread=needs_thread):
            ready = await _wait(queue(), unless)
        else:
            await queue()
            ready = True
        turn.enclose()
        yield ready
    finally:
        if unused := call.reserved_thread:
            call.reserved_thread = None
            unused.give_back()
        await turn.release()


def must_wait(call: Call, names: list[Name], *, needs_thread: bool) -> bool:
    return bool(names) or (needs_thread and blocking.pool_of(call).is_full)


@asynccontextmanager
async def in_turn(turn: Turn, seconds: float) -> AsyncIterator[None]:
    try:
        await _take(turn, seconds)
        turn.enclose()
        yield
    finally:
        await turn.release()


def turn_away_waiting_calls() -> None:
    """For a worker that is stopping: a call that began now might be cut off half-way."""
    for wait in list(_waits):
        if wait.get_loop() is asyncio.get_running_loop():
            wait.cancel()


async def _take(turn: Turn, seconds: float) -> None:
    try:
        async with asyncio.timeout(seconds):
            await turn.take()
    except TimeoutError:
        raise busy("Earlier requests for the same resource are still running") from None


async def _wait(queue: Awaitable[None], unless: Superseded | None) -> bool:
    wait = asyncio.ensure_future(queue)
    _waits.add(wait)
    try:
        looks = pauses(first=0.05, longest=0.5)
        while not (await asyncio.wait([wait], timeout=next(looks) if unless else None))[0]:
            if unless and await unless():
                return False
        if wait.cancelled():
            raise busy("This worker is stopping")
        wait.result()
        return True
    finally:
        _waits.discard(wait)
        if wait.cancel():
            await asyncio.wait([wait])
        if not wait.cancelled():
            wait.exception()  # Seen, so that the loop does not log it.
