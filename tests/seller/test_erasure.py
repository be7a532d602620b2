import json

import pytest

from adcp_http.middleware.buyers import roster
from adcp_http.seller.creatives import verdicts
from adcp_http.seller.invoices import issuing, ledger
from adcp_http.seller.media_buys import orders
from adcp_http.store import scan_all
from tests.seller.billing import publisher as billing
from tests.seller.buyer import GUARANTEED, Buyer, banner


@pytest.fixture(autouse=True)
def no_worker_to_wait_for(monkeypatch):
    monkeypatch.setattr(roster, "USABLE_SECONDS", 0)


async def naming(seller, name):
    """The kinds of record in which the name is still found."""
    rows = [(key, key + value.decode("latin-1")) async for key, value in scan_all(seller.store, "")]
    keys = [key.split("/") for key, text in rows if name in text]
    kinds = {parts[2] if parts[:2] == ["doc", "shared"] else parts[0] for parts in keys}
    return kinds - {"wait"}  # A slow hold leaves one, which lapses within seconds.


async def test_a_buyer_is_erased_once_all_is_paid_and_its_invoices_stay(monkeypatch):
    monkeypatch.setattr(billing, "CATALOGUE", billing.CATALOGUE + "daily_impressions = 1000000")
    publisher = billing.Publisher(monkeypatch)
    seller, buyers = publisher.seller, publisher.seller.buyers
    buy, id = await publisher.sell(end="03-02", buyer=Buyer(seller, "zebra"))
    other, _ = await publisher.sell()
    with pytest.raises(ValueError, match=f"{buy['media_buy_id']} is active"):
        await buyers.erase("zebra")
    publisher.go_to("04-02")
    with pytest.raises(ValueError, match=id):  # Its figures may yet come.
        await buyers.erase("zebra")
    await publisher.record(id, "03-01", 100_000, final=True)
    assert await buyers.obstacles("zebra") == ["450.00 USD has not been invoiced"]
    [invoice] = await publisher.issue()
    assert await buyers.obstacles("zebra") == [f"Invoice {invoice.number} is not paid"]
    await issuing.mark_paid(seller, invoice.number)

    exported = json.loads(json.dumps(await buyers.export("zebra")))
    assert list(exported["documents"]["media_buys"]) == [buy["media_buy_id"]]
    assert exported["agent"]["invoices"][0]["balance"]["status"] == "paid"
    assert "2 Agency Road" in json.dumps(exported["agent"])

    assert {"stock", "media_buy_owners"} <= await naming(seller, "zebra")
    assert "invoices and credit notes (1)" in (await buyers.erase("zebra")).kept[0]
    assert await naming(seller, "zebra") == {"buyers", "actions", "invoices", "invoice_balances"}
    assert await ledger.invoice(seller.shared, invoice.number) == invoice
    assert [each["media_buy_id"] for each in await orders.search(seller)] == [other["media_buy_id"]]
    assert await publisher.credit_used("zebra") == 0
    with pytest.raises(ValueError, match="zebra has been erased"):
        await issuing.credit_invoice(seller, invoice.number, "Wrong address", bill_again=True)
    await seller.close()


async def test_the_queue_of_creatives_forgets_it_and_its_key_stays_used(reviewing):
    buyer = Buyer(reviewing, "zebra")
    await buyer.call("sync_creatives", creatives=[banner()])
    order = buyer.order()
    buy = await buyer.call("create_media_buy", **order)
    await buyer.update(buy, canceled=True)
    await orders.reject(reviewing, (await buyer.buy(GUARANTEED))["task_id"], "No room")
    await reviewing.buyers.erase("zebra")
    assert await naming(reviewing, "zebra") == {"buyers", "actions"}
    assert not await verdicts.waiting(reviewing)

    await reviewing.buyers.add("zebra")
    assert (await buyer.call("create_media_buy", **order))["media_buy_id"] == buy["media_buy_id"]
    assert not await orders.search(reviewing)
