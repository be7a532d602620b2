"""Creative formats: how they are described, and whether a creative fits one."""

from collections.abc import Iterator

from adcp_http import Json
from adcp_http.seller.catalogue.file import Format

_KINDS = {"image": "image", "video": "video_hosted", "audio": "audio_hosted"}
_ASSET_TYPES = {kind: asset_type for asset_type, kind in _KINDS.items()}
_DURATION_SLACK_MS = 1000


def listing(entry: Format, agent_url: str) -> Json:
    """The format as `list_creative_formats` gives it."""
    if entry.seconds:
        limits = {"min_duration_ms": entry.seconds * 1000, "max_duration_ms": entry.seconds * 1000}
        renders = {}
    else:
        size = {"width": entry.width or 0, "height": entry.height or 0}
        limits = {f"{bound}_{side}": size[side] for bound in ("min", "max") for side in size}
        renders = {"renders": [{"role": "primary", "dimensions": size}]}
    main = {"asset_id": entry.kind, "asset_type": entry.kind, "requirements": limits}
    link = {"asset_id": "click_url", "asset_type": "url"}
    return {
        "format_id": {"agent_url": agent_url, "id": entry.id},
        "name": entry.name,
        "assets": [
            {"item_type": "individual", **main, "required": True},
            {"item_type": "individual", **link, "required": False},
        ],
        **renders,
    }


def option(entry: Format, agent_url: str) -> Json:
    """The format as one of a product's `format_options`."""
    size = {"width": entry.width, "height": entry.height}
    return {
        "format_option_id": entry.id,
        "format_kind": _KINDS[entry.kind],
        "display_name": entry.name,
        "params": {"duration_ms_exact": entry.seconds * 1000} if entry.seconds else size,
        "v1_format_ref": [{"agent_url": agent_url, "id": entry.id}],
    }


def passes(listed: Json, request: Json) -> bool:
    """Whether a format passes the filters of `list_creative_formats`."""
    id, size = listed["format_id"]["id"], listed.get("renders", [{}])[0].get("dimensions", {})
    asset_types = {asset.get("asset_type") for asset in listed.get("assets", ())}
    return (
        any(each["id"] == id for each in request.get("format_ids", [{"id": id}]))
        and request.get("name_search", "").casefold() in listed["name"].casefold()
        and asset_types.issuperset(request.get("asset_types", ()))
        and all(_within(size.get(side), side, request) for side in ("width", "height"))
        and not request.get("is_responsive")
    )


def _within(length: int | None, side: str, request: Json) -> bool:
    least, most = request.get(f"min_{side}"), request.get(f"max_{side}")
    if least is None and most is None:
        return True
    return length is not None and (least or 0) <= length <= (length if most is None else most)


def named_by(selector: Json, options: list[Json]) -> Iterator[Json]:
    """The options that a creative names, by `format_id`, `format_option_ref` or `format_kind`."""
    for each in options:
        if "format_id" in selector:
            ids = [ref["id"] for ref in each.get("v1_format_ref", ())]
            if selector["format_id"]["id"] in ids:
                yield each
        elif "format_option_ref" in selector:
            if selector["format_option_ref"]["format_option_id"] == each.get("format_option_id"):
                yield each
        elif selector["format_kind"] == each["format_kind"]:
            yield each


def fitting(creative: Json, options: list[Json]) -> Json | None:
    """The first option that the creative both names and has the right asset for."""
    return next((each for each in named_by(creative, options) if _has_asset(creative, each)), None)


def why_unfit(creative: Json, options: list[Json]) -> str:
    if named := list(named_by(creative, options))[:5]:
        needs = (f"{each['format_kind']} with {each['params']}" for each in named)
        return f"The creative has no asset that fits its format: {' or '.join(needs)}"
    ids = [each.get("format_option_id") or each["format_kind"] for each in options[:20]]
    return f"The creative's format is not one of these: {', '.join(ids)}"


def _has_asset(creative: Json, option: Json) -> bool:
    asset_type, params = _ASSET_TYPES.get(option["format_kind"]), option["params"]
    for asset in creative["assets"].values():
        if isinstance(asset, dict) and asset.get("asset_type") == asset_type:
            sized = all(asset.get(s) == params[s] for s in ("width", "height") if s in params)
            exact = params.get("duration_ms_exact")
            timed = not exact or abs(asset.get("duration_ms", exact) - exact) <= _DURATION_SLACK_MS
            if sized and timed:
                return True
    return asset_type is None
