"""`@server.every` and `server.jobs`: work that runs once a period over all workers.

jobs/record/NAME   when it last ran, and how it has fared. Each run replaces it as it begins
jobs/lease/NAME    a worker is running it now; it lapses if the worker dies
"""

import asyncio
import inspect
import logging
import math
import secrets
import sys
import time
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import Context
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from urllib.parse import unquote

import msgspec

from adcp_http import actions, json
from adcp_http.concurrency import TaskSet, background_tasks, is_running, pauses
from adcp_http.core.call import Agent
from adcp_http.core.context import Blocking
from adcp_http.core.documents.collections import (
    SHARED,
    Documents,
    Where,
    Workspace,
    callers_with_documents,
    private,
)
from adcp_http.core.documents.transaction import Transaction, not_begun, require_awaited
from adcp_http.core.errors import AdcpError
from adcp_http.core.sending import queue_webhook
from adcp_http.settings import nearest
from adcp_http.store import (
    Check,
    Conflict,
    Delete,
    Operation,
    Put,
    Store,
    StoreUnavailable,
    key_of,
    scan_all,
)
from adcp_http.store.leases import Lease
from adcp_http.store.retries import through_outage
from adcp_http.threads import ThreadPool

log = logging.getLogger(__name__)

RECORDS, LEASES = "jobs/record/", "jobs/lease/"

MOST_TRIES = 3
"""In one period, of a run that is cut short: it may be the job itself that kills its workers."""
SHORTEST_TIMEOUT_SECONDS = 3600
LONGEST_SLEEP_SECONDS = 30
PAUSE_SECONDS = 2


@dataclass(frozen=True)
class Job:
    name: str
    function: Callable[..., Any]
    seconds: float
    timeout: float | None = None

    def __post_init__(self) -> None:
        for name, value in ("seconds", self.seconds), ("timeout", self.timeout):
            is_fit = isinstance(value, int | float) and 0 < value < math.inf
            if not is_fit and (name, value) != ("timeout", None):
                raise ValueError(f"Job {self.name}: {name} is a number above 0, not {value!r}")
        if self.timeout and self.is_plain:
            raise ValueError(f"A thread cannot be timed out: make {self.name} an `async def`")
        try:
            inspect.signature(self.function).bind(None)
        except TypeError:
            raise TypeError(f"Job {self.name} must take (ctx)") from None

    @property
    def leeway(self) -> float:
        """How early it may run. A scheduler that asks once a period is never quite punctual."""
        return min(self.seconds / 10, 60)

    @property
    def is_plain(self) -> bool:
        return not inspect.iscoroutinefunction(self.function)


class Record(msgspec.Struct):
    token: str = ""
    period_began: float = 0
    started_at: float | None = None
    unfinished_tries: int = 0
    succeeded_at: float | None = None
    error: str | None = None
    outcomes: dict[str, int] = {}

    def due_at(self, job: Job) -> float:
        is_owed = 0 < self.unfinished_tries < MOST_TRIES
        return self.period_began + (0 if is_owed else job.seconds)

    def count(self, outcome: str) -> None:
        self.outcomes[outcome] = self.outcomes.get(outcome, 0) + 1


def _read(stored: bytes | None) -> Record:
    return msgspec.json.decode(stored, type=Record) if stored else Record()


async def job_records(store: Store) -> dict[str, Record]:
    rows = scan_all(store, RECORDS)
    return {unquote(key.removeprefix(RECORDS)): _read(stored) async for key, stored in rows}


@dataclass(frozen=True)
class JobStatus:
    name: str
    seconds: float
    running: bool
    started_at: datetime | None
    succeeded_at: datetime | None
    due_at: datetime
    error: str | None
    """The kind of error with which the last run ended. The log has the rest."""


class UnknownJob(LookupError):
    pass


class RunEnded(RuntimeError):
    def __init__(self) -> None:
        super().__init__("This run of the job has ended or passed to another worker")


class Jobs:
    def __init__(
        self, agent: Agent, declared: Mapping[str, Job], new_context: Callable[[], Context]
    ) -> None:
        self._agent = agent
        self._new_context = new_context
        self._declared = declared
        self._built_in: dict[str, Job] = {}
        self._schedules: dict[str, asyncio.Task[None]] = {}
        self._runs = TaskSet()
        self._loop: asyncio.AbstractEventLoop | None = None

    def add(self, job: Job) -> None:
        """A job of the framework's own, for this runtime alone."""
        self._built_in[job.name] = job
        self.changed()

    async def list(self) -> list[JobStatus]:
        found = []
        for job in self._jobs().values():
            stored, lease = await self._agent.store.get(*_keys(job))
            record = _read(stored)
            past = [_date(at) if at else None for at in (record.started_at, record.succeeded_at)]
            due_at = _date(record.due_at(job) if stored else time.time())
            status = job.name, job.seconds, lease is not None, past[0], past[1], due_at
            found.append(JobStatus(*status, record.error))
        return found

    async def run(self, name: str) -> Any:
        """Runs a job now, after any run that is under way. Returns or raises what the job does."""
        run = await self.force(name)
        if run.error:
            raise run.error
        return run.result

    async def force(self, name: str) -> "Run":
        """Like `run`, but gives the run, however the job ended."""
        if (job := (jobs := self._jobs()).get(name)) is None:
            hint = f": did you mean {nearest(name, jobs, 0)}?" if jobs else ""
            raise UnknownJob(f"{self._agent.name} has no job named {name!r}{hint}")
        waits = pauses(longest=1)
        while True:
            if isinstance(run := await self._try(job, early=math.inf), Run):
                await actions.record(self._agent.store, "jobs.run", name, outcome=run.outcome)
                return run
            await asyncio.sleep(next(waits))

    async def run_due(self) -> dict[str, str]:
        """Runs the jobs that are due, side by side. Gives each one's name, and how it ended."""
        tries = (self._try(job, job.leeway) for job in self._jobs().values())
        runs = await asyncio.gather(*tries, return_exceptions=True)
        for run in runs:
            if isinstance(run, BaseException):
                raise run
        return {run.job.name: run.outcome for run in runs if isinstance(run, Run)}

    def start(self) -> None:
        """Runs the jobs in the background on the running loop, unless that is under way."""
        self._loop = asyncio.get_running_loop()
        for name, job in self._jobs().items():
            if not is_running(self._schedules.get(name)):
                self._schedules[name] = asyncio.create_task(
                    self._keep_running(job), name=name, context=self._new_context()
                )

    def changed(self) -> None:
        """Takes in a job that was registered after `start`."""
        if self._loop is not None and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(lambda: self.start() if self._loop else None)

    def stop(self) -> None:
        """Begins no more runs. Those under way are among the `background_tasks`."""
        schedules, self._schedules, self._loop = self._schedules, {}, None
        for schedule in filter(is_running, schedules.values()):
            schedule.cancel()

    async def close(self) -> None:
        """Cuts short the runs that are under way, which another worker then makes again."""
        self.stop()
        self._runs.cancel()
        await self._runs.finish()

    def _jobs(self) -> dict[str, Job]:
        return {**self._declared, **self._built_in}

    async def _keep_running(self, job: Job) -> None:
        while True:
            wait: Run | float = PAUSE_SECONDS
            try:
                wait = await self._try(job)
            except StoreUnavailable as error:
                log.warning("Job %s is waiting for the store: %s", job.name, error)
            except Exception:
                log.exception("Job %s could not begin, and will be tried again", job.name)
            if not isinstance(wait, Run):
                await asyncio.sleep(min(wait, LONGEST_SLEEP_SECONDS))

    async def _try(self, job: Job, early: float = 0) -> "Run | float":
        """A run that has ended, or the seconds after which to try again."""
        stored, lease = await self._agent.store.get(*_keys(job))
        wait = _read(stored).due_at(job) - time.time()
        if lease is not None:
            return min(job.seconds, self._agent.options.lease_seconds) / 4
        if wait > early:
            return wait
        await self._agent.start()
        run = Run(self._agent, job, stored)
        task = self._runs.spawn(run.run())
        background_tasks.spawn(asyncio.wait([task]))
        return run if await asyncio.shield(task) else 0


def _keys(job: Job) -> tuple[str, str]:
    return RECORDS + key_of(job.name), LEASES + key_of(job.name)


def _date(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


class Run:
    def __init__(self, agent: Agent, job: Job, before: bytes | None) -> None:
        self.agent, self.job = agent, job
        self.result: Any = None
        self.error: BaseException | None = None
        self.outcome = "interrupted"
        self._key, lease_key = _keys(job)
        self._before = Check(self._key, before)
        self._record = _beginning(_read(before), job)
        self._stored = json.encode(self._record)
        self.fence = Check(self._key, self._stored)
        """Fails a commit once this run has ended or another has begun."""
        token = self._record.token.encode()
        self._lease = Lease(agent.store, [lease_key], token, agent.options.lease_seconds)

    async def run(self) -> bool:
        """False if another worker was quicker."""
        taking = [self._before, *self._lease.taking(), Put(self._key, self._stored)]
        try:
            await self.agent.store.commit(taking)
        except Conflict:
            return False
        self._lease.keep(regain_if=self.fence)
        with actions.acting_as(f"job {self.job.name}"):
            work = asyncio.create_task(self._work())
        try:
            await self._watch(work)
        finally:
            try:
                if work.cancel():
                    log.warning("Job %s was cut short", self.job.name)
                    await asyncio.wait([work])
            finally:
                self._lease.stop()
            await self._finish()
        return True

    async def _work(self) -> None:
        job, context = self.job, JobContext(self)
        limit = job.timeout or max(job.seconds, SHORTEST_TIMEOUT_SECONDS)
        try:
            if job.is_plain:
                await (pool := ThreadPool(1)).reserve()
                result = await pool.run(job.function, _BlockingJobContext(context, pool))
            else:
                result = job.function(context)
            if inspect.isawaitable(result):
                async with asyncio.timeout(limit):
                    result = await result
            context.require_awaited()
            self.result, self.outcome = result, "completed"
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():
                self.error = RunEnded()
                return
            log.exception("Job %s failed", job.name)
            self.outcome = "failed"
            self.error = error if isinstance(error, Exception) else RuntimeError(repr(error))

    async def _watch(self, work: asyncio.Task[None]) -> None:
        """Returns when the work has ended, or must end because another worker may take it up."""
        seconds = self.agent.options.lease_seconds
        sure_until = time.monotonic() + seconds * 2 / 3
        while not (await asyncio.wait([work], timeout=seconds / 6))[0]:
            try:
                async with asyncio.timeout(seconds / 3):
                    if await self.agent.store.get(self._key) != [self._stored]:
                        return
                sure_until = time.monotonic() + seconds * 2 / 3
            except (StoreUnavailable, TimeoutError):
                if time.monotonic() >= sure_until and not self.job.is_plain:
                    return

    async def _finish(self) -> None:
        record, store = self._record, self.agent.store
        ending: list[Operation] = [*map(Delete, self._lease.keys)]
        if self.outcome == "interrupted":
            if self.job.is_plain:
                return  # Its thread goes on, so the lease is left to lapse.
        else:
            record.unfinished_tries = 0
            record.count(self.outcome)
            record.error = _kind_of(self.error) if self.error else None
            record.succeeded_at = record.succeeded_at if self.error else time.time()
            ending.append(Put(self._key, json.encode(record)))
        patience = 0 if self.outcome == "interrupted" else self.agent.options.lease_seconds
        try:
            with suppress(Conflict):
                await through_outage(lambda: store.commit([self.fence, *ending]), patience)
        except StoreUnavailable as error:
            log.warning("Job %s may run again, as its end was not stored: %s", self.job.name, error)


def _beginning(record: Record, job: Job) -> Record:
    now, next_period = time.time(), record.period_began + job.seconds
    if record.unfinished_tries:
        record.count("interrupted")
    if now >= next_period - job.leeway:
        # A run that is a little late keeps the rhythm. After a longer gap, nothing is caught up.
        record.period_began = next_period if now - next_period < job.seconds / 2 else now
        record.unfinished_tries = 0
    record.token, record.started_at = secrets.token_hex(12), now
    record.unfinished_tries += 1
    return record


def _kind_of(error: BaseException) -> str:
    """Its text may hold a secret."""
    return error.code if isinstance(error, AdcpError) else type(error).__name__


class _FencedTransaction(Transaction):
    def __init__(self, run: Run) -> None:
        super().__init__(run.agent.store, run.agent.options.lease_seconds)
        self._fence = run.fence

    async def commit(self, also: Sequence[Operation] = (), *, durable: bool = True) -> None:
        try:
            await super().commit([self._fence, *also], durable=durable)
        except Conflict as conflict:
            if conflict.key == self._fence.key:
                raise RunEnded from None
            raise


class JobTransaction(Workspace):
    """Documents and webhooks that land together."""

    def __init__(self, agent: Agent, transaction: Transaction) -> None:
        super().__init__(transaction)
        self._agent = agent

    def send_webhook(
        self, config: Any, payload: Any, *, principal: str | None = None
    ) -> Awaitable[bool]:
        return queue_webhook(self._agent, self._transaction, config, payload, principal)


class JobContext:
    """What a job gets. Each write and webhook lands at once, except in a `transaction`."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._steps: list[Coroutine[Any, Any, Any]] = []

    @property
    def state(self) -> Any:
        """What the server's lifespan yielded."""
        return self._run.agent.state

    @property
    def shared(self) -> Documents:
        """The seller's own documents."""
        return Documents(SHARED, self._begin, at_once=True, note=self._note)

    def store_for(self, principal: str) -> Documents:
        """A caller's documents: its `ctx.store`."""
        return Documents(private(principal), self._begin, at_once=True, note=self._note)

    async def callers(self) -> AsyncIterator[str]:
        """The principal of each caller that has documents."""
        async for principal in callers_with_documents(self._run.agent.store):
            yield principal

    async def each(
        self, collection: str, *, where: Where | None = None
    ) -> AsyncIterator[tuple[str, str, Any]]:
        """The principal, the id and the document, over this collection of every caller."""
        async for principal in self.callers():
            async for id, document in self.store_for(principal).items(collection, where=where):
                yield principal, id, document

    def send_webhook(
        self, config: Any, payload: Any, *, principal: str | None = None
    ) -> Coroutine[Any, Any, bool]:
        """Like a handler's. It counts against the cap of `principal`, or else of its receiver."""

        async def send_webhook() -> bool:
            async with self.transaction() as together:
                return await together.send_webhook(config, payload, principal=principal)

        self._note(step := send_webhook())
        return step

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[JobTransaction]:
        """Commits at the end of the block, or raises `DocumentChanged` and writes nothing."""
        async with self._begin() as transaction:
            yield JobTransaction(self._run.agent, transaction)
            transaction.require_awaited()
            if transaction.writes:
                await transaction.commit()

    def require_awaited(self) -> None:
        require_awaited(self._steps)

    def _note(self, step: Coroutine[Any, Any, Any]) -> None:
        self._steps.append(step)
        if len(self._steps) % 1000 == 0:
            self._steps = not_begun(self._steps)

    def _begin(self) -> Transaction:
        return _FencedTransaction(self._run)


class _BlockingJobContext(Blocking):
    def store_for(self, principal: str) -> Any:
        return Blocking(self._target.store_for(principal), self._pool, self._home)

    @contextmanager
    def transaction(self) -> Iterator[Any]:
        block = self._target.transaction()
        together = self._wait(block.__aenter__())
        try:
            yield _BlockingJobContext(together, self._pool, self._home)
        finally:
            self._wait(block.__aexit__(*sys.exc_info()))
