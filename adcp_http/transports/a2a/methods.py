"""The methods that read or act on tasks which are already in the store."""

import asyncio
from datetime import UTC, datetime
from typing import Annotated, get_args

import msgspec

from adcp_http.core.errors import AdcpError
from adcp_http.exchange import Refusal
from adcp_http.json import Json
from adcp_http.runtime import Runtime
from adcp_http.store import Operation, StoreUnavailable
from adcp_http.timestamps import Instant
from adcp_http.transports.a2a import names, push
from adcp_http.transports.a2a.records import Records
from adcp_http.transports.a2a.requests import Request, read_id, require_id
from adcp_http.transports.a2a.sending import LOOK_SECONDS, task_frame, update_frames
from adcp_http.transports.a2a.tasks import State, Task
from adcp_http.transports.jsonrpc import INVALID_PARAMS, RpcError
from adcp_http.transports.sse import EventStream, Streams

_ANY_STATE = "TASK_STATE_UNSPECIFIED"


class Query(msgspec.Struct, rename="camel"):
    context_id: Annotated[str, msgspec.Meta(max_length=256)] = ""
    status: Annotated[str, msgspec.Meta(pattern="^TASK_STATE_[A-Z_]+$")] = _ANY_STATE
    status_timestamp_after: Instant | None = None
    page_size: Annotated[int, msgspec.Meta(ge=1, le=100)] = 50
    page_token: str = ""
    include_artifacts: bool = False


async def list_tasks(records: Records, request: Request) -> bytes:
    owner, query, dialect = request.owner, _read_query(request.params), request.dialect
    since = query.status_timestamp_after
    wanted = {
        state for state in get_args(State) if query.status in (_ANY_STATE, dialect.state(state))
    }
    # A task whose worker has stopped is stored as working, and stands as failed.
    stored = wanted | {"working"} if "failed" in wanted else wanted
    search = await records.search(owner, query.context_id, stored, _second_of(since))
    may_have_lapsed = len(wanted) == 1 and any(
        facets["state"] == "working" for facets, _ in search.groups
    )

    async def keep(task: Task) -> bool:
        return task.state in wanted and (
            not since or datetime.fromisoformat(task.timestamp) >= since
        )

    async def show(task: Task) -> Json:
        fields = dialect.task(task)
        if not query.include_artifacts:
            fields.pop("artifacts", None)
        return fields

    try:
        page = await search.page(
            keep=keep if since or may_have_lapsed else None,
            show=show,
            limit=query.page_size,
            cursor=query.page_token or None,
        )
    except AdcpError:
        problem = "pageToken was not issued here: send the last nextPageToken, or none"
        raise RpcError(INVALID_PARAMS, problem) from None
    sizes = {"pageSize": query.page_size, "totalSize": page.matched}
    return request.reply({"tasks": page.items, "nextPageToken": page.cursor or "", **sizes})


def _second_of(moment: datetime | None) -> str | None:
    try:
        return moment.astimezone(UTC).isoformat()[:19] if moment else None
    except OverflowError:
        raise RpcError(INVALID_PARAMS, "statusTimestampAfter is out of range") from None


def _read_query(params: Json) -> Query:
    given = {name: value for name, value in params.items() if value is not None}
    try:
        return msgspec.convert(given, Query, strict=False)
    except msgspec.ValidationError as error:
        raise RpcError(INVALID_PARAMS, str(error)) from None


class TaskMethods:
    def __init__(self, runtime: Runtime, records: Records, streams: Streams) -> None:
        self._runtime = runtime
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
        push.check([hook], self._runtime.webhooks)
        if not self._records.allowance.has_room(owner, len(request.http.body)):
            problem = "Too many tasks are stored for this caller (MCP_A2A_MAX_TASK_BYTES)"
            raise Refusal(429, "rate_limited", problem, retry_after=60)
        if not await push.has_room(self._runtime, owner):
            problem = "Too many of your webhooks are undelivered (MCP_MAX_WEBHOOKS_PER_CALLER)"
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
        return request.reply(request.dialect.nothing)

    async def _find(self, request: Request, name: str) -> Task:
        return await self._records.get(request.owner, require_id(request.params, name))
