"""`server.tasks`: the seller's side of work that was handed off. It works in any process."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from math import ceil
from typing import Any

from adcp_http import actions, json
from adcp_http.core import accounts, replies
from adcp_http.core.call import Agent, Call, Snapshot, begin
from adcp_http.core.call_records import recording
from adcp_http.core.context import Context
from adcp_http.core.documents.collections import Documents, committing
from adcp_http.core.documents.transaction import DocumentChanged
from adcp_http.core.errors import AdcpError
from adcp_http.core.execution import MAX_RUNS, NeverHappened, execute, had_no_effect, reconcile
from adcp_http.core.paging import DEFAULT_PAGE_SIZE, Page, each_item
from adcp_http.core.registry import as_handler, is_plain, is_rerunnable, rerunnable
from adcp_http.core.replies import ToolResponse
from adcp_http.core.tasks.ending import refusal_of, write_end
from adcp_http.core.tasks.records import (
    BEGUN,
    OPEN_STATUSES,
    RESULTS,
    SUMMARIES,
    Begun,
    Summary,
    as_summary,
    load_begun,
    load_details,
    load_summary,
    save_summary,
    stored_tasks,
    task_documents,
)
from adcp_http.core.turns import names_in, ready_to_run
from adcp_http.json import Json
from adcp_http.store import Operation, StoreUnavailable
from adcp_http.timestamps import now
from adcp_http.webhooks.outbox import Progress, queueing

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
    state: Any = None
    """What `ctx.submit` was given for the function that completes it."""


class MayHaveActed(ValueError):
    def __init__(self, task_id: str, otherwise: str, wait: float | None = None) -> None:
        self.task_id = task_id
        self.wait = wait
        """If `reconcile` found nothing: the seconds until that can be believed."""
        super().__init__(self.worded("complete the task with its reply", otherwise))

    def worded(self, if_it_did: str, if_not: str) -> str:
        later = f". Or leave it to reconcile, which can tell in {ceil(self.wait or 0)} s"
        return (
            f"An earlier try to complete task {self.task_id} may have taken effect. If it did, "
            f"{if_it_did}; if not, {if_not}{later if self.wait else ''}"
        )


class Tasks:
    is_for_operators = True
    """Whether the tasks that it ends are in the operators' record."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._stored = stored_tasks(agent)

    async def get(self, task_id: str) -> Task | None:
        summary = await load_summary(self._stored, task_id)
        return await self._load(summary) if summary else None

    async def list(self, *, status: str | None = None) -> list[Task]:
        """The tasks with this status, or all open ones, oldest first."""
        tasks = [task async for task in each_item(partial(self.page, status=status))]
        return sorted(tasks, key=lambda task: task.created_at)

    async def page(
        self,
        *,
        status: str | None = None,
        limit: int = DEFAULT_PAGE_SIZE,
        cursor: str | None = None,
    ) -> Page[Task]:
        """Like `list`, a page at a time."""
        where = {"status": status or OPEN_STATUSES}
        found = await self._stored.list(SUMMARIES, where=where, limit=limit, cursor=cursor)
        tasks = await asyncio.gather(*(self._load(as_summary(stored)) for stored in found))
        return Page(tasks, found.cursor)

    async def approve(self, task_id: str, *, again: bool = False) -> Json:
        """Completes a task with its tool's `approve` function."""
        summary = await _open_summary(self._stored, task_id)
        tool = self._agent.tools.get(summary.task_type)
        if tool is None or tool.approve is None:
            raise LookupError(
                f"{self._agent.name} has no function that approves a task of {summary.task_type}: "
                "register one with @server.tool(approve=...)"
            )
        return await self.complete(task_id, tool.approve, again=again)

    async def complete(self, task_id: str, result: Any, *, again: bool = False) -> Json:
        """Ends a task with the reply that the tool would have given, once that is validated.

        `result` may instead be a function like a handler. It gets the task's request and a
        `ctx` for its caller, and what it writes lands in the same commit. If it raises, the
        task stays open. A function whose outcome is unknown is followed by another only once
        `reconcile` has found that it had no effect, or with `again`.
        """

        @rerunnable
        async def given(request: Json) -> Any:
            return result

        function = result if callable(result) else None
        call = await self._open_call(task_id)
        if function:
            await self._agent.start()
            try:
                await accounts.resolve_again(call)
            except AdcpError as error:
                # A script can still end the task of an account that has gone.
                if function == call.tool.approve or error.recovery == "transient":
                    raise
        async with self._held(call, task_id, function) as run:
            if function and run.begun and not again:
                await run.reconcile()
            if run.result is None:
                await run.carry_out(function or given)
        assert run.result is not None
        return run.result

    async def reconcile(self, task_id: str) -> None:
        """Finds out what became of a completion, and carries out an approval that had no effect."""
        if not await self._stored.get(BEGUN, task_id):
            return
        call = await self._open_call(task_id)
        await self._agent.start()
        await accounts.resolve_again(call)
        async with self._held(call, task_id, call.tool.approve) as run:
            if (begun := run.begun) is None:
                return
            await run.reconcile()
            if run.result is not None:
                return
            if begun.approved and call.tool.approve:
                await run.carry_out(call.tool.approve, unattended=True)
            else:
                await run.note(None)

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
        async with self._held(call := await self._open_call(task_id), task_id):
            documents = task_documents(call.transaction)
            summary = await _open_summary(documents, task_id)
            summary.status, summary.updated_at, summary.progress = "working", now(), progress
            await save_summary(documents, summary)
            await call.transaction.commit()

    def _restore(self, snapshot: Snapshot) -> Call:
        return snapshot.restore(self._agent)

    async def _send(self, queued: Sequence[Operation]) -> None:
        """Is given the webhooks of a task that has ended, once nothing is held."""
        await self._agent.webhooks.send_now(queued)

    async def _end_badly(self, task_id: str, status: str, error: AdcpError) -> None:
        async with self._held(await self._open_call(task_id), task_id) as run:
            if run.begun and not error.no_effect:
                raise MayHaveActed(task_id, "give the error no_effect=True")
            await run.decline(status, error)

    async def _open_call(self, task_id: str) -> Call:
        await _open_summary(self._stored, task_id)
        details = await load_details(self._stored, task_id)
        call = self._restore(details.call)
        call.push, call.account = details.push, details.account
        call.task_id, call.task_state = task_id, json.encode(details.state)
        return call

    @asynccontextmanager
    async def _held(
        self, call: Call, task_id: str, function: Callable[..., Any] | None = None
    ) -> AsyncIterator["_Completion"]:
        """Holds an open task, so that two processes never both end it.

        A function that is to complete it waits first, since a call in its turn may need the task.
        """
        names, plain = (names_in(call), is_plain(function)) if function else ([], False)
        async with ready_to_run(call, names, needs_thread=plain), call.transaction:
            documents = task_documents(call.transaction)
            await documents.hold(SUMMARIES, task_id)
            await _open_summary(documents, task_id)
            begun = await load_begun(self._stored, task_id, call.options.call_timeout_seconds)
            yield (run := _Completion(call, task_id, begun, self.is_for_operators))
        if run.result is not None:
            await self._send(run.webhooks)

    async def _load(self, summary: Summary) -> Task:
        documents, task_id = self._stored, summary.task_id
        details = await load_details(documents, task_id)
        call = details.call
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
            details.state,
        )


class _Completion:
    """One try at ending a task, which is held meanwhile."""

    def __init__(self, call: Call, task_id: str, begun: Begun | None, by_operator: bool) -> None:
        self.begun = begun
        self.result: Json | None = None
        self.webhooks: list[Operation] = []
        self._call = call
        self._task_id = task_id
        self._by_operator = by_operator
        self._verb = "complete"

    async def carry_out(self, function: Callable[..., Any], *, unattended: bool = False) -> None:
        call, handler = self._call, as_handler(function)
        self._verb = "approve" if function == call.tool.approve else "complete"
        if is_rerunnable(function):
            await execute(call, handler, rerunnable=True, commit=self._commit)
            return
        since = self.begun.since if self.begun else time.time()
        approved, seconds = function == call.tool.approve, call.options.call_timeout_seconds
        await self.note(Begun(since, time.time() + seconds, approved))
        try:
            await execute(call, handler, rerunnable=False, commit=self._commit)
        except Exception as cause:
            if not had_no_effect(cause):
                # A thread cannot be stopped, and an ad server may still serve what failed here.
                left = Begun(since, time.time() + seconds, approved)
            elif unattended and isinstance(cause, AdcpError) and cause.recovery == "transient":
                left = Begun(since, time.time(), approved)  # Nobody is there to approve it anew.
            else:
                left = None
            with suppress(LookupError, MayHaveActed, DocumentChanged, StoreUnavailable):
                if not had_no_effect(cause):
                    await call.store.commit(self._action(outcome="unknown"))
                await self.note(left)
            raise

    async def reconcile(self) -> None:
        """Returns once the task has ended, or the earlier try is known to have had no effect."""
        call, asked_at = self._call, time.time()
        assert self.begun is not None
        if call.tool.reconcile is None or (call.account_id and call.account is None):
            raise MayHaveActed(self._task_id, "pass again=True")
        try:
            await reconcile(call, self._commit)
        except NeverHappened:
            if (wait := self.begun.may_act_until - asked_at) > 0:
                raise MayHaveActed(self._task_id, "pass again=True", wait) from None
            call.transaction.discard()
            call.arguments = json.decode(call.text)

    async def note(self, begun: Begun | None) -> None:
        """Commits at once. It fails for a worker that was paused while another had the task."""
        call, task_id = self._call, self._task_id
        transaction = begin(call.agent)
        transaction.sandbox = call.transaction.sandbox
        documents = task_documents(transaction)
        async with committing(transaction):
            await _open_summary(documents, task_id)
            if (
                await load_begun(documents, task_id, call.options.call_timeout_seconds)
                != self.begun
            ):
                raise MayHaveActed(task_id, "pass again=True")
            if begun:
                await documents.put(BEGUN, task_id, begun)
            else:
                await documents.delete(BEGUN, task_id)
        self.begun = begun

    async def decline(self, status: str, error: AdcpError) -> None:
        call = self._call
        call.transaction.rerunnable = True
        self._verb = "reject" if status == "rejected" else "fail"
        for runs in count(1):
            try:
                if call.tool.release:
                    await call.agent.start()
                    async with asyncio.timeout(call.options.call_timeout_seconds):
                        await call.tool.release(json.decode(call.text), Context(call))
                await self.end(status, *refusal_of(call, error))
                return
            except DocumentChanged as changed:
                if runs == MAX_RUNS:
                    raise
                await call.transaction.start_again(changed)

    async def end(self, status: str, response: ToolResponse, error: Json | None = None) -> None:
        call, documents = self._call, task_documents(self._call.transaction)
        # A rerun lets go of its holds for a moment, in which another process may end the task.
        summary = await _open_summary(documents, self._task_id)
        call.arguments = json.decode(call.text)  # The handler may have changed them.
        result = response.structured_content
        news = await write_end(documents, call, summary, status, result, error)
        webhooks = [each for id, delivery in news for each in queueing(id, delivery, Progress())]
        if error:
            records = self._action(reason=error["message"])
        else:
            made = {"media_buy_id": result["media_buy_id"]} if "media_buy_id" in result else {}
            records = [*self._action(**made), *recording(call, response.body)]
        await call.transaction.commit([*webhooks, *records])
        self.result, self.webhooks = result, webhooks

    def _action(self, **details: Any) -> Sequence[Operation]:
        if not self._by_operator:
            return []
        details |= {"tool": self._call.tool.name, "caller": self._call.principal}
        return actions.recording(f"tasks.{self._verb}", self._task_id, **details)

    async def _commit(self, response: ToolResponse) -> None:
        if (status := response.structured_content.get("status")) in _UNFINISHED:
            raise replies.InvalidReply(f"a task's result is final, so it is not {status}")
        await self.end("completed", response)


async def _open_summary(documents: Documents, task_id: str) -> Summary:
    if (summary := await load_summary(documents, task_id)) is None:
        raise LookupError(f"There is no task {task_id!r}")
    if not summary.is_open:
        why = f": {summary.error['message']}" if summary.error else ""
        raise LookupError(f"Task {task_id} has already ended as {summary.status}{why}")
    return summary
