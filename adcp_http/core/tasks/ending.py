"""The writes that end a task, whether an operator ends it or a later call of its buyer does."""

import msgspec

from adcp_http import json
from adcp_http.core import replies
from adcp_http.core.call import Call
from adcp_http.core.documents.collections import Documents
from adcp_http.core.documents.transaction import Write
from adcp_http.core.errors import AdcpError
from adcp_http.core.replies import ToolResponse
from adcp_http.core.tasks import webhooks as task_webhooks
from adcp_http.core.tasks.records import (
    BEGUN,
    Summary,
    load_details,
    load_summary,
    save_ended,
    task_documents,
)
from adcp_http.json import Json
from adcp_http.timestamps import now
from adcp_http.webhooks.outbox import DELIVERIES, Delivery


def refusal_of(call: Call, error: AdcpError) -> tuple[ToolResponse, Json]:
    """The task's result, and its `error`. That has `details` of another shape, so it gets none."""
    response = replies.failure(call, error)
    brief = response.structured_content["adcp_error"]
    brief.pop("details", None)
    return response, brief


async def write_end(
    documents: Documents,
    call: Call,
    summary: Summary,
    status: str,
    result: Json,
    error: Json | None,
) -> list[tuple[str, Delivery]]:
    """Gives the webhooks that must be queued in the same commit. `call` is the task's own."""
    summary.status, summary.error = status, error
    summary.updated_at = summary.completed_at = now()
    summary.progress = summary.message = None
    await save_ended(documents, summary, result, call.options.task_ttl_seconds)
    await documents.delete(BEGUN, summary.task_id)
    return task_webhooks.announcing(call, summary, result)


async def reject_within(call: Call, task_id: str, error: AdcpError) -> bool:
    """Rejects another task of the same caller, in this call's commit."""
    if task_id == call.task_id:
        raise ValueError("A function cannot reject the task that it is ending: raise an AdcpError")
    documents = task_documents(call.transaction)
    summary = await load_summary(documents, task_id)
    if summary is None or summary.owner != call.principal or not summary.is_open:
        return False
    if await documents.get(BEGUN, task_id):
        raise AdcpError("CONFLICT", f"Task {task_id} is being carried out: try when it has ended")
    details = await load_details(documents, task_id)
    earlier = details.call.restore(call.agent)
    earlier.push = details.push
    response, brief = refusal_of(earlier, error)
    news = await write_end(
        documents, earlier, summary, "rejected", response.structured_content, brief
    )
    for id, delivery in news:
        write = Write(id, msgspec.Raw(json.encode(delivery)), None, None)
        call.transaction.write(DELIVERIES + id, write)
    return True
