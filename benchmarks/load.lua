-- Sends the requests in a file, and counts the replies that are wrong.
-- Arguments: FILE, the text to replace with a serial number, the first number, then marks:
-- "+text" must be in each reply and "-text" must not.
-- Several requests in FILE, parted by NUL, are each sent once.
local function split(text, separator)
  local pieces, from = {}, 1
  while true do
    local first, last = text:find(separator, from, true)
    pieces[#pieces + 1] = text:sub(from, first and first - 1)
    if not first then return pieces end
    from = last + 1
  end
end

local requests, pieces, serial
local needed, banned, sent = {}, {}, 0
wrong, example = 0, ""

function init(args)
  requests = split(assert(io.open(args[1], "rb")):read("*a"), "\0")
  pieces, serial = split(requests[1], args[2]), tonumber(args[3])
  for n = 4, #args do
    table.insert(args[n]:sub(1, 1) == "+" and needed or banned, args[n]:sub(2))
  end
  io.write("ready\n")
  io.flush()
end

function request()
  sent = sent + 1
  if #requests == 1 then
    return table.concat(pieces, string.format("%.0f", serial + sent))
  end
  return requests[sent] or requests[1]
end

function response(status, _, body)
  local right = status == 200
  for _, mark in ipairs(needed) do right = right and body:find(mark, 1, true) end
  for _, mark in ipairs(banned) do right = right and not body:find(mark, 1, true) end
  if not right then wrong, example = wrong + 1, status .. " " .. body:sub(1, 400) end
end

local only_thread
function setup(thread) only_thread = thread end

function done(summary, latency)
  local errors = summary.errors
  local lost = errors.connect + errors.read + errors.write + errors.timeout
  io.write(string.format("RESULT %d %d %d %d %d %s\n", summary.requests, summary.duration,
    latency:percentile(99), only_thread:get("wrong"), lost, only_thread:get("example")))
end
