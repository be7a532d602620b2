"""What is agreed with each buyer, wherever its credentials come from."""

import json
from typing import Any

from markupsafe import Markup
from starlette.responses import Response

from adcp_http import paginate
from adcp_http.console import Pages, Visit
from adcp_http.seller import agreements, terms
from adcp_http.seller.agent import Seller
from adcp_http.seller.catalogue.file import PAYMENT_TERMS
from adcp_http.seller.catalogue.products import Catalogue
from adcp_http.seller.fingerprints import fingerprint
from adcp_http.seller.media_buys import orders
from adcp_http.seller.pages import TEMPLATES

pages = Pages(TEMPLATES)

_COUNTED_UNASKED = 100
"""What a buyer owes is added up from all its orders. Past this many, that waits for a click."""


@pages.buyer_section
async def summary(visit: Visit[Seller], name: str) -> Markup:
    agreed = await terms.read(visit.server.shared, name)
    granted = agreed.granted((await visit.server.catalogue.current()).publisher)
    return visit.fragment("seller/terms_summary.html", name=name, agreed=agreed, granted=granted)


@pages.page("/buyers/{name}/terms")
async def agreement(visit: Visit[Seller], name: str) -> Response:
    seller = visit.server
    agreed, catalogue = await terms.read(seller.shared, name), await seller.catalogue.current()
    bought = (await orders.search(seller, buyer=name, limit=1)).total_count or 0
    is_counted = bought <= _COUNTED_UNASKED or "count" in visit.query
    rates = [(id, *rate) for id, prices in agreed.rates.items() for rate in prices.items()]
    sold_in = {price.currency for each in catalogue.file.products for price in each.pricing_options}
    return visit.render(
        "seller/terms.html",
        name=name,
        agreed=agreed,
        shown=fingerprint(agreed),
        catalogue=catalogue,
        credit=(await agreements.standing(seller, name)).credit if is_counted else None,
        currencies=sorted(
            {catalogue.publisher.currency, *filter(None, sold_in), *agreed.credit_limits}
        ),
        rates=paginate(rates, **visit.paging),
        prices={key: label for key, (label, _, _) in _prices(catalogue).items()},
        payment_terms=PAYMENT_TERMS,
    )


@pages.action("/buyers/{name}/terms")
async def change(visit: Visit[Seller], name: str) -> Response:
    await _agree(
        visit,
        name,
        trusts_creatives=bool(visit.field("trusts_creatives")),
        credit_limits={
            code: visit.field(f"limit_{code}") or None for code in visit.fields("currency")
        },
        **{field: visit.field(field) or None for field in agreements.TEXT_FIELDS},
    )
    return visit.done("The terms are saved")


@pages.action("/buyers/{name}/rates")
async def set_rate(visit: Visit[Seller], name: str) -> Response:
    if not (price := _prices(await visit.server.catalogue.current()).get(visit.field("product"))):
        raise ValueError("Choose a product that is on the rate card")
    _, product_id, option_id = price
    await _agree(visit, name, rates={product_id: {option_id: visit.field("rate", required=True)}})
    return visit.done("The rate is agreed, for new orders")


@pages.action("/buyers/{name}/rates/{product_id}/{option_id}/remove")
async def remove_rate(visit: Visit[Seller], name: str, product_id: str, option_id: str) -> Response:
    await _agree(visit, name, rates={product_id: {option_id: None}})
    return visit.done("New orders are at the rate card's price again")


async def _agree(visit: Visit[Seller], name: str, **changes: Any) -> None:
    was = await terms.read(visit.server.shared, name)
    visit.require_unchanged(fingerprint(was))
    await agreements.agree(visit.server, name, was=was, **changes)


def _prices(catalogue: Catalogue) -> dict[str, tuple[str, str, str]]:
    """Each price's label, product and pricing option, by its value in a form."""
    return {
        json.dumps([each.product_id, id]): (f"{each.name} ({id})", each.product_id, id)
        for each in catalogue.file.products
        for id in (price.pricing_option_id for price in each.pricing_options)
    }
