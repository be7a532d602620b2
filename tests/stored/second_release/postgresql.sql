CREATE SCHEMA adcp;
CREATE FUNCTION adcp.store_apply(numbers integer[], kinds integer[], keys text[], starts integer[], lengths integer[], ttls double precision[], joined bytea, durable boolean, sweep integer, OUT conflicts integer[], OUT totals bigint[], OUT swept integer) RETURNS record
    LANGUAGE plpgsql
    AS $_$
DECLARE
    locks int8[] := ARRAY(
        SELECT DISTINCT hashtextextended(key, hashtext('adcp'))
        FROM unnest(keys, kinds) AS steps (key, kind) WHERE kind <> 4 ORDER BY 1
    );
    step record;
    failed int := -1;
    now float8;
    held bytea;
    due float8;
    total int8;
BEGIN
    conflicts := '{}'; totals := '{}'; swept := 0;
    IF NOT durable THEN PERFORM set_config('synchronous_commit', 'off', true); END IF;
    IF cardinality(locks) > 200 THEN
        PERFORM pg_advisory_xact_lock(hashtext('adcp'), 0);
    ELSE
        PERFORM pg_advisory_xact_lock_shared(hashtext('adcp'), 0);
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
        IF step.kind = 0 THEN
            SELECT value INTO held FROM "adcp".store_records WHERE key = step.key AND (expires IS NULL OR expires > now);
            IF held IS DISTINCT FROM step.value THEN
                failed := step.number;
                conflicts := conflicts || step.place::int;
            END IF;
        ELSIF step.kind = 1 THEN
            INSERT INTO "adcp".store_records VALUES (step.key, now + step.ttl, step.value) ON CONFLICT (key) DO UPDATE SET expires = excluded.expires, value = excluded.value;
        ELSIF step.kind = 2 THEN
            DELETE FROM "adcp".store_records WHERE key = step.key;
        ELSIF step.kind = 3 THEN
            SELECT value, expires INTO held, due FROM "adcp".store_records WHERE key = step.key AND (expires IS NULL OR expires > now);
            IF NOT FOUND THEN due := now + step.ttl; END IF;
            total := encode(step.value, 'escape')::int8 + coalesce(
                substring(encode(held, 'escape') FROM '^-?[1-9][0-9]{0,17}$')::int8, 0
            );
            INSERT INTO "adcp".store_records VALUES (step.key, due, decode(total::text, 'escape')) ON CONFLICT (key) DO UPDATE SET expires = excluded.expires, value = excluded.value;
            totals := totals || total;
        ELSE
            PERFORM pg_notify('adcp_broadcasts', step.key);
        END IF;
    END LOOP;
    -- Last, and skipping what is locked: others may wait for a sweep, but it waits for nobody.
    IF sweep > 0 THEN
        DELETE FROM "adcp".store_records WHERE key = ANY (ARRAY(
            SELECT key FROM "adcp".store_records WHERE expires <= now
            ORDER BY expires LIMIT sweep FOR UPDATE SKIP LOCKED
        ));
        GET DIAGNOSTICS swept = ROW_COUNT;
    END IF;
END $_$;
CREATE TABLE adcp.store_format (
    version integer
);
CREATE TABLE adcp.store_records (
    key text NOT NULL COLLATE pg_catalog."C",
    expires double precision,
    value bytea NOT NULL
);
INSERT INTO adcp.store_format VALUES (1);
ALTER TABLE ONLY adcp.store_records
    ADD CONSTRAINT store_records_pkey PRIMARY KEY (key);
CREATE INDEX store_records_expires_idx ON adcp.store_records USING btree (expires) WHERE (expires IS NOT NULL);
