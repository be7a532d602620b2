"""Governance agents' keys and revocation lists: fetched, kept for a while, and applied."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, NamedTuple

import msgspec

from adcp_http.json import Json, object_in
from adcp_http.outbound.client import OutboundClient
from adcp_http.outbound.guard import Unreachable
from adcp_http.outbound.urls import canonical_url, parse_url
from adcp_http.selling.governance.tokens import SKEW_SECONDS, Claims, Signed, Untrusted, read_signed
from adcp_http.selling.remote import Cache
from adcp_http.signing.keys import Key

_KEYS_PATH = "/.well-known/jwks.json"
_REVOCATIONS_PATH = "/.well-known/governance-revocations.json"
_REVOCATIONS_TYPE = "adcp-gov-revocation+jws"
_LARGEST_KEY_SET = 64 * 1024
_CACHED_BYTES = 8 * 2**20
_COOLDOWN_SECONDS = 30
_POLL_SECONDS = 60, 30 * 60
_GRACE_INTERVALS = 4

_Moment = Annotated[datetime, msgspec.Meta(tz=True)]


class _Revocations(msgspec.Struct):
    issuer: str
    updated: _Moment
    next_update: _Moment
    revoked_jtis: frozenset[str] = frozenset()
    revoked_kids: frozenset[str] = frozenset()


class _Source(NamedTuple):
    """Tenants of one origin each have keys of their own."""

    origin: str
    keys_url: str


@dataclass
class _Issuer:
    keys: list[Json]
    revocations: _Revocations
    poll_at: float
    fetched_at: float = field(default_factory=lambda: time.time())


class Issuers:
    """Raises `Unreachable` or `Blocked` if it cannot tell whether a token is good."""

    def __init__(self) -> None:
        self._known: Cache[_Issuer] = Cache(_CACHED_BYTES)

    async def verify(
        self, client: OutboundClient, signed: Signed, claims: Claims, keys_url: str | None
    ) -> None:
        """The token's issuer has been found to be the account's own agent."""
        kid, origin = signed.header["kid"], parse_url(claims.iss).origin
        issuer = await self._current(client, _Source(origin, keys_url or origin + _KEYS_PATH), kid)
        if claims.jti in issuer.revocations.revoked_jtis or kid in issuer.revocations.revoked_kids:
            raise Untrusted("token_revoked", "it has been revoked")
        _require_signature(signed, issuer.keys)

    async def _current(self, client: OutboundClient, source: _Source, kid: str) -> _Issuer:
        known, now = self._known.get(source), time.time()
        if known and now < known.poll_at:
            has_key = any(key.get("kid") == kid for key in known.keys)
            if has_key or now < known.fetched_at + _COOLDOWN_SECONDS:
                return known
        try:
            return await self._fetch(client, source, known)
        except Unreachable:
            if known is None:  # The cache holds a list until its grace has run out.
                raise
            known.fetched_at, known.poll_at = now, now + _COOLDOWN_SECONDS
            return known

    async def _fetch(
        self, client: OutboundClient, source: _Source, known: _Issuer | None
    ) -> _Issuer:
        published = await client.get(source.keys_url)
        listed = object_in(published).get("keys")
        if len(published) > _LARGEST_KEY_SET or not isinstance(listed, list):
            raise Unreachable("its keys are not a key set of up to 64 KiB")
        keys = [key for key in listed if isinstance(key, dict)]
        document = await client.get(source.origin + _REVOCATIONS_PATH)
        revocations = _read_revocations(document, keys, source.origin)
        if known and revocations.updated < known.revocations.updated:
            raise Unreachable(f"{_REVOCATIONS_PATH} is older than it was")
        now, due = time.time(), revocations.next_update.timestamp()
        least, most = _POLL_SECONDS
        interval = min(max(due - revocations.updated.timestamp(), least), most)
        stale_at = min(due, now + most) + _GRACE_INTERVALS * interval
        if stale_at <= now or revocations.updated.timestamp() > now + SKEW_SECONDS:
            raise Unreachable(f"{_REVOCATIONS_PATH} is out of date")
        issuer = _Issuer(keys, revocations, min(max(due, now + least), now + most))
        self._known.put(source, issuer, until=stale_at, size=len(published) + len(document))
        return issuer


def _require_signature(signed: Signed, keys: list[Json]) -> None:
    for jwk in keys:
        operations = jwk.get("key_ops")
        if (
            jwk.get("kid") == signed.header["kid"]
            and jwk.get("use") == "sig"
            and jwk.get("adcp_use", "governance-signing") == "governance-signing"
            and isinstance(operations, list)
            and "verify" in operations
        ):
            with suppress(ValueError):
                public = {name: value for name, value in jwk.items() if name != "d"}
                key = Key({"alg": signed.header["alg"]} | public)
                is_right = key.jwk["alg"] == signed.header["alg"]
                if is_right and key.verifies(signed.message, signed.signature):
                    return
            raise Untrusted("token_invalid", "its signature is wrong")
    raise Untrusted("key_unknown", "its issuer publishes no such governance key")


def _read_revocations(document: bytes, keys: list[Json], origin: str) -> _Revocations:
    for compact in _compact_forms(document):
        with suppress(Untrusted, msgspec.ValidationError):
            signed = read_signed(compact, _REVOCATIONS_TYPE)
            _require_signature(signed, keys)
            revocations = msgspec.convert(signed.payload, _Revocations)
            if canonical_url(revocations.issuer) == canonical_url(origin):
                return revocations
    raise Unreachable(f"{_REVOCATIONS_PATH} is not a revocation list that {origin} has signed")


def _compact_forms(document: bytes) -> list[str]:
    """A JWS may be compact, flattened or general."""
    if not (fields := object_in(document)):
        return [document.decode(errors="replace").strip()]
    signatures = fields.get("signatures", [fields])
    return [
        f"{each.get('protected')}.{fields.get('payload')}.{each.get('signature')}"
        for each in (signatures[:4] if isinstance(signatures, list) else ())
        if isinstance(each, dict)
    ]
