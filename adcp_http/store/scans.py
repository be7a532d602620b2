"""Walks every key under a prefix."""

from collections.abc import AsyncIterator

from adcp_http.store.base import Store

_BATCH = 500


async def scan_all(store: Store, prefix: str) -> AsyncIterator[tuple[str, bytes]]:
    after = None
    while rows := await store.scan(prefix, after=after, limit=_BATCH):
        for row in rows:
            yield row
        after = rows[-1][0]
