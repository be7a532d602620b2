"""All the `Pages` of one agent, joined: their routes, menu, hooks, templates and stylesheet."""

import hashlib
import re
from collections.abc import Callable, Sequence
from functools import cache
from itertools import cycle
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined, pass_context
from jinja2.runtime import Context
from markupsafe import Markup, escape
from starlette.routing import compile_path

from adcp_http.console import charts, formats, urls
from adcp_http.console.registry import Endpoint, Pages
from adcp_http.settings import ConfigError

HERE = Path(__file__).parent

_WEB_ADDRESS = re.compile(r"https?://[^\s\x00-\x1f\\]+", re.IGNORECASE)


class Site:
    def __init__(self, main: Sequence[Pages], system: Sequence[Pages]) -> None:
        """The two are the groups of the menu."""
        self._pages = every = [*main, *system]
        self.menu = [[e for p in group for e in p.endpoints if e.nav] for group in (main, system)]
        self.endpoints = [endpoint for pages in every for endpoint in pages.endpoints]
        _refuse_repeats(self.endpoints)
        # /invoices/export is found before /invoices/{id}, in whichever order they were added.
        by_rank = sorted(self.endpoints, key=lambda endpoint: endpoint.path.count("{"))
        self._routes = [(compile_path(endpoint.path)[0], endpoint) for endpoint in by_rank]
        self.templates = _environment(*(pages.templates for pages in every if pages.templates))
        styles = dict.fromkeys(pages.stylesheet for pages in every if pages.stylesheet)
        self.assets = {
            "console.css": b"".join(map(Path.read_bytes, [HERE / "static/console.css", *styles])),
            "console.js": (HERE / "static/console.js").read_bytes(),
            "icon.svg": (HERE / "static/icon.svg").read_bytes(),
        }
        self.version = hashlib.sha256(b"".join(self.assets.values())).hexdigest()[:12]

    def find(self, path: str, *, posted: bool) -> tuple[Endpoint, dict[str, str]] | None:
        for pattern, endpoint in self._routes:
            if (endpoint.kind == "action") == posted and (found := pattern.fullmatch(path)):
                parts = found.groupdict()
                return endpoint, {name: urls.unescape(part) for name, part in parts.items()}
        return None

    def hooks(self, name: str) -> list[Callable[..., Any]]:
        return [hook for pages in self._pages for hook in pages.hooks[name]]


def _refuse_repeats(endpoints: Sequence[Endpoint]) -> None:
    seen = set()
    for endpoint in endpoints:
        if (route := (endpoint.kind == "action", re.sub("{.*?}", "{}", endpoint.path))) in seen:
            raise ConfigError(f"The console already has {endpoint.path}: give yours another path")
        seen.add(route)


@cache
def _environment(*folders: Path) -> Environment:
    environment = Environment(
        loader=FileSystemLoader([HERE / "templates", *folders]),
        autoescape=True,
        undefined=StrictUndefined,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {name: _in_visits_formats(name) for name in formats.FILTERS}
    environment.filters |= {"words": formats.words, "json": formats.as_json, "headed": _headed}
    environment.tests["web_address"] = lambda text: bool(_WEB_ADDRESS.fullmatch(str(text)))
    environment.tests["moment"] = formats.is_moment
    environment.globals["plot"] = charts.plot
    return environment


def _in_visits_formats(name: str) -> Callable[..., Any]:
    @pass_context
    def format_value(context: Context, *arguments: Any) -> Any:
        return getattr(context["visit"].formats, name)(*arguments)

    return format_value


def _headed(cells: Markup, columns: Sequence[str]) -> Markup:
    """Tells each cell its column, which a phone shows beside it. Escaped text has no `<td`."""
    first, *rest = str(escape(cells)).split("<td")
    marked = (
        f'<td data-label="{escape(column.lstrip(">"))}"{" data-number" * column.startswith(">")}'
        + cell
        for column, cell in zip(cycle(columns), rest)
    )
    return Markup(first + "".join(marked))
