"""The SQL of the SQLite back end.

Each call into `sqlite3` gives up the GIL, and beside a busy event loop it can take milliseconds to
get it back. So a read returns one row, and a group of commits is one statement, carried out by
triggers: no Python runs while a commit holds the write lock.
"""

import sqlite3

from adcp_http.store.backend import ADD, CHECK, DELETE, FORMAT, NOTIFY, PUT, PUT_UNLISTED

APPLICATION_ID = int.from_bytes(b"AdCP")
LOG_BYTES = 64 * 2**20
"""The log's file is cut back to this when the log restarts, so a larger one is due to be copied."""
_NOW = "((julianday('now') - 2440587.5) * 86400)"
_BEGIN, _SWEEP, _REQUIRE = -1, -2, -3
UNMET = "unmet"
_BROADCAST_SECONDS = 10

IDENTIFY = """
SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)
FROM pragma_application_id, pragma_user_version
"""

LAY_OUT = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS records (key TEXT PRIMARY KEY, expires REAL, value BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS records_by_expiry ON records (expires) WHERE expires IS NOT NULL;
CREATE TABLE IF NOT EXISTS broadcasts (id INTEGER PRIMARY KEY, sent REAL, text TEXT);
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT};
COMMIT;
"""

_LIVE = "key = new.key AND (expires IS NULL OR expires > new.now)"
_UNOPPOSED = "NOT EXISTS (SELECT 1 FROM conflicts WHERE number = new.number)"

SET_UP = f"""
PRAGMA temp_store = MEMORY;
PRAGMA fullfsync = ON;
PRAGMA wal_autocheckpoint = 0;
PRAGMA journal_size_limit = {LOG_BYTES};

CREATE TEMP TABLE conflicts (number INTEGER PRIMARY KEY, step INTEGER);
CREATE TEMP TABLE totals (step INTEGER PRIMARY KEY, total INTEGER);
CREATE TEMP TABLE swept (count INTEGER);
CREATE TEMP VIEW steps (step, number, kind, key, value, ttl, now) AS SELECT 0, 0, 0, 0, 0, 0, 0;

CREATE TEMP TRIGGER on_begin INSTEAD OF INSERT ON steps WHEN new.kind = {_BEGIN} BEGIN
    DELETE FROM conflicts;
    DELETE FROM totals;
    DELETE FROM swept;
END;

CREATE TEMP TRIGGER on_require INSTEAD OF INSERT ON steps
WHEN new.kind = {_REQUIRE} AND new.value IS NOT (SELECT value FROM records WHERE key = new.key)
BEGIN
    SELECT RAISE(ABORT, '{UNMET}');
END;

CREATE TEMP TRIGGER on_check INSTEAD OF INSERT ON steps
WHEN new.kind = {CHECK} AND new.value IS NOT (SELECT value FROM records WHERE {_LIVE}) BEGIN
    INSERT OR IGNORE INTO conflicts VALUES (new.number, new.step);
END;

CREATE TEMP TRIGGER on_put INSTEAD OF INSERT ON steps
WHEN new.kind IN ({PUT}, {PUT_UNLISTED}) AND {_UNOPPOSED} BEGIN
    INSERT INTO records VALUES (new.key, new.now + new.ttl, new.value)
    ON CONFLICT (key) DO UPDATE SET expires = excluded.expires, value = excluded.value;
END;

CREATE TEMP TRIGGER on_delete INSTEAD OF INSERT ON steps
WHEN new.kind = {DELETE} AND {_UNOPPOSED} BEGIN
    DELETE FROM records WHERE key = new.key;
END;

CREATE TEMP TRIGGER on_add INSTEAD OF INSERT ON steps WHEN new.kind = {ADD} AND {_UNOPPOSED} BEGIN
    DELETE FROM records WHERE key = new.key AND expires <= new.now;
    INSERT INTO totals VALUES (new.step, CAST(new.value AS INTEGER) + coalesce((
        SELECT CAST(value AS INTEGER) FROM records WHERE key = new.key
        AND value = CAST(CAST(value AS INTEGER) % 1000000000000000000 AS BLOB)
    ), 0));
    INSERT INTO records VALUES (
        new.key, new.now + new.ttl, (SELECT CAST(total AS BLOB) FROM totals WHERE step = new.step)
    ) ON CONFLICT (key) DO UPDATE SET value = excluded.value;
END;

CREATE TEMP TRIGGER on_notify INSTEAD OF INSERT ON steps
WHEN new.kind = {NOTIFY} AND {_UNOPPOSED} BEGIN
    INSERT INTO broadcasts (sent, text) VALUES (new.now, new.key);
END;

-- The last broadcast stays, so that ids never repeat and a gap shows a listener what it missed.
CREATE TEMP TRIGGER on_sweep INSTEAD OF INSERT ON steps WHEN new.kind = {_SWEEP} BEGIN
    DELETE FROM records WHERE rowid IN (
        SELECT rowid FROM records WHERE expires <= new.now LIMIT new.number
    );
    INSERT INTO swept VALUES (changes());
    DELETE FROM broadcasts
    WHERE id < min((SELECT min(id) FROM broadcasts) + new.number, (SELECT max(id) FROM broadcasts))
    AND sent < new.now - {_BROADCAST_SECONDS};
    INSERT INTO swept VALUES (changes());
END;
"""

_NUMBER, _KIND, _KEY, _START, _LENGTH, _TTL = (f"json_extract(value, '$[{n}]')" for n in range(6))

APPLY = f"""
INSERT INTO steps
SELECT NULL, NULL, {_BEGIN}, NULL, NULL, NULL, NULL
UNION ALL
SELECT NULL, NULL, {_REQUIRE}, key, CAST(value AS BLOB), NULL, NULL FROM json_each(:required)
UNION ALL
SELECT key, {_NUMBER}, {_KIND}, {_KEY},
    CASE {_LENGTH} WHEN -1 THEN NULL WHEN 0 THEN x'' ELSE substr(:values, {_START}, {_LENGTH}) END,
    {_TTL}, {_NOW}
FROM json_each(:steps)
UNION ALL
SELECT NULL, :sweep, {_SWEEP}, NULL, NULL, NULL, {_NOW} WHERE :sweep
"""

OUTCOME = """
SELECT json_array(
    json((SELECT json_group_array(step) FROM conflicts)),
    json((SELECT json_group_array(total) FROM (SELECT total FROM totals ORDER BY step))),
    (SELECT coalesce(max(count), 0) FROM swept)
)
"""

JOINS_IN_HEX = sqlite3.sqlite_version_info < (3, 37)
"""Until then, `group_concat` ended its result at the first NUL."""
_PIECE = "hex(records.value)" if JOINS_IN_HEX else "records.value"
_JOINED = f"coalesce(CAST(group_concat({_PIECE}, '') AS BLOB), x'')"
_UNEXPIRED = f"(expires IS NULL OR expires > {_NOW})"

GET = f"""
SELECT json_group_array(coalesce(length(records.value), -1)), {_JOINED}
FROM json_each(?) AS wanted LEFT JOIN records ON records.key = wanted.value AND {_UNEXPIRED}
"""

SCAN = f"""
SELECT json_array(json_group_array(key), json_group_array(length(value))), {_JOINED} FROM (
    SELECT key, value FROM records WHERE key >= ? AND key < ? AND {_UNEXPIRED} ORDER BY key LIMIT ?
) AS records
"""

LAST_BROADCAST = "SELECT coalesce(max(id), 0) FROM broadcasts"
BROADCASTS = "SELECT max(id), json_group_array(text) FROM broadcasts WHERE id > ?"

SET_UP_COPIER = "PRAGMA fullfsync = ON; PRAGMA synchronous = FULL"
HOLD_A_SNAPSHOT = "BEGIN; SELECT count(*) FROM sqlite_master"
HOLD_OFF_WRITERS = "BEGIN IMMEDIATE"
CHECKPOINT = "PRAGMA wal_checkpoint(PASSIVE)"
