import asyncio
import csv
import io
from datetime import date
from decimal import Decimal
from functools import partial

import pytest

from adcp_http.seller import Seller, agreements
from adcp_http.seller.catalogue import editing
from adcp_http.seller.delivery import importing
from adcp_http.seller.invoices import drafts, exports, issuing, ledger
from tests.seller.billing.publisher import Publisher, package
from tests.seller.buyer import OTHER_ACCOUNT, SANDBOX_ACCOUNT, Buyer

ADDRESS = {"street": "3 High Street", "city": "Leeds", "postal_code": "LS1", "country": "GB"}
ENTITY = {"legal_name": "Shoes Ltd", "vat_id": "GB123456789", "address": ADDRESS}


def sums(invoice):
    return [str(each) for each in (invoice.net, invoice.tax, invoice.total)]


async def invoiced(publisher, impressions=100_000, **more):
    """A buy that has ended, and its invoice for 450.00 before tax."""
    _, id = await publisher.sell(end="03-02", **more)
    await publisher.record(id, None, impressions, final=True)
    publisher.go_to("04-02")
    [invoice] = await publisher.issue()
    return id, invoice


async def test_a_month_is_its_quantity_times_the_price_as_the_buyers_report_has_it(publisher):
    buy, id = await publisher.sell(po_number="PO-7")
    publisher.go_to("04-02")
    for day in range(1, 32):
        await publisher.record(id, f"03-{day:02}", 1234, final=day == 31)
    await publisher.record(id, "04-01", 1000, final=True)
    [draft] = await publisher.drafts()
    [invoice] = await publisher.issue(ids=[draft.id])
    [line] = invoice.lines
    assert (line.quantity, line.rate, line.po_number) == (38_254, Decimal("4.5"), "PO-7")
    assert sums(invoice) == ["172.14", "15.28", "187.42"]
    assert (invoice.number, invoice.due_on) == ("INV-000001", date(2027, 5, 2))
    report = await publisher.buyer.delivery(buy, start_date="2027-03-01", end_date="2027-04-01")
    assert report["totals"]["spend"] == 172.14
    assert await publisher.issue() == []
    with pytest.raises(LookupError, match="has been issued"):
        await publisher.issue(ids=[draft.id])


async def test_a_quiet_day_does_not_keep_what_the_day_before_was_rounded_up(publisher):
    _, id = await publisher.sell()
    publisher.go_to("03-04")
    for day, impressions in ("03-01", 10), ("03-02", 0), ("03-03", 10):
        await publisher.record(id, day, impressions, final=True)
    [invoice] = await publisher.issue()
    assert invoice.net == Decimal("0.09")


async def test_each_party_currency_and_payment_term_has_its_own_invoice(publisher):
    other = Buyer(publisher.seller, account=OTHER_ACCOUNT)
    account = OTHER_ACCOUNT | {"billing": "operator", "billing_entity": ENTITY}
    await other.call("sync_accounts", accounts=[account | {"payment_terms": "net_60"}])
    recipient = {"invoice_recipient": ENTITY | {"legal_name": "Shoes Inc"}}
    for option, more in (
        ("cpm", {}), ("cpm", {}), ("yen", {}), ("cpm", {"buyer": other}), ("cpm", recipient)
    ):  # fmt: skip
        _, id = await publisher.sell(package(option), **more)
        await publisher.record(id, None, 1000, final=True)
    await publisher.sell(package("flat"), buyer=Buyer(publisher.seller, account=SANDBOX_ACCOUNT))
    invoices = await publisher.issue()
    assert {(e.billed_to.name, str(e.total), e.currency, str(e.due_on)) for e in invoices} == {
        ("agency.example", "9.80", "USD", "2027-03-31"),
        ("agency.example", "762", "JPY", "2027-03-31"),
        ("Shoes Ltd", "4.90", "USD", "2027-04-30"),
        ("Shoes Inc", "4.90", "USD", "2027-03-31"),
    }


async def test_fees_are_billed_for_the_days_that_ran(publisher):
    publisher.go_to("03-29")
    await publisher.sell(package("flat"), package("daily"), end="04-03")
    stopped, _ = await publisher.sell(package("flat"), end="04-03")
    await publisher.sell(package("flat"), end="04-03", paused=True)
    publisher.go_to("03-30 12:00")
    await publisher.buyer.update(stopped, canceled=True)
    publisher.go_to("05-01")
    [draft] = await publisher.drafts()
    assert [each.reason[:14] for each in draft.left_out] == ["It has not run"]
    [march], [april] = await publisher.issue(), await publisher.issue("04")
    assert sorted((e.amount, e.quantity) for e in march.lines) == [(60, 3), (400, 2), (600, 3)]
    assert [(e.amount, e.quantity) for e in april.lines] == [(400, 2), (40, 2)]


async def test_a_draft_says_what_it_leaves_out_and_that_comes_on_the_next(publisher):
    _, id = await publisher.sell(package(budget=12), end="03-05")
    publisher.go_to("04-02")
    await publisher.record(id, "03-01", 1000, final=True)
    await publisher.record(id, "03-02", 1000)
    [draft] = await publisher.drafts()
    assert [each.reason for each in draft.left_out] == [
        "The figures for 2027-03-02 are not final yet: 4.50 USD",
        "There are no figures for 2 days from 2027-03-03 to 2027-03-04",
    ]
    await publisher.issue()
    assert len(await drafts.unbilled(publisher.seller, "ann")) == 3
    await publisher.record(id, "03-04", 1000, spend=4.5, final=True)
    [draft] = await publisher.drafts("04")
    assert draft.left_out[0].reason == "1.50 USD was delivered beyond the budget in 2027-03"
    [late] = await publisher.issue("04")
    assert [(each.month, each.amount) for each in late.lines] == [("2027-03", Decimal("7.50"))]
    for number in ("INV-000001", late.number):
        await issuing.mark_paid(publisher.seller, number)
    assert await drafts.unbilled(publisher.seller, "ann") == []


async def test_figures_that_were_stored_for_a_buy_that_never_ran_are_not_billed(publisher):
    buy, id = await publisher.sell(paused=True)
    row = {"package_id": id, "date": "2027-03-01", "impressions": 1000, "spend": 4.5}
    row["finalized_at"] = "2027-03-01T14:00:00Z"
    await publisher.seller.store_for("ann").put("delivery", buy["media_buy_id"], [row])
    [draft] = await publisher.drafts()
    assert draft.invoice.lines == []
    assert draft.left_out[-1].reason == "It did not run on 2027-03-01, which has 4.50 USD"


async def test_a_draft_that_has_changed_or_lacks_an_address_is_not_issued(publisher):
    _, id = await publisher.sell()
    await publisher.record(id, None, 1000, final=True)
    [shown] = await publisher.drafts()
    await agreements.agree(publisher.seller, "ann", billing_address=None)
    with pytest.raises(LookupError, match="has changed since it was shown"):
        await publisher.issue(ids=[shown.id])
    with pytest.raises(ValueError, match=r"no address for agency\.example"):
        await publisher.issue()
    for month, message in (("3", "as 2027-01"), ("04", "has not begun")):
        with pytest.raises(ValueError, match=message):
            await publisher.drafts(month)
    assert not await ledger.balances(publisher.seller.shared)


async def test_operators_at_once_bill_each_party_once_and_leave_no_gap(monkeypatch, store_url):
    publisher = Publisher(monkeypatch, store_url)
    other = (
        publisher.seller if store_url == "memory://" else Seller(publisher.options, store=store_url)
    )
    try:
        for name in "abc":
            _, id = await publisher.sell(buyer=Buyer(publisher.seller, name))
            await publisher.record(id, None, 1000, final=True)
        ids = [each.id for each in await publisher.drafts()]
        tries = [issuing.issue(s, "2027-03", [id]) for id in ids for s in (publisher.seller, other)]
        outcomes = await asyncio.gather(*tries, return_exceptions=True)
        assert (
            sorted(type(each).__name__ for each in outcomes) == ["LookupError"] * 3 + ["list"] * 3
        )
        first = await ledger.balances(other.shared, limit=2)
        both = [*first, *await ledger.balances(other.shared, cursor=first.cursor)]
        assert [each.number for each in both] == ["INV-000003", "INV-000002", "INV-000001"]
        assert sorted(each.buyer for each in both) == ["a", "b", "c"]
    finally:
        await publisher.seller.close()
        await other.close()


async def test_a_correction_brings_a_credit_note_and_the_invoice_stays(publisher):
    id, invoice = await invoiced(publisher)
    page = exports.as_page(invoice)
    await editing.change_publisher(publisher.seller, {"tax_percent": 20, "address": "Elsewhere"})
    await publisher.record(id, "03-01", 90_000, correction="Invalid traffic")
    [note] = await publisher.issue("04")
    assert (note.number, note.corrects) == ("CN-000001", invoice.number)
    assert (sums(note), note.lines[0].quantity) == (["-45.00", "-4.00", "-49.00"], -10_000)
    shared = publisher.seller.shared
    assert exports.as_page(await ledger.invoice(shared, invoice.number)) == page
    assert (await ledger.balance(shared, invoice.number)).owed == Decimal("440.94")
    assert await publisher.issue("04") == []


async def test_paying_frees_the_buyers_credit(publisher):
    await agreements.agree(publisher.seller, "ann", credit_limits={"USD": "1200"})
    id, invoice = await invoiced(publisher)
    order = publisher.buyer.order(package())
    assert "adcp_error" in await publisher.buyer.send("create_media_buy", **order)
    for paid, used in ((True, 0), (True, 0), (False, 450), (True, 0)):
        await issuing.mark_paid(publisher.seller, invoice.number, paid=paid)
        assert await publisher.credit_used() == used
    await publisher.record(id, "03-01", 90_000, correction="Invalid traffic")
    await publisher.issue("04")
    assert await publisher.credit_used() == 0
    await publisher.sell()


async def test_what_is_waived_is_never_billed_or_credited_again(publisher):
    id, invoice = await invoiced(publisher)
    for amount in (0, 450.01, 0.001):
        with pytest.raises(ValueError, match=r"up to 450\.00 USD"):
            await issuing.credit_invoice(publisher.seller, invoice.number, "Sorry", amount=amount)
    first = await issuing.credit_invoice(publisher.seller, invoice.number, "Sorry", amount=400)
    assert (await publisher.issue(), await publisher.credit_used()) == ([], 50)
    await publisher.record(id, "03-01", 0, correction="All invalid")
    [second] = await publisher.issue()
    assert invoice.total + first.total + second.total == 0
    assert await publisher.credit_used() == 0
    assert await publisher.issue() == []
    with pytest.raises(ValueError, match="credited in full"):
        await issuing.mark_paid(publisher.seller, invoice.number)


@pytest.mark.parametrize("how", ["waived", "paid"])
async def test_lower_figures_do_not_free_again_what_was_waived_or_paid(publisher, how):
    id, invoice = await invoiced(publisher)
    if how == "waived":
        await issuing.credit_invoice(publisher.seller, invoice.number, "Sorry")
    else:
        await issuing.mark_paid(publisher.seller, invoice.number)
    await publisher.record(id, "03-01", 40_000, correction="Mostly invalid")
    assert await publisher.credit_used() == 0
    [note] = await publisher.issue()
    assert note.net == (0 if how == "waived" else -270)
    assert (await publisher.credit_used(), await publisher.issue()) == (0, [])


async def test_a_waived_and_corrected_month_leaves_the_budget_to_the_next(publisher):
    _, id = await publisher.sell(package(budget=500))
    await publisher.record(id, "03-01", 100_000, final=True)
    [march] = await publisher.issue()
    await issuing.credit_invoice(publisher.seller, march.number, "Sorry")
    await publisher.record(id, "03-01", 0, correction="All invalid")
    publisher.go_to("04-02")
    await publisher.record(id, "04-01", 100_000, final=True)
    issued = await publisher.issue("04") + await publisher.issue("04")
    assert [(each.kind, each.net) for each in issued] == [("credit_note", 0), ("invoice", 450)]


@pytest.mark.parametrize("by_import", [False, True])
async def test_figures_that_are_corrected_upwards_count_against_the_limit(publisher, by_import):
    await agreements.agree(publisher.seller, "ann", credit_limits={"USD": 1500})
    id, _ = await invoiced(publisher)
    await publisher.sell(package(budget=600))
    if by_import:
        report = f"Line item,Date,Impressions\n{id},2027-03-01,200000".encode()
        load = partial(importing.import_report, publisher.seller, report, correction="Recounted")
        await load(apply=(await load()).id)
    else:
        await publisher.record(id, "03-01", 200_000, correction="Recounted")
    refusal = await publisher.buyer.refusal(
        "create_media_buy", **publisher.buyer.order(package(budget=1))
    )
    assert refusal[0] == "ACCOUNT_PAYMENT_REQUIRED"


async def test_an_invoice_with_a_wrong_address_is_credited_and_issued_again(publisher):
    _, wrong = await invoiced(publisher)
    await issuing.credit_invoice(publisher.seller, wrong.number, "Wrong address", bill_again=True)
    await agreements.agree(publisher.seller, "ann", billing_address="9 Right Road")
    [right] = await publisher.issue()
    assert (right.billed_to.address, right.total) == ("9 Right Road", wrong.total)
    assert await publisher.credit_used() == 450
    [unpaid] = await ledger.balances(publisher.seller.shared, status="unpaid")
    assert unpaid.number == right.number == "INV-000002"


async def test_an_ad_servers_final_figures_are_billed_within_the_budget(monkeypatch):
    days = {"01": (8.004, True), "02": (5, False), "03": (5, True), "20": (5, True)}

    class AdServer:
        async def delivery(self, buy, ctx):
            assert ctx.auth_info.principal == "ann"
            return [
                {"package_id": id, "date": f"2027-03-{day}", "impressions": 1, "spend": spend}
                | {"finalized_at": "2027-03-21T00:00:00Z" if is_final else None}
                for day, (spend, is_final) in days.items()
            ]

    publisher = Publisher(monkeypatch, ad_server=AdServer())
    _, id = await publisher.sell(package(budget=15), end="03-04")
    publisher.go_to("04-01")
    with pytest.raises(ValueError, match="change them there"):
        await publisher.record(id, "03-01", 1)
    [draft] = await publisher.drafts()
    assert "did not run on 2027-03-20" in draft.left_out[0].reason
    assert [each.net for each in await publisher.issue()] == [13]
    days["02"] = 1, True
    del days["20"]
    assert [each.net for each in await publisher.issue()] == [1]
    assert await publisher.credit_used() == 14
    days.clear()
    assert await publisher.issue() == []
    publisher.seller.delivery.ad_server = None  # As for a command that was not given it.
    assert await publisher.issue() == []
    await publisher.seller.close()


async def test_a_buyers_text_stays_text(publisher):
    entity = ENTITY | {"legal_name": "=1+1<script>"}
    _, invoice = await invoiced(publisher, po_number="@SUM(A1)", invoice_recipient=entity)
    page = exports.as_page(invoice)
    assert "<script>" not in page
    for text in ("=1+1&lt;script&gt;", "1 Press Street", "3 High Street", "May 2, 2027", "$489.94"):
        assert text in page
    item, tax = csv.DictReader(io.StringIO(exports.as_csv([invoice])))
    assert (item["billed_to"], item["po_number"]) == ("'=1+1<script>", "'@SUM(A1)")
    assert (item["amount"], tax["amount"], tax["description"]) == (
        "450.00",
        "39.94",
        "Sales tax 8.875%",
    )


async def test_a_billed_package_that_runs_again_counts_against_credit_again(monkeypatch):
    class AdServer:
        async def delivery(self, buy, ctx):
            row = {"package_id": id, "date": "2027-03-01", "impressions": 1, "spend": 10}
            return [row | {"finalized_at": "2027-03-02T12:00:00Z"}]

    publisher = Publisher(monkeypatch, ad_server=AdServer())
    buy, id = await publisher.sell(package(end_time="2027-03-02T05:00:00Z"))
    publisher.go_to("04-01")
    assert [each.net for each in await publisher.issue()] == [10]
    await publisher.buyer.update(
        buy, packages=[{"package_id": id, "end_time": "2027-04-20T04:00:00Z"}]
    )
    publisher.go_to("05-02")
    assert await publisher.credit_used() == 1000
    await publisher.seller.close()
