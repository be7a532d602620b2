"""`adcp-http unsettled`: calls whose outcome is unknown."""

from argparse import Namespace
from collections.abc import Awaitable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from adcp_http.cli.common import (
    Failure,
    add_action,
    add_actions,
    print_records,
    print_result,
    read_reply,
)

if TYPE_CHECKING:
    from adcp_http.server import AdcpServer


def add_command(commands: Any) -> None:
    summary = "List and settle calls whose outcome is unknown."
    actions = add_actions(commands, "unsettled", summary)
    add_action(actions, "list", _list)
    accept = add_action(actions, "accept", _accept)
    accept.add_argument("id")
    accept.add_argument(
        "--reply", type=Path, metavar="FILE", help="JSON for the buyer (default: the handler's own)"
    )
    accept.add_argument(
        "--drop-writes", action="store_true", help="drop its documents and webhooks"
    )
    add_action(actions, "release", _release).add_argument("id")


async def _list(server: "AdcpServer", chosen: Namespace) -> None:
    """Show them, oldest first."""
    from msgspec import to_builtins

    outcomes = to_builtins(await server.unsettled.list())
    print_records(outcomes, chosen, f"No outcome is unknown in {server.store!r}")


async def _accept(server: "AdcpServer", chosen: Namespace) -> None:
    """The call took effect: store its writes, and answer retries with its reply."""
    reply = read_reply(chosen.reply) if chosen.reply else None
    id = chosen.id.strip()
    await _settle(server.unsettled.accept(id, reply, keep_writes=not chosen.drop_writes))
    print_result({"accepted": id}, chosen, f"Accepted {id}: a retry gets its reply")


async def _release(server: "AdcpServer", chosen: Namespace) -> None:
    """The call had no effect: free its key, so that a retry runs it again."""
    await _settle(server.unsettled.release(id := chosen.id.strip()))
    print_result({"released": id}, chosen, f"Released {id}: a retry runs it again")


async def _settle(settling: Awaitable[None]) -> None:
    from adcp_http.core.errors import AdcpError
    from adcp_http.core.replies import InvalidReply

    try:
        await settling
    except LookupError as error:
        raise Failure(error) from None
    except ValueError as error:
        raise Failure(f"{error}, with --reply FILE") from None
    except InvalidReply as error:
        raise Failure(f"That reply is not valid: {error}") from None
    except AdcpError as error:
        raise Failure(f"Nothing was settled. {error.message}") from None
