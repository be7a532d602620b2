"""`server.tasks`: the seller's side of work that was handed off. It works in any process."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from adcp_http import json
from adcp_http.core import replies
from adcp_http.core.call import Agent, Call, Snapshot, begin
from adcp_http.core.documents.collections import committing
from adcp_http.core.errors import AdcpError
from adcp_http.core.execution import execute, had_no_effect
from adcp_http.core.registry import as_handler, is_plain
from adcp_http.core.replies import ToolResponse
from adcp_http.core.tasks import webhooks as task_webhooks
from adcp_http.core.tasks.records import (
    BEGUN,
    OPEN_STATUSES,
    RESULTS,
    SUMMARIES,
    Summary,
    as_summary,
    load_details,
    load_summary,
    now,
    save_ended,
    save_summary,
    stored_tasks,
    task_documents,
)
from adcp_http.core.turns import names_in, ready_to_run
from adcp_http.json import Json
from adcp_http.store import Operation

_UNFINISHED = (*OPEN_STATUSES, "input-required", "auth-required")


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
    begun: bool = False
    """Whether a `complete` that may act outside the store is running, or was cut short."""


class Tasks:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._stored = stored_tasks(agent)

    async def get(self, task_id: str) -> Task | None:
        summary = await load_summary(self._stored, task_id)
        return await self._load(summary) if summary else None

    async def list(self, *, status: str | None = None) -> list[Task]:
        """The tasks with this status, or all open ones, oldest first."""
        where = {"status": status or OPEN_STATUSES}
        summaries = self._stored.each(SUMMARIES, where=where)
        tasks = [await self._load(as_summary(stored)) async for stored in summaries]
        return sorted(tasks, key=lambda task: task.created_at)

    async def complete(self, task_id: str, result: Any, *, again: bool = False) -> Json:
        """Ends a task with the reply that the tool would have given, once that is validated.

        `result` may instead be a function like a handler. It gets the task's request and a
        `ctx` for its caller, and what it writes lands in the same commit. If it raises, the
        task stays open. Unless the tool is rerunnable, a function whose outcome is unknown is
        followed by another only with `again`.
        """

        async def given(request: Json) -> Any:
            return result

        webhooks: list[Operation] = []
        handler = as_handler(result if callable(result) else given)
        async with self._held(task_id, result if callable(result) else None) as (call, _):

            async def commit(response: ToolResponse) -> None:
                if (status := response.structured_content.get("status")) in _UNFINISHED:
                    raise replies.InvalidReply(f"a task's result is final, so it is not {status}")
                webhooks.extend(await _end(call, task_id, "completed", response))

            rerunnable = call.tool.rerunnable
            if may_act := callable(result) and not rerunnable:
                await self._note_begun(call, task_id, again)
            try:
                response = await execute(call, handler, rerunnable=rerunnable, commit=commit)
            except AdcpError as error:
                if may_act and had_no_effect(error):
                    await self._stored.delete(BEGUN, task_id)
                raise
        await self._send(webhooks)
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
            summary.status, summary.updated_at, summary.progress = "working", now(), progress
            await save_summary(task_documents(call.transaction), summary)
            await call.transaction.commit()

    def _restore(self, snapshot: Snapshot) -> Call:
        return snapshot.restore(self._agent)

    async def _send(self, queued: Sequence[Operation]) -> None:
        """Is given the webhooks of a task that has ended, once nothing is held."""
        await self._agent.webhooks.send_now(queued)

    async def _note_begun(self, call: Call, task_id: str, again: bool) -> None:
        transaction = begin(self._agent)
        transaction.sandbox = call.transaction.sandbox
        documents = task_documents(transaction)
        async with committing(transaction):
            if await documents.get(BEGUN, task_id) and not again:
                raise _may_have_acted(task_id, "pass again=True")
            await documents.put(BEGUN, task_id, now())

    async def _end_badly(self, task_id: str, status: str, error: AdcpError) -> None:
        async with self._held(task_id) as (call, _):
            if not error.no_effect and await self._stored.get(BEGUN, task_id):
                raise _may_have_acted(task_id, "give the error no_effect=True")
            response = replies.failure(call, error)
            # A poll's `error` has a `details` of its own shape, so those stay in the result.
            brief = response.structured_content["adcp_error"]
            brief.pop("details", None)
            webhooks = await _end(call, task_id, status, response, brief)
        await self._send(webhooks)

    @asynccontextmanager
    async def _held(
        self, task_id: str, function: Callable[..., Any] | None = None
    ) -> AsyncIterator[tuple[Call, Summary]]:
        """Holds an open task, so that two processes never both end it.

        A function that is to complete it waits first, since a call in its turn may need the task.
        """
        _require_open(task_id, await load_summary(self._stored, task_id))
        details = await load_details(self._stored, task_id)
        call = self._restore(details.call)
        call.push = details.push
        names, plain = (names_in(call), is_plain(function)) if function else ([], False)
        async with ready_to_run(call, names, needs_thread=plain), call.transaction:
            held = await task_documents(call.transaction).hold(SUMMARIES, task_id)
            yield call, _require_open(task_id, as_summary(held) if held else None)

    async def _load(self, summary: Summary) -> Task:
        documents, task_id = self._stored, summary.task_id
        call = (await load_details(documents, task_id)).call
        return Task(
            task_id,
            call.tool,
            summary.status,
            call.principal,
            call.account_id,
            bool(call.sandbox),
            summary.created_at,
            summary.message,
            call.request,
            await documents.get(RESULTS, task_id),
            bool(await documents.get(BEGUN, task_id)),
        )


def _may_have_acted(task_id: str, otherwise: str) -> ValueError:
    return ValueError(
        f"An earlier try to complete task {task_id} may have taken effect. If it did, "
        f"complete the task with its reply; if not, {otherwise}"
    )


def _require_open(task_id: str, summary: Summary | None) -> Summary:
    if summary is None:
        raise LookupError(f"There is no task {task_id!r}")
    if not summary.is_open:
        raise LookupError(f"Task {task_id} has already ended as {summary.status}")
    return summary


async def _end(
    call: Call, task_id: str, status: str, response: ToolResponse, error: Json | None = None
) -> list[Operation]:
    """Returns the operations that queued its webhooks."""
    documents = task_documents(call.transaction)
    # A rerun lets go of its holds for a moment, in which another process may end the task.
    summary = _require_open(task_id, await load_summary(documents, task_id))
    call.arguments = json.decode(call.text)  # The handler may have changed them.
    summary.status, summary.error = status, error
    summary.updated_at = summary.completed_at = now()
    summary.progress = summary.message = None
    result = response.structured_content
    await save_ended(documents, summary, result, call.options.task_ttl_seconds)
    await documents.delete(BEGUN, task_id)
    webhooks = task_webhooks.announcing(call, summary, result)
    await call.transaction.commit(webhooks)
    return webhooks
