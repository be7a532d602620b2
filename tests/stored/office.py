"""A seller that has used every feature, with its secrets encrypted. It began two months ago."""

import json
import time
from datetime import UTC, date, datetime, timedelta
from unittest.mock import patch

from adcp_http.seller import Seller, SellerOptions, agreements
from adcp_http.seller.catalogue import editing, rate_card
from adcp_http.seller.delivery import importing
from adcp_http.seller.invoices import issuing
from adcp_http.seller.stock import calendar
from adcp_http.signing import sign_request
from tests.seller.buyer import DISPLAY, GUARANTEED, OTHER_ACCOUNT, banner, in_days
from tests.seller.proposals.negotiator import APRIL_TIMES, Negotiator
from tests.seller.test_governance import Governed
from tests.seller.test_notifications import BEARER, follow, subscribe, subscriber
from tests.support.console import Desk, add_operators
from tests.support.rpc import BOTH, tool_call
from tests.support.samples import ACCOUNT, products_request
from tests.support.signing import new_buyer
from tests.support.stores import until

ENCRYPTION_KEY = "dGhpcyBrZXkgZ3VhcmRzIG9ubHkgdGVzdCBkYXRhISE="
MAY_DAY = date(2030, 5, 1)
_EVERY_BUY = {"account": ACCOUNT, "status_filter": ["pending_creatives", "active", "completed"]}
READS = {
    "get_media_buys": _EVERY_BUY,
    "get_media_buy_delivery": _EVERY_BUY,
    "list_creatives": {"account": ACCOUNT, "include_assignments": True},
    "list_accounts": {},
}


def build(folder, mailbox, ad_server=None):
    options = SellerOptions(catalogue=folder / "catalogue.toml", **mailbox.settings)
    return Seller(options, ad_server=ad_server)


class AdServer:
    """Every buy has delivered $45 on its first day, and nothing on its last."""

    async def delivery(self, buy, ctx):
        first, id = date.fromisoformat(buy["start_time"][:10]), buy["packages"][0]["package_id"]
        final = {"package_id": id, "finalized_at": buy["end_time"]}
        return [
            final | {"date": str(first), "impressions": 10_000, "spend": 45},
            final | {"date": str(first + timedelta(4)), "impressions": 0, "spend": 0},
        ]


async def search(http, headers, key=None):
    """The same bytes each time, so that a signature fits them."""
    body = json.dumps(tool_call("get_products", products_request()) | {"id": 1}).encode()
    headers = {"content-type": "application/json", "accept": BOTH} | headers
    if key:
        headers = sign_request("POST", "http://localhost/mcp", headers, body, key)
    return await http.post("/mcp", content=body, headers=headers)


def settings(facts):
    limits = {"rate_limit_max": 1000, "stateless": True, "metrics_token": "m" * 32}
    return limits | {"encryption_keys": ENCRYPTION_KEY, "signing_buyers": [facts["signer"]]}


def new_signer(facts):
    key, facts["signer"] = new_buyer("acme", principal="acme")
    return key


def past_month():
    return (datetime.now(UTC) - timedelta(45)).replace(day=1, hour=12)


async def five_past_days(seller, buyer):
    await editing.change_publisher(seller, {"address": "Here", "payment_instructions": "Cash"})
    await agreements.agree(seller, buyer, billing_address="There", trusts_creatives=True)
    now, end = time.time, f"{past_month() + timedelta(5):%FT00:00:00Z}"
    ago = now() - past_month().timestamp()
    with patch("time.time", lambda: now() - ago):
        return await Negotiator(seller, buyer).running_buy(end_time=end)


async def bill_from_an_ad_server(seller):
    await five_past_days(seller, "cyd")
    assert await issuing.issue(seller, f"{past_month():%Y-%m}", None)


async def bill_from_a_report(seller, facts):
    """One buyer's invoice is then partly credited, and the other's paid."""
    month, rows = past_month(), ["Tag,Auftrag,Gesehen"]
    facts["month"] = f"{month:%Y-%m}"
    for name in "ann", "bob":
        buy = await five_past_days(seller, name)
        rows.append(f"{month:%F},{buy['packages'][0]['package_id']},20000")
        rows.append(f"{month + timedelta(4):%F},{buy['packages'][0]['package_id']},0")
    report = "\n".join(rows).encode()
    layout = importing.Layout({"date": "Tag", "package": "Auftrag", "impressions": "Gesehen"})
    shown = await importing.import_report(seller, report, layout, final=True)
    await importing.import_report(seller, report, layout, final=True, apply=shown.id)
    [credited] = await issuing.issue(seller, facts["month"], None, "ann")
    [paid] = await issuing.issue(seller, facts["month"], None, "bob")
    await issuing.credit_invoice(seller, credited.number, "Goodwill", amount=10)
    await issuing.mark_paid(seller, paid.number)


async def sell(recording, receiver, governor):
    seller, facts = recording.server, recording.facts
    ann = Negotiator(seller)
    card = (await rate_card.export(seller)).replace("Pre-roll video", "Vidéo").encode()
    await rate_card.apply(seller, card, (await rate_card.preview(seller, card)).confirmation)
    rates = {"video_preroll": {"cpm": 15}}
    await agreements.agree(
        seller, "ann", credit_limits={"USD": 90_000}, rates=rates, trusts_creatives=False
    )
    facts["block"] = await calendar.block(
        seller, "homepage_takeover", MAY_DAY, MAY_DAY, note="Ours"
    )

    facts["account"] = await subscribe(ann, subscriber(receiver, authentication=BEARER))
    await follow(ann, subscriber(receiver, events=["capabilities.changed"]))
    hook = {"url": receiver.url, "authentication": BEARER, "reporting_frequency": "daily"}
    reported = await ann.running_buy(end_time=in_days(30), reporting_webhook=hook)
    facts["reported"] = reported["media_buy_id"]
    facts["waiting"] = await ann.buy(GUARANTEED | {"creatives": [banner("new")]}, **APRIL_TIMES)
    booked = await ann.buy(GUARANTEED | {"budget": 5000}, **APRIL_TIMES)
    await seller.tasks.approve(booked["task_id"])

    facts["draft"] = await ann.draft("Audio for $2,000", "audio_podcast")
    facts["held"] = await ann.held("Home page for $6,000", "homepage_takeover")
    facts["declined"] = await ann.held("Video for $3,000", "video_preroll")
    await ann.decline(facts["declined"])

    governed = Governed(seller, account=OTHER_ACCOUNT)
    await governed.register(governor)
    order = governed.signed("create_media_buy", DISPLAY["budget"], governed.order())
    assert "media_buy_id" in await recording.call("governed", "create_media_buy", order)
    facts["governor"] = governor.origin
    assert "errors" in await recording.call("refused", "get_products", {"buying_mode": "auction"})


async def let_in(recording, http, signing_key):
    seller, facts = recording.server, recording.facts
    await add_operators(seller.operators)
    desk, http.follow_redirects = Desk(http, ""), True
    await desk.sign_in("viv", "a wrong guess")
    await desk.sign_in()
    await desk.go("/buyers")
    [form] = [each for each in desk.page.forms if "limit" in each.fields]
    facts["form"] = [form.action, form.fields | {"name": "gone"}]
    await desk.send(form, name="gone")
    await seller.buyers.suspend("gone")
    facts["cookies"] = dict(http.cookies)
    http.cookies.clear()

    old = (await seller.buyers.add("nike", scopes=["read"], limit="3/hour")).token
    facts["tokens"] = [old, (await seller.buyers.rotate("nike")).token]
    assert (await search(http, {"Authorization": f"Bearer {old}"})).status_code == 200
    signed = await search(http, {}, signing_key)
    assert signed.status_code == 200, signed.text
    facts["signed"] = dict(signed.request.headers)


async def use_the_office(recording, http, receiver, governor, signing_key):
    seller = recording.server
    await bill_from_a_report(seller, recording.facts)
    await sell(recording, receiver, governor)
    await let_in(recording, http, signing_key)
    for job in await seller.jobs.list():
        await until(lambda name=job.name: _ran(seller, name))
    await seller.webhooks.drain()
    for tool, request in READS.items():
        assert "adcp_error" not in await recording.call(tool, tool, request)


async def _ran(seller, job):
    try:
        await seller.jobs.run(job)
    except ValueError as error:  # The mail server is away, so the notice is kept.
        return job == "send_notices" and "did not take" in str(error)
    return True
