"""Reads a JWT's claims, whichever provider's names it has for them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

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
