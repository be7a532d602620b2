"""The store, on any back end. Each event loop gets connections of its own, which end with it."""

import asyncio
import atexit
import logging
import os
import weakref
from collections.abc import AsyncGenerator, Callable, Sequence
from contextvars import Context

from adcp_http.settings import ConfigError
from adcp_http.store import batches
from adcp_http.store.backends.base import Backend, Rows, StoreRefused
from adcp_http.store.base import (
    Check,
    Conflict,
    Identity,
    Listener,
    Operation,
    Owner,
    Put,
    Store,
)
from adcp_http.store.batches import BatchQueue, Commits, Gets, Scans
from adcp_http.store.cipher import Cipher, holds_secret
from adcp_http.store.connections import Primary, Reconnector
from adcp_http.store.identity import (
    IDENTITY,
    PROBE,
    IdentityCheck,
    Writer,
    not_pinned_store,
    out_of_service,
)
from adcp_http.store.listeners import Listeners

log = logging.getLogger(__name__)

PROBE_BYTES = 64 * 2**10
"""After a failure. A full disk may have room for a few bytes, and none for a booking."""


class BatchingStore(Store):
    def __init__(self, backend: Backend) -> None:
        self.shared_between_hosts = backend.shared_between_hosts
        self.persistent = backend.persistent
        self.file = backend.file
        self.backend = backend
        self._sweeper = batches.Sweeper()
        self._identity = IdentityCheck()
        self._states: dict[asyncio.AbstractEventLoop, _LoopState] = {}

    @property
    def is_new(self) -> bool:
        return self._identity.made_store

    def belong_to(self, owner: Owner) -> Owner:
        if not self.persistent:
            return owner
        first = self._identity.owner = self._identity.owner or owner
        if first.name not in (None, owner.name):
            raise ConfigError(f"{first.name} and {owner.name} cannot share {self!r}: open one each")
        first.store_id = first.store_id or owner.store_id
        first.keys = first.keys or owner.keys
        if owner.keys and owner.keys != first.keys:
            raise ConfigError(f"The apps that share {self!r} need the same MCP_ENCRYPTION_KEYS")
        if first.keys and not self._identity.cipher:
            self._identity.cipher = Cipher(first.keys)
        return first

    def __str__(self) -> str:
        return self.backend.name

    def __repr__(self) -> str:
        return f"<Store {self.backend.name}>"

    async def get(self, *keys: str) -> list[bytes | None]:
        if not keys:
            return []
        values = await (self._state() or await self._open()).get(keys)
        if cipher := self._identity.cipher:
            return [
                value and cipher.decrypt(key, value)
                for key, value in zip(keys, values, strict=True)
            ]
        return values

    async def scan(
        self, prefix: str, *, after: str | None = None, limit: int
    ) -> list[tuple[str, bytes]]:
        if limit <= 0:
            return []
        page = await (self._state() or await self._open()).scan(prefix, after, limit)
        if cipher := self._identity.cipher:
            return [(key, cipher.decrypt(key, value)) for key, value in page]
        return page

    async def commit(self, operations: Sequence[Operation], *, durable: bool = True) -> list[int]:
        state, identity = self._state() or await self._open(), self._identity
        if identity.known and identity.known.mark and _is_closed_to(identity.known, operations):
            await state.get([IDENTITY])  # The move may have been called off.
            if (known := identity.known) and known.mark and _is_closed_to(known, operations):
                raise StoreRefused(f"Cannot use the store {self}: {out_of_service(known.mark)}")
        if identity.cipher:
            return await _commit_checking_secrets(state, identity.cipher, operations, durable)
        return await state.commit(operations, durable)

    async def listen(self, channel: str, listener: Listener) -> Callable[[], None]:
        return await (self._state() or await self._open()).listeners.add(channel, listener)

    async def probe(self) -> Identity | None:
        state = self._state() or await self._open()
        large = state.writer.has_failed
        # Random, so that it is neither compressed nor found unchanged.
        test = Put(PROBE, os.urandom(PROBE_BYTES if large else 8), ttl=60, listed=False)
        await state.commit([test], durable=False)
        if large:
            state.writer.has_failed = False
        return self._identity.known

    async def close(self) -> None:
        here = asyncio.get_running_loop()
        for loop, state in list(self._states.items()):
            if loop is here:
                await state.close()
            elif loop.is_running():
                asyncio.run_coroutine_threadsafe(state.close(), loop)
        self._identity.forget()
        await self.backend.close()

    def _state(self) -> "_LoopState | None":
        state = self._states.get(asyncio.get_running_loop())
        return None if state is None or state.closed else state

    async def _open(self) -> "_LoopState":
        owner = self._identity.owner
        if owner and owner.store_id and self.file and not self.file.exists():
            # Before anything makes an empty file where the right one is to be put back.
            refusal = not_pinned_store(owner.store_id, "its file does not exist")
            log.error("Cannot use the store %s: %s", self, refusal)
            raise StoreRefused(f"Cannot use the store {self}: {refusal}")
        for loop in list(self._states):
            if loop.is_closed() and (ended := self._states.pop(loop, None)):
                _open_states.discard(ended)
        state = _LoopState(self, self.backend, self._sweeper, Writer(self._identity))
        self._states[state.loop] = state
        await anext(state.lifetime)
        return state


def _is_closed_to(identity: Identity, operations: Sequence[Operation]) -> bool:
    closed = identity.mark.closed if identity.mark else ()
    return any(
        type(each) is Check and each.value is None and each.key.startswith(closed)
        for each in operations
    )


async def _commit_checking_secrets(
    state: "_LoopState", cipher: Cipher, operations: Sequence[Operation], durable: bool
) -> list[int]:
    """A value has many encrypted forms, so each check must name the one that is stored."""
    forms = {
        each: cipher.last_form(each)
        for each in operations
        if type(each) is Check
        and isinstance(each.value, bytes)
        and holds_secret(each.key, each.value)
    }
    if not forms:
        return await state.commit(operations, durable)
    while True:
        if None in forms.values():
            stored = await state.get([check.key for check in forms])
            for check, value in zip(list(forms), stored, strict=True):
                if value is None or cipher.decrypt(check.key, value) != check.value:
                    raise Conflict(check.key)
                forms[check] = value
        sent = [
            Check(each.key, forms[each]) if type(each) is Check and each in forms else each
            for each in operations
        ]
        try:
            return await state.commit(sent, durable)
        except Conflict as conflict:
            if all(check.key != conflict.key for check in forms):
                raise
        forms = dict.fromkeys(forms)  # It may hold the same value, encrypted afresh.


class _LoopState:
    """A store as one event loop uses it."""

    def __init__(
        self, store: Store, backend: Backend, sweeper: batches.Sweeper, writer: Writer
    ) -> None:
        self.writer = writer
        self.loop = asyncio.get_running_loop()
        primary = Primary()
        self._gets = BatchQueue[Gets](Reconnector(backend, primary), self.loop)
        self._scans = BatchQueue[Scans](Reconnector(backend, primary), self.loop)
        self.listeners = Listeners(backend, primary)
        self.closed = False
        self.lifetime = self._live()
        self._commits = BatchQueue[Commits](Reconnector(backend, primary), self.loop)
        self._sweeper = sweeper
        self._store = weakref.ref(store)
        self._writes = False
        self._sweep: asyncio.Future[list[int]] | None = None
        self._schedule(batches.SWEEP_PAUSE)
        _open_states.add(self)

    def get(self, keys: Sequence[str]) -> asyncio.Future[list[bytes | None]]:
        batch = self._gets.open_batch() or Gets(self.writer.identity)
        batch.add(keys)
        return self._gets.answer(batch)

    def scan(self, prefix: str, after: str | None, limit: int) -> asyncio.Future[Rows]:
        batch = self._scans.open_batch() or Scans(self.writer.identity)
        batch.add(prefix, after, limit)
        return self._scans.answer(batch)

    def commit(self, operations: Sequence[Operation], durable: bool) -> asyncio.Future[list[int]]:
        self._writes = True
        batch = self._commits.open_batch() or Commits(self.writer, self.listeners, self._sweeper)
        batch.add(operations, durable)
        return self._commits.answer(batch)

    async def close(self) -> None:
        if not self.closed:
            self.closed = True
            await self.lifetime.aclose()

    async def _live(self) -> AsyncGenerator[None, None]:
        """A loop closes its generators as it ends. A task would warn if it were left pending."""
        try:
            yield
        finally:
            self.closed = True
            self._timer.cancel()
            if self._sweep is not None:
                self._sweep.cancel()  # Or closing would wait for it, on a store that may hang.
            await self.listeners.close()
            for queue in self._gets, self._scans, self._commits:
                await queue.close()
            _open_states.discard(self)

    def _schedule(self, pause: float) -> None:
        self._timer = self.loop.call_later(pause, self._maintain, context=Context())

    def _maintain(self) -> None:
        """Releases what is no longer used, and sweeps while there are no commits to ride on."""
        self.listeners.release_if_idle()
        if self._store() is None:
            self._closing = self.loop.create_task(self.close())
        elif self._writes:
            self._sweeper.hurry()
            self._sweep = self.commit((), durable=False)
            self._sweep.add_done_callback(self._swept)
        else:
            self._schedule(batches.IDLE_PAUSE)

    def _swept(self, sweep: asyncio.Future[list[int]]) -> None:
        behind = not sweep.cancelled() and sweep.exception() is None and self._sweeper.behind
        if not self.closed:
            self._schedule(batches.BACKLOG_PAUSE if behind else batches.IDLE_PAUSE)


_open_states: set[_LoopState] = set()
if hasattr(os, "register_at_fork"):  # Windows does not fork.
    os.register_at_fork(after_in_child=_open_states.clear)


@atexit.register
def _close_states() -> None:
    """Covers a loop that is never shut down, as on Lambda."""
    for state in list(_open_states):
        if not (state.closed or state.loop.is_closed() or state.loop.is_running()):
            state.loop.run_until_complete(state.close())
