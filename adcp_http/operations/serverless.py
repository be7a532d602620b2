"""Stands in for a store that would die with a serverless instance."""

from collections.abc import Callable, Sequence

from adcp_http.core.errors import AdcpError
from adcp_http.store import Add, Check, Conflict, Listener, Operation, Put, Store, StoreUnavailable

NO_STORE = (
    "This agent runs on a serverless host with no store that outlives the instance, so it "
    "cannot keep anything. Its operator must set MCP_STORE_URL to PostgreSQL or Redis"
)


class _CannotKeep(AdcpError, StoreUnavailable):
    """The buyer is told why, and a read that carries an idempotency key goes on without it."""


class NoStore(Store):
    """Always empty, and refuses to be anything else."""

    shared_between_hosts = False
    persistent = False

    def __repr__(self) -> str:
        return "<Store none>"

    async def get(self, *keys: str) -> list[bytes | None]:
        return [None] * len(keys)

    async def scan(
        self, prefix: str, *, after: str | None = None, limit: int
    ) -> list[tuple[str, bytes]]:
        return []

    async def commit(self, operations: Sequence[Operation], *, durable: bool = True) -> list[int]:
        if any(isinstance(operation, Put | Add) for operation in operations):
            raise _CannotKeep("CONFIGURATION_ERROR", NO_STORE, no_effect=True)
        for operation in operations:
            if isinstance(operation, Check) and operation.value is not None:
                raise Conflict(operation.key)
        return []

    async def listen(self, channel: str, listener: Listener) -> Callable[[], None]:
        return lambda: None

    async def close(self) -> None:
        pass
