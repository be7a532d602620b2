"""The publisher's side of orders."""

import csv
import io
from functools import partial

import pytest

from adcp_http import AdcpError
from adcp_http.seller import Seller, SellerOptions
from adcp_http.seller.catalogue import rate_card
from adcp_http.seller.creatives import verdicts
from adcp_http.seller.media_buys import directory, export, orders, waiting
from tests.seller.buyer import DISPLAY, GUARANTEED, OTHER_ACCOUNT, Buyer, banner, in_days
from tests.seller.test_changes import change, usd
from tests.support.clock import Clock
from tests.support.receiver import Receiver

TAKEOVER = GUARANTEED | {"budget": 9000}


async def approved(seller, buyer, *packages, **changes):
    task = await buyer.running_buy(TAKEOVER, *packages, **changes)
    return await orders.approve(seller, task["task_id"])


async def outcome(buyer, task):
    polled = await buyer.call("get_task_status", task_id=task["task_id"])
    return polled["status"], polled.get("error", {}).get("message")


async def waiting_ids(seller):
    """As they are stored: `pending` would first end those that are due."""
    ids = [id async for id, _ in seller.shared.items(waiting.WAITING)]
    assert ids == [task.id for task in await seller.tasks.list()]
    return ids


async def ids(seller, **filters):
    return [each["media_buy_id"] for each in await orders.search(seller, **filters)]


async def test_a_later_change_overtakes_one_that_waits(store_url):
    seller = Seller(SellerOptions(trusted_buyers=["*"]), store=store_url)
    buy = await approved(seller, buyer := Buyer(seller))
    task = await buyer.update(buy, **change(buy, budget=20_000))
    await buyer.update(buy, **change(buy, budget=6000))
    status, why = await outcome(buyer, task)
    assert status == "rejected" and "overtaken" in why
    for approve in seller.tasks.approve, partial(orders.approve, seller):
        with pytest.raises(LookupError, match="overtaken"):
            await approve(task["task_id"])
    assert (await buyer.read(buy))["total_budget"] == 6000
    assert await waiting_ids(seller) == []
    await seller.close()


@pytest.mark.parametrize(
    ("later", "overtakes"),
    [
        (lambda buy: change(buy, budget=9000), True),
        (lambda buy: change(buy, budget=30_000), True),
        (lambda buy: {"total_budget": usd(8000)}, True),
        (lambda buy: {"canceled": True}, True),
        (lambda buy: change(buy, canceled=True) | {"new_packages": [DISPLAY]}, True),
        (lambda buy: change(buy, budget=1), False),
        (lambda buy: {"paused": True}, False),
        (lambda buy: {"end_time": in_days(50)}, False),
    ],
)
async def test_only_a_change_of_the_same_thing_overtakes(seller, buyer, later, overtakes):
    buy = await approved(seller, buyer)
    task = await buyer.update(buy, **change(buy, budget=20_000))
    await buyer.update(buy, **later(buy))
    assert (await outcome(buyer, task))[0] == ("rejected" if overtakes else "submitted")
    assert (task["task_id"] in await waiting_ids(seller)) != overtakes


async def test_changes_of_different_things_are_approved_in_any_order(seller, buyer):
    buy, end = await approved(seller, buyer), in_days(50)
    tasks = [
        await buyer.update(buy, **change(buy, budget=20_000)),
        await buyer.update(buy, end_time=end),
    ]
    for task in reversed(tasks):
        await seller.tasks.approve(task["task_id"])
    now = await buyer.read(buy)
    assert (now["total_budget"], now["end_time"], await waiting_ids(seller)) == (20_000, end, [])


async def test_the_buyers_webhook_hears_that_its_request_was_overtaken(sandbox):
    buy = await approved(sandbox, buyer := Buyer(sandbox))
    with Receiver() as receiver:
        hook = {"push_notification_config": {"url": receiver.url, "operation_id": "raise"}}
        task = await buyer.update(buy, **change(buy, budget=20_000), **hook)
        await buyer.update(buy, canceled=True)
        await sandbox.webhooks.drain()
        told = receiver.wait()[0].json
    assert (told["task_id"], told["status"]) == (task["task_id"], "rejected")


@pytest.mark.parametrize("days", [1, 30])
async def test_an_order_lapses_by_itself(seller, buyer, monkeypatch, days):
    clock = Clock(monkeypatch)
    task = await buyer.buy(TAKEOVER, end_time=in_days(days))
    [shown] = await orders.pending(seller)
    assert shown["lapses_at"][:10] == in_days(min(days, 14))[:10]
    clock.advance(min(days, 14) * 86_400 - 600)
    await seller.jobs.run("keep_orders_current")
    assert await waiting_ids(seller) == [task["task_id"]]
    clock.advance(1200)
    with pytest.raises(AdcpError, match="lapsed"):
        await seller.tasks.approve(task["task_id"])
    await seller.jobs.run("keep_orders_current")
    status, why = await outcome(buyer, task)
    assert status == "rejected" and f"lapsed at {shown['lapses_at']}" in why
    assert await waiting_ids(seller) == []


@pytest.mark.parametrize("ending", ["reject", "fail"])
async def test_the_frameworks_own_rejection_leaves_nothing_behind(seller, buyer, ending):
    task = await buyer.buy(TAKEOVER)
    await getattr(seller.tasks, ending)(task["task_id"], AdcpError("TERMS_REJECTED", "No"))
    assert await waiting_ids(seller) == []


async def test_the_publisher_sees_who_is_billed_and_at_what_price(seller):
    buyer = Buyer(seller, account=OTHER_ACCOUNT)
    entry = OTHER_ACCOUNT | {"billing": "operator"}
    [account] = (await buyer.call("sync_accounts", accounts=[entry]))["accounts"]
    buyer.account = {"account_id": account["account_id"]}
    task = await buyer.buy(TAKEOVER)
    [asked] = await orders.pending(seller)
    buy = await orders.approve(seller, task["task_id"])
    [booked] = await orders.search(seller)
    party = {"buyer": "ann", "billed_to": "other.example", "payment_terms": "net_30"}
    price = {"budget": 9000, "price": 35, "pricing_model": "cpm", "currency": "USD"}
    for shown in asked, booked:
        assert party.items() <= shown.items()
        assert price.items() <= shown["packages"][0].items()

    task = await buyer.update(buy, **change(buy, budget=20_000))
    [asked] = await orders.pending(seller)
    assert party.items() <= asked.items()
    assert (asked["before"]["total_budget"], asked["total_budget"]) == (9000, 20_000)
    assert [tuple(each.values())[1:] for each in asked["changes"]] == [
        ("total_budget", 9000, 20_000),
        ("budget", 9000, 20_000),
    ]
    await buyer.update(buy, name="Renamed")
    with pytest.raises(ValueError, match="changed since it was shown"):
        await orders.approve(seller, task["task_id"], revision=asked["revision"])
    await orders.approve(seller, task["task_id"], revision=asked["revision"] + 1)


async def test_only_the_publisher_lifts_its_own_pause(seller, any_buyer):
    buy = await any_buyer.running_buy()
    id = buy["media_buy_id"]
    await orders.pause(seller, id, "Unpaid invoice", revision=1)
    seen = await any_buyer.read(buy, include_history=1)
    assert seen["status"] == "paused" and "resume" not in seen["valid_actions"]
    assert seen["ext"]["paused_by_seller"]["reason"] == "Unpaid invoice"
    assert seen["history"][0]["summary"] == "Unpaid invoice"
    await any_buyer.update(buy, paused=True)
    assert "Unpaid invoice" in (await any_buyer.update(buy, paused=False))["adcp_error"]["message"]
    with pytest.raises(ValueError, match="changed since it was shown"):
        await orders.resume(seller, id, revision=2)
    assert (await orders.resume(seller, id))["status"] == "paused"
    with pytest.raises(ValueError, match="paused by its buyer"):
        await orders.resume(seller, id)
    await any_buyer.update(buy, paused=False)
    assert await ids(seller, statuses=["active"]) == [id]
    done = [each.action for each in await seller.actions.list(target=id)]
    assert sorted(done) == ["orders.pause", "orders.resume"]


async def test_a_pause_before_the_start_holds_when_it_comes(seller, buyer, monkeypatch):
    buy = await buyer.running_buy(start_time=in_days(1))
    await orders.pause(seller, buy["media_buy_id"], "Unpaid invoice")
    Clock(monkeypatch).advance(2 * 86_400)
    assert (await buyer.read(buy))["status"] == "paused"
    assert (await directory.owned(seller, buy["media_buy_id"]))[1].started_at is None


async def test_the_publisher_cancels_with_a_reason(seller, buyer):
    buy = await approved(seller, buyer)
    id, task = buy["media_buy_id"], await buyer.update(buy, **change(buy, budget=20_000))
    for reason in " ", "x" * 501:
        with pytest.raises(ValueError, match="reason"):
            await orders.cancel(seller, id, reason)
    await orders.cancel(seller, id, "Site closed")
    told = (await buyer.read(buy))["cancellation"]
    assert (told["canceled_by"], told["reason"]) == ("seller", "Site closed")
    assert "publisher canceled" in (await outcome(buyer, task))[1]
    assert (await waiting_ids(seller), await ids(seller, statuses=["canceled"])) == ([], [id])
    with pytest.raises(ValueError, match="is canceled"):
        await orders.pause(seller, id, "Too late")


async def test_the_list_follows_the_clock_and_the_creatives(store_url, monkeypatch):
    seller, clock = Seller(SellerOptions(trusted_buyers=["*"]), store=store_url), Clock(monkeypatch)
    ann, bob = Buyer(seller), Buyer(seller, "bob")
    soon = (await ann.running_buy(start_time=in_days(1), end_time=in_days(3)))["media_buy_id"]
    clock.advance(5)
    bare = await bob.buy()
    assert await ids(seller, statuses=["pending_start"]) == await ids(seller, buyer="ann") == [soon]
    first = await orders.search(seller, limit=1)
    assert (first.items[0]["media_buy_id"], first.total_count) == (bare["media_buy_id"], 2)
    assert await ids(seller, cursor=first.cursor) == [soon]

    assignment = {"creative_id": "banner", "package_id": bare["packages"][0]["package_id"]}
    await bob.call("sync_creatives", creatives=[banner()], assignments=[assignment])
    clock.advance(2 * 86_400)
    assert await ids(seller, statuses=["active"]) == [bare["media_buy_id"], soon]
    clock.advance(2 * 86_400)
    assert await ids(seller, statuses=["completed"]) == [soon]
    await seller.close()


async def test_a_page_reads_no_more_as_the_list_grows(seller, buyer, monkeypatch):
    async def rows_read():
        count, scan, get = [0], seller.store.scan, seller.store.get

        def counted(read):
            async def counting(*args, **kwargs):
                count[0] += len(found := await read(*args, **kwargs))
                return found

            return counting

        with monkeypatch.context() as patch:
            patch.setattr(seller.store, "scan", counted(scan))
            patch.setattr(seller.store, "get", counted(get))
            assert len(await orders.search(seller, statuses=["pending_creatives"], limit=2)) == 2
        return count[0]

    costs = []
    for _ in range(2):
        for _ in range(15):
            await buyer.buy()
        await orders.search(seller, limit=1)
        costs.append(await rows_read())
    assert costs[0] == costs[1] > 0


async def test_the_export_has_only_what_may_run_and_no_formula(reviewing):
    buyer, targeting = Buyer(reviewing), {"geo_countries": ["US"]}
    package = DISPLAY | {"daily_budget_cap": 20.5, "targeting_overlay": targeting}
    buy = await buyer.running_buy(package, name="=HYPERLINK(1)", daily_budget_cap=50)

    async def exported():
        text = "".join([line async for line in export.as_csv(reviewing)])
        [row] = csv.DictReader(io.StringIO(text.removeprefix("\ufeff")))
        return row

    row = await exported()
    assert row["name"].endswith("=HYPERLINK(1)") and not row["name"].startswith("=")
    figures = ("price", "budget", "daily_budget_cap", "buy_daily_budget_cap", "creative_ids")
    assert [row[name] for name in figures] == ["4.5", "1000", "20.5", "50", ""]
    assert row["targeting"] == '{"geo_countries": ["US"]}'
    await verdicts.review_creative(reviewing, buy["media_buy_id"], "banner", "approved", None)
    row = await exported()
    assert (row["status"], row["creative_ids"]) == ("active", "banner")
    assert "https://a.example/a.png" in row["creatives"]


@pytest.mark.parametrize("by", ["buyer", "publisher"])
async def test_the_export_says_not_to_start_a_buy_that_was_paused_beforehand(seller, buyer, by):
    buy = await buyer.running_buy(start_time=in_days(3), paused=by == "buyer")
    if by == "publisher":
        await orders.pause(seller, buy["media_buy_id"], "Unpaid")
    [row] = csv.DictReader([line async for line in export.as_csv(seller)])
    assert ((await buyer.read(buy))["status"], row["status"]) == ("pending_start", "paused")


async def test_dropping_a_guaranteed_goal_waits_as_a_rise_does(seller, any_buyer):
    task = await any_buyer.buy(TAKEOVER | {"impressions": 1000})
    buy = await orders.approve(seller, task["task_id"])
    assert (await any_buyer.update(buy, **change(buy, impressions=900)))["revision"] == 2
    assert (await any_buyer.update(buy, **change(buy, impressions=0)))["status"] == "submitted"


async def test_a_lower_bid_for_a_guaranteed_package_waits(seller, buyer):
    card = b"id,name,channels,formats,delivery type,floor price\nt,T,display,display_300x250,"
    card += b"guaranteed,5"
    await rate_card.apply(seller, card, (await rate_card.preview(seller, card)).confirmation)
    [price] = seller.catalogue.latest.products["t"]["pricing_options"]
    bid = {"product_id": "t", "pricing_option_id": price["pricing_option_id"], "bid_price": 20}
    buy = await orders.approve(seller, (await buyer.buy(TAKEOVER | bid))["task_id"])
    assert (await buyer.update(buy, **change(buy, bid_price=21)))["revision"] == 2
    for lower in {"bid_price": 5}, {"bidding": {"automatic": True}}, {"bidding": None}:
        assert (await buyer.update(buy, **change(buy, **lower)))["status"] == "submitted"
    assert (await buyer.read(buy))["packages"][0]["bid_price"] == 21


async def test_an_approval_does_not_bring_back_a_creative_that_a_sync_took_out(seller, buyer):
    buy = await orders.approve(seller, (await buyer.running_buy(TAKEOVER))["task_id"])
    step = {"creative_id": "banner", "package_id": buy["packages"][0]["package_id"]}
    kept = await buyer.update(buy, name="Spring", end_time=in_days(400))
    again = change(buy, budget=20_000, creative_assignments=[{"creative_id": "banner"}])
    task = await buyer.update(buy, **again)
    out = {"assignment_operations": [step | {"operation": "unassign"}]}
    await buyer.call("sync_creatives", creatives=[banner()], assignments=[step])
    await buyer.call("sync_creatives", dry_run=True, **out)
    assert len(await orders.pending(seller)) == 2

    await buyer.call("sync_creatives", **out)
    with pytest.raises(LookupError, match="overtaken by a later one"):
        await orders.approve(seller, task["task_id"])
    await orders.approve(seller, kept["task_id"])
    assert (await buyer.read(buy))["packages"][0]["creative_approvals"] == []


async def test_a_change_that_waits_lapses_at_an_end_that_was_brought_forward(seller, buyer):
    buy = await orders.approve(seller, (await buyer.buy(TAKEOVER))["task_id"])
    task = await buyer.update(buy, **change(buy, budget=20_000))
    await orders.approve(seller, (await buyer.update(buy, end_time=(end := in_days(2))))["task_id"])
    assert (await orders.request(seller, task["task_id"]))["lapses_at"] == end
