"""The scripts of the Redis back end.

A record is a string key that Redis itself expires. One sorted set orders the listed keys for
`scan`, and another says when each is due to leave the first.
"""

from adcp_http.store.backend import ADD, CHECK, DELETE, PUT, PUT_UNLISTED

UNMET, MAY_EVICT = "unmet", "may evict"
"""What `APPLY` returns instead of an outcome, having done nothing."""

_PREAMBLE = """
local call, prefix = redis.call, ARGV[1] .. ':record:'
local index, expiry = ARGV[1] .. ':index', ARGV[1] .. ':expiry'
"""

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
local time = call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local conflicts, totals, broadcasts, failed = {{}}, {{}}, {{}}, -1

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
        ("PUBLISH", channel, "nobody 0  "),
        ("SUBSCRIBE", channel),
    ]
