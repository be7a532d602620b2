"""How the edge's options are read from what people type."""

import re
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator

from adcp_http import jsontext
from adcp_http.edge.addresses import parse_trust
from adcp_http.edge.csp import merge_policy
from adcp_http.edge.names import check_secure_url, parse_host_pattern, parse_origin
from adcp_http.edge.tokens import check_name, parse_tokens
from adcp_http.settings import TextList, split_list

Algorithm = Literal[
    "RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"
]
_PATH = re.compile(r"(?:/(?!\.+(?:/|$))[\w.~!$&'()*+,;=@-]+)*", re.ASCII)
_SCOPE = re.compile(r"[!#-\[\]-~]+")


def _origins(entries: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(
        entry if entry == "*" else parse_origin(entry) or _not_origin(entry) for entry in entries
    )


def _not_origin(entry: str) -> str:
    raise ValueError(
        f"{entry!r} is not an origin: write https://app.example.com, with no path, or *"
    )


def _hosts(entries: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(parse_host_pattern(entry) or _not_host(entry) for entry in entries)


def _not_host(entry: str) -> str:
    raise ValueError(f"{entry!r} is not a host: write a name, name:port, *.name or *")


def _base_path(text: str) -> str:
    path = f"/{text.strip().strip('/')}".rstrip("/")
    if not _PATH.fullmatch(path):
        raise ValueError("write a path such as /sales, with no host and no query")
    return path


def _trust(value: Any) -> str | None:
    entries = split_list(value)
    text = ", ".join(map(str, entries)) if isinstance(entries, list | tuple) else str(value)
    if value is None or text.lower() in ("", "false"):
        return None
    parse_trust(text)
    return text


def _policy(value: Any) -> str | None:
    text = str(value).strip()
    if value is None or text.lower() in ("", "true"):
        return None
    if text.lower() == "false":
        return "false"
    merge_policy(text)
    return text


def _framing(value: Any) -> str:
    text = str(value).strip().upper()
    return "false" if text == "FALSE" else text


def _scopes(entries: tuple[str, ...]) -> tuple[str, ...]:
    scopes = tuple(scope for entry in entries for scope in entry.split())
    if not all(map(_SCOPE.fullmatch, scopes)):
        raise ValueError("a scope is ASCII text with no quotes or backslashes")
    return scopes


def _algorithms(value: Any) -> Any:
    entries = split_list(value)
    if not isinstance(entries, list | tuple):
        return entries
    spelt = {name.lower(): name for name in get_args(Algorithm)}
    return [spelt.get(str(entry).strip().lower(), entry) for entry in entries]


def _principals(names: dict[str, str]) -> dict[str, str]:
    return {subject: check_name(name, repr(subject)) for subject, name in names.items()}


def _table(value: Any) -> Any:
    return jsontext.decode(value) if isinstance(value, str) else value


Algorithms = Annotated[tuple[Algorithm, ...], BeforeValidator(_algorithms)]
BasePath = Annotated[str, AfterValidator(_base_path)]
Framing = Annotated[Literal["DENY", "SAMEORIGIN", "false"], BeforeValidator(_framing)]
Hosts = Annotated[TextList, AfterValidator(_hosts)]
Origins = Annotated[TextList, AfterValidator(_origins)]
Policy = Annotated[str | None, BeforeValidator(_policy)]
Principals = Annotated[dict[str, str], BeforeValidator(_table), AfterValidator(_principals)]
Scopes = Annotated[TextList, AfterValidator(_scopes)]
SecureUrl = Annotated[str, AfterValidator(check_secure_url)]
Tokens = Annotated[dict[str, tuple[str, ...]], BeforeValidator(parse_tokens)]
TrustProxy = Annotated[str | None, BeforeValidator(_trust)]
