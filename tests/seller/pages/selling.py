"""What the tests of the pages for orders, creatives and stock share."""

from pathlib import Path

from adcp_http.seller import Seller, SellerOptions
from adcp_http.seller.creatives import verdicts
from tests.seller.buyer import banner

CATALOGUE = Path(__file__).with_suffix(".toml")


def build(store, **more):
    return Seller(SellerOptions(catalogue=CATALOGUE), store=store, **more)


def creative(id, format, **assets):
    made = banner(id, assets=assets)
    return made | {"format_id": made["format_id"] | {"id": format}}


def asset(type, **fields):
    return {"asset_type": type, **fields}


async def approve_creatives(seller):
    for each in await verdicts.waiting(seller):
        await verdicts.decide(seller, each["review_id"], "approved")
