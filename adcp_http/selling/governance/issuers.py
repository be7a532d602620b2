"""Governance agents' keys and revocation lists: fetched, kept for a while, and applied."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from adcp_http.json import Json, as_objects, object_in
from adcp_http.outbound.client import OutboundClient
from adcp_http.outbound.guard import Unreachable
from adcp_http.outbound.urls import parse_url
from adcp_http.selling.governance.tokens import Claims, Untrusted, require_known_header
from adcp_http.selling.remote import Cache
from adcp_http.signing.keys import Key, may_verify
from adcp_http.signing.revocations import LIST_TYPE, Jws, RevocationList, read_revocations

_KEYS_PATH = "/.well-known/jwks.json"
_REVOCATIONS_PATH = "/.well-known/governance-revocations.json"
_LARGEST_KEY_SET = 64 * 1024
_CACHED_BYTES = 8 * 2**20
_COOLDOWN_SECONDS = 30


class _Source(NamedTuple):
    """Tenants of one origin each have keys of their own."""

    origin: str
    keys_url: str


@dataclass
class _Issuer:
    keys: list[Json]
    revocations: RevocationList
    poll_at: float
    fetched_at: float = field(default_factory=lambda: time.time())


class Issuers:
    """Raises `Unreachable` or `Blocked` if it cannot tell whether a token is good."""

    def __init__(self) -> None:
        self._known: Cache[_Issuer] = Cache(_CACHED_BYTES)

    async def verify(
        self, client: OutboundClient, signed: Jws, claims: Claims, keys_url: str | None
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
        keys, last = as_objects(listed), known.revocations if known else None
        document = await client.get(source.origin + _REVOCATIONS_PATH)
        try:
            revocations = read_revocations(
                document, source.origin, partial(_is_genuine, keys), last
            )
        except ValueError as error:
            raise Unreachable(f"{_REVOCATIONS_PATH} cannot be used: {error}") from None
        poll_at, stale_at = revocations.schedule(now := time.time())
        if stale_at <= now:
            raise Unreachable(f"{_REVOCATIONS_PATH} is out of date")
        issuer = _Issuer(keys, revocations, poll_at)
        self._known.put(source, issuer, until=stale_at, size=len(published) + len(document))
        return issuer


def _require_signature(signed: Jws, keys: list[Json]) -> None:
    for jwk in keys:
        is_for_governance = jwk.get("adcp_use", "governance-signing") == "governance-signing"
        if jwk.get("kid") == signed.header["kid"] and is_for_governance and may_verify(jwk):
            with suppress(ValueError):
                public = {name: value for name, value in jwk.items() if name != "d"}
                key = Key({"alg": signed.header["alg"]} | public)
                is_right = key.jwk["alg"] == signed.header["alg"]
                if is_right and key.verifies(signed.message, signed.signature):
                    return
            raise Untrusted("token_invalid", "its signature is wrong")
    raise Untrusted("key_unknown", "its issuer publishes no such governance key")


def _is_genuine(keys: list[Json], signed: Jws) -> bool:
    try:
        require_known_header(signed, LIST_TYPE)
        _require_signature(signed, keys)
    except Untrusted:
        return False
    return True
