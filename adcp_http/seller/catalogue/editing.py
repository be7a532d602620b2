"""The publisher's changes to the catalogue. They are saved in the store, and win over the file."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from adcp_http import DocumentChanged, Json, nearest
from adcp_http.seller.agent import Seller
from adcp_http.seller.catalogue import edits
from adcp_http.seller.catalogue.edits import Edits, part_of
from adcp_http.seller.catalogue.file import PUBLISHER_FIELDS, Format, Publisher, validated
from adcp_http.seller.catalogue.products import Catalogue
from adcp_http.seller.fingerprints import fingerprint

_OVERTAKEN = "Somebody else has changed the catalogue meanwhile: look at it again"


@dataclass(frozen=True)
class Status:
    revision: str
    """Give it with a change, which is then refused if the catalogue is no longer this one."""
    publisher: Json
    formats: list[Json]
    product_count: int
    file: str
    saved: list[str]
    """The parts that come from the store: "products", "formats" and the publisher's fields."""
    warnings: list[str]
    """What the file says to no effect, and why."""


async def status(seller: Seller) -> Status:
    live = seller.catalogue
    catalogue, saved = await live.refresh()
    warnings = [edits.OVERRIDDEN.format(name) for name in edits.overridden(live.file, saved)]
    if live.problem:
        warnings.append(f"{live.problem}. The catalogue stays as it was")
    return Status(
        revision=_revision_of(catalogue),
        publisher=catalogue.publisher.model_dump(mode="json", by_alias=True),
        formats=part_of(catalogue.file, "formats"),
        product_count=len(catalogue.products),
        file=str(live.path),
        saved=sorted(saved.file_had),
        warnings=warnings,
    )


async def change_publisher(
    seller: Seller, fields: Mapping[str, Any], *, revision: str | None = None
) -> Status:
    """Saves those of the fields that differ. None or "" sets a field to its default."""
    saved = await _unchanged_since(seller, revision)
    before = seller.catalogue.latest.publisher.written()
    cleared = {name for name, value in fields.items() if value in (None, "")} & PUBLISHER_FIELDS
    wanted = {name: value for name, value in (before | dict(fields)).items() if name not in cleared}
    after = validated(Publisher, wanted).written()
    if changes := {name: after.get(name) for name in fields if after.get(name) != before.get(name)}:
        await save(seller, replace(saved, publisher=saved.publisher | changes), *changes)
        await seller.actions.record("catalogue.change", "publisher", fields=changes)
    return await status(seller)


async def put_format(
    seller: Seller, fields: Mapping[str, Any], *, revision: str | None = None
) -> Status:
    """Adds a format, or replaces the one that has its id."""
    saved = await _unchanged_since(seller, revision)
    new = validated(Format, {k: v for k, v in fields.items() if v not in (None, "")}).written()
    formats = {each["id"]: each for each in part_of(seller.catalogue.latest.file, "formats")}
    if formats.get(new["id"]) != new:
        formats[new["id"]] = new
        await save(seller, replace(saved, formats=list(formats.values())), "formats")
        await seller.actions.record("catalogue.put_format", new["id"], format=new)
    return await status(seller)


async def remove_format(seller: Seller, id: str, *, revision: str | None = None) -> Status:
    saved = await _unchanged_since(seller, revision)
    file = seller.catalogue.latest.file
    require_removable(seller.catalogue.latest, id)
    formats = [each for each in part_of(file, "formats") if each["id"] != id]
    await save(seller, replace(saved, formats=formats), "formats")
    await seller.actions.record("catalogue.remove_format", id)
    return await status(seller)


def require_removable(catalogue: Catalogue, id: str) -> None:
    if id not in catalogue.format_options:
        raise LookupError(f"There is no format {id}")
    if users := [each.product_id for each in catalogue.file.products if id in each.formats]:
        raise ValueError(f"First take {id} out of these products: {', '.join(users[:10])}")


async def revert(seller: Seller, part: str) -> Json:
    """Lets the file decide one of `Status.saved` again. Returns what is given up."""
    catalogue, saved = await seller.catalogue.refresh()
    if part not in saved.file_had:
        meant = nearest(part, saved.file_had)
        hint = f". Did you mean {meant}?" if meant else ""
        raise LookupError(f"Nothing is saved as {part}, so the file decides it already{hint}")
    rest = replace(
        saved,
        publisher={name: value for name, value in saved.publisher.items() if name != part},
        formats=None if part == "formats" else saved.formats,
        products=None if part == "products" else saved.products,
        file_had={name: had for name, had in saved.file_had.items() if name != part},
    )
    await save(seller, rest)
    await seller.actions.record("catalogue.revert", part)
    return {part: part_of(catalogue.file, part)}


async def save(seller: Seller, changed: Edits, *parts: str, card: Json | None = None) -> None:
    """`changed` has the revision that it was made from, and `parts` names what is new in it."""
    file_has = {name: fingerprint(part_of(seller.catalogue.file, name)) for name in parts}
    new = replace(changed, revision=changed.revision + 1, file_had=changed.file_had | file_has)
    try:
        async with seller.transaction() as work:
            stored = await edits.read(work.shared)
            if stored.revision != changed.revision:
                raise ValueError(_OVERTAKEN)
            await edits.save(work.shared, new)
            if new.products != stored.products:
                await edits.save_rate_card(work.shared, card)
    except DocumentChanged:
        raise ValueError(_OVERTAKEN) from None
    await seller.catalogue.refresh()


async def _unchanged_since(seller: Seller, revision: str | None) -> Edits:
    catalogue, saved = await seller.catalogue.refresh()
    if revision is not None and revision != _revision_of(catalogue):
        raise ValueError(_OVERTAKEN)
    return saved


def _revision_of(catalogue: Catalogue) -> str:
    return fingerprint([catalogue.publisher.written(), catalogue.version])
