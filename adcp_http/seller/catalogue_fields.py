"""The fields of a catalogue file."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    HttpUrl,
    model_validator,
)

from adcp_http.seller.actions import ACTIONS


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


def _known_action(name: str) -> str:
    if name not in ACTIONS:
        raise ValueError(f"it must be one of {', '.join(ACTIONS)}")
    return name


Lower = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Upper = BeforeValidator(lambda value: value.strip().upper() if isinstance(value, str) else value)
Amount = Annotated[float, Field(ge=0), BeforeValidator(_not_boolean)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_not_boolean)]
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


class Publisher(Table):
    name: str
    domain: Annotated[str, Field(pattern=_DOMAIN), Lower]
    currency: Annotated[str, Field(pattern="^[A-Z]{3}$"), Upper]
    agent_url: HttpUrl
    min_variance_percent: Amount | None = None


class Format(Table):
    id: str = Field(pattern="^[a-zA-Z0-9_-]+$")
    name: str
    kind: Annotated[Literal["image", "video", "audio"], Lower]
    width: Count | None = None
    height: Count | None = None
    seconds: Count | None = None

    @model_validator(mode="after")
    def _has_its_size(self) -> Self:
        if self.kind == "image" and (self.seconds or not (self.width and self.height)):
            raise ValueError("an image format has width and height, and no seconds")
        if self.kind != "image" and (self.width or self.height or not self.seconds):
            raise ValueError(f"a format of kind {self.kind} has seconds, and no width or height")
        return self


class Price(Table):
    pricing_option_id: str
    pricing_model: Annotated[Literal["cpm", "cpc", "cpcv"], Lower] = "cpm"
    fixed_price: Amount | None = None
    floor_price: Amount | None = None
    min_spend_per_package: Amount | None = None

    @model_validator(mode="after")
    def _has_one_price(self) -> Self:
        if (self.fixed_price is None) == (self.floor_price is None):
            raise ValueError("give either fixed_price, or floor_price for an auction")
        return self


class Product(Table):
    product_id: str
    name: str
    description: str
    channels: list[Annotated[Channel, Lower]] = Field(min_length=1)
    formats: list[str] = Field(min_length=1)
    pricing_options: list[Price] = Field(min_length=1)
    delivery_type: Annotated[Literal["guaranteed", "non_guaranteed"], Lower] = "non_guaranteed"
    countries: list[Annotated[str, Field(pattern="^[A-Z]{2}$"), Upper]] = []
    keywords: list[str] = []
    allowed_actions: list[Annotated[str, Lower, AfterValidator(_known_action)]] | None = Field(
        None, min_length=1
    )


class CatalogueFile(Table):
    publisher: Publisher
    formats: list[Format] = Field(min_length=1)
    products: list[Product] = Field(min_length=1)


KNOWN_FIELDS = {name for table in Table.__subclasses__() for name in table.model_fields}
