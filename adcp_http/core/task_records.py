"""How a task lies in the store: a small summary to list and poll, and the call behind it."""

import secrets
import time
from datetime import UTC, datetime

import msgspec

from adcp_http.core.call import Call
from adcp_http.core.documents import Documents
from adcp_http.core.errors import AdcpError
from adcp_http.core.snapshots import Snapshot, snapshot_of
from adcp_http.core.transaction import Transaction
from adcp_http.jsontext import Json

SUMMARIES, DETAILS = "summaries", "details"
OPEN_STATUSES = ("submitted", "working")

_TASK_PROTOCOLS = {
    "account": "media-buy",
    "collection": "governance",
    "content-standards": "governance",
    "property": "governance",
}


class Details(msgspec.Struct):
    call: Snapshot
    push: Json | None


def task_documents(transaction: Transaction, *, at_once: bool = False) -> Documents:
    return Documents("tasks", lambda: transaction, at_once=at_once)


async def open_task(call: Call, message: str | None, task_id: str | None) -> Json:
    if not call.contract.can_hand_off:
        raise RuntimeError(f"AdCP {call.version} does not let {call.tool.name} hand work off")
    documents = task_documents(call.transaction)
    if task_id is None:
        # The time comes first so that tasks are listed in the order they came.
        task_id = f"task_{time.time_ns() // 1000:014x}{secrets.token_hex(10)}"
    elif (taken := await documents.get(SUMMARIES, task_id)) and taken["owner"] != call.principal:
        raise AdcpError("INVALID_REQUEST", "This task id cannot be used")

    opened = now()
    summary = {
        "task_id": task_id,
        "task_type": call.tool.name,
        "protocol": _TASK_PROTOCOLS.get(call.contract.protocol, call.contract.protocol),
        "status": "submitted",
        "created_at": opened,
        "updated_at": opened,
        "has_webhook": bool(call.push or call.arguments.get("push_notification_config")),
        "owner": call.principal,
        "account_id": call.account_id,
    }
    note = {} if message is None else {"message": message}
    await save_summary(documents, summary | note)
    await documents.put(DETAILS, task_id, Details(snapshot_of(call), call.push))
    return {"status": "submitted", "task_id": task_id, **note}


async def save_summary(documents: Documents, summary: Json, ttl: float | None = None) -> None:
    index = {"owner": summary["owner"], "status": summary["status"]}
    await documents.put(SUMMARIES, summary["task_id"], summary, index=index, ttl=ttl)


async def load_details(documents: Documents, task_id: str) -> Details:
    return msgspec.convert(await documents.get(DETAILS, task_id), Details)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
