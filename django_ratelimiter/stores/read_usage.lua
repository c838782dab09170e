-- Reads, and optionally deletes, the counters of one key. clock.lua is prepended.
--
-- KEYS     the primary hash, the extension hash, then the aligned buckets that may have a count
-- ARGV[1]  read or reset
-- ARGV[n]  the name prefixes that select counters
-- Returns  now_ms; for each hash, {name, state...} of each counter; and the count in each bucket

local call, is_reset = redis.call, ARGV[1] == 'reset'
local states, counts = {}, {}

local function matches_prefix(name)
  -- Skip markers, and the algorithms of later releases.
  if not string.find(name, '^[^~].*[FASTCN]$') then return false end
  for index = 2, #ARGV do
    if string.sub(name, 1, #ARGV[index]) == ARGV[index] then return true end
  end
end

-- The marker makes a later refund skip a hit that preceded the reset.
local function write_reset_marker(name, ttl_ms)
  if ttl_ms <= 0 then return end
  call('HSET', KEYS[2], '~' .. name, cmsgpack.pack(now_ms + ttl_ms, now_us))
  if call('PTTL', KEYS[2]) < ttl_ms then call('PEXPIRE', KEYS[2], ttl_ms) end
end

for key_index = 1, 2 do
  local fields, matches = call('HGETALL', KEYS[key_index]), {}
  for index = 1, #fields, 2 do
    local name = fields[index]
    if matches_prefix(name) then
      local row = { name, cmsgpack.unpack(fields[index + 1]) }
      matches[#matches + 1] = row
      if is_reset then
        local window_end_ms, expires_at_ms = row[2], row[10]
        call('HDEL', KEYS[key_index], name)
        write_reset_marker(name, (expires_at_ms or window_end_ms) - now_ms)
      end
    end
  end
  states[key_index] = matches
end

local member = string.sub(KEYS[1], -16)
for key_index = 3, #KEYS do
  local bucket_key = KEYS[key_index]
  local count = tonumber(call('HGET', bucket_key, member) or 0)
  counts[key_index - 2] = count
  if is_reset and count > 0 then
    call('HSET', bucket_key, member, 0)
    write_reset_marker(string.match(bucket_key, '([^:]+):%d+$'), call('PTTL', bucket_key))
  end
end

return { now_ms, states, counts }
