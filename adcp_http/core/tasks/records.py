"""How a task lies in the store: a small summary to list and poll, and the call behind it."""

from collections.abc import Callable
from datetime import UTC, datetime

import msgspec

from adcp_http.core.call import Call
from adcp_http.core.data.documents import Documents
from adcp_http.core.data.transaction import Transaction
from adcp_http.core.ids import new_id
from adcp_http.core.snapshots import Snapshot, snapshot_of
from adcp_http.jsontext import Json

SUMMARIES, DETAILS, RESULTS = "summaries", "details", "results"
BEGUN = "begun"
"""Tasks whose completion was started, and may have had an outside effect."""
OPEN_STATUSES = ("submitted", "working")

_OWNER = "tasks"
_TASK_PROTOCOLS = {
    "account": "media-buy",
    "collection": "governance",
    "content-standards": "governance",
    "property": "governance",
}


class Details(msgspec.Struct):
    call: Snapshot
    push: Json | None


def task_documents(transaction: Transaction) -> Documents:
    return Documents(_OWNER, lambda: transaction)


def stored_tasks(begin: Callable[[], Transaction]) -> Documents:
    """The same documents outside a transaction: each read is fresh, each write lands at once."""
    return Documents(_OWNER, begin, at_once=True)


async def open_task(call: Call, message: str | None, task_id: str | None) -> Json:
    if not call.contract.can_hand_off:
        raise RuntimeError(f"AdCP {call.version} does not let {call.tool.name} hand work off")
    if call.transaction.opens_task:
        raise RuntimeError("ctx.submit() was already called, and a call has one task")
    documents = task_documents(call.transaction)
    if task_id is None:
        task_id = new_id("task")
    elif taken := await documents.get(SUMMARIES, task_id):
        # A conformance run names its tasks, and must be able to run twice.
        if taken["owner"] != call.principal or not call.transaction.sandbox:
            raise ValueError(f"There is already a task {task_id!r}: give another id, or none")
        await documents.delete(RESULTS, task_id)
        await documents.delete(BEGUN, task_id)

    snapshot = snapshot_of(call)
    opened = now()
    summary = {
        "task_id": task_id,
        "task_type": call.tool.name,
        "protocol": _TASK_PROTOCOLS.get(call.contract.protocol, call.contract.protocol),
        "status": "submitted",
        "created_at": opened,
        "updated_at": opened,
        "has_webhook": bool(call.push or snapshot.request.get("push_notification_config")),
        "owner": call.principal,
        "account_id": call.account_id,
    }
    note = {} if message is None else {"message": message}
    await save_summary(documents, summary | note)
    await documents.put(DETAILS, task_id, Details(snapshot, call.push))
    call.transaction.opens_task = True
    return {"status": "submitted", "task_id": task_id, **note}


async def save_summary(documents: Documents, summary: Json, ttl: float | None = None) -> None:
    index = {name: summary[name] for name in ("owner", "account_id", "status")}
    await documents.put(SUMMARIES, summary["task_id"], summary, index=index, ttl=ttl)


async def load_details(documents: Documents, task_id: str) -> Details:
    return msgspec.convert(await documents.get(DETAILS, task_id), Details)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
