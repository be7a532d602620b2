"""One attempt at one webhook: claim it, send it, and record what came of it."""

import logging
import random
import re
import time
from datetime import UTC, datetime
from typing import Literal, NamedTuple

import msgspec

from adcp_http import jsontext
from adcp_http.outbound.client import OutboundClient, Reply, Unreachable
from adcp_http.store import Check, Conflict, Delete, Operation, Put, Store
from adcp_http.webhooks.keyset import KeySet
from adcp_http.webhooks.modes import headers_for
from adcp_http.webhooks.options import WebhookOptions
from adcp_http.webhooks.outbox import DEAD, LETTERS, Letter, Progress, Slot, forgetting, keeping

logger = logging.getLogger(__name__)

Outcome = Literal["delivered", "retrying", "dead"]

LEASE_MARGIN_SECONDS = 5
MAX_WAIT_SECONDS = 3600
_SIGNATURE_REFUSED = re.compile(r'error="?(webhook_\w{1,64})', re.ASCII)


class Failure(NamedTuple):
    reason: str
    final: bool = False
    retry_after: float = 0


class Courier:
    def __init__(self, store: Store, options: WebhookOptions, keys: KeySet) -> None:
        self._store = store
        self._options = options
        self._keys = keys
        self._client = OutboundClient(options)

    async def attempt(self, slot: Slot, stored: bytes) -> Outcome | None:
        """Returns None if another worker has the webhook."""
        now = time.time()
        before = msgspec.json.decode(stored, type=Progress)
        first_attempt = before.first_attempt or now
        progress = Progress(before.attempts + 1, first_attempt)
        lease = slot.at(now + self._options.outbound_timeout_seconds + LEASE_MARGIN_SECONDS)
        claimed = jsontext.encode(progress)
        try:
            await self._leave(slot, stored, Put(lease.key, claimed))
            [text] = await self._store.get(LETTERS + slot.id)
            if text is None:
                await self._leave(lease, claimed)
                return None
            letter = msgspec.json.decode(text, type=Letter)
            horizon = first_attempt + self._options.webhook_retry_horizon_seconds
            failure = await self._send(letter) if now < horizon else Failure("out of time", True)
            outcome, writes = self._settle(lease, letter, progress, failure, horizon)
            await self._leave(lease, claimed, *writes)
        except Conflict:
            return None
        return outcome

    async def _leave(self, slot: Slot, stored: bytes, *writes: Operation) -> None:
        # Losing such a commit only means one more attempt, so it need not wait for the disk.
        operations = [Check(slot.key, stored), Delete(slot.key), *writes]
        await self._store.commit(operations, durable=False)

    async def _send(self, letter: Letter) -> Failure | None:
        body = letter.body.encode()
        key = await self._keys.current()
        try:
            reply = await self._client.post(letter.url, headers_for(letter, body, key), body)
        except Unreachable as error:
            return Failure(str(error))
        except ValueError as error:
            return Failure(f"not sent: {error}", final=True)
        return _failure_in(reply)

    def _settle(
        self, slot: Slot, letter: Letter, progress: Progress, failure: Failure | None, end: float
    ) -> tuple[Outcome, list[Operation]]:
        if failure is None:
            return "delivered", forgetting(slot.id, letter)
        wait = self._options.webhook_first_retry_seconds * 2 ** min(progress.attempts - 1, 40)
        wait = min(wait, MAX_WAIT_SECONDS) * random.uniform(0.75, 1)
        due = time.time() + max(wait, min(failure.retry_after, MAX_WAIT_SECONDS))
        about = (slot.id, letter.receiver, failure.reason)
        if not failure.final and due < end:
            logger.info("Webhook %s to %s failed and will be retried: %s", *about)
            return "retrying", [Put(slot.at(due).key, jsontext.encode(progress))]
        logger.warning("Webhook %s to %s is now a dead letter: %s", *about)
        kept = self._options.webhook_dead_letter_seconds
        return "dead", [
            Put(DEAD + slot.id, _obituary(slot.id, letter, progress, failure), kept),
            *keeping(slot.id, letter, kept),
        ]


def _failure_in(reply: Reply) -> Failure | None:
    if 200 <= reply.status < 300:
        return None
    reason = f"HTTP {reply.status}"
    refusal = _SIGNATURE_REFUSED.search(reply.headers.get("www-authenticate", ""))
    if reply.status == 401 and refusal:
        return Failure(f"{reason} {refusal[1]}", final=True)
    asked = reply.headers.get("retry-after", "")
    return Failure(reason, reply.status == 409, float(asked) if asked.isdecimal() else 0)


def _obituary(id: str, letter: Letter, progress: Progress, failure: Failure) -> bytes:
    return jsontext.encode(
        {
            "id": id,
            "owner": letter.owner,
            "receiver": letter.receiver,
            "task_id": jsontext.decode(letter.body).get("task_id"),
            "attempts": progress.attempts,
            "first_attempt_at": datetime.fromtimestamp(progress.first_attempt or 0, UTC),
            "failed_at": datetime.now(UTC),
            "error": failure.reason,
        }
    )
