"""Fills, counts and clears a store behind its agent's back."""

import os
import sqlite3
import uuid
from contextlib import closing
from itertools import islice

from adcp_http.core.idempotency.claims import REPLIES, SPENT
from adcp_http.store import Put, open_store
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
        if isinstance(self._service, RedisServer):
            with self._service.client() as redis:
                redis.flushall()
        else:
            self._sql("TRUNCATE {}" if self._service else "DELETE FROM {}")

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
