"""What the history keeps of a call.

    calls/made/POSITION    a mutation that took effect. It is one more write in that call's commit
    calls/other/POSITION   a failure, a refusal or a replay

Each kind is bounded on its own, so no number of the second can push out one of the first.
"""

import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import msgspec

from adcp_http import json
from adcp_http.core.call import Call, HttpInfo
from adcp_http.core.options import CoreOptions
from adcp_http.json import Json
from adcp_http.store import Put
from adcp_http.store.timelines import position_at, time_of

MADE, OTHER = "calls/made/", "calls/other/"
SUCCESSES = frozenset({"completed", "submitted", "replayed"})

KEY_PREFIX = 8
"""AdCP lets no more of an idempotency key be logged."""
MOST_IDS = 20
"""Of each kind, in one record."""
_LONGEST_NAME, _LONGEST_MESSAGE, _MOST_ISSUES = 255, 400, 4
_SHORTEST_SECRET = 5

_ID_IN_LIST = {
    "accounts": "account_id",
    "affected_packages": "package_id",
    "audiences": "audience_id",
    "catalogs": "catalog_id",
    "creatives": "creative_id",
    "event_sources": "event_source_id",
    "packages": "package_id",
    "plans": "plan_id",
    "proposals": "proposal_id",
}
_IDS = frozenset({
    *_ID_IN_LIST.values(), "list_id", "media_buy_id", "rights_id", "standards_id", "task_id",
})  # fmt: skip
_SECRET_OR_PERSONAL = frozenset({
    "add", "auth_token", "credentials", "governance_context", "idempotency_key", "identity",
    "remove", "token", "user_match",
})  # fmt: skip


class Entry(msgspec.Struct, array_like=True, gc=False):
    """As it is stored: by position, so a new field goes last and has a default."""

    caller: str
    outcome: str
    """"completed", "submitted", "replayed", "cancelled", or an error's code."""
    tool: str | None = None
    """Or the JSON-RPC method. None if the request was refused unread."""
    ip: str | None = None
    request_id: str | None = None
    account: str | None = None
    key: str | None = None
    """How its idempotency key begins."""
    ids: dict[str, list[str]] = {}
    """What it made or named, such as `{"media_buy_id": ["mb_1"]}`."""
    message: str | None = None
    field: str | None = None
    issues: tuple[str, ...] = ()
    """What else was wrong with it."""
    cause: str | None = None
    """The class of an exception that the caller was not told of. The log has the rest."""
    status: int | None = None
    """The HTTP status of a refusal."""
    verified: bool = True
    """False if the request named a key of this caller's, but its signature failed."""
    times: int = 1
    """Above 1 in a flood, when it stands for a minute's calls of its kind."""


class CallRecord(Entry, array_like=False, kw_only=True):
    at: datetime
    failed: bool


_read_entry = msgspec.json.Decoder(Entry).decode


def read_record(position: str, stored: bytes) -> CallRecord:
    entry, at = _read_entry(stored), datetime.fromtimestamp(time_of(position), UTC)
    return CallRecord(**msgspec.structs.asdict(entry), at=at, failed=entry.outcome not in SUCCESSES)


def storing(key: str, entry: Entry, options: CoreOptions) -> Put:
    return Put(key, json.encode(entry), options.history_days * 86_400)


def recording(call: Call, body: bytes) -> list[Put]:
    """For the commit that makes a call's effect, so that no crash can part the two."""
    if not (call.tool.mutating and call.principal and call.options.history_days):
        return []
    call.recorded = True
    reply = json.decode(body)
    entry = entry_of(call, "submitted" if reply.get("status") == "submitted" else "completed")
    _add_ids(entry.ids, reply)
    if call.task_id:
        entry.ids["task_id"] = [call.task_id]
    return [storing(MADE + position_at(time.time()), entry, call.options)]


def entry_of(call: Call, outcome: str) -> Entry:
    entry = entry_of_request(call.principal, outcome, call.tool.name, call.arguments, call.http)
    entry.account = call.account_id or entry.account
    return entry


def entry_of_request(
    caller: str, outcome: str, tool: str | None, arguments: Any, http: HttpInfo | None
) -> Entry:
    """`arguments` may be anything: a request that fails has not been validated."""
    entry = Entry(caller, outcome, tool)
    if http is not None:
        entry.ip, entry.request_id = http.ip, http.request_id
    if type(arguments) is dict:
        if type(key := arguments.get("idempotency_key")) is str:
            entry.key = key[:KEY_PREFIX]
        if type(account := arguments.get("account")) is dict:
            entry.account = _name(account.get("account_id"))
        if buy := _name(arguments.get("media_buy_id")):
            entry.ids["media_buy_id"] = [buy]
        elif type(buys := arguments.get("media_buy_ids")) is list:
            entry.ids["media_buy_id"] = [*filter(None, map(_name, buys[:MOST_IDS]))]
    return entry


def add_reply(entry: Entry, call: Call, reply: Json) -> None:
    if entry.outcome in SUCCESSES:
        _add_ids(entry.ids, reply)
        return
    errors = reply.get("errors") or [{"message": reply.get("error_detail")}]
    first = errors[0]
    others = [*(first.get("issues") or ()), *errors[1:]]
    texts = [str(each.get("message") or "") for each in (first, *others) if type(each) is dict]
    # Our own refusals quote no value. A handler's may.
    secrets = () if call.refusal is not None else _secrets_in(call.arguments)
    message, *issues = _without(secrets, texts[: _MOST_ISSUES + 2])
    entry.message, entry.field = shortened(message), _name(first.get("field"))
    entry.issues = tuple(shortened(each) for each in issues if not message.startswith(each))
    entry.cause = type(call.exception).__name__ if call.exception else None


def shortened(message: str) -> str:
    return message if len(message) <= _LONGEST_MESSAGE else message[: _LONGEST_MESSAGE - 1] + "…"


def _name(value: Any) -> str | None:
    return value[:_LONGEST_NAME] if type(value) is str else None


def _add_ids(ids: dict[str, list[str]], reply: Json) -> None:
    for name, value in reply.items():
        if name in _IDS and type(value) is str:
            ids[name] = [value[:_LONGEST_NAME]]
        elif name in _ID_IN_LIST and type(value) is list:
            kind = _ID_IN_LIST[name]
            members = [each.get(kind) for each in value[:MOST_IDS] if type(each) is dict]
            if found := [id[:_LONGEST_NAME] for id in members if type(id) is str]:
                ids[kind] = found
        elif name in ("media_buy", "list") and type(value) is dict:
            _add_ids(ids, value)


def _secrets_in(request: Any) -> Iterator[str]:
    pending = [(request, False)]
    while pending:
        value, inside = pending.pop()
        if type(value) is dict:
            pending += [(v, inside or name in _SECRET_OR_PERSONAL) for name, v in value.items()]
        elif type(value) is list:
            pending += [(member, inside) for member in value]
        elif inside and type(value) is str and len(value) >= _SHORTEST_SECRET:
            yield value


def _without(secrets: Iterator[str] | tuple[()], texts: list[str]) -> list[str]:
    # Cut late enough that a secret which begins in the part that is kept is still found whole.
    texts = [text[: 10 * _LONGEST_MESSAGE] for text in texts]
    joined = "\n".join(texts)
    for secret in sorted({each for each in secrets if each in joined}, key=len, reverse=True):
        texts = [text.replace(secret, "***") for text in texts]
    return texts
