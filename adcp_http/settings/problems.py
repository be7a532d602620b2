"""A set-up that cannot work, and the words for it."""

import difflib
from collections.abc import Iterable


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
