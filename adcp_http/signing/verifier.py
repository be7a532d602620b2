"""AdCP's verifier checklist, in its order."""

import json
import logging
import time
from hashlib import sha256
from typing import Any

from adcp_http.outbound.urls import BadUrl
from adcp_http.settings import ConfigError
from adcp_http.signing.buyers import BuyerKey, Buyers
from adcp_http.signing.declarations import is_before_3_2
from adcp_http.signing.keys import ALGORITHMS
from adcp_http.signing.message import (
    CLOCK_SKEW,
    DERIVED,
    MAX_LIFETIME,
    REQUEST_TAG,
    Message,
    Signature,
    SignatureError,
    failure,
    malformed,
    parse_signature,
    signature_base,
)
from adcp_http.signing.options import SigningOptions
from adcp_http.store import Add, Check, Conflict, Put, Store, key_of

log = logging.getLogger(__name__)


class Nonces:
    """The nonces of one key."""

    def __init__(self, store: Store, buyer: str, kid: str, cap: int) -> None:
        self._store = store
        self._counter = key_of("nonces", buyer, kid)
        self._cap = cap
        self.near_cap = False

    async def require_room(self) -> None:
        """Step 9a, needed only while `near_cap`. `spend` has the last word."""
        [count] = await self._store.get(self._counter)
        self.near_cap = count is not None and int(count) >= self._cap
        if self.near_cap:
            raise self._abuse()

    async def spend(self, nonce: str, seconds: float) -> None:
        """Steps 12 and 13, in one commit."""
        key = f"{self._counter}/{nonce}"
        count_it = Add(self._counter, 1, MAX_LIFETIME + CLOCK_SKEW)
        try:
            [count] = await self._store.commit(
                [Check(key, None), Put(key, b"1", seconds, listed=False), count_it], durable=False
            )
        except Conflict:
            raise failure("replayed", "the nonce has been used") from None
        if count >= self._cap and not self.near_cap:
            self.near_cap = True
            log.error("%s is at MCP_SIGNING_MAX_NONCES: is the key stolen?", self._counter)
        if count > self._cap:
            raise self._abuse()

    def _abuse(self) -> SignatureError:
        return failure("rate_abuse", f"the key has used {self._cap} nonces")


BODY_MALFORMED = "request_body_malformed"


class Verifier:
    """`release`, the highest that the agent serves, selects the profile. No request can."""

    def __init__(
        self, options: SigningOptions, store: Store, release: str, buyers: Buyers | None = None
    ) -> None:
        self._legacy = is_before_3_2(release)
        self._digest_policy = options.signing_content_digest
        if self._digest_policy != "required" and not self._legacy:
            raise ConfigError(
                f'signing.content_digest is "{self._digest_policy}", which AdCP {release} forbids: '
                'use "required", or serve no release above 3.1'
            )
        self._store = store
        self._buyers = buyers or Buyers(options)
        self._revoked = frozenset(options.signing_revoked_keys)
        self._max_nonces = options.signing_max_nonces
        self._nonces: dict[tuple[str, str], Nonces] = {}

    async def verify(self, message: Message, *, head_only: bool = False) -> BuyerKey:
        """Returns the key that signed, or raises SignatureError at the first failed step.

        `head_only` stops before the steps that need the body, and spends no nonce.
        """
        if not message.url.isascii():
            raise malformed("the URL is not ASCII")
        signature = parse_signature(message.fields, legacy=self._legacy)
        try:
            return await self._verify(message, signature, head_only)
        except SignatureError as error:
            error.caller = self._buyers.owner_of(signature.keyid)
            raise

    async def _verify(self, message: Message, signature: Signature, head_only: bool) -> BuyerKey:
        _check_parameters(signature, time.time())
        self._check_components(signature.components, head_only or bool(message.body))
        candidates = await self._buyers.find(signature.keyid)
        try:
            return await self._verify_among(candidates, message, signature, head_only)
        except SignatureError:
            # A configured key goes first, so a buyer gains nothing by publishing a copy of it.
            others = await self._buyers.namesakes(signature.keyid)
            if not others or any(_is_signed_by(known, message, signature) for known in candidates):
                raise
            return await self._verify_among(others, message, signature, head_only)

    async def _verify_among(
        self, candidates: list[BuyerKey], message: Message, signature: Signature, head_only: bool
    ) -> BuyerKey:
        known = candidates[0] if len(candidates) == 1 else _signer(candidates, message, signature)
        self._check_key(known, signature)
        nonces = self._nonces_of(known)
        if nonces.near_cap:
            await nonces.require_room()
        if not _is_signed_by(known, message, signature):
            raise failure("invalid", f"it does not match {message.method} {_path_of(message)}")
        if head_only:
            return known
        if signature.digest is not None and signature.digest != sha256(message.body).digest():
            raise failure("digest_mismatch", "the body is not the one that was signed")
        # The nonce must outlive the signature on every worker, even one whose clock is behind.
        remaining = max(signature.expires - time.time(), 0)
        await nonces.spend(signature.nonce, remaining + 2 * CLOCK_SKEW)
        _refuse_repeated_names(message.body)
        return known

    def _check_components(self, components: tuple[str, ...], has_body: bool) -> None:
        needed = [*DERIVED]
        if has_body:
            needed.append("content-type")
            if self._digest_policy == "required":
                needed.append("content-digest")
        if missing := [name for name in needed if name not in components]:
            raise failure("components_incomplete", f"{missing[0]} is not covered")
        if self._digest_policy == "forbidden" and "content-digest" in components:
            raise failure("components_unexpected", "content-digest is covered")

    def _check_key(self, known: BuyerKey, signature: Signature) -> None:
        if known.flaw or not known.key or known.key.algorithm != signature.alg:
            raise failure("key_purpose_invalid", known.flaw or "the key has another algorithm")
        listed = known.revocations
        if known.id in self._revoked or (listed and known.id in listed.revoked):
            raise failure("key_revoked", f"buyer {known.buyer.name} used {known.id!r}")
        if listed and listed.is_stale():
            raise failure("revocation_stale", f"no recent list from buyer {known.buyer.name}")

    def _nonces_of(self, known: BuyerKey) -> Nonces:
        name = (known.buyer.name, known.id)
        if name not in self._nonces:
            self._nonces[name] = Nonces(self._store, *name, self._max_nonces)
        return self._nonces[name]


def _check_parameters(signature: Signature, now: float) -> None:
    if signature.tag != REQUEST_TAG:
        raise failure("tag_invalid", f"the tag is not {REQUEST_TAG}")
    if signature.alg not in ALGORITHMS:
        raise failure("alg_not_allowed", f"the algorithm is not {' or '.join(ALGORITHMS)}")
    lifetime = signature.expires - signature.created
    timely = signature.created - CLOCK_SKEW <= now <= signature.expires + CLOCK_SKEW
    if not (timely and 0 < lifetime <= MAX_LIFETIME):
        age = now - signature.created
        raise failure("window_invalid", f"it was made {age:.0f} s ago, to last {lifetime} s")


def _is_signed_by(known: BuyerKey, message: Message, signature: Signature) -> bool:
    try:
        base = signature_base(message, signature.components, signature.params)
    except BadUrl as error:
        raise SignatureError("request_target_uri_malformed", str(error)) from None
    except KeyError:
        raise failure("invalid", "a covered component is not in the request") from None
    return known.key is not None and known.key.verifies(base, signature.value)


def _signer(candidates: list[BuyerKey], message: Message, signature: Signature) -> BuyerKey:
    signers = [known for known in candidates if _is_signed_by(known, message, signature)]
    if len({known.buyer.caller for known in signers}) > 1:
        raise failure("key_unknown", f"more than one buyer claims the key {signature.keyid!r}")
    return (signers or candidates)[0]


def _path_of(message: Message) -> str:
    return repr(message.url.partition("?")[0][:200])


def _distinct(pairs: list[tuple[str, Any]]) -> None:
    if len(dict(pairs)) < len(pairs):
        raise SignatureError(BODY_MALFORMED, "an object in the body repeats a name")


# Only the names matter, so values are not converted, and no number is too long.
_STRICT = json.JSONDecoder(object_pairs_hook=_distinct, parse_int=len, parse_float=len)


def _refuse_repeated_names(body: bytes) -> None:
    try:
        _STRICT.decode(body.decode())
    except RecursionError:
        raise SignatureError(BODY_MALFORMED, "the body is nested too deeply to check") from None
    except ValueError:
        pass  # No JSON to disagree about. The transport words its own refusal.
