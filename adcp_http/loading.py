"""Finds the server that `MCP_SERVER` names, and builds the app behind `adcp_http:app`."""

import sys
from importlib import import_module
from pathlib import Path

from adcp_http.factory import AdcpApp, create_app
from adcp_http.options import HttpTransportOptions
from adcp_http.server import AdcpServer
from adcp_http.settings import ConfigError

REFERENCE_SELLER = "adcp_http.seller:server"


def load_server(options: HttpTransportOptions) -> AdcpServer:
    target = options.server or REFERENCE_SELLER
    bad = f"Bad server {target!r}, from {options.origin_of('server')}"
    module_name, _, attribute = (part.strip() for part in target.partition(":"))
    if not (attribute and all(name.isidentifier() for name in module_name.split("."))):
        raise ConfigError(f"{bad}: write it as module:attribute, such as seller:server")
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise ConfigError(f"{bad}: there is no module {module_name} in {here}") from None
    server = getattr(module, attribute, None)
    if not isinstance(server, AdcpServer):
        found = "does not exist" if server is None else f"is a {type(server).__qualname__}"
        raise ConfigError(f"{bad}: it must be an AdcpServer, but {attribute} {found}")
    return server


def default_app() -> AdcpApp:
    try:
        options = HttpTransportOptions()
        app = create_app(load_server(options), options)
    except ConfigError as error:
        raise SystemExit(f"adcp-http: {error}") from None
    except AttributeError as error:
        # Left as it is, this would be reported as `adcp_http` having no `app`.
        raise RuntimeError("The server could not be loaded") from error
    if token_file := app.edge.token_file:
        print(
            f"adcp-http: no auth is set up, so the bearer token is in {token_file}", file=sys.stderr
        )
    return app
