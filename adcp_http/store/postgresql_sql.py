"""The SQL of the PostgreSQL back end.

A group of commits is one call of one function, so the server never waits for a worker while it
holds a lock. Rows cannot lock absent keys, so the function takes an advisory lock for each key, all
at once and in order, which also rules out deadlocks.
"""

from adcp_http.store.backend import ADD, CHECK, DELETE, FORMAT, NOTIFY, PUT, PUT_UNLISTED

# A group with more keys locks the whole store, since the server's lock table is small.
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
            SELECT key, value FROM {records} WHERE key >= $1 AND key < $2 AND {live}
            ORDER BY key LIMIT $3"""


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
