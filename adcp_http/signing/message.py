"""The bytes that a signature covers, built the same way for signing and verifying."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from adcp_http.outbound.urls import Url

REQUEST_TAG = "adcp/request-signing/v1"
WEBHOOK_TAG = "adcp/webhook-signing/v1"
DERIVED = ("@method", "@target-uri", "@authority")
MAX_LIFETIME = 300
CLOCK_SKEW = 60


class Message(NamedTuple):
    method: str
    url: str
    fields: Mapping[bytes, bytes]
    """Headers by lower-case name, with repeated lines joined."""
    body: bytes


class SignatureError(Exception):
    """A failed step of the checklist. The sender is told `code` only; `detail` is for the log."""

    def __init__(self, code: str, detail: str) -> None:
        super().__init__(f"{code}: {detail}")
        self.code = code


def failure(step: str, detail: str) -> SignatureError:
    return SignatureError(f"request_signature_{step}", detail)


def signature_base(message: Message, url: Url, components: Iterable[str], params: str) -> bytes:
    """RFC 9421, section 2.5. Raises KeyError for a component that the message lacks."""
    derived = dict(zip(DERIVED, (message.method, url.canonical, url.authority), strict=True))
    lines = [
        f'"{name}": {derived.get(name) or message.fields[name.encode()].decode("latin-1").strip()}'
        for name in components
    ]
    return "\n".join([*lines, f'"@signature-params": {params}']).encode("latin-1")
