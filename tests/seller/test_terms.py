import asyncio
from decimal import Decimal

import pytest

from adcp_http import round_money
from adcp_http.seller import accounts, agreements, credit
from adcp_http.seller.media_buys import orders
from adcp_http.seller.terms import BuyerTerms
from tests.seller.buyer import (
    DISPLAY,
    GUARANTEED,
    OTHER_ACCOUNT,
    SANDBOX_ACCOUNT,
    Buyer,
    banner,
    in_days,
)
from tests.support.clock import Clock
from tests.support.samples import ACCOUNT

NO_CREDIT = "ACCOUNT_PAYMENT_REQUIRED"


def limit(seller, amount, currency="USD"):
    return agreements.agree(seller, "ann", credit_limits={currency: amount})


async def outcome(buyer, budget, package=DISPLAY):
    reply = await buyer.send("create_media_buy", **buyer.order(package | {"budget": budget}))
    return reply.get("adcp_error", {}).get("code")


@pytest.mark.parametrize(
    ("amount", "currency", "rounded"),
    [(5.553, "USD", "5.55"), (2.675, "EUR", "2.68"), ("0.5", "JPY", "1"), (1.0005, "KWD", "1.001")],
)
def test_money_is_rounded_as_written_to_the_minor_unit(amount, currency, rounded):
    assert str(round_money(amount, currency)) == rounded


async def test_the_publishers_terms_for_a_buyer_replace_its_choice(seller, buyer):
    entry = ACCOUNT | {"billing": "operator", "payment_terms": "net_30"}
    await buyer.call("sync_accounts", accounts=[entry])
    await agreements.agree(seller, "ann", payment_terms="prepay", credit_limits={"USD": "500"})
    [account] = (await buyer.call("list_accounts"))["accounts"]
    assert account["payment_terms"] == "prepay"
    assert account["credit_limit"] == {"amount": 500, "currency": "USD"}
    [again] = (await buyer.call("sync_accounts", accounts=[entry]))["accounts"]
    assert again["errors"][0]["code"] == "PAYMENT_TERMS_NOT_SUPPORTED"


async def test_a_limit_covers_earlier_buys_and_every_account_but_no_other_buyer(seller, any_buyer):
    await any_buyer.buy()
    await limit(seller, 1500)
    assert await outcome(Buyer(seller, account=OTHER_ACCOUNT), 500.01) == NO_CREDIT
    assert await outcome(any_buyer, 500) is None
    assert await outcome(any_buyer, 0.01) == NO_CREDIT
    assert await outcome(Buyer(seller, "bob"), 5000) is None
    assert await outcome(Buyer(seller, account=SANDBOX_ACCOUNT), 5000) is None


async def test_a_rise_needs_credit_and_a_cut_or_a_cancellation_frees_it(seller, buyer):
    buy = await buyer.buy()
    await limit(seller, 800)

    async def set_budget(budget):
        package = {"package_id": buy["packages"][0]["package_id"], "budget": budget}
        return (await buyer.update(buy, packages=[package])).get("adcp_error", {}).get("code")

    assert [await set_budget(each) for each in (1001, 900, 700, 801)] == [
        NO_CREDIT,
        None,
        None,
        NO_CREDIT,
    ]
    await buyer.update(buy, canceled=True)
    assert await outcome(buyer, 800) is None


async def test_a_buy_that_ended_with_no_creative_needs_credit_only_for_new_dates(
    seller, buyer, monkeypatch
):
    await limit(seller, 1000)
    unrun = await buyer.buy(end_time=in_days(2))
    Clock(monkeypatch).advance(3 * 86_400)
    await buyer.buy(end_time=in_days(9))
    assert (await buyer.update(unrun, end_time=in_days(9)))["adcp_error"]["code"] == NO_CREDIT


async def test_a_payment_frees_credit(seller, buyer):
    await limit(seller, 1000)
    await buyer.buy()
    await credit.settle(seller.shared, "ann", "USD", Decimal(400))
    assert [await outcome(buyer, each) for each in (401, 400)] == [NO_CREDIT, None]
    [standing] = (await agreements.standing(seller, "ann")).credit
    assert (standing.limit, standing.owed) == (1000, 1000)


async def test_buys_made_while_there_was_no_limit_count_when_it_is_back(seller, buyer):
    await limit(seller, 2500)
    await buyer.buy()
    await limit(seller, None)
    await buyer.buy()
    await limit(seller, 2500)
    assert await outcome(buyer, 501) == NO_CREDIT


async def test_a_limit_in_one_currency_gives_no_credit_in_another(seller, buyer):
    await limit(seller, 10**6, "EUR")
    assert await outcome(buyer, 1) == NO_CREDIT


async def test_a_waiting_order_is_checked_when_it_comes_and_when_it_is_approved(seller, buyer):
    await limit(seller, 7500)
    assert await outcome(buyer, 8000, GUARANTEED) == NO_CREDIT
    task = await buyer.buy(GUARANTEED)
    await buyer.buy()
    with pytest.raises(Exception, match=r"6,500\.00 of 7,500\.00 is left"):
        await orders.approve(seller, task["task_id"])
    await limit(seller, 8000)
    assert await orders.approve(seller, task["task_id"])


async def test_orders_at_once_do_not_pass_the_limit_together(seller, buyer):
    await limit(seller, 3000)
    outcomes = await asyncio.gather(*(outcome(buyer, 1000) for _ in range(12)))
    assert sorted(outcomes, key=str) == [NO_CREDIT] * 9 + [None] * 3


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"credit_limits": {"USD": "5,000"}}, "5,000 is not an amount"),
        ({"credit_limits": {"USD": "NaN"}}, "NaN is not an amount"),
        ({"credit_limits": {"US": "5"}}, "US is not a currency"),
        ({"payment_terms": "soon"}, "must be one of prepay"),
        ({"rates": {"video_prerol": {"cpm": 1}}}, "Did you mean video_preroll"),
        ({"rates": {"video_preroll": {"cpc": 1}}}, "options of video_preroll are: cpm"),
        ({"was": BuyerTerms(payment_terms="prepay"), "trusts_creatives": True}, "has changed"),
    ],
)
async def test_wrong_terms_are_named_and_change_nothing(seller, changes, problem):
    with pytest.raises((ValueError, LookupError), match=problem):
        await agreements.agree(seller, "ann", **changes)
    assert (await agreements.standing(seller, "ann")).agreed == BuyerTerms()


async def test_a_package_that_has_not_begun_can_be_swapped_at_the_limit(seller, buyer):
    later = DISPLAY | {"creatives": [banner()], "start_time": in_days(2)}
    buy = await buyer.buy(later, start_time="asap", end_time=in_days(9))
    await limit(seller, 1000)
    canceled = {"package_id": buy["packages"][0]["package_id"], "canceled": True}
    swapped = await buyer.update(buy, packages=[canceled], new_packages=[DISPLAY])
    assert swapped.get("total_budget") == 1000
    assert await outcome(buyer, 0.01) == NO_CREDIT


@pytest.mark.parametrize("party", ["buyer", "publisher"])
async def test_a_buy_that_ended_with_no_creative_needs_no_credit_to_be_canceled(
    seller, buyer, monkeypatch, party
):
    buy = await buyer.buy(start_time="asap", end_time=in_days(1))
    await limit(seller, 500)
    Clock(monkeypatch).advance(2 * 86_400)
    if party == "buyer":
        await buyer.update(buy, canceled=True)
    else:
        await orders.cancel(seller, buy["media_buy_id"], "It never ran")
    assert (await buyer.read(buy))["status"] == "canceled"


async def test_payment_terms_that_are_withdrawn_do_not_stay_as_the_accounts_choice(seller, buyer):
    await agreements.agree(seller, "ann", payment_terms="net_90")
    entry = ACCOUNT | {"billing": "operator", "payment_terms": "net_90"}
    [account] = (await buyer.call("sync_accounts", accounts=[entry]))["accounts"]
    assert account["payment_terms"] == "net_90"
    await agreements.agree(seller, "ann", payment_terms=None)
    buy = await buyer.buy()
    assert (await orders.order(seller, buy["media_buy_id"]))["payment_terms"] == "net_30"


async def test_a_suspended_account_cannot_change_who_is_billed(seller, buyer):
    entry = ACCOUNT | {"billing": "operator", "billing_entity": {"legal_name": "Agency"}}
    [account] = (await buyer.call("sync_accounts", accounts=[entry]))["accounts"]
    await accounts.set_status(seller, "ann", account["account_id"], "suspended")
    other = entry | {"billing_entity": {"legal_name": "Empty Shell"}}
    same, changed = (await buyer.call("sync_accounts", accounts=[entry, other]))["accounts"]
    assert (same["action"], same["status"]) == ("unchanged", "suspended")
    assert changed["errors"][0]["code"] == "ACCOUNT_SUSPENDED"
