"""A signed message: the bytes that its signature covers, and the headers that carry it."""

import binascii
import re
from base64 import b64decode, urlsafe_b64decode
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
        self.caller: str | None = None
        """Whose key the signature names, if just one buyer is known to have it."""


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


# Reads the signature headers: step 1 of the checklist.
#
# They are structured fields (RFC 8941), but a general parser keeps the last of two equal names,
# which AdCP must refuse, and rejects the base64url that AdCP used before 3.2.

MAX_FIELD_LENGTH = 8192

# Repeated groups are atomic, not possessive: Python matches those wrongly before 3.11.5.
_NAME = r"[a-z*][a-z0-9_.*-]*+"
_STRING = r'"(?>(?:[ !#-\[\]-~]++|\\["\\])*)"'
_BYTES = r":[A-Za-z0-9+/=_-]*+:"
_NUMBER = r"-?[0-9]{1,15}(?:\.[0-9]{1,3})?"
_TOKEN = r"[A-Za-z*][\w!#$%&'*+.^`|~:/-]*+"
_ITEM = rf"{_STRING}|{_NUMBER}|{_TOKEN}|{_BYTES}|\?[01]"
_PARAMS = rf"(?>(?:; *+{_NAME}(?:=(?:{_ITEM}))?)*)"
_LIST = rf"\( *+(?>(?:(?:{_ITEM}){_PARAMS}(?: ++|(?=\))))*)\)"
_MEMBER = re.compile(
    rf"({_NAME})(?:=({_LIST}|{_ITEM}))?({_PARAMS})(?:[ \t]*+,[ \t]*+(?!\Z)|\Z)", re.ASCII
)
_PARAM = re.compile(rf"; *({_NAME})(?:=({_ITEM}))?", re.ASCII)
_COMPONENTS = re.compile(r'\( *+(?>(?:"@?[a-z0-9!#$%&\'*+.^_`|~-]++" *+)*)\)')
_INTEGER = re.compile(r"-?[0-9]+")
_ESCAPED = re.compile(r"\\(.)")
_SECOND_VALUE = re.compile(rf'(?>(?:[^",]++|{_STRING})*),')
_BASE64 = re.compile(r"[A-Za-z0-9+/]*={0,2}")
_BASE64URL = re.compile(r"[A-Za-z0-9_-]*")
_NONCE = re.compile(r"[A-Za-z0-9_-]{22,256}")


class Signature(NamedTuple):
    components: tuple[str, ...]
    created: int
    expires: int
    nonce: str
    keyid: str
    alg: str
    tag: str
    params: str
    """The components and parameters, as the signature base ends with them."""
    value: bytes
    digest: bytes | None
    """The SHA-256 that a covered Content-Digest claims."""


def malformed(detail: str) -> SignatureError:
    return failure("header_malformed", detail)


def parse_signature(fields: Mapping[bytes, bytes], *, legacy: bool) -> Signature:
    """Reads one label, `sig1` or else the first. `legacy` allows base64url as well."""
    inputs = _dictionary(fields, "signature-input")
    label = "sig1" if "sig1" in inputs else next(iter(inputs))
    covered, written = inputs[label]
    value = _binary(_dictionary(fields, "signature").get(label, ("", ""))[0], legacy)

    components, listed = _components(covered)
    content_type = fields.get(b"content-type", b"").decode("latin-1")
    if "content-type" in components and _SECOND_VALUE.match(content_type):
        raise malformed("Content-Type has more than one value")
    digest = None
    if "content-digest" in components:
        claimed = _dictionary(fields, "content-digest").get("sha-256")
        digest = _binary(claimed[0], legacy) if claimed else b""

    pairs = _PARAM.findall(written)
    params = listed + "".join([f";{k}={v}" if v else f";{k}" for k, v in pairs])
    return Signature(components, *_required(pairs), params, value, digest)


@lru_cache(maxsize=32)  # A signer covers the same components every time.
def _components(covered: str) -> tuple[tuple[str, ...], str]:
    """The names, and their list as the signature base spells it."""
    quoted = covered[1:-1].split()
    if not _COMPONENTS.fullmatch(covered) or len({*quoted}) < len(quoted):
        raise malformed("the components are not distinct lower-case names")
    return tuple(name[1:-1] for name in quoted), f"({' '.join(quoted)})"


def _dictionary(fields: Mapping[bytes, bytes], name: str) -> dict[str, tuple[str, str]]:
    """Each member's value and parameters, as written."""
    text = fields.get(name.encode(), b"").decode("latin-1").strip()
    if not 0 < len(text) <= MAX_FIELD_LENGTH:
        raise malformed(f"{name} is missing or too long")
    members, position = {}, 0
    while position < len(text):
        member = _MEMBER.match(text, position)
        if member is None or member[1] in members:
            raise malformed(f"{name} is not a dictionary with distinct names")
        members[member[1]] = (member[2] or "", member[3])
        position = member.end()
    return members


def _required(pairs: list[tuple[str, str]]) -> tuple[int, int, str, str, str, str]:
    given = dict(pairs)
    if len(given) < len(pairs):
        raise malformed("a parameter is repeated")
    numbers = [_integer(given[name]) for name in ("created", "expires") if name in given]
    texts = [_string(given[name]) for name in ("nonce", "keyid", "alg", "tag") if name in given]
    if len(numbers) + len(texts) < 6:
        raise failure("params_incomplete", "created, expires, nonce, keyid, alg or tag is missing")
    (created, expires), (nonce, keyid, alg, tag) = numbers, texts
    if not _NONCE.fullmatch(nonce):
        raise malformed("the nonce is not unpadded base64url of 16 to 192 bytes")
    return created, expires, nonce, keyid, alg, tag


def _integer(item: str) -> int:
    if not _INTEGER.fullmatch(item):
        raise malformed("created or expires is not an integer")
    return int(item)


def _string(item: str) -> str:
    if not item.startswith('"'):
        raise malformed("nonce, keyid, alg or tag is not a quoted string")
    return _ESCAPED.sub(r"\1", item[1:-1]) if "\\" in item else item[1:-1]


def _binary(item: str, legacy: bool) -> bytes:
    text = item[1:-1]
    try:
        if item.startswith(":") and _BASE64.fullmatch(text) and len(text) % 4 == 0:
            return b64decode(text)
        if item.startswith(":") and legacy:
            text = text.rstrip("=")
            if _BASE64URL.fullmatch(text):
                return urlsafe_b64decode(f"{text}==")
            if _BASE64.fullmatch(text):
                return b64decode(f"{text}==")
    except binascii.Error:
        pass
    raise malformed(f"a value is missing or not in {'base64url' if legacy else 'padded base64'}")
