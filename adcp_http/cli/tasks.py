"""`adcp-http tasks`: what buyers have asked the seller to decide."""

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
    from adcp_http.core.tasks.completion import Task
    from adcp_http.server import AdcpServer


def add_command(commands: Any) -> None:
    actions = add_actions(commands, "tasks", "List, approve and reject open tasks.")
    add_action(actions, "list", _list)
    approve = add_action(actions, "approve", _approve, runs_agent=True)
    approve.add_argument("id")
    how = approve.add_mutually_exclusive_group()
    how.add_argument("--again", action="store_true", help="an earlier try is known to have failed")
    how.add_argument(
        "--reply", type=Path, metavar="FILE", help="run nothing, and give the buyer this JSON"
    )
    reject = add_action(actions, "reject", _reject)
    reject.add_argument("id")
    reject.add_argument(
        "reason", nargs="?", default="The seller has declined", help="what the buyer is told"
    )
    reject.add_argument(
        "--no-effect", action="store_true", help="an earlier try is known to have failed"
    )


async def _list(server: "AdcpServer", chosen: Namespace) -> None:
    """Show the open tasks, oldest first."""
    tasks = [_shown_task(task) for task in await server.tasks.list()]
    print_records(tasks, chosen, f"No task is open in {server.store!r}")


async def _approve(server: "AdcpServer", chosen: Namespace) -> None:
    """Complete a task with its tool's approve function."""
    tasks, id = server.tasks, chosen.id.strip()
    if chosen.reply:
        ending = tasks.complete(id, read_reply(chosen.reply))
    else:
        ending = tasks.approve(id, again=chosen.again)
    await _end_task(server, chosen, ending, "--again")


async def _reject(server: "AdcpServer", chosen: Namespace) -> None:
    """Decline a task, and tell the buyer why."""
    from adcp_http.core.errors import AdcpError

    error = AdcpError("TERMS_REJECTED", chosen.reason, no_effect=chosen.no_effect)
    await _end_task(server, chosen, server.tasks.reject(chosen.id.strip(), error), "--no-effect")


async def _end_task(
    server: "AdcpServer", chosen: Namespace, ending: Awaitable[object], override: str
) -> None:
    from adcp_http.core.errors import AdcpError
    from adcp_http.core.replies import InvalidReply
    from adcp_http.core.tasks.completion import MayHaveActed

    id = chosen.id.strip()
    try:
        await ending
    except MayHaveActed as error:
        raise Failure(error.worded("approve it with --reply FILE", f"add {override}")) from None
    except InvalidReply as error:
        raise Failure(f"Task {id} stays open, as its reply is not valid: {error}") from None
    except AdcpError as error:
        raise Failure(f"Task {id} stays open: {error}") from None
    except LookupError as error:
        if type(error) is not LookupError:  # A KeyError of the seller's keeps its traceback.
            raise
        raise Failure(error) from None
    if task := await server.tasks.get(id):
        print_result(_shown_task(task), chosen, f"{id} is {task.status}")


def _shown_task(task: "Task") -> dict[str, Any]:
    from adcp_http.core.call import fit_to_show

    return vars(task) | {"request": fit_to_show(task.request)}
