"""The creatives of all buyers that wait for review, oldest first."""

from msgspec import Struct, convert

from adcp_http import Documents, Page

_QUEUE = "creatives_waiting"
_ALL = "all"


class Entry(Struct):
    review_id: str
    buyer: str
    key: str
    """Where the creative is, among the buyer's documents."""
    since: str
    told: bool = False
    """Whether a notice has told the publisher of it."""


async def put(shared: Documents, entry: Entry) -> None:
    await shared.put(
        _QUEUE,
        entry.review_id,
        entry,
        index={"buyer": entry.buyer},
        listing={"scopes": [_ALL], "facets": {"told": entry.told}, "sort": {"since": entry.since}},
    )


async def remove(shared: Documents, review_id: str) -> None:
    await shared.delete(_QUEUE, review_id)


async def read(shared: Documents, review_id: str) -> Entry | None:
    stored = await shared.get(_QUEUE, review_id)
    return convert(stored, Entry) if stored else None


async def page(
    shared: Documents, *, limit: int, cursor: str | None = None, told: bool | None = None
) -> Page[Entry]:
    where = None if told is None else {"told": told}
    found = await shared.search(_QUEUE, _ALL, sort="since", where=where, limit=limit, cursor=cursor)
    return Page(convert(found.items, list[Entry]), found.cursor, found.total_count)


async def forget(shared: Documents, buyer: str) -> None:
    """Removes all of one buyer's entries, when its creatives are erased."""
    async for review_id, _ in shared.items(_QUEUE, where={"buyer": buyer}):
        await remove(shared, review_id)
