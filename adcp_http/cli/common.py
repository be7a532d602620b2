"""What the commands share."""

import json
import re
import unicodedata
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from adcp_http.options import HttpTransportOptions
    from adcp_http.server import AdcpServer
    from adcp_http.store import Store

T = TypeVar("T")
Action = Callable[["AdcpServer", Namespace], Awaitable[None]]

TOKEN_VARIABLE = "ADCP_AUTH_TOKEN"
SERVER_HELP = (
    "an AdcpServer or an app from create_app (default: MCP_SERVER, or the reference seller)"
)
SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_JOINERS = "\u200c\u200d"


class Failure(Exception):
    """The command could not do what was asked. The message is one line."""

    def __init__(self, message: object) -> None:
        super().__init__(printable(str(message)))


def add_server_argument(parser: ArgumentParser, name: str = "server") -> None:
    count = None if name.startswith("-") else "?"
    parser.add_argument(name, nargs=count, metavar="module:attr", help=SERVER_HELP)


def add_json_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def positive_number(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise ArgumentTypeError("give a whole number, 1 or more")
    return int(text)


def duration(text: str) -> float:
    """In seconds."""
    if not (found := re.fullmatch(r"(\d{0,9}\.?\d{1,9}) ?([smhdw]?)", text.strip().lower())):
        raise ArgumentTypeError("write a time such as 0, 90s, 30m, 24h or 7d")
    return float(found[1]) * SECONDS_IN[found[2] or "s"]


def read_reply(path: Path) -> Any:
    from adcp_http.settings import read_text, syntax_problem

    text = read_text(path)
    try:
        reply = json.loads(text)
    except ValueError as error:
        raise Failure(f"{path} is not valid JSON: {syntax_problem(text, error)}") from None
    if not isinstance(reply, dict):
        raise Failure(f"{path} must hold a JSON object: the tool's response")
    return reply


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
    """Spells out what could move the cursor, break the line or turn the text around.

    Buyers and other agents write much of what is printed.
    """
    text = value if isinstance(value, str) else json.dumps(value)
    if text.isprintable():
        return text
    return "".join(char if _is_harmless(char) else ascii(char)[1:-1] for char in text)


def _is_harmless(char: str) -> bool:
    return char.isprintable() or char in _JOINERS or unicodedata.category(char) == "Zs"


async def explained(work: Awaitable[T]) -> T:
    """Turns what a method of `server` refuses to do into a `Failure`."""
    try:
        return await work
    except (LookupError, ValueError) as error:
        if type(error) not in (LookupError, ValueError):  # A hook's fault keeps its traceback.
            raise
        raise Failure(error) from None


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


def add_actions(commands: Any, name: str, summary: str) -> Any:
    """A command that is a group of actions."""
    parser: ArgumentParser = commands.add_parser(name, help=summary, description=summary)
    return parser.add_subparsers(title="actions", metavar="ACTION", required=True)


def add_action(
    actions: Any, name: str, action: Action, *, runs_agent: bool = False, makes_store: bool = False
) -> ArgumentParser:
    """A command that works on the agent's store. The action's docstring is its help.

    `runs_agent` says that it runs the agent's own code, and `makes_store` that it may come first.
    """
    parser: ArgumentParser = actions.add_parser(
        name, help=action.__doc__, description=action.__doc__
    )
    add_server_argument(parser, "--server")
    add_json_argument(parser)
    parser.set_defaults(run=lambda chosen: _act(action, chosen, runs_agent, makes_store))
    return parser


def print_result(result: object, chosen: Namespace, in_words: str) -> None:
    print(json.dumps(result, indent=2) if chosen.json else in_words)


def print_records(records: Sequence[Mapping[str, Any]], chosen: Namespace, if_none: str) -> None:
    if chosen.json:
        print(json.dumps(records, indent=2))
    else:
        print("\n\n".join(map(_as_block, records)) or if_none)


def _as_block(record: Mapping[str, Any]) -> str:
    width = max(map(len, record))
    return "\n".join(f"{name:{width}}  {printable(value)}" for name, value in record.items())


def _act(action: Action, chosen: Namespace, runs_agent: bool, makes_store: bool) -> int:
    import asyncio

    from adcp_http.loading import load_server

    server = load_server(options := read_options(chosen))
    # With none named, the store's own agent is meant. But no other's code may run on it.
    if options.server is None and not runs_agent:
        server.runtime.owner.name = None
    is_named = options.server is not None or options.origin_of("store_url") != "default"
    _require_agents_store(server.store, may_be_new=makes_store and is_named)
    asyncio.run(with_store(server, action(server, chosen)))
    return 0


def _require_agents_store(store: "Store", may_be_new: bool) -> None:
    """A new, empty store would report that all is well, and take a key that no worker uses."""
    if not store.persistent:
        raise Failure("This store is private to its process: set MCP_STORE_URL to the agent's")
    if store.file and not (may_be_new or store.file.exists()):
        raise Failure(
            f"There is no store at {store.file}: run this from the agent's folder, with its "
            "MCP_STORE_URL and --server"
        )
