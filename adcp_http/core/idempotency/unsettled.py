"""`server.unsettled`: calls whose outcome is unknown, and how an operator settles them."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from adcp_http import json
from adcp_http.actions import recording
from adcp_http.core.call import Agent, Call
from adcp_http.core.caps import Usage
from adcp_http.core.documents.transaction import Write
from adcp_http.core.errors import AdcpError
from adcp_http.core.idempotency.claims import CLAIMS, LEASES, Claim, KeySlot, read_claim
from adcp_http.core.replies import build_response
from adcp_http.core.tasks.records import discard_all_but_the_task, discard_the_task, names_no_task
from adcp_http.core.turns import names_in, ready_to_run
from adcp_http.json import Json
from adcp_http.store import Conflict, Store, key_of, scan_pages
from adcp_http.webhooks.outbox import DELIVERIES, read_delivery


@dataclass(frozen=True)
class UnknownOutcome:
    id: str
    tool: str
    principal: str
    account_id: str | None
    downstream_key: str | None
    started_at: datetime
    reason: str
    request: Json
    reply: Json | None
    """The valid reply that the handler produced, if it got that far."""
    writes: list[str]
    """The documents and webhooks that it wrote, kept with the claim and not yet stored."""


async def unattended_claims(store: Store) -> AsyncIterator[tuple[str, Claim]]:
    """Those that no worker is running."""
    async for rows in scan_pages(store, CLAIMS):
        for each in await _unattended(store, [key.removeprefix(CLAIMS) for key, _ in rows]):
            yield each


async def _unattended(store: Store, ids: list[str]) -> list[tuple[str, Claim]]:
    """A claim and its lease are read at one instant, so a call that has just ended is not one."""
    stored = await store.get(*(kind + id for id in ids for kind in (CLAIMS, LEASES)))
    found = zip(ids, stored[::2], stored[1::2], strict=True)
    return [(id, read_claim(claim)) for id, claim, lease in found if claim and lease is None]


class Unsettled:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._store = agent.store

    async def list(self) -> list[UnknownOutcome]:
        """Oldest first. Calls that a worker is still running are not among them."""
        found = [_describe(id, claim) async for id, claim in unattended_claims(self._store)]
        return sorted(found, key=lambda outcome: outcome.started_at)

    async def get(self, id: str) -> UnknownOutcome | None:
        found = await _unattended(self._store, [key_of(id)])
        return _describe(*found[0]) if found else None

    async def accept(self, id: str, reply: Any = None, *, keep_writes: bool = True) -> None:
        """The call took effect: stores its writes and answers retries with its reply, or this one.

        The writes replace those documents as they are now.
        """
        async with self._taken(id) as (call, slot, claim):
            if reply is not None:
                body = _body_of(call, reply)
            elif claim.reply is not None:
                body = claim.reply.encode()
            else:
                raise ValueError(f"Call {id} produced no reply: give the one that the buyer gets")
            call.transaction.writes.update(claim.writes)
            answer = json.decode(body)
            if not keep_writes:
                discard_all_but_the_task(call.transaction)
            if answer.get("status") != "submitted":
                # The buyer has its answer, and whoever approved the task would book again.
                discard_the_task(call.transaction)
            if await names_no_task(call, answer):
                raise ValueError(f"There is no task {answer['task_id']!r}: give another reply")
            async with ready_to_run(call, names_in(call), needs_thread=False):
                done = recording("unsettled.accept", id, **_about(call), kept_writes=keep_writes)
                await call.transaction.commit([*slot.finishing(body), *done])

    async def release(self, id: str) -> None:
        """The call had no effect: frees its key, so that a retry runs the handler again."""
        async with self._taken(id) as (call, slot, _):
            done = recording("unsettled.release", id, **_about(call))
            await self._store.commit([*slot.freeing(), *done])

    @asynccontextmanager
    async def _taken(self, id: str) -> AsyncIterator[tuple[Call, KeySlot, Claim]]:
        [stored] = await self._store.get(CLAIMS + key_of(id))
        if stored is None:
            raise LookupError(f"No call with an unknown outcome has the id {id!r}")
        claim = read_claim(stored)
        call = claim.call.restore(self._agent)
        slot = KeySlot(call, id, claim.fingerprint, Usage(call.principal, call.options))
        try:
            await self._store.commit(slot.taking_over(stored), durable=False)
        except Conflict:
            raise LookupError(f"A worker is running call {id}: wait for it to end") from None
        slot.keep()
        try:
            yield call, slot, claim
        except Conflict:
            raise LookupError(f"Call {id} has just ended or been settled: look again") from None
        finally:
            await call.transaction.end()
            await slot.lease.release()


def _body_of(call: Call, reply: Any) -> bytes:
    try:
        return build_response(call, reply).body
    except AdcpError:
        problem = "That reply is an error: release a call that had no effect, or give its result"
        raise ValueError(problem) from None


def _about(call: Call) -> Json:
    return {"tool": call.tool.name, "caller": call.principal}


def _describe(id: str, claim: Claim) -> UnknownOutcome:
    call = claim.call
    return UnknownOutcome(
        id,
        call.tool,
        call.principal,
        call.account_id,
        call.downstream_key,
        datetime.fromtimestamp(claim.started_at, UTC),
        claim.reason,
        call.shown_request,
        None if claim.reply is None else json.decode(claim.reply),
        [_name_of(key, write) for key, write in claim.writes.items()],
    )


def _name_of(key: str, write: Write | None) -> str:
    if write and key.startswith(DELIVERIES):
        return f"a webhook to {read_delivery(write.value).receiver}"
    return key.split("/", 2)[2]
