"""Decides which release answers a call, and whether its arguments are fit to use."""

import re
from functools import cache
from typing import Any

from adcp_http import json
from adcp_http.core import limits
from adcp_http.core.call import Call
from adcp_http.core.errors import AdcpError
from adcp_http.core.protocol import schemas, tolerance
from adcp_http.core.protocol.schemas import Contract
from adcp_http.core.protocol.versions import Versions, release_of
from adcp_http.core.protocol.violations import Path, Violation, find_violations, schema_error
from adcp_http.json import InvalidJson, Json

_NAMES = frozenset({"authorization", "bearer", "jwk", "jwks", "jwksuri"})
_ENDINGS = (
    "accesstoken", "apikey", "authtoken", "bearertoken", "clientsecret", "password", "privatekey",
    "refreshtoken",
)  # fmt: skip
# Read backwards, every suspect key starts with the same two bytes, which a search finds fastest.
_TAILS = "|".join(key[::-1] for key in (*_ENDINGS, *(f'"{name}' for name in sorted(_NAMES))))
_REVERSED_KEY = re.compile(f':"(?:{_TAILS})'.encode())
_LOWER_CASE = bytes(range(256)).lower()
_FREE_FORM = {"context", "ext"}


def find_credential(arguments: Any, text: bytes, contract: schemas.Contract) -> Path | None:
    """The path of a credential-like key that the schema does not declare, if there is one."""
    if not _REVERSED_KEY.search(text.translate(_LOWER_CASE, b"_-")[::-1]):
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


_KEY = re.compile(r"[A-Za-z0-9_.:-]{16,255}")


def admit(call: Call, versions: Versions) -> None:
    """Sets the call's version and contract, or raises the `AdcpError` that refuses it."""
    _read_arguments(call)
    valid = _choose_release(call, versions) or _repair(call, versions)
    if call.version != "3.0" and (
        path := find_credential(call.arguments, call.text, call.contract)
    ):
        if path[0] == "context":
            call.context = None
        raise AdcpError(
            "CREDENTIAL_IN_ARGS",
            "Credentials go in the Authorization header, never in arguments. Rotate this one",
            field=Violation(path, "", "").field,
        )
    if not valid:
        validator, request = call.contract.request, _declared_part(call.arguments, call.contract)
        violations = find_violations(validator, request, len(call.text), briefly=_is_stranger(call))
        raise schema_error(call.options.schema_error_code, violations)


def scope_refusal(call: Call) -> AdcpError | None:
    if call.auth_info is None:
        return AdcpError("AUTH_MISSING", "This request needs credentials")
    if missing := call.auth_info.missing_scopes(call.tool.scopes):
        return AdcpError(
            "SCOPE_INSUFFICIENT",
            f"The credentials lack scope {' '.join(missing)}, which {call.tool.name} needs",
            suggestion="Ask the seller for it, then send the request again with the same key",
        )
    return None


def idempotency_key(call: Call) -> str | None:
    """The key that this call must be run once for, if any."""
    key, tool = call.arguments.get("idempotency_key"), call.tool
    if key is None or not tool.replays:
        return None
    if not tool.mutating and (call.auth_info is None or call.version == "3.0"):
        return None
    if not isinstance(key, str) or not _KEY.fullmatch(key):
        violation = Violation(("idempotency_key",), "pattern", f"must match {_KEY.pattern}")
        raise schema_error(call.options.schema_error_code, [violation])
    return key


def _read_arguments(call: Call) -> None:
    if not isinstance(call.arguments, dict):
        if not json.is_object_text(call.arguments):
            violation = Violation((), "type", "must be an object")
            raise schema_error(call.options.schema_error_code, [violation])
        texts = _Texts(call)
        texts.adopt(texts.decode(call.arguments, ()))
        return
    try:
        call.text = json.encode_exactly(call.arguments)
    except (TypeError, ValueError, RecursionError) as error:
        raise AdcpError(call.options.schema_error_code, f"Not JSON: {error}") from None
    limits.check(call.arguments, call.text, call.options, anonymous=_is_stranger(call))
    if isinstance(context := call.arguments.get("context"), dict):
        call.context = context


def _is_stranger(call: Call) -> bool:
    return call.auth_info is None and call.http is not None


def _choose_release(call: Call, versions: Versions) -> bool:
    """Returns whether the arguments are valid in the release chosen."""
    contracts, pinned = call.tool.contracts, call.arguments.get("adcp_major_version") is None
    first = None
    for version in versions.candidates(call.arguments):
        contract = contracts.get(version) or contracts.get(release_of(version))
        if contract is None:
            continue
        call.version, call.contract = version, contract
        if _is_valid(call, contract):
            return True
        first = first or (version, contract)
        if pinned:
            break
    if first is None:
        raise versions.unsupported(f"{call.tool.name} exists only in AdCP {', '.join(contracts)}")
    call.version, call.contract = first
    return False


def _repair(call: Call, versions: Versions) -> bool:
    """Replaces refused arguments with what they were meant as. Returns whether that is valid."""
    sent, text, refusing = call.arguments, call.text, call.contract
    # A major version alone leaves the release open, and each knows other fields.
    is_open = sent.get("adcp_major_version") is not None and sent.get("adcp_version") is None
    for contract in call.tool.contracts.values() if is_open else (refusing,):
        texts = _Texts(call, text)
        repaired = tolerance.repair(sent, text, contract, texts.decode)
        if repaired is not sent:
            texts.adopt(repaired)
            if _choose_release(call, versions):
                return True
    return False


class _Texts:
    """JSON that was sent as text, held to the limits that the request itself has."""

    def __init__(self, call: Call, around: bytes = b"") -> None:
        self._call = call
        self._texts = limits.EmbeddedTexts(call.options, around, anonymous=_is_stranger(call))

    def decode(self, text: str, path: Path) -> Any:
        try:
            return self._texts.decode(text)
        except InvalidJson as error:
            raise self._refusal(path, error) from None

    def adopt(self, arguments: Json) -> None:
        self._call.arguments = arguments
        _read_arguments(self._call)
        try:
            self._texts.check_nesting(self._call.text)
        except InvalidJson as error:
            raise self._refusal((), error) from None

    def _refusal(self, path: Path, error: InvalidJson) -> AdcpError:
        violation = Violation(path, "type", f"has JSON sent as text, which is refused. {error}")
        return schema_error(self._call.options.schema_error_code, [violation])


def _is_valid(call: Call, contract: Contract) -> bool:
    try:
        return contract.request.is_valid(_declared_part(call.arguments, contract))
    except ValueError:
        # Only a caller in this process can pass a date, a model or the like.
        call.arguments = json.decode(call.text)
        return contract.request.is_valid(_declared_part(call.arguments, contract))


def _declared_part(arguments: Json, contract: Contract) -> Json:
    if undeclared := contract.undeclared_envelope:
        return {name: value for name, value in arguments.items() if name not in undeclared}
    return arguments
