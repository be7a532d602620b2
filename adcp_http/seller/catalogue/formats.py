"""Creative formats: how they are described, and whether a creative fits one."""

from collections.abc import Iterator

from adcp_http import Json
from adcp_http.seller.catalogue.file import Format

_KINDS = {
    "image": "image",
    "video": "video_hosted",
    "audio": "audio_hosted",
    "html5": "html5",
    "native": "native_in_feed",
    "vast": "video_vast",
    "tag": "display_tag",
}

_ENDS = ("min", "max")
_LINK = ("click_url", "url", False)
_LANDING_PAGE = ("landing_page_url", "url", False)
_BACKUP = ("backup_image", "image", False)
# For each of AdCP's kinds of format: its assets' ids and types, and whether each is required.
SLOTS = {
    "image": [("image", "image", True), _LINK],
    "video_hosted": [("video", "video", True), _LINK],
    "audio_hosted": [("audio", "audio", True), _LINK],
    "html5": [("html5_bundle", "zip", True), _BACKUP, _LANDING_PAGE],
    "video_vast": [("vast_tag", "vast", True), _LANDING_PAGE],
    "display_tag": [("tag_url", "url", True), _BACKUP],
    "native_in_feed": [
        ("title", "text", True),
        ("advertiser_name", "text", True),
        ("landing_page_url", "url", True),
        ("body_text", "text", False),
        ("main_image", "image", False),
        ("icon", "image", False),
        ("cta", "text", False),
    ],
}


def listing(entry: Format, agent_url: str) -> Json:
    """The format as `list_creative_formats` gives it."""
    size = {"width": entry.width, "height": entry.height}
    assets = []
    for id, type, required in SLOTS[_KINDS[entry.kind]]:
        asset: Json = {"asset_id": id, "asset_type": type, "required": required}
        if entry.seconds and type in ("video", "audio"):
            asset["requirements"] = {f"{end}_duration_ms": entry.seconds * 1000 for end in _ENDS}
        elif entry.width and type == "image" and id != "icon":
            asset["requirements"] = {f"{end}_{side}": size[side] for end in _ENDS for side in size}
        assets.append({"item_type": "individual", **asset})
    listed = {"format_id": {"agent_url": agent_url, "id": entry.id}, "name": entry.name}
    if entry.width and entry.kind != "native":
        return listed | {"assets": assets, "renders": [{"role": "primary", "dimensions": size}]}
    return listed | {"assets": assets}


def without_zip(listed: Json) -> Json:
    """AdCP 3.0 has no zip asset, so there an HTML5 creative is its markup."""
    if "assets" not in listed:
        return listed
    markup = {"asset_type": "html"}
    assets = [a | markup if a.get("asset_type") == "zip" else a for a in listed["assets"]]
    return listed | {"assets": assets}


def option(entry: Format, agent_url: str) -> Json:
    """The format as one of a product's `format_options`."""
    params: Json = {"width": entry.width, "height": entry.height}
    if entry.seconds:
        params = {"duration_ms_exact": entry.seconds * 1000}
    elif entry.kind == "native":
        params = {"main_image_sizes": [params]} if entry.width else {}
    return {
        "format_option_id": entry.id,
        "format_kind": _KINDS[entry.kind],
        "display_name": entry.name,
        "params": params,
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
