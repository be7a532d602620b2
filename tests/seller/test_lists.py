"""Buyers' property and collection lists, in searches and in targeting."""

import csv
import json
import time
import weakref
from pathlib import Path

import pytest

from adcp_http import AdcpError, ConfigError, HttpTransportOptions, create_app
from adcp_http.core.protocol import schemas
from adcp_http.seller import Seller, SellerOptions
from adcp_http.seller.catalogue import rate_card
from adcp_http.seller.media_buys import export, orders
from adcp_http.seller.proposals import publishing
from adcp_http.selling import lists
from adcp_http.selling.remote import Cache
from tests.seller.buyer import Buyer
from tests.seller.proposals.negotiator import Negotiator, budgets
from tests.support.console import add_operators, desk
from tests.support.docs import examples
from tests.support.governance import CREDENTIALS

OTHERS = """
[[collections]]
id = "ridge"
name = "Ridge"

[[products]]
product_id = "bundle"
name = "Bundle"
description = "Both shows, everywhere."
channels = ["display"]
formats = ["display_300x250"]
collections = ["summit", "ridge"]
pricing_options = [{ pricing_option_id = "cpm", fixed_price = 8 }]
"""
CATALOGUE = examples("docs/catalogue.md", "toml")[0] + examples("docs/lists.md", "toml")[0] + OTHERS
CATALOGUE = CATALOGUE.replace('"guaranteed"\n', '"guaranteed"\nproperties = ["site"]\n')
SITE, APP = (
    {"type": "domain", "value": "WWW.trail.example"},
    {"type": "ios_bundle", "value": "example.trail"},
)
SUMMIT = {"name": "Another name", "distribution_ids": [{"type": "imdb_id", "value": "tt0000001"}]}
RIDGE = {"name": "Ridge", "publisher_domain": "trail.example", "collection_id": "ridge"}


def open_seller(text=CATALOGUE):
    Path("catalogue.toml").write_text(text)
    return Seller(SellerOptions(catalogue=Path("catalogue.toml")), store="memory://")


@pytest.fixture
async def seller():
    yield (seller := open_seller())
    await seller.close()


@pytest.fixture
def listing(governance_agent):
    def reference(*entries, seconds=3600):
        governance_agent.lists[id := str(len(governance_agent.lists))] = list(entries), seconds
        return {"agent_url": governance_agent.url, "list_id": id, "auth_token": CREDENTIALS}

    return reference


def package(product="everywhere", **overlay):
    named = {"product_id": product, "pricing_option_id": "cpm"}
    return named | {"budget": 1000, "targeting_overlay": overlay}


async def runs_on(seller):
    rows = csv.DictReader([line.lstrip("\ufeff") async for line in export.as_csv(seller)])
    return [(row["properties"], row["collections"]) for row in rows]


async def test_a_search_finds_what_is_on_the_list(any_buyer, listing):
    reply = await any_buyer.call(
        "get_products", buying_mode="wholesale", property_list=listing(SITE)
    )
    assert [each["product_id"] for each in reply["products"]] == ["home_page", "everywhere"]
    assert reply["property_list_applied"] is True
    assert ("list_applications" in reply["products"][0]) == (any_buyer.release == "3.2")


async def test_each_kind_of_list_narrows_a_search(buyer, listing):
    subdomains = {"type": "domain", "value": "*.trail.example"}
    for name, entries, expected in [
        ("property_list", [SITE, APP], ["home_page", "everywhere", "bundle"]),
        ("property_list", [subdomains], []),
        ("property_list_exclude", [SITE], ["everywhere", "bundle"]),
        ("collection_list", [SUMMIT], ["everywhere"]),
        ("collection_list", [SUMMIT, RIDGE], ["everywhere", "bundle"]),
        ("collection_list_exclude", [RIDGE], ["home_page", "everywhere"]),
    ]:
        assert await buyer.found(targeting_overlay={name: listing(*entries)}) == expected, name
    assert await buyer.found(required_overlay_support={"property_list": True}) == ["everywhere"]


async def test_a_long_list_is_read_whole_and_once(buyer, listing, governance_agent):
    others = [{"type": "domain", "value": f"site{n}.example"} for n in range(1500)]
    criteria = {"offer_filters": {"property_list": listing(*others, APP)}}
    version = (await buyer.call("list_products"))["feed_version"]
    for _ in range(2):
        reply = await buyer.call("list_products", criteria=criteria, if_feed_version=version)
        [[receipt]] = [each["list_applications"] for each in reply["products"]]
        assert receipt["summary"] == {"matched": 1, "unmatched": 1500}
    assert len(governance_agent.list_calls) == 2


async def test_the_cache_serves_only_its_caller_and_token_while_valid(
    seller, buyer, listing, governance_agent
):
    fresh, stale = listing(SITE), listing(SITE, seconds=-1)
    for each, listed in (
        (buyer, fresh),
        (Buyer(seller, "bob"), fresh),
        (buyer, stale),
        (buyer, stale),
    ):
        await each.found(property_list=listed)
    assert len(governance_agent.list_calls) == 4
    wrong = fresh | {"auth_token": "another"}
    refusal = await buyer.refusal("get_products", buying_mode="wholesale", property_list=wrong)
    assert refusal == ("REFERENCE_NOT_FOUND", "property_list")


async def test_a_package_runs_on_what_its_lists_leave(seller, buyer, listing):
    buy = await buyer.buy(
        package(property_list=listing(SITE, APP), collection_list=listing(SUMMIT))
    )
    assert await runs_on(seller) == [("app site", "summit")]

    async def retarget(**overlay):
        changed = {"package_id": buy["packages"][0]["package_id"], "targeting_overlay": overlay}
        return await buyer.update(buy, packages=[changed])

    changed = await retarget(property_list_exclude=listing(APP))
    assert await runs_on(seller) == [("site", "summit")]
    assert (
        "leaves no property"
        in (await retarget(property_list=listing(APP)))["adcp_error"]["message"]
    )
    shown = [buy, changed, await buyer.read(buy), await seller.buyers.export("ann")]
    assert CREDENTIALS not in json.dumps(shown)
    buyer.release = "3.1"
    await retarget(geo_countries=["US"])
    assert await runs_on(seller) == [("", "")]


async def test_nothing_is_bought_on_a_list_that_cannot_be_applied(
    seller, buyer, listing, monkeypatch
):
    monkeypatch.setattr(lists, "MOST_ENTRIES", 2)
    buyer.release = "3.1"
    for product, name, listed, expected in [
        ("bundle", "property_list", listing(SITE), "INVALID_REQUEST"),
        ("home_page", "collection_list", listing(SUMMIT), "INVALID_REQUEST"),
        ("everywhere", "property_list", listing(SITE, APP, APP), "INVALID_REQUEST"),
        ("everywhere", "property_list", listing(SITE) | {"list_id": "?"}, "REFERENCE_NOT_FOUND"),
        ("everywhere", "property_list_exclude", listing("nonsense"), "SERVICE_UNAVAILABLE"),
        ("everywhere", "property_list", listing() | {"auth_token": "a\nb"}, "INVALID_REQUEST"),
    ]:
        order = buyer.order(package(product, **{name: listed}))
        field = f"packages[0].targeting_overlay.{name}"
        assert await buyer.refusal("create_media_buy", **order) == (expected, field)
    order = buyer.order(package(property_list_exclude="of no release"))
    assert (await buyer.refusal("create_media_buy", **order))[0] == "VALIDATION_ERROR"
    assert await runs_on(seller) == []


async def test_an_order_that_waited_is_matched_again(seller, buyer, listing, governance_agent):
    listed = listing(SITE, seconds=-1)
    task = await buyer.buy(package("home_page", property_list=listed))
    shown = [await orders.request(seller, task["task_id"]), await seller.buyers.export("ann")]
    assert shown[0]["packages"][0]["properties"] == ["site"]
    assert CREDENTIALS not in json.dumps(shown, default=str)
    governance_agent.lists[listed["list_id"]] = [APP], 60
    with pytest.raises(AdcpError, match="leaves no property"):
        await orders.approve(seller, task["task_id"])


async def test_adagents_json_has_the_inventory(seller):
    document = await seller._adagents()
    assert schemas.validator("3.2", "adagents.json").is_valid(document)
    assert document["authorized_agents"][0]["property_ids"] == ["site", "app"]
    assert [each["collection_id"] for each in document["collections"]] == ["summit", "ridge"]


async def test_a_saved_rate_card_keeps_the_inventory(seller):
    card = (await rate_card.export(seller)).replace("Bundle", "Both").encode()
    with pytest.raises(ValueError, match="Did you mean ridge"):
        await rate_card.preview(seller, card.replace(b"ridge", b"rigde"))
    await rate_card.apply(seller, card, (await rate_card.preview(seller, card)).confirmation)
    Path("catalogue.toml").write_text(examples("docs/catalogue.md", "toml")[0])
    catalogue, _ = await seller.catalogue.refresh()
    assert catalogue.entries["bundle"].name == "Both"
    assert catalogue.inventory.properties.keys() == {"site", "app"}
    assert catalogue.entries["everywhere"].property_targeting_allowed


@pytest.mark.parametrize(
    ("right", "wrong", "said"),
    [
        ('["site", "app"]', '["site", "ap"]', "there is no property ap. Did you mean app"),
        ('["summit"]', '["sumit"]', "Did you mean summit"),
        ("ios_bundle", "ios_bundel", "did you mean ios_bundle"),
        ('{ domain = "', '{ domain = "https://', "property site, identifiers"),
    ],
)
def test_a_wrong_catalogue_is_explained(right, wrong, said):
    with pytest.raises(ConfigError, match=said):
        open_seller(CATALOGUE.replace(right, wrong))


async def test_the_manuals_agent_filters_by_a_list(seller, listing):
    page = {"PRODUCTS": [seller.catalogue.latest.products["home_page"]]}
    exec(examples("docs/lists.md", "python")[0], page)
    page["server"].bind(HttpTransportOptions(outbound_loopback_only=True, store_url="memory://"))
    buyer = Buyer(page["server"])
    assert await buyer.found(property_list=listing(SITE)) == ["home_page"]
    assert await buyer.found(property_list=listing(APP)) == []
    await page["server"].close()


async def test_a_proposal_keeps_to_its_lists_and_reads_them_again_when_accepted(
    seller, listing, governance_agent
):
    ann, blocked = Negotiator(seller), listing(SITE, seconds=0)
    reply = await ann.ask("A budget of 9,000", targeting_overlay={"property_list_exclude": blocked})
    draft = reply["proposals"][0]
    assert budgets(draft).keys() == {"everywhere", "bundle"}
    assert reply["products"][0]["list_applications"][0]["summary"]["matched"] == 1
    ruled_out = await ann.refine(draft, product_changes={"home_page": "include"})
    assert ruled_out["unsatisfied_product_changes"] == {"home_page": "include"}
    held = await ann.finalized(await ann.revised(draft, product_changes={"bundle": "omit"}))
    assert CREDENTIALS not in json.dumps([reply, held, await seller.buyers.export("ann")])

    governance_agent.lists[blocked["list_id"]] = [SITE, APP], 0
    assert (await ann.accept(held))["adcp_error"]["message"] == (
        "everywhere cannot be sold with this property_list_exclude. "
        "That leaves no property of this product"
    )
    assert "rule everywhere out" in (await ann.refine(held, ask="extend by 1 day"))["reason"]
    governance_agent.lists[blocked["list_id"]] = [APP], 0
    await ann.accept(held)
    assert await runs_on(seller) == [("site", "")]
    kept = await seller.store_for("ann").get("proposals", held["proposal_id"])
    assert CREDENTIALS not in json.dumps(kept)


async def test_a_plan_from_a_search_is_for_its_property_list(seller, any_buyer, listing):
    ann = Negotiator(seller, release=any_buyer.release)
    reply = await ann.search("A banner for €5,000", property_list=listing(APP))
    [draft] = reply["proposals"]
    assert [each["product_id"] for each in draft["allocations"]] == ["everywhere"]
    change = {"scope": "proposal", "proposal_id": draft["proposal_id"]}
    other = await ann.call(
        "get_products", buying_mode="refine", refine=[change], property_list=listing(SITE)
    )
    assert "this call's property_list" in other["refinement_applied"][0]["notes"]
    await ann.search_again(draft, action="finalize")
    await ann.execute(draft, 5000, total_budget={"amount": 5000, "currency": "EUR"})
    assert await runs_on(seller) == [("app", "")]


async def test_a_guaranteed_proposal_has_its_lists_when_it_is_approved(seller, listing):
    ann, overlay = Negotiator(seller), {"property_list": listing(SITE, seconds=0)}
    task = await ann.accept(
        await ann.held("A budget of 9,000", "home_page", targeting_overlay=overlay)
    )
    await orders.approve(seller, task["task_id"])
    assert await runs_on(seller) == [("site", "")]


@pytest.mark.parametrize(("later", "waits"), [([SITE, APP], False), ([APP], True)])
async def test_an_approval_in_advance_covers_only_the_places_that_were_shown(
    seller, listing, governance_agent, later, waits
):
    divisible = "property_targeting_allowed = true\n"
    Path("catalogue.toml").write_text(
        CATALOGUE.replace(divisible, divisible + 'delivery_type = "guaranteed"\n')
    )
    ann, overlay = Negotiator(seller), {"property_list": listing(SITE, APP, seconds=0)}
    held = await ann.held("A budget of 9,000", "everywhere", targeting_overlay=overlay)
    await add_operators(seller.operators)
    async with desk(create_app(seller, seller.options)) as ana:
        page = await ana.go(f"/proposals/{held['proposal_id']}")
    assert "Only on Trail News for phones, Trail News " in page.text
    assert f"Property list 0, from {governance_agent.url} " in page.text
    await publishing.approve(seller, held["proposal_id"])
    governance_agent.lists["0"] = later, 0
    assert ("task_id" in await ann.accept(held)) == waits


def test_expired_lists_do_not_stay_until_the_cache_is_full():
    cache, alive = Cache(10_000), weakref.WeakSet()
    cache.put("lasting", {"news.example"}, until=time.time() + 3600, size=1)
    for number in range(100):
        alive.add(entry := frozenset([number]))
        cache.put(number, entry, until=time.time() - 1, size=1)
    assert len(alive) <= 2 and cache.get("lasting") == {"news.example"}
