"""`adcp-http webhooks`: the outbox, and the key that signs what it sends."""

from argparse import Namespace
from typing import TYPE_CHECKING, Any

from adcp_http.cli.common import (
    Failure,
    add_action,
    add_actions,
    print_records,
    print_result,
)

if TYPE_CHECKING:
    from adcp_http.server import AdcpServer


def add_command(commands: Any) -> None:
    summary = "Show, retry and send webhooks, and rotate their key."
    actions = add_actions(commands, "webhooks", summary)
    add_action(actions, "list", _list)
    which = add_action(actions, "retry", _retry).add_mutually_exclusive_group(required=True)
    which.add_argument("id", nargs="?")
    which.add_argument("--all", action="store_true")
    add_action(actions, "drain", _drain)
    add_action(actions, "rotate-key", _rotate_key).add_argument(
        "--compromised", action="store_true", help="withdraw every old key at once"
    )


async def _list(server: "AdcpServer", chosen: Namespace) -> None:
    """Show the webhooks that were given up, oldest first."""
    letters = await server.webhooks.dead_letters()
    print_records(letters, chosen, f"No webhook was given up in {server.store!r}")


async def _retry(server: "AdcpServer", chosen: Namespace) -> None:
    """Put webhooks that were given up back in the outbox, and send what is due."""
    if chosen.all:
        for letter in await server.webhooks.dead_letters():
            await server.webhooks.retry(letter["id"], send_now=False)
    elif not await server.webhooks.retry(chosen.id.strip(), send_now=False):
        raise Failure(f"No webhook with the id {chosen.id!r} was given up: see webhooks list")
    await _drain(server, chosen)


async def _drain(server: "AdcpServer", chosen: Namespace) -> None:
    """Make one attempt at each webhook that is due."""
    counts = await server.webhooks.drain()
    print_result(counts, chosen, ", ".join(f"{n} {outcome}" for outcome, n in counts.items()))


async def _rotate_key(server: "AdcpServer", chosen: Namespace) -> None:
    """Make a new signing key, and print its id."""
    kid = await server.webhooks.rotate_key(compromised=chosen.compromised)
    print_result({"kid": kid}, chosen, kid)
