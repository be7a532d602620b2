"""Whether a buyer's targeting leaves a product anywhere to run."""

from adcp_http import Json

EVERYWHERE = "*"


def reaches(overlay: Json, country: str) -> bool:
    """Countries and regions must both hold, so each list narrows the other."""
    lists = [overlay[name] for name in ("geo_countries", "geo_regions") if overlay.get(name)]
    allowed = [{place[:2] for place in places} for places in lists]
    if country != EVERYWHERE:
        allowed.append({country})
    excluded = overlay.get("geo_countries_exclude") or ()
    return not allowed or bool(set.intersection(*allowed).difference(excluded))
