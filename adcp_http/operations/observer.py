"""Notes each call as it ends, and hands the notes to the log and the metrics in batches."""

import asyncio
import atexit
import sys
from contextvars import Context
from time import perf_counter

from adcp_http.core.call import Call
from adcp_http.core.pipeline import Run
from adcp_http.core.replies import ToolResponse
from adcp_http.operations import call_log
from adcp_http.operations.call_log import Finished
from adcp_http.operations.metrics import Metrics

BATCH_SECONDS = 0.05


class Observer:
    def __init__(self, metrics: Metrics | None, *, logs: bool, serverless: bool) -> None:
        self.hurried = False
        """Whether the process may end at any moment, so that nothing can wait for a batch."""
        self._metrics = metrics
        self._logs = logs
        self._serverless = serverless
        self._finished: list[Finished] = []
        self._batch_ends = 0.0

    def observe(self, plain: Run) -> Run:
        run = plain

        async def observed(call: Call) -> ToolResponse:
            nonlocal run
            start, outcome = perf_counter(), "cancelled"
            if start >= self._batch_ends and run is plain:
                run = _traced_if_wanted(plain)
            try:
                response = await run(call)
                outcome = response.outcome
                return response
            finally:
                end, http, caller = perf_counter(), call.http, call.auth_info
                name = caller.principal if caller else None
                id, ip = (http.request_id, http.ip) if http else (None, None)
                self._finished.append((call.tool.name, outcome, start, end, name, id, ip))
                if self._serverless:
                    await self.close()
                elif end >= self._batch_ends:
                    self._start_batch(end)

        return observed

    def count_refusal(self, status: int, reason: str) -> None:
        if self._metrics is not None:
            self._metrics.count_refusal(status, reason)
            if not self._serverless:
                self._metrics.report_soon()

    def flush(self) -> None:
        finished, self._finished, self._batch_ends = self._finished, [], 0.0
        _with_open_batch.discard(self)
        if finished and self._metrics is not None:
            self._metrics.count_calls(finished)
        if finished and self._logs:
            call_log.write(finished)

    async def close(self) -> None:
        """Leaves nothing waiting."""
        self.flush()
        if self._metrics is not None:
            await self._metrics.close()

    def _start_batch(self, now: float) -> None:
        if self.hurried:
            self._end_batch()
            return
        # By the clock too, since the timer is lost if its event loop ends first.
        self._batch_ends = now + 2 * BATCH_SECONDS
        _with_open_batch.add(self)
        asyncio.get_running_loop().call_later(BATCH_SECONDS, self._end_batch, context=Context())

    def _end_batch(self) -> None:
        had_calls = bool(self._finished)
        self.flush()
        if had_calls and self._metrics is not None:
            self._metrics.report_soon()


def _traced_if_wanted(run: Run) -> Run:
    if "opentelemetry.trace" not in sys.modules:
        return run
    from adcp_http.operations import tracing

    return tracing.traced(run) if tracing.has_provider() else run


_with_open_batch: set[Observer] = set()


@atexit.register
def _flush_all() -> None:
    for observer in list(_with_open_batch):
        observer.flush()
