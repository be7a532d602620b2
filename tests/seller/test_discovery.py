from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from adcp_http.seller import Seller, SellerOptions
from adcp_http.seller.agent import EXAMPLE_CATALOGUE
from adcp_http.seller.catalogue.index import Index, Results
from tests.seller.buyer import DISPLAY, Buyer

EVERYTHING = ["video_preroll", "display_run_of_site", "audio_podcast", "homepage_takeover"]


async def test_a_brief_finds_the_products_that_match_it_best_first(any_buyer):
    assert await any_buyer.found("video") == ["video_preroll"]
    assert await any_buyer.found("Premium BANNERS") == ["homepage_takeover", "display_run_of_site"]
    assert await any_buyer.found("whatever you have") == EVERYTHING


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({"channels": ["olv", "podcast"]}, ["video_preroll", "audio_podcast"]),
        ({"delivery_type": "guaranteed"}, ["homepage_takeover"]),
        ({"format_kinds": ["audio_hosted"]}, ["audio_podcast"]),
        ({"budget_range": {"currency": "USD", "max": 100}}, EVERYTHING[:3]),
        ({"required_metrics": ["clicks", "completed_views"]}, ["video_preroll", "audio_podcast"]),
        ({"countries": ["FR"]}, EVERYTHING),
        ({"pricing_currencies": ["EUR"]}, []),
        ({"min_exposures": 1000}, []),
    ],
)
async def test_filters_narrow_the_products(buyer, filters, expected):
    assert await buyer.found(filters=filters) == expected


async def test_a_price_filter_also_drops_the_other_prices(buyer):
    reply = await buyer.call(
        "get_products", buying_mode="wholesale", filters={"is_fixed_price": False}
    )
    [product] = reply["products"]
    assert [price["pricing_option_id"] for price in product["pricing_options"]] == ["cpm_auction"]


async def test_refinement_omits_keeps_and_widens(buyer):
    async def refined(*changes):
        return await buyer.found(buying_mode="refine", refine=list(changes))

    takeover = {"scope": "product", "product_id": "homepage_takeover"}
    assert await refined(takeover) == ["homepage_takeover"]
    assert await refined(takeover | {"action": "omit"}) == EVERYTHING[:3]
    alike = await refined(takeover | {"action": "more_like_this"})
    assert alike == ["homepage_takeover", "display_run_of_site"]
    assert set(await refined(takeover, {"scope": "request", "ask": "audio"})) >= set(EVERYTHING[2:])


async def test_the_wholesale_feed_pages_and_has_a_version(buyer):
    first = await buyer.call("get_products", buying_mode="wholesale", pagination={"max_results": 3})
    assert await buyer.found(pagination={"cursor": first["pagination"]["cursor"]}) == EVERYTHING[3:]
    version = first["wholesale_feed_version"]
    again = await buyer.call(
        "get_products", buying_mode="wholesale", if_wholesale_feed_version=version
    )
    assert again["unchanged"] and "products" not in again


async def test_formats_are_listed_and_filtered(any_buyer):
    async def ids(**filters):
        reply = await any_buyer.call("list_creative_formats", **filters)
        return [each["format_id"]["id"] for each in reply["formats"]]

    assert len(await ids()) == 5
    assert await ids(asset_types=["video"]) == ["video_15s", "video_30s"]
    assert await ids(max_width=300) == await ids(name_search="RECT") == ["display_300x250"]


@given(
    st.lists(st.sets(st.sampled_from("abcd")), max_size=200),
    st.sets(st.sampled_from("abcde")),
    st.integers(0, 210),
    st.integers(1, 100),
)
def test_any_slice_of_the_results_is_that_of_a_plain_sort(items, asked, start, size):
    index = Index(({"n": n}, [("word", w) for w in words]) for n, words in enumerate(items))
    results = Results(index.rank(index.everything, [("word", word) for word in asked]))
    expected = sorted(range(len(items)), key=lambda n: -len(items[n] & asked))
    assert len(results) == len(items)
    assert [item["n"] for item in results[start : start + size]] == expected[start : start + size]


@pytest.fixture
async def shopper():
    text = EXAMPLE_CATALOGUE.read_text().replace('["olv"]', '["ctv"]\ncountries = ["US"]')
    Path("own.toml").write_text(text.replace("A spot in", "It is all that we have for you in"))
    seller = Seller(SellerOptions(catalogue="own.toml"), store="memory://")
    yield Buyer(seller)
    await seller.close()


@pytest.mark.parametrize(
    ("brief", "expected"),
    [
        ("Connected TV", ["video_preroll"]),
        ("preroll", ["video_preroll"]),
        ("We want all the video that you have, if it is safe", ["video_preroll"]),
        ("Podcasts, but no video", ["audio_podcast"]),
    ],
)
async def test_a_brief_is_read_as_buyers_word_it(shopper, brief, expected):
    assert await shopper.found(brief) == expected


@pytest.mark.parametrize(
    ("overlay", "runs"),
    [
        ({"geo_countries": ["US", "FR"]}, True),
        ({"geo_regions": ["US-CA"]}, True),
        ({"geo_countries": ["FR"]}, False),
        ({"geo_regions": ["GB-SCT"]}, False),
        ({"geo_countries_exclude": ["US"]}, False),
    ],
)
async def test_a_product_is_offered_and_sold_only_where_it_runs(shopper, overlay, runs):
    targeted, video = {"targeting_overlay": overlay}, DISPLAY | {"product_id": "video_preroll"}
    expected = EVERYTHING if runs else EVERYTHING[1:]
    listed = await shopper.call("list_products", criteria=targeted)
    assert await shopper.found(**targeted) == expected
    assert [each["product_id"] for each in listed["products"]] == expected

    buy = await shopper.buy(video)
    change = {"package_id": buy["packages"][0]["package_id"]} | targeted
    replies = [
        await shopper.send("create_media_buy", **shopper.order(video | targeted)),
        await shopper.update(buy, packages=[change]),
    ]
    assert ["runs only in US" not in str(each) for each in replies] == [runs, runs]
    assert ["adcp_error" not in each for each in replies] == [runs, runs]


async def test_discovery_refuses_targeting_that_a_buy_would_refuse(buyer):
    asked = {"buying_mode": "wholesale", "targeting_overlay": {"audience_include": ["a"]}}
    refused = await buyer.refusal("get_products", **asked)
    assert refused == ("UNSUPPORTED_FEATURE", "targeting_overlay.audience_include")
