"""PostgreSQL 13 or later."""

import asyncio
import re
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, TypeAlias

import asyncpg

from adcp_http.store.backend import (
    HEARTBEAT,
    TIMEOUT,
    Backend,
    Connection,
    Outcome,
    Plan,
    ReadOnly,
    StoreRefused,
    require_format,
)
from adcp_http.store.postgresql_sql import HARMLESS_SETTING, SERVER, SET_UP, Statements
from adcp_http.store.postgresql_url import PostgresqlUrl
from adcp_http.store.urls import WRONG_LOGIN

SAFE_SETTINGS = {"fsync": "on"}

GOODBYE_SECONDS = 0.1
"""Nothing is lost if a hung server does not confirm the end of a connection."""
HOST_SECONDS = 1.5
"""For each host but the last, so that one which is silent leaves time for the next."""
POOL_SECONDS = 1.0

Session: TypeAlias = "asyncpg.Connection[asyncpg.Record]"


class Postgresql(Backend):
    def __init__(self, url: str) -> None:
        self._url = PostgresqlUrl(url, list(SAFE_SETTINGS))
        self._sql = Statements(self._url.namespace)
        self.name = self._url.shown

    def connection(self) -> Connection:
        return _PostgresqlConnection(self._url, self._sql)


class _PostgresqlConnection(Connection):
    _server: Session

    def __init__(self, url: PostgresqlUrl, sql: Statements) -> None:
        self._url = url
        self._sql = sql

    async def prepare(self) -> None:
        self._server = await _connect(self._url)
        if await _shares_sessions(self._server, self._url):
            raise StoreRefused(
                "it is behind a pooler that does transaction pooling, and the store needs sessions"
                " of its own: connect to the server directly, or set pool_mode=session"
            )
        self.server = await self._server.fetchval(SERVER)
        await self.vet()
        await self._server.execute(SET_UP)
        try:
            await self._server.execute(self._sql.lay_out)
        except asyncpg.InsufficientPrivilegeError as error:
            fix = f'grant it CREATE on the database, or on a schema "{self._url.namespace}"'
            raise StoreRefused(f"its user cannot make the tables ({error}): {fix}") from None
        with suppress(asyncpg.InsufficientPrivilegeError):
            require_format(await self._server.fetchval(self._sql.format))
            if await self._server.fetchval(self._sql.is_granted) is not False:
                return
        raise StoreRefused(f"its user lacks a right: grant it {self._sql.grants}")

    async def vet(self) -> None:
        self._url.vet({"fsync": await self._server.fetchval("SHOW fsync")}, SAFE_SETTINGS)

    async def is_lost(self) -> bool:
        return self._server.is_closed()

    async def reaches_primary(self) -> bool:
        return bool(await self._server.fetchval("SHOW transaction_read_only") == "off")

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
        except asyncpg.ReadOnlySQLTransactionError as error:
            raise ReadOnly(str(error)) from None
        except (asyncpg.UndefinedTableError, asyncpg.InvalidSchemaNameError):
            raise StoreRefused(
                "its table has been dropped, so a retry could book twice. Restore it, and service"
                " resumes. To go on without the buys and keys that were lost, drop the schema"
                f" {self._url.namespace} and restart the whole agent"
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


async def _connect(url: PostgresqlUrl) -> Session:
    *others, last = hosts = url.for_each_host
    for host in others:
        try:
            return await _connect_to(host, url, HOST_SECONDS)
        except TimeoutError:
            hosts.sort(key=host.__eq__)  # It goes last from now on.
        except (OSError, asyncpg.TargetServerAttributeNotMatched, asyncpg.CannotConnectNowError):
            pass
    try:
        return await _connect_to(last, url, TIMEOUT)
    except asyncpg.TargetServerAttributeNotMatched:
        raise ReadOnly("none of its hosts answers as the primary") from None


async def _connect_to(host: str, url: PostgresqlUrl, seconds: float) -> Session:
    seconds = min(seconds, url.connect_timeout or seconds)
    try:
        return await asyncpg.connect(
            host, ssl=url.tls, timeout=seconds, max_cached_statement_lifetime=0
        )
    except Exception as error:
        if refusal := _lasting_fault(error, url):
            raise StoreRefused(refusal) from None
        raise


def _lasting_fault(error: Exception, url: PostgresqlUrl) -> str | None:
    """The cause and the fix, if waiting will not help. A pooler's errors differ only in words."""
    cause = str(error).partition("\n")[0]
    if unknown := re.search(r'(?:configuration parameter "|startup parameter: )([^"]*)', cause):
        return f"the server does not take {url.naming(unknown[1])}: remove it from the URL"
    if isinstance(error, ssl.SSLCertVerificationError) or "rejected SSL upgrade" in cause:
        if url.verifies_instead_of_binding:
            return (
                f"{cause}. channel_binding=require is met by verifying the server's certificate:"
                " name its authority with sslrootcert, or remove channel_binding"
            )
        return f"{cause}: check sslmode and sslrootcert"
    if isinstance(error, asyncpg.InvalidAuthorizationSpecificationError) or (
        "authentication failed" in cause
    ):
        return f"{cause}: {WRONG_LOGIN}"
    if isinstance(error, asyncpg.InvalidCatalogNameError) or "no such database" in cause:
        return f"{cause}: create it, or correct its name"
    if isinstance(error, asyncpg.InsufficientPrivilegeError):
        return f"{cause}: grant its user CONNECT, and any setting that the URL changes"
    if isinstance(error, asyncpg.ClientConfigurationError | asyncpg.InvalidParameterValueError):
        return f"{cause}: correct the URL"
    return None


async def _shares_sessions(first: Session, url: PostgresqlUrl) -> bool:
    """Whether a pooler passes server processes from client to client. It leaves no trace."""
    if await _process_of(first) == first.get_server_pid():  # A pooler makes that number up.
        return False
    await first.execute(HARMLESS_SETTING)
    ours = {await _process_of(first) for _ in range(3)}
    if len(ours) > 1:
        return True
    # If the pool has no process to spare, the first client is holding on to its own.
    with suppress(TimeoutError, asyncpg.PostgresError):
        async with asyncio.timeout(POOL_SECONDS):
            second = await _connect(url)
            try:
                await second.execute(HARMLESS_SETTING)
                theirs = set()
                for _ in range(3):
                    theirs.add(await _process_of(second))
                    ours.add(await _process_of(first))
                return len(ours) > 1 or len(theirs) > 1 or ours == theirs
            finally:
                second.terminate()
    return False


async def _process_of(session: Session) -> int:
    unnamed = await session.prepare("SELECT pg_backend_pid()", name="")
    return int(await unnamed.fetchval())
