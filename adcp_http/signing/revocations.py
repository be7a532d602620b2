"""AdCP's signed list of what has been revoked, as buyers and governance agents publish it."""

import time
from base64 import urlsafe_b64decode
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import msgspec

from adcp_http.json import Json, as_objects, object_in
from adcp_http.outbound.urls import parse_url
from adcp_http.signing.message import CLOCK_SKEW
from adcp_http.timestamps import Instant

LIST_TYPE = "adcp-gov-revocation+jws"
MIN_POLL_SECONDS = 60
MAX_POLL_SECONDS = 1800
GRACE_IN_POLLS = 4
_MOST_SIGNATURES = 4


class Jws(NamedTuple):
    """Its signature has yet to be checked."""

    header: Json
    payload: Json
    message: bytes
    signature: bytes


def read_jws(compact: str) -> Jws:
    """Raises ValueError."""
    header, payload, signature = (urlsafe_b64decode(part + "==") for part in compact.split("."))
    message = compact.rpartition(".")[0].encode()
    return Jws(object_in(header), object_in(payload), message, signature)


class RevocationList(msgspec.Struct):
    issuer: str
    updated: Instant
    next_update: Instant
    revoked_jtis: frozenset[str] = frozenset()
    revoked_kids: frozenset[str] = frozenset()

    def schedule(self, now: float) -> tuple[float, float]:
        """When to fetch it again, and when to stop trusting it if that keeps failing."""
        promised = self.next_update.timestamp()
        interval = min(max(promised - self.updated.timestamp(), MIN_POLL_SECONDS), MAX_POLL_SECONDS)
        due = min(promised, now + MAX_POLL_SECONDS)
        return max(due, now + MIN_POLL_SECONDS), due + GRACE_IN_POLLS * interval


def read_revocations(
    document: bytes, origin: str, is_genuine: Callable[[Jws], bool], last: RevocationList | None
) -> RevocationList:
    """Raises ValueError unless it is the origin's own, and no older than the `last` one read."""
    signed = next(filter(is_genuine, _signatures_in(document)), None)
    if signed is None or signed.header.get("typ") != LIST_TYPE:
        raise ValueError(f"it is not of the typ {LIST_TYPE}, signed by a live key of {origin}")
    listed = msgspec.convert(signed.payload, RevocationList)
    if parse_url(listed.issuer).origin != origin:
        raise ValueError("its issuer is another origin")
    is_older = last is not None and listed.updated < last.updated
    if is_older or listed.updated.timestamp() > time.time() + CLOCK_SKEW:
        raise ValueError("it is older than the last one, or dated in the future")
    return listed


def _signatures_in(document: bytes) -> list[Jws]:
    """A JWS may be compact, flattened or general."""
    forms = [document.decode(errors="replace").strip()]
    if fields := object_in(document):
        forms = [
            f"{each.get('protected')}.{fields.get('payload')}.{each.get('signature')}"
            for each in as_objects(fields.get("signatures") or [fields])[:_MOST_SIGNATURES]
        ]
    found = []
    for compact in forms:
        with suppress(ValueError):
            found.append(read_jws(compact))
    return found
