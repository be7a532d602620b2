"""Whether a creative has the assets that a format needs."""

from collections.abc import Iterator
from typing import NamedTuple

from adcp_http import Json
from adcp_http.seller.catalogue.formats import SLOTS, is_named, is_of_publisher, named_by

_DURATION_SLACK_MS = 1000
_HOSTED = ("video", "audio")
# What may stand in for a slot's own type of asset: AdCP 3.0 has no zip, and a tag may be markup.
_STAND_INS = {"html5": ("html",), "display_tag": ("display_tag", "html", "javascript")}


class Fault(NamedTuple):
    """What a creative lacks."""

    rule: str
    slot: str
    needs: str

    def __str__(self) -> str:
        return f"{self.slot}{', ' if self.rule == 'required_slot' else ' with '}{self.needs}"


def assets_of(creative: Json) -> Iterator[tuple[str, Json]]:
    """Each asset with the id of its slot, which may hold several."""
    for id, held in creative["assets"].items():
        for asset in held if type(held) is list else (held,):
            if type(asset) is dict:
                yield id, asset


def fitting(creative: Json, options: list[Json]) -> Json | None:
    """The first option that the creative both names and has the right assets for."""
    return next((each for each in named_by(creative, options) if not fault(creative, each)), None)


def why_unfit(creative: Json, options: list[Json]) -> str:
    if named := list(named_by(creative, options))[:5]:
        faults = dict.fromkeys(str(fault(creative, each)) for each in named)
        return f"The creative does not fit its format: it needs {', or '.join(faults)}"
    return f"The creative's format is not one of these: {', '.join(names_of(options))}"


def names_of(options: list[Json]) -> list[str]:
    names = (each.get("format_option_id") or each["format_kind"] for each in options[:20])
    return list(dict.fromkeys(names))


def foreign_field(creative: Json, option: Json, domain: str) -> str | None:
    """The field, if any, by which it names somebody else's format of the option's id."""
    if "format_id" in creative and not is_named(creative["format_id"], [option]):
        return "format_id"
    if not is_of_publisher(creative.get("format_option_ref", {}), domain):
        return "format_option_ref"
    return None


def as_named_by_buyer(stored: Json) -> Json:
    """Without the `format_id` that the library adds, which is only the first format it fitted."""
    if "format_kind" in stored:
        return {name: value for name, value in stored.items() if name != "format_id"}
    return stored


def of_unknown_length(creative: Json, option: Json) -> tuple[str, Json] | None:
    """An asset that is played, in a format of a set length, and does not say how long it is."""
    if "duration_ms_exact" in option["params"]:
        played = {type for _, type, required in SLOTS.get(option["format_kind"], ()) if required}
        for id, asset in assets_of(creative):
            if asset.get("asset_type") in played and "duration_ms" not in asset:
                return id, asset
    return None


def missing_length(creative: Json, option: Json) -> Fault | None:
    """A VAST tag seldom states its length, and need not."""
    unknown = of_unknown_length(creative, option)
    if unknown and unknown[1]["asset_type"] != "vast":
        return Fault("duration", unknown[0][:100], "duration_ms")
    return None


def fault(creative: Json, option: Json) -> Fault | None:
    kind, params = option["format_kind"], option["params"]
    if kind == "native_in_feed":
        return _native_fault(dict(assets_of(creative)), params)
    if kind not in SLOTS:
        return None
    slot, type, _ = SLOTS[kind][0]
    types = (type, *_STAND_INS.get(kind, ()))
    mains = [
        asset
        for id, asset in assets_of(creative)
        if asset.get("asset_type") in types
        and (asset["asset_type"] != "url" or id == slot or asset.get("url_type") == "ad_request")
    ]
    if not mains:
        return Fault("required_slot", slot, f"an asset of type {' or '.join(types)}")
    if type in ("image", *_HOSTED) and not any(_is_sized(each, params) for each in mains):
        return Fault("dimensions", slot, _size(params))
    # Any of them may be the one that is played.
    exact = params.get("duration_ms_exact")
    if exact and any(abs(m.get("duration_ms", exact) - exact) > _DURATION_SLACK_MS for m in mains):
        return Fault("duration", slot, f"duration_ms {exact}")
    backup = creative["assets"].get("backup_image") if kind in _STAND_INS else None
    if isinstance(backup, dict) and not _is_sized(backup, params):
        return Fault("dimensions", "backup_image", _size(params))
    return None


def _native_fault(assets: Json, params: Json) -> Fault | None:
    for id, type, required in SLOTS["native_in_feed"]:
        if (required or id in assets) and assets.get(id, {}).get("asset_type") != type:
            return Fault("required_slot", id, f"an asset of type {type}")
    sizes, image = params.get("main_image_sizes"), assets.get("main_image")
    if sizes and image and not any(_is_sized(image, size) for size in sizes):
        return Fault("dimensions", "main_image", " or ".join(map(_size, sizes)))
    return None


def _is_sized(asset: Json, size: Json) -> bool:
    return all(asset.get(side) == size[side] for side in ("width", "height") if side in size)


def _size(size: Json) -> str:
    return " and ".join(f"{side} {size[side]}" for side in ("width", "height") if side in size)
