"""What is waiting for someone right now. It is read from the store, so every worker agrees."""

import time
from dataclasses import dataclass, field
from datetime import datetime

from adcp_http.core.idempotency.unsettled import unattended_claims
from adcp_http.core.tasks.records import (
    BEGUN,
    OPEN_STATUSES,
    SUMMARIES,
    as_begun,
    hold_key,
    stored_tasks,
)
from adcp_http.store import scan_all
from adcp_http.transports.mcp.runtime import McpRuntime
from adcp_http.webhooks.outbox import DEAD, DUE, Slot


@dataclass
class Backlog:
    count: int = 0
    oldest_seconds: float = 0

    def add(self, since: float) -> None:
        self.count += 1
        self.oldest_seconds = max(self.oldest_seconds, round(time.time() - since, 3))


@dataclass
class Gauges:
    unknown_outcomes: Backlog = field(default_factory=Backlog)
    """Calls, and completions of tasks, that may have had an effect and that nobody is running."""
    open_tasks: Backlog = field(default_factory=Backlog)
    outbox: Backlog = field(default_factory=Backlog)
    """A webhook's age is how long it has been due."""
    dead_letters: int = 0
    sessions: dict[str, tuple[int, int]] = field(default_factory=dict)
    """For callers that are `known`, and `anonymous`: how many, and the most there may be."""
    failing_jobs: dict[str, bool] = field(default_factory=dict)
    """For each job, whether its last run failed."""
    overdue_jobs: dict[str, float] = field(default_factory=dict)
    """For each job, the seconds for which it has been due with nobody running it."""


async def read_gauges(runtime: McpRuntime) -> Gauges:
    """Reads each thing that it counts, and nothing that is over and done."""
    gauges, store, tasks = Gauges(), runtime.store, stored_tasks(runtime)
    async for _, claim in unattended_claims(store):
        gauges.unknown_outcomes.add(claim.started_at)
    async for id, mark in tasks.items(BEGUN):
        if await store.get(hold_key(id)) == [None]:
            gauges.unknown_outcomes.add(as_begun(mark, runtime.options.call_timeout_seconds).since)
    async for summary in tasks.each(SUMMARIES, where={"status": OPEN_STATUSES}):
        gauges.open_tasks.add(datetime.fromisoformat(summary["created_at"]).timestamp())
    async for key, _ in scan_all(store, DUE):
        gauges.outbox.add(Slot.parse(key).due)
    async for _ in scan_all(store, DEAD):
        gauges.dead_letters += 1
    if (sessions := runtime.dispatcher.sessions) is not None:
        gauges.sessions = await sessions.records.count()
    for job in await runtime.jobs.list():
        gauges.failing_jobs[job.name] = job.error is not None
        late = 0 if job.running else time.time() - job.due_at.timestamp()
        gauges.overdue_jobs[job.name] = round(max(late, 0), 3)
    return gauges


class GaugeReader:
    """With a great backlog, it gives the last reading again, so that scrapes starve no call."""

    def __init__(self, runtime: McpRuntime) -> None:
        self._runtime = runtime
        self._last = Gauges()
        self._good_until = 0.0

    async def read(self) -> Gauges:
        if (began := time.monotonic()) >= self._good_until:
            self._last = await read_gauges(self._runtime)
            took = time.monotonic() - began
            self._good_until = began + min(20 * took, 300) if took > 2 else 0
        return self._last
