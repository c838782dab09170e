-- Applies adjustments, or imports usage. The mode is adjust or import.
--
-- KEYS     for adjust with an id, the last key is the sorted set of the shard's recent ids
-- ARGV[4]  for import: the log entries to add to the one counter; for adjust: an optional id
-- ARGV[5]  the milliseconds for which that id is remembered
-- Returns  0 if the id was used before, and otherwise 1

local function refund_log_entry(counter, window_id, cost)
  -- Merging may have moved the hit's entry to a later time, by less than the entry width.
  local log = counter.log
  local offset = #log + 1
  while offset > 1 and struct.unpack(LOG_ENTRY, log, offset - ENTRY_SIZE) >= window_id do
    offset = offset - ENTRY_SIZE
  end
  if offset > #log then return end
  local time_ms, entry_cost = struct.unpack(LOG_ENTRY, log, offset)
  if time_ms - window_id >= get_merge_interval(counter) then return end
  local entry = entry_cost > cost and struct.pack(LOG_ENTRY, time_ms, entry_cost - cost) or ''
  counter.log = sub(log, 1, offset - 1) .. entry .. sub(log, offset + ENTRY_SIZE)
  counter.used = counter.used - min(entry_cost, cost)
end

local function cancel_in_log(counter, window_id, cost)
  local min_time_ms, archived_log = load_archive(counter)
  for offset = 1, #archived_log, ENTRY_SIZE do
    counter.used = counter.used + select(2, struct.unpack(LOG_ENTRY, archived_log, offset))
  end
  counter.log = archived_log .. counter.log
  refund_log_entry(counter, window_id, cost)
  local full_log = counter.log
  local last_time_ms = full_log ~= '' and struct.unpack(LOG_ENTRY, full_log, #full_log - ENTRY_SIZE + 1)
  set_reserved_until(counter, max(min_time_ms, last_time_ms or 0))
  counter.log = correct_future_times(counter, full_log)
  advance_counter(counter)
  save_archive(counter, min_time_ms, sub(full_log, 1, #full_log - #counter.log))
end

local function refund_usage(counter, window_id, cost)
  if counter.algorithm == TOKEN_BUCKET then
    local tokens, fractions =
      multiply_divide(counter.refill_limit, max(window_id - counter.now_ms, 0), counter.period_ms)
    if tokens >= cost then tokens, fractions = cost, 0 end
    refill_tokens(counter, tokens, fractions)
  elseif not counter.log then
    if window_id == counter.window_end_ms then counter.used = max(counter.used - cost, 0) end
  elseif window_id + counter.period_ms > now_ms then
    refund_log_entry(counter, window_id, cost)
  end
end

local function cancel_reservation(counter, window_id, cost)
  local time_ms, period_ms, refill_limit = counter.now_ms, counter.period_ms, counter.refill_limit
  if counter.log then return cancel_in_log(counter, window_id, cost) end
  if counter.algorithm == TOKEN_BUCKET then
    local full_at_ms = time_ms + (counter.used > 0 and get_time_until_usage(counter, 0) or 0)
    local later_tokens = multiply_divide(refill_limit, max(full_at_ms - window_id, 0), period_ms)
    refund_usage(counter, window_id, max(cost - later_tokens, 0))
    local free_tokens = max(counter.capacity - counter.used, 0)
    local tokens = min(free_tokens, multiply_divide(refill_limit, counter.delay_ms, period_ms) + 1)
    counter.used = counter.used + tokens
    set_reserved_until(counter, time_ms - multiply_divide(tokens, period_ms, max(refill_limit, 1)))
  else
    refund_usage(counter, window_id, cost)
    if counter.used > 0 then return end
    counter.window_end_ms, counter.used = time_ms, counter.capacity
    set_reserved_until(counter, time_ms - period_ms)
  end
  correct_future_times(counter, '')
  advance_counter(counter)
end

local function replay_log_entry(counter, amount, time_ms, tolerance_ms)
  local log, interval_ms, offset = counter.log, get_merge_interval(counter), 1
  local min_time_ms = amount > 0 and time_ms or time_ms - interval_ms - tolerance_ms
  while offset < #log and struct.unpack(LOG_ENTRY, log, offset) < min_time_ms do
    offset = offset + ENTRY_SIZE
  end
  local head, tail, entry_cost = sub(log, 1, offset - 1), sub(log, offset), 0
  if amount > 0 then
    amount = min(amount, MAX_COUNT - counter.used)
    if tail ~= '' and struct.unpack(LOG_ENTRY, tail) - time_ms < interval_ms then
      time_ms, entry_cost = struct.unpack(LOG_ENTRY, tail)
      tail = sub(tail, ENTRY_SIZE + 1)
    end
    counter.used, entry_cost = counter.used + amount, entry_cost + amount
  end
  while amount < 0 and tail ~= '' do
    time_ms, entry_cost = struct.unpack(LOG_ENTRY, tail)
    local refund = min(entry_cost, -amount)
    counter.used, entry_cost, amount = counter.used - refund, entry_cost - refund, amount + refund
    tail = sub(tail, ENTRY_SIZE + 1)
  end
  counter.log = head .. (entry_cost > 0 and struct.pack(LOG_ENTRY, time_ms, entry_cost) or '') .. tail
end

local function replay_usage(counter, amount, expires_at_ms)
  local tolerance_ms = min(MAX_CLOCK_SKEW_MS, floor(counter.period_ms / 2))
  if counter.log then
    replay_log_entry(counter, amount, min(expires_at_ms - counter.period_ms, counter.now_ms), tolerance_ms)
  elseif amount > 0 then
    if counter.algorithm == FIXED and counter.used == 0 then
      counter.window_end_ms, counter.is_new_window = expires_at_ms, true
    end
    add_usage(counter, amount, counter.now_ms)
  elseif counter.algorithm == TOKEN_BUCKET then
    refill_tokens(counter, -amount, 0)
  elseif counter.window_end_ms <= expires_at_ms + tolerance_ms then
    counter.used = max(counter.used + amount, 0)
  end
end

local function apply_adjustment(counter)
  local amount = counter.cost
  if counter.leases_key then return update_lease(counter, amount > 0) end
  local reset_marker = amount < 0 and call('HGET', counter.extension_key, '~' .. counter.name)
  if reset_marker and select(2, cmsgpack.unpack(reset_marker)) > counter.acquired_at_us then return end
  if counter.app_expires_at_ms > 0 then
    local expires_at_ms =
      counter.app_expires_at_ms - tonumber(ARGV[2]) + counter.now_ms - counter.delay_ms
    if counter.name == PAUSE_NAME then
      counter.banned_until_ms = max(counter.banned_until_ms, expires_at_ms)
    else
      replay_usage(counter, amount, expires_at_ms)
    end
  elseif amount > 0 then
    add_usage(counter, amount, counter.now_ms)
  elseif counter.delay_ms > 0 then
    cancel_reservation(counter, counter.window_id, -amount)
  else
    refund_usage(counter, counter.window_id, -amount)
  end
end

-- A marker makes the import idempotent for one period.
local function import_entries(counter, entries)
  local marker = call('HGET', counter.extension_key, '~<' .. counter.name)
  if marker and cmsgpack.unpack(marker) > now_ms then return end
  call('HSET', counter.extension_key, '~<' .. counter.name, cmsgpack.pack(now_ms + counter.period_ms))
  extend_ttl(counter.extension_key, counter.period_ms)
  for offset = 1, #entries, ENTRY_SIZE do
    local time_ms, cost = struct.unpack(LOG_ENTRY, entries, offset)
    if counter.algorithm == FIXED and counter.used == 0 then
      counter.window_end_ms, counter.is_new_window = time_ms + counter.period_ms, true
    end
    add_usage(counter, cost, time_ms)
  end
end

if mode == 'adjust' and ARGV[4] then
  local ids_key, ttl_ms = KEYS[#KEYS], tonumber(ARGV[5])
  if call('ZADD', ids_key, 'NX', now_ms + ttl_ms, ARGV[4]) == 0 then return 0 end
  call('ZREMRANGEBYSCORE', ids_key, '-inf', now_ms)
  extend_ttl(ids_key, ttl_ms)
end

local counter, offset, key_index = nil, 1, 0
while offset < #packed_requests do
  counter, offset, key_index = load_request(offset, key_index, true)
  if mode == 'adjust' then apply_adjustment(counter) else import_entries(counter, ARGV[4]) end
  save_counter(counter) -- before the next request, which may have the same counter
end
return 1
