"""Redis 6.2 or later. It uses the driver's bare connections, which never send a command twice."""

import secrets
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, NoReturn

from msgspec import json
from redis.asyncio import ConnectionPool
from redis.exceptions import (
    AuthenticationError,
    NoPermissionError,
    ReadOnlyError,
    RedisError,
    ResponseError,
)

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
    split_values,
    store_lost,
)
from adcp_http.store.backends.urls import WRONG_LOGIN, ServerUrl, bad_url

# The scripts of the Redis back end.
#
# A record is a string key that Redis itself expires. One sorted set orders the listed keys for
# `scan`, and another says when each is due to leave the first.
#
# Redis has no snapshots. So while `snapshot` exists, a commit first saves each record that it is
# about to change in the hash `before`, as its expiry, a colon and its value, or as nothing.

UNMET, MAY_EVICT = "unmet", "may evict"
"""What `APPLY` returns instead of an outcome, having done nothing."""

_PREAMBLE = """
local call, prefix = redis.call, ARGV[1] .. ':record:'
local index, expiry = ARGV[1] .. ':index', ARGV[1] .. ':expiry'
local snapshot, before = ARGV[1] .. ':snapshot', ARGV[1] .. ':before'
local function clock()
    local time = call('TIME')
    return time[1] * 1000 + math.floor(time[2] / 1000)
end
"""

SNAPSHOT_SECONDS = 120
"""It ends by itself when its reader has been silent for this long."""

# Redis does not roll a script back. It refuses one that is out of memory or disk at its first
# write or not at all, and no later command here can fail.
APPLY = f"""{_PREAMBLE}
for key, text in pairs(cjson.decode(ARGV[6])) do
    if call('GET', prefix .. key) ~= text then return '{UNMET}' end
end
if ARGV[7] == '1' then
    local memory = redis.pcall('INFO', 'memory')
    local policy = type(memory) == 'string' and string.match(memory, 'maxmemory_policy:(%S+)')
    if policy and policy ~= 'noeviction' then return '{MAY_EVICT}' end
end

local steps, values, sweep, channel = cjson.decode(ARGV[2]), ARGV[3], ARGV[4], ARGV[5]
local now = clock()
local conflicts, totals, broadcasts, failed = {{}}, {{}}, {{}}, -1

local function save_records()
    for _, step in ipairs(steps) do
        local kind, key = step[2], step[3]
        if kind ~= {CHECK} and kind ~= {NOTIFY} then
            local value, left = call('GET', prefix .. key), call('PTTL', prefix .. key)
            local due = left < 0 and '' or string.format('%.0f', now + left)
            call('HSETNX', before, key, value and due .. ':' .. value or '')
        end
    end
    call('PEXPIRE', before, {2000 * SNAPSHOT_SECONDS})
end

-- If this user lacks a right, it is the snapshot that fails, and not the commit.
if redis.pcall('GET', snapshot) and not pcall(save_records) then redis.pcall('DEL', snapshot) end

local function unlist(key)
    call('ZREM', index, key)
    call('ZREM', expiry, key)
end

local function delete(key)
    call('DEL', prefix .. key)
    unlist(key)
end

local function put(key, value, ttl, listed)
    local due
    if ttl == cjson.null then
        call('SET', prefix .. key, value)
    elseif ttl > 0 then
        due = string.format('%.0f', now + math.ceil(ttl * 1000))
        call('SET', prefix .. key, value, 'PXAT', due)
    else
        return delete(key)
    end
    if not listed then return unlist(key) end
    if due then call('ZADD', expiry, due, key) else call('ZREM', expiry, key) end
    call('ZADD', index, '0', key)
end

local function add(key, amount, ttl)
    local count = call('GET', prefix .. key)
    if not count then
        put(key, amount, ttl, true)
        return amount
    end
    local digits = string.match(count, '^%-?([1-9]%d*)$')
    if not digits or #digits > 18 then call('SET', prefix .. key, '0', 'KEEPTTL') end
    call('INCRBY', prefix .. key, amount)
    return call('GET', prefix .. key)
end

for position, step in ipairs(steps) do
    local number, kind, key, start, length, ttl = unpack(step)
    if number ~= failed then
        local value = length >= 0 and string.sub(values, start, start + length - 1)
        if kind == {CHECK} then
            if call('GET', prefix .. key) ~= value then
                failed, conflicts[#conflicts + 1] = number, position - 1
            end
        elseif kind == {PUT} or kind == {PUT_UNLISTED} then put(key, value, ttl, kind == {PUT})
        elseif kind == {DELETE} then delete(key)
        elseif kind == {ADD} then totals[#totals + 1] = add(key, value, ttl)
        else broadcasts[#broadcasts + 1] = key
        end
    end
end

local expired = {{}}
if sweep ~= '0' then
    expired = call('ZRANGEBYSCORE', expiry, '-inf', now - 1, 'LIMIT', '0', sweep)
    for _, key in ipairs(expired) do delete(key) end
end
for _, broadcast in ipairs(broadcasts) do call('PUBLISH', channel, broadcast) end
return '[[' .. table.concat(conflicts, ',') .. '],[' .. table.concat(totals, ',') .. '],'
    .. #expired .. ']'
"""

# Returns the keys that it looked at, the lengths of their values, and the values joined.
SCAN = f"""{_PREAMBLE}
local keys = call('ZRANGEBYLEX', index, '[' .. ARGV[2], '(' .. ARGV[3], 'LIMIT', '0', ARGV[4])
local lengths, values = {{}}, {{}}
for position, key in ipairs(keys) do
    local value = call('GET', prefix .. key)
    lengths[position], values[position] = value and #value or -1, value or ''
    if not value then redis.pcall('ZREM', index, key) end
end
return {{table.concat(keys, '\\0'), '[' .. table.concat(lengths, ',') .. ']', table.concat(values)}}
"""

# Returns, for as many of the keys as fit, the lengths of their values, the milliseconds that each
# has left, and the values joined. Or nothing, if it is to read a snapshot that has ended.
READ = f"""{_PREAMBLE}
local keys, most, reader, now = cjson.decode(ARGV[2]), tonumber(ARGV[3]), ARGV[4], clock()
if reader ~= '' then
    if call('GET', snapshot) ~= reader then return false end
    call('PEXPIRE', snapshot, {1000 * SNAPSHOT_SECONDS})
    call('PEXPIRE', before, {2000 * SNAPSHOT_SECONDS})
end
local changed = reader ~= '' and call('HLEN', before) > 0
local lengths, lives, values, size = {{}}, {{}}, {{}}, 0
for position, key in ipairs(keys) do
    local saved, value, left = changed and call('HGET', before, key), nil, -1
    if not saved then
        value, left = call('GET', prefix .. key), call('PTTL', prefix .. key)
    elseif saved ~= '' then
        local due = string.match(saved, '^%d*')
        if due ~= '' then left = due - now end
        if due == '' or left > 0 then value = string.sub(saved, #due + 2) end
    end
    lengths[position], values[position] = value and #value or -1, value or ''
    lives[position] = left < 0 and 'null' or string.format('%.0f', left)
    size = size + #values[position]
    if size >= most then break end
end
return {{
    '[[' .. table.concat(lengths, ',') .. '],[' .. table.concat(lives, ',') .. ']]',
    table.concat(values)
}}
"""

BEGIN_SNAPSHOT = f"""{_PREAMBLE}
call('DEL', before)
call('SET', snapshot, ARGV[2], 'EX', {SNAPSHOT_SECONDS})
"""

END_SNAPSHOT = f"""{_PREAMBLE}
if call('GET', snapshot) == ARGV[2] then call('DEL', snapshot, before) end
"""

# Each returns the next cursor, and the keys that it came upon, as one string.
LIVE_KEYS = f"""{_PREAMBLE}
local found = call('SCAN', ARGV[2], 'MATCH', prefix .. '*', 'COUNT', {PAGE_RECORDS})
for position, name in ipairs(found[2]) do found[2][position] = string.sub(name, #prefix + 1) end
return {{found[1], table.concat(found[2], '\\0')}}
"""

SAVED_KEYS = f"""{_PREAMBLE}
local found, keys = call('HSCAN', before, ARGV[2], 'COUNT', {PAGE_RECORDS // 10}), {{}}
for position = 1, #found[2], 2 do keys[#keys + 1] = found[2][position] end
return {{found[1], table.concat(keys, '\\0')}}
"""

ROLL_CALL = ":workers"
"""A worker listens on this second channel too, unless it is of the first release."""
OLD_WORKERS = (
    "return redis.call('PUBLISH', ARGV[2], ARGV[4]) - redis.call('PUBLISH', ARGV[3], ARGV[4])"
)
FOR_NOBODY = "nobody 0  "
FENCED = 1000
"""Added to the format, so that the first release, which checks no identity, cannot connect."""


def trials(namespace: str, channel: str) -> list[tuple[str, ...]]:
    """Each command that the store uses, in a form that tests the right to it and changes nothing.

    Redis looks at rights before arguments, and no record has a name that is not ASCII.
    """
    absent, index, expiry = f"{namespace}:record:é", f"{namespace}:index", f"{namespace}:expiry"
    return [
        ("PING",),
        ("TIME",),
        ("EVAL", "return", "0"),
        ("GET", absent),
        ("MGET", absent),
        ("DEL", absent),
        ("GET", f"{namespace}:format"),
        ("SET", absent, "", "XX"),
        ("INCRBY", absent, "no number"),
        *[("ZADD", each, "XX", "0", "é") for each in (index, expiry)],
        *[("ZREM", each, "é") for each in (index, expiry)],
        ("ZRANGEBYLEX", index, "+", "+"),
        ("ZRANGEBYSCORE", expiry, "0", "0"),
        ("PUBLISH", channel, FOR_NOBODY),
        ("PUBLISH", channel + ROLL_CALL, FOR_NOBODY),
        ("SUBSCRIBE", channel),
    ]


SAFE_SETTINGS = {
    "maxmemory-policy": "noeviction",
    "appendonly": "yes",
    "appendfsync": "always",
    "no-appendfsync-on-rewrite": "no",
}
OLDEST = (6, 2)
SCAN_BATCH = 1000
"""Keys that one script looks at. Redis does nothing else meanwhile."""
SORTED_BYTES = 12 * 2**20
"""A dump sorts this much of its keys at a time. In Redis's order, they fill a B-tree far slower."""


class _NotPrimary(StoreRefused, ReadOnly):
    """After a fail-over, a new connection may reach the primary."""


class Redis(Backend):
    def __init__(self, url: str) -> None:
        self._url = ServerUrl(url, list(SAFE_SETTINGS))
        self.name = self._url.shown
        self._evictions: dict[str, int] = {}
        """For each run of a server, the fewest evicted keys that it has reported."""
        if self._url.parts.username and self._url.parts.password is None:
            raise bad_url(url, "a password follows a colon, as in redis://:password@host")
        if not (self._url.parts.path.strip("/") or "0").isdecimal():
            raise bad_url(url, "its path is the number of a database, as in redis://host/0")
        for name in self._url.parameters:
            if name not in ("db", "username", "password") and not name.startswith("ssl_"):
                known = "its parameters are namespace, dangerously_ignore and ssl_*"
                raise bad_url(url, f"remove {self._url.naming(name)}: {known}")
        if "," in self._url.parts.netloc.rpartition("@")[2]:
            raise bad_url(url, "name one host, which always leads to the primary")
        try:
            self._pool = ConnectionPool.from_url(
                self._url.for_driver(), protocol=2, socket_timeout=None
            )
            self.connection()
        except (TypeError, ValueError, RedisError):
            raise bad_url(url, "check its parameters; ssl_* ones need rediss://") from None

    def connection(self) -> Connection:
        return _RedisConnection(self._pool, self._url, self._evictions)


class _RedisConnection(Connection):
    def __init__(self, pool: ConnectionPool, url: ServerUrl, evictions: dict[str, int]) -> None:
        self._redis = pool.connection_class(**pool.connection_kwargs)
        self._pool = pool
        self._url = url
        self._evictions = evictions
        self._prefix = f"{url.namespace}:record:"
        # Channels, unlike keys, are common to all of a server's databases.
        self._channel = f"{url.namespace}:broadcasts:{self._redis.db}"
        self._roll_call = self._channel + ROLL_CALL
        self._format = f"{url.namespace}:format"
        self._snapshot = ""

    async def prepare(self) -> None:
        await self._log_in()
        await self._require_rights()
        found = await self._call("GET", self._format)
        await self.vet()
        if found is None and not await self._call("SET", self._format, FORMAT, "NX"):
            found = await self._call("GET", self._format)
        require_format(int(found or FORMAT) % FENCED)

    async def is_lost(self) -> bool:
        with suppress(RedisError, OSError):
            return not self._redis.is_connected or await self._redis.can_read()
        return True

    async def reaches_primary(self) -> bool:
        with suppress(ResponseError):  # Every user may say HELLO, but a proxy may not know it.
            return b"replica" not in await self._call("HELLO", 2)
        return True

    async def get(self, keys: list[str]) -> list[bytes | None]:
        values: list[bytes | None] = await self._call("MGET", *[self._prefix + key for key in keys])
        return values

    async def scan(self, ranges: Sequence[Range]) -> list[Rows]:
        return [await self._scan(*each) for each in ranges]

    async def _scan(self, above: str, below: str, limit: int) -> Rows:
        page: Rows = []
        batch = min(limit, SCAN_BATCH)
        while True:
            names, lengths, joined = await self._run(SCAN, above, below, batch)
            keys, values = names.decode().split("\0"), split_values(json.decode(lengths), joined)
            page += [
                (key, value) for key, value in zip(keys, values, strict=False) if value is not None
            ]
            if len(page) >= limit or len(values) < batch:
                return page[:limit]
            above, batch = keys[-1] + "\x01", min(batch * 2, SCAN_BATCH)

    async def apply(self, plan: Plan) -> Outcome | None:
        steps, required = json.encode(plan.steps), json.encode(plan.required)
        # Eviction loses keys at once, so it cannot wait for the next `vet`.
        no_eviction = int("maxmemory-policy" not in self._url.waived)
        arguments = steps, plan.values, plan.sweep, self._channel, required, no_eviction
        outcome = (await self._run(APPLY, *arguments)).decode()
        if outcome == MAY_EVICT:
            await self.vet()
        return None if outcome in (UNMET, MAY_EVICT) else Outcome(*json.decode(outcome))

    async def watch(self, ready: Callable[[], None], hear: Callable[[str], None]) -> NoReturn:
        await self._call("SUBSCRIBE", self._channel, self._roll_call)
        ready()
        while True:
            reply = await self._redis.read_response(timeout=HEARTBEAT)
            if reply is None:
                await self._redis.send_command("PING")
                reply = await self._redis.read_response(timeout=TIMEOUT)
            if reply is None:
                raise TimeoutError
            if reply[0] == b"message" and reply[1].decode() == self._channel:
                hear(reply[2].decode())

    async def close(self) -> None:
        await self._redis.disconnect()

    async def count(self) -> None:
        return None

    async def dump(self) -> AsyncIterator[list[Record]]:
        # A record that was deleted before the first walk reached it turns up in the second.
        for walk in [LIVE_KEYS, SAVED_KEYS] if self._snapshot else [LIVE_KEYS]:
            cursor, size = None, 0
            keys: list[str] = []
            while cursor != b"0":
                cursor, names = await self._run(walk, cursor or 0)
                keys += names.decode().split("\0") if names else []
                size += len(names)
                if size >= SORTED_BYTES or cursor == b"0":
                    keys.sort()
                    while keys:
                        page, unread = await self._read(keys[:PAGE_RECORDS], PAGE_BYTES)
                        keys[:PAGE_RECORDS], size = unread, 0
                        yield page
                yield (await self._read([], 0))[0]  # It keeps a snapshot alive, or finds it ended.

    async def look_up(self, keys: list[str]) -> list[Record]:
        return (await self._read(keys, sys.maxsize))[0]

    @asynccontextmanager
    async def snapshot(self) -> AsyncIterator[None]:
        await self._require_no_old_workers()
        self._snapshot = reader = secrets.token_hex(8)
        await self._run(BEGIN_SNAPSHOT, reader)
        try:
            yield
        finally:
            self._snapshot = ""
            with suppress(RedisError, OSError):
                await self._run(END_SNAPSHOT, reader)

    async def fence(self, exempt: str, reason: str) -> None:
        await self._call("SET", self._format, FENCED + FORMAT)
        await self._require_no_old_workers()

    async def unfence(self) -> None:
        await self._call("SET", self._format, FORMAT)

    async def _require_no_old_workers(self) -> None:
        if (count := await self._run(OLD_WORKERS, self._channel, self._roll_call, FOR_NOBODY)) > 0:
            raise StoreRefused(
                f"an older adcp-http is using it ({count} connected), and on Redis its workers"
                " cannot take part in a copy: stop or upgrade them first"
            )

    async def _read(self, keys: list[str], most_bytes: int) -> tuple[list[Record], list[str]]:
        """The records, and the keys that there was no room for."""
        reply = await self._run(READ, json.encode(keys), most_bytes, self._snapshot)
        if reply is None:
            raise StoreRefused(
                "its snapshot has ended. Another copy began, Redis is out of memory, or the"
                " workers' user lacks the rights +pttl +hsetnx +pexpire"
            )
        lengths, lives = json.decode(reply[0])
        found = zip(keys, split_values(lengths, reply[1]), lives, strict=False)
        page = [
            (key, value, left and left / 1000) for key, value, left in found if value is not None
        ]
        return page, keys[len(lengths) :]

    async def _call(self, *command: str | bytes | int) -> Any:
        await self._redis.send_command(*command)
        return await self._redis.read_response()

    async def _run(self, script: str, *arguments: str | bytes | int) -> Any:
        try:
            return await self._call("EVAL", script, 0, self._url.namespace, *arguments)
        except ReadOnlyError as error:  # A script meets this at its first write.
            raise ReadOnly(str(error)) from None

    async def _log_in(self) -> None:
        self._url.require_files("ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile")
        try:
            await self._redis.connect()  # type: ignore[no-untyped-call]
        except AuthenticationError as error:
            raise StoreRefused(f"{str(error).rstrip('.')}: {WRONG_LOGIN}") from None
        except RedisError as error:
            cause = str(error).partition(", with args")[0].rstrip(".")  # They hold the password.
            if "certificate verify failed" in cause:
                raise StoreRefused(f"{cause}: name its authority with ssl_ca_certs") from None
            if isinstance(error, ResponseError) and not cause.startswith("BUSY"):
                raise StoreRefused(f"{cause}: check the URL's user and database") from None
            raise

    async def _require_rights(self) -> None:
        """A script that lacks a right stops half-way, and Redis keeps what it has written."""
        commands = trials(self._url.namespace, self._channel)
        # It ends subscribed, so it needs a connection of its own.
        trial = self._pool.connection_class(**self._pool.connection_kwargs)
        lacking = []
        try:
            await trial.send_packed_command(trial.pack_commands(commands))
            for command, *_ in commands:
                try:
                    await trial.read_response()
                except AuthenticationError:
                    raise StoreRefused(f"it wants a password: {WRONG_LOGIN}") from None
                except ResponseError as error:
                    if isinstance(error, NoPermissionError) or "unknown command" in str(error):
                        lacking.append(self._right_for(command, str(error)))
        finally:
            await trial.disconnect(nowait=True)
        if lacking:
            rights = " ".join(dict.fromkeys(lacking))
            raise StoreRefused(f"its user lacks rights: grant them with ACL SETUSER name {rights}")

    def _right_for(self, command: str, denial: str) -> str:
        if "to access" not in denial:
            return f"+{command.lower()}"
        return f"{'&' if command in ('PUBLISH', 'SUBSCRIBE') else '~'}{self._url.namespace}:*"

    async def vet(self) -> None:
        info: dict[str, str] = {}
        with suppress(ResponseError):
            lines = (await self._call("INFO")).decode().splitlines()
            info = dict(line.split(":", 1) for line in lines if ":" in line)
        self.server = info.get("run_id", "")
        if info.get("cluster_enabled") == "1" or info.get("role") == "slave":
            raise _NotPrimary("it is a cluster or a replica: name a single primary")
        if (version := info.get("redis_version")) and tuple(map(int, version.split("."))) < OLDEST:
            raise StoreRefused(f"it is Redis {version}: upgrade to 6.2 or later")

        # A managed Redis may forbid CONFIG. INFO shows the two settings that matter most.
        found = {}
        if "maxmemory_policy" in info:
            found["maxmemory-policy"] = info["maxmemory_policy"]
        if "aof_enabled" in info:
            found["appendonly"] = "yes" if info["aof_enabled"] == "1" else "no"
        with suppress(ResponseError):
            words = [word.decode() for word in await self._call("CONFIG", "GET", "*appendfsync*")]
            found.update(zip(words[::2], words[1::2], strict=True))
        self._url.vet(found, SAFE_SETTINGS)
        if "evicted_keys" in info and "maxmemory-policy" not in self._url.waived:
            self._require_none_evicted(int(info["evicted_keys"]))

    def _require_none_evicted(self, count: int) -> None:
        """Restoring the policy brings no key back, and the identity may well have been spared."""
        before = self._evictions[self.server] = min(count, self._evictions.get(self.server, count))
        if count > before:
            raise store_lost(f"Redis has evicted {count - before} keys")
