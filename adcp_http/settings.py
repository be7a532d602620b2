"""Declares options, and reads them from keyword arguments, then the environment, then TOML."""

import difflib
import os
import re
import sys
import tomllib
import unicodedata
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple, Self, cast

from pydantic import (
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    ValidationError,
    model_validator,
)
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from adcp_http import json


class ConfigError(Exception):
    """A set-up that cannot work. The message is one line that names the setting and the fix."""


def nearest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(name, list(known), 1, cutoff)), None)


def unknown_setting(name: str, where: str, known: Iterable[str], meant: str | None = None) -> str:
    if meant := meant or nearest(name, known, 0.75):
        return f"Unknown setting {name} {where}: did you mean {meant}?"
    section = name.rpartition(".")[0]
    allowed = ", ".join(sorted(key for key in known if key.startswith(section)))
    return f"Unknown setting {name} {where}: the settings are {allowed}"


def syntax_problem(text: str, error: Exception) -> str:
    """A TOML or JSON parser's message, and the character behind it if an editor hides that."""
    if not (place := re.search(r"line (\d+),? column (\d+)", str(error))):
        return str(error)
    line, column = text.split("\n")[int(place[1]) - 1], int(place[2])
    for position, character in enumerate(line[column - 1 :], column):
        is_quote = unicodedata.category(character) in ("Pi", "Pf")
        if is_quote or not (character.isprintable() or character == "\t"):
            name = unicodedata.name(character, "control character").lower()
            fix = "a plain quote" if is_quote else "a plain space, or nothing,"
            return (
                f"{error}. Line {place[1]}, column {position} has a {name} "
                f"(U+{ord(character):04X}): type {fix} in its place"
            )
    return str(error)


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
        return json.decode(value)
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


DEFAULT_FILE = Path("config.toml")
_SERVICE_LINK = re.compile(r"\w+_(PORT=(tcp|udp|sctp)://|PORT_\d+_|SERVICE_(HOST|PORT))")


class Given(NamedTuple):
    value: Any
    origin: str


def read_text(path: Path) -> str:
    """Reads a file that a person edits."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8: save it with that encoding") from None
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}") from None


def variables() -> dict[str, str]:
    """The variables that are set, but for those that Kubernetes sets for a Service named `mcp…`."""
    found = {name.upper(): value.strip() for name, value in os.environ.items()}
    return {
        name: value
        for name, value in found.items()
        if value and not (name.startswith("MCP_") and _SERVICE_LINK.match(f"{name}={value}"))
    }


def unread_file(config_file: Path | None, module: str) -> str | None:
    """Says so if a `config.toml` lies where the agent was imported from, and no file is read."""
    beside = getattr(sys.modules.get(module), "__file__", None)
    folders = [*sys.path, str(Path(beside).parent)] if beside else sys.path
    for path in () if config_file else (Path(folder, DEFAULT_FILE) for folder in folders):
        if os.path.isfile(path):  # noqa: PTH113 (`Path.is_file` raises for a closed folder)
            return f"{path} is not read, as it is not in {Path.cwd()}: set MCP_CONFIG_FILE={path}"
    return None


class Environment(EnvSettingsSource):
    def __call__(self) -> dict[str, Any]:
        fields = self.settings_cls.model_fields
        names = {env: name for name, field in fields.items() if (env := spelling_of(field).env)}
        given = variables()
        self._refuse_slips(given, set(names))
        return {
            name: Given(value, env)
            for env, name in names.items()
            if (value := given.get(env.upper()))
        }

    def _refuse_slips(self, given: dict[str, str], known: set[str]) -> None:
        """Other programs have `MCP_` variables too, so only a near miss of ours is refused."""
        for name in given:
            unknown = name.startswith("MCP_") and name not in declared_variables
            if unknown and (meant := nearest(name, known, 0.92)):
                raise ConfigError(unknown_setting(name, "in the environment", known, meant))


class TomlFile(EnvSettingsSource):
    def __call__(self) -> dict[str, Any]:
        named = self.current_state.get("config_file")
        if named is None and not DEFAULT_FILE.is_file():
            return {}
        path = Path(named.value if isinstance(named, Given) else named or DEFAULT_FILE)
        try:
            tables = tomllib.loads(text := read_text(path))
        except tomllib.TOMLDecodeError as error:
            raise ConfigError(f"{path} is not valid TOML: {syntax_problem(text, error)}") from None

        fields = self.settings_cls.model_fields
        names = {key: name for name, field in fields.items() if (key := spelling_of(field).toml)}
        found = {"config_file": Given(path, "the working directory")}
        shared = cast(type[Settings], self.settings_cls).shared_sections
        for key, value in _entries(tables, names, path, shared):
            name = names[key]
            if name in found:
                raise ConfigError(f"{key} is set twice in {path}: keep one")
            value = value.strip() if isinstance(value, str) else value
            anchor = spelling_of(fields[name]).anchor
            if value != "":
                value = anchor(value, path.absolute().parent) if anchor else value
                found[name] = Given(value, f"{key} in {path}")
        return found


def _entries(
    tables: dict[str, Any], known: dict[str, str], path: Path, shared: Container[str]
) -> Iterator[tuple[str, Any]]:
    """Yields our keys. Sections of other programs may share the file; slips may not."""
    sections = {key.partition(".")[0] for key in known}
    homes = {name: key for key, name in known.items()} | {k.partition(".")[2]: k for k in known}
    for written, table in tables.items():
        section = _plain(written)
        if not isinstance(table, dict):
            if section in sections:
                raise ConfigError(f"{written} in {path} must be a table: write [{section}]")
            if section in homes:
                raise ConfigError(f"{written} in {path} needs its section: {homes[section]}")
        elif section in sections:
            for name, value in table.items():
                key = f"{section}.{_plain(name)}"
                if key in known:
                    yield key, value
                elif section not in shared:
                    raise ConfigError(
                        unknown_setting(key, f"in {path}", known, homes.get(_plain(name)))
                    )
        elif meant := nearest(section, sections, 0.8):
            raise ConfigError(f"Unknown section [{written}] in {path}: did you mean [{meant}]?")


def _plain(name: str) -> str:
    return name.strip().lower().replace("-", "_")


class Settings(BaseSettings):
    """A group of options, each declared with `option`."""

    model_config = SettingsConfigDict(
        extra="forbid",
        frozen=True,
        hide_input_in_errors=True,
        str_strip_whitespace=True,
        allow_inf_nan=False,
        defer_build=True,
    )

    shared_sections: ClassVar[tuple[str, ...]] = ()
    """Sections of the file in which another group has keys too."""

    config_file: Path | None = option(
        None, "MCP_CONFIG_FILE", None, "The TOML file. Unset: `./config.toml`, if there is one."
    )
    _origins: dict[str, str] = PrivateAttr(default_factory=dict)

    def origin_of(self, name: str) -> str:
        """Where an option's value came from, in words."""
        return self._origins.get(name, "default")

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return init_settings, Environment(settings_cls), TomlFile(settings_cls)

    @model_validator(mode="wrap")
    @classmethod
    def _explain(cls, data: dict[str, Any], validate: ModelWrapValidatorHandler[Self]) -> Self:
        given = {
            name: value if isinstance(value, Given) else Given(value, "an argument")
            for name, value in data.items()
        }
        try:
            settings = validate({name: entry.value for name, entry in given.items()})
        except ValidationError as error:
            raise ConfigError(cls._describe(error.errors()[0], given)) from None
        settings._origins = {name: entry.origin for name, entry in given.items()}
        return settings

    @classmethod
    def _describe(cls, error: ErrorDetails, given: dict[str, Given]) -> str:
        problem = error["msg"].removeprefix("Value error, ")
        if not error["loc"]:
            return problem
        name = str(error["loc"][0])
        if name not in cls.model_fields:
            return unknown_setting(name, "given as an argument", cls.model_fields)
        value, origin = given[name]
        shown = "" if spelling_of(cls.model_fields[name]).secret else f" {value!r}"
        return f"Bad {name}{shown}, from {origin}: {problem}"
