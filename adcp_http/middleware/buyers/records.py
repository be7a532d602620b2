"""How buyers lie in the store.

    buyers/name/NAME      what it may do, and the hashes of its tokens
    buyers/token/HASH     whose token this is
    buyers/seen/NAME      when it last called
    buyers/revision       counts every change, so that a worker need only watch this
    buyers/limited        how many active buyers have a limit of their own

A name's record is never deleted: that is what keeps a revoked OAuth or signing caller out.
"""

import hashlib
import re
import secrets
from typing import Literal

import msgspec

from adcp_http.store import key_of

NAMES, REVISION, LIMITED = "buyers/name/", "buyers/revision", "buyers/limited"
LONGEST_KEY = 800

Status = Literal["active", "suspended", "revoked", "erased"]

looks_like_token = re.compile(rb"adcp_[0-9a-f]{48}").fullmatch


class Limit(msgspec.Struct, frozen=True):
    text: str
    requests: int
    seconds: int


class Token(msgspec.Struct, frozen=True, omit_defaults=True):
    hash: str
    expires_at: float | None = None


class BuyerRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    status: Status
    created_at: float
    changed_at: float
    revision: int = 0
    scopes: tuple[str, ...] | None = None
    limit: Limit | None = None
    tokens: tuple[Token, ...] = ()

    @property
    def has_ended(self) -> bool:
        return self.status in ("revoked", "erased")

    @property
    def is_limited(self) -> bool:
        return self.status == "active" and self.limit is not None


read_buyer = msgspec.json.Decoder(BuyerRecord).decode


def new_token() -> str:
    """Its start lets a secret scanner know it, and spares the store a look for any other text."""
    return f"adcp_{secrets.token_hex(24)}"


def hash_of(token: bytes) -> str:
    """A token has 192 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(token).hexdigest()


def name_key(name: str) -> str:
    return NAMES + key_of(name)


def token_key(hash: str) -> str:
    return f"buyers/token/{hash}"


def seen_key(name: str) -> str:
    return f"buyers/seen/{key_of(name)}"


def can_be_stored(name: str) -> bool:
    return len(name_key(name)) <= LONGEST_KEY
