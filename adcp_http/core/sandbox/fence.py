"""The test controller's view of the store, in which live data does not exist."""

from collections.abc import Sequence

from adcp_http.core.data.records import Record
from adcp_http.core.data.transaction import Transaction
from adcp_http.core.errors import AdcpError
from adcp_http.store import Operation


class FencedTransaction(Transaction):
    """Sees only what sandbox accounts wrote, and can replace nothing else."""

    async def read(self, *keys: str) -> list[Record | None]:
        return [each if each and each.sandbox else None for each in await super().read(*keys)]

    async def commit(self, also: Sequence[Operation] = (), *, durable: bool = True) -> None:
        # Read without the writes on top, so that the commit also checks what is replaced.
        writes, self.writes = self.writes, {}
        try:
            replaced = await super().read(*writes)
        finally:
            self.writes = writes
        if any(record and not record.sandbox for record in replaced):
            raise AdcpError("PERMISSION_DENIED", "That id belongs to a live account")
        await super().commit(also, durable=durable)
