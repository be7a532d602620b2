"""How a task lies in the store: a small summary to list and poll, and the call behind it."""

from datetime import UTC, datetime

import msgspec

from adcp_http.core.call import Agent, Call, Snapshot, begin, snapshot_of
from adcp_http.core.documents.collections import Documents
from adcp_http.core.documents.listings import Listing
from adcp_http.core.documents.records import DOCUMENTS, new_id
from adcp_http.core.documents.transaction import Transaction
from adcp_http.json import Json
from adcp_http.store import key_of
from adcp_http.store.counters import longest

SUMMARIES, DETAILS, RESULTS = "summaries", "details", "results"
BEGUN = "begun"
"""Tasks whose completion was started, and may have had an outside effect."""
OPEN_STATUSES = ("submitted", "working")
FACETS = ("status", "task_type", "protocol", "has_webhook")

_OWNER = "tasks"
_BYTES_A_TASK = 16 * 1024
"""A task with a larger request weighs as several against its caller's cap."""
_KEYS = f"{DOCUMENTS}{_OWNER}/"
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


def stored_tasks(agent: Agent) -> Documents:
    """The same documents outside a transaction: each read is fresh, each write lands at once."""
    return Documents(_OWNER, lambda: begin(agent), at_once=True)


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
        "weight": 2 ** (len(call.text) // _BYTES_A_TASK).bit_length(),
    }
    note = {} if message is None else {"message": message}
    await save_summary(documents, summary | note)
    await documents.put(DETAILS, task_id, Details(snapshot, call.push))
    call.transaction.opens_task = True
    return {"status": "submitted", "task_id": task_id, **note}


async def names_no_task(call: Call, reply: Json) -> bool:
    """Whether the reply hands the buyer a task that it could not poll."""
    if not call.contract.can_hand_off or call.tool.seller_keeps_tasks:
        return False
    if reply.get("status") != "submitted" or "task_id" not in reply:
        return False
    summary = await task_documents(call.transaction).get(SUMMARIES, reply["task_id"])
    return summary is None or summary["owner"] != call.principal


def discard_all_but_the_task(transaction: Transaction) -> None:
    """The buyer is about to be given its id."""
    transaction.writes = {k: v for k, v in transaction.writes.items() if k.startswith(_KEYS)}


def discard_the_task(transaction: Transaction) -> None:
    transaction.writes = {k: v for k, v in transaction.writes.items() if not k.startswith(_KEYS)}


async def save_summary(documents: Documents, summary: Json, ttl: float | None = None) -> None:
    index = {name: summary[name] for name in ("owner", "account_id", "status")}
    task_id, owner = summary["task_id"], summary["owner"]
    listing: Listing = {
        "scopes": [scope_of(owner), scope_of(owner, summary["account_id"])],
        "facets": {name: summary[name] for name in FACETS}
        | {"weight": str(summary.get("weight", 1))},
        "sort": {name: f"{summary[name]} {task_id}" for name in ("created_at", "updated_at")},
    }
    await documents.put(SUMMARIES, task_id, summary, index=index, ttl=ttl, listing=listing)


async def save_ended(documents: Documents, summary: Json, result: Json, ttl: float) -> None:
    """The rest of a task outlives its summary, so that whoever finds that finds them too."""
    task_id, longer = summary["task_id"], longest(ttl) + 60
    await save_summary(documents, summary, ttl)
    await documents.put(RESULTS, task_id, result, ttl=longer)
    await documents.put(DETAILS, task_id, await documents.get(DETAILS, task_id), ttl=longer)


async def list_earlier_tasks(documents: Documents, owner: str, ttl: float) -> None:
    """Migrates the tasks that were stored without a listing. An ended one starts `ttl` anew."""

    async def save(batch: Documents, summary: Json) -> None:
        if summary["status"] in OPEN_STATUSES:
            await save_summary(batch, summary)
        else:
            await save_ended(batch, summary, await batch.get(RESULTS, summary["task_id"]), ttl)

    await documents.backfill(SUMMARIES, save, where={"owner": owner})


def scope_of(owner: str, account_id: str | None = None) -> str:
    return key_of(owner) if account_id is None else key_of(owner, account_id)


async def load_details(documents: Documents, task_id: str) -> Details:
    return msgspec.convert(await documents.get(DETAILS, task_id), Details)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
