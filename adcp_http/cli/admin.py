"""`adcp-http tasks`, `jobs`, `unsettled` and `webhooks`: commands on an agent's store."""

import json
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
)

if TYPE_CHECKING:
    from adcp_http.core.tasks.completion import Task
    from adcp_http.server import AdcpServer


def add_command(commands: Any) -> None:
    _add_tasks(commands)
    _add_jobs(commands)
    _add_unsettled(commands)
    _add_webhooks(commands)


def _add_tasks(commands: Any) -> None:
    actions = add_actions(commands, "tasks", "List, approve and reject open tasks.")
    add_action(actions, "list", _list_tasks)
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


async def _list_tasks(server: "AdcpServer", chosen: Namespace) -> None:
    """Show the open tasks, oldest first."""
    tasks = [_shown_task(task) for task in await server.tasks.list()]
    print_records(tasks, chosen, f"No task is open in {server.store!r}")


async def _approve(server: "AdcpServer", chosen: Namespace) -> None:
    """Complete a task with its tool's approve function."""
    tasks, id = server.tasks, chosen.id.strip()
    if chosen.reply:
        ending = tasks.complete(id, _read_reply(chosen.reply))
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


def _add_jobs(commands: Any) -> None:
    actions = add_actions(commands, "jobs", "List and run scheduled jobs.")
    add_action(actions, "list", _list_jobs, runs_agent=True)
    add_action(actions, "run", _run_jobs, runs_agent=True).add_argument(
        "name", nargs="?", help="run this job, due or not"
    )


async def _list_jobs(server: "AdcpServer", chosen: Namespace) -> None:
    """Show when each job last ran, and when it is due."""
    from msgspec import to_builtins

    print_records(to_builtins(await server.jobs.list()), chosen, f"{server.name} has no jobs")


async def _run_jobs(server: "AdcpServer", chosen: Namespace) -> None:
    """Run the jobs that are due, then send the webhooks that are."""
    from adcp_http.core.jobs import UnknownJob

    if chosen.name is None:
        outcomes = await server.jobs.run_due()
    else:
        try:
            outcomes = {chosen.name: (await server.jobs.force(chosen.name)).outcome}
        except UnknownJob as error:
            raise Failure(error) from None
    lines = [f"{name}: {outcome}" for name, outcome in outcomes.items()]
    print_result(outcomes, chosen, "\n".join(lines) or "No job is due")
    await server.webhooks.drain()
    if unfinished := [name for name, outcome in outcomes.items() if outcome != "completed"]:
        raise Failure(f"Not completed: {', '.join(unfinished)}")


def _add_unsettled(commands: Any) -> None:
    summary = "List and settle calls whose outcome is unknown."
    actions = add_actions(commands, "unsettled", summary)
    add_action(actions, "list", _list_unsettled)
    accept = add_action(actions, "accept", _accept)
    accept.add_argument("id")
    accept.add_argument(
        "--reply", type=Path, metavar="FILE", help="JSON for the buyer (default: the handler's own)"
    )
    accept.add_argument(
        "--drop-writes", action="store_true", help="drop its documents and webhooks"
    )
    add_action(actions, "release", _release).add_argument("id")


async def _list_unsettled(server: "AdcpServer", chosen: Namespace) -> None:
    """Show them, oldest first."""
    from msgspec import to_builtins

    outcomes = to_builtins(await server.unsettled.list())
    print_records(outcomes, chosen, f"No outcome is unknown in {server.store!r}")


async def _accept(server: "AdcpServer", chosen: Namespace) -> None:
    """The call took effect: store its writes, and answer retries with its reply."""
    reply = _read_reply(chosen.reply) if chosen.reply else None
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


def _read_reply(path: Path) -> Any:
    from adcp_http.settings import read_text, syntax_problem

    text = read_text(path)
    try:
        reply = json.loads(text)
    except ValueError as error:
        raise Failure(f"{path} is not valid JSON: {syntax_problem(text, error)}") from None
    if not isinstance(reply, dict):
        raise Failure(f"{path} must hold a JSON object: the tool's response")
    return reply


def _add_webhooks(commands: Any) -> None:
    summary = "Show, retry and send webhooks, and rotate their key."
    actions = add_actions(commands, "webhooks", summary)
    add_action(actions, "list", _list_webhooks)
    which = add_action(actions, "retry", _retry).add_mutually_exclusive_group(required=True)
    which.add_argument("id", nargs="?")
    which.add_argument("--all", action="store_true")
    add_action(actions, "drain", _drain)
    add_action(actions, "rotate-key", _rotate_key).add_argument(
        "--compromised", action="store_true", help="withdraw every old key at once"
    )


async def _list_webhooks(server: "AdcpServer", chosen: Namespace) -> None:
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
