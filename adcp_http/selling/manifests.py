"""Whether a creative's assets fill the slots of one of AdCP's canonical formats."""

from collections.abc import Iterator, Sequence

from adcp_http.core.context import Context
from adcp_http.core.errors import AdcpError
from adcp_http.core.protocol import schemas
from adcp_http.json import Json


def canonical_slots(format_kind: str, ctx: Context) -> list[Json]:
    """The slots that a kind of format has unless a product declares others. Do not change them."""
    kinds = schemas.load(ctx.adcp_version, "core/canonical-format-kind.json")["enum"]
    if format_kind not in (kinds := [each for each in kinds if each != "custom"]):
        message = f"The canonical formats of AdCP {ctx.adcp_version} are: {', '.join(kinds)}"
        raise AdcpError("INVALID_REQUEST", message, field="targets")
    schema = schemas.load(ctx.adcp_version, f"formats/canonical/{format_kind}.json")
    slots: list[Json] = schema["properties"].get("slots", {}).get("default", [])
    return slots


def slot_violations(assets: Json, slots: Sequence[Json]) -> list[Json]:
    """As `validate_input` gives them: for missing slots, types, counts and lengths of text."""
    return [
        {"rule": rule, "field": f"assets.{id}", "expected": expected, "predicted": found}
        for slot in slots
        for id in [slot["asset_group_id"]]
        for rule, expected, found in _broken(slot, assets.get(id, []))
    ]


def _broken(slot: Json, held: Json | list[Json]) -> Iterator[tuple[str, object, object]]:
    assets = held if isinstance(held, list) else [held]
    if not assets:
        if slot.get("required"):
            yield "required_slot", slot["asset_type"], None
        return
    # The schemas check an asset's shape only where its slot has a well-formed id.
    types = [each.get("asset_type") if isinstance(each, dict) else None for each in assets]
    if others := [each for each in types if each != slot["asset_type"]]:
        yield "asset_type", slot["asset_type"], others[0]
        return
    if len(assets) < slot.get("min", 0):
        yield "min_count", slot["min"], len(assets)
    if len(assets) > slot.get("max", len(assets)):
        yield "max_count", slot["max"], len(assets)
    longest = max(len(str(each.get("content", ""))) for each in assets)
    if longest > slot.get("max_chars", longest):
        yield "max_chars", slot["max_chars"], longest
