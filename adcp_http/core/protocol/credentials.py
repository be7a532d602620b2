"""Finds credentials that a buyer put among the arguments instead of on the transport."""

import re
from functools import cache
from typing import Any

from adcp_http.core.protocol import schemas
from adcp_http.core.protocol.violations import Path

_NAMES = frozenset({"authorization", "bearer", "jwk", "jwks", "jwksuri"})
_ENDINGS = (
    "accesstoken", "apikey", "authtoken", "bearertoken", "clientsecret", "password", "privatekey",
    "refreshtoken",
)  # fmt: skip
# Read backwards, every suspect key starts with the same two bytes, which a search finds fastest.
_TAILS = "|".join(key[::-1] for key in (*_ENDINGS, *(f'"{name}' for name in sorted(_NAMES))))
_REVERSED_KEY = re.compile(f':"(?:{_TAILS})'.encode())
_FREE_FORM = {"context", "ext"}


def find_credential(arguments: Any, text: bytes, contract: schemas.Contract) -> Path | None:
    """The path of a credential-like key that the schema does not declare, if there is one."""
    if not _REVERSED_KEY.search(text.lower().translate(None, b"_-")[::-1]):
        return None
    return _first_suspect(arguments, _declared_names(contract))


def _first_suspect(value: Any, declared: frozenset[str]) -> Path | None:
    for step, member in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(step, str) and step not in declared:
            name = step.lower().replace("_", "").replace("-", "")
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
