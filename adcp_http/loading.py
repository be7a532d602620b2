"""Finds the agent that `MCP_SERVER` names, and builds the app behind `adcp_http:app`."""

import gc
import logging
import sys
from importlib import import_module
from pathlib import Path

from adcp_http.applications import AdcpApp, create_app
from adcp_http.options import HttpTransportOptions
from adcp_http.server import AdcpServer
from adcp_http.settings import ConfigError

log = logging.getLogger(__name__)

REFERENCE_SELLER = "adcp_http.seller:server"

COLLECT_AFTER_OBJECTS = 50_000
"""Python's 700 has the collector walk a large reply many times while it is being built."""


def load_app(options: HttpTransportOptions) -> AdcpApp:
    """For a process that runs nothing but the agent."""
    gc.set_threshold(COLLECT_AFTER_OBJECTS)  # First, so that the user's module has the last word.
    found = _load(options)
    if isinstance(found, AdcpApp):
        return found
    app = create_app(found, options)
    _warn_of_another_store(app)
    return app


def load_server(options: HttpTransportOptions) -> AdcpServer:
    """For work that takes no HTTP request, and so needs no auth."""
    found = _load(options)
    if isinstance(found, AdcpApp):
        found.server.runtime = found.runtime
        return found.server
    return found


def default_app() -> AdcpApp:
    try:
        return load_app(HttpTransportOptions())
    except ConfigError as error:
        raise SystemExit(f"adcp-http: {error}") from None
    except AttributeError as error:
        # Left as it is, this would be reported as `adcp_http` having no `app`.
        raise RuntimeError("The server could not be loaded") from error


def _warn_of_another_store(app: AdcpApp) -> None:
    module_name = (app.options.server or REFERENCE_SELLER).partition(":")[0].strip()
    store = app.server.store_under(app.options)
    for name, other in vars(sys.modules[module_name]).items():
        is_same_agent = isinstance(other, AdcpApp) and other.server is app.server
        if is_same_agent and app.server.store_under(other.options) is not store:
            log.warning(
                "%s uses %r, and knows no buy or key in %r. To use that, name %s:%s instead",
                app.options.server, store, other.runtime.store, module_name, name,
            )  # fmt: skip


def _load(options: HttpTransportOptions) -> AdcpServer | AdcpApp:
    target = options.server or REFERENCE_SELLER
    bad = f"Bad server {target!r}, from {options.origin_of('server')}"
    module_name, _, attribute = (part.strip() for part in target.partition(":"))
    is_module = all(name.isidentifier() for name in module_name.split("."))
    if not (attribute and is_module) or module_name.endswith(".py"):
        raise ConfigError(f"{bad}: write it as module:attribute, such as seller:server")
    if (module_name, attribute) == ("adcp_http", "app"):
        raise ConfigError(f"{bad}: name your own server, or nothing for the reference seller")
    # First, as under uvicorn, or an installed package of the same name would be served.
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, here)
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise ConfigError(f"{bad}: there is no module {module_name} in {here}") from None
    found = getattr(module, attribute, None)
    if not isinstance(found, AdcpServer | AdcpApp):
        fault = "does not exist" if found is None else f"is a {type(found).__qualname__}"
        agents = (n for n, v in vars(module).items() if isinstance(v, AdcpServer | AdcpApp))
        hint = next((f". Did you mean {module_name}:{name}?" for name in agents), "")
        wanted = "an AdcpServer or an app from create_app"
        raise ConfigError(f"{bad}: it must be {wanted}, but {attribute} {fault}{hint}")
    return found
