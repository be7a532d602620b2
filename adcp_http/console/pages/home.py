"""Home: what needs a person now, and how calls have gone."""

import asyncio

from starlette.responses import Response

from adcp_http.console.registry import Pages
from adcp_http.console.visit import Visit
from adcp_http.server import AdcpServer

pages = Pages()

MOST_NEEDS = 12


@pages.page("/", nav="Home", icon="home")
async def home(visit: Visit[AdcpServer]) -> Response:
    calls, formats = visit.server.calls, visit.formats
    found = await asyncio.gather(*(hook(visit) for hook in visit.site.hooks("needs")))
    needs = sorted((need for some in found for need in some), key=lambda n: formats.local(n.since))
    # The oldest of each kind always shows, so that a backlog of orders hides no failure.
    oldest = {need.kind: need for need in reversed(needs)}.values()
    return visit.render(
        "console/home.html",
        needs=[need for place, need in enumerate(needs) if place < MOST_NEEDS or need in oldest],
        found=len(needs),
        hours=await calls.counts(by="hour", timezone=formats.timezone),
        days=await calls.counts(by="day", timezone=formats.timezone),
    )
