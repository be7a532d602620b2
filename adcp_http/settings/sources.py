"""Reads values from the environment and the TOML file, and refuses slips in their names."""

import os
import re
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_settings import (
    EnvSettingsSource,
)

from adcp_http.settings.fields import declared_variables, spelling_of
from adcp_http.settings.problems import ConfigError, nearest, syntax_problem, unknown_setting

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
        for key, value in _entries(tables, names, path):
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
    tables: dict[str, Any], known: dict[str, str], path: Path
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
                if key not in known:
                    raise ConfigError(
                        unknown_setting(key, f"in {path}", known, homes.get(_plain(name)))
                    )
                yield key, value
        elif meant := nearest(section, sections, 0.8):
            raise ConfigError(f"Unknown section [{written}] in {path}: did you mean [{meant}]?")


def _plain(name: str) -> str:
    return name.strip().lower().replace("-", "_")
