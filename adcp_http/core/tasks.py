"""`server.tasks`: the seller's side of work that was handed off. It works in any process."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from adcp_http.core import replies, task_webhooks
from adcp_http.core.call import Call
from adcp_http.core.errors import AdcpError
from adcp_http.core.execution import execute
from adcp_http.core.response import ToolResponse
from adcp_http.core.snapshots import Snapshot
from adcp_http.core.task_records import (
    DETAILS,
    OPEN_STATUSES,
    SUMMARIES,
    load_details,
    now,
    save_summary,
    task_documents,
)
from adcp_http.core.tools import as_handler
from adcp_http.core.transaction import Transaction
from adcp_http.jsontext import Json

RESULTS = "results"


@dataclass(frozen=True)
class Task:
    id: str
    tool: str
    status: str
    principal: str
    account_id: str | None
    sandbox: bool
    created_at: str
    message: str | None
    request: Json
    result: Json | None


class Tasks:
    def __init__(
        self, begin: Callable[[], Transaction], restore: Callable[[Snapshot], Call]
    ) -> None:
        self._begin = begin
        self._restore = restore

    async def get(self, task_id: str) -> Task | None:
        summary = await task_documents(self._begin()).get(SUMMARIES, task_id)
        return await self._load(summary) if summary else None

    async def list(self, *, status: str | None = None) -> list[Task]:
        """The tasks with this status, or all open ones, oldest first."""
        where = {"status": status or OPEN_STATUSES}
        summaries = task_documents(self._begin()).each(SUMMARIES, where=where)
        return [await self._load(summary) async for summary in summaries]

    async def complete(self, task_id: str, result: Any) -> Json:
        """Ends a task with the reply that the tool would have given, once that is validated.

        `result` may instead be a function like a handler. It gets the task's request and a
        `ctx` for its caller, and what it writes lands in the same commit. If it raises, the
        task stays open.
        """

        async def given(request: Json) -> Any:
            return result

        async with self._held(task_id) as (call, summary):

            async def commit(response: ToolResponse) -> None:
                if response.outcome != "completed":
                    raise replies.InvalidReply("a task's result cannot be another hand-off")
                await _end(call, summary | {"status": "completed"}, response)

            handler = as_handler(result if callable(result) else given)
            response = await execute(call, handler, rerunnable=call.tool.rerunnable, commit=commit)
            return response.structured_content

    async def fail(self, task_id: str, error: AdcpError) -> None:
        await self._end_badly(task_id, "failed", error)

    async def reject(self, task_id: str, error: AdcpError) -> None:
        """Ends a task that the seller declines to do."""
        await self._end_badly(task_id, "rejected", error)

    async def report_progress(
        self, task_id: str, percentage: float, step: str | None = None
    ) -> None:
        """Marks a task `working`, and shows how far it has got to whoever polls it."""
        if not 0 <= percentage <= 100:
            raise ValueError("percentage is from 0 to 100")
        progress = {"percentage": percentage} | ({} if step is None else {"current_step": step})
        async with self._held(task_id) as (call, summary):
            summary |= {"status": "working", "updated_at": now(), "progress": progress}
            await save_summary(task_documents(call.transaction), summary)
            await call.transaction.commit()

    async def _end_badly(self, task_id: str, status: str, error: AdcpError) -> None:
        async with self._held(task_id) as (call, summary):
            summary |= {"status": status, "error": error.to_json()}
            await _end(call, summary, replies.failure(call, error))

    @asynccontextmanager
    async def _held(self, task_id: str) -> AsyncIterator[tuple[Call, Json]]:
        """Holds an open task, so that two processes never both end it."""
        guard = self._begin()
        try:
            summary = await task_documents(guard).hold(SUMMARIES, task_id)
            if summary is None:
                raise LookupError(f"There is no task {task_id!r}")
            if summary["status"] not in OPEN_STATUSES:
                raise LookupError(f"Task {task_id} has already ended as {summary['status']}")
            details = await load_details(task_documents(guard), task_id)
            call = self._restore(details.call)
            guard.sandbox = call.transaction.sandbox
            call.transaction, call.push = guard, details.push
            yield call, summary
        finally:
            guard.finished = True
            await guard.release_holds()

    async def _load(self, summary: Json) -> Task:
        documents, task_id = task_documents(self._begin()), summary["task_id"]
        call = (await load_details(documents, task_id)).call
        return Task(
            task_id,
            call.tool,
            summary["status"],
            call.principal,
            call.account_id,
            bool(call.sandbox),
            summary["created_at"],
            summary.get("message"),
            call.request,
            await documents.get(RESULTS, task_id),
        )


async def _end(call: Call, summary: Json, response: ToolResponse) -> None:
    documents, task_id = task_documents(call.transaction), summary["task_id"]
    # A rerun lets go of its holds for a moment, in which another process may end the task.
    if (await documents.get(SUMMARIES, task_id))["status"] not in OPEN_STATUSES:
        raise LookupError(f"Task {task_id} has already ended")
    ended, ttl = now(), call.options.task_ttl_seconds
    summary = summary | {"updated_at": ended, "completed_at": ended}
    summary.pop("message", None)
    result = response.structured_content
    await save_summary(documents, summary, ttl)
    await documents.put(RESULTS, task_id, result, ttl=ttl)
    await documents.put(DETAILS, task_id, await documents.get(DETAILS, task_id), ttl=ttl + 60)
    await call.transaction.commit(task_webhooks.announcing(call, summary, result))
