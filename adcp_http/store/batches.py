"""Requests that share one round trip: whatever arrives during a trip shares the next."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from contextvars import Context
from typing import Any, Generic, TypeVar

from adcp_http.store.backends.base import (
    ADD,
    CHECK,
    DELETE,
    NOTIFY,
    PUT,
    PUT_UNLISTED,
    TIMEOUT,
    Connection,
    Plan,
    Range,
    ReadOnly,
    Step,
)
from adcp_http.store.base import (
    Add,
    Check,
    Conflict,
    Delete,
    Notify,
    Operation,
    Put,
    StoreUnavailable,
)
from adcp_http.store.connections import DROP_SECONDS, Reconnector
from adcp_http.store.identity import IdentityCheck, Writer
from adcp_http.store.listeners import Listeners

SWEEP_KEYS = 500
SWEEP_PAUSE = 1.0
BACKLOG_PAUSE = 0.025
IDLE_PAUSE = 10.0


class Sweeper:
    """Sweeps ride on commits, so they need no lifespan, and are small, so they delay none."""

    def __init__(self) -> None:
        self._due = 0.0
        self.behind = False

    def hurry(self) -> None:
        self._due = 0.0

    def take(self) -> int:
        """How many keys the next round trip may remove."""
        now = time.monotonic()
        if now < self._due:
            return 0
        self._due, self.behind = now + SWEEP_PAUSE, False
        return SWEEP_KEYS

    def report(self, swept: int) -> None:
        if swept >= SWEEP_KEYS:
            self._due, self.behind = time.monotonic() + BACKLOG_PAUSE, True


MAX_KEY = 2000
MAX_TTL = 1e10
MAX_AMOUNT = 10**18
FULL_STEPS = 1000
FULL_SCANS = 16
FULL_BYTES = 4 * 2**20
ABOVE_ASCII = "\x80"


class Batch(ABC):
    only_reads = True

    def __init__(self) -> None:
        self.answers: list[asyncio.Future[Any]] = []
        self.since = time.monotonic()
        self.full = False

    @property
    def timeout(self) -> float:
        return TIMEOUT

    @property
    def abandoned(self) -> bool:
        """Whether nothing that matters is lost if it is never sent."""
        return all(answer.done() for answer in self.answers)

    @abstractmethod
    async def send(self, connection: Connection) -> Sequence[object]:
        """The result or exception of each request."""

    def settle(self, results: Sequence[object]) -> None:
        for answer, result in zip(self.answers, results, strict=True):
            if answer.done():
                continue
            if isinstance(result, Exception):
                answer.set_exception(result)
            else:
                answer.set_result(result)

    def fail(self, error: Exception) -> None:
        self.settle([type(error)(*error.args) for _ in self.answers])


class Gets(Batch):
    def __init__(self, identity: IdentityCheck) -> None:
        super().__init__()
        self._identity = identity
        self._keys: list[str] = []
        self._spans: list[slice] = []

    def add(self, keys: Sequence[str]) -> None:
        _require_ascii("".join(keys))
        start = len(self._keys)
        self._keys += keys
        self._spans.append(slice(start, len(self._keys)))
        self.full = len(self._keys) >= FULL_STEPS

    async def send(self, connection: Connection) -> Sequence[object]:
        values = await self._identity.get(connection, self._keys)
        return [values[span] for span in self._spans]


class Scans(Batch):
    def __init__(self, identity: IdentityCheck) -> None:
        super().__init__()
        self._identity = identity
        self._ranges: list[Range] = []

    def add(self, prefix: str, after: str | None, limit: int) -> None:
        _require_ascii(prefix + (after or ""))
        # No key holds a NUL, so the first possible key above `after` ends in \x01.
        above = prefix if after is None else max(prefix, after + "\x01")
        self._ranges.append((above, prefix + ABOVE_ASCII, min(limit, 2**31 - 1)))
        self.full = len(self._ranges) >= FULL_SCANS

    async def send(self, connection: Connection) -> Sequence[object]:
        pages = await connection.scan(self._ranges)
        await self._identity.check_scans(connection, pages)
        return pages


class Commits(Batch):
    only_reads = False

    def __init__(self, writer: Writer, listeners: Listeners, sweeper: Sweeper) -> None:
        super().__init__()
        self._writer = writer
        self._listeners = listeners
        self._sweeper = sweeper
        self._steps: list[Step] = []
        self._values: list[bytes] = []
        self._size = 0
        self._durable = False
        self._counters: list[int] = []
        self._notices: list[tuple[int, Notify]] = []

    @property
    def timeout(self) -> float:
        return TIMEOUT + self._size / FULL_BYTES + len(self._steps) / FULL_STEPS / 2

    @property
    def abandoned(self) -> bool:
        return super().abandoned and not self._durable

    def add(self, operations: Sequence[Operation], durable: bool) -> None:
        number, size, counters = len(self._counters), self._size, 0
        checks: list[Step] = []
        writes: list[Step] = []
        keys, values, notices = [], [], []
        for operation in operations:
            ttl = None
            if type(operation) is Check:
                kind, (key, value) = CHECK, operation
            elif type(operation) is Put:
                key, value, ttl, listed = operation
                kind = PUT if listed else PUT_UNLISTED
                _require_writable(key, value, ttl)
            elif type(operation) is Delete:
                kind, key, value = DELETE, operation.key, None
            elif type(operation) is Add:
                kind, key, value, ttl = ADD, operation.key, _amount(operation), operation.ttl
                _require_writable(key, value, ttl)
                counters += 1
            elif type(operation) is Notify:
                _require_writable(operation.channel, b"", None)
                kind, key, value = NOTIFY, self._listeners.broadcast_of(operation), None
                notices.append((number, operation))
            else:
                raise TypeError(f"A {type(operation).__name__} is not a store operation")
            keys.append(key)
            length = -1 if value is None else len(value)
            (checks if kind == CHECK else writes).append((number, kind, key, size + 1, length, ttl))
            if value is not None:
                values.append(value)
                size += length
        _require_ascii("".join(keys))

        self._values.append(b"".join(values))
        self._steps += checks + writes
        self._notices += notices
        self._counters.append(counters)
        self._size = size
        self._durable |= durable
        self.full = len(self._steps) >= FULL_STEPS or size >= FULL_BYTES

    async def send(self, connection: Connection) -> Sequence[object]:
        sweep = self._sweeper.take()
        plan = Plan(self._steps, b"".join(self._values), self._durable, sweep)
        outcome = await self._writer.apply(connection, plan)
        if sweep:
            self._sweeper.report(outcome.swept)

        failed = {self._steps[index][0]: self._steps[index][2] for index in outcome.conflicts}
        for number, notice in self._notices:
            if number not in failed:
                self._listeners.wake(*notice)
        totals = iter(outcome.totals)
        return [
            Conflict(failed[number]) if number in failed else [next(totals) for _ in range(count)]
            for number, count in enumerate(self._counters)
        ]

    def fail(self, error: Exception) -> None:
        super().fail(error)
        self._writer.has_failed = True
        for channel in {notice.channel for _, notice in self._notices}:
            self._listeners.wake(channel, None)  # The commit may have landed.


def _require_ascii(key: str) -> None:
    if not key.isascii() or "\0" in key:
        raise ValueError("A store key is ASCII with no NUL: build it with key_of")


def _require_writable(key: str, value: bytes, ttl: float | None) -> None:
    if len(key) > MAX_KEY:
        raise ValueError(f"A store key has at most {MAX_KEY} characters, not {len(key)}")
    if not isinstance(value, bytes):
        raise TypeError(f"A stored value is bytes, not {type(value).__name__}")
    if ttl is not None and not (type(ttl) in (int, float) and -MAX_TTL <= ttl <= MAX_TTL):
        raise ValueError(f"A ttl is None or up to {MAX_TTL:.0f} seconds, not {ttl!r}")


def _amount(operation: Add) -> bytes:
    if not -MAX_AMOUNT < operation.amount < MAX_AMOUNT:
        raise ValueError("A counter has at most 18 digits")
    return f"{operation.amount:d}".encode()


B = TypeVar("B", bound=Batch)

ABANDONED_SECONDS = 0.5
GRACE = 1.0
PATIENCE = 1.0
"""Requests that have waited this long behind a failure share it, instead of trying afresh."""


class BatchQueue(Generic[B]):
    def __init__(self, reconnector: Reconnector, loop: asyncio.AbstractEventLoop) -> None:
        self._reconnector = reconnector
        self._loop = loop
        self._waiting: deque[B] = deque()
        self._sending: B | None = None
        self._sender: asyncio.Task[None] | None = None

    def open_batch(self) -> B | None:
        """The batch that a new request may still join."""
        return self._waiting[-1] if self._waiting and not self._waiting[-1].full else None

    def answer(self, batch: B) -> asyncio.Future[Any]:
        """The future of the request that was just added to `batch`."""
        if not batch.answers:
            self._waiting.append(batch)
        answer = self._loop.create_future()
        batch.answers.append(answer)
        if self._sender is None:
            self._start()
        return answer

    async def close(self) -> None:
        """Lets what was asked for finish first. What was abandoned gets only a short while."""
        while (sender := self._sender) is not None:
            await asyncio.wait([sender], timeout=ABANDONED_SECONDS)
            batches = filter(None, [self._sending, *self._waiting])
            if not sender.done() and all(batch.abandoned for batch in batches):
                self._waiting.clear()
                sender.cancel()
                await asyncio.wait([sender])
        await self._reconnector.drop()

    def _start(self) -> None:
        self._sender = self._loop.create_task(self._send_all(), context=Context())
        self._sender.add_done_callback(self._finished)

    def _finished(self, _: object) -> None:
        self._sender = self._sending = None
        if self._waiting:
            self._start()

    async def _send_all(self) -> None:
        while self._waiting:
            batch = self._sending = self._waiting.popleft()
            try:
                results = await self._send(batch)
            except asyncio.CancelledError:
                batch.fail(StoreUnavailable("The event loop is shutting down"))
                await self._reconnector.drop(TIMEOUT / 4)
                raise
            except Exception as error:
                self._fail(batch, self._reconnector.failed(error))
                await self._reconnector.drop(DROP_SECONDS)
            else:
                self._reconnector.worked()
                batch.settle(results)

    async def _send(self, batch: B) -> Sequence[object]:
        """What is known to have changed nothing gets a second try, on a new connection."""
        async with asyncio.timeout(None) as limit:
            alarm = self._loop.call_later(batch.timeout - GRACE, self._start_grace, limit)
            try:
                connection = await self._reconnector.connected()
                try:
                    return await batch.send(connection)
                except ReadOnly:
                    pass
                except Exception:
                    if not (batch.only_reads and await connection.is_lost()):
                        raise
                await self._reconnector.drop(DROP_SECONDS)
                return await batch.send(await self._reconnector.connected())
            finally:
                alarm.cancel()

    def _start_grace(self, limit: asyncio.Timeout) -> None:
        """If it was this process that stalled, the answer is already there to be read."""
        limit.reschedule(self._loop.time() + GRACE)

    def _fail(self, batch: B, error: StoreUnavailable) -> None:
        batch.fail(error)
        while self._waiting and time.monotonic() - self._waiting[0].since > PATIENCE:
            self._waiting.popleft().fail(error)
