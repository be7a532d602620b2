"""Buys with nothing left to bill are not read, and come back with whatever changes that."""

import asyncio
from argparse import ArgumentParser
from pathlib import Path

import pytest

from adcp_http.seller.catalogue import editing
from adcp_http.seller.commands import invoices
from adcp_http.seller.delivery import figures, recording
from adcp_http.seller.invoices import issuing, ledger
from adcp_http.seller.media_buys import buys, orders
from tests.seller.billing.publisher import Publisher, at, check_against_every_buy, package


async def settled(publisher):
    return await check_against_every_buy(publisher.seller, "2027-03", "2027-04")


async def nets(publisher):
    return [each.net for each in await publisher.issue("04")]


async def invoiced(publisher, impressions=100_000):
    buy, id = await publisher.sell(end="03-02")
    await publisher.record(id, None, impressions, spend=impressions * 0.0045, final=True)
    publisher.go_to("04-02")
    assert not await settled(publisher)
    await publisher.issue()
    return buy["media_buy_id"], id


async def test_a_correction_or_billing_again_brings_a_buy_back(monkeypatch, store_url):
    publisher = Publisher(monkeypatch, store_url)
    buy, id = await invoiced(publisher)
    assert await settled(publisher) == {buy}
    await issuing.credit_invoice(publisher.seller, "INV-000001", "Redo", bill_again=True)
    assert await nets(publisher) == [450]
    assert await settled(publisher) == {buy}
    await publisher.record(id, "03-01", 90_000, correction="Invalid traffic")
    assert await nets(publisher) == [-45]
    assert await settled(publisher) == {buy}
    assert (await orders.search(publisher.seller, statuses=["completed"])).total_count == 1
    await publisher.seller.close()


async def test_a_correction_while_the_job_looks_is_not_lost(publisher, monkeypatch):
    _, id = await invoiced(publisher)
    billed = ledger.billed

    async def overtaken(*args):
        monkeypatch.setattr(ledger, "billed", billed)
        await asyncio.create_task(publisher.record(id, "03-01", 90_000, correction="Recounted"))
        return await billed(*args)

    monkeypatch.setattr(ledger, "billed", overtaken)
    await publisher.seller.jobs.run("settle_buys")
    assert await nets(publisher) == [-45]


async def test_a_settled_buy_keeps_its_notes(publisher):
    later, _ = await publisher.sell(start_time=at("05-03").isoformat(), end="05-09")
    await orders.cancel(publisher.seller, later["media_buy_id"], "Closed")
    _, id = await publisher.sell(end="03-02")
    await publisher.record(id, None, 300_000, spend=1350, final=True)
    publisher.go_to("04-02")
    await publisher.issue()
    assert len(await settled(publisher)) == 2
    publisher.go_to("05-04")
    [march], [may] = await publisher.drafts(), await publisher.drafts("05")
    assert "350.00 USD was delivered beyond the budget" in march.left_out[0].reason
    assert may.left_out[0].reason == "It has not run: the buy is canceled"


async def test_a_buy_that_never_ran_comes_back_with_new_dates(publisher):
    chosen = package()
    del chosen["creatives"]
    buy, _ = await publisher.sell(chosen, end="03-05")
    publisher.go_to("04-02")
    assert await settled(publisher) == {buy["media_buy_id"]}
    assert "adcp_error" not in await publisher.buyer.update(buy, end_time=at("04-20").isoformat())
    assert not await settled(publisher)


async def test_a_fee_with_figures_that_are_not_final_stays(publisher):
    _, id = await publisher.sell(package("flat"), end="03-02")
    await publisher.record(id, None, 5)
    publisher.go_to("04-02")
    assert await nets(publisher) == [1000]
    assert not await settled(publisher)
    await recording.finalize(publisher.seller, id, "2027-03-01")
    assert await settled(publisher)


async def test_another_time_zone_has_every_buy_read_again(publisher):
    await invoiced(publisher)
    assert await settled(publisher)
    await editing.change_publisher(publisher.seller, {"timezone": "Asia/Tokyo"})
    [draft] = await publisher.drafts()
    assert draft.left_out[0].reason == "There are no figures for 2027-03-02"
    assert not await settled(publisher)


async def test_the_job_finds_a_buy_that_a_worker_of_the_first_release_booked_late(publisher):
    buy, _ = await publisher.sell(package("flat"), end="03-02")
    await publisher.drafts()
    id, shared = buy["media_buy_id"], publisher.seller.shared
    await shared.delete(buys.OWNERS, id)
    await shared.put(buys.OWNERS, id, {"media_buy_id": id, "principal": "ann"})
    await publisher.seller.jobs.run("settle_buys")
    assert [each.invoice.net for each in await publisher.drafts()] == [1000]


async def test_an_ad_server_is_asked_for_62_days_and_then_only_on_request(monkeypatch):
    asked, row = [], {"date": "2027-03-01", "impressions": 1, "spend": 8}

    class AdServer:
        async def delivery(self, buy, ctx):
            asked.append(buy)
            return [row | {"package_id": id, "finalized_at": "2027-03-03T00:00:00Z"}]

    async def reopen(id):
        invoices.add_commands((parser := ArgumentParser()).add_subparsers().add_parser)
        given = parser.parse_args(["reopen-billing", id])
        await given.run(publisher.seller, given)

    publisher = Publisher(monkeypatch, ad_server=AdServer())
    buy, id = await publisher.sell(end="03-02")
    publisher.go_to("05-02")
    assert await nets(publisher) == [8]
    assert not await settled(publisher)
    publisher.go_to("05-04")
    assert await settled(publisher)
    asked.clear()
    assert (await nets(publisher), asked) == ([], [])
    await reopen(buy["media_buy_id"])
    assert not await settled(publisher)
    row["spend"] = 5
    publisher.go_to("06-01")
    assert not await settled(publisher)
    assert await nets(publisher) == [-3]
    assert await settled(publisher)
    with pytest.raises(LookupError, match="no live media buy mb_1"):
        await reopen("mb_1")
    await publisher.seller.close()


async def test_a_settled_buy_counts_against_credit_without_its_figures(publisher, monkeypatch):
    buy, _ = await invoiced(publisher)
    assert await publisher.credit_used() == 450
    assert await settled(publisher) == {buy}
    await publisher.sell(end="06-01")
    monkeypatch.setattr(figures, "recorded", None)
    assert await publisher.credit_used() == 1450


@pytest.mark.parametrize(("today", "is_read"), [("04-03", True), ("07-01", False)])
async def test_a_new_limit_reads_a_settled_buy_only_while_its_days_are_kept(
    publisher, monkeypatch, today, is_read
):
    buy, _ = await invoiced(publisher)
    assert await settled(publisher) == {buy}
    publisher.go_to(today)
    file = Path("catalogue.toml")
    file.write_text(file.read_text().replace("channels =", "exclusive = true\nchannels ="))
    read, seen = buys.read, []
    monkeypatch.setattr(buys, "read", lambda *args: seen.append(args[1]) or read(*args))
    ledgers = await publisher.seller.stock.ledgers(["display"])
    assert list(ledgers["display"].reservations) == seen == [buy] * is_read
