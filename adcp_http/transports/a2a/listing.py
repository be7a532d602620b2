"""A2A 1.0's `ListTasks`: a caller's kept tasks, the latest changed first."""

from bisect import insort
from datetime import datetime
from typing import Annotated

import msgspec

from adcp_http.jsontext import Json
from adcp_http.transports.a2a.records import Records
from adcp_http.transports.a2a.requests import Request
from adcp_http.transports.a2a.tasks import Task
from adcp_http.transports.jsonrpc import INVALID_PARAMS, RpcError

_ANY_STATE = "TASK_STATE_UNSPECIFIED"


class Query(msgspec.Struct, rename="camel"):
    context_id: str = ""
    status: Annotated[str, msgspec.Meta(pattern="^TASK_STATE_[A-Z_]+$")] = _ANY_STATE
    status_timestamp_after: Annotated[datetime, msgspec.Meta(tz=True)] | None = None
    page_size: Annotated[int, msgspec.Meta(ge=1, le=100)] = 50
    page_token: Annotated[str, msgspec.Meta(pattern=r"^(\S+Z/[0-9a-f]{32})?$", max_length=99)] = ""
    include_artifacts: bool = False

    def matches(self, task: Task, state: str) -> bool:
        since = self.status_timestamp_after
        return (
            self.context_id in ("", task.context_id)
            and self.status in (_ANY_STATE, state)
            and (since is None or datetime.fromisoformat(task.timestamp) >= since)
        )


async def list_tasks(records: Records, request: Request) -> bytes:
    owner, query, dialect = request.owner, _read_query(request.params), request.dialect
    total, size = 0, query.page_size
    latest: list[Task] = []
    async for task in records.each(owner):
        if query.matches(task, dialect.state(task.state)):
            total += 1
            if not query.page_token or _place(task) < query.page_token:
                insort(latest, task, key=_place)
                del latest[: -size - 1]  # One more than a page shows that another follows.
    latest.reverse()
    tasks = [dialect.task(task) for task in latest[:size]]
    if not query.include_artifacts:
        for fields in tasks:
            fields.pop("artifacts", None)
    token = _place(latest[size - 1]) if len(latest) > size else ""
    return request.reply(
        {"tasks": tasks, "nextPageToken": token, "pageSize": size, "totalSize": total}
    )


def _read_query(params: Json) -> Query:
    given = {name: value for name, value in params.items() if value is not None}
    try:
        return msgspec.convert(given, Query, strict=False)
    except msgspec.ValidationError as error:
        raise RpcError(INVALID_PARAMS, str(error)) from None


def _place(task: Task) -> str:
    return f"{task.timestamp}/{task.id}"
