"""The publisher's commands. Run them with the settings, and in the folder, of the server."""

import asyncio
import json
import sys
from argparse import ArgumentParser, Namespace
from pkgutil import resolve_name

from adcp_http import (
    AdcpError,
    ConfigError,
    DocumentChanged,
    HttpTransportOptions,
    StoreUnavailable,
)
from adcp_http.seller.agent import Seller
from adcp_http.seller.commands import (
    accounts,
    catalogue,
    creatives,
    delivery,
    invoices,
    notices,
    orders,
    stock,
    terms,
)

_AREAS = (
    catalogue,
    orders,
    creatives,
    delivery,
    invoices,
    stock,
    terms,
    accounts,
    notices,
)


def main() -> None:
    parser = ArgumentParser("python -m adcp_http.seller", description=__doc__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for area in _AREAS:
        area.add_commands(commands.add_parser)
    try:
        asyncio.run(_run(parser.parse_args(), _seller()))
    except DocumentChanged:
        sys.exit("adcp-http: a buyer changed the same data just then. Run the command again")
    except (AdcpError, ConfigError, LookupError, StoreUnavailable, ValueError) as error:
        sys.exit(f"adcp-http: {error}")


def _seller() -> Seller:
    """The one that is served, since it may have an ad server or a store of its own."""
    if (name := HttpTransportOptions().server) is None:
        return Seller()
    try:
        named = resolve_name(name)
    except (AttributeError, ImportError) as error:
        raise ConfigError(f"MCP_SERVER is {name}, which cannot be loaded: {error}") from None
    if not isinstance(seller := getattr(named, "server", named), Seller):
        raise ConfigError(f"MCP_SERVER is {name}, and these commands need a Seller")
    return seller


async def _run(given: Namespace, seller: Seller) -> None:
    if (file := seller.store.file) and not file.exists():
        raise LookupError(f"There is no store at {file}: run this from the seller's folder")
    try:
        for line in await given.run(seller, given):
            # As JSON, so that a buyer's text cannot steer the terminal.
            print(json.dumps(line))
    finally:
        await seller.close()
