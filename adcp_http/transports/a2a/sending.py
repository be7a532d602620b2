"""Serves a message in one of three ways: in the reply, in the background, or as a stream."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

import msgspec

from adcp_http.caller import on_expiry
from adcp_http.concurrency import background_tasks
from adcp_http.core.replies import ToolResponse
from adcp_http.runtime import Runtime
from adcp_http.settings import ConfigError
from adcp_http.store import Operation, StoreUnavailable
from adcp_http.store.retries import through_outage
from adcp_http.timestamps import now
from adcp_http.transports.a2a import names, push
from adcp_http.transports.a2a.records import Edit, Records
from adcp_http.transports.a2a.requests import (
    Request,
    check_nothing_is_dropped,
    read_id,
    read_invocation,
)
from adcp_http.transports.a2a.tasks import Task, random_id
from adcp_http.transports.jsonrpc import INVALID_PARAMS, RpcError
from adcp_http.transports.sse import EventStream, event

log = logging.getLogger(__name__)

LOOK_SECONDS = 0.25
"""How often a running task's record is looked at, by its runner and by a subscriber."""

Work = asyncio.Task[ToolResponse]


class TaskRunner:
    def __init__(self, runtime: Runtime, records: Records) -> None:
        self._runtime = runtime
        self._records = records

    async def keep(self, owner: str, task: Task) -> bool:
        """Stores a task if it can. If not, the caller must be given the result directly."""
        task.alive_until = time.time() + self._runtime.options.lease_seconds
        try:
            if task.hooks and not await push.has_room(self._runtime, owner):
                return False
            return await self._records.add(owner, task)
        except (StoreUnavailable, ConfigError) as error:
            log.warning("An A2A task could not be kept: %s", error)
            return False

    async def see_through(self, owner: str, task: Task, work: Work) -> None:
        """Follows a kept task to its end, which it leaves in `task` and in the store."""
        while not (await asyncio.wait([work], timeout=LOOK_SECONDS))[0]:
            stored = await self._change(owner, task, lambda stored: self._refresh(stored, task))
            if stored is not None and stored.state == "canceled":
                work.cancel()
        settle(task, work)

        def end(stored: Task) -> list[Operation]:
            if stored.state == "canceled":
                task.end("canceled")
                return []
            stored.end(task.state)
            stored.result, stored.handed_off_as = task.result, task.handed_off_as
            return push.announcing(owner, stored, stored.hooks)

        await self._change(owner, task, end, patience=self._runtime.options.lease_seconds)

    def _refresh(self, stored: Task, task: Task) -> None:
        lease = self._runtime.options.lease_seconds
        if stored.state == "working":
            stored.progress, stored.timestamp = task.progress, task.timestamp
            if stored.alive_until - time.time() < lease * 2 / 3:
                stored.alive_until = time.time() + lease

    async def _change(self, owner: str, task: Task, edit: Edit, patience: float = 0) -> Task | None:
        change = partial(self._records.change, owner, task.id, edit, as_runner=True)
        try:
            return await through_outage(change, patience)
        except StoreUnavailable as error:
            log.warning("A2A task %s could not be updated: %s", task.id, error)
            return None
        except RpcError:  # The store was reset, or has lost it.
            return task


def settle(task: Task, work: Work) -> None:
    if work.cancelled():
        task.end("canceled")
    else:
        task.answer(work.result())


QUICK_SECONDS = 0.1
"""A streamed call that ends within this time goes out in one piece, like any other reply."""
MAX_EARLY_REPORTS = 256


class Job(msgspec.Struct):
    task: Task
    owner: str | None
    invoke: Callable[..., Coroutine[Any, Any, ToolResponse]]
    at_once: bool


class MessageMethods:
    def __init__(self, runtime: Runtime, records: Records, *, serverless: bool) -> None:
        self._runtime = runtime
        self._records = records
        self._runner = TaskRunner(runtime, records)
        self._serverless = serverless

    async def send(self, request: Request) -> bytes:
        job = self._read(request)
        if job is None:
            raise await self._why_not_continued(request)
        task, owner = job.task, job.owner
        if not (job.at_once and owner and await self._start(request, job, owner)):
            response = await job.invoke()
            task.answer(response)
            if owner and _worth_keeping(task, response):
                await self._keep_answered(owner, task)
        return request.reply(request.dialect.task_event(task))

    async def stream(self, request: Request, stream: EventStream) -> None:
        job = self._read(request)
        if job is None:
            raise await self._why_not_continued(request)
        task, owner = job.task, job.owner
        push.check(task.hooks, self._runtime.webhooks)
        task.timestamp = now()
        feed = Feed(request, task, stream)
        work = background_tasks.spawn(job.invoke(progress=feed.report))
        await asyncio.wait([work], timeout=QUICK_SECONDS)
        # The client learns the id of an unfinished task only once every worker can find it.
        if owner and (task.hooks or not work.done()) and await self._runner.keep(owner, task):
            ending = background_tasks.spawn(self._runner.see_through(owner, task, work))
            feed.open()
            with on_expiry(request.http.auth_info, stream.end):
                await asyncio.shield(ending)
        else:
            if not work.done():
                stream.on_end = work.cancel
                feed.open()
                await asyncio.wait([work])
            settle(task, work)
            if owner and task.has_result and _worth_keeping(task, work.result()):
                await self._keep_answered(owner, task)
        await feed.finish()

    def _read(self, request: Request) -> Job | None:
        """None for a message that goes on with an earlier task."""
        message, skill, arguments = read_invocation(request)
        http, tool = request.http, self._runtime.tools.get(skill)
        owner = None if http.auth_info is None and tool and tool.public else request.owner
        if tool is None:
            raise RpcError(INVALID_PARAMS, f"Unknown tool {skill[:100]!r}: see the card's skills")
        if tool.mutating:
            check_nothing_is_dropped(message)
        if "taskId" in message and read_id(message, "taskId"):
            return None
        id = random_id()
        task = Task(id, read_id(message, "contextId") or id, request.in_profile, not tool.mutating)
        configuration = request.params.get("configuration")
        at_once = bool(configuration) and _configure(task, configuration, request)
        news = push.for_hand_off(task) if configuration else None
        invoke = partial(
            self._runtime.invoke, skill, arguments, http.auth_info, http=http, push=news
        )
        return Job(task, owner, invoke, at_once)

    async def _start(self, request: Request, job: Job, owner: str) -> bool:
        """Runs the call in the background, if it can be kept and the host lets work go on."""
        task = job.task
        push.check(task.hooks, self._runtime.webhooks)
        task.timestamp = now()
        if self._serverless or not await self._runner.keep(owner, task):
            return False
        # No connection holds the caller back now, so what it leaves in memory is counted.
        self._records.allowance.spend(owner, len(request.http.body))

        async def report(done: float, total: float | None, message: str | None) -> None:
            task.report(done, total, message)

        work = background_tasks.spawn(job.invoke(progress=report))
        background_tasks.spawn(self._runner.see_through(owner, task, work))
        return True

    async def _keep_answered(self, owner: str, task: Task) -> None:
        task.hooks = ()  # The result is in the reply, so there is nothing to push.
        await self._runner.keep(owner, task)

    async def _why_not_continued(self, request: Request) -> RpcError:
        await self._records.get(request.owner, request.params["message"]["taskId"])
        problem = "A task takes one message: send this one without taskId"
        return RpcError(names.UNSUPPORTED_OPERATION, problem)


def _configure(task: Task, configuration: Any, request: Request) -> bool:
    """Returns whether the client wants an answer before the call has ended."""
    dialect = request.dialect
    if type(configuration) is not dict:
        raise RpcError(INVALID_PARAMS, "configuration must be an object")
    if (hook := configuration.get(dialect.inline_hook)) is not None:
        task.hooks = (push.read_hook(hook, dialect, task.id),)
    return dialect.returns_at_once(configuration)


def _worth_keeping(task: Task, response: ToolResponse) -> bool:
    return not task.cancelable or response.outcome == "submitted"


class Feed:
    """The events of one streamed task. They are held back until `open` or `finish`."""

    def __init__(self, request: Request, task: Task, stream: EventStream) -> None:
        self._request = request
        self._task = task
        self._stream = stream
        self._opening = task_frame(request, task)
        self._early: deque[bytes] = deque(maxlen=MAX_EARLY_REPORTS)

    async def report(self, done: float, total: float | None, message: str | None) -> None:
        if self._task.state != "working":
            return
        self._task.report(done, total, message)
        frames = update_frames(self._request, self._task)
        if self._opening:
            self._early.append(frames)
            await asyncio.sleep(0)
        else:
            self._stream.write(frames)
            await self._stream.pace()

    def open(self) -> None:
        self._stream.write(self._held_back())

    async def finish(self) -> None:
        await self._stream.finish(self._held_back() + update_frames(self._request, self._task))

    def _held_back(self) -> bytes:
        frames, self._opening = b"".join([self._opening, *self._early]), b""
        self._early.clear()
        return frames


def task_frame(request: Request, task: Task) -> bytes:
    return event(request.reply(request.dialect.task_event(task)))


def update_frames(request: Request, task: Task) -> bytes:
    return b"".join(event(request.reply(update)) for update in request.dialect.updates(task))
