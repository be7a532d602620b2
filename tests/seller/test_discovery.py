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


NOT_VIDEO = EVERYTHING[1:]
DISPLAYS = ["display_run_of_site", "homepage_takeover"]


@pytest.mark.parametrize(
    ("brief", "expected"),
    [
        ("no video", NOT_VIDEO),
        ("anything but video", NOT_VIDEO),
        ("We don\u2019t want any video ads", NOT_VIDEO),
        ("non-video inventory", NOT_VIDEO),
        ("Video is not wanted", NOT_VIDEO),
        ("avoid pre-roll video", NOT_VIDEO),
        ("No video or audio", DISPLAYS),
        ("everything except video and podcasts", DISPLAYS),
        ("no video, display only", DISPLAYS),
        ("no video\nbanners", DISPLAYS),
        ("display, not premium", DISPLAYS[:1]),
        ("not just video", ["video_preroll"]),
        ("video, no gambling news", ["video_preroll"]),
        ("premium display, budget $1,000", DISPLAYS),
        ("premium display for no more than 1.5k USD", DISPLAYS),
        ("premium display. Budget: 4 999,99", DISPLAYS),
        ("premium display, $1,000 to $5,000", DISPLAYS[::-1]),
        ("premium display, budget $0.5M", DISPLAYS[::-1]),
        ("premium display at a $40 CPM", DISPLAYS[::-1]),
        ("premium display, CPM under $40, $300 per day, ages 18-35", DISPLAYS[::-1]),
        ("premium display, budget €1.000", DISPLAYS[::-1]),
    ],
)
async def test_a_brief_may_turn_things_down_and_state_a_budget(buyer, brief, expected):
    assert await buyer.found(brief) == expected


OURS = {"agent_url": "HTTPS://Sales.News.example:443/mcp", "id": "display_300x250"}
THEIRS = OURS | {"agent_url": "https://other.example/mcp"}
OPTION = {"scope": "publisher", "publisher_domain": "news.example", "format_option_id": "audio_30s"}


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({"required_policies": ["no_such"]}, []),
        ({"required_overlay_support": {"geo_metros": True}}, []),
        ({"required_overlay_support": {"daypart_targets": {"timezone_modes": ["iana"]}}}, []),
        ({"required_overlay_support": {"geo_regions": True}}, EVERYTHING),
        ({"required_media_buy_support": {"frequency_cap": True}}, []),
        ({"filters": {"format_ids": [OURS]}}, DISPLAYS),
        ({"filters": {"format_ids": [OURS | {"width": 300, "height": 250}]}}, DISPLAYS),
        ({"filters": {"format_ids": [OURS | {"width": 1, "height": 1}, THEIRS]}}, []),
        ({"filters": {"format_option_refs": [OPTION]}}, ["audio_podcast"]),
        ({"filters": {"format_option_refs": [OPTION | {"publisher_domain": "b.example"}]}}, []),
        ({"filters": {"standard_formats_only": True}}, EVERYTHING),
        ({"preferred_delivery_types": ["guaranteed"]}, [EVERYTHING[3], *EVERYTHING[:3]]),
    ],
)
async def test_what_a_search_requires_holds_of_every_product(buyer, asked, expected):
    assert await buyer.found(**asked) == expected


async def test_both_tools_declare_the_targeting_support_that_was_required(buyer):
    asked = {"required_overlay_support": {"language": True}}
    found = await buyer.call("get_products", buying_mode="wholesale", **asked)
    for reply in (found, await buyer.call("list_products", criteria=asked)):
        assert [each["overlay_support"] for each in reply["products"]] == [{"language": True}] * 4
    assert (await buyer.call("list_products", criteria={"policy_ids": ["a"]}))["products"] == []


async def test_a_search_says_what_it_did_not_apply(seller):
    asked = {"catalog": {"type": "product"}, "targeting_overlay": {"geo_countries": ["US"]}}
    reply = await Buyer(seller, release="3.1").call(
        "get_products", buying_mode="wholesale", brand={"domain": "a.example"}, **asked
    )
    assert reply["catalog_applied"] is False
    assert [each["field"] for each in reply["errors"]] == list(asked)


@pytest.mark.parametrize(
    ("asked", "count"),
    [
        ({"format_ids": [OURS]}, 1),
        ({"format_ids": [THEIRS]}, 0),
        ({"format_ids": [OURS | {"width": 1, "height": 1}]}, 0),
        ({"publisher_domain": "news.example"}, 5),
        ({"publisher_domain": "other.example"}, 0),
        ({"wcag_level": "AA"}, 0),
        ({"is_responsive": True}, 0),
    ],
)
async def test_a_format_is_listed_only_if_it_is_what_was_asked_for(buyer, asked, count):
    assert len((await buyer.call("list_creative_formats", **asked))["formats"]) == count


@given(st.lists(st.integers(0, 400), max_size=3), st.integers(0, 400))
def test_the_items_up_to_a_limit_are_those_of_a_plain_filter(more, limit):
    numbers = [n * 7 % 300 for n in range(300)] + more
    index = Index(({}, [("least", "USD", n)]) for n in numbers)
    expected = sum(1 << place for place, n in enumerate(numbers) if n <= limit)
    assert index.having_at_most(("least", "USD"), limit) == expected


async def test_a_package_cannot_name_another_agents_format(any_buyer):
    await any_buyer.buy(DISPLAY | {"format_ids": [OURS]})
    order = any_buyer.order(DISPLAY | {"format_ids": [THEIRS]})
    refused = await any_buyer.refusal("create_media_buy", **order)
    assert refused == ("UNSUPPORTED_FEATURE", "packages[0].format_ids")


async def test_the_portfolio_names_every_channel_that_is_on_sale(buyer):
    portfolio = (await buyer.call("get_adcp_capabilities", account=None))["media_buy"]["portfolio"]
    products = (await buyer.call("get_products", buying_mode="wholesale"))["products"]
    assert set(portfolio["primary_channels"]) == {c for each in products for c in each["channels"]}
    assert "primary_countries" not in portfolio  # Some products run everywhere.
