"""One attempt at a webhook: signing it, sending it, and what its answer means."""

import asyncio
import hmac
import logging
import random
import re
import time
from datetime import UTC, datetime
from importlib import import_module
from typing import TYPE_CHECKING, Literal, NamedTuple

import msgspec

from adcp_http import json
from adcp_http.json import Json
from adcp_http.outbound.guard import Unreachable
from adcp_http.signing import Key, sign_request
from adcp_http.signing.message import WEBHOOK_TAG
from adcp_http.store import Check, Conflict, Delete, Operation, Put, Store
from adcp_http.webhooks.keyset import KeySet
from adcp_http.webhooks.options import WebhookOptions
from adcp_http.webhooks.outbox import (
    DEAD,
    DELIVERIES,
    DeadLetter,
    Delivery,
    Progress,
    Slot,
    forgetting,
    keeping,
    read_delivery,
)

if TYPE_CHECKING:
    from adcp_http.outbound.client import OutboundClient, Reply

log = logging.getLogger(__name__)

Outcome = Literal["delivered", "retrying", "dead"]

MIN_HMAC_SECRET_LENGTH = 32
LEASE_MARGIN_SECONDS = 5
MAX_WAIT_SECONDS = 3600
_SCHEMES = {"bearer": "Bearer", "hmac-sha256": "HMAC-SHA256"}
_SIGNATURE_REFUSED = re.compile(r'error="?(webhook_\w{1,64})', re.ASCII)


def legacy_mode(authentication: Json) -> tuple[str, str]:
    """The scheme and its secret. Raises ValueError with a message for the buyer."""
    schemes, secret = authentication.get("schemes"), authentication.get("credentials")
    named = schemes[0] if isinstance(schemes, list) and schemes else None
    scheme = _SCHEMES.get(str(named).lower())
    if scheme is None:
        raise ValueError('authentication.schemes must be ["Bearer"] or ["HMAC-SHA256"]')
    if not isinstance(secret, str) or not secret.strip():
        raise ValueError("authentication.credentials is missing")
    if scheme == "Bearer" and not (secret.isascii() and secret.strip().isprintable()):
        raise ValueError("authentication.credentials must be printable ASCII to go in a header")
    if scheme == "HMAC-SHA256" and len(secret) < MIN_HMAC_SECRET_LENGTH:
        problem = f"authentication.credentials needs {MIN_HMAC_SECRET_LENGTH} characters or more"
        raise ValueError(problem)
    return scheme, secret


def headers_for(delivery: Delivery, body: bytes, key: Key) -> dict[str, str]:
    """The headers of one attempt, fresh each time."""
    headers = dict(delivery.headers)
    if "content-type" not in map(str.lower, headers):
        headers["Content-Type"] = "application/json"
    if not all(value.isascii() and value.isprintable() for value in headers.values()):
        raise ValueError("a header is not printable ASCII")
    if delivery.authentication is None:
        return sign_request("POST", delivery.url, headers, body, key, tag=WEBHOOK_TAG)
    scheme, secret = legacy_mode(delivery.authentication)
    if scheme == "Bearer":
        return headers | {"Authorization": f"Bearer {secret.strip()}"}
    timestamp = str(int(time.time()))
    digest = hmac.digest(secret.encode(), f"{timestamp}.".encode() + body, "sha256")
    return headers | {"X-ADCP-Timestamp": timestamp, "X-ADCP-Signature": f"sha256={digest.hex()}"}


class Failure(NamedTuple):
    reason: str
    final: bool = False
    retry_after: float = 0


class WebhookSender:
    """Makes one attempt: claims a webhook, sends it, and records how it fared."""

    def __init__(self, store: Store, options: WebhookOptions, keys: KeySet) -> None:
        self._store = store
        self._options = options
        self._keys = keys
        self._client: OutboundClient | None = None

    async def attempt(self, slot: Slot, stored: bytes) -> Outcome | None:
        """Returns None if another worker has the webhook."""
        now = time.time()
        before = msgspec.json.decode(stored, type=Progress)
        first_attempt = before.first_attempt or now
        progress = Progress(before.attempts + 1, first_attempt)
        lease = slot.at(now + self._options.outbound_timeout_seconds + LEASE_MARGIN_SECONDS)
        claimed = json.encode(progress)
        try:
            await self._replace(slot, stored, Put(lease.key, claimed))
            [text] = await self._store.get(DELIVERIES + slot.id)
            if text is None:
                await self._replace(lease, claimed)
                return None
            delivery = read_delivery(text)
            horizon = first_attempt + self._options.webhook_retry_horizon_seconds
            failure = await self._send(delivery) if now < horizon else Failure("out of time", True)
            outcome, writes = self._settle(lease, delivery, progress, failure, horizon)
            await self._replace(lease, claimed, *writes)
        except Conflict:
            return None
        return outcome

    async def _replace(self, slot: Slot, stored: bytes, *writes: Operation) -> None:
        # Losing such a commit only means one more attempt, so it need not wait for the disk.
        operations = [Check(slot.key, stored), Delete(slot.key), *writes]
        await self._store.commit(operations, durable=False)

    async def post(self, delivery: Delivery, *, read: bool = False) -> "Reply":
        """Signs and sends. Raises `Unreachable`, or ValueError for what can never be sent."""
        if self._client is None:
            # The HTTP client is slow to import, and calls are being served meanwhile.
            module = await asyncio.to_thread(import_module, "adcp_http.outbound.client")
            self._client = self._client or module.OutboundClient(self._options)
        body = delivery.body.encode()
        headers = headers_for(delivery, body, await self._keys.current())
        return await self._client.post(delivery.url, headers, body, read=read)

    async def _send(self, delivery: Delivery) -> Failure | None:
        try:
            reply = await self.post(delivery)
        except Unreachable as error:
            return Failure(str(error))
        except ValueError as error:
            return Failure(f"not sent: {error}", final=True)
        return _failure_in(reply)

    def _settle(
        self,
        slot: Slot,
        delivery: Delivery,
        progress: Progress,
        failure: Failure | None,
        end: float,
    ) -> tuple[Outcome, list[Operation]]:
        if failure is None:
            return "delivered", forgetting(slot.id, delivery)
        wait = self._options.webhook_first_retry_seconds * 2 ** min(progress.attempts - 1, 40)
        wait = min(wait, MAX_WAIT_SECONDS) * random.uniform(0.75, 1)
        due = time.time() + max(wait, min(failure.retry_after, MAX_WAIT_SECONDS))
        about = (slot.id, delivery.receiver, failure.reason)
        if not failure.final and due < end:
            log.info("Webhook %s to %s failed and will be retried: %s", *about)
            return "retrying", [Put(slot.at(due).key, json.encode(progress))]
        log.warning("Webhook %s to %s is now a dead letter: %s", *about)
        kept = self._options.webhook_dead_letter_seconds
        return "dead", [
            Put(
                DEAD + slot.id,
                json.encode(_dead_letter(slot.id, delivery, progress, failure)),
                kept,
            ),
            *keeping(slot.id, delivery, kept),
        ]


def _failure_in(reply: "Reply") -> Failure | None:
    if 200 <= reply.status < 300:
        return None
    reason = f"HTTP {reply.status}"
    refusal = _SIGNATURE_REFUSED.search(reply.headers.get("www-authenticate", ""))
    if reply.status == 401 and refusal:
        return Failure(f"{reason} {refusal[1]}", final=True)
    asked = reply.headers.get("retry-after", "")
    return Failure(reason, reply.status == 409, float(asked) if asked.isdecimal() else 0)


def _dead_letter(id: str, delivery: Delivery, progress: Progress, failure: Failure) -> DeadLetter:
    return DeadLetter(
        id,
        delivery.owner,
        delivery.receiver,
        task_id=json.decode(delivery.body).get("task_id"),
        attempts=progress.attempts,
        first_attempt_at=datetime.fromtimestamp(progress.first_attempt or 0, UTC),
        failed_at=datetime.now(UTC),
        error=failure.reason,
    )
