"""Webhooks that were given up."""

from starlette.responses import Response

from adcp_http.console.registry import Need, Pages
from adcp_http.console.visit import Visit
from adcp_http.core.paging import paginate
from adcp_http.json import Json
from adcp_http.server import AdcpServer

pages = Pages()


@pages.needs
async def undelivered(visit: Visit[AdcpServer]) -> list[Need]:
    """One for each receiver: when it is down, all of its webhooks fail."""
    by_receiver: dict[str, list[Json]] = {}
    for letter in await visit.server.webhooks.dead_letters():
        by_receiver.setdefault(letter["receiver"], []).append(letter)
    return [
        Need(
            f"{len(letters):,} webhook{'s' * (len(letters) > 1)} did not reach {receiver}",
            visit.url("/webhooks"),
            letters[0]["failed_at"],
            "Not delivered",
            f"For {letters[0]['owner']}",
        )
        for receiver, letters in by_receiver.items()
    ]


@pages.page("/webhooks", nav="Webhooks", icon="send")
async def webhooks(visit: Visit[AdcpServer]) -> Response:
    letters = paginate(await visit.server.webhooks.dead_letters(), **visit.paging)
    return visit.render("console/webhooks.html", letters=letters)


@pages.action("/webhooks/retry")
async def retry(visit: Visit[AdcpServer]) -> Response:
    """The form says which, as `shown`."""
    retried = [id for id in visit.shown if await visit.server.webhooks.retry(id)]
    if not retried:
        raise LookupError("That has already been sent again")
    count = f"{len(retried)} webhooks are" if len(retried) > 1 else "The webhook is"
    return visit.done(f"{count} being sent again", visit.url("/webhooks"))
