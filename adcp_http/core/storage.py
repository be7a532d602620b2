"""`server.storage`: what an operator does to the store as a whole."""

from collections.abc import Sequence
from contextlib import aclosing, suppress

from adcp_http import actions
from adcp_http.core.documents.holds import hold_on
from adcp_http.core.idempotency.claims import LEASES
from adcp_http.core.jobs import Job, JobContext
from adcp_http.store import Store, StoreUnavailable, open_store
from adcp_http.store.copying import Activity, Copier, CopyProgress, StoreCopy, reopen
from adcp_http.store.encrypting import EncryptedStore, encrypt_secrets, finish_encrypting

WAIT_SECONDS = 30

# A task is held while it is being completed. Holds stay open, since running calls need them.
_ACTIVITY = Activity(starting=(LEASES,), running=(LEASES, hold_on("")))


class Storage:
    def __init__(self, store: Store, keys: Sequence[str] = ()) -> None:
        self._store = store
        self._keys = keys

    async def copy(
        self,
        target: str,
        *,
        backup: bool = False,
        wait_seconds: float = WAIT_SECONDS,
        progress: CopyProgress | None = None,
    ) -> StoreCopy:
        """Moves the store to the URL `target`, once running calls end or `wait_seconds` pass.

        With `backup`, the store stays in service, and the copy is marked as a backup.
        """

        async def record() -> None:
            """Beforehand, so that the copy has it. A move that is resumed has it already."""
            action = "store.backup" if backup else "store.move"
            with suppress(StoreUnavailable):
                await self._store.commit(actions.recording(action, str(other)))

        other = open_store(target)
        async with aclosing(Copier(self._store, other, progress)) as copier:
            if backup:
                return await copier.back_up(record)
            return await copier.move(record, _ACTIVITY, wait_seconds)

    async def reopen(self, *, accept_loss: bool = False) -> str | None:
        """Calls off a move, or with `accept_loss` lets a backup or a store that has moved serve.

        Returns the state that the store was in, or None if it was in service.
        """
        mark = await reopen(self._store, accept_loss=accept_loss)
        if mark is None:
            return None
        await actions.record(self._store, "store.reopen", str(self._store), was=mark.state)
        return mark.state

    async def encrypt(self) -> EncryptedStore:
        """Brings every secret under the first of `MCP_ENCRYPTION_KEYS`, which frees the others."""
        done = await encrypt_secrets(self._store, self._keys)
        await actions.record(self._store, "store.encrypt", done.key, records=done.records)
        return done


def encrypting_job(store: Store, keys: Sequence[str]) -> Job:
    async def encrypt(ctx: JobContext) -> None:
        await finish_encrypting(store, keys)

    return Job("adcp.encrypt", encrypt, seconds=3600)
