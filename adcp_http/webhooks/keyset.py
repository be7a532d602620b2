"""The agent's own signing keys: made once, and shared by every worker through the store."""

import time
from contextlib import suppress

from adcp_http import json
from adcp_http.json import Json
from adcp_http.signing import Key, generate_key, public_jwk
from adcp_http.store import Check, Conflict, Put, Store

KEYS = "webhooks/keys"
# A receiver fetches keys at most every 30 s, and its refusal of an unknown key ends all retries.
NOTICE_SECONDS = 60
OVERLAP_SECONDS = 86_400


class KeySet:
    """Holds a list of `{"jwk": …, "from": …}`, oldest first. Each signs until the next begins."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._loaded: Key | None = None

    async def current(self) -> Key:
        _, entries = await self._read()
        now = time.time()
        begun = [entry for entry in entries if entry["from"] <= now] or entries[:1]
        jwk = begun[-1]["jwk"]
        if self._loaded is None or self._loaded.jwk != jwk:
            self._loaded = Key(jwk)
        return self._loaded

    async def published(self) -> Json:
        _, entries = await self._read()
        # Later releases prefer "request-signing", but this is the one value that 3.0 accepts too.
        return {"keys": [public_jwk(entry["jwk"], "webhook-signing") for entry in entries]}

    async def rotate(self, *, compromised: bool) -> str:
        jwk = generate_key()
        while True:
            stored, entries = await self._read()
            if compromised:
                entries = [{"jwk": jwk, "from": 0}]
            else:
                entries.append({"jwk": jwk, "from": time.time() + NOTICE_SECONDS})
            with suppress(Conflict):
                await self._replace(stored, entries)
                return str(jwk["kid"])

    async def _read(self) -> tuple[bytes, list[Json]]:
        while (stored := (await self._store.get(KEYS))[0]) is None:
            with suppress(Conflict):
                await self._replace(None, [{"jwk": generate_key(), "from": 0}])
        entries = json.decode(stored)
        while len(entries) > 1 and entries[1]["from"] + OVERLAP_SECONDS < time.time():
            del entries[0]
        return stored, entries

    async def _replace(self, stored: bytes | None, entries: list[Json]) -> None:
        await self._store.commit([Check(KEYS, stored), Put(KEYS, json.encode(entries))])
