-- Most acquisitions only increment open fixed or aligned windows that have capacity and no ban. If
-- any counter needs more than that, the loop ends without having written anything.

local key_index, offset, reply, deferred_write = 1, 1, '\1', nil
while mode == 'acquire' and pause_ms == 0 do -- exits only by `break` or `return`
  local name, algorithm, later_ban_count, limit, cost, window_end_ms, period_ms, next_offset =
    struct.unpack('<sBBdddd', packed_requests, offset)
  local key, field, clock_ms = KEYS[key_index], name, now_ms
  local used, state
  if algorithm == FIXED then
    state = call('HGET', key, name)
    if not state then break end
    local rejected_count, banned_until_ms
    window_end_ms, used, rejected_count, banned_until_ms = cmsgpack.unpack(state)
    if banned_until_ms or now_ms >= window_end_ms or window_end_ms > now_ms + period_ms then break end
    used = used + cost
    state = cmsgpack.pack(window_end_ms, used, rejected_count)
  elseif algorithm == ALIGNED then
    key_index = key_index + 2
    field, clock_ms = string.sub(KEYS[key_index], -16), tonumber(ARGV[2])
    used = call('HGET', key, field)
    if not used or call('HGET', KEYS[key_index], name) then break end
    used = used + cost
    state = used
  else
    break
  end
  if used > limit then break end
  reply = reply .. struct.pack(
    STATUS_FORMAT, 0, used, limit - used, window_end_ms - clock_ms, window_end_ms, now_us)
  key_index, offset = key_index + 1, next_offset + 41 + 8 * later_ban_count -- skip the rest
  if offset > #packed_requests then
    call('HSET', key, field, state)
    while deferred_write do
      call('HSET', unpack(deferred_write, 1, 3))
      deferred_write = deferred_write[4]
    end
    return reply
  end
  deferred_write = { key, field, state, deferred_write } -- a linked list
end
