"""Writes docs/options.md from the options model: `make docs`."""

from adcp_http import HttpTransportOptions
from adcp_http.seller.agent import SellerOptions
from adcp_http.settings import spelling_of
from tests.support.programs import ROOT

PAGE = ROOT / "docs/options.md"
INTRODUCTION = """\
# Options

Each option can be a keyword of `HttpTransportOptions`, a variable, or a key in a TOML file. They
win in that order. [config/example.toml](../config/example.toml) is a file to start from.

- The file is `MCP_CONFIG_FILE`, else `./config.toml` if there is one. It is UTF-8, and paths in it
  are relative to it. Other programs' sections may share it.
- A list in a variable is separated by commas, or is a JSON array. An empty variable is unset,
  and so is one that Kubernetes sets for a Service, such as `MCP_PORT=tcp://…`.
- A bad value, an unknown key, or a near miss of a section's or a variable's name stops start-up,
  with one line that names it. `adcp-http check` prints every value and where it came from.
- `[seller]` is read by the [reference seller](seller.md) alone, so it has no keywords.
"""
SECTION_ORDER = ["transport", "session", "security", "auth", "store", "adcp"]
HEADER = "| Keyword | Variable | TOML key | Default | Meaning |\n|---|---|---|---|---|\n"


def code(value):
    if value is None or value in ((), {}, [], ""):
        return ""
    if isinstance(value, bool):
        return f"`{str(value).lower()}`"
    return f"`{', '.join(value) if isinstance(value, tuple | list) else value}`"


def render():
    sections = {name: [] for name in SECTION_ORDER}
    for name, field in (SellerOptions.model_fields | HttpTransportOptions.model_fields).items():
        spelling = spelling_of(field)
        section, _, key = (spelling.toml or "transport.").partition(".")
        keyword = name if name in HttpTransportOptions.model_fields else None
        cells = [*map(code, (keyword, spelling.env, key, field.default)), field.description]
        sections.setdefault(section, []).append(f"| {' | '.join(cells)} |\n")
    sections["seller"] = sections.pop("seller")
    tables = (f"\n## [{name}]\n\n{HEADER}{''.join(rows)}" for name, rows in sections.items())
    return INTRODUCTION + "".join(tables)


if __name__ == "__main__":
    PAGE.write_text(render())
