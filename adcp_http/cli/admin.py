"""`adcp-http store`, `tasks`, `jobs`, `unsettled` and `webhooks`: commands on an agent's store."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from adcp_http.cli.common import Failure, add_server_argument, printable, read_options, with_store

if TYPE_CHECKING:
    from adcp_http.core.tasks.completion import Task
    from adcp_http.server import AdcpServer
    from adcp_http.store import Store

Action = Callable[["AdcpServer", Namespace], Awaitable[None]]


def add_command(commands: Any) -> None:
    _add_store(commands)
    _add_tasks(commands)
    _add_jobs(commands)
    _add_unsettled(commands)
    _add_webhooks(commands)


def _add_store(commands: Any) -> None:
    _add_action(_add_actions(commands, "store", "Look after the agent's store."), "adopt", _adopt)


async def _adopt(server: "AdcpServer", chosen: Namespace) -> None:
    """Make the store, with all that is in it, this agent's: for one that was renamed."""
    owner = server.runtime.owner
    if owner.name is None:  # No agent was named, and the reference seller would get the store.
        raise Failure("Name the agent that is to have the store: --server MODULE:ATTR")
    owner.name, owner.takes_over = server.store_owner, True
    await server.store.probe()
    await server.actions.record("store.adopt", owner.name)
    print(f"{server.store!r} now belongs to {owner.name}. Workers under another name are refused")


def _add_tasks(commands: Any) -> None:
    actions = _add_actions(commands, "tasks", "List, approve and reject open tasks.")
    listing = _add_action(actions, "list", _list_tasks)
    approve = _add_action(actions, "approve", _approve)
    approve.add_argument("id")
    how = approve.add_mutually_exclusive_group()
    how.add_argument("--again", action="store_true", help="an earlier try is known to have failed")
    how.add_argument(
        "--reply", type=Path, metavar="FILE", help="run nothing, and give the buyer this JSON"
    )
    reject = _add_action(actions, "reject", _reject)
    reject.add_argument("id")
    reject.add_argument(
        "reason", nargs="?", default="The seller has declined", help="what the buyer is told"
    )
    reject.add_argument(
        "--no-effect", action="store_true", help="an earlier try is known to have failed"
    )
    for action in listing, approve, reject:
        action.add_argument("--json", action="store_true")


async def _list_tasks(server: "AdcpServer", chosen: Namespace) -> None:
    """Show the open tasks, oldest first."""
    tasks = [_shown_task(task) for task in await server.tasks.list()]
    _print_records(tasks, chosen, f"No task is open in {server.store!r}")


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
        raise Failure(f"Task {id} stays open: {printable(str(error))}") from None
    except LookupError as error:
        if type(error) is not LookupError:  # A KeyError of the seller's keeps its traceback.
            raise
        raise Failure(error) from None
    if task := await server.tasks.get(id):
        print(json.dumps(_shown_task(task), indent=2) if chosen.json else f"{id} is {task.status}")


def _shown_task(task: "Task") -> dict[str, Any]:
    from adcp_http.core.call import fit_to_show

    return vars(task) | {"request": fit_to_show(task.request)}


def _add_jobs(commands: Any) -> None:
    actions = _add_actions(commands, "jobs", "List and run scheduled jobs.")
    _add_action(actions, "list", _list_jobs).add_argument("--json", action="store_true")
    _add_action(actions, "run", _run_jobs).add_argument(
        "name", nargs="?", help="run this job, due or not"
    )


async def _list_jobs(server: "AdcpServer", chosen: Namespace) -> None:
    """Show when each job last ran, and when it is due."""
    from msgspec import to_builtins

    _print_records(to_builtins(await server.jobs.list()), chosen, f"{server.name} has no jobs")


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
    print("\n".join(f"{name}: {outcome}" for name, outcome in outcomes.items()) or "No job is due")
    await server.webhooks.drain()
    if unfinished := [name for name, outcome in outcomes.items() if outcome != "completed"]:
        raise Failure(f"Not completed: {', '.join(unfinished)}")


def _add_unsettled(commands: Any) -> None:
    summary = "List and settle calls whose outcome is unknown."
    actions = _add_actions(commands, "unsettled", summary)
    _add_action(actions, "list", _list_unsettled).add_argument("--json", action="store_true")
    accept = _add_action(actions, "accept", _accept)
    accept.add_argument("id")
    accept.add_argument(
        "--reply", type=Path, metavar="FILE", help="JSON for the buyer (default: the handler's own)"
    )
    accept.add_argument(
        "--drop-writes", action="store_true", help="drop its documents and webhooks"
    )
    _add_action(actions, "release", _release).add_argument("id")


async def _list_unsettled(server: "AdcpServer", chosen: Namespace) -> None:
    """Show them, oldest first."""
    from msgspec import to_builtins

    outcomes = to_builtins(await server.unsettled.list())
    _print_records(outcomes, chosen, f"No outcome is unknown in {server.store!r}")


async def _accept(server: "AdcpServer", chosen: Namespace) -> None:
    """The call took effect: store its writes, and answer retries with its reply."""
    reply = _read_reply(chosen.reply) if chosen.reply else None
    id = chosen.id.strip()
    await _settle(server.unsettled.accept(id, reply, keep_writes=not chosen.drop_writes))
    print(f"Accepted {id}: a retry gets its reply")


async def _release(server: "AdcpServer", chosen: Namespace) -> None:
    """The call had no effect: free its key, so that a retry runs it again."""
    await _settle(server.unsettled.release(id := chosen.id.strip()))
    print(f"Released {id}: a retry runs it again")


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
    except AdcpError:
        raise Failure("That reply is an error: release a call that had no effect") from None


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
    actions = _add_actions(commands, "webhooks", summary)
    _add_action(actions, "list", _list_webhooks).add_argument("--json", action="store_true")
    which = _add_action(actions, "retry", _retry).add_mutually_exclusive_group(required=True)
    which.add_argument("id", nargs="?")
    which.add_argument("--all", action="store_true")
    _add_action(actions, "drain", _drain)
    _add_action(actions, "rotate-key", _rotate_key).add_argument(
        "--compromised", action="store_true", help="withdraw every old key at once"
    )


async def _list_webhooks(server: "AdcpServer", chosen: Namespace) -> None:
    """Show the webhooks that were given up, oldest first."""
    letters = await server.webhooks.dead_letters()
    _print_records(letters, chosen, f"No webhook was given up in {server.store!r}")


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
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))


async def _rotate_key(server: "AdcpServer", chosen: Namespace) -> None:
    """Make a new signing key, and print its id."""
    print(await server.webhooks.rotate_key(compromised=chosen.compromised))


def _add_actions(commands: Any, name: str, summary: str) -> Any:
    """A command that is a group of actions."""
    parser: ArgumentParser = commands.add_parser(name, help=summary, description=summary)
    return parser.add_subparsers(title="actions", metavar="ACTION", required=True)


def _add_action(actions: Any, name: str, action: Action) -> ArgumentParser:
    """A command that works on the agent's store. The action's docstring is its help."""
    parser: ArgumentParser = actions.add_parser(
        name, help=action.__doc__, description=action.__doc__
    )
    add_server_argument(parser, "--server")
    parser.set_defaults(run=lambda chosen: _act(action, chosen))
    return parser


def _print_records(records: Sequence[Mapping[str, Any]], chosen: Namespace, if_none: str) -> None:
    if chosen.json:
        print(json.dumps(records, indent=2))
    else:
        print("\n\n".join(map(_as_block, records)) or if_none)


def _as_block(record: Mapping[str, Any]) -> str:
    width = max(map(len, record))
    return "\n".join(f"{name:{width}}  {printable(value)}" for name, value in record.items())


def _act(action: Action, chosen: Namespace) -> int:
    import asyncio

    from adcp_http.loading import load_server

    server = load_server(options := read_options(chosen))
    # With none named, the store's own agent is meant. But no other's code may run on it.
    if options.server is None and action not in (_approve, _list_jobs, _run_jobs):
        server.runtime.owner.name = None
    _require_agents_store(server.store)
    asyncio.run(with_store(server, action(server, chosen)))
    return 0


def _require_agents_store(store: "Store") -> None:
    """A new, empty store would report that all is well, and take a key that no worker uses."""
    if not store.persistent:
        raise Failure("This store is private to its process: set MCP_STORE_URL to the agent's")
    if store.file and not store.file.exists():
        raise Failure(
            f"There is no store at {store.file}: run this from the agent's folder, with its "
            "MCP_STORE_URL and --server"
        )
