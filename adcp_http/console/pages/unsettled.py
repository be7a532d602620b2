"""Unknown outcomes: calls that may or may not have taken effect."""

from starlette.responses import Response

from adcp_http.console.formats import words
from adcp_http.console.pages.replies import reply_in
from adcp_http.console.registry import Need, Pages
from adcp_http.console.visit import PAGE_SIZE, Visit
from adcp_http.core.idempotency.unsettled import UnknownOutcome
from adcp_http.core.paging import paginate
from adcp_http.server import AdcpServer

pages = Pages()


@pages.needs
async def unknown(visit: Visit[AdcpServer]) -> list[Need]:
    return [
        Need(
            f"{words(call.tool)} may or may not have happened",
            visit.url("/unsettled/{id}", id=call.id),
            call.started_at,
            "Unknown outcome",
            f"From {call.principal}",
            "danger",
        )
        for call in (await visit.server.unsettled.list())[: PAGE_SIZE + 1]
    ]


@pages.page("/unsettled", nav="Unknown outcomes", icon="question")
async def calls(visit: Visit[AdcpServer]) -> Response:
    found = paginate(await visit.server.unsettled.list(), **visit.paging)
    return visit.render("console/unsettled.html", calls=found)


@pages.page("/unsettled/{id}")
async def call(visit: Visit[AdcpServer], id: str) -> Response:
    return visit.render("console/unsettled_call.html", unknown=await _find(visit, id))


@pages.action("/unsettled/{id}/accept")
async def accept(visit: Visit[AdcpServer], id: str) -> Response:
    found = await _as_shown(visit, id)
    with reply_in(visit, required=found.reply is None) as reply:
        detail = f"When {found.principal} asks again, it gets this reply and nothing is run."
        visit.confirm("Did it take effect?", detail, button="Yes, it did", danger=False)
        await visit.server.unsettled.accept(id, reply, keep_writes=not visit.field("drop_writes"))
    return visit.done("Settled: the buyer's retry gets the reply", visit.url("/unsettled"))


@pages.action("/unsettled/{id}/release")
async def release(visit: Visit[AdcpServer], id: str) -> Response:
    found = await _as_shown(visit, id)
    detail = (
        f"When {found.principal} asks again, the call is run again. "
        "If it did take effect the first time, that books it twice."
    )
    visit.confirm("Are you sure that it had no effect?", detail, button="Yes, it had no effect")
    await visit.server.unsettled.release(id)
    return visit.done("Settled: the buyer's retry runs it again", visit.url("/unsettled"))


async def _find(visit: Visit[AdcpServer], id: str) -> UnknownOutcome:
    if found := await visit.server.unsettled.get(id):
        return found
    raise LookupError("This call has been settled, or is running again")


async def _as_shown(visit: Visit[AdcpServer], id: str) -> UnknownOutcome:
    """A call that was released and has failed again has the same id."""
    visit.require_unchanged((found := await _find(visit, id)).started_at)
    return found
