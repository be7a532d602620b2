"""How webhooks lie in the store.

    webhooks/letter/ID                     what to send, which never changes
    webhooks/due/CALLER/RECEIVER/TIME/ID   when to send it, and how it has fared
    webhooks/dead/ID                       why it was given up
    webhooks/count/CALLER/EXPIRY           how many letters a caller has, dead ones included

A worker claims a webhook by moving its `due` key into the future. If the worker dies, the
webhook simply falls due again.
"""

import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from typing import NamedTuple, Self

import msgspec

from adcp_http import json
from adcp_http.json import Json
from adcp_http.outbound.urls import BadUrl, parse_url
from adcp_http.store import Delete, Notify, Operation, Put, Store
from adcp_http.store.counters import count, expiry_after, read_counts

CHANNEL = "webhooks"
LETTERS = "webhooks/letter/"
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


class Slot(NamedTuple):
    """A `due` key. Keys sort by caller, then receiver, then time."""

    caller: str
    receiver: str
    milliseconds: int
    id: str

    @classmethod
    def parse(cls, key: str) -> Self:
        caller, receiver, milliseconds, letter = key.removeprefix(DUE).split("/")
        return cls(caller, receiver, int(milliseconds), letter)

    @property
    def lane(self) -> str:
        return f"{DUE}{self.caller}/{self.receiver}/"

    @property
    def key(self) -> str:
        return f"{self.lane}{self.milliseconds:015d}/{self.id}"

    @property
    def due(self) -> float:
        return self.milliseconds / 1000

    def at(self, due: float) -> Self:
        return self._replace(milliseconds=int(due * 1000))


def enqueue(
    config: Json, payload: Json, *, owner: str, headers: Mapping[str, str] | None = None
) -> list[Operation]:
    """The operations that put one webhook in the outbox, for the commit that gives rise to it."""
    body = json.encode(payload).decode()
    url = config["url"].strip()
    letter = Delivery(url, owner, body, dict(headers or {}), config.get("authentication"))
    return post(secrets.token_hex(12), letter, Progress())


def post(id: str, letter: Delivery, progress: Progress) -> list[Operation]:
    slot = Slot(_short(letter.owner), _short(letter.receiver), 0, id).at(time.time())
    return [*keeping(id, letter), Put(slot.key, json.encode(progress)), Notify(CHANNEL)]


def keeping(id: str, letter: Delivery, ttl: float | None = None) -> list[Operation]:
    kept = msgspec.structs.replace(letter, counted_until=expiry_after(ttl))
    return [Put(LETTERS + id, json.encode(kept), ttl), *_adding(kept, 1), *_adding(letter, -1)]


def forgetting(id: str, letter: Delivery) -> list[Operation]:
    return [Delete(LETTERS + id), *_adding(letter, -1)]


async def count_webhooks(store: Store, owner: str) -> int:
    """A caller's webhooks that are queued or dead."""
    return (await read_counts(store, _COUNT + _short(owner))).total()


def _adding(letter: Delivery, amount: int) -> list[Operation]:
    expiry = letter.counted_until
    return [] if expiry is None else [count(_COUNT + _short(letter.owner), amount, expiry)]


def _short(text: str) -> str:
    return sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]
