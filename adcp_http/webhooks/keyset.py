"""The agent's own signing keys: made once, and shared by every worker through the store."""

import time

import msgspec

from adcp_http import json
from adcp_http.json import Json
from adcp_http.signing import Key, generate_key, public_jwk
from adcp_http.store import Put, Store
from adcp_http.store.retries import Update, get_or_create, update

KEYS = "webhooks/keys"
# A receiver fetches keys at most every 30 s, and its refusal of an unknown key ends all retries.
NOTICE_SECONDS = 60
OVERLAP_SECONDS = 86_400


class _Entry(msgspec.Struct):
    """The store holds a list of these, oldest first. Each signs until the next begins."""

    jwk: Json
    begins: float = msgspec.field(default=0, name="from")


class KeySet:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._loaded: Key | None = None

    async def current(self) -> Key:
        entries, now = await self._read(), time.time()
        begun = [entry for entry in entries if entry.begins <= now] or entries[:1]
        jwk = begun[-1].jwk
        if self._loaded is None or self._loaded.jwk != jwk:
            self._loaded = Key(jwk)
        return self._loaded

    async def published(self) -> Json:
        # Later releases prefer "request-signing", but this is the one value that 3.0 accepts too.
        return {"keys": [public_jwk(entry.jwk, "webhook-signing") for entry in await self._read()]}

    async def rotate(self, *, compromised: bool) -> str:
        jwk = generate_key()

        def add(stored: bytes | None) -> Update[str]:
            if compromised:
                entries = [_Entry(jwk)]
            else:
                entries = [*_live(stored or _first()), _Entry(jwk, time.time() + NOTICE_SECONDS)]
            return Update(jwk["kid"], [Put(KEYS, json.encode(entries))])

        return await update(self._store, KEYS, add)

    async def _read(self) -> list[_Entry]:
        return _live(await get_or_create(self._store, KEYS, _first))


def _first() -> bytes:
    return json.encode([_Entry(generate_key())])


def _live(stored: bytes) -> list[_Entry]:
    entries = msgspec.json.decode(stored, type=list[_Entry])
    while len(entries) > 1 and entries[1].begins + OVERLAP_SECONDS < time.time():
        del entries[0]
    return entries
