"""How webhooks lie in the store.

    webhooks/letter/ID                     what to send, which never changes
    webhooks/due/CALLER/RECEIVER/TIME/ID   when to send it, and how it has fared
    webhooks/dead/ID                       why it was given up
    webhooks/count/CALLER/EXPIRY           how many webhooks a caller has, dead ones included

A worker claims a webhook by moving its `due` key into the future. If the worker dies, the
webhook simply falls due again.
"""

import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from hashlib import sha256
from typing import Any, NamedTuple, Self

import msgspec

from adcp_http import json
from adcp_http.json import Json
from adcp_http.outbound.urls import BadUrl, parse_url
from adcp_http.store import Delete, Notify, Operation, Put, Store
from adcp_http.store.counters import count, expiry_after, read_counts

CHANNEL = "webhooks"
DELIVERIES = "webhooks/letter/"
DUE = "webhooks/due/"
DEAD = "webhooks/dead/"
_COUNT = "webhooks/count/"


class Delivery(msgspec.Struct, frozen=True):
    url: str
    owner: str
    body: str
    headers: dict[str, str]
    authentication: Json | None
    counted_until: int | None = None
    """The expiry under which it is in its caller's count, if it is."""

    @property
    def receiver(self) -> str:
        """The URL's origin. The rest may hold a secret, so only this is logged or shown."""
        with suppress(BadUrl):
            return parse_url(self.url).origin
        return "an invalid URL"


class Progress(msgspec.Struct, frozen=True):
    attempts: int = 0
    first_attempt: float | None = None


class DeadLetter(msgspec.Struct, frozen=True):
    """What the operator is shown of a webhook that was given up: no body, and no secret."""

    id: str
    owner: str
    receiver: str
    task_id: Any
    attempts: int
    first_attempt_at: datetime
    failed_at: datetime
    error: str


read_delivery = msgspec.json.Decoder(Delivery).decode
read_dead_letter = msgspec.json.Decoder(DeadLetter).decode


class Slot(NamedTuple):
    """A `due` key. Keys sort by caller, then receiver, then time."""

    caller: str
    receiver: str
    milliseconds: int
    id: str

    @classmethod
    def parse(cls, key: str) -> Self:
        caller, receiver, milliseconds, id = key.removeprefix(DUE).split("/")
        return cls(caller, receiver, int(milliseconds), id)

    @property
    def queue(self) -> str:
        return f"{DUE}{self.caller}/{self.receiver}/"

    @property
    def key(self) -> str:
        return f"{self.queue}{self.milliseconds:015d}/{self.id}"

    @property
    def due(self) -> float:
        return self.milliseconds / 1000

    def at(self, due: float) -> Self:
        return self._replace(milliseconds=int(due * 1000))


def enqueue(
    config: Json, payload: Json, *, owner: str, headers: Mapping[str, str] | None = None
) -> list[Operation]:
    """The operations that put one webhook in the outbox, for the commit that gives rise to it."""
    return queueing(*new_delivery(config, payload, owner, headers), Progress())


def new_delivery(
    config: Json, payload: Json, owner: str, headers: Mapping[str, str] | None = None
) -> tuple[str, Delivery]:
    body = json.encode(payload).decode()
    url = config["url"].strip()
    delivery = Delivery(url, owner, body, dict(headers or {}), config.get("authentication"))
    return secrets.token_hex(12), delivery


def queueing(id: str, delivery: Delivery, progress: Progress) -> list[Operation]:
    slot = Slot(_short(delivery.owner), _short(delivery.receiver), 0, id).at(time.time())
    return [*keeping(id, delivery), Put(slot.key, json.encode(progress)), Notify(CHANNEL)]


def keeping(id: str, delivery: Delivery, ttl: float | None = None) -> list[Operation]:
    kept = msgspec.structs.replace(delivery, counted_until=expiry_after(ttl))
    return [Put(DELIVERIES + id, json.encode(kept), ttl), *_adding(kept, 1), *_adding(delivery, -1)]


def forgetting(id: str, delivery: Delivery) -> list[Operation]:
    return [Delete(DELIVERIES + id), *_adding(delivery, -1)]


def due_of(owner: str) -> str:
    """The start of the `due` keys of a caller."""
    return f"{DUE}{_short(owner)}/"


async def count_webhooks(store: Store, owner: str) -> int:
    """A caller's webhooks that are queued or dead."""
    return (await read_counts(store, _COUNT + _short(owner))).total()


def _adding(delivery: Delivery, amount: int) -> list[Operation]:
    expiry = delivery.counted_until
    return [] if expiry is None else [count(_COUNT + _short(delivery.owner), amount, expiry)]


def _short(text: str) -> str:
    return sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]
