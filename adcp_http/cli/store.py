"""`adcp-http store`."""

from argparse import Namespace
from typing import TYPE_CHECKING, Any

from adcp_http.cli.common import add_action, add_actions

if TYPE_CHECKING:
    from adcp_http.server import AdcpServer


def add_command(commands: Any) -> None:
    add_action(add_actions(commands, "store", "Look after the agent's store."), "adopt", _adopt)


async def _adopt(server: "AdcpServer", chosen: Namespace) -> None:
    """Make the store, with all that is in it, this agent's: for one that was renamed."""
    owner = server.runtime.owner
    owner.name, owner.takes_over = server.store_owner, True
    await server.store.probe()
    print(f"{server.store!r} now belongs to {owner.name}. Workers under another name are refused")
