"""Declares an option, and the types that read what people type."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BeforeValidator,
    Field,
)
from pydantic.fields import FieldInfo

from adcp_http import jsontext

_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,15})?) *(?:([kmg])i?)?b?")

declared_variables: set[str] = set()
"""Those of every group of options that is loaded, an agent's own included."""


@dataclass(frozen=True)
class Spelling:
    """How an option is written outside Python."""

    env: str | None
    toml: str | None
    secret: bool
    anchor: Callable[[Any, Path], Any] | None


def option(
    default: Any,
    env: str | None,
    toml: str | None,
    description: str,
    *,
    secret: bool = False,
    anchor: Callable[[Any, Path], Any] | None = None,
    **constraints: Any,
) -> Any:
    """Declares a setting. `anchor` makes a value from the TOML file relative to its folder."""
    field: Any = Field(default, description=description, repr=not secret, **constraints)
    field.metadata.append(Spelling(env, toml, secret, anchor))
    if env:
        declared_variables.add(env)
    return field


def spelling_of(field: FieldInfo) -> Spelling:
    return next(item for item in field.metadata if isinstance(item, Spelling))


def beside_file(value: Any, folder: Path) -> Any:
    """The `anchor` of an option that is a path."""
    if not isinstance(value, str):
        return value
    try:
        return folder / Path(value).expanduser()
    except RuntimeError:  # No such user, so the ~ is part of a name, as in Office's lock files.
        return folder / value


def split_list(value: Any) -> Any:
    """Reads a comma-separated list or a JSON array."""
    if not isinstance(value, str):
        return value
    if value.lstrip("[ ").startswith(('"', "]")):
        return jsontext.decode(value)
    return [item.strip() for item in value.split(",") if item.strip()]


def ascii_host(name: str) -> str:
    """A host name as browsers encode it (UTS 46). Raises ValueError.

    The `idna` codec, which `socket` also uses, would turn `straße` into another domain, `strasse`.
    """
    if name.isascii():
        return name
    import idna

    return idna.encode(name, uts46=True, std3_rules=True).decode()


def _size(value: Any) -> Any:
    if not isinstance(value, str | bool):
        return value
    if not (found := _SIZE.fullmatch(str(value).strip().lower())):
        raise ValueError("write a number of bytes, or a size such as 512kb or 16mb")
    return int(float(found[1]) * 1024 ** " kmg".index(found[2] or " "))


Size = Annotated[int, BeforeValidator(_size)]
TextList = Annotated[tuple[str, ...], BeforeValidator(split_list)]
AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
