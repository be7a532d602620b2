"""What the commands share."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from adcp_http.options import HttpTransportOptions
    from adcp_http.server import AdcpServer
    from adcp_http.store import Store

T = TypeVar("T")

TOKEN_VARIABLE = "ADCP_AUTH_TOKEN"
SERVER_HELP = (
    "an AdcpServer or an app from create_app (default: MCP_SERVER, or the reference seller)"
)


class Failure(Exception):
    """The command could not do what was asked. The message is one line."""


def add_server_argument(parser: ArgumentParser, name: str = "server") -> None:
    count = None if name.startswith("-") else "?"
    parser.add_argument(name, nargs=count, metavar="module:attr", help=SERVER_HELP)


def read_options(chosen: Namespace) -> "HttpTransportOptions":
    """The options, with those on the command line first."""
    from adcp_http.options import HttpTransportOptions
    from adcp_http.settings import Given, variables

    given: dict[str, Any] = {}
    if (port := variables().get("PORT")) and "MCP_PORT" not in variables():
        given["port"] = Given(port, "PORT")
    for name in "server", "host", "port":
        if (value := getattr(chosen, name, None)) is not None:
            given[name] = Given(value, "the command line")
    return HttpTransportOptions(**given)


def printable(value: Any) -> str:
    """Buyers wrote some of this text, so none of it may steer the terminal."""
    return value if isinstance(value, str) and value.isprintable() else json.dumps(value)


async def with_store(owner: "AdcpServer | Store", work: Awaitable[T]) -> T:
    """Closes `owner` afterwards. A store that fails is reported once, by us."""
    import logging

    from adcp_http.store import StoreUnavailable

    log = logging.getLogger("adcp_http.store")
    level = log.level
    log.setLevel(logging.CRITICAL)
    try:
        return await work
    except StoreUnavailable as error:
        raise Failure(error) from None
    finally:
        await owner.close()
        log.setLevel(level)
