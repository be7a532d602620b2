"""A package's targeting: how a request changes it, and what it may not say."""

from zoneinfo import ZoneInfo

from adcp_http import AdcpError, Json
from adcp_http.seller.catalogue.matching import EVERYWHERE, check_targeting, reached
from adcp_http.seller.media_buys.buys import Package
from adcp_http.seller.media_buys.placing import without_tokens

_OPPOSED = ("geo_countries", "geo_regions", "device_type")


def apply(package: Package, asked: Json, field: str, release: str) -> None:
    """From AdCP 3.2 an update patches by dimension. Before, it replaces the whole."""
    check_targeting(asked, f"{field}.")
    field += ".targeting_overlay"
    _check_places(asked, field)
    _check_dayparts(asked.get("daypart_targets") or [], f"{field}.daypart_targets")
    kept = package.given.get("targeting_overlay", {}) if release >= "3.2" else {}
    overlay = {name: value for name, value in (kept | asked).items() if value is not None}
    _check_agrees_with_itself(overlay, field)
    countries = package.terms.countries
    if not reached(overlay, countries or [EVERYWHERE]):
        where = f": the product runs only in {', '.join(countries)}" if countries else ""
        raise AdcpError("INVALID_REQUEST", f"That targeting leaves no place{where}", field=field)
    package.given["targeting_overlay"] = without_tokens(overlay)


def _check_places(asked: Json, field: str) -> None:
    for name, codes in asked.items():
        if name.startswith("geo_") and codes:
            import pycountry

            for number, code in enumerate(codes):
                if name.startswith("geo_countries"):
                    known, what = pycountry.countries.get(alpha_2=code), "country of ISO 3166-1"
                else:
                    known, what = pycountry.subdivisions.get(code=code), "region of ISO 3166-2"  # type: ignore[no-untyped-call]
                if not known:
                    message = f"{code} is not a {what}" + (": write GB" if code == "UK" else "")
                    raise AdcpError("INVALID_REQUEST", message, field=f"{field}.{name}[{number}]")


def _check_dayparts(dayparts: list[Json], field: str) -> None:
    for number, part in enumerate(dayparts):
        if part["end_hour"] <= part["start_hour"]:
            message = "end_hour must be after start_hour: give a night as two entries"
            raise AdcpError("INVALID_REQUEST", message, field=f"{field}[{number}].end_hour")
        try:
            if part.get("timezone", "inventory_local") != "inventory_local":
                ZoneInfo(part["timezone"])
        except (KeyError, ValueError, TypeError, OSError):
            message, at = "There is no such time zone", f"{field}[{number}].timezone"
            raise AdcpError("INVALID_REQUEST", message, field=at) from None


def _check_agrees_with_itself(overlay: Json, field: str) -> None:
    for name in _OPPOSED:
        if both := {*overlay.get(name, ())} & {*overlay.get(f"{name}_exclude", ())}:
            message = f"{min(both)} is in both {name} and {name}_exclude: take it out of one"
            raise AdcpError("INVALID_REQUEST", message, field=f"{field}.{name}_exclude")
    excluded = set(overlay.get("geo_countries_exclude", ()))
    for region in overlay.get("geo_regions", ()):
        if region[:2] in excluded:
            message = f"{region} is in geo_regions, but {region[:2]} is in geo_countries_exclude"
            raise AdcpError("INVALID_REQUEST", message, field=f"{field}.geo_regions")
