"""Fills, counts and clears a store behind its agent's back."""

import os
import sqlite3
import uuid
from contextlib import closing
from itertools import islice

from adcp_http.core.idempotency.claims import REPLIES, SPENT
from adcp_http.store import Put, open_store
from adcp_http.store.identity import IDENTITY, RECEIPTS
from tests.support.services import RedisServer

DAY = 86_400
BATCH = 160
"""Keys in one commit, which stays below PostgreSQL's limit for per-key locks."""


class Stock:
    def __init__(self, url, service):
        self._url, self._service = url, service

    async def add_like_its_booking(self, count):
        """The four records of a booking, under random ids, so that new ones fall among them."""
        store = open_store(self._url)
        samples = [(await store.scan(kind, limit=1))[0] for kind in ("doc/", "idx/")]
        await store.close()

        def copies():
            while True:
                slot, buy = os.urandom(20).hex(), f"mb_{uuid.uuid4()}"
                yield Put(REPLIES + slot, samples[0][1], DAY, listed=False)
                yield Put(SPENT + slot, b"", 8 * DAY, listed=False)
                for key, value in samples:
                    yield Put(f"{key.rpartition('/')[0]}/{buy}", value)

        await self._add(islice(copies(), count))

    async def add_expiring(self, prefix, count, ttl):
        await self._add(Put(f"{prefix}{number}", b"", ttl) for number in range(count))

    def count(self, prefix=""):
        """What the back end itself holds, expired or not."""
        if isinstance(self._service, RedisServer):
            index = f"{self._url.rpartition('=')[2]}:index"
            with self._service.client() as redis:
                return (
                    redis.zlexcount(index, f"[{prefix}", f"({prefix}~")
                    if prefix
                    else redis.dbsize()
                )
        within = f"key BETWEEN '{prefix}' AND '{prefix}~'"
        return int(self._sql("SELECT count(*) FROM {} WHERE " + within))

    def clear(self):
        """Leaves what tells the agent that this is still its store."""
        kept = f"key = '{IDENTITY}' OR key BETWEEN '{RECEIPTS}' AND '{RECEIPTS}~'"
        if isinstance(self._service, RedisServer):
            spared = f":record:{IDENTITY}", f":record:{RECEIPTS}", ":format"
            with self._service.client() as redis:
                keys = [key for key in redis.keys() if not any(s in str(key) for s in spared)]  # noqa: SIM118
                for start in range(0, len(keys), 10_000):
                    redis.delete(*keys[start : start + 10_000])
        elif self._service:
            self._sql(
                f"LOCK {{0}}; CREATE TEMP TABLE kept AS SELECT * FROM {{0}} WHERE {kept}; "
                "TRUNCATE {0}; INSERT INTO {0} SELECT * FROM kept"
            )
        else:
            self._sql(f"DELETE FROM {{}} WHERE NOT ({kept})")

    async def _add(self, puts):
        store = open_store(self._url)
        while batch := list(islice(puts, BATCH)):
            await store.commit(batch, durable=False)
        await store.close()

    def _sql(self, statement):
        if self._service:
            return self._service.sql(statement.format("adcp.store_records"), self._url)
        file = self._url.removeprefix("sqlite:///")
        with closing(sqlite3.connect(file, isolation_level=None)) as database:
            row = database.execute(statement.format("records")).fetchone()
        return row and row[0]
