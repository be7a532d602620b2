"""A creative's content, which is what the publisher approves or rejects."""

from adcp_http import Documents, Json
from adcp_http.seller import fingerprints
from adcp_http.seller.creatives import library
from adcp_http.seller.creatives.fit import assets_of

_REJECTED = ("creative_rejections", "media")
# Provenance is among them because it holds the labels that a visitor is shown.
_SEEN = ("assets", "provenance")
_NOT_MEDIA = ("text", "url", "pixel_tracker", "vast_tracker", "daast_tracker")


def digest(*values: object) -> str:
    return fingerprints.fingerprint(values)


def fingerprint(fields: Json) -> str:
    """Changes with anything that a visitor would see or be sent to, and not with name or tags."""
    format = fields.get("format_id", {}).get("id") or fields.get("format_kind")
    return digest(format, *map(fields.get, _SEEN))


def media_of(fields: Json) -> set[str]:
    """Stands for each image, film or tag, in whatever slot and beside whatever link it comes."""
    assets = [asset for _, asset in assets_of(fields)]
    media = [each for each in assets if each.get("asset_type") not in _NOT_MEDIA]
    tags = [
        a for id, a in assets_of(fields) if id == "tag_url" or a.get("url_type") == "ad_request"
    ]
    return {digest(a.get("url") or a.get("content") or a) for a in media + tags or assets}


async def rejected_media(store: Documents) -> set[str]:
    """What the publisher has rejected of one buyer's, in any account, and not approved since."""
    if (stored := await store.get(*_REJECTED)) is not None:
        return set(stored)
    # The first release kept no such list.
    media: set[str] = set()
    async for creative in library.with_status(store, "rejected"):
        media |= media_of(creative.given)
    await store.put(*_REJECTED, sorted(media), sandbox=False)
    return media


async def note_verdict(store: Documents, fields: Json, status: str) -> None:
    before, media = await rejected_media(store), media_of(fields)
    after = before - media if status == "approved" else before | media
    if after != before:
        await store.put(*_REJECTED, sorted(after), sandbox=False)
