-- For direct calls: sets `pause_ms` to the rest of any pause of their one key.

do
  local _, first_algorithm = struct.unpack('<sB', packed_requests)
  local state = call('HGET', KEYS[first_algorithm == ALIGNED and 3 or 1], PAUSE_NAME)
  if state then
    local _, _, _, banned_until_ms = cmsgpack.unpack(state)
    pause_ms = math.max((banned_until_ms or 0) - now_ms, 0)
  end
end
