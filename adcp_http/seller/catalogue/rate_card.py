"""The products as a spreadsheet with a row for each price: its export, and its import."""

import asyncio
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from adcp_http import Json, nearest, to_decimal
from adcp_http.seller import spreadsheets, terms
from adcp_http.seller.agent import Seller
from adcp_http.seller.catalogue import editing
from adcp_http.seller.catalogue.edits import in_full, part_of
from adcp_http.seller.catalogue.file import PARTS, InvalidField, Price, Product, no_such, validated
from adcp_http.seller.catalogue.products import Catalogue
from adcp_http.seller.fingerprints import fingerprint
from adcp_http.seller.spreadsheets import Column, DecimalMark, Row, SheetError

SAMPLE = Path(__file__).parent.with_name("rate-card.csv")

_INVENTORY_COLUMNS = (
    Column("properties"),
    Column("property_targeting_allowed", "flag"),
    Column("collections"),
    Column("collection_targeting_allowed", "flag"),
)
_PRODUCT_COLUMNS = (
    Column("product_id", also=["id", "product code"], required=True),
    Column("name", also=["product name", "product"]),
    Column("description"),
    Column("channels", also=["channel"]),
    Column("formats", also=["format"]),
    Column("delivery_type", also=["delivery"]),
    Column("exclusive", "flag"),
    Column("daily_impressions", "count", also=["impressions a day", "impressions per day"]),
    Column("countries", also=["country"]),
    Column("keywords"),
    Column("allowed_actions"),
    *_INVENTORY_COLUMNS,
)
_PRICE_COLUMNS = (
    Column("pricing_option_id", also=["price id"]),
    Column("pricing_model", also=["model", "pricing"]),
    Column("currency"),
    Column("fixed_price", "amount", also=["price", "rate"]),
    Column("floor_price", "amount", also=["floor"]),
    Column("min_spend_per_package", "amount", also=["min spend", "minimum spend"]),
    Column("time_unit"),
    Column("min_duration", "count"),
    Column("max_duration", "count"),
)
_COLUMNS = _PRODUCT_COLUMNS + _PRICE_COLUMNS
_LISTS = (*PARTS, "channels", "countries", "keywords", "allowed_actions")
_ADCP_NAMES = ("channels", "delivery_type", "allowed_actions", "pricing_model")
_EVERYDAY_NAMES = {
    "video": "olv",
    "online_video": "olv",
    "connected_tv": "ctv",
    "audio": "streaming_audio",
    "newsletter": "email",
    "not_guaranteed": "non_guaranteed",  # as the console shows it
}


@dataclass(frozen=True)
class Change:
    product_id: str
    field: str
    """Such as "name", or "cpm: fixed_price" for a field of the pricing option `cpm`."""
    before: Any
    after: Any


@dataclass(frozen=True)
class Preview:
    added: list[Json]
    changed: list[Change]
    removed: list[str]
    reordered: bool
    unchanged: int
    notes: list[str]
    """What the file has that was not read, and what else to look at."""
    confirmation: str
    """Stands for these changes to this catalogue."""

    @property
    def is_empty(self) -> bool:
        return not (self.added or self.changed or self.removed or self.reordered)


async def preview(
    seller: Seller,
    data: bytes,
    *,
    decimal_mark: DecimalMark | None = None,
    keep_others: bool = False,
) -> Preview:
    """What importing the file would change. Raises `ValueError`, which names the wrong cell.

    A product that the file lacks goes off sale, unless `keep_others`. A column that it lacks
    leaves that field as it is.
    """
    catalogue, _ = await seller.catalogue.refresh()
    plan, _ = await asyncio.to_thread(_plan, catalogue, data, decimal_mark, keep_others)
    plan.notes[:0] = [note async for note in _rates_affected(seller, plan)]
    return plan


async def apply(
    seller: Seller,
    data: bytes,
    confirmation: str,
    *,
    decimal_mark: DecimalMark | None = None,
    keep_others: bool = False,
) -> Preview:
    """Makes all the changes of the preview that had this `confirmation`, or none."""
    catalogue, saved = await seller.catalogue.refresh()
    plan, products = await asyncio.to_thread(_plan, catalogue, data, decimal_mark, keep_others)
    if plan.is_empty:
        return plan
    if plan.confirmation != confirmation:
        raise ValueError(
            "These are not the changes that were shown: the file or the catalogue has changed. "
            "Nothing was imported. Look at the changes again"
        )
    card: Json = {"products": products, **{name: part_of(catalogue.file, name) for name in PARTS}}
    card["fingerprint"] = fingerprint(card)
    await editing.save(seller, replace(saved, products=card["fingerprint"]), "products", card=card)
    counts = {name: len(getattr(plan, name)) for name in ("added", "changed", "removed")}
    await seller.actions.record("catalogue.import", "products", **counts)
    return plan


async def export(seller: Seller) -> str:
    """The products on sale, as a file that imports with no change."""
    catalogue, _ = await seller.catalogue.refresh()
    has_inventory = catalogue.file.properties or catalogue.file.collections
    columns = [each for each in _COLUMNS if has_inventory or each not in _INVENTORY_COLUMNS]
    rows: list[list[Any]] = [[column.name for column in columns]]
    for product in _products_of(catalogue).values():
        for price in product["pricing_options"]:
            fields = _DEFAULTS | product | price
            rows.append([_cell(column, fields.get(column.name)) for column in columns])
    return spreadsheets.write(rows)


_DEFAULTS = {"delivery_type": "non_guaranteed", "exclusive": False, "pricing_model": "cpm"}


def _cell(column: Column, value: Any) -> Any:
    if isinstance(value, list):
        return ", ".join(value)
    if column.kind == "amount" and value is not None:
        # Never three decimal places, which could be taken for thousands.
        amount = to_decimal(value)
        return amount + Decimal("0.00" if amount == round(amount, 2) else "0.0000")
    return value


def _products_of(catalogue: Catalogue) -> dict[str, Json]:
    return {id: in_full(each, catalogue.publisher) for id, each in catalogue.entries.items()}


def _plan(
    catalogue: Catalogue, data: bytes, decimal_mark: DecimalMark | None, keep_others: bool
) -> tuple[Preview, list[Json]]:
    sheet = spreadsheets.read(data, _COLUMNS, decimal_mark=decimal_mark)
    if not sheet.rows:
        raise SheetError("The file has no product below its headings")
    grouped = defaultdict(list)
    for row in sheet.rows:
        grouped[row["product_id"]].append(row)
    old, reader = _products_of(catalogue), _Reader(catalogue)
    read = {id: reader.product(rows, old.get(id, {})) for id, rows in grouped.items()}
    new = old | read if keep_others else read

    kept = [id for id in new if id in old]
    differing = [id for id in kept if old[id] != new[id]]
    notes = [f'The column "{heading}" is not read' for heading in sheet.unknown_headings]
    notes += [f"Row {number} is a total or a note, and is not read" for number in sheet.skipped]
    plan = Preview(
        added=[product for id, product in new.items() if id not in old],
        changed=[change for id in differing for change in _changes(old[id], new[id])],
        removed=[id for id in old if id not in new],
        reordered=kept != [id for id in old if id in new],
        unchanged=len(kept) - len(differing),
        notes=notes,
        confirmation=fingerprint([catalogue.version, list(new.values())])[:12],
    )
    return plan, list(new.values())


async def _rates_affected(seller: Seller, plan: Preview) -> AsyncIterator[str]:
    """An agreed rate is a bare number, which takes its meaning from the price that it replaces."""
    meaning = (": currency", ": pricing_model", ": time_unit")
    amounts = (": fixed_price", ": floor_price")  # One in place of the other.
    moved = {
        (each.product_id, each.field.rpartition(": ")[0])
        for each in plan.changed
        if (each.field.endswith(meaning) and each.after is not None)
        or (each.field.endswith(amounts) and each.before is None)
    }
    # A rate outlasts its product, which may come back at another kind of price.
    for added in plan.added:
        moved |= {(added["product_id"], p["pricing_option_id"]) for p in added["pricing_options"]}
    if moved:
        async for buyer, agreed in seller.shared.items(terms.TERMS):
            for product, rates in agreed.get("rates", {}).items():
                for option in (each for each in rates if (product, each) in moved):
                    yield (
                        f"{buyer} has a rate of {rates[option]} for {option} of {product}, which "
                        "will be taken in the new price's currency, unit and kind: check it"
                    )


def _changes(old: Json, new: Json) -> Iterator[Change]:
    before, after = _flat(old), _flat(new)
    for field in before | after:
        if before.get(field) != after.get(field):
            yield Change(new["product_id"], field, before.get(field), after.get(field))


def _flat(product: Json) -> Json:
    flat, prices = _DEFAULTS | product, product["pricing_options"]
    flat["pricing_options"] = [price["pricing_option_id"] for price in prices]
    for price in prices:
        fields = {"pricing_model": "cpm"} | price
        id = fields.pop("pricing_option_id")
        flat |= {f"{id}: {name}": value for name, value in fields.items()}
    return flat


class _Reader:
    def __init__(self, catalogue: Catalogue) -> None:
        self._currency = catalogue.publisher.currency
        formats = catalogue.file.formats
        self._format_ids = {each.name.casefold(): each.id for each in formats}
        self._format_ids |= {each.id.casefold(): each.id for each in formats}
        self._exact_ids = catalogue.format_options.keys()
        self._ids = {name: {each.id for each in getattr(catalogue.file, name)} for name in PARTS}

    def product(self, rows: list[Row], old: Json) -> Json:
        """A product's own cells may be filled in on any of its rows, or on all."""
        fields, sources = dict(old), {}
        for name in (column.name for column in _PRODUCT_COLUMNS if column.name in rows[0].values):
            first, *others = [row for row in rows if row[name] is not None] or rows[:1]
            fields[name], sources[name] = self._value(first, name), first
            for row in others:
                if row[name] != first[name]:
                    raise row.problem(name, f"row {first.number} says otherwise of this product")
        fields["description"] = fields.get("description") or fields.get("name")
        prices: dict[str, Json] = {}
        for row in rows:
            price = self._price(row, old.get("pricing_options", []))
            if prices.setdefault(id := price["pricing_option_id"], price) is not price:
                message = f"the product already has a price called {id}: give each its own id"
                raise row.problem("pricing_option_id", message)
        fields["pricing_options"] = list(prices.values())
        try:
            return validated(Product, _filled(fields)).written()
        except InvalidField as invalid:
            raise _at_cell(invalid, sources.get(invalid.field, rows[0])) from None

    def _price(self, row: Row, old: list[Json]) -> Json:
        given = {c.name: self._value(row, c.name) for c in _PRICE_COLUMNS if c.name in row.values}
        known = next((each for each in old if _is_meant(each, given, self._currency)), {})
        fields = known | given
        if given.get("fixed_price") is not None or given.get("floor_price") is not None:
            fields |= {name: given.get(name) for name in ("fixed_price", "floor_price")}
        currency = fields["currency"] = (fields.get("currency") or self._currency).upper()
        if not fields.get("pricing_option_id"):
            fields["pricing_option_id"] = known.get("pricing_option_id") or self._new_id(fields)
        try:
            price = validated(Price, _filled(fields)).written()
        except InvalidField as invalid:
            raise _at_cell(invalid, row) from None
        for name in ("fixed_price", "floor_price", "min_spend_per_package"):
            row.require_currency(name, currency, ", unless a Currency column names another")
        return price

    def _new_id(self, price: Json) -> str:
        words = [price.get("time_unit") or price.get("pricing_model") or "cpm"]
        words += ["auction"] * (price.get("floor_price") is not None)
        words += [price["currency"]] * (price["currency"] != self._currency)
        return "_".join(words).lower()

    def _value(self, row: Row, name: str) -> Any:
        if (value := row[name]) is None:
            return None
        if name not in _LISTS:
            return _adcp_name(value) if name in _ADCP_NAMES else value
        items = [item for each in re.split(r"[,;|\n]", value) if (item := each.strip())]
        if name == "formats":
            return list(dict.fromkeys(self._format_id(row, each) for each in items))
        if name in PARTS:
            for id in set(items) - self._ids[name]:
                raise row.problem(name, no_such(name, id, self._ids[name]))
            return list(dict.fromkeys(items))
        return list(map(_adcp_name, items)) if name in _ADCP_NAMES else items

    def _format_id(self, row: Row, text: str) -> str:
        if id := text if text in self._exact_ids else self._format_ids.get(text.casefold()):
            return id
        meant = nearest(text, self._exact_ids, 0)
        message = f"there is no format {text}. Did you mean {meant}? If not, add the format first"
        raise row.problem("formats", message)


def _is_meant(price: Json, given: Json, usual_currency: str) -> bool:
    """Whether a row is about this price: by its id, or else by what kind of price it is."""
    if given.get("pricing_option_id"):
        return bool(price["pricing_option_id"] == given["pricing_option_id"])
    defaults = {"pricing_model": "cpm", "currency": usual_currency, "time_unit": ""}
    return ("floor_price" in price) == (given.get("floor_price") is not None) and all(
        (given[name] or default).lower() == price.get(name, default).lower()
        for name, default in defaults.items()
        if name in given
    )


def _adcp_name(text: str) -> str:
    """People write `flat_rate` as "Flat rate"."""
    name = re.sub(r"[\s-]+", "_", text.lower())
    return _EVERYDAY_NAMES.get(name, name)


def _filled(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _at_cell(invalid: InvalidField, row: Row) -> SheetError:
    if invalid.field:
        return row.problem(invalid.field, invalid.problem)
    return SheetError(f"Row {row.number}: {invalid.problem}")
