"""The bytes that a signature covers, built the same way for signing and verifying."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from adcp_http.outbound.urls import parse_url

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


@lru_cache(maxsize=32)  # An agent has few endpoints.
def _derived(method: str, written_url: str) -> Mapping[str, str]:
    url = parse_url(written_url)
    return dict(zip(DERIVED, (method, url.canonical, url.authority), strict=True))


def signature_base(message: Message, components: Iterable[str], params: str) -> bytes:
    """RFC 9421, section 2.5. Raises BadUrl, or KeyError for a component that the message lacks."""
    derived = _derived(message.method, message.url)
    lines = [
        f'"{name}": {derived.get(name) or message.fields[name.encode()].decode("latin-1").strip()}'
        for name in components
    ]
    return "\n".join([*lines, f'"@signature-params": {params}']).encode("latin-1")
