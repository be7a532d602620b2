import asyncio
import base64
import hashlib
import json
from pathlib import Path

import pytest

from adcp_http.seller import Seller, SellerOptions
from adcp_http.seller.agent import EXAMPLE_CATALOGUE
from tests.seller.buyer import AUCTION, DISPLAY, GUARANTEED, OTHER_ACCOUNT, Buyer, banner, in_days
from tests.support.clock import Clock
from tests.support.samples import ACCOUNT

DAY = 86_400


def code(reply):
    return reply["adcp_error"]["code"]


async def test_a_new_buyer_finds_video_and_buys_it_in_two_calls(any_buyer):
    reply = await any_buyer.call("get_products", buying_mode="brief", brief="video", account=None)
    product = reply["products"][0]
    price = product["pricing_options"][0]["pricing_option_id"]
    bought = await any_buyer.buy(
        {"product_id": product["product_id"], "pricing_option_id": price, "budget": 500}
    )
    buy = await any_buyer.read(bought)
    assert (buy["status"], buy["total_budget"], buy["revision"]) == ("pending_creatives", 500, 1)
    assert buy["packages"][0]["product_id"] == "video_preroll"


@pytest.mark.parametrize(
    ("package", "expected"),
    [
        ({"product_id": "nothing"}, ("PRODUCT_NOT_FOUND", "product_id")),
        ({"pricing_option_id": "free"}, ("INVALID_REQUEST", "pricing_option_id")),
        ({"budget": 0}, ("BUDGET_TOO_LOW", "budget")),
        ({"budget": 10**400}, ("INVALID_REQUEST", "budget")),
        (GUARANTEED | {"budget": 4999.99}, ("BUDGET_TOO_LOW", "budget")),
        (AUCTION | {"bid_price": 1.99}, ("INVALID_REQUEST", "bid_price")),
        (AUCTION | {"bidding": {"max_bid": 1}}, ("INVALID_REQUEST", "bidding")),
        ({"catalogs": [{"type": "product"}]}, ("UNSUPPORTED_FEATURE", "catalogs")),
        (
            {"targeting_overlay": {"audience_include": ["a"]}},
            ("UNSUPPORTED_FEATURE", "targeting_overlay.audience_include"),
        ),
        (
            {"measurement_terms": {"billing_measurement": {"vendor": {"domain": "m.example"}}}},
            ("TERMS_REJECTED", "measurement_terms"),
        ),
    ],
)
async def test_one_bad_package_refuses_the_whole_buy(buyer, package, expected):
    order = buyer.order(DISPLAY | {"creatives": [banner()]}, DISPLAY | package)
    assert await buyer.refusal("create_media_buy", **order) == (
        expected[0],
        f"packages[1].{expected[1]}",
    )
    assert await buyer.listed(status_filter=["pending_creatives", "active"]) == []
    assert (await buyer.call("list_creatives"))["creatives"] == []


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"start_time": in_days(-1)}, "start_time"),
        ({"end_time": in_days(-1)}, "end_time"),
        ({"start_time": in_days(3), "end_time": in_days(2)}, "end_time"),
        ({"end_time": "9999-12-31T23:59:59-12:00"}, "end_time"),
        ({"end_time": in_days(2), "packages": [DISPLAY | {"end_time": in_days(3)}]}, "packages"),
        ({"total_budget": {"amount": 900, "currency": "USD"}}, "total_budget"),
    ],
)
async def test_dates_and_totals_must_agree(buyer, changes, field):
    assert await buyer.refusal("create_media_buy", **buyer.order(**changes)) == (
        "INVALID_REQUEST",
        field,
    )


async def test_a_buy_starts_and_ends_with_the_clock(any_buyer, monkeypatch):
    clock = Clock(monkeypatch)
    buy = await any_buyer.running_buy(start_time=in_days(1), end_time=in_days(3))
    assert buy["media_buy_status"] == "pending_start"
    assert await any_buyer.listed() == []
    clock.advance(2 * DAY)
    assert (await any_buyer.read(buy))["status"] == "active"
    assert await any_buyer.listed() == [buy["media_buy_id"]]
    clock.advance(2 * DAY)
    assert await any_buyer.listed() == []
    assert await any_buyer.listed(status_filter="completed") == [buy["media_buy_id"]]
    history = (await any_buyer.read(buy, include_history=5))["history"]
    assert [(e["revision"], e["action"]) for e in history] == [
        (3, "completed"), (2, "activated"), (1, "created"),
    ]  # fmt: skip
    assert code(await any_buyer.update(buy, end_time=in_days(9))) == "INVALID_STATE"


async def test_a_buy_is_paused_resumed_and_canceled(any_buyer):
    buy = await any_buyer.running_buy()
    changes = [{"paused": True}, {"paused": False}, {"canceled": True, "cancellation_reason": "No"}]
    replies = [await any_buyer.update(buy, **change) for change in changes]
    assert [(reply["media_buy_status"], reply["revision"]) for reply in replies] == [
        ("paused", 2), ("active", 3), ("canceled", 4),
    ]  # fmt: skip
    assert (await any_buyer.read(buy))["cancellation"]["canceled_by"] == "buyer"
    assert code(await any_buyer.update(buy, canceled=True)) == "NOT_CANCELLABLE"
    assert code(await any_buyer.update(buy, paused=True)) == "INVALID_STATE"


async def test_packages_are_changed_added_and_canceled(any_buyer):
    buy = await any_buyer.buy(DISPLAY, AUCTION)
    first, second = ({"package_id": each["package_id"]} for each in buy["packages"])
    changes = [first | {"canceled": True}, second | {"budget": 300, "bid_price": 3}]
    reply = await any_buyer.update(buy, packages=changes, new_packages=[DISPLAY | {"budget": 50}])
    assert reply["total_budget"] == 350
    assert [each.get("bid_price") for each in reply["affected_packages"]] == [None, 3, None]
    assert code(await any_buyer.update(buy, packages=[first | {"budget": 9}])) == "INVALID_STATE"
    assert code(await any_buyer.update(buy, packages=[{"package_id": "x"}])) == "PACKAGE_NOT_FOUND"


async def test_of_racing_updates_to_one_revision_exactly_one_lands(buyer):
    buy = await buyer.buy()
    package = {"package_id": buy["packages"][0]["package_id"]}
    replies = await asyncio.gather(
        *(buyer.update(buy, revision=1, packages=[package | {"budget": n}]) for n in range(1, 9))
    )
    [winner] = [reply for reply in replies if "adcp_error" not in reply]
    assert {code(reply) for reply in replies if reply is not winner} == {"CONFLICT"}
    assert (await buyer.read(buy))["total_budget"] == winner["total_budget"]


@pytest.mark.parametrize("stranger", [{"principal": "bob"}, {"account": OTHER_ACCOUNT}])
async def test_other_callers_and_accounts_cannot_tell_that_a_buy_exists(seller, buyer, stranger):
    buy, other = await buyer.running_buy(), Buyer(seller, **stranger)
    assert await other.update(buy, paused=True) == await other.update(
        {"media_buy_id": "x"}, paused=True
    )
    assert await other.read(buy) is None
    assert await other.listed() == (await other.call("list_creatives"))["creatives"] == []
    refusal = await other.refusal("get_media_buy_delivery", media_buy_ids=[buy["media_buy_id"]])
    assert refusal[0] == "MEDIA_BUY_NOT_FOUND"


async def test_buys_are_paged_in_the_order_they_were_made(buyer):
    made = [(await buyer.running_buy())["media_buy_id"] for _ in range(3)]
    first = await buyer.call("get_media_buys", pagination={"max_results": 2})
    assert [buy["media_buy_id"] for buy in first["media_buys"]] == made[:2]
    assert await buyer.listed(pagination={"cursor": first["pagination"]["cursor"]}) == made[2:]


async def test_a_product_can_limit_what_may_be_changed():
    limited = 'allowed_actions = ["pause", "resume"]\nformats = ["display_300x250", '
    Path("c.toml").write_text(
        EXAMPLE_CATALOGUE.read_text().replace('formats = ["display_300x250", ', limited)
    )
    seller = Seller(SellerOptions(catalogue="c.toml"), store="memory://")
    buyer = Buyer(seller)
    buy = await buyer.running_buy()
    refused = await buyer.update(buy, canceled=True)
    auction = await buyer.running_buy(AUCTION | {"bid_price": 20, "daily_budget_cap": 50})
    package = {"package_id": auction["packages"][0]["package_id"]}
    for change, action in (
        ({"pacing": "asap"}, "update_pacing"),
        ({"daily_budget_cap": 5}, "decrease_budget"),
        ({"packages": [package | {"pacing": "asap"}]}, "update_pacing"),
        ({"packages": [package | {"daily_budget_cap": 51}]}, "increase_budget"),
        ({"packages": [package | {"bid_price": 21}]}, "increase_budget"),
        ({"packages": [package | {"bid_price": 19}]}, "decrease_budget"),
    ):
        error = (await buyer.update(auction, **change))["adcp_error"]
        assert error["details"]["attempted_action"] == action
    assert "adcp_error" not in await buyer.update(auction, packages=[package | {"bid_price": 20}])
    await seller.close()
    assert buy["valid_actions"] == ["pause"]
    assert refused["adcp_error"]["details"]["reason"] == "not_supported_on_product"


async def test_the_compact_tools_buy_and_control_the_same_buys(buyer):
    feed = await buyer.call("list_products", max_results=3)
    rest = await buyer.call("list_products", cursor=feed["next_cursor"])
    assert [product["product_id"] for product in rest["products"]] == ["homepage_takeover"]
    order = {"purchases": [DISPLAY], "start_time": "asap", "end_time": in_days(5)}
    stale = await buyer.refusal("buy_products", feed_version="old", **order)
    assert stale == ("PRODUCT_EXPIRED", "feed_version")

    order |= {name: feed[name] for name in ("feed_version", "pricing_version")}
    stale = await buyer.refusal("buy_products", **order | {"pricing_version": "old"})
    assert stale == ("PRODUCT_EXPIRED", "pricing_version")

    bought = await buyer.call("buy_products", **order)
    proposal = bought["accepted_proposal"]
    assert proposal["commercial_terms"]["source_pricing_version"] == feed["pricing_version"]
    terms = json.dumps(proposal["commercial_terms"], sort_keys=True, separators=(",", ":"))
    digest = hashlib.sha256(terms.replace("1000.0", "1000").encode()).digest()
    assert proposal["terms_digest"] == "sha256:" + base64.urlsafe_b64encode(digest).decode()[:-1]

    package = {"package_id": bought["purchase_bindings"][0]["package_id"], "budget": 2000}
    change = {"media_buy_id": bought["media_buy_id"], "revision": 1, "packages": [package]}
    assert (await buyer.call("control_media_buy", **change))["revision"] == 2
    assert await buyer.refusal("control_media_buy", **change) == ("CONFLICT", "revision")
    read = await buyer.read(bought)
    assert (read["total_budget"], read["accepted_proposal"]) == (2000, proposal)


async def test_an_account_buys_only_in_its_own_currency(seller):
    dollars, euros = (Buyer(seller, account=ACCOUNT | {"currency": c}) for c in ("USD", "EUR"))
    assert (await dollars.buy())["currency"] == "USD"
    refused = await euros.refusal("create_media_buy", **euros.order())
    assert refused == ("INVALID_REQUEST", "account.currency")


async def test_an_update_cannot_swap_the_product(any_buyer):
    buy = await any_buyer.buy()
    swap = {"package_id": buy["packages"][0]["package_id"], "product_id": "video_preroll"}
    refused = await any_buyer.update(buy, packages=[swap])
    assert refused["adcp_error"]["field"].startswith("packages[0]")


async def test_a_packages_ways_of_naming_its_formats_must_agree_from_3_2(seller, buyer):
    def ids(id):
        return {"format_ids": [banner()["format_id"] | {"id": id}]}

    refs = [{"scope": "product", "format_option_id": "video_30s"}]
    video = DISPLAY | {"product_id": "video_preroll", "format_option_refs": refs}
    assert await buyer.buy(video | ids("video_30s"))
    for other in (ids("video_15s"), {"format_kind": "image"}):
        refusal = await buyer.refusal("create_media_buy", **buyer.order(video | other))
        assert refusal == ("CONFLICTING_SELECTORS", "packages[0]")
    assert await Buyer(seller, release="3.1").buy(video | ids("video_15s"))
