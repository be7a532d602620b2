"""The catalogue file that a publisher edits: its fields, and how a wrong one is refused."""

import json
import re
import tomllib
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, get_args
from zoneinfo import ZoneInfo, available_timezones

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    HttpUrl,
    ValidationError,
    model_validator,
)

from adcp_http import ConfigError, Json, nearest, read_text, syntax_problem
from adcp_http.seller.currencies import is_currency

# Each action, and the broader name that it has had since AdCP 3.0.
ACTIONS = {
    "pause": "pause",
    "resume": "resume",
    "cancel": "cancel",
    "extend_flight": "update_dates",
    "shorten_flight": "update_dates",
    "update_flight_dates": "update_dates",
    "increase_budget": "update_budget",
    "decrease_budget": "update_budget",
    "update_targeting": "update_packages",
    "update_pacing": "update_packages",
    "remove_packages": "update_packages",
    "add_packages": "add_packages",
    "update_creative_assignments": "sync_creatives",
}


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


def _known_action(name: str) -> str:
    if name not in ACTIONS:
        raise ValueError(f"it must be one of {', '.join(ACTIONS)}")
    return name


def _known_country(code: str) -> str:
    import pycountry

    if pycountry.countries.get(alpha_2=code):
        return code
    try:
        meant = "GB" if code == "UK" else pycountry.countries.lookup(code).alpha_2
    except LookupError:
        meant = "a code of two letters, such as US,"
    raise ValueError(f"write {meant} as in ISO 3166-1")


def _known_currency(code: str) -> str:
    if not is_currency(code):
        raise ValueError("write a code of ISO 4217, such as USD, EUR or GBP")
    return code


def _known_time_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        meant = nearest(name, available_timezones(), 0.4) or "Europe/London"
        raise ValueError(f"write a time zone's name, such as {meant}") from None
    return name


def _known_locale(name: str) -> str:
    from babel import Locale, UnknownLocaleError

    try:
        return str(Locale.parse(name.replace("-", "_")))
    except (UnknownLocaleError, ValueError):
        raise ValueError("write a language and a country, such as en_GB or de_DE") from None


Lower = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Upper = BeforeValidator(lambda value: value.strip().upper() if isinstance(value, str) else value)
Amount = Annotated[float, Field(ge=0), BeforeValidator(_not_boolean)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_not_boolean)]
Currency = Annotated[str, Upper, AfterValidator(_known_currency)]
_Terms = Literal["prepay", "net_15", "net_30", "net_45", "net_60", "net_90"]
PaymentTerms = Annotated[_Terms, Lower]
PAYMENT_TERMS: tuple[str, ...] = get_args(_Terms)
Channel = Literal[
    "display", "olv", "social", "search", "ctv", "linear_tv", "radio", "streaming_audio", "podcast",
    "dooh", "ooh", "print", "cinema", "email", "gaming", "retail_media", "influencer", "affiliate",
    "product_placement", "sponsored_intelligence",
]  # fmt: skip
_DOMAIN = r"^[a-z0-9]([a-z0-9-]*[a-z0-9])?(\.[a-z0-9]([a-z0-9-]*[a-z0-9])?)+$"


class Table(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        str_strip_whitespace=True,
        str_min_length=1,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        defer_build=True,
    )

    def written(self) -> Json:
        """As a file has it, with nothing that goes without saying."""
        return self.model_dump(mode="json", by_alias=True, exclude_defaults=True)


class Publisher(Table):
    name: str
    domain: Annotated[str, Field(pattern=_DOMAIN), Lower]
    currency: Currency
    agent_url: HttpUrl
    timezone: Annotated[str, AfterValidator(_known_time_zone)] = "UTC"
    locale: Annotated[str, AfterValidator(_known_locale)] = "en_US"
    min_variance_percent: Amount | None = None
    address: str | None = None
    email: Annotated[str, Field(pattern=r"^[^@\s]+@[^@\s]+\.[^@\s]+$")] | None = None
    tax_id: str | None = None
    tax_name: str = "Tax"
    tax_percent: Annotated[Amount, Field(le=100)] = 0
    payment_instructions: str | None = None
    payment_terms: PaymentTerms = "net_30"
    other_payment_terms: list[PaymentTerms] = Field([], alias="accepted_payment_terms")
    credit_limit: Amount | None = None

    @property
    def accepted_payment_terms(self) -> list[str]:
        """What a buyer may choose, the default first."""
        return list(dict.fromkeys([self.payment_terms, *self.other_payment_terms]))

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.timezone)


class Format(Table):
    id: str = Field(pattern="^[a-zA-Z0-9_-]+$")
    name: str
    kind: Annotated[Literal["image", "video", "audio", "html5", "native", "vast", "tag"], Lower]
    width: Count | None = None
    height: Count | None = None
    seconds: Count | None = None

    @model_validator(mode="after")
    def _has_its_size(self) -> Self:
        sides, kind = (self.width, self.height), f"a format of kind {self.kind}"
        if self.kind in ("video", "audio", "vast"):
            if any(sides) or not self.seconds:
                raise ValueError(f"{kind} has seconds, and no width or height")
        elif self.kind == "native":
            if self.seconds or any(sides) != all(sides):
                raise ValueError(f"{kind} has no seconds. Width and height are its image's")
        elif self.seconds or not all(sides):
            raise ValueError(f"{kind} has width and height, and no seconds")
        return self


def _known_identifiers(types: tuple[str, ...]) -> AfterValidator:
    def check(identifiers: dict[str, str]) -> dict[str, str]:
        for type, value in identifiers.items():
            if type not in types:
                raise ValueError(f"AdCP has no {type}: did you mean {nearest(type, types, 0)}?")
            if type.endswith("domain") and not re.match(_DOMAIN, value):
                raise ValueError(f"write a {type} like trail.example, not {value!r}")
        return identifiers

    return AfterValidator(check)


_OF_BOTH = ("domain", "rss_url", "apple_podcast_id", "spotify_collection_id", "podcast_guid")
_OF_PROPERTY = (
    *_OF_BOTH, "subdomain", "network_id", "ios_bundle", "android_package", "apple_app_store_id",
    "google_play_id", "roku_store_id", "fire_tv_asin", "samsung_app_id", "apple_tv_bundle",
    "bundle_id", "venue_id", "screen_id", "openooh_venue_type", "station_id", "facility_id",
)  # fmt: skip
_OF_COLLECTION = (
    *_OF_BOTH, "amazon_music_id", "iheart_id", "podcast_index_id", "youtube_channel_id",
    "youtube_channel_handle", "youtube_channel_url", "youtube_playlist_id", "amazon_title_id",
    "roku_channel_id", "pluto_channel_id", "tubi_id", "peacock_id", "tiktok_id", "twitch_channel",
    "imdb_id", "gracenote_id", "eidr_id", "substack_id",
)  # fmt: skip
PropertyType = Literal[
    "website", "mobile_app", "ctv_app", "desktop_app", "dooh", "podcast", "radio", "linear_tv",
    "streaming_audio", "ai_assistant",
]  # fmt: skip


class Property(Table):
    id: str = Field(pattern="^[a-z0-9_]+$")
    name: str
    type: Annotated[PropertyType, Lower] = "website"
    identifiers: Annotated[dict[str, str], _known_identifiers(_OF_PROPERTY)] = Field(min_length=1)


class Collection(Table):
    id: str
    name: str
    identifiers: Annotated[dict[str, str], _known_identifiers(_OF_COLLECTION)] = {}


class Price(Table):
    pricing_option_id: str
    pricing_model: Annotated[Literal["cpm", "cpc", "cpcv", "flat_rate", "time"], Lower] = "cpm"
    currency: Currency | None = None
    """Unset: the publisher's."""
    fixed_price: Amount | None = None
    floor_price: Amount | None = None
    min_spend_per_package: Amount | None = None
    time_unit: Annotated[Literal["hour", "day", "week", "month"], Lower] | None = None
    min_duration: Count | None = None
    max_duration: Count | None = None

    @model_validator(mode="after")
    def _has_one_price(self) -> Self:
        if (self.fixed_price is None) == (self.floor_price is None):
            raise ValueError("give either fixed_price, or floor_price for an auction")
        if self.pricing_model in ("flat_rate", "time") and self.fixed_price is None:
            raise ValueError(f"a {self.pricing_model} price is not auctioned: give fixed_price")
        return self

    @model_validator(mode="after")
    def _has_its_unit(self) -> Self:
        if self.pricing_model != "time":
            if self.time_unit or self.min_duration or self.max_duration:
                raise ValueError('time_unit and durations are for pricing_model "time" only')
        elif self.time_unit is None:
            raise ValueError("give time_unit: is the price for an hour, a day, a week or a month?")
        elif self.max_duration and self.max_duration < (self.min_duration or 1):
            raise ValueError("max_duration is less than min_duration")
        return self


class ProvenanceRequirements(Table):
    require_digital_source_type: bool = False
    require_synthetic_depiction: bool = False
    require_disclosure_metadata: bool = False
    require_embedded_provenance: bool = False


class Verifier(Table):
    agent_url: str = Field(pattern=r"^https://[^\s/?#]+\S*$")
    feature_id: str | None = Field(None, min_length=1)


class CreativePolicy(Table):
    co_branding: Annotated[Literal["required", "optional", "none"], Lower] = "optional"
    landing_page: Annotated[
        Literal["any", "retailer_site_only", "must_include_retailer"], Lower
    ] = "any"
    templates_available: bool = False
    provenance_required: bool = False
    provenance_requirements: ProvenanceRequirements | None = None
    accepted_verifiers: list[Verifier] | None = Field(None, min_length=1)

    @model_validator(mode="after")
    def _requires_what_it_refines(self) -> Self:
        if self.provenance_requirements and not self.provenance_required:
            raise ValueError("provenance_requirements hold only with provenance_required = true")
        return self


class Product(Table):
    product_id: str
    name: str
    description: str
    channels: list[Annotated[Channel, Lower]] = Field(min_length=1)
    formats: list[str] = Field(min_length=1)
    pricing_options: list[Price] = Field(min_length=1)
    delivery_type: Annotated[Literal["guaranteed", "non_guaranteed"], Lower] = "non_guaranteed"
    exclusive: bool = False
    daily_impressions: Count | None = None
    countries: list[Annotated[str, Upper, AfterValidator(_known_country)]] = []
    keywords: list[str] = []
    properties: list[str] = []
    """Unset: all of the publisher's."""
    property_targeting_allowed: bool = False
    collections: list[str] = []
    collection_targeting_allowed: bool = False
    creative_policy: CreativePolicy | None = None
    allowed_actions: list[Annotated[str, Lower, AfterValidator(_known_action)]] | None = Field(
        None, min_length=1
    )


class CatalogueFile(Table):
    publisher: Publisher
    formats: list[Format] = Field(min_length=1)
    products: list[Product] = Field(min_length=1)
    properties: list[Property] = []
    collections: list[Collection] = []


PARTS = {"formats": "format", "properties": "property", "collections": "collection"}
"""The lists whose entries a product names by id."""


def _fields_of(*tables: type[Table]) -> set[str]:
    return {field.alias or name for each in tables for name, field in each.model_fields.items()}


KNOWN_FIELDS = _fields_of(*Table.__subclasses__())
PUBLISHER_FIELDS = _fields_of(Publisher)
_Table = TypeVar("_Table", bound=Table)


class InvalidField(ValueError):
    """`field` is the table's own field that is wrong, or "" if it is wrong as a whole."""

    def __init__(self, place: str, field: str, problem: str) -> None:
        super().__init__(f"{place}: {problem}" if place else problem)
        self.field = field
        self.problem = problem


_LISTS = {
    "products": ("product", "product_id"),
    **{name: (noun, "id") for name, noun in PARTS.items()},
    "pricing_options": ("pricing option", "pricing_option_id"),
}


def read_catalogue(path: Path) -> CatalogueFile:
    written = _parse(path)
    try:
        return checked(written)
    except ValueError as error:
        raise ConfigError(f"Bad catalogue {path}: {error}") from None


def checked(written: Any) -> CatalogueFile:
    file = validated(CatalogueFile, written)
    _check_references(file)
    return file


def validated(table: type[_Table], written: Any) -> _Table:
    try:
        return table.model_validate(written)
    except ValidationError as invalid:
        raise _explain(invalid, written) from None


def _parse(path: Path) -> Any:
    text = read_text(path)
    is_json = text.lstrip().startswith("{") or path.suffix.lower() == ".json"
    try:
        return json.loads(text, object_pairs_hook=_object) if is_json else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        kind = "JSON" if is_json else "TOML"
        raise ConfigError(f"{path} is not valid {kind}: {syntax_problem(text, error)}") from None


def _object(pairs: list[tuple[str, Any]]) -> Json:
    _require_distinct("key", (name for name, _ in pairs))
    return {name: value for name, value in pairs if value is not None}


def _check_references(file: CatalogueFile) -> None:
    known = {}
    for name, noun in PARTS.items():
        _require_distinct(noun, ids := [each.id for each in getattr(file, name)])
        known[name] = set(ids)
    _require_distinct("product", (product.product_id for product in file.products))
    for product in file.products:
        where = f"product {product.product_id}"
        prices = (price.pricing_option_id for price in product.pricing_options)
        _require_distinct(f"{where}, pricing_options:", prices)
        for name in PARTS:
            if named := getattr(product, name):
                _require_distinct(f"{where}, {name}:", named)
                for id in set(named) - known[name]:
                    raise ValueError(f"{where}, {name}: {no_such(name, id, known[name])}")


def no_such(part: str, id: str, known: set[str]) -> str:
    fix = f"Did you mean {nearest(id, sorted(known), 0)}? If not, add" if known else "Add"
    return f"there is no {PARTS[part]} {id}. {fix} it to the {part}"


def _require_distinct(noun: str, names: Iterable[str]) -> None:
    for name, times in Counter(names).items():
        if times > 1:
            raise ValueError(f"{noun} {name} is given {times} times: keep one")


def _explain(invalid: ValidationError, written: Any) -> InvalidField:
    # A misspelt field is also a missing one, and the misspelling is the better clue.
    error = min(invalid.errors(), key=lambda each: each["type"] != "extra_forbidden")
    problem = error["msg"].removeprefix("Value error, ")
    if error["type"] == "extra_forbidden":
        meant = nearest(str(error["loc"][-1]).lower(), KNOWN_FIELDS)
        misplaced = meant == error["loc"][-1]
        hint = "it belongs in another table" if misplaced else f"did you mean {meant}?"
        problem = f"unknown field: {hint}" if meant else "unknown field"
    elif error["type"] == "model_type":
        problem = "it must be a table of fields"
    elif not isinstance(error["input"], dict | list):
        problem += f", not {error['input']!r}"
    return InvalidField(_place(error["loc"], written), str(next(iter(error["loc"]), "")), problem)


def _place(steps: tuple[int | str, ...], node: Any) -> str:
    """A path in the publisher's words: "product video, pricing option cpm, fixed_price"."""
    words: list[str] = []
    for step in steps:
        if isinstance(step, str):
            words.append(step)
            node = node.get(step) if isinstance(node, dict) else None
        elif isinstance(node, list) and isinstance(node := node[step], dict):
            noun, key = _LISTS.get(words[-1], (words[-1], ""))
            words[-1] = f"{noun} {node.get(key) or f'number {step + 1}'}"
    return ", ".join(words) or ("" if isinstance(node, dict) else "the file")
