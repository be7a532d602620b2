"""Home: what needs a person now."""

import asyncio

from starlette.responses import Response

from adcp_http.console.registry import Pages
from adcp_http.console.visit import PAGE_SIZE, Visit
from adcp_http.server import AdcpServer

pages = Pages()


@pages.page("/", nav="Home", icon="home")
async def home(visit: Visit[AdcpServer]) -> Response:
    found = await asyncio.gather(*(hook(visit) for hook in visit.site.hooks("needs")))
    needs = sorted(
        (need for some in found for need in some), key=lambda need: visit.formats.local(need.since)
    )
    return visit.render("console/home.html", needs=needs[:PAGE_SIZE], more=len(needs) > PAGE_SIZE)
