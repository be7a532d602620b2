"""Delivery that a release recorded can be made final and billed."""

from adcp_http.seller import Seller, SellerOptions, agreements
from adcp_http.seller.catalogue import editing
from adcp_http.seller.delivery import recording
from adcp_http.seller.invoices import issuing
from tests.seller.billing.publisher import check_against_every_buy


async def test_recorded_delivery_is_billed(upgrade, release):
    stored = await upgrade("seller", Seller(SellerOptions(catalogue=release / "catalogue.toml")))
    seller, package = stored.server, stored.reply("running")["packages"][0]["package_id"]
    await editing.change_publisher(seller, {"address": "Here", "payment_instructions": "Cash"})
    await agreements.agree(seller, "ann", billing_address="There")
    assert await issuing.issue(seller, stored.day()[:7], None) == []
    assert await recording.provisional(seller, stored.day()) == [package]
    await recording.finalize(seller, package, stored.day())
    [invoice] = await issuing.issue(seller, stored.day()[:7], None)
    assert (invoice.billed_to.name, invoice.payment_terms) == ("agency.example", "net_30")
    assert [(line.quantity, line.amount) for line in invoice.lines] == [(2000, 9)]
    await check_against_every_buy(seller, stored.day()[:7])


async def test_the_first_draft_after_the_upgrade_has_every_buy(upgrade, release):
    stored = await upgrade("seller", Seller(SellerOptions(catalogue=release / "catalogue.toml")))
    settled = await check_against_every_buy(stored.server, stored.day()[:7])
    assert stored.reply("running")["media_buy_id"] not in settled
