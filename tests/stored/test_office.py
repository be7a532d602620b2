"""What a seller that used every feature stored, encrypted, opens whole on every store."""

import subprocess
import sys
from datetime import date
from decimal import Decimal

import pytest

from adcp_http.seller import accounts, agreements
from adcp_http.seller.catalogue import editing
from adcp_http.seller.creatives import verdicts
from adcp_http.seller.delivery import importing, pacing
from adcp_http.seller.invoices import drafts, issuing, ledger
from adcp_http.seller.media_buys import orders
from adcp_http.seller.proposals import publishing
from adcp_http.seller.stock import calendar
from tests.seller.buyer import OTHER_ACCOUNT
from tests.seller.proposals.negotiator import Negotiator
from tests.seller.test_governance import Governed
from tests.seller.test_notifications import BEARER
from tests.stored import office
from tests.stored.conftest import LATER, only, read_facts
from tests.support.console import VIEWER, Desk
from tests.support.governance import GovernanceAgent
from tests.support.mail import Mailbox
from tests.support.operating import scrape
from tests.support.programs import ROOT
from tests.support.stores import until

every_later_release = only(*LATER)
APRIL_FIRST = date(2030, 4, 1)


@pytest.fixture
def mailbox():
    return Mailbox()


@pytest.fixture
def governor(tmp_path, monkeypatch):
    with GovernanceAgent(tmp_path) as agent:
        monkeypatch.setenv("SSL_CERT_FILE", str(agent.certificate))
        yield agent


@pytest.fixture
async def stored(upgrade, release, mailbox, governor):
    then, seller = read_facts(release, "office"), office.build(release, mailbox)
    moved = {then["governor"]: governor.origin}
    return await upgrade("office", seller, moved, **office.settings(then))


async def left(seller, day):
    [stock] = await calendar.calendar(seller, day, day)
    return stock.days[0].impressions_left, sorted(each.kind for each in stock.taken)


@every_later_release
async def test_the_books_are_as_they_were_and_go_on(stored):
    seller, month = stored.server, stored.then["month"]
    await stored.read_as_before("get_media_buy_delivery", but=["reporting_period"])
    balances = await ledger.balances(seller.shared, newest_first=False)
    assert [(each.number, each.buyer, each.total, each.owed) for each in balances] == [
        ("INV-000001", "cyd", 45, 45),
        ("INV-000002", "ann", 90, 80),
        ("INV-000003", "bob", 90, 0),
        ("CN-000001", "ann", -10, 0),
    ]
    invoice = await ledger.invoice(seller.shared, "INV-000002")
    assert (invoice.seller.address, invoice.billed_to.address) == ("Here", "There")
    assert [(line.quantity, line.amount) for line in invoice.lines] == [(20_000, 90)]
    owed = [await seller.credit.owed(name) for name in ("ann", "bob", "cyd")]
    assert [each.get("USD", 0) for each in owed] == [7080, 0, 45]
    [credit] = (await agreements.standing(seller, "ann")).credit
    assert credit.limit == Decimal(90_000)
    assert (await importing.remembered_layout(seller.shared)).headings["date"] == "Tag"

    assert await drafts.drafts(seller, month, "bob") == []
    await issuing.mark_paid(seller, "INV-000003", paid=False)
    note = await issuing.credit_invoice(seller, "INV-000003", "Again", bill_again=True)
    [again] = await issuing.issue(seller, month, None, "bob")
    assert (note.number, again.number, again.total) == ("CN-000002", "INV-000004", 90)


@every_later_release
async def test_the_catalogue_stock_and_proposals_go_on(stored):
    seller, then, ann = stored.server, stored.then, Negotiator(stored.server)
    await stored.read_as_before("get_media_buys")
    await stored.read_as_before("list_creatives")
    video = (await ann.search("video"))["products"][0]
    assert (video["name"], video["pricing_options"][0]["fixed_price"]) == ("Vidéo", 15)
    assert await pacing.last_found_behind(seller.shared) == [
        stored.reply("governed")["media_buy_id"]
    ]

    assert await left(seller, office.MAY_DAY) == (0, ["block"])
    await calendar.unblock(seller, "homepage_takeover", then["block"])
    assert await left(seller, office.MAY_DAY) == (280_000, [])
    impressions, kinds = await left(seller, APRIL_FIRST)
    assert impressions == pytest.approx(280_000 - (5000 + 6000 + 7000) / 35 * 100, abs=3)
    assert kinds == ["hold", "hold", "order"]

    assert [each.status for each in await publishing.search(seller)] == ["declined", "committed"]
    assert "adcp_error" in await ann.accept(then["declined"])
    assert (await ann.accept(await ann.finalized(then["draft"])))["media_buy_id"]
    await seller.tasks.approve((await ann.accept(then["held"]))["task_id"])
    buy = await orders.approve(seller, then["waiting"]["task_id"])
    assert await left(seller, APRIL_FIRST) == (impressions, ["order"] * 3)
    [review] = await verdicts.waiting(seller)
    assert (review["creative_id"], review["media_buy_ids"]) == ("new", [buy["media_buy_id"]])


@every_later_release
async def test_buyers_operators_and_the_history_go_on(stored):
    seller, then, http = stored.server, stored.then, stored.http
    [refused] = await seller.calls.search(failed=True)
    assert (refused.caller, refused.outcome) == ("ann", "VALIDATION_ERROR")
    [made] = await seller.calls.search(media_buy=then["reported"])
    assert made.tool == "create_media_buy"
    assert sum(each.errors for each in await seller.calls.counts()) == 1
    done = await seller.actions.list(target="gone")
    assert [each.operator == "ana" for each in done] == [False, True]
    assert [each.error is None for each in await seller.jobs.list()].count(False) == 1
    counted = await scrape(http, "", office.settings(then)["metrics_token"])
    assert counted["adcp_calls_total", "completed", "sync_governance"] == 1

    buyers = [(each.name, each.status, each.limit) for each in await seller.buyers.list()]
    assert buyers == [("gone", "suspended", None), ("nike", "active", "3/hour")]
    assert (await seller.buyers.get("nike")).last_seen_at
    old, new = ({"Authorization": f"Bearer {token}"} for token in then["tokens"])
    assert [(await office.search(http, x)).status_code for x in (old, new, new)] == [200, 200, 429]
    replayed = await office.search(http, then["signed"])
    assert "request_signature_replayed" in replayed.headers["www-authenticate"]

    desk, http.follow_redirects, http.cookies = Desk(http, ""), True, then["cookies"]
    assert "nike" in (await desk.go("/buyers")).text
    action, fields = then["form"]
    assert "already sent" in (await http.post(action, data=fields)).text
    http.cookies.clear()
    assert (await desk.sign_in(VIEWER)).status == 200
    assert [each.view_only for each in await seller.operators.list()] == [False, True]


@every_later_release
async def test_secrets_still_open_what_they_opened(stored, governor, receiver, mailbox):
    seller, then = stored.server, stored.then
    assert await stored.repeat("governed") == stored.reply("governed") | {"replayed": True}
    governed = Governed(seller, account=OTHER_ACCOUNT)
    governed.agent = governor
    assert "errors" in await governed.send("create_media_buy", **governed.order())
    assert "media_buy_id" in await governed.purchase() and len(governor.checks) == 1
    records = await seller.store_for("ann").list("governance_records")
    assert stored.reply("governed")["media_buy_id"] in [each["media_buy_id"] for each in records]

    async def heard(job=None):
        receiver.requests.clear()
        await (job or seller.webhooks.drain())
        await seller.webhooks.drain()
        await until(lambda: receiver.accepted)
        return receiver.accepted[0]

    bearer, account = f"Bearer {BEARER['credentials']}", then["account"]["account_id"]
    told = await heard(accounts.set_status(seller, "ann", account, "payment_required"))
    assert (told.json["account_id"], told.headers["authorization"]) == (account, bearer)
    await editing.change_publisher(seller, {"timezone": "Europe/London"})
    told = await heard(seller.jobs.run("announce_capability_changes"))
    assert told.json["notification_type"] == "capabilities.changed"
    with mailbox.open():
        await seller.jobs.run("send_notices")
    [text] = mailbox.texts
    assert text.count(then["waiting"]["task_id"]) == 1
    stored.clock.advance(3 * 86_400)
    told = await heard(seller.jobs.run("send_delivery_reports"))
    [report] = told.json["result"]["media_buy_deliveries"]
    assert (report["media_buy_id"], told.headers["authorization"]) == (then["reported"], bearer)


@pytest.mark.slow
def test_the_next_release_can_be_recorded(tmp_path, redis_server, postgresql_server):
    command = [sys.executable, "-m", "tests.stored.record", tmp_path / "next"]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    assert {x.name for x in (tmp_path / "next").iterdir()} >= {x.name for x in LATER[-1].iterdir()}
