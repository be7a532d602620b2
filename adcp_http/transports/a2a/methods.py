"""The methods that act on a task which is already in the store."""

import asyncio

from adcp_http.core.server import AdcpCore
from adcp_http.exchange import Refusal
from adcp_http.store import Operation, StoreUnavailable
from adcp_http.transports.a2a import names, push
from adcp_http.transports.a2a.records import Records
from adcp_http.transports.a2a.requests import Request, read_id, require_id
from adcp_http.transports.a2a.running import LOOK_SECONDS
from adcp_http.transports.a2a.sending import task_frame, update_frames
from adcp_http.transports.a2a.tasks import Task
from adcp_http.transports.jsonrpc import INVALID_PARAMS, RpcError, result_message
from adcp_http.transports.sse import EventStream, Streams


class TaskMethods:
    def __init__(self, core: AdcpCore, records: Records, streams: Streams) -> None:
        self._core = core
        self._records = records
        self._streams = streams

    async def get(self, request: Request) -> bytes:
        return request.reply(request.dialect.task(await self._find(request, "id")))

    async def cancel(self, request: Request) -> bytes:
        owner = request.owner

        def edit(task: Task) -> list[Operation]:
            if task.state == "canceled":
                return []
            if task.state != "working":
                raise RpcError(names.TASK_NOT_CANCELABLE, "This task has ended")
            if not task.cancelable:
                problem = "This task changes something, so it runs to its end"
                raise RpcError(names.TASK_NOT_CANCELABLE, problem)
            task.end("canceled")
            return push.announcing(owner, task, task.hooks)

        task = await self._records.change(owner, require_id(request.params, "id"), edit)
        return request.reply(request.dialect.task(task))

    async def subscribe(self, request: Request, stream: EventStream) -> None:
        """A task that has just ended is sent too: the client could not have known."""
        task = await self._find(request, "id")
        with self._streams.hold(request.http.auth_info, stream.end):
            stream.write(task_frame(request, task))
            while task.state == "working" and not stream.ended:
                await asyncio.sleep(LOOK_SECONDS)
                try:
                    seen, task = task, await self._records.get(request.owner, task.id)
                except (StoreUnavailable, RpcError):
                    break  # The client finds out why when it subscribes again.
                if (task.state, task.progress) != (seen.state, seen.progress):
                    stream.write(update_frames(request, task))
        await stream.finish()

    async def set_hook(self, request: Request) -> bytes:
        owner, id, dialect = request.owner, require_id(request.params, "taskId"), request.dialect
        hook = push.read_hook(dialect.hook_to_set(request.params), dialect, id)
        push.check([hook], self._core.webhooks)
        if not self._records.allowance.has_room(owner, len(request.http.body)):
            problem = "Too many tasks are stored for this caller (MCP_A2A_MAX_TASK_BYTES)"
            raise Refusal(429, "rate_limited", problem, retry_after=60)

        def edit(task: Task) -> list[Operation]:
            if hook in task.hooks:
                return []
            task.hooks = (*(other for other in task.hooks if other.id != hook.id), hook)
            if len(task.hooks) > push.MAX_HOOKS:
                problem = f"A task takes {push.MAX_HOOKS} push configurations: delete one"
                raise RpcError(INVALID_PARAMS, problem)
            # The task may end just before its client registers, which must not leave it waiting.
            return [] if task.state == "working" else push.announcing(owner, task, [hook])

        return request.reply(dialect.hook(await self._records.change(owner, id, edit), hook))

    async def get_hook(self, request: Request) -> bytes:
        task_name, hook_name = request.dialect.hook_names
        task, wanted = await self._find(request, task_name), read_id(request.params, hook_name)
        for hook in task.hooks:
            if wanted in (None, hook.id):
                return request.reply(request.dialect.hook(task, hook))
        raise RpcError(names.TASK_NOT_FOUND, "This task has no such push configuration")

    async def list_hooks(self, request: Request) -> bytes:
        task = await self._find(request, request.dialect.hook_names[0])
        return request.reply(request.dialect.hooks(task))

    async def delete_hook(self, request: Request) -> bytes:
        owner = request.owner
        id, unwanted = (require_id(request.params, name) for name in request.dialect.hook_names)

        def edit(task: Task) -> None:
            task.hooks = tuple(hook for hook in task.hooks if hook.id != unwanted)

        await self._records.change(owner, id, edit)
        return result_message(request.id, request.dialect.nothing)

    async def _find(self, request: Request, name: str) -> Task:
        return await self._records.get(request.owner, require_id(request.params, name))
