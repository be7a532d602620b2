"""A buyer's signed list of the keys that it has revoked."""

import logging
import time
from collections.abc import Mapping
from datetime import datetime
from typing import Annotated

import msgspec
from jwt.utils import base64url_decode

from adcp_http.outbound.client import OutboundClient, Unreachable
from adcp_http.outbound.urls import parse_url
from adcp_http.signing.keys import Key
from adcp_http.signing.message import CLOCK_SKEW

logger = logging.getLogger(__name__)

MIN_POLL_SECONDS = 60
MAX_POLL_SECONDS = 1800
GRACE_IN_POLLS = 4

Instant = Annotated[datetime, msgspec.Meta(tz=True)]


class _Seal(msgspec.Struct):
    protected: str
    signature: str


class _Jws(msgspec.Struct):
    payload: str
    signatures: list[_Seal] = []
    protected: str = ""
    signature: str = ""


class _Header(msgspec.Struct):
    kid: str
    typ: str


class _List(msgspec.Struct):
    issuer: str
    updated: Instant
    next_update: Instant
    revoked_kids: list[str] = []


class Revocations:
    def __init__(self, uri: str) -> None:
        self.uri = uri
        self.revoked: set[str] = set()
        self.next_poll = 0.0
        self._updated = self._trusted_until = 0.0

    def is_stale(self) -> bool:
        return time.time() > self._trusted_until

    async def refresh(self, client: OutboundClient, keys: Mapping[str, Key]) -> None:
        try:
            payload = self._verified(await client.get(self.uri), keys)
            self._adopt(msgspec.json.decode(payload, type=_List))
        except (Unreachable, ValueError, RecursionError) as error:
            origin = parse_url(self.uri).origin
            logger.warning("Cannot use the revocation list at %s: %s", origin, error)

    def _verified(self, document: bytes, keys: Mapping[str, Key]) -> bytes:
        if document.lstrip().startswith(b"{"):
            jws = msgspec.json.decode(document, type=_Jws)
            payload = jws.payload
            seal = jws.signatures[0] if jws.signatures else _Seal(jws.protected, jws.signature)
        else:
            protected, payload, signature = document.decode().strip().split(".")
            seal = _Seal(protected, signature)
        header = msgspec.json.decode(base64url_decode(seal.protected), type=_Header)
        key = None if header.kid in self.revoked else keys.get(header.kid)
        signed = f"{seal.protected}.{payload}".encode()
        if key is None or not key.verifies(signed, base64url_decode(seal.signature)):
            raise ValueError("it is not signed by a live key in the buyer's JWKS")
        if header.typ != "adcp-gov-revocation+jws":
            raise ValueError("its typ is not adcp-gov-revocation+jws")
        return base64url_decode(payload)

    def _adopt(self, listed: _List) -> None:
        if parse_url(listed.issuer).origin != parse_url(self.uri).origin:
            raise ValueError("its issuer is another origin")
        now, updated = time.time(), listed.updated.timestamp()
        if not self._updated <= updated <= now + CLOCK_SKEW:
            raise ValueError("it is older than the last one, or dated in the future")
        interval = listed.next_update.timestamp() - updated
        interval = min(max(interval, MIN_POLL_SECONDS), MAX_POLL_SECONDS)
        due = min(listed.next_update.timestamp(), now + MAX_POLL_SECONDS)
        self.revoked.update(listed.revoked_kids)
        self._updated = updated
        self.next_poll = max(due, now + MIN_POLL_SECONDS)
        self._trusted_until = due + GRACE_IN_POLLS * interval
