"""Finds credentials that a buyer put among the arguments instead of on the transport."""

import re
from functools import cache
from typing import Any

from adcp_http.core.protocol import schemas
from adcp_http.core.protocol.excerpts import Path

_NAMES = (b"authorization", b"bearer", b"jwk", b"jwks", b"jwksuri")
_ENDINGS = (
    b"accesstoken", b"apikey", b"authtoken", b"bearertoken", b"clientsecret", b"password",
    b"privatekey", b"refreshtoken",
)  # fmt: skip
# Read backwards, every suspect key starts with the same two bytes, which a search finds fastest.
_REVERSED_KEY = re.compile(
    b':"(?:%b)' % b"|".join(key[::-1] for key in (*_ENDINGS, *(b'"' + name for name in _NAMES)))
)
_FREE_FORM = {"context", "ext"}


def find_credential(arguments: Any, text: bytes, contract: schemas.Contract) -> Path | None:
    """The path of a credential-like key that the schema does not declare, if there is one."""
    if not _REVERSED_KEY.search(_fold(text)[::-1]):
        return None
    return _first_suspect(arguments, _declared_names(contract))


def _fold(text: bytes) -> bytes:
    return text.lower().translate(None, b"_-")


def _first_suspect(value: Any, declared: frozenset[str]) -> Path | None:
    for step, member in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(step, str) and step not in declared:
            name = _fold(step.encode())
            if name in _NAMES or name.endswith(_ENDINGS):
                return (step,)
        if member and isinstance(member, (dict, list)):
            below = _first_suspect(member, frozenset() if step in _FREE_FORM else declared)
            if below:
                return (step, *below)
    return None


@cache
def _declared_names(contract: schemas.Contract) -> frozenset[str]:
    names: set[str] = set()
    followed: set[str] = set()
    pending: list[Any] = [{"$ref": contract.request_path}]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            names.update(node.get("properties", ()))
            pending += node.values()
            if isinstance(reference := node.get("$ref"), str) and reference not in followed:
                followed.add(reference)
                pending.append(schemas.load(contract.release, reference))
    return frozenset(names)
