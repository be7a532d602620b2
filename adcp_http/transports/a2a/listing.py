"""A2A 1.0's `ListTasks`: a caller's kept tasks, the latest changed first."""

from datetime import UTC, datetime
from typing import Annotated, get_args

import msgspec

from adcp_http.core.errors import AdcpError
from adcp_http.jsontext import Json
from adcp_http.transports.a2a.records import Records
from adcp_http.transports.a2a.requests import Request
from adcp_http.transports.a2a.tasks import State, Task
from adcp_http.transports.jsonrpc import INVALID_PARAMS, RpcError

_ANY_STATE = "TASK_STATE_UNSPECIFIED"


class Query(msgspec.Struct, rename="camel"):
    context_id: Annotated[str, msgspec.Meta(max_length=256)] = ""
    status: Annotated[str, msgspec.Meta(pattern="^TASK_STATE_[A-Z_]+$")] = _ANY_STATE
    status_timestamp_after: Annotated[datetime, msgspec.Meta(tz=True)] | None = None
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
