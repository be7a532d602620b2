"""`adcp-http jobs`: the work that runs on a schedule."""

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
    actions = add_actions(commands, "jobs", "List and run scheduled jobs.")
    add_action(actions, "list", _list, runs_agent=True)
    add_action(actions, "run", _run_jobs, runs_agent=True).add_argument(
        "name", nargs="?", help="run this job, due or not"
    )


async def _list(server: "AdcpServer", chosen: Namespace) -> None:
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
