"""Scheduled jobs."""

from starlette.responses import Response

from adcp_http.console.formats import words
from adcp_http.console.registry import Need, Pages
from adcp_http.console.visit import Visit
from adcp_http.core.paging import paginate
from adcp_http.server import AdcpServer

pages = Pages()


@pages.needs
async def failing(visit: Visit[AdcpServer]) -> list[Need]:
    return [
        Need(
            f"The job “{words(job.name)}” is failing",
            visit.url("/jobs"),
            job.succeeded_at or job.started_at or job.due_at,
            "Failing job",
            f"Its last run ended with {job.error}",
            "danger",
        )
        for job in await visit.server.jobs.list()
        if job.error
    ]


@pages.page("/jobs", nav="Jobs", icon="clock")
async def jobs(visit: Visit[AdcpServer]) -> Response:
    found = paginate(await visit.server.jobs.list(), **visit.paging)
    return visit.render("console/jobs.html", jobs=found)


@pages.action("/jobs/{name}/run")
async def run(visit: Visit[AdcpServer], name: str) -> Response:
    started = {job.name: job.started_at for job in await visit.server.jobs.list()}
    visit.require_unchanged(started.get(name))
    if (await visit.server.jobs.force(name)).outcome != "completed":
        raise ValueError(f"“{words(name)}” ran, and failed. The agent's log has the cause")
    return visit.done(f"“{words(name)}” has run")
