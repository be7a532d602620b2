"""Copies a whole store into another, to move it or to back it up.

Of the two ends of a move, at most one is ever in service. Each step is a mark in an identity:

    source      target
    draining    incomplete    calls that are running may end, and no new one begins
    moving      incomplete    the source is fenced; the records are copied, and then compared
    moved       incomplete    there is no way back
    moved       (no mark)

Until the source has moved, a failure puts it back in service.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

from msgspec.structs import replace

from adcp_http.store.base import Delete, Identity, Mark, State, Store, StoreUnavailable
from adcp_http.store.identity import IDENTITY, new_id, out_of_service
from adcp_http.store.maintenance import PATIENCE_SECONDS, Entry, Maintenance, putting
from adcp_http.timestamps import in_seconds

Stage = Literal["waiting", "copying", "checking"]
CopyProgress = Callable[[Stage, int, int | None], None]
"""Is given the stage, how many records it has done, and about how many there are."""

_LOOK_SECONDS = 0.05


class Activity(NamedTuple):
    """The prefixes of the keys that show work under way."""

    starting: tuple[str, ...] = ()
    """Work begins by taking such a key, so a store that is draining refuses that."""
    running: tuple[str, ...] = ()


@dataclass(frozen=True)
class StoreCopy:
    source: str
    target: str
    backup: bool
    records: int
    """0 if an earlier run had copied and checked them all."""
    cut_short: bool
    """Whether calls were still running when the source stopped."""
    seconds: float


class Copier:
    def __init__(self, source: Store, target: Store, progress: CopyProgress | None) -> None:
        self._source, self._target = Maintenance(source), Maintenance(target)
        self._progress = progress or (lambda *_: None)
        self._id = new_id()
        self._began = time.monotonic()

    async def aclose(self) -> None:
        await self._source.close()
        await self._target.close()

    async def back_up(self, starting: Callable[[], Awaitable[None]]) -> StoreCopy:
        source = await self._source_identity()
        if source.mark:
            raise self._source.refusal(out_of_service(source.mark))
        await self._claim_target(source)
        await starting()
        mark = self._mark("backup", self._source)
        async with self._source.snapshot():
            # After the snapshot began, so that it names every key that those records need.
            source = await self._source.identity() or source
            records = await self._copy_and_check()
        await _fence(self._target, mark)
        await self._target.set_identity(replace(source, has_data=True, mark=mark))
        return self._result(records, backup=True)

    async def move(
        self, starting: Callable[[], Awaitable[None]], activity: Activity, wait_seconds: float
    ) -> StoreCopy:
        source = await self._source_identity()
        if source.mark and source.mark.state == "moved":
            await self._finish_earlier_move(source, source.mark)
            return self._result(0)
        if source.mark and source.mark.state == "incomplete":
            raise self._source.refusal(out_of_service(source.mark))
        await self._claim_target(source)
        if source.mark and source.mark.state == "backup":  # Its copy is one too, and both stay.
            records = await self._copy_and_check()
            await _fence(self._target, source.mark)
            await self._target.set_identity(source)
            return self._result(records, backup=True)
        await starting()
        try:
            is_idle = await self._stop_source(source, activity, wait_seconds)
            records = await self._copy_and_check()
            await self._mark_target_incomplete(source, checked=True)  # It makes them durable.
            moved = self._mark("moved", self._target)
            await _fence(self._source, moved)
            source = await self._mark_source(moved)
        except BaseException:
            with suppress(StoreUnavailable):
                await self._call_off()
            raise
        await self._target.set_identity(replace(source, has_data=True, mark=None))
        return self._result(records, cut_short=not is_idle)

    async def _source_identity(self) -> Identity:
        self._source.require_file()
        identity = await self._source.identity()
        if not (identity and identity.mark) and not await self._source.has_records():
            raise ValueError(f"{self._source.name} is empty: check its URL and namespace")
        return identity or Identity(new_id(), has_data=True)  # The first release wrote none.

    async def _claim_target(self, source: Identity) -> None:
        target = self._target
        found = await target.identity()
        mark = found.mark if found else None
        if mark and mark.state == "incomplete":
            # One that was checked may be the only way forward for a store that has moved.
            is_free = not mark.checked or mark.other == self._source.name
        elif found:
            is_free = not (found.has_data or mark or found.id == source.id)
        else:
            is_free = not await target.has_records()
        if not is_free:
            raise ValueError(
                f"{target.name} already holds data, which a copy never overwrites. Name a new file"
                " or database, or add ?namespace=NAME"
            )
        await self._mark_target_incomplete(source)
        await target.run(lambda connection: connection.unfence())
        await target.run(lambda connection: connection.await_commits())
        async for page in target.pages():
            await target.write([[Delete(key) for key, _, _ in page]])

    async def _mark_target_incomplete(self, source: Identity, *, checked: bool = False) -> None:
        mark = replace(self._mark("incomplete", self._source), checked=checked)
        await self._target.set_identity(replace(source, has_data=True, mark=mark))

    async def _stop_source(self, source: Identity, activity: Activity, seconds: float) -> bool:
        """Says whether it found a moment at which no work was under way."""
        draining = replace(self._mark("draining", self._target), closed=activity.starting)
        found = await self._source.identity() or source
        if found.mark and found.mark.state == "moved":
            raise self._source.changed()
        await self._source.set_identity(replace(found, mark=draining))
        give_up_at = time.monotonic() + seconds
        while True:
            await self._source.run(lambda connection: connection.unfence())
            while await self._is_busy(activity) and time.monotonic() < give_up_at:
                self._progress("waiting", 0, None)
                await asyncio.sleep(_LOOK_SECONDS)
            moving = self._mark("moving", self._target)
            await self._mark_source(moving)
            await _fence(self._source, moving)
            # A worker that had not yet seen the mark may have slipped a call in.
            if (is_idle := not await self._is_busy(activity)) or time.monotonic() >= give_up_at:
                return is_idle
            await self._mark_source(draining)

    async def _is_busy(self, activity: Activity) -> bool:
        for prefix in activity.running:
            if await self._source.has_key_under(prefix):
                return True
        return False

    async def _mark_source(self, mark: Mark) -> Identity:
        found = await self._source.identity()
        if not (found and found.mark and found.mark.copy == self._id):
            raise self._source.changed()
        await self._source.set_identity(replace(found, mark=mark))
        return found

    async def _call_off(self) -> None:
        await self._source.close()  # It may have been left in the middle of a request.
        found = await self._source.identity()
        mark = found.mark if found else None
        if mark is None or (mark.copy == self._id and mark.state != "moved"):
            await put_in_service(self._source, found)

    async def _finish_earlier_move(self, source: Identity, moved: Mark) -> None:
        target = self._target
        found = None if target.file and not target.file.exists() else await target.identity()
        if (
            found
            and found.mark
            and (found.mark.state, found.mark.copy) == ("incomplete", moved.copy)
        ):
            await target.set_identity(replace(source, has_data=True, mark=None))
        elif not (found and found.id == source.id and found.mark is None):
            raise ValueError(
                f"{self._source.name} moved to {moved.other} at {moved.since}, and lacks all that"
                " has happened since: copy that store instead"
            )

    async def _copy_and_check(self) -> int:
        total = await self._source.run(lambda connection: connection.count())
        copied = await self._each_page("copying", self._write, total)
        return await self._each_page("checking", self._compare, copied)

    async def _each_page(
        self, stage: Stage, handle: Callable[[list[Entry]], Awaitable[None]], total: int | None
    ) -> int:
        done = 0
        self._progress(stage, done, total)
        async for page in self._source.pages():
            await handle(page)
            done += len(page)
            self._progress(stage, done, total)
        return done

    async def _write(self, page: list[Entry]) -> None:
        await self._target.write([[putting(*entry) for entry in page]])

    async def _compare(self, page: list[Entry]) -> None:
        found = await self._target.look_up([key for key, _, _ in page])
        copies = {key: (value, expires) for key, value, expires in found}
        for key, value, expires in page:
            if not _is_same(value, expires, copies.get(key)):
                raise self._target.refusal(
                    f"its record {key} is not as in {self._source.name}. Stop whatever else writes"
                    " to either store, and try again"
                )

    def _mark(self, state: State, other: Maintenance) -> Mark:
        return Mark(state, other.name, in_seconds(), self._id)

    def _result(self, records: int, *, backup: bool = False, cut_short: bool = False) -> StoreCopy:
        seconds = round(time.monotonic() - self._began, 1)
        return StoreCopy(self._source.name, self._target.name, backup, records, cut_short, seconds)


def _is_same(value: bytes, expires: float | None, copy: tuple[bytes, float | None] | None) -> bool:
    """An expiry is known only to within the time that a round trip may take."""
    if copy is None:
        return expires is not None and expires < time.monotonic() + PATIENCE_SECONDS
    if expires is None or copy[1] is None:
        return copy == (value, expires)
    return copy[0] == value and abs(copy[1] - expires) < 2 * PATIENCE_SECONDS


async def _fence(store: Maintenance, mark: Mark) -> None:
    await store.run(lambda connection: connection.fence(IDENTITY, str(out_of_service(mark))))


async def put_in_service(store: Maintenance, identity: Identity | None) -> None:
    if identity and identity.mark:
        await store.set_identity(replace(identity, mark=None))
    await store.run(lambda connection: connection.unfence())


async def reopen(store: Store, *, accept_loss: bool) -> Mark | None:
    """Puts a store back in service, and returns what had kept it out."""
    raw = Maintenance(store)
    raw.require_file()
    try:
        identity = await raw.identity()
        mark = identity.mark if identity else None
        if mark and mark.state == "incomplete":
            raise raw.refusal(out_of_service(mark))
        if mark and mark.state in ("moved", "backup") and not accept_loss:
            raise WouldLoseBookings(
                f"{raw.name} knows nothing that happened in {mark.other} after {mark.since}. Orders"
                " made since then would be missing, and a buyer who retries one would book it"
                " again. Tasks approved since then would be open, buyers and keys revoked would"
                f" work, and buyers erased would be back. Stop every worker of {mark.other} first,"
                " and compare your ad server's orders with this store's"
            )
        await put_in_service(raw, identity)
        return mark
    finally:
        await raw.close()


class WouldLoseBookings(ValueError):
    """The store is older than another, so serving from it must be asked for in so many words."""
