"""The catalogue changes while the seller runs: by its file, by an import, or by an edit."""

import asyncio
from pathlib import Path

import pytest

from adcp_http import StoreUnavailable
from adcp_http.seller import Seller, SellerOptions, agreements
from adcp_http.seller.agent import EXAMPLE_CATALOGUE
from adcp_http.seller.catalogue import editing, edits, live, rate_card
from adcp_http.seller.catalogue.rate_card import Change
from tests.seller.buyer import DISPLAY, Buyer

TOML = EXAMPLE_CATALOGUE.read_text()
SAMPLE = rate_card.SAMPLE.read_text()
FILE = Path("own.toml")
SKYSCRAPER = {"id": "tall", "name": "Skyscraper", "kind": "html5", "width": "160", "height": 600}


@pytest.fixture
async def start(monkeypatch):
    """Starts one more worker on the same file and store."""
    monkeypatch.setattr(live, "STALE_SECONDS", 0)
    FILE.write_text(TOML)
    started = []

    def start(store="sqlite:///store.db"):
        started.append(Seller(SellerOptions(catalogue=FILE), store=store))
        return started[-1]

    yield start
    for each in started:
        await each.close()


async def load(seller, text, **options):
    plan = await rate_card.preview(seller, text.encode(), **options)
    return await rate_card.apply(seller, text.encode(), plan.confirmation, **options)


async def prices(seller, **buyer):
    reply = await Buyer(seller, **buyer).call("get_products", buying_mode="wholesale")
    return {p["product_id"]: p["pricing_options"][0]["fixed_price"] for p in reply["products"]}


async def test_an_import_reaches_every_worker_and_the_capabilities(start, store_url):
    one, other = start(store_url), start(store_url)
    other = one if store_url == "memory://" else other
    before = await prices(other)
    plan = await rate_card.preview(one, SAMPLE.encode())
    assert (len(plan.added), plan.removed, await prices(one)) == (4, list(before), before)

    await rate_card.apply(one, SAMPLE.encode(), plan.confirmation)
    assert list((await prices(other)).values()) == [4.5, 12, 2400, 6000]
    declared = await Buyer(other, account=None).call("get_adcp_capabilities")
    assert declared["media_buy"]["supported_pricing_models"] == ["cpm", "flat_rate", "time"]
    assert (await rate_card.apply(other, SAMPLE.encode(), plan.confirmation)).is_empty


async def test_the_sample_is_on_sale_in_every_release(seller, any_buyer):
    await editing.put_format(seller, SKYSCRAPER)
    for kind, size in {
        "native": {},
        "vast": {"seconds": 6},
        "tag": {"width": 1, "height": 1},
    }.items():
        await editing.put_format(seller, {"id": kind, "name": kind, "kind": kind} | size)
    await load(seller, SAMPLE.replace("audio_30s", "Skyscraper; native; vast; tag"))
    reply = await any_buyer.call("get_products", buying_mode="wholesale")
    site, _, home, _ = reply["products"]
    ids = [(each["pricing_option_id"], each["currency"]) for each in site["pricing_options"]]
    assert ids == [("cpm", "USD"), ("cpm_auction", "USD"), ("cpm_eur", "EUR")]
    assert home["pricing_options"][0]["parameters"] == {"time_unit": "day"}
    assert len((await any_buyer.call("list_creative_formats"))["formats"]) == 9
    within = {"exclusivity": "exclusive", "budget_range": {"currency": "USD", "max": 5999}}
    assert await any_buyer.found(filters=within) == ["home_page_day"]


async def test_an_export_imports_with_no_change(seller):
    for text in (None, SAMPLE.replace("4.50", "1.2340").replace("Sport section", "=1+1")):
        if text:
            await load(seller, text)
        exported = await rate_card.export(seller)
        assert ",=1" not in exported
        assert (await rate_card.preview(seller, exported.encode())).is_empty


async def test_a_sheet_of_prices_alone_changes_those_alone(seller):
    plan = await load(seller, "ID;Rate;Notes\nvideo_preroll;19,50;up\n", keep_others=True)
    assert plan.changed == [Change("video_preroll", "cpm: fixed_price", 18, 19.5)]
    assert (plan.removed, plan.unchanged) == ([], 3)
    assert plan.notes == ['The column "Notes" is not read']


async def test_everyday_words_stand_for_adcps(seller):
    channels = '"Video, Connected TV, Audio, Newsletter"'
    sheet = f"ID,Channels,Delivery,Rate\nhomepage_takeover,{channels},Not guaranteed,35"
    plan = await load(seller, sheet, keep_others=True)
    assert {each.field: each.after for each in plan.changed} == {
        "channels": ["olv", "ctv", "streaming_audio", "email"],
        "delivery_type": "non_guaranteed",
    }


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("US, CA", "UK", r"Cell I5 \(Countries\): write GB"),
        ("audio_30s", "audio_30", r"Cell E7 \(Formats\): .*Did you mean audio_30s"),
        ("12.00", "-12", r"Cell M5 \(Price\): .*greater than or equal to 0"),
        ("12.00", "€12", r"Cell M5 \(Price\): it is in €, and must be in USD, unless a Currency"),
        ("12.00", "", "Row 5: give either fixed_price"),
        (",day\n", ",\n", "Row 6: give time_unit"),
        ("CPM,EUR", "CPM,", "Row 4, pricing_option_id: .* already has a price called cpm"),
        ("run_of_site,,", "run_of_site,Other,", r"Cell B3 \(Name\): row 2 says otherwise"),
        (SAMPLE.partition("\n")[2], "", "no product"),
    ],
)
async def test_a_wrong_sheet_changes_nothing_and_names_the_cell(seller, old, new, words):
    before = await prices(seller)
    with pytest.raises(ValueError, match=words):
        await load(seller, SAMPLE.replace(old, new))
    assert await prices(seller) == before


async def test_only_what_was_shown_is_imported(seller):
    shown = await rate_card.preview(seller, SAMPLE.encode())
    with pytest.raises(ValueError, match="not the changes that were shown"):
        await rate_card.apply(seller, SAMPLE.replace("4.50", "1").encode(), shown.confirmation)
    await load(seller, "id,price\nvideo_preroll,1", keep_others=True)
    with pytest.raises(ValueError, match="not the changes that were shown"):
        await rate_card.apply(seller, SAMPLE.encode(), shown.confirmation)


async def test_of_two_edits_at_once_neither_is_lost_in_silence(start):
    one, other = start(), start()
    seen = (await editing.status(one)).revision
    outcomes = await asyncio.gather(
        editing.change_publisher(one, {"tax_id": "1"}, revision=seen),
        editing.change_publisher(other, {"tax_id": "2"}, revision=seen),
        return_exceptions=True,
    )
    [saved] = [each for each in outcomes if not isinstance(each, ValueError)]
    assert (await editing.status(other)).publisher == saved.publisher


async def test_an_edit_of_the_file_takes_effect_and_a_wrong_one_does_not(start, caplog):
    seller = start()
    FILE.write_text(TOML.replace("18.0", "20"))
    assert (await prices(seller))["video_preroll"] == 20
    for spoil in (lambda: FILE.write_text(TOML.replace("18.0", "-1")), FILE.unlink):
        spoil()
        assert (await prices(seller))["video_preroll"] == 20
        assert "stays as it was" in (await editing.status(seller)).warnings[0]
    assert caplog.text.count("stays as it was") == 2
    FILE.write_text(TOML)
    assert (await prices(seller))["video_preroll"] == 18
    assert (await editing.status(seller)).warnings == []


async def test_the_store_wins_over_the_file_and_says_so(start, caplog):
    seller = start()
    await load(seller, "id,price\nvideo_preroll,30", keep_others=True)
    form = (await editing.status(seller)).publisher | {"timezone": "Europe/Paris", "email": ""}
    assert (await editing.change_publisher(seller, form)).saved == ["products", "timezone"]

    FILE.write_text(TOML.replace("18.0", "20").replace("Example News", "Renamed"))
    for worker in (seller, start()):
        status = await editing.status(worker)
        assert (await prices(worker))["video_preroll"] == 30
        assert (status.publisher["name"], status.publisher["timezone"]) == (
            "Renamed",
            "Europe/Paris",
        )
        assert status.warnings == [edits.OVERRIDDEN.format("products")]
    assert "revert-catalogue products" in caplog.text
    given_up = await editing.revert(seller, "products")
    assert given_up["products"][0]["pricing_options"][0]["fixed_price"] == 30
    assert (await prices(seller))["video_preroll"] == 20


async def test_a_format_stays_while_a_product_has_it(start):
    seller = start()
    await load(seller, SAMPLE)
    with pytest.raises(ValueError, match="out of these products: podcast_sponsor"):
        await editing.remove_format(seller, "audio_30s")
    FILE.write_text(TOML.replace("audio_30s", "audio"))
    assert {"audio", "audio_30s"} <= (await start().catalogue.current()).format_options.keys()
    left = (await editing.remove_format(seller, "video_15s")).formats
    assert "video_15s" not in [each["id"] for each in left]


async def test_the_publishers_details_are_checked_and_leave_prices_alone(seller):
    for fields, words in [
        ({"timezone": "Europe/Pariss"}, "timezone: .*Europe/Paris,"),
        ({"currency": "EURO"}, "currency: write a code"),
        ({"name": ""}, "name: Field required"),
        ({"adress": "1 High St"}, "did you mean address"),
    ]:
        with pytest.raises(ValueError, match=words):
            await editing.change_publisher(seller, fields)
    await editing.change_publisher(seller, {"currency": "jpy", "payment_terms": "prepay"})
    catalogue = await seller.catalogue.current()
    assert catalogue.publisher.accepted_payment_terms == ["prepay"]
    assert catalogue.products["video_preroll"]["pricing_options"][0]["currency"] == "USD"


async def test_with_the_store_down_a_worker_keeps_what_it_has_and_a_new_one_waits(
    start, monkeypatch
):
    seller = start()
    await load(seller, SAMPLE)

    async def down(shared):
        raise StoreUnavailable("down")

    monkeypatch.setattr(edits, "read", down)
    assert "run_of_site" in await prices(seller)
    code, _ = await Buyer(start()).refusal("get_products", buying_mode="wholesale")
    assert code == "SERVICE_UNAVAILABLE"


async def test_an_agreed_rate_is_shown_and_charged_to_that_buyer_alone(seller, buyer):
    public = await buyer.call("list_products")
    await agreements.agree(seller, "ann", rates={"display_run_of_site": {"cpm": "3.25"}})
    own = await buyer.call("list_products", if_feed_version=public["feed_version"])
    assert own["cache_scope"] == "account"
    assert own["products"][1]["pricing_options"][0]["fixed_price"] == 3.25
    for other in (Buyer(seller, "bob"), Buyer(seller, account=None)):
        assert await other.call("list_products") == public
    for principal, price in (("ann", 3.25), ("bob", 4.5)):
        assert (await prices(seller, principal=principal))["display_run_of_site"] == price
        buy = await Buyer(seller, principal).buy(DISPLAY)
        stored = await seller.store_for(principal).get("media_buys", buy["media_buy_id"])
        assert stored["packages"][0]["terms"]["price"]["fixed_price"] == price


async def test_a_budget_is_held_against_the_buyers_own_fee(seller, buyer):
    await load(seller, SAMPLE)
    rates = {"podcast_sponsor": {"flat_rate": "2000"}, "home_page_day": {"day": "3000"}}
    await agreements.agree(seller, "ann", rates=rates)
    within = {"exclusivity": "exclusive", "budget_range": {"currency": "USD", "max": 2500}}
    assert await buyer.found(filters=within) == ["podcast_sponsor"]
    assert await Buyer(seller, "bob").found(filters=within) == ["home_page_day"]


async def test_a_preview_warns_of_an_agreed_rate_that_would_change_its_meaning(seller):
    await agreements.agree(seller, "ann", rates={"video_preroll": {"cpm": "15"}})
    sheet = b"id,price id,currency,price\nvideo_preroll,cpm,JPY,2700\n\nPrices exclude tax"
    warning, skipped = (await rate_card.preview(seller, sheet)).notes
    assert skipped.startswith("Row 4 is a total or a note")
    assert warning.startswith("ann has a rate of 15 for cpm of video_preroll")


async def test_a_second_import_changes_nothing_whichever_price_comes_first(seller):
    text = "id,name,channels,formats,model,currency,price\n" + "".join(
        f"box,Box,display,display_300x250,{price}\n" for price in ("CPC,,1", ",EUR,4", ",,5")
    )
    [added] = (await load(seller, text)).added
    ids = [each["pricing_option_id"] for each in added["pricing_options"]]
    assert ids == ["cpc", "cpm_eur", "cpm"]
    assert (await load(seller, text)).is_empty


async def test_an_agreed_floor_that_would_become_a_fixed_price_is_pointed_out(seller):
    await agreements.agree(seller, "ann", rates={"display_run_of_site": {"cpm_auction": 1}})
    text = b"id,price id,price\ndisplay_run_of_site,cpm_auction,6"
    [note] = (await rate_card.preview(seller, text)).notes
    assert note.startswith("ann has a rate of 1 for cpm_auction of display_run_of_site")


async def test_a_rate_that_has_outlasted_its_product_is_pointed_out_when_that_comes_back(seller):
    await agreements.agree(seller, "ann", rates={"video_preroll": {"cpm": 15}})
    await load(seller, "id,price\naudio_podcast,22")
    back = b"id,name,channels,formats,price\nvideo_preroll,Video,olv,video_15s,20"
    [note] = (await rate_card.preview(seller, back)).notes
    assert note.startswith("ann has a rate of 15 for cpm of video_preroll")
