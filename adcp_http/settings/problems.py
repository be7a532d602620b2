"""A set-up that cannot work, and the words for it."""

import difflib
import re
import unicodedata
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
