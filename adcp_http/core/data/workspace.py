"""`server.transaction()`: documents that are read and written as one, outside a call."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from adcp_http.core.data.documents import SHARED, Documents, private
from adcp_http.core.data.transaction import Transaction


class Workspace:
    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction

    def store_for(self, principal: str) -> Documents:
        return Documents(private(principal), lambda: self._transaction)

    @property
    def shared(self) -> Documents:
        return Documents(SHARED, lambda: self._transaction)


@asynccontextmanager
async def committing(transaction: Transaction) -> AsyncIterator[Workspace]:
    try:
        yield Workspace(transaction)
        await transaction.commit()
    finally:
        transaction.finished = True
        await transaction.release_holds()
