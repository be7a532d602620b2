"""Forms that act once, and only for the browser that was shown them.

console/sent/NONCE   that the form was sent, and what came of it
console/kept/NONCE   its fields and files, while the operator is asked to confirm
"""

import base64
import hashlib
import hmac
import secrets
from typing import Any, Self

import msgspec
from starlette.datastructures import ImmutableMultiDict
from starlette.requests import Request

from adcp_http.core.operators import SIGN_IN_SECONDS
from adcp_http.store import Check, Conflict, Delete, Put, Store

FIELD = "_ticket"
SENT, KEPT = "console/sent/", "console/kept/"
KEPT_SECONDS = 3600


class Upload(msgspec.Struct, frozen=True):
    name: str
    content: bytes


class Ticket(msgspec.Struct, frozen=True, array_like=True):
    """Hidden in each form, and signed with the sign-in's token, which no page can read."""

    action: str
    page: str
    """Where the form was, to show again with the cause if it is refused."""
    shown: Any = None
    nonce: str = msgspec.field(default_factory=lambda: secrets.token_hex(12))
    confirmed: str | None = None
    """A digest of the question that this form answers."""

    def signed(self, token: str) -> str:
        text = base64.urlsafe_b64encode(msgspec.json.encode(self)).decode()
        return f"{text}.{_signature(token, text)}"

    @classmethod
    def read(cls, signed: str, token: str) -> Self | None:
        text, _, signature = signed.partition(".")
        if not (signed.isascii() and hmac.compare_digest(signature, _signature(token, text))):
            return None
        return msgspec.json.decode(base64.urlsafe_b64decode(text), type=cls)


def _signature(token: str, text: str) -> str:
    return hmac.new(token.encode(), text.encode(), "sha256").hexdigest()[:32]


def digest(value: Any) -> str:
    text = msgspec.json.encode(value, enc_hook=str, order="deterministic")
    return hashlib.sha256(text).hexdigest()[:32]


class Submission(msgspec.Struct, frozen=True):
    fields: list[tuple[str, str]] = []
    files: dict[str, Upload] = {}

    @classmethod
    async def of(cls, request: Request) -> tuple[Self, str]:
        """What was filled in, and the signed ticket."""
        fields, files, ticket = [], {}, ""
        async with request.form(max_files=10) as form:
            for name, value in form.multi_items():
                if not isinstance(value, str):
                    if value.filename:
                        files[name] = Upload(value.filename, await value.read())
                elif name == FIELD:
                    ticket = value
                else:
                    fields.append((name, value.replace("\r\n", "\n")))
        return cls(fields, files), ticket

    @property
    def form(self) -> ImmutableMultiDict[str, str]:
        return ImmutableMultiDict(self.fields)


class Outcome(msgspec.Struct, frozen=True):
    """With no `to`, it is a problem, to show on the form's own page."""

    sent: str
    """A digest of the submission."""
    message: str
    to: str | None = None


class SentForms:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def claim(self, nonce: str, meanwhile: Outcome) -> Outcome | None:
        """None if the form is new. `meanwhile` stands if the worker dies before it is done."""
        try:
            await self._store.commit([Check(SENT + nonce, None), _noting(nonce, meanwhile)])
        except Conflict:
            return await self.outcome(nonce) or meanwhile
        return None

    async def finish(self, nonce: str, outcome: Outcome) -> None:
        await self._store.commit([_noting(nonce, outcome), Delete(KEPT + nonce)], durable=False)

    async def outcome(self, nonce: str) -> Outcome | None:
        [stored] = await self._store.get(SENT + nonce)
        return msgspec.json.decode(stored, type=Outcome) if stored else None

    async def keep(self, nonce: str, submission: Submission) -> None:
        """The form has only raised a question, so it may be sent again."""
        kept = Put(KEPT + nonce, msgspec.msgpack.encode(submission), KEPT_SECONDS)
        await self._store.commit([kept, Delete(SENT + nonce)], durable=False)

    async def kept(self, nonce: str) -> Submission | None:
        [stored] = await self._store.get(KEPT + nonce)
        return msgspec.msgpack.decode(stored, type=Submission) if stored else None


def _noting(nonce: str, outcome: Outcome) -> Put:
    """It outlasts the sign-in, without which the ticket is void."""
    return Put(SENT + nonce, msgspec.json.encode(outcome), SIGN_IN_SECONDS)
