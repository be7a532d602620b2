PRAGMA journal_mode = wal;
PRAGMA application_id = 1097089872;
PRAGMA user_version = 1;
CREATE TABLE records (key TEXT PRIMARY KEY, expires REAL, value BLOB NOT NULL);
CREATE INDEX records_by_expiry ON records (expires) WHERE expires IS NOT NULL;
CREATE TABLE broadcasts (id INTEGER PRIMARY KEY, sent REAL, text TEXT);
