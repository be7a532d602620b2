"""Creative formats: how they are described, told apart and found."""

from collections.abc import Iterator, Mapping
from functools import lru_cache

from adcp_http import Json, canonical_url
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


_canonical = lru_cache(8)(canonical_url)  # Every product names the same agent.
_SIZE = ("width", "height", "duration_ms", "pixel_ratio")
_STANDARD_SIZES = {
    (120, 60), (120, 600), (160, 600), (180, 150), (300, 50), (300, 250), (300, 600), (300, 1050),
    (320, 50), (320, 100), (320, 480), (336, 280), (468, 60), (728, 90), (970, 90), (970, 250),
}  # fmt: skip
_STANDARD_SECONDS = (6, 15, 30, 60)
# A catalogue cannot promise these, so no format passes a filter that asks for one.
_NEVER_MET = (
    "wcag_level", "disclosure_positions", "disclosure_persistence", "input_format_ids",
    "output_format_ids",
)  # fmt: skip


def identity(format_id: Json) -> tuple[object, ...]:
    """Equal for two ids of one format."""
    sizes = (format_id.get(name) for name in _SIZE)
    return _canonical(format_id["agent_url"]), format_id["id"], *sizes


def size_of(option: Json) -> Json:
    """As a `format_id` may give it."""
    params = option.get("params", {})
    if "duration_ms_exact" in params:
        return {"duration_ms": params["duration_ms_exact"]}
    return {side: params[side] for side in ("width", "height") if side in params}


def is_standard(option: Json) -> bool:
    """Whether it has one of the usual IAB sizes or lengths, or is native."""
    size = size_of(option)
    return (
        (size.get("width"), size.get("height")) in _STANDARD_SIZES
        or size.get("duration_ms", 0) / 1000 in _STANDARD_SECONDS
        or option["format_kind"] == "native_in_feed"
    )


def passing(listings: list[Json], options: Mapping[str, Json], request: Json) -> list[Json]:
    """Those that pass the filters of `list_creative_formats`."""
    named = {identity(each) for each in request.get("format_ids", ())}

    def is_wanted(ref: Json) -> bool:
        sized = ref | size_of(options.get(ref["id"], {}))
        return not named or identity(ref) in named or identity(sized) in named

    return [each for each in listings if is_wanted(each["format_id"]) and _passes(each, request)]


def _passes(listed: Json, request: Json) -> bool:
    size = listed.get("renders", [{}])[0].get("dimensions", {})
    slots = {asset.get("asset_id"): asset.get("asset_type") for asset in listed.get("assets", ())}
    # AdCP has buyers look for third-party tags by these two.
    asset_types = {*slots.values(), *(("html", "javascript") if "tag_url" in slots else ())}
    is_responsive = "title" in slots and not size
    return (
        request.get("name_search", "").casefold() in listed["name"].casefold()
        and asset_types.issuperset(request.get("asset_types", ()))
        and all(_within(size.get(side), side, request) for side in ("width", "height"))
        and request.get("is_responsive", is_responsive) == is_responsive
        and not any(map(request.get, _NEVER_MET))
    )


def _within(length: int | None, side: str, request: Json) -> bool:
    least, most = request.get(f"min_{side}"), request.get(f"max_{side}")
    if least is None and most is None:
        return True
    return length is not None and (least or 0) <= length <= (length if most is None else most)


def is_named(format_id: Json, options: list[Json]) -> bool:
    """Whether it is the id of one of the options, of the same agent and in the same size."""
    refs = ((ref, size_of(each)) for each in options for ref in each.get("v1_format_ref", ()))
    return any(identity(format_id) in (identity(ref), identity(ref | size)) for ref, size in refs)


def is_of_publisher(option_ref: Json, domain: str) -> bool:
    """Whether a `format_option_ref` is not about another publisher's format of the same id."""
    return bool(option_ref.get("publisher_domain", domain) == domain)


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
