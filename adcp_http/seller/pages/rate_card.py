"""The rate card: what is on sale, and changing that with a spreadsheet."""

from starlette.responses import Response

from adcp_http import paginate
from adcp_http.console import Pages, Visit
from adcp_http.seller.agent import Seller
from adcp_http.seller.catalogue import rate_card
from adcp_http.seller.pages import TEMPLATES, fields
from adcp_http.seller.price_units import price_unit

pages = Pages(TEMPLATES)


@pages.page("/rate-card", nav="Rate card", icon="tag")
async def products(visit: Visit[Seller]) -> Response:
    catalogue, _ = await visit.server.catalogue.refresh()
    ids = paginate(list(catalogue.entries), **visit.paging)
    return visit.render(
        "seller/rate_card.html", catalogue=catalogue, ids=ids, price_unit=price_unit
    )


@pages.page("/rate-card/export")
async def export(visit: Visit[Seller]) -> Response:
    return visit.download("rate-card.csv", await rate_card.export(visit.server))


@pages.page("/rate-card/sample")
async def sample(visit: Visit[Seller]) -> Response:
    return visit.download("sample-rate-card.csv", rate_card.SAMPLE.read_bytes())


@pages.action("/rate-card")
async def upload(visit: Visit[Seller]) -> Response:
    seller, file = visit.server, visit.file("file")
    mark = fields.DECIMAL_MARKS.get(visit.field("decimal_mark"))
    keep = bool(visit.field("keep_others"))
    plan = await rate_card.preview(seller, file.content, decimal_mark=mark, keep_others=keep)
    if plan.is_empty:
        return visit.done(". ".join([f"{file.name} changes nothing", *plan.notes[:5]]))
    visit.confirm(
        "Change the rate card?",
        visit.fragment(
            "seller/rate_card_changes.html",
            plan=plan,
            catalogue=await seller.catalogue.current(),
            price_unit=price_unit,
        ),
        button="Yes, make these changes",
        danger=False,
        about=plan.confirmation,
    )
    await rate_card.apply(
        seller, file.content, plan.confirmation, decimal_mark=mark, keep_others=keep
    )
    return visit.done("The new rate card is in force")
