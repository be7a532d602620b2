"""All of the seller's pages, in the order of the menu, and what they have in common."""

from adcp_http.console import Formats, Pages, Visit
from adcp_http.seller.agent import Seller
from adcp_http.seller.pages import (
    TEMPLATES,
    creatives,
    delivery,
    invoices,
    orders,
    proposals,
    rate_card,
    settings,
    stock,
    tasks,
    terms,
)

common = Pages(TEMPLATES, stylesheet=TEMPLATES / "seller/seller.css")


@common.formats
async def publishers_formats(visit: Visit[Seller]) -> Formats:
    publisher = (await visit.server.catalogue.current()).publisher
    return Formats(publisher.zone, publisher.locale)


@common.agent_name
async def publishers_name(visit: Visit[Seller]) -> str:
    return (await visit.server.catalogue.current()).publisher.name


PAGES = [
    common,
    tasks.pages,
    orders.pages,
    creatives.pages,
    stock.pages,
    proposals.pages,
    rate_card.pages,
    delivery.pages,
    invoices.pages,
    terms.pages,
    settings.pages,
]
