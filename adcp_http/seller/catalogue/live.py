"""The catalogue that is in force: the file, with what the store has saved over it."""

import asyncio
import logging
import time
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from weakref import WeakKeyDictionary

from adcp_http import AdcpServer, ConfigError, Json, StoreUnavailable
from adcp_http.seller import terms
from adcp_http.seller.catalogue import edits
from adcp_http.seller.catalogue.edits import Edits
from adcp_http.seller.catalogue.file import CatalogueFile, read_catalogue
from adcp_http.seller.catalogue.products import Catalogue
from adcp_http.seller.terms import BuyerTerms

log = logging.getLogger(__name__)

STALE_SECONDS = 0.25
"""For how long a worker goes by what it last read from the store."""

_PATIENCE_SECONDS = 2
_RETRY_SECONDS = 5


@dataclass
class _Known:
    """What a worker last read from one store, and made of it."""

    catalogue: Catalogue
    built_from: tuple[CatalogueFile, Edits]
    was_read: bool = False
    due: float = 0
    agreed: dict[str, BuyerTerms] = field(default_factory=dict)
    reading: asyncio.Task[None] | None = None


class LiveCatalogue:
    def __init__(self, path: Path, server: AdcpServer) -> None:
        self.path = path.absolute()
        self._server = server
        self._stamp = _stamp_of(self.path)
        self.file = read_catalogue(path)
        """As it was when it was last right."""
        self.problem: str | None = None
        """Why the file on disk is not in force."""
        self.latest = Catalogue(self.file)
        """What `current` last gave, for code that cannot wait."""
        self._stores: WeakKeyDictionary[object, _Known] = WeakKeyDictionary()

    async def current(self) -> Catalogue:
        return (await self._fresh()).catalogue

    async def today(self) -> date:
        return (await self.current()).today

    async def refresh(self) -> tuple[Catalogue, Edits]:
        """Reads the store now. Call it after saving the catalogue or a buyer's terms."""
        known = self._known()
        if known.reading and not known.reading.done():  # It may have begun before the saving.
            await asyncio.wait([known.reading])
        known.due = 0
        await self._fresh()
        return known.catalogue, known.built_from[1]

    async def recent_terms(self, principal: str) -> BuyerTerms:
        """For searches, which so cost no read of their own. A booking reads its rates itself."""
        agreed = self._known().agreed
        if principal not in agreed:
            agreed[principal] = await terms.read(self._server.shared, principal)
        return agreed[principal]

    def _known(self) -> _Known:
        if (known := self._stores.get(store := self._server.store)) is None:
            from_file = self.latest if self.latest.file is self.file else Catalogue(self.file)
            known = self._stores[store] = _Known(from_file, (self.file, Edits()))
        return known

    async def _fresh(self) -> _Known:
        known = self._known()
        if time.monotonic() >= known.due or _stamp_of(self.path) != self._stamp:
            # One reading serves all who wait, and goes on if one of them is cancelled.
            if known.reading is None or known.reading.done():
                known.reading = asyncio.create_task(self._read(known))
            await asyncio.shield(known.reading)
        self.latest = known.catalogue
        return known

    async def _read(self, known: _Known) -> None:
        known.due = 0  # So that a call which comes meanwhile waits for the outcome.
        if (stamp := _stamp_of(self.path)) != self._stamp:
            await self._read_file()
            self._stamp = stamp
        try:
            await self._read_store(known)
        except (StoreUnavailable, TimeoutError):
            # The file's prices may be long out of date, so they are no stand-in for the store's.
            if not known.was_read:
                raise
            known.due = time.monotonic() + _RETRY_SECONDS

    async def _read_file(self) -> None:
        try:
            self.file, self.problem = await asyncio.to_thread(read_catalogue, self.path), None
            log.info("The catalogue %s has changed, and was read again", self.path)
        except ConfigError as error:
            self.problem = str(error)
            log.error("%s. The catalogue stays as it was", error)

    async def _read_store(self, known: _Known) -> None:
        shared, file = self._server.shared, self.file
        async with asyncio.timeout(_PATIENCE_SECONDS if known.was_read else None):
            saved = await edits.read(shared)
        if known.built_from != (file, saved):
            card = await edits.read_rate_card(shared) if saved.products else None
            if saved.products != (card and card["fingerprint"]):  # Saved between the two reads.
                await self._read_store(known)
                return
            known.catalogue = await asyncio.to_thread(_build, file, saved, card)
            known.built_from = file, saved
        known.was_read, known.agreed = True, {}
        known.due = time.monotonic() + STALE_SECONDS


def _build(file: CatalogueFile, saved: Edits, card: Json | None) -> Catalogue:
    for name in edits.overridden(file, saved):
        log.warning(edits.OVERRIDDEN.format(name))
    return Catalogue(edits.merged(file, saved, card))


def _stamp_of(path: Path) -> tuple[int, ...]:
    try:
        stat = path.stat()
    except OSError:
        return ()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
