"""Which creatives are taken into the library, and which status they get there."""

from adcp_http import CREATIVE, AdcpError, Context, Documents, Json
from adcp_http.seller import clock, refusals
from adcp_http.seller.catalogue import formats
from adcp_http.seller.creatives import library
from adcp_http.seller.creatives.assignments import Batch
from adcp_http.seller.creatives.library import (
    Creative,
)

_CONTENT = (
    "creative_id", "name", "format_id", "format_kind", "format_option_ref", "assets", "tags",
    "provenance",
)  # fmt: skip


async def submit(
    ctx: Context, given: Json, options: list[Json], batch: Batch
) -> tuple[str, Creative]:
    """Adds or replaces a creative that fits one of the formats. Returns the action, and it."""
    content = _content_of(given)
    _require_small(content)
    option = formats.fitting(given, options)
    if option is None:
        raise AdcpError("CREATIVE_REJECTED", formats.why_unfit(given, options), field="creatives")
    if "v1_format_ref" in option:
        content.setdefault("format_id", option["v1_format_ref"][0])
    old = await batch.creative(library.key_of(ctx, given["creative_id"]))
    if old and content == _content_of(old.to_json()):
        return "unchanged", old
    creative = Creative.new(content, ctx)
    if old:
        creative.created_date = old.created_date
        # What the publisher has turned down goes back to the publisher.
        if old.status in ("rejected", "suspended", "pending_review"):
            creative.status = "pending_review"
    batch.put(creative)
    return "updated" if old else "created", creative


async def decide(store: Documents, key: str, status: str, reason: str | None) -> Json:
    """Gives a creative the publisher's verdict. Returns its two states."""
    creative = await library.read(store, key)
    if creative is None:
        raise AdcpError("CREATIVE_NOT_FOUND", "There is no such creative")
    states = CREATIVE.move({"status": creative.status}, status)
    if creative.status != status:
        creative.status, creative.rejection_reason = status, reason or None
        creative.updated_date = clock.now()
        await save(store, creative)
    return states


async def save(store: Documents, creative: Creative) -> None:
    """The publisher's word reaches every buy, however many there are."""
    batch = Batch(store)
    batch.put(creative)
    await batch.store_creatives()
    await batch.save_buys()


def _require_small(content: Json) -> None:
    refusals.require_at_most(refusals.CREATIVE_BYTES, content, "A creative", field="creatives")
    for limit, count, what in (
        (refusals.MOST_CREATIVE_VALUES, refusals.count_values(content), "JSON values"),
        (refusals.LONGEST_CREATIVE_ID, len(content["creative_id"]), "characters in its id"),
    ):
        refusals.require_few(limit, count, what, field="creatives", of="A creative")


def _content_of(fields: Json) -> Json:
    return {name: fields[name] for name in _CONTENT if name in fields}
