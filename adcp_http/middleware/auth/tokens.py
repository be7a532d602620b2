"""Static tokens: as configured, or generated into a file."""

import os
import re
import secrets
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from adcp_http import json
from adcp_http.caller import RESERVED_NAMES, AuthInfo
from adcp_http.settings import ConfigError, read_text

TOKEN_FILE = Path(".adcp/token")
GENERATED_NAME = "default"

# No colon: every other kind of principal has one, so none can pass for a token's name.
_NAME = re.compile(r"\w[\w .@+-]{0,127}")
_TOKEN = re.compile(r"[!-~]+")


def check_name(name: str, whose: str) -> str:
    """Never shows the name, which may be a token written in the wrong place."""
    if not _NAME.fullmatch(name):
        raise ValueError(f"the name of {whose} must be 1 to 128 letters, digits or . @ + - _")
    if name in RESERVED_NAMES:
        raise ValueError(f"the name {name} is kept for callers with no token: choose another")
    return name


def parse_tokens(value: Any) -> dict[str, tuple[str, ...]]:
    """Reads `name:token,…`, or a table of name to token or tokens. Errors show no token."""
    found: dict[str, tuple[str, ...]] = {}
    seen = set()
    for number, (name, token) in enumerate(_pairs(value), 1):
        name = check_name(str(name).strip(), f"entry {number}")
        if not isinstance(token, str) or not _TOKEN.fullmatch(token := token.strip()):
            raise ValueError(f"the token of entry {number} must be ASCII text with no spaces")
        if token in seen:
            raise ValueError(f"entry {number} repeats an earlier token: give each caller its own")
        seen.add(token)
        found[name] = (*found.get(name, ()), token)
    return found


def parse_token_scopes(value: Any) -> dict[str, list[Any]]:
    """Reads `name:scope scope,…`, or a table of name to scopes."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = json.decode(value)
    found: dict[str, list[Any]] = {}
    if isinstance(value, Mapping):  # A name with an empty list must be refused, and not dropped.
        found = {str(name).strip(): [] for name in value}
    for name, scopes in _pairs(value, "name:scope scope"):
        found.setdefault(str(name).strip(), []).append(scopes)
    return found


def _pairs(value: Any, form: str = "name:token") -> list[tuple[Any, Any]]:
    if isinstance(value, str):
        is_json = value.lstrip().startswith(("{", "["))
        value = json.decode(value) if is_json else re.split("[,\n]", value)
    if isinstance(value, Mapping):
        return [
            (name, token)
            for name, tokens in value.items()
            for token in (tokens if isinstance(tokens, list | tuple) else [tokens])
        ]
    if isinstance(value, list | tuple):
        entries = [str(entry).partition(":") for entry in value if str(entry).strip()]
        if all(colon for _, colon, _ in entries):
            return [(name, token) for name, _, token in entries]
    raise ValueError(f"write {form}, with commas between callers")


class StaticTokens:
    """A dict compares a guess only once its SipHash has matched, so timing says nothing of it."""

    def __init__(
        self,
        tokens: Mapping[str, Sequence[str]],
        common_scopes: Sequence[str],
        own_scopes: Mapping[str, Sequence[str]],
    ) -> None:
        self._callers: dict[bytes, AuthInfo] = {}
        for name, secrets_of_name in tokens.items():
            scopes = tuple(dict.fromkeys([*common_scopes, *own_scopes.get(name, ())]))
            caller = AuthInfo(name, scopes, all_scopes=name not in own_scopes)
            self._callers |= {token.encode(): caller for token in secrets_of_name}

    def caller_of(self, token: bytes) -> AuthInfo | None:
        return self._callers.get(token)


def generated_token(path: Path) -> str:
    """The token in `path`, made if there is none. Workers that start together get the same."""
    try:
        if not path.exists():
            _create(path)
    except OSError as error:
        raise ConfigError(
            f"Cannot write a token to {path}: {error.strerror}. Set MCP_AUTH_TOKENS=name:token"
        ) from None
    token = read_text(path).strip()
    if not _TOKEN.fullmatch(token):
        raise ConfigError(f"{path} must hold one token: delete the file to have a new one made")
    return token


def _create(path: Path) -> None:
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with suppress(FileExistsError), path.with_name(".gitignore").open("x") as ignore:
        ignore.write("*\n")
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:  # mode 0600
        draft.write(secrets.token_hex(24) + "\n")
        draft.flush()
        os.fsync(draft.fileno())
        with suppress(FileExistsError):
            os.link(draft.name, path)  # appears whole, and only the first worker's does
