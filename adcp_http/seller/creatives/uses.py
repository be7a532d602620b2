"""The packages that each creative is assigned to, and since when."""

from collections.abc import Iterable
from functools import partial

from msgspec import Struct, convert

from adcp_http import Documents
from adcp_http.seller import allowance, clock
from adcp_http.seller.allowance import Allowance, read_all

Uses = dict[str, str]
"""By package id, in its order: when the creative was assigned."""

_ROWS = "creative_uses"
_SUMMARIES = "creative_last_assigned"
"""A creative's `Uses` while they are few. After that, the package that it last joined or left.

Either way it changes with them, so whoever has read it commits only if they are as they were.
"""
_MOST_IN_A_SUMMARY = 50
_MOST_AT_ONE_GO = 15_000
_MOST_ASKED_SINGLY = 500


class _Row(Struct, array_like=True):
    package_id: str
    since: str


async def read(
    store: Documents, keys: Iterable[str], within: Allowance | None = None
) -> dict[str, Uses]:
    summaries = await _summaries(store, keys)
    found = {key: each or {} for key, each in summaries.items() if not isinstance(each, str)}
    if within:
        within.spend(allowance.ASSIGNMENT_READ * sum(map(len, found.values())))
    if not (others := [key for key in summaries if key not in found]):
        return found
    if len(others) > _MOST_ASKED_SINGLY and (every := await _all_rows(store, within)) is not None:
        return found | {key: every.get(key, {}) for key in others}
    return found | await read_all(partial(_rows_of, store, within), others)


async def change(store: Documents, package_id: str, keys: dict[str, bool]) -> None:
    """For each creative, whether the package now has it."""
    now = clock.now()
    for key, summary in (await _summaries(store, keys)).items():
        if summary is None and not keys[key]:
            continue
        uses = None if isinstance(summary, str) else summary or {}
        if keys[key]:
            row = _Row(package_id, now)
            await store.put(_ROWS, f"{package_id} {key}", row, index={"creative": key})
        else:
            await store.delete(_ROWS, f"{package_id} {key}")
        if uses is None or len(uses) >= _MOST_IN_A_SUMMARY:
            await store.put(_SUMMARIES, key, package_id)
            continue
        uses.pop(package_id, None)
        added = {package_id: now} if keys[key] else {}
        await store.put(_SUMMARIES, key, dict(sorted((uses | added).items())))


async def _summaries(store: Documents, keys: Iterable[str]) -> dict[str, Uses | str | None]:
    wanted = list(keys)
    return dict(zip(wanted, await store.get_many(_SUMMARIES, wanted), strict=True))


async def _rows_of(store: Documents, within: Allowance | None, key: str) -> Uses:
    stored = []
    if within:
        within.spend(allowance.ASSIGNMENTS_LISTED)
    async for each in store.each(_ROWS, where={"creative": key}):
        if within:
            within.spend(allowance.ASSIGNMENT_READ)
        stored.append(each)
    return {each.package_id: each.since for each in convert(stored, list[_Row])}


async def _all_rows(store: Documents, within: Allowance | None) -> dict[str, Uses] | None:
    """For very many creatives this costs less than asking about each. None if it is too much."""
    found: dict[str, Uses] = {}
    count = 0
    async for id, stored in store.items(_ROWS):
        if (count := count + 1) > _MOST_AT_ONE_GO:
            return None
        if within:
            within.spend(allowance.ASSIGNMENT_READ)
        row = convert(stored, _Row)
        found.setdefault(id.removeprefix(f"{row.package_id} "), {})[row.package_id] = row.since
    return found
