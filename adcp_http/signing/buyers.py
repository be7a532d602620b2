"""The known buyers' public keys, from configuration or from their own JWKS."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import suppress

from adcp_http.caller import AuthInfo
from adcp_http.concurrency import SingleFlight
from adcp_http.json import Json, as_objects, object_in
from adcp_http.outbound.client import OutboundClient
from adcp_http.outbound.guard import Blocked, Unreachable, vet
from adcp_http.outbound.urls import parse_url
from adcp_http.settings import ConfigError, read_text
from adcp_http.signing.keys import Key, may_verify
from adcp_http.signing.message import SignatureError, failure
from adcp_http.signing.options import Buyer, SigningOptions
from adcp_http.signing.revocations import Jws, RevocationList, read_revocations

log = logging.getLogger(__name__)

COOLDOWN_SECONDS = 30
REFRESH_SECONDS = 300
MAX_AGE_SECONDS = 1800
MAX_KEYS = 100


class Revocations:
    """The keys that one buyer has ever revoked."""

    def __init__(self, uri: str) -> None:
        self.uri = uri
        self.revoked: set[str] = set()
        self.next_poll = self._trusted_until = 0.0
        self._last: RevocationList | None = None

    def is_stale(self) -> bool:
        return time.time() > self._trusted_until

    async def refresh(self, client: OutboundClient, keys: Mapping[str, Key]) -> None:
        def is_genuine(signed: Jws) -> bool:
            kid = str(signed.header.get("kid"))
            key = None if kid in self.revoked else keys.get(kid)
            return key is not None and key.verifies(signed.message, signed.signature)

        origin = parse_url(self.uri).origin
        try:
            listed = read_revocations(await client.get(self.uri), origin, is_genuine, self._last)
        except (Unreachable, ValueError) as error:
            log.warning("Cannot use the revocation list at %s: %s", origin, error)
            return
        self._last = listed
        self.revoked |= listed.revoked_kids
        self.next_poll, self._trusted_until = listed.schedule(time.time())


class BuyerKey:
    """One published key. `flaw` says why it may not sign requests, and is None if it may."""

    def __init__(self, buyer: Buyer, jwk: Json, revocations: Revocations | None = None) -> None:
        self.buyer = buyer
        self.id = str(jwk.get("kid"))
        self.revocations = revocations
        self.auth_info = AuthInfo(buyer.caller, buyer.scopes, {"signing_key": self.id})
        self.key: Key | None = None
        self.flaw: str | None = None
        try:
            if "d" in jwk:
                raise ValueError("it holds the private part d, so it is no longer a secret")
            self.key = Key(jwk)
        except ValueError as error:
            self.flaw = str(error)
            return
        if not may_verify(jwk) or jwk.get("adcp_use") != "request-signing":
            self.flaw = 'it needs use "sig", key_ops ["verify"] and adcp_use "request-signing"'


class RemoteKeys:
    """What one buyer's `jwks_uri` last gave."""

    def __init__(self, buyer: Buyer, uri: str) -> None:
        self.buyer = buyer
        self.uri = uri
        self.keys: dict[str, BuyerKey] = {}
        self.fetched = 0.0
        self.trouble: str | None = None
        self.revocations = Revocations(buyer.revocations_uri) if buyer.revocations_uri else None

    async def refresh(self, client: OutboundClient) -> None:
        try:
            jwks = _keys_in(await client.get(self.uri))
            keys = [BuyerKey(self.buyer, jwk, self.revocations) for jwk in jwks]
            self.keys = {key.id: key for key in keys}
            self.fetched, self.trouble = time.time(), None
        except (Unreachable, ValueError) as error:
            self.trouble = "jwks_untrusted" if isinstance(error, Blocked) else "jwks_unavailable"
            log.warning("Cannot fetch the keys of buyer %s: %s", self.buyer.name, error)
        if self.revocations:
            signers = {kid: known.key for kid, known in self.keys.items() if known.key}
            await self.revocations.refresh(client, signers)


class Buyers:
    """Raises ConfigError for a configured key or URL that can never work."""

    def __init__(self, options: SigningOptions, client: OutboundClient | None = None) -> None:
        self._client = client or OutboundClient(options)
        self._configured: dict[str, list[BuyerKey]] = {}
        self._remote: list[RemoteKeys] = []
        self._attempted = self._refetched = 0.0
        self._fetch = SingleFlight(self._refresh)
        for buyer in options.signing_buyers:
            try:
                self._add(buyer, options.outbound_loopback_only)
            except Blocked as error:
                raise ConfigError(f"Signing buyer {buyer.name} has a bad URL: {error}") from None
            except ValueError as error:
                raise ConfigError(f"Signing buyer {buyer.name} has a bad key: {error}") from None

    def _add(self, buyer: Buyer, loopback_only: bool) -> None:
        if buyer.jwks_uri:
            for uri in filter(None, (buyer.jwks_uri, buyer.revocations_uri)):
                vet(uri, loopback_only=loopback_only)
            self._remote.append(RemoteKeys(buyer, buyer.jwks_uri))
            return
        for jwk in _keys_in(read_text(buyer.jwks_file)) if buyer.jwks_file else buyer.keys:
            known = BuyerKey(buyer, jwk)
            if known.key is None:
                raise ValueError(known.flaw)
            if known.flaw:
                log.warning("Key %s of %s cannot sign: %s", known.id, buyer.name, known.flaw)
            self._configured.setdefault(known.id, []).append(known)

    async def find(self, kid: str) -> list[BuyerKey]:
        """Step 7. Buyers choose their own key ids, so more than one may have this one."""
        return self._configured.get(kid) or await self._published(kid)

    def owner_of(self, keyid: str) -> str | None:
        """The one caller that is known to have such a key. It fetches nothing."""
        published = (remote.keys[keyid] for remote in self._remote if keyid in remote.keys)
        owners = {key.buyer.caller for key in self._configured.get(keyid) or published}
        return owners.pop() if len(owners) == 1 else None

    async def namesakes(self, kid: str) -> list[BuyerKey]:
        """The published keys that `find` passed over for a configured one with the same id."""
        if kid in self._configured:
            with suppress(SignatureError):
                return await self._published(kid)
        return []

    async def _published(self, kid: str) -> list[BuyerKey]:
        now = time.time()
        holders = [remote for remote in self._remote if kid in remote.keys]
        usable = bool(holders) and all(self._is_usable(holder, now) for holder in holders)
        must_wait = not usable if self._fetch.running else self._should_refresh(holders, now)
        if must_wait:
            await self._fetch.run()
        return self._held(kid)

    @staticmethod
    def _is_usable(holder: RemoteKeys, now: float) -> bool:
        stale = holder.revocations is not None and holder.revocations.is_stale()
        return now - holder.fetched < MAX_AGE_SECONDS and not stale

    def _should_refresh(self, holders: list[RemoteKeys], now: float) -> bool:
        if holders:
            return now - self._attempted >= COOLDOWN_SECONDS and any(
                now - holder.fetched >= REFRESH_SECONDS
                or (holder.revocations is not None and now >= holder.revocations.next_poll)
                for holder in holders
            )
        if now - self._refetched < COOLDOWN_SECONDS:
            return False
        # The cooldown lies between refetches: the very first fetch does not start it.
        self._refetched = now if self._attempted else 0.0
        return True

    async def _refresh(self) -> None:
        # All together, or a buyer that copied another's new key could seem its only owner.
        self._attempted = time.time()
        await asyncio.gather(*[remote.refresh(self._client) for remote in self._remote])

    def _held(self, kid: str) -> list[BuyerKey]:
        holders = [remote for remote in self._remote if kid in remote.keys]
        oldest = time.time() - MAX_AGE_SECONDS
        if keys := [holder.keys[kid] for holder in holders if holder.fetched > oldest]:
            return keys
        troubles = [remote.trouble for remote in holders or self._remote if remote.trouble]
        raise failure(min(troubles, default="key_unknown"), f"no usable key has the id {kid!r:.80}")


def _keys_in(jwks: str | bytes) -> list[Json]:
    keys = object_in(jwks).get("keys")
    if not isinstance(keys, list) or len(keys) > MAX_KEYS:
        raise ValueError(f'a JWKS is {{"keys": [...]}}, with at most {MAX_KEYS} keys')
    return as_objects(keys)
