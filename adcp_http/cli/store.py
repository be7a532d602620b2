"""`adcp-http store`: commands on a store as a whole."""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from adcp_http.cli.common import (
    Failure,
    add_action,
    add_actions,
    add_json_argument,
    duration,
    explained,
    print_result,
    with_store,
)

if TYPE_CHECKING:
    from tqdm import tqdm

    from adcp_http.core.storage import Storage
    from adcp_http.server import AdcpServer

_SECONDS_BETWEEN_LOG_LINES = 10


def add_command(commands: Any) -> None:
    actions = add_actions(commands, "store", "Move, back up, encrypt or adopt a store.")
    copy = _add_url_action(actions, "copy", _copy, "FROM")
    copy.add_argument("target", metavar="TO", help="the URL of an empty store")
    copy.add_argument("--backup", action="store_true", help="leave FROM in service")
    copy.add_argument(
        "--wait",
        type=duration,
        default=30,
        metavar="SECONDS",
        help="how long a move lets running calls go on (default: %(default)s)",
    )
    _add_url_action(actions, "reopen", _reopen, "URL").add_argument(
        "--accept-loss", action="store_true", help="serve from a backup, or a store that has moved"
    )
    add_action(actions, "encrypt", _encrypt)
    summary = _new_key.__doc__
    new_key = actions.add_parser("new-key", help=summary, description=summary)
    add_json_argument(new_key)
    new_key.set_defaults(run=_new_key)
    add_action(actions, "adopt", _adopt)


def _add_url_action(
    actions: Any, name: str, action: Callable[["Storage", Namespace], Awaitable[None]], url: str
) -> ArgumentParser:
    """A command that needs neither the agent nor its keys."""

    def run(chosen: Namespace) -> int:
        import asyncio

        from adcp_http.core.storage import Storage
        from adcp_http.store import open_store

        store = open_store(chosen.url)
        try:
            asyncio.run(with_store(store, action(Storage(store), chosen)))
        except ValueError as error:
            raise Failure(error) from None
        return 0

    parser: ArgumentParser = actions.add_parser(
        name, help=action.__doc__, description=action.__doc__
    )
    parser.add_argument("url", metavar=url, help="a store's URL, as in MCP_STORE_URL")
    add_json_argument(parser)
    parser.set_defaults(run=run)
    return parser


async def _copy(storage: "Storage", chosen: Namespace) -> None:
    """Move a store to another, or back it up."""
    from adcp_http.middleware.auth.tokens import TOKEN_FILE

    with closing(_Bars()) as bars:
        copy = await storage.copy(
            chosen.target, backup=chosen.backup, wait_seconds=chosen.wait, progress=bars.show
        )
    if chosen.json:
        print(json.dumps(asdict(copy), indent=2))
        return
    if copy.records:
        print(f"Copied and checked {copy.records:,} records in {copy.seconds} s")
    if copy.backup:
        print(f"{copy.target} is a backup. It serves only after `adcp-http store reopen`")
    else:
        print(f"The store has moved to {copy.target}: set MCP_STORE_URL to that, and restart")
        if TOKEN_FILE.exists() and not copy.target.startswith("sqlite:"):
            print(f"To keep the generated token, set MCP_AUTH_TOKENS=default:$(cat {TOKEN_FILE})")
    if copy.cut_short:
        print("Some calls were cut short: then look at `adcp-http unsettled list` and `tasks list`")


class _Bars:
    """One progress bar for each stage, on stderr."""

    def __init__(self) -> None:
        self._stage = ""
        self._bar: tqdm[Any] | None = None

    def show(self, stage: str, done: int, total: int | None) -> None:
        from tqdm import tqdm

        if stage != self._stage:
            if self._bar is not None:  # Its total was a guess, which counted expired records too.
                self._bar.total = self._bar.n
            self.close()
            self._stage = stage
            if stage == "waiting":
                print("Waiting for running calls to end", file=sys.stderr)
            else:
                pause = 0.1 if sys.stderr.isatty() else _SECONDS_BETWEEN_LOG_LINES
                self._bar = tqdm(
                    desc=stage.title(), total=total, unit=" records", mininterval=pause
                )
        if self._bar is not None:
            self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


async def _reopen(storage: "Storage", chosen: Namespace) -> None:
    """Call off a move that was interrupted, or serve from a backup."""
    from adcp_http.store.copying import WouldLoseBookings

    try:
        was = await storage.reopen(accept_loss=chosen.accept_loss)
    except WouldLoseBookings as warning:
        raise Failure(f"{warning}. To go ahead, add --accept-loss") from None
    said = "The store is in service again" if was else "The store was already in service"
    print_result({"was": was}, chosen, said)


async def _encrypt(server: "AdcpServer", chosen: Namespace) -> None:
    """Bring every stored secret under the first of MCP_ENCRYPTION_KEYS."""
    done = await explained(server.storage.encrypt())
    said = (
        f"Encrypted {done.records:,} records. The store now needs only the first key, {done.key}."
        " Keep any other for as long as you keep backups made with it"
    )
    print_result(asdict(done), chosen, said)


def _new_key(chosen: Namespace) -> int:
    """Print a new key for MCP_ENCRYPTION_KEYS."""
    from adcp_http.store.cipher import new_key

    key = new_key()
    print_result({"key": key}, chosen, key)
    return 0


async def _adopt(server: "AdcpServer", chosen: Namespace) -> None:
    """Make the store, with all that is in it, this agent's: for one that was renamed."""
    owner = server.runtime.owner
    if owner.name is None:  # No agent was named, and the reference seller would get the store.
        raise Failure("Name the agent that is to have the store: --server MODULE:ATTR")
    owner.name, owner.takes_over = server.store_owner, True
    await server.store.probe()
    await server.actions.record("store.adopt", owner.name)
    said = f"{server.store!r} now belongs to {owner.name}. Workers under another name are refused"
    print_result({"store": repr(server.store), "agent": owner.name}, chosen, said)
