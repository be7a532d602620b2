"""All that the framework holds for one caller: to show it, and to remove it."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import suppress
from urllib.parse import unquote

import msgspec

from adcp_http import json
from adcp_http.concurrency import pauses
from adcp_http.core.call import begin, without_secrets
from adcp_http.core.caps import near_cap_key
from adcp_http.core.documents.collections import private
from adcp_http.core.documents.records import DOCUMENTS, read_record
from adcp_http.core.idempotency.claims import CLAIMS, LEASES, Claim, read_claim
from adcp_http.core.tasks import records as tasks
from adcp_http.history.calls import Calls
from adcp_http.json import Json
from adcp_http.runtime import Runtime
from adcp_http.store import Check, Conflict, Delete, delete_all, key_of, scan_all
from adcp_http.transports.mcp.sessions.records import SessionRecords
from adcp_http.transports.options import TransportOptions
from adcp_http.webhooks import outbox


class Holdings:
    def __init__(self, runtime: Runtime, principal: str) -> None:
        self._runtime = runtime
        self._store = runtime.store
        self._principal = principal
        self._owner = f"{private(principal)}/"
        self._a2a = key_of("a2a", principal, "")
        self._tasks = tasks.stored_tasks(runtime)
        self._calls = Calls(runtime.store, runtime.history)

    async def exist(self) -> bool:
        for prefix in DOCUMENTS + self._owner, self._a2a:
            if await self._store.scan(prefix, limit=1):
                return True
        if await self._tasks.list(tasks.SUMMARIES, where={"owner": self._principal}, limit=1):
            return True
        if await self._claims() or await outbox.count_webhooks(self._store, self._principal):
            return True
        return bool(await self._calls.search(caller=self._principal, limit=1))

    async def obstacles(self) -> list[str]:
        where = {"owner": self._principal, "status": tasks.OPEN_STATUSES}
        found = [
            f"Task {task['task_id']} ({task['task_type']}) is open: approve or reject it"
            async for task in self._tasks.each(tasks.SUMMARIES, where=where)
        ]
        for id, claim in (await self._claims()).items():
            found.append(f"The outcome of call {id} ({claim.call.tool}) is unknown: settle it")
        return found

    async def wait_for_running_calls(self) -> None:
        """A lease does not say whose call it is, so this waits for all that are running now."""
        running = {key: value async for key, value in scan_all(self._store, LEASES)}
        give_up_at = time.monotonic() + self._runtime.options.call_timeout_seconds
        waits = pauses(0.01, 0.5)
        while running and time.monotonic() < give_up_at:
            await asyncio.sleep(next(waits))
            now = zip(running.items(), await self._store.get(*running), strict=True)
            running = {key: value for (key, value), current in now if current == value}

    async def export(self) -> Json:
        documents: defaultdict[str, Json] = defaultdict(dict)
        async for key, stored in scan_all(self._store, DOCUMENTS + self._owner):
            record = read_record(stored)
            documents[unquote(key.split("/")[2])][record.id] = without_secrets(
                json.decode(record.value)
            )
        return {
            "documents": dict(documents),
            "tasks": [await self._shown_task(summary) async for summary in self._summaries()],
            "a2a_tasks": [
                without_secrets(json.decode(stored))
                async for _, stored in scan_all(self._store, self._a2a)
            ],
            "unknown_outcomes": [
                {"id": id, "tool": claim.call.tool, "request": claim.call.shown_request}
                for id, claim in (await self._claims()).items()
            ],
            "calls": [
                msgspec.to_builtins(call) async for call in self._calls.each(caller=self._principal)
            ],
            "webhooks": [
                {
                    "id": id,
                    "receiver": delivery.receiver,
                    "payload": without_secrets(json.decode(delivery.body)),
                }
                async for _, _, id, delivery in self._webhooks()
            ],
        }

    async def erase(self) -> dict[str, int]:
        """Gives how many it removed of each kind. If it is cut short, it can be run again."""
        store, owner, a2a = self._store, self._owner, self._a2a
        counts = {"webhooks": await self._erase_webhooks(), "tasks": await self._erase_tasks()}
        counts["sessions"] = await self._erase_sessions()
        for collection in owner, a2a:
            for kind in "idx/", "count/", "backfill/", "backfill/idx/", f"backfill/{DOCUMENTS}":
                await delete_all(store, kind + collection)
        counts["a2a_tasks"] = await delete_all(store, a2a)
        counts["documents"] = await delete_all(store, DOCUMENTS + owner)
        counts["calls"] = await self._calls.erase(self._principal)
        await store.commit([Delete(near_cap_key(self._principal))])
        return counts

    async def _claims(self) -> dict[str, Claim]:
        claims = ((key, read_claim(stored)) async for key, stored in scan_all(self._store, CLAIMS))
        return {
            key.removeprefix(CLAIMS): claim
            async for key, claim in claims
            if claim.call.principal == self._principal
        }

    async def _summaries(self) -> AsyncIterator[tasks.Summary]:
        async for stored in self._tasks.each(tasks.SUMMARIES, where={"owner": self._principal}):
            yield tasks.as_summary(stored)

    async def _shown_task(self, summary: tasks.Summary) -> Json:
        """Without the state that the handler kept, which is never shown to the buyer."""
        details = await self._tasks.get(tasks.DETAILS, summary.task_id)
        return summary.shown() | {
            "account_id": summary.account_id,
            "request": details and msgspec.convert(details, tasks.Details).call.shown_request,
            "result": without_secrets(await self._tasks.get(tasks.RESULTS, summary.task_id)),
        }

    async def _erase_tasks(self) -> int:
        erased, where = 0, {"owner": self._principal}
        while page := await self._tasks.list(tasks.SUMMARIES, where=where):
            async with begin(self._runtime) as transaction:
                documents = tasks.task_documents(transaction)
                for id in page.ids:
                    for collection in tasks.SUMMARIES, tasks.DETAILS, tasks.RESULTS, tasks.BEGUN:
                        await documents.delete(collection, id)
                await transaction.commit()
            erased += len(page)
        return erased

    async def _webhooks(self) -> AsyncIterator[tuple[str, bytes, str, outbox.Delivery]]:
        """Queued ones and dead ones, each after the key and value that say which it is."""
        for prefix in outbox.due_of(self._principal), outbox.DEAD:
            async for key, value in scan_all(self._store, prefix):
                if (
                    prefix == outbox.DEAD
                    and outbox.read_dead_letter(value).owner != self._principal
                ):
                    continue
                id = key.rpartition("/")[2]
                [stored] = await self._store.get(outbox.DELIVERIES + id)
                if stored is not None:
                    yield key, value, id, outbox.read_delivery(stored)

    async def _erase_webhooks(self) -> int:
        erased = 0
        while found := [each async for each in self._webhooks()]:
            for key, value, id, delivery in found:
                with suppress(Conflict):  # A sender has moved it, and the next round finds it.
                    removal = [Check(key, value), Delete(key), *outbox.forgetting(id, delivery)]
                    await self._store.commit(removal)
                    erased += 1
        return erased

    async def _erase_sessions(self) -> int:
        options = self._runtime.options
        sessions = SessionRecords(
            self._runtime, options if isinstance(options, TransportOptions) else TransportOptions()
        )
        ids = [id async for id in sessions.owned_by(self._principal)]
        for id in ids:
            await sessions.delete(id)
        return len(ids)
