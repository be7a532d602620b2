"""The rate card, delivery, invoices, terms and settings, as a browser with no scripts uses them."""

import asyncio
import re
from decimal import Decimal

import pytest
from msgspec.structs import replace

from adcp_http import HttpTransportOptions, create_app
from adcp_http.seller import agreements, terms
from adcp_http.seller.catalogue import editing
from adcp_http.seller.delivery.orders import live_order
from adcp_http.seller.invoices import issuing, ledger
from tests.seller.billing.publisher import Publisher, package
from tests.seller.buyer import Buyer
from tests.support.console import (
    MARKUP,
    OPERATOR,
    PASSWORD,
    Document,
    assert_only_text,
    desk,
)

CHANGED = "has changed since you opened the page"


@pytest.fixture
async def publisher(monkeypatch):
    publisher = Publisher(monkeypatch)
    options = HttpTransportOptions(
        auth_tokens={"ann": "ann-secret-token"}, outbound_loopback_only=True, call_log=False
    )
    publisher.app = create_app(publisher.seller, options)
    await publisher.seller.operators.add(OPERATOR, PASSWORD)
    yield publisher
    await publisher.seller.close()


@pytest.fixture
async def at(publisher):
    async with desk(publisher.app) as at:
        yield at


def csv(*lines):
    return {"file": ("file.csv", "\n".join(lines).encode())}


async def impressions(publisher, buy):
    [delivered] = (await live_order(publisher.seller, buy["media_buy_id"])).packages
    return [(row.given["impressions"], bool(row.finalized_at)) for row in delivered.rows]


async def test_a_rate_card_changes_once_and_only_as_it_was_shown(publisher, at):
    async def upload(price):
        await at.go("/rate-card")
        rows = re.sub(r",4\.50?,", f",{price},", exported)
        return await at.press("Show the changes", csv(rows))

    exported = (await at.go("/rate-card/export")).response.text
    assert "changes nothing" in (await upload(4.5)).text
    assert "(fixed_price)" in (await upload("dear")).text
    first, second = await upload(6), await upload(7)
    assert "$4.50 $6.00" in first.text

    yes = first.form("Yes, make these changes")
    for page in await asyncio.gather(at.send(yes), at.send(yes)):
        assert "$6.00 per 1,000" in page.text
    asked_again = await at.send(second.form("Yes, make these changes"))
    assert CHANGED in asked_again.text and "$6.00 $7.00" in asked_again.text
    assert len(await publisher.seller.actions.list(action="catalogue")) == 1


async def test_a_report_is_read_by_the_named_columns_and_never_over_unseen_figures(publisher, at):
    buy, id = await publisher.sell()
    report = csv("When;Ad;Served", f"01/03/2027;Spring {id};20.000")
    await at.go("/delivery")
    assert "The headings are: When, Ad, Served" in (await at.press("Show the changes", report)).text
    named = {"date_heading": "When", "package_heading": "Ad", "impressions_heading": "Served"}
    await at.press("Show the changes", report, first="day", decimal_mark=",", **named)
    assert "$0.00 $90.00" in at.page.text

    await publisher.record(id, "03-01", 5)
    assert CHANGED in (await at.press("Yes, record them")).text
    assert await impressions(publisher, buy) == [(5, False)]
    await at.press("Yes, record them")
    assert await impressions(publisher, buy) == [(20_000, False)]
    assert "changes nothing" in (await at.press("Show the changes", report)).text

    await at.press("Make figures final", through="2027-03-01")
    await publisher.record(id, "03-01", 6)
    assert CHANGED in (await at.press("Yes, make them final")).text
    await at.press("Yes, make them final")
    assert await impressions(publisher, buy) == [(6, True)]


async def test_figures_by_hand_are_refused_if_they_are_stale_or_cannot_be(publisher, at):
    buy, id = await publisher.sell()
    stale = (await at.go(path := f"/delivery/{buy['media_buy_id']}")).form("Save figures")
    for wrong, refusal in [
        ({"impressions": ""}, "Impressions is empty"),
        ({"impressions": "1.5"}, "not a whole number"),
        ({"impressions": "-1"}, "cannot be -1"),
        ({"impressions": "9" * 400}, "cannot be 999"),
        ({"impressions": "1", "spend": "sNaN"}, "not an amount"),
        ({"impressions": "1", "day": "1 March"}, "not a day"),
        ({"impressions": "1", "day": "2027-02-01"}, "has not run on"),
        ({"impressions": "900000000"}, "over the budget"),
    ]:
        await at.go(path)
        assert refusal in (await at.press("Save figures", **wrong)).text
    await publisher.record(id, "03-01", 5)
    assert CHANGED in (await at.send(stale, impressions="7")).text
    assert await impressions(publisher, buy) == [(5, False)]


async def test_a_draft_is_issued_and_credited_once_and_as_it_was_shown(publisher, at):
    _, id = await publisher.sell()
    await publisher.record(id, "03-01", 20_000, final=True)

    async def question(path, button, **fields):
        await at.go(path)
        return (await at.press(button, **fields)).forms[-1]

    stale = await question("/invoices/drafts?month=2027-03", "Issue")
    await publisher.record(id, "03-01", 10_000, correction="Bots")
    assert "changed since it was shown" in (await at.send(stale)).text
    mine, theirs = [await question("/invoices/drafts?month=2027-03", "Issue") for _ in range(2)]
    await asyncio.gather(at.send(mine), at.send(mine), at.send(theirs))

    path, asked = "/invoices/INV-000001", {"reason": "Late start", "amount": "10"}
    mine, theirs = [await question(path, "Issue a credit note", **asked) for _ in range(2)]
    await asyncio.gather(at.send(mine), at.send(mine), at.send(theirs))
    books = await ledger.balances(publisher.seller.shared)
    assert [(each.number, each.total) for each in books] == [
        ("CN-000001", Decimal("-10.88")),
        ("INV-000001", Decimal("48.99")),
    ]

    await at.go(path)
    await issuing.credit_invoice(publisher.seller, "INV-000001", "More", amount=1)
    assert CHANGED in (await at.press("Mark as paid")).text
    assert "has not come yet" in (await at.press("Mark as paid", paid_on="2027-03-02")).text


async def test_terms_and_settings_do_not_undo_what_a_colleague_saved(publisher, at):
    seller = publisher.seller
    await at.go("/buyers/ann/terms")
    await agreements.agree(seller, "ann", credit_limits={"USD": 500})
    assert CHANGED in (await at.press("Save terms", billing_name="Ann Ltd")).text
    await at.press("Save terms", billing_name="Ann Ltd")
    agreed = await terms.read(seller.shared, "ann")
    assert (agreed.billing_name, agreed.credit_limits) == ("Ann Ltd", {"USD": "500"})
    assert "Choose a product" in (await at.press("Agree the rate", product="1", rate="1")).text

    await at.go("/settings")
    await at.press("Save details")
    assert (await editing.status(seller)).saved == []  # Else the file would lose its say.
    await editing.change_publisher(seller, {"tax_id": "77"})
    assert CHANGED in (await at.press("Save details", name="Other")).text
    await at.press("Save details", name="Other")
    assert (await editing.status(seller)).saved == ["name", "tax_id"]


async def test_a_new_name_is_on_every_page_and_in_what_a_buyer_is_sent(publisher, at):
    await at.go("/settings")
    assert (
        "· Trail News</title>" in (await at.press("Save details", name="Trail News")).response.text
    )
    await at.go("/buyers")
    assert "your buying agent to Trail News" in (await at.press("Add buyer", name="bo")).text
    async with desk(publisher.app, None) as stranger:
        assert "· Trail News</title>" in (await stranger.go("/sign-in")).response.text


async def test_what_a_buyer_wrote_stays_text_on_every_page_and_in_print(publisher, at):
    seller, name = publisher.seller, f"jwt:{MARKUP}/x"
    place = {"street": MARKUP, "city": MARKUP, "postal_code": "<x-injected>", "country": "US"}
    entity = {"legal_name": MARKUP, "tax_id": "<x-injected>", "address": place | {"region": MARKUP}}
    written = {"name": MARKUP, "po_number": MARKUP, "invoice_recipient": entity}
    buy, id = await publisher.sell(package(), buyer=Buyer(seller, name), **written)
    seen = []

    async def step(page):
        page = await page
        assert page.status == 200 and "<x-injected>" in page.text, page.text
        seen.append(page)

    await step(at.go("/delivery"))
    report = csv(
        "Date,Line item,Impressions", f"2027-03-01,{id},20000", "2027-03-01,<x-injected>,1"
    )
    await step(at.press("Show the changes", report))
    await step(at.press("Yes, record them"))
    await step(at.press("Make figures final", through="2027-03-01"))
    await step(at.press("Yes, make them final"))
    await step(at.go(f"/delivery/{buy['media_buy_id']}"))
    await step(at.press("Save figures", impressions="1", correction=MARKUP))
    await step(at.go("/invoices/drafts?month=2027-03"))
    [preview] = [link for link in at.page.links if "/drafts/2027-03/" in link]
    seen.append(Document(await at.http.get(preview)))
    await step(at.press("Issue"))
    await step(at.press("Yes, issue"))
    await step(at.press("Issue a credit note", reason=MARKUP, amount="1"))
    await step(at.press("Yes, issue the credit note"))
    await step(at.follow(next(link for link in at.page.links if "/buyers/" in link)))
    await step(at.follow(next(link for link in at.page.links if link.endswith("/terms"))))
    await step(at.press("Save terms", billing_name=MARKUP))
    assert (await terms.read(seller.shared, name)).billing_name == MARKUP
    for path in "/invoices", "/invoices/INV-000001/print", "/invoices/CN-000001/print":
        await step(at.go(path))
    assert "default-src 'none'" in at.page.response.headers["content-security-policy"]
    publisher.go_to("05-02 09:00")
    await at.sign_in()
    await step(at.go(""))
    assert "Overdue invoice" in at.page.text
    for page in seen:
        assert_only_text(page)


async def test_with_an_ad_server_no_figures_are_asked_for(publisher, at):
    publisher.seller.delivery.ad_server = object()
    page = await at.go("/delivery")
    assert "straight from your ad server" in page.text and "CSV file" not in page.text


async def test_every_buyers_draft_is_issued_together(publisher, at):
    for name in "ann", "bob":
        _, id = await publisher.sell(buyer=Buyer(publisher.seller, name))
        await publisher.record(id, "03-01", 1000, final=True)
    await at.go("/invoices/drafts?month=2027-03")
    await at.press("Issue all 2")
    assert "Issued INV-000001, INV-000002" in (await at.press("Yes, issue")).text


async def test_a_long_list_of_changes_is_cut_short_and_all_of_it_is_made(publisher, at):
    _, id = await publisher.sell()
    others = [f"2027-03-01,House {n},1" for n in range(130)]
    report = csv("Date,Line item,Impressions", f"2027-03-01,{id},5", *others)
    await at.go("/delivery")
    assert "And 30 more" in (await at.press("Show the changes", report)).text

    for price in 1, 2:
        rows = [f"p{n},Product {n},display,display_300x250,{price}" for n in range(105)]
        await at.go("/rate-card")
        page = await at.press("Show the changes", csv("id,name,channels,formats,price", *rows))
        assert "And 5 more" in page.text and "Product 104" not in page.text
        await at.press("Yes, make these changes")
        last = (await publisher.seller.catalogue.current()).entry("p104")
        assert last.pricing_options[0].fixed_price == price


async def test_home_finds_an_overdue_invoice_behind_many_that_are_not_due(publisher, at):
    _, id = await publisher.sell()
    await publisher.record(id, "03-01", 1000, final=True)
    [first] = await publisher.issue()
    numbers = ledger.Numbers(invoice=1)
    for due_on in [first.due_on] * 50 + [first.issued_on]:
        later = replace(first, number=numbers.take("invoice"), due_on=due_on)
        await ledger.add(publisher.seller.shared, later, numbers)
    publisher.go_to("03-02 09:00")
    await at.sign_in()
    assert "INV-000052 was due" in (await at.go("")).text
