"""How a task lies in the store: a small summary to list and poll, and the call behind it."""

from datetime import datetime
from typing import Any

import msgspec

from adcp_http import json
from adcp_http.core.call import Agent, Call, Snapshot, begin, snapshot_of
from adcp_http.core.documents.collections import Documents
from adcp_http.core.documents.holds import hold_on
from adcp_http.core.documents.listings import Listing
from adcp_http.core.documents.records import DOCUMENTS, key_part, new_id
from adcp_http.core.documents.transaction import Transaction
from adcp_http.json import Json
from adcp_http.store import key_of
from adcp_http.store.counters import longest
from adcp_http.timestamps import now

SUMMARIES, DETAILS, RESULTS = "summaries", "details", "results"
BEGUN = "begun"
"""Tasks whose completion was started, and may have had an outside effect."""
OPEN_STATUSES = ("submitted", "working")
FACETS = ("status", "task_type", "protocol", "has_webhook")

_OWNER = "tasks"
_PRIVATE = ("owner", "account_id", "weight")
_BYTES_A_TASK = 16 * 1024
"""A task with a larger request weighs as several against its caller's cap."""
_KEYS = f"{DOCUMENTS}{_OWNER}/"
_TASK_PROTOCOLS = {
    "account": "media-buy",
    "collection": "governance",
    "content-standards": "governance",
    "property": "governance",
}


class Summary(msgspec.Struct, omit_defaults=True):
    task_id: str
    task_type: str
    protocol: str
    status: str
    created_at: str
    updated_at: str
    has_webhook: bool
    owner: str
    account_id: str | None
    weight: int | None = None
    """What it counts as against its caller's cap. The first release stored none."""
    message: str | None = None
    progress: Json | None = None
    error: Json | None = None
    completed_at: str | None = None

    @property
    def is_open(self) -> bool:
        return self.status in OPEN_STATUSES

    def shown(self) -> Json:
        """What the buyer sees of it."""
        fields = msgspec.to_builtins(self)
        return {name: value for name, value in fields.items() if name not in _PRIVATE}


class Details(msgspec.Struct, omit_defaults=True):
    call: Snapshot
    push: Json | None
    state: Any = None
    account: Any = None
    """The resolved account, if it is plain JSON. Any other is resolved again."""


class Begun(msgspec.Struct):
    since: float
    may_act_until: float
    """Before this, finding no effect proves nothing: the function may be slow, and not dead."""
    approved: bool = False
    """Whether the function was the tool's `approve`, which any worker can run again."""


def task_documents(transaction: Transaction) -> Documents:
    return Documents(_OWNER, lambda: transaction)


def stored_tasks(agent: Agent) -> Documents:
    """The same documents outside a transaction: each read is fresh, each write lands at once."""
    return Documents(_OWNER, lambda: begin(agent), at_once=True)


async def open_task(call: Call, message: str | None, task_id: str | None, state: Any) -> Json:
    if not call.contract.can_hand_off:
        raise RuntimeError(f"AdCP {call.version} does not let {call.tool.name} hand work off")
    if call.transaction.opens_task:
        raise RuntimeError("ctx.submit() was already called, and a call has one task")
    documents = task_documents(call.transaction)
    if task_id is None:
        task_id = new_id("task")
    elif taken := await load_summary(documents, task_id):
        # A conformance run names its tasks, and must be able to run twice.
        if taken.owner != call.principal or not call.transaction.sandbox:
            raise ValueError(f"There is already a task {task_id!r}: give another id, or none")
        await documents.delete(RESULTS, task_id)
        await documents.delete(BEGUN, task_id)

    snapshot = snapshot_of(call)
    opened = now()
    summary = Summary(
        task_id=task_id,
        task_type=call.tool.name,
        protocol=_TASK_PROTOCOLS.get(call.contract.protocol, call.contract.protocol),
        status="submitted",
        created_at=opened,
        updated_at=opened,
        has_webhook=bool(call.push or snapshot.request.get("push_notification_config")),
        owner=call.principal,
        account_id=call.account_id,
        weight=2 ** (len(call.text) // _BYTES_A_TASK).bit_length(),
        message=message,
    )
    await save_summary(documents, summary)
    details = Details(snapshot, call.push, state, _if_plain_json(call.account))
    await documents.put(DETAILS, task_id, details)
    call.transaction.opens_task = True
    note = {} if message is None else {"message": message}
    return {"status": "submitted", "task_id": task_id, **note}


def _if_plain_json(value: Any) -> Any:
    try:
        copy = json.decode(json.encode(value))
    except (TypeError, ValueError, RecursionError):
        return None
    return copy if type(copy) is type(value) and copy == value else None


async def names_no_task(call: Call, reply: Json) -> bool:
    """Whether the reply hands the buyer a task that it could not poll."""
    if not call.contract.can_hand_off or call.tool.seller_keeps_tasks:
        return False
    if reply.get("status") != "submitted" or "task_id" not in reply:
        return False
    summary = await load_summary(task_documents(call.transaction), reply["task_id"])
    return summary is None or summary.owner != call.principal


def discard_all_but_the_task(transaction: Transaction) -> None:
    """The buyer is about to be given its id."""
    kept = {key: write for key, write in transaction.writes.items() if key.startswith(_KEYS)}
    results = f"{_KEYS}{RESULTS}/"
    rejected = {key.removeprefix(results) for key in kept if key.startswith(results) and kept[key]}
    transaction.writes = {k: v for k, v in kept.items() if k.rpartition("/")[2] not in rejected}


def discard_the_task(transaction: Transaction) -> None:
    transaction.writes = {k: v for k, v in transaction.writes.items() if not k.startswith(_KEYS)}


async def save_summary(documents: Documents, summary: Summary, ttl: float | None = None) -> None:
    index = {name: getattr(summary, name) for name in ("owner", "account_id", "status")}
    task_id, owner = summary.task_id, summary.owner
    listing: Listing = {
        "scopes": [scope_of(owner), scope_of(owner, summary.account_id)],
        "facets": {name: getattr(summary, name) for name in FACETS}
        | {"weight": str(summary.weight or 1)},
        "sort": {
            name: f"{getattr(summary, name)} {task_id}" for name in ("created_at", "updated_at")
        },
    }
    await documents.put(SUMMARIES, task_id, summary, index=index, ttl=ttl, listing=listing)


async def save_ended(documents: Documents, summary: Summary, result: Json, ttl: float) -> None:
    """The rest of a task outlives its summary, so that whoever finds that finds them too."""
    task_id, longer = summary.task_id, longest(ttl) + 60
    await save_summary(documents, summary, ttl)
    await documents.put(RESULTS, task_id, result, ttl=longer)
    await documents.put(DETAILS, task_id, await documents.get(DETAILS, task_id), ttl=longer)


async def list_earlier_tasks(documents: Documents, owner: str, ttl: float) -> None:
    """Migrates the tasks that were stored without a listing. An ended one starts `ttl` anew."""

    async def save(batch: Documents, stored: Json) -> None:
        if (summary := as_summary(stored)).is_open:
            await save_summary(batch, summary)
        else:
            await save_ended(batch, summary, await batch.get(RESULTS, summary.task_id), ttl)

    await documents.backfill(SUMMARIES, save, where={"owner": owner})


def scope_of(owner: str, account_id: str | None = None) -> str:
    return key_of(owner) if account_id is None else key_of(owner, account_id)


def as_summary(document: Json) -> Summary:
    return msgspec.convert(document, Summary)


async def load_summary(documents: Documents, task_id: str) -> Summary | None:
    document = await documents.get(SUMMARIES, task_id)
    return as_summary(document) if document else None


async def load_details(documents: Documents, task_id: str) -> Details:
    return msgspec.convert(await documents.get(DETAILS, task_id), Details)


async def load_begun(documents: Documents, task_id: str, call_seconds: float) -> Begun | None:
    stored = await documents.get(BEGUN, task_id)
    return as_begun(stored, call_seconds) if stored else None


def as_begun(stored: Json | str, call_seconds: float) -> Begun:
    if isinstance(stored, str):  # The first release stored when it began, and not when it failed.
        since = datetime.fromisoformat(stored).timestamp()
        return Begun(since, since + 2 * call_seconds)
    return msgspec.convert(stored, Begun)


def hold_key(task_id: str) -> str:
    return hold_on(f"{_KEYS}{SUMMARIES}/{key_part(task_id)}")
