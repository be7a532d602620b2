import asyncio
import json

import pytest

from adcp_http import AdcpError
from adcp_http.middleware.buyers import roster
from adcp_http.seller import accounts, agreements
from adcp_http.seller.media_buys import orders
from adcp_http.seller.proposals import publishing
from adcp_http.store import scan_all
from tests.seller.buyer import OTHER_ACCOUNT, SANDBOX_ACCOUNT
from tests.seller.proposals.negotiator import APRIL, APRIL_TIMES, Negotiator, budgets, usd
from tests.seller.test_erasure import naming
from tests.seller.test_stock import SKIN, box, take_all_off_sale

DAY = 86_400


@pytest.fixture
def ann(open_seller):
    return Negotiator(open_seller())


def code(reply):
    return reply["adcp_error"]["code"]


async def is_free(seller, product_id="skin"):
    return (await Negotiator(seller, "bob").ask("$2,400", product_id))["outcome"] == "proposed"


async def stored(seller, kind=""):
    return {key: value async for key, value in scan_all(seller.store, "doc/") if kind in key}


async def test_twenty_acceptances_at_once_make_one_buy(open_seller, store_url):
    first = open_seller(store=store_url)
    second = first if store_url.startswith("memory") else open_seller(store=store_url)
    held = await Negotiator(first).held("$500", "box")
    buyers = [Negotiator(each) for each in (first, second)]
    replies = await asyncio.gather(
        *(each.accept(held) for each in buyers * 5),
        *(each.execute(held, 500) for each in buyers * 5),
    )
    [buy] = [each for each in replies if "adcp_error" not in each]
    refusals = [each["adcp_error"] for each in replies if each is not buy]
    assert {(e["code"], e["details"]["media_buy_id"]) for e in refusals} == {
        ("INVALID_STATE", buy["media_buy_id"])
    }
    assert (await orders.search(first)).total_count == 1
    assert budgets(await Negotiator(second, "bob").draft("$5,000", "box")) == {"box": 500}


async def test_stock_is_held_from_finalising_until_expiry(ann, clock):
    draft = await ann.draft("$2,400", "skin")
    assert code(await ann.accept(draft)) == "PROPOSAL_NOT_COMMITTED" and await is_free(ann.seller)
    held = await ann.finalized(draft)
    assert held["expires_at"] == "2030-03-02T12:00:00Z" and held == await ann.finalized(draft)
    bob = Negotiator(ann.seller, "bob")
    assert (
        code(await bob.send("create_media_buy", **bob.order(SKIN, **APRIL_TIMES)))
        == "PRODUCT_UNAVAILABLE"
    )
    clock.advance(DAY)
    assert code(await ann.accept(held)) == "PROPOSAL_EXPIRED"
    await bob.buy(SKIN, **APRIL_TIMES)


async def test_a_hold_ends_no_later_than_its_flight_begins(ann):
    held = await ann.held("$100", "box", dates={"start_date": "2030-03-02"})
    assert held["expires_at"] == "2030-03-02T00:00:00Z"
    held = await ann.held("$100", "box", dates={"start_date": "2030-03-01"})
    assert held["expires_at"] == "2030-03-02T00:00:00Z"
    assert (await ann.read(await ann.accept(held)))["start_time"] == "2030-03-01T12:00:00Z"


async def test_finalising_bears_the_default_kind_of_change_and_no_other(ann):
    draft = await ann.draft("$100", "box")
    refused = await ann.refine(draft, action="finalize", change_kind="cancellation")
    result = await ann.refine(draft, action="finalize", change_kind="amendment")
    assert (refused["code"], result["outcome"]) == ("VALIDATION_ERROR", "finalized")


async def test_declining_frees_the_stock_and_is_final(ann):
    held = await ann.held("$2,400", "skin")
    for _ in range(2):
        assert (await ann.decline(held))["outcome"] == "declined"
    assert await is_free(ann.seller) and code(await ann.accept(held)) == "INVALID_STATE"
    assert (await ann.refine(held, ask="More"))["code"] == "INVALID_STATE"
    await ann.accept(held := await ann.held("$2,400", "skin"))
    assert (await ann.decline(held))["outcome"] == "unable" and not await is_free(ann.seller)


async def test_the_held_price_stands_and_a_drafts_does_not(ann):
    await agreements.agree(ann.seller, "ann", rates={"box": {"cpm": 8}})
    held, draft = await ann.held("$100", "box"), await ann.draft("$200", "box")
    await agreements.agree(ann.seller, "ann", rates={"box": {"cpm": None}})
    assert "price of box has changed" in (await ann.refine(draft, action="finalize"))["reason"]
    buy = await ann.accept(held)
    assert (await orders.order(ann.seller, buy["media_buy_id"]))["packages"][0]["price"] == 8
    assert (await ann.read(buy))["accepted_proposal"] == buy["accepted_proposal"]
    assert buy["accepted_proposal"]["terms_digest"] == held["terms_digest"]


async def test_credit_is_checked_on_finalising_and_again_on_acceptance(ann):
    held = await ann.held("$2,400", "skin")
    await agreements.agree(ann.seller, "ann", credit_limits={"USD": 100})
    assert (await ann.refine(await ann.draft("$500", "box"), action="finalize"))[
        "outcome"
    ] == "unable"
    assert "credit" in (await ann.accept(held))["adcp_error"]["message"]
    assert not await is_free(ann.seller)
    await agreements.agree(ann.seller, "ann", credit_limits={"USD": None})
    assert "media_buy_id" in await ann.accept(held)


async def test_only_its_buyer_can_accept_it_and_only_as_agreed(ann):
    held, seller = await ann.held("$500", "box"), ann.seller
    for other in (
        Negotiator(seller, "bob"),
        Negotiator(seller, account=OTHER_ACCOUNT),
        Negotiator(seller, account=SANDBOX_ACCOUNT),
    ):
        assert code(await other.accept(held)) == "PROPOSAL_NOT_FOUND"
    for field, reply in {
        "proposal_terms_digest": await ann.accept(held, proposal_terms_digest="sha256:" + "A" * 43),
        "total_budget": await ann.execute(held, 501),
        "end_time": await ann.execute(held, 500, end_time="2030-04-12T00:00:00Z"),
        "start_time": await ann.execute(held, 500, start_time="asap"),
        "brand": await ann.execute(held, 500, brand={"domain": "other.example"}),
    }.items():
        assert reply["adcp_error"]["field"] == field
    assert (await ann.accept(held, name="Spring"))["name"] == "Spring"


async def test_a_guaranteed_one_waits_for_the_publisher_with_its_stock(ann, clock):
    held = await ann.held("$2,400", "takeover")
    task = await ann.accept(held)
    assert task["status"] == "submitted"
    clock.advance(2 * DAY)
    assert (await ann.accept(held))["adcp_error"]["details"] == {"task_id": task["task_id"]}
    assert not await is_free(ann.seller, "takeover")
    buy = await orders.approve(ann.seller, task["task_id"])
    assert buy["accepted_proposal"]["terms_digest"] == held["terms_digest"]
    assert (await ann.accept(held))["adcp_error"]["details"]["media_buy_id"] == buy["media_buy_id"]


async def test_a_rejection_ends_the_proposal(ann):
    held = await ann.held("$2,400", "takeover")
    await orders.reject(ann.seller, (await ann.execute(held, 2400))["task_id"], "Not this brand")
    assert await is_free(ann.seller, "takeover")
    assert "not approved" in (await ann.accept(held))["adcp_error"]["message"]


async def test_several_are_finalised_together_or_not_at_all(ann):
    drafts = [await ann.draft(brief, "skin") for brief in ("$2,400", "$3,000")]
    results = await ann.refine(*drafts, action="finalize")
    assert [each["reason_code"] for each in results] == ["batch_aborted", "hold_unavailable"]
    assert await is_free(ann.seller)


async def test_a_revision_of_a_held_one_can_take_over_its_stock(ann):
    held = await ann.held("$2,400", "skin")
    longer = await ann.finalized(await ann.revised(held, ask="Extend it by two days"))
    assert code(await ann.accept(held)) == "INVALID_STATE"
    assert (await ann.read(await ann.accept(longer)))["end_time"] == "2030-04-13T00:00:00Z"


async def test_an_accepted_one_is_amended_and_cancelled(ann):
    buy = await ann.accept(held := await ann.held("$500", "box"))
    stale = await ann.finalized(await ann.revised(held, ask="Extend by 1 day"))
    more = await ann.finalized(
        await ann.revised(held, ask="A budget of $2,000 and extend by 10 days")
    )
    assert not await is_free(ann.seller, "box")
    await ann.accept(more)
    now = await ann.read(buy)
    assert (now["total_budget"], now["end_time"]) == (2000, "2030-04-21T00:00:00Z")
    assert now["accepted_proposal_id"] == more["proposal_id"]
    assert code(await ann.accept(stale)) == "CONFLICT"
    await ann.decline(stale)
    await ann.accept(await ann.finalized(await ann.revised(more, change_kind="cancellation")))
    assert (await ann.read(buy))["status"] == "canceled" and await is_free(ann.seller, "box")


async def test_an_amendment_of_a_guaranteed_buy_waits_too(ann):
    held = await ann.held("$2,400", "takeover")
    buy = await orders.approve(ann.seller, (await ann.accept(held))["task_id"])
    task = await ann.accept(await ann.finalized(await ann.revised(held, ask="Extend by a week")))
    [waiting] = await orders.pending(ann.seller)
    assert "end_time" in [each["field"] for each in waiting["changes"]]
    await orders.approve(ann.seller, task["task_id"])
    assert (await ann.read(buy))["end_time"] == "2030-04-18T00:00:00Z"


@pytest.mark.parametrize("release", ["3.0", "3.1", "3.2"])
async def test_through_get_products(open_seller, release):
    ann = Negotiator(open_seller(), release=release)
    draft = (await ann.search("Skin and box for $3,000", filters=APRIL))["proposals"][0]
    shares = {each["product_id"]: each["allocation_percentage"] for each in draft["allocations"]}
    assert shares == {"skin": 80, "box": 20}
    assert code(await ann.execute(draft, 3000)) == "PROPOSAL_NOT_COMMITTED"
    omit = {"scope": "product", "product_id": "box", "action": "omit"}
    reply = await ann.search_again(draft, omit, ask="Make it pop")
    assert [each["status"] for each in reply["refinement_applied"]] == ["partial", "applied"]
    [held] = (await ann.search_again(reply["proposals"][0], action="finalize"))["proposals"]
    assert [held] == (await ann.search_again(held, action="finalize"))["proposals"]
    assert held["insertion_order"]["terms"]["total_budget"] == usd(2400)
    assert not await is_free(ann.seller)
    signed = {"io_id": "other", "accepted_at": "2030-03-01T00:00:00Z", "signatory": "Ann"}
    assert code(await ann.execute(held, 2400, io_acceptance=signed)) == "INVALID_REQUEST"
    assert code(await ann.execute(held, 2400, start_time="asap")) == "TERMS_REJECTED"
    signed["io_id"] = held["insertion_order"]["io_id"]
    buy = await ann.execute(held, 2400, io_acceptance=signed)
    assert [(each["product_id"], each["budget"]) for each in buy["packages"]] == [("skin", 2400)]


async def test_a_search_without_dates_leaves_them_to_the_order(ann):
    [draft] = (await ann.search("Skin for $2,400"))["proposals"]
    assert "start_time" not in draft["allocations"][0]
    await ann.search_again(draft, action="finalize")
    buy = await ann.read(await ann.execute(draft, 2400))
    assert APRIL_TIMES.items() <= buy["accepted_proposal"]["commercial_terms"].items()
    march = {"start_date": "2030-03-05", "end_date": "2030-03-06"}
    assert (await ann.ask("$2,400", "skin", dates=march))["outcome"] == "proposed"


async def test_a_search_writes_only_a_plan_that_is_new(ann):
    await ann.seller.stock.ledgers(["box"])
    before = await stored(ann.seller)
    assert "proposals" not in await ann.search("A box")
    assert "proposals" not in await ann.search("A box for $500", account=None)
    assert (
        "least budget"
        in (await ann.search("Skin", filters={"budget_range": {"max": 0.5, "currency": "USD"}}))[
            "incomplete"
        ][0]["description"]
    )
    assert await stored(ann.seller) == before
    first = await ann.search("A box for $500")
    before = await stored(ann.seller)
    assert first["cache_scope"] == "account" and await ann.search("A box for $500") == first
    assert await stored(ann.seller) == before


async def test_a_caller_can_keep_and_hold_only_so_many(ann):
    book = ann.seller.proposals.book
    book._most_kept, book._most_held = 6, 2
    held = [await ann.held(f"${amount}", "box") for amount in (10, 11)]
    third = await ann.draft("$12", "box")
    assert "2 proposals held" in (await ann.refine(third, action="finalize"))["reason"]
    await asyncio.gather(*(ann.search(f"A box for ${amount}") for amount in range(20, 40)))
    assert len(await stored(ann.seller, "ann/proposals/")) == 6
    assert code(await ann.accept(third)) == "PROPOSAL_NOT_FOUND"
    assert "media_buy_id" in await ann.accept(held[0])


async def test_a_sandbox_proposal_takes_no_stock(ann):
    tester = Negotiator(ann.seller, account=SANDBOX_ACCOUNT)
    held = await tester.held("$2,400", "takeover")
    assert await is_free(ann.seller, "takeover")
    assert "media_buy_id" in await tester.accept(held)


async def test_proposals_are_exported_and_erased_with_their_buyer(open_seller, monkeypatch):
    monkeypatch.setattr(roster, "USABLE_SECONDS", 0)
    zebra = Negotiator(seller := open_seller(), "zebra")
    held = await zebra.held("$2,400", "skin")
    assert held["proposal_id"] in json.dumps((await seller.buyers.export("zebra"))["documents"])
    await seller.buyers.erase("zebra")
    assert await naming(seller, "zebra") <= {"buyers", "actions"} and await is_free(seller)


async def test_a_withdrawn_hold_frees_its_stock_and_cannot_be_had(ann):
    held = await ann.finalized(draft := await ann.draft("$2,400", "skin"))
    await publishing.withdraw(ann.seller, held["proposal_id"], "Sold by hand")
    assert await is_free(ann.seller)
    assert (await ann.accept(held))["adcp_error"]["message"].endswith("seller: Sold by hand")
    assert (await ann.refine(draft, action="finalize"))["code"] == "INVALID_STATE"
    assert (await ann.refine(held, ask="Extend by a day"))["code"] == "INVALID_STATE"
    await ann.accept(again := await ann.held("$2,400", "skin"))
    with pytest.raises(ValueError, match="no longer held"):
        await publishing.withdraw(ann.seller, again["proposal_id"], "Too late")
    assert not await is_free(ann.seller)


async def test_an_amendment_that_is_overtaken_no_longer_waits(ann):
    held = await ann.held("$2,400", "takeover")
    buy = await orders.approve(ann.seller, (await ann.accept(held))["task_id"])
    await ann.accept(more := await ann.finalized(await ann.revised(held, ask="Extend by a week")))
    await ann.update(buy, canceled=True)
    assert (await publishing.find(ann.seller, more["proposal_id"])).status == "rejected"


@pytest.mark.parametrize("status", ["payment_required", "suspended", "closed"])
async def test_nothing_new_is_booked_on_an_account_that_has_been_stopped(ann, status):
    buy = await ann.accept(await ann.held("$200", "box"))
    task = await ann.accept(await ann.held("$2,400", "takeover"))
    [account] = await accounts.of_buyer(ann.seller, "ann")
    await accounts.set_status(ann.seller, "ann", account["account_id"], status)
    with pytest.raises(AdcpError, match="The account"):
        await orders.approve(ann.seller, task["task_id"])
    assert "The account" in (await ann.update(buy, new_packages=[SKIN]))["adcp_error"]["message"]
    if status != "closed":
        await accounts.set_status(ann.seller, "ann", account["account_id"], "active")
        assert "media_buy_id" in await orders.approve(ann.seller, task["task_id"])


async def test_refining_says_when_it_does_not_follow_the_calls_filters(ann):
    draft = (await ann.search("box for $200", filters=APRIL))["proposals"][0]
    refine = [{"scope": "proposal", "proposal_id": draft["proposal_id"]}]
    for filters, status in (APRIL, "applied"), (APRIL | {"end_date": "2030-04-05"}, "partial"):
        reply = await ann.call("get_products", buying_mode="refine", refine=refine, filters=filters)
        assert reply["refinement_applied"][0]["status"] == status


@pytest.mark.parametrize("opportunity", ["spring", {"opportunity_id": 7}])
async def test_an_opportunity_of_the_wrong_shape_is_refused_before_3_2(open_seller, opportunity):
    ann = Negotiator(open_seller(), release="3.1")
    [plan, *_] = (await ann.search("box for $100", filters=APRIL))["proposals"]
    await ann.search_again(plan, action="finalize")
    refused = await ann.execute(plan, 100, opportunity=opportunity)
    assert refused["adcp_error"]["field"] == "opportunity"
    assert "media_buy_id" in await ann.execute(plan, 100)


async def test_a_hold_outlasts_its_product_going_off_sale_but_takes_nobodys_days(ann):
    shared, guaranteed = await ann.held("$400", "box"), await ann.held("$2,400", "takeover")
    [*_, undated] = (await ann.search("skin for $2,400"))["proposals"]
    await ann.search_again(undated, action="finalize")
    bob = Negotiator(ann.seller, "bob")
    await bob.buy(SKIN | {"start_time": "2030-04-05T00:00:00Z"}, box(60_000), **APRIL_TIMES)
    await take_all_off_sale(ann.seller)

    error = (await ann.execute(undated, 2400))["adcp_error"]
    assert error["details"] == {"unavailable": [APRIL | {"start_date": "2030-04-05"}]}
    free = {"start_time": "2030-05-01T00:00:00Z", "end_time": "2030-05-02T00:00:00Z"}
    assert (await ann.execute(undated, 2400, **free))["total_budget"] == 2400
    assert (await ann.read(await ann.accept(shared)))["total_budget"] == 400
    booked = await orders.approve(ann.seller, (await ann.accept(guaranteed))["task_id"])
    assert (await ann.read(booked))["total_budget"] == 2400


async def test_an_amendment_follows_a_changed_buy_and_holds_nothing_for_a_cancelled_one(ann):
    buy = await ann.accept(held := await ann.held("$1,000", "box"))
    stale = await ann.finalized(await ann.revised(held, ask="Extend by 1 day"))
    await ann.update(buy, paused=True)
    assert (await ann.accept(stale))["adcp_error"]["message"].endswith("refine it again")
    fresh = await ann.finalized(await ann.revised(stale, ask="Extend by 1 day"))
    assert fresh["commercial_terms"]["end_time"] == "2030-04-13T00:00:00Z"

    await ann.update(buy, canceled=True)
    assert budgets(await Negotiator(ann.seller, "bob").draft("$1,000", "box")) == {"box": 1000}
    assert code(await ann.accept(fresh)) == "INVALID_STATE"
