import json
import tomllib
from pathlib import Path

import httpx2
import pytest

from adcp_http import ConfigError, HttpTransportOptions, create_app
from adcp_http.core.protocol import schemas
from adcp_http.seller import Seller, SellerOptions
from adcp_http.seller.agent import EXAMPLE_CATALOGUE
from adcp_http.seller.catalogue import editing
from adcp_http.seller.catalogue.products import CHANNELS

TOML = EXAMPLE_CATALOGUE.read_text()
JSON = json.dumps(tomllib.loads(TOML), indent=2)


def load(text, name="catalogue.toml", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return Seller(SellerOptions(catalogue=name), store="memory://").catalogue.latest


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (JSON, "catalogue.json"),
        ("\ufeff" + JSON.replace("\n", "\r\n"), "CATALOGUE.JSON"),
        (JSON.replace('"keywords"', '"countries": null, "keywords"'), "catalogue.txt"),
        ("\ufeff" + TOML.replace("\n", "\r\n"), "catalogue.toml"),
        (TOML.replace('"olv"', '" OLV "').replace('"USD"', '"usd"'), "catalogue.toml"),
        (TOML.replace("= 18.0", '= "18.00"').replace('"video_15s"]', '"video_15s "]'), "c.toml"),
    ],
    ids=["json", "json from Windows", "null", "toml from Windows", "case", "typed loosely"],
)
def test_a_file_as_people_save_it_gives_the_same_products(text, name):
    assert load(text, name).products == load(TOML).products


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("= 18.0", "= -1", "product video_preroll, pricing option cpm, fixed_price: Input should"),
        ("= 18.0", '= "18,00"', "video_preroll, pricing option cpm, fixed_price.*'18,00'"),
        ("= 18.0", "= true", "fixed_price: it must be a number"),
        ("= 18.0", "= nan", "fixed_price: Input should be a finite number"),
        (", fixed_price = 18.0", "", "video_preroll, pricing option cpm: give either fixed_price"),
        ('["olv"]', '["video"]', "product video_preroll, channels: .*'olv'.* not 'video'"),
        ('channels = ["olv"]', 'Chanels = ["olv"]', "video_preroll, Chanels: .*mean channels"),
        ('product_id = "video_preroll"', "", "product number 1, product_id: Field required"),
        ('["audio_30s"]', '["audio_30"]', "audio_podcast, formats: .*Did you mean audio_30s"),
        ('"audio_podcast"', '"video_preroll"', "product video_preroll is given 2 times"),
        ('"cpm_auction"', '"cpm"', "display_run_of_site, pricing_options: cpm is given 2 times"),
        ("seconds = 15", "", "format video_15s: a format of kind video has seconds"),
        ('"news.example"', '"https://news.example"', "publisher, domain"),
        ('["olv"]', '["olv"]\ncountries = ["UK"]', "video_preroll, countries: write GB"),
        ('["olv"]', '["olv"]\ncountries = ["deu"]', "video_preroll, countries: write DE"),
        ('"USD"', '"UKP"', "publisher, currency: write a code of ISO 4217"),
        ('"USD"', '"USD"\nlocale = "english"', "publisher, locale: write a language"),
        ("fixed_price = 18.0", 'pricing_model = "flat_rate", floor_price = 1', "not auctioned"),
        ("[publisher]", "[publisher", "not valid TOML.*line 3"),
    ],
)
def test_a_wrong_catalogue_is_refused_with_the_product_and_field(old, new, words):
    with pytest.raises(ConfigError, match=words) as refusal:
        load(TOML.replace(old, new))
    assert "\n" not in str(refusal.value)


def test_other_unreadable_files_are_refused_with_the_cause():
    with pytest.raises(ConfigError, match="not UTF-8"):
        load(TOML, encoding="utf-16")
    with pytest.raises(ConfigError, match="key fixed_price is given 2 times"):
        load(JSON.replace('"fixed_price": 18.0', '"fixed_price": 18, "fixed_price": 1'), "c.json")
    with pytest.raises(ConfigError, match="the file: it must be a table"):
        load("[]", "c.json")
    with pytest.raises(ConfigError, match="Cannot read gone"):
        Seller(SellerOptions(catalogue="gone.toml"))


@pytest.mark.parametrize("release", schemas.RELEASES)
def test_whatever_the_file_allows_is_valid_adcp(release):
    assert set(CHANNELS) <= set(schemas.load(release, "enums/channels.json")["enum"])
    text = TOML.replace("fixed_price = 18.0", 'pricing_model = "cpcv", floor_price = 0.1')
    text = text.replace("fixed_price = 4.5", 'pricing_model = "cpc", fixed_price = 0')
    text = text.replace("keywords =", 'allowed_actions = ["pause", "extend_flight"]\nkeywords =')
    reply = {"status": "completed", "cache_scope": "public"}
    reply["products"] = list(load(text).products.values())
    schemas.contracts("get_products")[release].response("completed").validate(reply)


@pytest.mark.parametrize(("text", "name"), [(TOML, "catalogue.toml"), (JSON, "catalogue.json")])
def test_a_no_break_space_is_named(text, name):
    with pytest.raises(ConfigError, match=r"column \d+ has a no-break space"):
        load(
            text.replace("domain = ", "domain\u00a0= ").replace('"domain": ', '"domain":\u00a0'),
            name,
        )


@pytest.mark.parametrize("release", schemas.RELEASES)
async def test_anyone_can_read_an_adagents_file_that_follows_the_catalogue(seller, release):
    app = create_app(seller, HttpTransportOptions(auth_tokens="buyer:secret"))
    await editing.change_publisher(seller, {"domain": "daily.example"})
    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app)) as client:
        served = (await client.get("http://localhost/.well-known/adagents.json")).json()
    schemas.validator(release, "adagents.json").validate(served)
    assert served["properties"][0]["identifiers"] == [{"type": "domain", "value": "daily.example"}]
