"""The parts of the catalogue that are saved in the store, and how they lie over the file's."""

from typing import Any

import msgspec

from adcp_http import Documents, Json
from adcp_http.seller.catalogue.file import PARTS, CatalogueFile, Product, Publisher, checked
from adcp_http.seller.fingerprints import fingerprint

_COLLECTION = "catalogue"

OVERRIDDEN = (
    "The catalogue file's change to {0} has no effect, since what was saved in the store wins. "
    "Make the change there, or run: python -m adcp_http.seller revert-catalogue {0}"
)


class Edits(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Small, since every worker keeps reading it. The products are a document of their own."""

    revision: int = 0
    publisher: Json = {}
    """By field. None stands for the field's default."""
    formats: list[Json] | None = None
    products: str | None = None
    """The fingerprint of the saved rate card."""
    file_had: dict[str, str] = {}
    """For each saved part, the fingerprint that the file's had then."""


async def read(shared: Documents) -> Edits:
    return msgspec.convert(await shared.get(_COLLECTION, "edits") or {}, Edits)


async def save(shared: Documents, edits: Edits) -> None:
    await shared.put(_COLLECTION, "edits", msgspec.to_builtins(edits))


async def read_rate_card(shared: Documents) -> Json | None:
    """`products`, the `PARTS` that there were when they were saved, and a `fingerprint`."""
    card: Json | None = await shared.get(_COLLECTION, "rate_card")
    return card


async def save_rate_card(shared: Documents, card: Json | None) -> None:
    if card is None:
        await shared.delete(_COLLECTION, "rate_card")
    else:
        await shared.put(_COLLECTION, "rate_card", card)


def part_of(file: CatalogueFile, name: str) -> Any:
    """As JSON: "products", one of the `PARTS`, or one of the publisher's fields."""
    if name in (*PARTS, "products"):
        return [each.written() for each in getattr(file, name)]
    return file.publisher.written().get(name)


def overridden(file: CatalogueFile, edits: Edits) -> list[str]:
    """The parts that were changed in the file after they were saved, and so to no effect."""
    return [name for name, had in edits.file_had.items() if had != fingerprint(part_of(file, name))]


def merged(file: CatalogueFile, edits: Edits, card: Json | None) -> CatalogueFile:
    """Valid whenever the file is: a format or the like stays for as long as a product has it."""
    if not edits.file_had:
        return file
    fields = file.publisher.written() | edits.publisher
    publisher = {name: value for name, value in fields.items() if value is not None}
    card = card or {
        "formats": part_of(file, "formats"),
        "products": [in_full(each, file.publisher) for each in file.products],
    }
    parts = {name: part_of(file, name) for name in PARTS}
    if edits.formats is not None:
        parts["formats"] = list(edits.formats)
    for name, entries in parts.items():
        used = {id for product in card["products"] for id in product.get(name, ())}
        missing = used - {each["id"] for each in entries}
        entries.extend(each for each in card.get(name, ()) if each["id"] in missing)
    return checked({"publisher": publisher, **parts, "products": card["products"]})


def in_full(product: Product, publisher: Publisher) -> Json:
    """With each price's currency, which a change of the publisher's must leave alone."""
    written = product.written()
    prices = [{"currency": publisher.currency} | each for each in written["pricing_options"]]
    return written | {"pricing_options": prices}
