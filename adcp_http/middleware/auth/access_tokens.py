"""Verifies JWT access tokens."""

from collections.abc import Iterable, Iterator, Mapping
from hashlib import sha256
from time import time
from typing import Any, NamedTuple

import jwt

from adcp_http.caller import AuthInfo
from adcp_http.exchange import Refusal
from adcp_http.middleware.auth.issuer_keys import IssuerKeys, KeySet
from adcp_http.middleware.options import SecurityOptions

Claims = Mapping[str, Any]

_CLIENT_CLAIMS = ("client_id", "azp", "appid", "cid")
_ACCESS_KINDS = {"access", "at", "bearer"}
_OTHER_KINDS = {"id", "id_token", "idtoken", "refresh", "offline", "logout", "secevent"}
_NEVER_IN_ACCESS_TOKENS = {"at_hash", "c_hash", "s_hash", "events"}
_OF_A_LOGIN = {"auth_time", "sid", "preferred_username", "nickname", "email_verified"}


def client_of(claims: Claims) -> Any:
    """The OAuth client that the token was issued to, if it says."""
    return next((claims[name] for name in _CLIENT_CLAIMS if name in claims), None)


def audiences_of(claims: Claims) -> list[Any]:
    audience = claims.get("aud")
    return audience if isinstance(audience, list) else [audience] if audience else []


def scopes_of(claims: Claims, names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(scope for name in names for scope in _words(_claim(claims, name))))


def is_access_token(header: Claims, claims: Claims) -> bool:
    """An issuer signs ID tokens with the same keys, and no one mark tells them apart."""
    stated = (header.get("typ"), claims.get("typ"), claims.get("token_use"))
    kinds = {str(kind).lower().removeprefix("application/").removesuffix("+jwt") for kind in stated}
    if kinds & _OTHER_KINDS:
        return False
    if kinds & _ACCESS_KINDS:
        return True
    if claims.keys() & _NEVER_IN_ACCESS_TOKENS:
        return False
    if "scope" in claims or "scp" in claims:
        return True
    # An ID token's audience is its own client.
    for_its_client = client_of(claims) in (None, *audiences_of(claims))
    return not ("nonce" in claims or (for_its_client and claims.keys() & _OF_A_LOGIN))


def _claim(claims: Any, name: str) -> Any:
    """A claim by its name, or else by a path with dots."""
    if not isinstance(claims, Mapping):
        return None
    outer, dot, inner = name.partition(".")
    return claims.get(name) if name in claims or not dot else _claim(claims.get(outer), inner)


def _words(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from value.split()
    elif isinstance(value, list):
        yield from (item for item in value if isinstance(item, str))


LONGEST_TOKEN = 16_384
REMEMBERED_TOKENS = 2048
LATEST_EXPIRY = 2**40
"""Far enough off, and a timer can still be set for it."""

_PROBLEMS: dict[type[Exception], str] = {
    jwt.ExpiredSignatureError: "has expired",
    jwt.ImmatureSignatureError: "is not valid yet",
}


class _Verified(NamedTuple):
    caller: AuthInfo
    expires: float
    keys: KeySet


class AccessTokens:
    def __init__(self, options: SecurityOptions, issuer: str) -> None:
        self._options = options
        self._issuer = issuer
        self._keys = IssuerKeys(issuer, options.jwt_jwks_url)
        self._verified: dict[bytes, _Verified] = {}

    async def verify(self, token: bytes) -> AuthInfo:
        """Raises a 401 for a bad token, and a 503 if the keys to judge it are out of reach."""
        digest = sha256(token).digest()
        known = self._verified.get(digest)
        if known and time() < known.expires and known.keys is self._keys.fresh():
            return known.caller
        algorithm, key_id = self._read_header(token)
        keys = self._keys.fresh()
        claims = self._claims(token, algorithm, key_id, keys) if keys else None
        if keys is None or (claims is None and not keys.names(key_id)):
            keys = await self._keys.refresh()
            claims = self._claims(token, algorithm, key_id, keys)
        if claims is None:
            raise _invalid("is not signed by a key of the issuer")
        self._check_recipient(claims)
        caller = self._caller(claims)
        if len(self._verified) >= REMEMBERED_TOKENS:
            del self._verified[next(iter(self._verified))]
        self._verified[digest] = _Verified(caller, int(claims["exp"]), keys)
        return caller

    async def close(self) -> None:
        await self._keys.close()

    def _read_header(self, token: bytes) -> tuple[str, str | None]:
        """Refuses what no key could make valid, so that it causes no fetch."""
        if len(token) > LONGEST_TOKEN:
            raise _invalid(f"is over {LONGEST_TOKEN:,} bytes")
        try:
            unverified = jwt.decode_complete(token, options={"verify_signature": False})
        except (jwt.PyJWTError, ValueError, TypeError, RecursionError):
            raise _invalid("is malformed") from None
        header = unverified["header"]
        if header.get("alg") not in self._options.jwt_algorithms:
            raise _invalid(f"must be signed with {', '.join(self._options.jwt_algorithms)}")
        if unverified["payload"].get("iss") != self._issuer:
            raise _invalid(f"is not from {self._issuer}")
        if not is_access_token(header, unverified["payload"]):
            problem = "This is an ID token or the like: send the access token of the same login"
            raise Refusal(401, "auth_invalid", problem)
        return header["alg"], header.get("kid")

    def _claims(
        self, token: bytes, algorithm: str, key_id: str | None, keys: KeySet
    ) -> dict[str, Any] | None:
        """None if none of the keys signed it."""
        for key in keys.matching(algorithm, key_id):
            try:
                return jwt.decode(
                    token,
                    key,
                    algorithms=[algorithm],
                    issuer=self._issuer,
                    leeway=self._options.jwt_leeway_seconds,
                    options={"require": ["exp", "sub"], "verify_aud": False},
                )
            except (jwt.InvalidSignatureError, jwt.InvalidKeyError):
                continue
            except jwt.MissingRequiredClaimError as error:
                raise _invalid(f"has no {error.claim} claim") from None
            except (jwt.PyJWTError, TypeError, OverflowError) as error:
                raise _invalid(_PROBLEMS.get(type(error), "has a malformed claim")) from None
        return None

    def _check_recipient(self, claims: Claims) -> None:
        audiences, clients = audiences_of(claims), self._options.jwt_client_ids
        if clients and client_of(claims) not in clients:
            raise _invalid("was issued to another client")
        if not (audiences or clients):
            raise _invalid("has no aud claim: name its client in MCP_AUTH_JWT_CLIENT_IDS")
        if audiences and not any(each in self._options.jwt_audience for each in audiences):
            raise _invalid("is for another audience")

    def _caller(self, claims: Claims) -> AuthInfo:
        subject = claims["sub"]
        if not subject or not subject.isprintable() or len(subject) > 255:
            raise _invalid("needs a sub claim of 1 to 255 printable characters")
        principal = self._options.jwt_principals.get(subject, f"jwt:{self._issuer}#{subject}")
        scopes = scopes_of(claims, self._options.jwt_scope_claims)
        expires_at = min(int(claims["exp"]), LATEST_EXPIRY) + self._options.jwt_leeway_seconds
        return AuthInfo(principal, scopes, claims, expires_at)


def _invalid(problem: str) -> Refusal:
    return Refusal(401, "auth_invalid", f"The access token {problem}")
