"""PostgreSQL 13 or later."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import asyncpg

from adcp_http.store.backend import (
    HEARTBEAT,
    TIMEOUT,
    Backend,
    Connection,
    Outcome,
    Plan,
    StoreRefused,
    require_format,
)
from adcp_http.store.postgresql_sql import SET_UP, Statements
from adcp_http.store.urls import ServerUrl

SAFE_SETTINGS = {"fsync": "on"}

GOODBYE_SECONDS = 0.1
"""Nothing is lost if a hung server does not confirm the end of a connection."""


class Postgresql(Backend):
    def __init__(self, url: str) -> None:
        self._url = ServerUrl(url, list(SAFE_SETTINGS))
        self._sql = Statements(self._url.namespace)
        self.name = self._url.shown

    def connection(self) -> Connection:
        return _PostgresqlConnection(self._url, self._sql)


class _PostgresqlConnection(Connection):
    _server: "asyncpg.Connection[asyncpg.Record]"

    def __init__(self, url: ServerUrl, sql: Statements) -> None:
        self._url = url
        self._sql = sql

    async def prepare(self) -> None:
        self._server = await asyncpg.connect(
            self._url.for_driver(), max_cached_statement_lifetime=0
        )
        await self.vet()
        await self._server.execute(SET_UP)
        await self._server.execute(self._sql.lay_out)
        require_format(await self._server.fetchval(self._sql.format))

    async def vet(self) -> None:
        self._url.vet({"fsync": await self._server.fetchval("SHOW fsync")}, SAFE_SETTINGS)

    async def is_lost(self) -> bool:
        return self._server.is_closed()

    async def get(self, keys: list[str]) -> list[bytes | None]:
        values: list[bytes | None] = await self._server.fetchval(self._sql.get, keys)
        return values

    async def scan(self, above: str, below: str, limit: int) -> list[tuple[str, bytes]]:
        rows = await self._server.fetch(self._sql.scan, above, below, limit)
        return [(key, value) for key, value in rows]

    async def apply(self, plan: Plan) -> Outcome | None:
        columns = zip(*plan.steps, strict=True) if plan.steps else [()] * 6
        required = list(plan.required), [text.encode() for text in plan.required.values()]
        try:
            # `fetch` reads on to the end of the transaction, where it becomes durable.
            rows = await self._server.fetch(
                self._sql.apply, *columns, plan.values, plan.durable, plan.sweep, *required
            )
        except (asyncpg.UndefinedTableError, asyncpg.InvalidSchemaNameError):
            raise StoreRefused(
                "its table has been dropped, so a retry could book twice. Restore it, and service"
                " resumes. To go on without the buys and keys that were lost, drop the schema"
                f" {self._url.namespace} and restart every worker"
            ) from None
        return Outcome(*rows[0]) if rows else None

    async def watch(self, ready: Callable[[], None], hear: Callable[[str], None]) -> NoReturn:
        lost = asyncio.Event()
        self._server.add_termination_listener(lambda _: lost.set())
        await self._server.add_listener(
            self._sql.channel, lambda _server, _pid, _channel, text: hear(str(text))
        )
        ready()
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(lost.wait(), HEARTBEAT)
            await self._server.execute("SELECT", timeout=TIMEOUT)

    async def close(self) -> None:
        try:
            async with asyncio.timeout(GOODBYE_SECONDS):
                await self._server.close()
        finally:
            self._server.terminate()
