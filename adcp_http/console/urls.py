"""Any text as one part of a path.

Servers and proxies decode `%2F` and resolve `..`, so a buyer's id is escaped with `~` instead.
"""

from collections.abc import Mapping
from string import Formatter
from typing import Any
from urllib.parse import quote, unquote, urlencode


def fill(path: str, values: Mapping[str, Any]) -> str:
    """Values that the path does not name make the query. Empty ones are left out of that."""
    named = {name for _, name, _, _ in Formatter().parse(path) if name}
    filled = path.format_map({name: _escape(str(values[name])) for name in named})
    query = [(k, v) for k, v in values.items() if k not in named and v is not None and v != ""]
    return f"{filled}?{urlencode(query, errors='replace')}" if query else filled


def _escape(text: str) -> str:
    quoted = quote(text, safe="@", errors="replace").replace("~", "%7E").replace("%", "~")
    return quoted if quoted.strip(".") else quoted.replace(".", "~2E")


def unescape(part: str) -> str:
    return unquote(part.replace("~", "%"))
