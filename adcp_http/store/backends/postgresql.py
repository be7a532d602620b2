"""PostgreSQL 13 or later."""

import asyncio
import re
import secrets
import ssl
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import NoReturn, TypeAlias
from urllib.parse import unquote

import asyncpg

from adcp_http.store.backends.base import (
    ADD,
    CHECK,
    DELETE,
    FORMAT,
    HEARTBEAT,
    NOTIFY,
    PAGE_BYTES,
    PAGE_RECORDS,
    PUT,
    PUT_UNLISTED,
    TIMEOUT,
    Backend,
    Connection,
    Outcome,
    Plan,
    Range,
    ReadOnly,
    Record,
    Rows,
    StoreRefused,
    require_format,
    sql_text,
)
from adcp_http.store.backends.urls import WRONG_LOGIN, ServerUrl

_NO_EFFECT = {
    # The store tests its connections, and gives up on them, sooner than TCP would.
    *("keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count"),
    "tcp_user_timeout",
    "client_encoding",  # Keys are ASCII, and values are bytes.
    "load_balance_hosts",  # Only one host is the primary.
    "sslcompression",  # No server has offered it since PostgreSQL 14.
}
_ONLY = {
    "channel_binding": ("disable", "prefer"),
    "gssdelegation": ("0",),
    "gssencmode": ("disable", "prefer"),
    "max_protocol_version": ("3.0", "3.2", "latest"),
    "min_protocol_version": ("3.0",),
    "replication": ("0", "false", "no", "off"),
    "sslcertmode": ("allow",),
    "sslsni": ("1",),
}
"""Parameters that asyncpg lacks, and the values that describe what it does anyway."""
_INSTEAD = {
    "hostaddr": "write the address as the host",
    "requiressl": "write sslmode=require",
    "require_auth": "write sslmode=verify-full to be sure of the server",
    "servicefile": "set PGSERVICEFILE",
    "sslcrldir": "name a file with sslcrl",
    **dict.fromkeys(("requirepeer", "sslkeylogfile"), "remove it"),
    **dict.fromkeys(
        ("oauth_issuer", "oauth_client_id", "oauth_client_secret", "oauth_scope"), "give a password"
    ),
    **dict.fromkeys(("scram_client_key", "scram_server_key"), "give a password"),
}
_CHOICES = {
    "sslmode": ("disable", "allow", "prefer", "require", "verify-ca", "verify-full"),
    "target_session_attrs": ("primary", "read-write", "any"),
}


class PostgresqlUrl(ServerUrl):
    """Turns a URL written for libpq, as providers give them out, into what asyncpg takes."""

    def __init__(self, url: str, vetted: list[str]) -> None:
        super().__init__(url, vetted)
        given = self.parameters
        self.verifies_instead_of_binding = given.get("channel_binding") == "require"
        if self.verifies_instead_of_binding:
            del given["channel_binding"]
        if given.get("ssl") in ("true", "require"):
            given.setdefault("sslmode", "require")
            del given["ssl"]
        if name := given.pop("fallback_application_name", None):
            given.setdefault("application_name", name)
        self._refuse_unsupported()
        self._refuse_repeated()
        self.connect_timeout = self._connect_timeout()
        self.tls = self._tls()

        login, at, hosts = self.parts.netloc.rpartition("@")
        if "," in hosts + given.get("host", ""):
            given.setdefault("target_session_attrs", "primary")
        self.for_each_host = [self.for_driver(login + at + host) for host in hosts.split(",")]

    def _refuse_unsupported(self) -> None:
        for name, value in list(self.parameters.items()):
            if name in _INSTEAD:
                raise self.bad(f"{name} is not supported: {_INSTEAD[name]}")
            if (allowed := (_ONLY | _CHOICES).get(name)) and value not in allowed:
                raise self.bad(f"{name} can only be {' or '.join(allowed)}: change or remove it")
            if name in _NO_EFFECT or name in _ONLY:
                del self.parameters[name]

    def _refuse_repeated(self) -> None:
        """libpq would take the parameter and asyncpg the other, so they reach different stores."""
        parts = self.parts
        host, database = parts.netloc.rpartition("@")[2], parts.path[1:]
        written = {"host": host, "port": host, "dbname": database, "database": database}
        written |= {"user": parts.username or "", "password": parts.password or ""}
        for name, value in written.items():
            if value and self.parameters.get(name, unquote(value)) != unquote(value):
                raise self.bad(f"move {name} to its place in postgresql://user:…@host:port/dbname")

    def _connect_timeout(self) -> int | None:
        try:
            return max(int(self.parameters.pop("connect_timeout", 0)), 0) or None
        except ValueError:
            raise self.bad("connect_timeout is a whole number of seconds") from None

    def _tls(self) -> ssl.SSLContext | None:
        """A context that trusts the system's authorities, if asked. asyncpg makes any other.

        asyncpg has no channel binding. A verified certificate stops the same attack.
        """
        given = self.parameters
        if self.verifies_instead_of_binding:
            if given.get("sslmode") == "disable":
                raise self.bad("channel_binding=require needs TLS: remove sslmode=disable")
            if given.get("sslmode") not in ("verify-ca", "verify-full"):
                given["sslmode"] = "verify-full"
                given.setdefault("sslrootcert", "system")
        if uses_system := given.get("sslrootcert") == "system":
            del given["sslrootcert"]
        self.require_files("sslrootcert", "sslcert", "sslkey", "sslcrl")
        if not uses_system:
            return None
        if given.get("sslmode", "verify-full") != "verify-full":
            raise self.bad("sslrootcert=system needs sslmode=verify-full")
        context = ssl.create_default_context()
        context.set_alpn_protocols(["postgresql"])
        try:
            if certificate := given.get("sslcert"):
                password = given.get("sslpassword", "")
                context.load_cert_chain(certificate, given.get("sslkey"), password)
            if revoked := given.get("sslcrl"):
                context.load_verify_locations(revoked)
                context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
            if version := given.get("ssl_min_protocol_version"):
                context.minimum_version = ssl.TLSVersion[version.replace(".", "_")]
            if version := given.get("ssl_max_protocol_version"):
                context.maximum_version = ssl.TLSVersion[version.replace(".", "_")]
        except (OSError, KeyError) as error:
            raise self.bad(f"check its ssl parameters: {error}") from None
        return context


# A batch of commits is one call of one function, so the server never waits for a worker while it
# holds a lock. Rows cannot lock absent keys, so the function takes an advisory lock for each key,
# all at once and in order, which also rules out deadlocks.

# A batch with more keys locks the whole store, since the server's lock table is small.
_MOST_LOCKS = 200
_NOW = "date_part('epoch', statement_timestamp())"

# Every query has one good plan, by index, and a plan made while the table was empty must hold.
SET_UP = """
SET default_transaction_isolation = 'read committed';
SET enable_seqscan = off;
SET enable_bitmapscan = off;
SET enable_hashjoin = off;
SET enable_mergejoin = off;
SET jit = off;
SET plan_cache_mode = force_generic_plan;
SET lock_timeout = '3s';
-- Set even if it is right, so that a reload of the server's settings cannot turn it off.
SELECT set_config('synchronous_commit', CASE mode WHEN 'off' THEN 'on' ELSE mode END, false)
FROM current_setting('synchronous_commit') AS mode;
"""

# One that a pooler restores for each of its clients, so it reaches no other. RDS Proxy answers any
# SET by giving the client a session of its own.
HARMLESS_SETTING = "SET standard_conforming_strings = on"
LAST_QUERY = """
SELECT pg_backend_pid(), (SELECT query FROM pg_stat_activity WHERE pid = $1 AND state IS NOT NULL)
"""
SERVER = "SELECT date_part('epoch', pg_postmaster_start_time())::text"


class Statements:
    """The statements for one namespace, which is a schema."""

    def __init__(self, namespace: str) -> None:
        records = f'"{namespace}".store_records'
        live = f"(expires IS NULL OR expires > {_NOW})"
        self.channel = f"{namespace}_broadcasts"
        self.lay_out = _lay_out(namespace, records, _function(namespace, records, self.channel))
        self.format = f'SELECT version FROM "{namespace}".store_format'
        self.grants = (
            f'USAGE ON SCHEMA "{namespace}", SELECT, INSERT, UPDATE and DELETE on its tables, and'
            " EXECUTE on its functions"
        )
        self.is_granted = f"""
            SELECT bool_and(has_table_privilege(to_regclass('{records}'), needed)) AND (
                SELECT bool_and(has_function_privilege(oid, 'EXECUTE')) FROM pg_proc
                WHERE pronamespace = '"{namespace}"'::regnamespace AND proname = 'store_apply'
            ) FROM unnest('{{SELECT,INSERT,UPDATE,DELETE}}'::text[]) AS needed"""
        self.apply = f"""
            WITH applied AS MATERIALIZED (
                SELECT "{namespace}".store_apply(
                    $1, array_replace($2::int[], {PUT_UNLISTED}, {PUT}), $3, $4, $5, $6, $7, $8, $9
                ) AS outcome WHERE $11::bytea[] = ARRAY(
                    SELECT (SELECT value FROM {records} WHERE key = required)
                    FROM unnest($10::text[]) AS required
                )
            ) SELECT (outcome).* FROM applied"""
        self.get = f"""
            SELECT ARRAY(
                SELECT (SELECT value FROM {records} WHERE key = wanted AND {live})
                FROM unnest($1::text[]) AS wanted
            )"""
        self.scan = f"""
            SELECT number, key, value
            FROM unnest($1::text[], $2::text[], $3::int[])
                WITH ORDINALITY AS ranges (above, below, most, number),
            LATERAL (
                SELECT key, value FROM {records} WHERE key >= above AND key < below AND {live}
                ORDER BY key LIMIT most
            ) AS page"""
        columns = f"key, value, expires - {_NOW} AS ttl"
        self.dump = f"""
            SELECT key, value, ttl FROM (
                SELECT *, sum(length(value)) OVER (ORDER BY key) - length(value) AS bytes_before
                FROM (
                    SELECT {columns} FROM {records} WHERE key >= $1 AND {live}
                    ORDER BY key LIMIT {PAGE_RECORDS}
                ) AS page
            ) AS measured WHERE bytes_before < {PAGE_BYTES} ORDER BY key"""
        self.look_up = f"SELECT {columns} FROM {records} WHERE key = ANY ($1::text[]) AND {live}"
        self.count = f"SELECT count(*) FROM {records}"
        self.readers = f"""
            SELECT ARRAY(
                SELECT virtualtransaction FROM pg_locks JOIN pg_database ON oid = database
                WHERE datname = current_database() AND relation = '{records}'::regclass
                AND mode = 'AccessShareLock'
            )"""
        self._records, self._fence = records, f'"{namespace}".store_fence'
        self.unfence = f"DROP FUNCTION IF EXISTS {self._fence} CASCADE"

    def fence(self, exempt: str, reason: str) -> str:
        """Making a trigger waits for the transactions that have written to the table."""
        return f"""
            {self.unfence};
            CREATE FUNCTION {self._fence}() RETURNS trigger LANGUAGE plpgsql AS $fence$ BEGIN
                IF NEW.key = TG_ARGV[0] THEN RETURN NEW; END IF;
                RAISE EXCEPTION '%', TG_ARGV[1];
            END $fence$;
            CREATE TRIGGER fence BEFORE INSERT OR UPDATE OR DELETE ON {self._records} FOR EACH ROW
            EXECUTE FUNCTION {self._fence}({sql_text(exempt)}, {sql_text(reason)})"""


def _lay_out(namespace: str, records: str, function: str) -> str:
    laid_out = (
        f"SELECT FROM pg_tables WHERE (schemaname, tablename) = ('{namespace}', 'store_format')"
    )
    return f"""
DO $lay_out$ BEGIN
    IF EXISTS ({laid_out}) THEN RETURN; END IF;
    PERFORM pg_advisory_xact_lock(hashtext('{namespace}'), 1);
    IF EXISTS ({laid_out}) THEN RETURN; END IF;
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = '{namespace}') THEN
        CREATE SCHEMA "{namespace}";
    END IF;
    CREATE TABLE "{namespace}".store_format AS SELECT {FORMAT} AS version;
    CREATE TABLE {records} (key text COLLATE "C" PRIMARY KEY, expires float8, value bytea NOT NULL);
    CREATE INDEX ON {records} (expires) WHERE expires IS NOT NULL;
    {function}
END $lay_out$"""


def _function(namespace: str, records: str, channel: str) -> str:
    live = "key = step.key AND (expires IS NULL OR expires > now)"
    upsert = "ON CONFLICT (key) DO UPDATE SET expires = excluded.expires, value = excluded.value"
    return f"""
CREATE FUNCTION "{namespace}".store_apply(
    numbers int[], kinds int[], keys text[], starts int[], lengths int[], ttls float8[],
    joined bytea, durable bool, sweep int, OUT conflicts int[], OUT totals int8[], OUT swept int
) LANGUAGE plpgsql AS $apply$
DECLARE
    locks int8[] := ARRAY(
        SELECT DISTINCT hashtextextended(key, hashtext('{namespace}'))
        FROM unnest(keys, kinds) AS steps (key, kind) WHERE kind <> {NOTIFY} ORDER BY 1
    );
    step record;
    failed int := -1;
    now float8;
    held bytea;
    due float8;
    total int8;
BEGIN
    conflicts := '{{}}'; totals := '{{}}'; swept := 0;
    IF NOT durable THEN PERFORM set_config('synchronous_commit', 'off', true); END IF;
    IF cardinality(locks) > {_MOST_LOCKS} THEN
        PERFORM pg_advisory_xact_lock(hashtext('{namespace}'), 0);
    ELSE
        PERFORM pg_advisory_xact_lock_shared(hashtext('{namespace}'), 0);
        PERFORM pg_advisory_xact_lock(id) FROM unnest(locks) AS id;
    END IF;
    now := date_part('epoch', clock_timestamp());

    FOR step IN
        SELECT number, kind, key, ttl, place - 1 AS place,
            CASE WHEN length >= 0 THEN substr(joined, start, length) END AS value
        FROM unnest(numbers, kinds, keys, starts, lengths, ttls)
            WITH ORDINALITY AS steps (number, kind, key, start, length, ttl, place)
    LOOP
        CONTINUE WHEN step.number = failed;
        IF step.kind = {CHECK} THEN
            SELECT value INTO held FROM {records} WHERE {live};
            IF held IS DISTINCT FROM step.value THEN
                failed := step.number;
                conflicts := conflicts || step.place::int;
            END IF;
        ELSIF step.kind = {PUT} THEN
            INSERT INTO {records} VALUES (step.key, now + step.ttl, step.value) {upsert};
        ELSIF step.kind = {DELETE} THEN
            DELETE FROM {records} WHERE key = step.key;
        ELSIF step.kind = {ADD} THEN
            SELECT value, expires INTO held, due FROM {records} WHERE {live};
            IF NOT FOUND THEN due := now + step.ttl; END IF;
            total := encode(step.value, 'escape')::int8 + coalesce(
                substring(encode(held, 'escape') FROM '^-?[1-9][0-9]{{0,17}}$')::int8, 0
            );
            INSERT INTO {records} VALUES (step.key, due, decode(total::text, 'escape')) {upsert};
            totals := totals || total;
        ELSE
            PERFORM pg_notify('{channel}', step.key);
        END IF;
    END LOOP;

    -- Last, and skipping what is locked: others may wait for a sweep, but it waits for nobody.
    IF sweep > 0 THEN
        DELETE FROM {records} WHERE key = ANY (ARRAY(
            SELECT key FROM {records} WHERE expires <= now
            ORDER BY expires LIMIT sweep FOR UPDATE SKIP LOCKED
        ));
        GET DIAGNOSTICS swept = ROW_COUNT;
    END IF;
END $apply$;"""


SAFE_SETTINGS = {"fsync": "on"}

GOODBYE_SECONDS = 0.1
"""Nothing is lost if a hung server does not confirm the end of a connection."""
HOST_SECONDS = 1.5
"""For each host but the last, so that one which is silent leaves time for the next."""
POOL_SECONDS = 1.0
LOCKS_SECONDS = 0.02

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

    async def scan(self, ranges: Sequence[Range]) -> list[Rows]:
        pages: list[Rows] = [[] for _ in ranges]
        columns = zip(*ranges, strict=True)
        for number, key, value in await self._server.fetch(self._sql.scan, *columns):
            pages[number - 1].append((key, value))
        return [sorted(page) for page in pages]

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

    async def count(self) -> int:
        return int(await self._server.fetchval(self._sql.count))

    async def dump(self) -> AsyncIterator[list[Record]]:
        above = ""
        while page := await self._records(self._sql.dump, above):
            above = page[-1][0] + "\x01"
            yield page

    async def look_up(self, keys: list[str]) -> list[Record]:
        return await self._records(self._sql.look_up, keys)

    @asynccontextmanager
    async def snapshot(self) -> AsyncIterator[None]:
        async with self._server.transaction(isolation="repeatable_read", readonly=True):
            await self.get([""])  # The first read takes the snapshot.
            yield

    async def fence(self, exempt: str, reason: str) -> None:
        await self._server.execute(HARMLESS_SETTING)  # So a backslash in a literal is itself.
        await self._alter(self._sql.fence(exempt, reason))

    async def unfence(self) -> None:
        await self._alter(self._sql.unfence)

    async def await_commits(self) -> None:
        """It watches their locks. To ask for one of its own would hold up those that follow."""
        running = set(await self._server.fetchval(self._sql.readers))
        while running:
            await asyncio.sleep(LOCKS_SECONDS)
            running.intersection_update(await self._server.fetchval(self._sql.readers))

    async def _records(self, query: str, parameter: object) -> list[Record]:
        return [(key, value, ttl) for key, value, ttl in await self._server.fetch(query, parameter)]

    async def _alter(self, statements: str) -> None:
        try:
            await self._server.execute(statements)
        except asyncpg.InsufficientPrivilegeError as error:
            raise StoreRefused(f"{error}: give the URL of the user who made its tables") from None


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
    """Whether a pooler passes server processes from client to client. It leaves no trace.

    Two clients take turns. Such a pooler gives one of them another process, unless a third client
    comes between them, and that shows as a query that is not theirs.
    """
    mark = secrets.token_hex(8)
    try:
        ours, _ = await _take_turn(first, mark)
    except (asyncpg.ProtocolViolationError, asyncpg.ConnectionDoesNotExistError) as error:
        if "statement pooling" in f"{error} {error.__cause__}":
            return True
        raise
    if ours == first.get_server_pid():  # A pooler makes that number up.
        return False
    await first.execute(HARMLESS_SETTING)
    ours, _ = await _take_turn(first, mark)
    try:
        second = await _connect(url)
    except asyncpg.PostgresError:  # The pooler takes no more clients.
        return (await _take_turn(first, mark))[0] != ours
    served = asyncio.ensure_future(second.execute(HARMLESS_SETTING))
    try:
        await asyncio.wait([served], timeout=POOL_SECONDS)
        if (await _take_turn(first, mark))[0] != ours:
            return True
        if not served.done() or served.exception():
            return False  # It was passed over, so the first client is holding on to its process.
        theirs, _ = await _take_turn(second, mark)
        # Twice each, since clients that alternate would keep in step with a round-robin pool.
        turns = [(first, ours, theirs)] * 2 + [(second, theirs, ours)] * 2
        for session, own, other in turns * 2:
            if await _take_turn(session, mark, other) != (own, False):
                return True
        return ours == theirs
    finally:
        served.cancel()
        second.terminate()


async def _take_turn(session: Session, mark: str, other: int = 0) -> tuple[int, bool]:
    """The session's process, and whether a stranger ran the last query of the process `other`."""
    await session.execute("BEGIN")
    unnamed = await session.prepare(LAST_QUERY, name="")
    ((process, last_query),) = await unnamed.fetch(other)
    await session.execute(f"COMMIT /* {mark} */")
    return process, bool(last_query) and mark not in last_query
