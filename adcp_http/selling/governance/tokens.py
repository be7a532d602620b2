"""A `governance_context`: reading the signed token, and judging its claims. No I/O."""

from decimal import Decimal
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from adcp_http.core.errors import AdcpError
from adcp_http.json import Json
from adcp_http.outbound.urls import canonical_url
from adcp_http.selling.money import to_decimal
from adcp_http.selling.terms import canonical_digest
from adcp_http.signing.revocations import Jws, read_jws

SKEW_SECONDS = 60
_TYPE = "adcp-gov+jws"
_LONGEST_TOKEN = 4096
_LONGEST_LIFE_SECONDS = 30 * 86_400
_CRITICAL = ("authorized_commitment", "authorized_task", "authorized_payload_hash")

Text = Annotated[str, Meta(min_length=1)]


class Untrusted(AdcpError):
    """`reason` is AdCP's name for the failure, less its `governance_`."""

    def __init__(self, reason: str, problem: str) -> None:
        super().__init__(
            "PERMISSION_DENIED",
            f"The governance_context cannot be accepted: {problem}",
            field="governance_context",
            suggestion="Get a new one for this very request with check_governance",
            details={"reason": f"governance_{reason}"},
        )
        self.problem = problem


class Commitment(Struct, frozen=True):
    amount: Annotated[float, Meta(ge=0)]
    currency: Text


class Claims(Struct, kw_only=True, omit_defaults=True):
    iss: Text
    sub: Text
    aud: Text
    jti: Text
    phase: Text
    caller: Text
    iat: float
    exp: float
    nbf: float | None = None
    check_id: str | None = None
    media_buy_id: str | None = None
    authorized_commitment: Commitment | None = None
    authorized_task: str | None = None
    authorized_payload_hash: str | None = None

    @property
    def binds_request(self) -> bool:
        """From AdCP 3.2 on, an intent does. Before, its `sub` is the plan's id."""
        return self.authorized_task is not None

    def require_for(self, audience: str, phase: str, now: float) -> None:
        if self.aud != audience:
            raise Untrusted("token_not_applicable", f"its aud must be {audience}")
        if max(self.iat, self.nbf or 0) > now + SKEW_SECONDS:
            raise Untrusted("token_not_yet_valid", "it is not valid yet")
        if self.exp < now - SKEW_SECONDS:
            raise Untrusted("token_expired", "it has expired")
        if self.exp - self.iat > _LONGEST_LIFE_SECONDS:
            raise Untrusted("token_invalid", "it lasts more than 30 days")
        if self.phase != phase or (phase == "intent" and self.media_buy_id is not None):
            raise Untrusted("token_not_applicable", f"it must be of the phase {phase}")

    def require_caller(self, url: str) -> None:
        if canonical_url(self.caller) != canonical_url(url):
            raise Untrusted("token_not_applicable", f"its caller must be {url}")

    def require_request(self, tool: str, request: Json) -> None:
        if self.authorized_task != tool:
            raise Untrusted("token_not_applicable", f"its authorized_task must be {tool}")
        if self.authorized_payload_hash != payload_hash(request):
            raise Untrusted("token_not_applicable", "it was issued for a request that differs")

    def require_covers(self, amount: Decimal, currency: str) -> None:
        most = self.authorized_commitment
        if not most or most.currency != currency or to_decimal(most.amount) < amount:
            problem = f"its authorized_commitment does not cover {amount} {currency}"
            raise Untrusted("token_not_applicable", problem)


def require_known_header(signed: Jws, media_type: str) -> None:
    if signed.header.get("alg") not in ("EdDSA", "ES256"):
        raise Untrusted("token_invalid", "its alg must be EdDSA or ES256")
    if signed.header.get("typ") != media_type or not isinstance(signed.header.get("kid"), str):
        raise Untrusted("token_invalid", f"its header needs a kid, and the typ {media_type}")
    critical = signed.header.get("crit", [])
    if not isinstance(critical, list) or any(name not in _CRITICAL for name in critical):
        raise Untrusted("token_invalid", "its crit names an unknown extension")


def read_token(token: Any) -> tuple[Jws, Claims]:
    if isinstance(token, str) and len(token) > _LONGEST_TOKEN:
        raise Untrusted("token_invalid", f"it is longer than {_LONGEST_TOKEN} characters")
    try:
        signed = read_jws(token)
    except (ValueError, AttributeError):
        raise Untrusted("token_invalid", "it is not a compact JWS") from None
    require_known_header(signed, _TYPE)
    try:
        claims = msgspec.convert(signed.payload, Claims)
    except msgspec.ValidationError as error:
        raise Untrusted("token_invalid", str(error)) from None
    for name in _CRITICAL:
        marks = name in signed.header.get("crit", ()), signed.header.get(name) is True
        if {*marks} != {getattr(claims, name) is not None}:
            raise Untrusted("token_invalid", f"{name} must be a claim, a header and in crit")
    if claims.binds_request != (claims.authorized_payload_hash is not None):
        raise Untrusted("token_invalid", "authorized_task and authorized_payload_hash go together")
    return signed, claims


def payload_hash(request: Json) -> str:
    bound = {k: v for k, v in request.items() if k not in ("governance_context", "context")}
    if (digest := canonical_digest(bound)) is None:
        raise Untrusted("token_not_applicable", "the request has no RFC 8785 form")
    return digest
