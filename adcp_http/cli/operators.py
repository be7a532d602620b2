"""`adcp-http operators`: who may sign in to the console."""

import json
import sys
from argparse import Namespace
from getpass import getpass
from typing import TYPE_CHECKING, Any

from adcp_http.cli.common import (
    Failure,
    add_action,
    add_actions,
    explained,
    print_records,
    print_result,
)

if TYPE_CHECKING:
    from adcp_http.server import AdcpServer


def add_command(commands: Any) -> None:
    actions = add_actions(commands, "operators", "Say who may sign in to the console.")
    add = add_action(actions, "add", _add, makes_store=True)
    add.add_argument("name")
    add.add_argument("--view-only", action="store_true", help="they can look, and change nothing")
    add_action(actions, "list", _list)
    add_action(actions, "remove", _remove).add_argument("name")


async def _add(server: "AdcpServer", chosen: Namespace) -> None:
    """Let someone sign in. With --json or no terminal, their password is made up and printed."""
    typed = _ask_for_password() if sys.stdin.isatty() and not chosen.json else None
    password = await explained(server.operators.add(chosen.name, typed, view_only=chosen.view_only))
    name = chosen.name.strip()
    if chosen.json:
        print(json.dumps({"name": name, "password": password}))
        return
    print(f"{name} can now sign in at /console", file=sys.stderr)
    if typed is None:
        print("This is the password, which is not shown again:", file=sys.stderr)
        print(password)


def _ask_for_password() -> str | None:
    typed = getpass("Password (or Enter, to have one made up): ")
    if typed and getpass("Again: ") != typed:
        raise Failure("The two passwords differ, so nobody was added")
    return typed or None


async def _list(server: "AdcpServer", chosen: Namespace) -> None:
    """Show the operators."""
    from msgspec import to_builtins

    from adcp_http.core.paging import each_item

    found = [operator async for operator in each_item(server.operators.list)]
    print_records(to_builtins(found), chosen, "There is no operator, so the console is off")


async def _remove(server: "AdcpServer", chosen: Namespace) -> None:
    """Remove an operator, and end their sign-ins."""
    await explained(server.operators.remove(chosen.name))
    name = chosen.name.strip()
    print_result({"removed": name}, chosen, f"{name} is removed and signed out")
