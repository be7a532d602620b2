"""`server.webhooks`: what the core and the operator do with the outbox."""

import asyncio
import contextvars
import hashlib
import logging
import secrets
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter

import msgspec

from adcp_http import actions, json
from adcp_http.concurrency import is_running
from adcp_http.json import Json
from adcp_http.outbound.guard import Blocked, Unreachable, vet
from adcp_http.signing.declarations import is_before_3_2
from adcp_http.signing.message import WEBHOOK_TAG
from adcp_http.store import (
    Check,
    Conflict,
    Delete,
    Operation,
    Put,
    Store,
    StoreUnavailable,
    scan_all,
)
from adcp_http.webhooks.keyset import KeySet
from adcp_http.webhooks.options import WebhookOptions
from adcp_http.webhooks.outbox import (
    DEAD,
    DELIVERIES,
    DUE,
    Delivery,
    Progress,
    Slot,
    new_delivery,
    queueing,
    read_dead_letter,
    read_delivery,
)
from adcp_http.webhooks.scheduler import Scheduler
from adcp_http.webhooks.sender import WebhookSender, legacy_mode

log = logging.getLogger(__name__)

LAST_ATTEMPT_SECONDS = 1
"""How long a worker that is stopping goes on with the webhooks that are due."""


class Webhooks:
    def __init__(self, store: Store, options: WebhookOptions) -> None:
        self._store = store
        self._options = options
        self._keys = KeySet(store)
        self._sender = WebhookSender(store, options, self._keys)
        self._task: asyncio.Task[None] | None = None
        self._background = self._scheduler()

    def check(self, config: Json, *, registering: bool = True) -> None:
        """Raises ValueError, worded for the buyer, if nothing could ever be delivered."""
        text, authentication = config.get("url"), config.get("authentication")
        if not isinstance(text, str):
            raise ValueError("The webhook needs a url")
        try:
            url = vet(text, loopback_only=self._options.outbound_loopback_only)
        except Blocked as error:
            raise ValueError(f"The webhook URL cannot be used: {error}") from None
        if authentication is not None:
            scheme, _ = legacy_mode(authentication if isinstance(authentication, dict) else {})
            if registering:
                log.warning("A webhook to %s is registered in legacy %s mode", url.origin, scheme)

    async def challenge(self, subscriber: Json, about: Json) -> bool:
        """AdCP's proof of control: whether the subscriber's URL echoes a signed challenge."""
        delivery_auth = {"mode": "rfc9421"}
        if "authentication" in subscriber:
            mode, secret = legacy_mode(subscriber["authentication"])
            fingerprint = hashlib.sha256(secret.encode()).hexdigest()
            delivery_auth = {"mode": mode, "credential_fingerprint": fingerprint}
        value = secrets.token_urlsafe(32)
        payload = about | {
            "type": "webhook.challenge",
            "challenge": value,
            "subscriber_id": subscriber["subscriber_id"],
            "delivery_auth": delivery_auth,
            "event_types": sorted(subscriber["event_types"]),
        }
        # It is signed with our key whatever the mode, and never carries the credentials.
        _, delivery = new_delivery({"url": subscriber["url"]}, payload, "")
        try:
            reply = await self._sender.post(delivery, read=True)
        except (Unreachable, ValueError) as error:
            log.info("A challenge to %s failed: %s", delivery.receiver, error)
            return False
        with suppress(json.InvalidJson):
            echoes = ({"challenge": value}, {"token": value})
            if 200 <= reply.status < 300 and json.parse(reply.body, max_nesting=2) in echoes:
                return True
        log.info("%s did not echo a challenge: HTTP %d", delivery.receiver, reply.status)
        return False

    def capability(self, release: str) -> Json:
        """The `webhook_signing` block of `get_adcp_capabilities`."""
        block = {
            "supported": True,
            "profile": WEBHOOK_TAG,
            "algorithms": ["ed25519"],
            "legacy_hmac_fallback": True,
        }
        if not is_before_3_2(release):
            block["delivery_retry_horizon_seconds"] = self._options.webhook_retry_horizon_seconds
        return block

    def start(self) -> None:
        """Delivers in the background on the running loop, unless that is under way."""
        if not self._delivers_in_background():
            # An empty context, so that the request that happens to start this leaves no trace.
            self._background = self._scheduler()
            self._task = asyncio.create_task(
                self._background.run(), name="webhooks", context=contextvars.Context()
            )

    async def send_now(self, queued: Sequence[Operation]) -> None:
        """Where nothing delivers in the background, the process may be about to exit."""
        if self._delivers_in_background():
            return
        puts = {put.key: put.value for put in queued if isinstance(put, Put)}
        slots = [Slot.parse(key) for key in puts if key.startswith(DUE)]
        allowed = [slot for slot in slots if self._may_send(puts[DELIVERIES + slot.id])]
        try:
            await asyncio.gather(*(self._sender.attempt(slot, puts[slot.key]) for slot in allowed))
        except StoreUnavailable as error:
            log.warning("A webhook is waiting for the store: %s", error)

    async def drain(self) -> dict[str, int]:
        """Tries each due webhook once; counts them as `delivered`, `retrying` or `dead`."""
        return await self._scheduler().drain()

    async def dead_letters(self) -> list[Json]:
        """The webhooks that were given up, oldest first, without their bodies or secrets."""
        dead = [read_dead_letter(stored) async for _, stored in scan_all(self._store, DEAD)]
        return [msgspec.to_builtins(each) for each in sorted(dead, key=attrgetter("failed_at"))]

    async def retry(self, id: str, *, send_now: bool = True) -> bool:
        """Puts a dead letter back in the outbox. Returns False if there is none by that id."""
        if not (id.isascii() and id.isalnum() and len(id) < 100):
            return False
        dead, text = await self._store.get(DEAD + id, DELIVERIES + id)
        if dead is None or text is None:
            return False
        delivery = read_delivery(text)
        began = read_dead_letter(dead).first_attempt_at.timestamp()
        progress = Progress(first_attempt=began)
        if time.time() >= began + self._options.webhook_retry_horizon_seconds:
            delivery, progress = _as_new_event(delivery), Progress()
        queued = queueing(id, delivery, progress)
        done = actions.recording("webhooks.retry", id, caller=delivery.owner)
        try:
            await self._store.commit([Check(DEAD + id, dead), Delete(DEAD + id), *queued, *done])
        except Conflict:
            return False
        if send_now:
            await self.send_now(queued)
        return True

    async def jwks(self) -> Json:
        """The public keys that verify this agent's webhooks."""
        return await self._keys.published()

    async def rotate_key(self, *, compromised: bool = False) -> str:
        """Makes a new key and returns its id.

        It is published now and signs from a minute on; the old one stays published for a day.
        With `compromised`, every old key is withdrawn at once.
        """
        id = await self._keys.rotate(compromised=compromised)
        await actions.record(self._store, "webhooks.rotate_key", id, compromised=compromised)
        return id

    async def close(self) -> None:
        """Stops delivery. An attempt that is cut short is made again by the next worker."""
        task, self._task = self._task, None
        if not is_running(task):
            return
        try:
            with suppress(TimeoutError, StoreUnavailable):
                async with asyncio.timeout(LAST_ATTEMPT_SECONDS):
                    await self._background.drain()
        finally:
            task.cancel()
            await asyncio.wait([task])

    def _may_send(self, stored: bytes) -> bool:
        """A script may lack the settings of the worker that accepted the URL."""
        url = read_delivery(stored).url
        with suppress(Blocked):
            vet(url, loopback_only=self._options.outbound_loopback_only)
            return True
        return False

    def _delivers_in_background(self) -> bool:
        task = self._task
        return task is not None and not task.done() and task.get_loop().is_running()

    def _scheduler(self) -> Scheduler:
        return Scheduler(self._store, self._sender, self._options.webhook_receiver_concurrency)


def _as_new_event(delivery: Delivery) -> Delivery:
    """AdCP forbids using an idempotency key again once the declared horizon has passed."""
    payload = json.decode(delivery.body)
    if "idempotency_key" in payload:
        payload["idempotency_key"] = str(uuid.uuid4())
    return msgspec.structs.replace(delivery, body=json.encode(payload).decode())
