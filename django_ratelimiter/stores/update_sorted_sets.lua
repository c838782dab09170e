-- Updates and reads sorted sets. stores/sorted_sets.py is the Python equivalent.
--
-- KEYS     the sorted sets
-- ARGV[1]  the app's time, in Unix milliseconds
-- ARGV[2]  JSON, with the fields of one SortedSetUpdate for each key. Its two mappings are lists
--          of {member, number}. If both are empty, the set is read.
-- Returns  for each key, what was read: member, score, member, score...

local call, now_ms, results = redis.call, tonumber(ARGV[1]), {}

for index, update in ipairs(cjson.decode(ARGV[2])) do
  local key, max_size, ttl_ms, increments, expirations = KEYS[index], unpack(update)
  results[index] = {}
  if #increments + #expirations == 0 then
    results[index] = call('ZRANGE', key, max_size > 0 and -max_size or 0, -1, 'WITHSCORES')
  else
    for _, entry in ipairs(increments) do call('ZADD', key, 'INCR', entry[2], entry[1]) end
    for _, entry in ipairs(expirations) do call('ZADD', key, entry[2], entry[1]) end
    if #expirations > 0 then call('ZREMRANGEBYSCORE', key, '-inf', now_ms) end
    call('ZREMRANGEBYRANK', key, 0, -max_size - 1)
    if ttl_ms > 0 and call('PTTL', key) < ttl_ms then call('PEXPIRE', key, ttl_ms) end
  end
end
return results
