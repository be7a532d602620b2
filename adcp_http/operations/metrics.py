"""Counts calls in the store, so that any worker can report the totals of all."""

import asyncio
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from contextvars import Context
from itertools import accumulate
from urllib.parse import unquote

from adcp_http.concurrency import is_running
from adcp_http.core.jobs import job_records
from adcp_http.core.protocol import schemas
from adcp_http.operations.call_log import Finished
from adcp_http.operations.gauges import Gauges
from adcp_http.operations.options import OperationsOptions
from adcp_http.settings import ConfigError
from adcp_http.store import Add, Conflict, Operation, Store, StoreUnavailable, key_of, scan_all
from adcp_http.store.retries import only_once

BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
REPORT_SECONDS = 1.0

Series = tuple[str, ...]
_OUTCOMES = frozenset({"completed", "submitted", "replayed", "cancelled"})


class Metrics:
    def __init__(self, store: Store, agent: str) -> None:
        self._store = store
        self._prefix = key_of("metrics", agent) + "/"
        self._unreported: Counter[Series] = Counter()
        self._unconfirmed: list[Operation] = []
        self._reporter: asyncio.Task[None] | None = None

    def count_calls(self, calls: Iterable[Finished]) -> None:
        durations = defaultdict(list)
        for call in calls:
            durations[call[:2]].append(call[3] - call[2])
        for (tool, outcome), seconds in durations.items():
            self._unreported["calls", tool, _label(outcome)] += len(seconds)
            self._unreported["microseconds", tool] += round(sum(seconds) * 1e6)
            for index, count in Counter([bisect_left(BUCKETS, each) for each in seconds]).items():
                bound = str(BUCKETS[index]) if index < len(BUCKETS) else "inf"
                self._unreported["bucket", tool, bound] += count

    def count_refusal(self, status: int, reason: str) -> None:
        self._unreported["refusals", str(status), reason] += 1

    def report_soon(self) -> None:
        if not is_running(self._reporter):
            self._reporter = asyncio.create_task(self._keep_reporting(), context=Context())

    async def report(self) -> None:
        """Adds this worker's counts to everyone's. What fails is kept for the next time."""
        with suppress(StoreUnavailable):
            if self._unconfirmed:
                await self._confirm(self._unconfirmed)
            if self._unreported and not self._unconfirmed:
                self._unconfirmed = self._take_counts()
                await self._confirm(self._unconfirmed)

    async def totals(self) -> dict[Series, int]:
        await self.report()
        totals = {
            tuple(map(unquote, key.removeprefix(self._prefix).split("/"))): int(value)
            async for key, value in scan_all(self._store, self._prefix)
        }
        # A job counts itself, since a command with no app may run it.
        for job, record in (await job_records(self._store)).items():
            for outcome in "completed", "failed", "interrupted":
                totals["job_runs", job, outcome] = record.outcomes.get(outcome, 0)
            totals["job_success", job] = int(record.succeeded_at or 0)
        return totals

    async def close(self) -> None:
        if is_running(self._reporter):
            self._reporter.cancel()
        await self.report()

    async def _keep_reporting(self) -> None:
        while self._unreported or self._unconfirmed:
            await asyncio.sleep(REPORT_SECONDS)
            await self.report()

    def _take_counts(self) -> list[Operation]:
        counts, self._unreported = self._unreported, Counter()
        adds = [Add(self._prefix + key_of(*series), count) for series, count in counts.items()]
        return only_once("metrics-receipts/", adds)

    async def _confirm(self, batch: Sequence[Operation]) -> None:
        with suppress(Conflict):
            await self._store.commit(batch, durable=False)
        if self._unconfirmed is batch:
            self._unconfirmed = []


def _label(outcome: str) -> str:
    """Handlers may invent error codes without end, so only AdCP's own become labels."""
    if outcome in _OUTCOMES or outcome in schemas.manifest(schemas.RELEASES[-1])["recoveries"]:
        return outcome
    return "other_error"


def metrics_for(options: OperationsOptions, store: Store, agent: str) -> Metrics | None:
    """None if nothing is to be counted."""
    if options.metrics_token and not options.metrics:
        raise ConfigError("MCP_METRICS is off, so MCP_METRICS_TOKEN would do nothing: remove one")
    if options.metrics_token and options.serverless and not store.shared_between_hosts:
        raise ConfigError(
            "On a serverless host, metrics (MCP_METRICS_TOKEN) need a store that outlives the "
            "instance: set MCP_STORE_URL to PostgreSQL or Redis"
        )
    # There each call waits for its own count, which is worth it only if someone can read it.
    wanted = bool(options.metrics_token) if options.serverless else options.metrics
    return Metrics(store, agent) if wanted else None


def _gauges(now: Gauges) -> list[tuple[str, str, str | None, Mapping[str, float] | float]]:
    """Each one's name, help, label if it has one, and value or values."""
    unknown, tasks, outbox = now.unknown_outcomes, now.open_tasks, now.outbox
    sessions = {callers: count for callers, (count, _) in now.sessions.items()}
    limits = {callers: limit for callers, (_, limit) in now.sessions.items()}
    return [
        ("unknown_outcomes", "Calls and approvals of unknown outcome.", None, unknown.count),
        ("unknown_outcome_oldest_age_seconds", "Age of the oldest.", None, unknown.oldest_seconds),
        ("open_tasks", "Tasks that have not ended.", None, tasks.count),
        ("open_task_oldest_age_seconds", "Age of the oldest.", None, tasks.oldest_seconds),
        ("outbox_depth", "Webhooks waiting for an attempt.", None, outbox.count),
        ("outbox_oldest_overdue_seconds", "How late the latest is.", None, outbox.oldest_seconds),
        ("dead_letters", "Webhooks that were given up.", None, now.dead_letters),
        ("sessions", "MCP sessions.", "callers", sessions),
        ("sessions_limit", "The most MCP sessions there may be.", "callers", limits),
        ("job_failing", "1 if a job's last run failed.", "job_name", now.failing_jobs),
        ("job_overdue_seconds", "How long a job has been due.", "job_name", now.overdue_jobs),
    ]


def as_prometheus_text(totals: dict[Series, int], now: Gauges) -> bytes:
    """Slow the first time, when it imports the library: call it in a thread."""
    from prometheus_client import generate_latest
    from prometheus_client.core import (
        CounterMetricFamily,
        GaugeMetricFamily,
        HistogramMetricFamily,
        Metric,
    )
    from prometheus_client.registry import Collector

    counters = {
        "calls": CounterMetricFamily(
            "adcp_calls", "AdCP calls, over all workers.", labels=["tool", "outcome"]
        ),
        "refusals": CounterMetricFamily(
            "adcp_refusals", "Requests turned away.", labels=["status", "reason"]
        ),
        "job_runs": CounterMetricFamily(
            "adcp_job_runs", "Runs of scheduled jobs.", labels=["job_name", "outcome"]
        ),
    }
    successes = GaugeMetricFamily(
        "adcp_job_last_success_timestamp_seconds", "When a job last completed.", labels=["job_name"]
    )
    durations = HistogramMetricFamily(
        "adcp_call_duration_seconds", "How long AdCP calls took.", labels=["tool"]
    )
    by_tool: dict[str, Counter[str]] = defaultdict(Counter)
    for (kind, *labels), total in totals.items():
        if kind in counters:
            counters[kind].add_metric(labels, total)
        elif kind == "job_success":
            successes.add_metric(labels, total)
        elif kind == "bucket":
            by_tool[labels[0]][labels[1]] = total
    for tool, counts in by_tool.items():
        running = accumulate(counts[str(bound)] for bound in BUCKETS)
        buckets = [(str(float(b)), n) for b, n in zip(BUCKETS, running, strict=True)]
        seconds = totals.get(("microseconds", tool), 0) / 1e6
        durations.add_metric([tool], [*buckets, ("+Inf", counts.total())], seconds)

    gauges = []
    for name, summary, label, value in _gauges(now):
        gauges.append(GaugeMetricFamily(f"adcp_{name}", summary, labels=[label] if label else []))
        for member, number in value.items() if isinstance(value, Mapping) else [("", value)]:
            gauges[-1].add_metric([member] if label else [], number)

    class Totals(Collector):
        def collect(self) -> Iterable[Metric]:
            return [*counters.values(), successes, durations, *gauges]

    return generate_latest(Totals())
