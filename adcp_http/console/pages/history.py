"""Calls and Activity: what buyers did, and what operators did."""

from datetime import UTC, date, datetime, time, timedelta

from starlette.responses import Response

from adcp_http.console.registry import Pages
from adcp_http.console.visit import Visit
from adcp_http.server import AdcpServer

pages = Pages()

DAYS_SEARCHED = 7
"""With no first day given."""
CALLS_READ, ACTIONS_READ = 20_000, 5_000
"""For one page. A search that finds little goes on from there on the next."""


@pages.page("/calls", nav="Calls", icon="list")
async def calls(visit: Visit[AdcpServer]) -> Response:
    asked = {name: text.strip() for name, text in visit.query.items() if text.strip()}
    zone = visit.formats.timezone
    last = _day(asked["to"]) if "to" in asked else datetime.now(UTC).astimezone(zone).date()
    first = _day(asked["from"]) if "from" in asked else last - timedelta(DAYS_SEARCHED - 1)
    found = await visit.server.calls.search(
        caller=asked.get("buyer"),
        tool=asked.get("tool"),
        media_buy=asked.get("order"),
        request_id=asked.get("request"),
        failed="failed" in asked,
        since=datetime.combine(first, time.min, zone),
        until=datetime.combine(last, time.max, zone),
        scan_limit=CALLS_READ,
        **visit.paging,
    )
    tools = {"": "Any"} | {name: name for name in sorted(visit.server.tools)}
    return visit.render("console/calls.html", calls=found, first=first, last=last, tools=tools)


@pages.page("/activity", nav="Activity", icon="history")
async def activity(visit: Visit[AdcpServer]) -> Response:
    operator, target = (visit.query.get(name, "").strip() or None for name in ("operator", "about"))
    found = await visit.server.actions.list(
        operator=operator, target=target, scan_limit=ACTIONS_READ, **visit.paging
    )
    return visit.render("console/activity.html", done=found)


def _day(text: str) -> date:
    try:
        if 2000 <= (day := date.fromisoformat(text)).year < 2200:
            return day
    except ValueError:
        pass
    raise ValueError(f"{text[:40]!r} is not a day to search: write one such as 2030-01-31")
