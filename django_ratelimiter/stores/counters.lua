-- Loads, changes and saves counters. core/algorithms.py is the Python equivalent, and documents the
-- state and the functions of the same names.

local floor, min, max, sub = math.floor, math.min, math.max, string.sub
local LOG_ENTRY, ENTRY_SIZE, MAX_COUNT = '<dd', 16, 2 ^ 52
local MAX_CLOCK_SKEW_MS, CALENDAR_FORMAT = 1000, '<dd'

-- Return the quotient and remainder of a * b / divisor, exactly, even if a * b exceeds 2^53.
local function multiply_divide(a, b, divisor)
  a = a + 0.0 -- in a Lua with 64-bit integers, an integer product would overflow
  local product = a * b
  if product < 2 ^ 52 then
    local quotient = floor(product / divisor)
    return quotient, product - quotient * divisor
  end
  local half = floor(b / 2)
  local quotient, remainder = multiply_divide(a, half, divisor)
  quotient, remainder = quotient * 2, remainder * 2 + (b - half * 2) * a
  local carry = floor(remainder / divisor)
  return quotient + carry, remainder - carry * divisor
end

-- Raise the TTL of `key` to at least `ttl_ms`, and return the previous TTL.
local function extend_ttl(key, ttl_ms)
  local previous_ttl_ms = call('PTTL', key)
  if previous_ttl_ms < ttl_ms then call('PEXPIRE', key, ttl_ms) end
  return previous_ttl_ms
end

local function get_retention_end(counter)
  -- A log has no refill, so that field holds the expiry of the format 1 state that it replaced.
  local v1_expires_at_ms = counter.log and counter.refill_remainder or 0
  return max(counter.banned_until_ms, counter.ban_grace_until_ms, v1_expires_at_ms,
    counter.ban_count_expires_at_ms or 0)
end

local function is_active(counter)
  return counter.used > 0 or counter.rejected_count > 0
    or get_retention_end(counter) > counter.now_ms - counter.delay_ms
end

-- Refill `tokens + fractions / period_ms` tokens, where `fractions < period_ms`.
local function refill_tokens(counter, tokens, fractions)
  local remainder = counter.refill_remainder + fractions
  if remainder >= counter.period_ms then
    tokens, remainder = tokens + 1, remainder - counter.period_ms
  end
  counter.used, counter.refill_remainder = counter.used - tokens, remainder
  if counter.used <= 0 then counter.used, counter.refill_remainder = 0, 0 end
end

local function get_time_until_usage(counter, max_usage)
  if counter.algorithm == TOKEN_BUCKET then
    local refill_limit = counter.refill_limit
    local wait_ms, remainder =
      multiply_divide(counter.used - max_usage, counter.period_ms, refill_limit)
    return min(wait_ms - floor((counter.refill_remainder - remainder) / refill_limit), 2 ^ 42)
  end
  if counter.leases_key then return counter.refilled_at_ms - now_ms end
  local log = counter.log
  if not log then return (counter.closes_at_ms or counter.window_end_ms) - counter.now_ms end
  -- The usage reaches 0 when the last entry expires, so that case starts at the last entry.
  local usage, offset = counter.used, max_usage > 0 and 1 or #log - ENTRY_SIZE + 1
  local time_ms, cost
  repeat
    time_ms, cost, offset = struct.unpack(LOG_ENTRY, log, offset)
    usage = usage - cost
  until usage <= max_usage or offset > #log
  return time_ms + counter.period_ms - counter.now_ms
end

local function get_merge_interval(counter)
  return max(floor(counter.period_ms / 60), 1)
end

-- Acquire or renew the lease `counter.window_id` if `is_held`, and otherwise release it.
local function update_lease(counter, is_held)
  local key, member = counter.leases_key, struct.pack('<d', counter.window_id)
  -- A reset or an eviction deletes only the state. Its leases no longer count.
  if counter.is_new and call('PTTL', key) ~= -2 then call('UNLINK', key) end
  if is_held then
    call('ZADD', key, now_ms + counter.period_ms, member)
    call('ZREMRANGEBYSCORE', key, '-inf', now_ms)
    extend_ttl(key, counter.period_ms)
    counter.refilled_at_ms = max(counter.refilled_at_ms, now_ms + counter.period_ms)
  else
    call('ZREM', key, member)
  end
  counter.used = call('ZCOUNT', key, now_ms + 1, '+inf')
end

local function add_usage(counter, cost, time_ms)
  if counter.leases_key then return update_lease(counter, true) end
  cost = min(cost, MAX_COUNT - counter.used)
  counter.used = counter.used + cost
  if counter.algorithm == TOKEN_BUCKET then counter.refill_limit = max(counter.limit, 1) end
  local log = counter.log
  if not log then return end
  if log ~= '' then
    local width_ms = (counter.is_soft or counter.capacity > 60) and get_merge_interval(counter) or 1
    local last_time_ms, last_cost = struct.unpack(LOG_ENTRY, log, #log - ENTRY_SIZE + 1)
    if floor(last_time_ms / width_ms) >= floor(time_ms / width_ms) then
      log, time_ms, cost = sub(log, 1, -ENTRY_SIZE - 1), max(last_time_ms, time_ms), cost + last_cost
    end
  end
  counter.log, counter.entry_time_ms = log .. struct.pack(LOG_ENTRY, time_ms, cost), time_ms
end

local function migrate_v1_sliding_state(counter, expires_at_ms)
  local period_ms, previous_count = counter.period_ms, counter.refill_remainder -- as in format 1
  if now_ms >= counter.window_end_ms then
    counter.window_end_ms = counter.window_end_ms + period_ms
    previous_count = now_ms < counter.window_end_ms and counter.used or 0
    counter.used, counter.rejected_count = 0, 0
  end
  local overlap_ms = max(min(counter.window_end_ms - now_ms, period_ms), 0)
  local previous_share, remainder = multiply_divide(previous_count, overlap_ms, period_ms)
  previous_share = previous_share + min(remainder, 1)
  local previous_time_ms, log = min(counter.window_end_ms - period_ms, now_ms), ''
  if previous_share > 0 then log = struct.pack(LOG_ENTRY, previous_time_ms, previous_share) end
  if counter.used > 0 then log = log .. struct.pack(LOG_ENTRY, now_ms, counter.used) end
  counter.used, counter.refill_remainder = counter.used + previous_share, expires_at_ms
  return log
end

local function expire_log_entries(counter, log)
  local offset = 1
  while offset < #log do
    local time_ms, cost = struct.unpack(LOG_ENTRY, log, offset)
    if time_ms + counter.period_ms > counter.now_ms then break end
    counter.used, offset = counter.used - cost, offset + ENTRY_SIZE
  end
  counter.log = offset > 1 and sub(log, offset) or log
end

-- After the clock has stepped back, make the stored usage count from now. Return the log.
local function correct_future_times(counter, log)
  local now_ms = counter.now_ms
  local max_time_ms = now_ms + MAX_CLOCK_SKEW_MS
  if counter.window_end_ms > max_time_ms + counter.period_ms then
    counter.window_end_ms = now_ms + counter.period_ms
  end
  if counter.refilled_at_ms > max_time_ms then counter.refilled_at_ms = now_ms end
  if log == '' or struct.unpack(LOG_ENTRY, log, #log - ENTRY_SIZE + 1) <= max_time_ms then
    return log
  end
  local corrected_log = ''
  for offset = 1, #log, ENTRY_SIZE do
    local time_ms, cost = struct.unpack(LOG_ENTRY, log, offset)
    corrected_log = corrected_log .. struct.pack(LOG_ENTRY, min(time_ms, now_ms), cost)
  end
  return corrected_log
end

-- An anchor that has moved into the open window closes it at that time. A calendar window has no
-- refill, so `refilled_at_ms` holds its start.
local function advance_calendar_window(counter, next_window_end_ms)
  local origin_ms, end_ms = counter.origin_ms, counter.window_end_ms
  local start_ms = counter.refilled_at_ms > 0 and counter.refilled_at_ms or end_ms - counter.period_ms
  local has_moved = end_ms ~= next_window_end_ms and start_ms < origin_ms and origin_ms < end_ms
  local closes_at_ms = has_moved and origin_ms or end_ms
  if counter.now_ms >= closes_at_ms then
    counter.window_end_ms, counter.used, counter.rejected_count = next_window_end_ms, 0, 0
    counter.refilled_at_ms = max(counter.next_window_start_ms, closes_at_ms)
  elseif has_moved then
    counter.closes_at_ms = closes_at_ms
  end
end

-- Advance a counter whose windows do not follow the app's clock to `counter.now_ms`.
local function advance_counter(counter)
  local algorithm, time_ms = counter.algorithm, counter.now_ms
  if time_ms >= counter.window_end_ms then
    counter.window_end_ms = time_ms + counter.period_ms
    counter.rejected_count, counter.is_new_window = 0, true
    if algorithm == FIXED then counter.used = 0 end
  end
  if algorithm == TOKEN_BUCKET then
    local elapsed_ms = time_ms - counter.refilled_at_ms
    counter.refill_limit = max(counter.refill_limit or 0, counter.limit) -- a higher rate applies at once
    counter.refilled_at_ms = max(counter.refilled_at_ms, time_ms)
    if counter.used > 0 and elapsed_ms > 0 then
      refill_tokens(counter, multiply_divide(counter.refill_limit, elapsed_ms, counter.period_ms))
    end
  elseif algorithm == SLIDING then
    expire_log_entries(counter, counter.log)
  end
end

-- Read the stored state into `counter`, and advance it to `counter.now_ms`.
local function load_counter(counter, key_index, next_window_end_ms)
  local algorithm = counter.algorithm
  local state = call('HGET', counter.key, counter.name)
  counter.is_new = not state
  if counter.is_new and algorithm == SLIDING then state = call('HGET', KEYS[key_index], counter.name) end
  local log, refilled_at_ms, refill_limit
  if state then
    local banned_until_ms, ban_grace_until_ms, refill_remainder, expires_at_ms, ban_count, ban_count_expires_at_ms
    counter.window_end_ms, counter.used, counter.rejected_count, banned_until_ms,
      ban_grace_until_ms, refill_remainder, refilled_at_ms, refill_limit, expires_at_ms, log,
      ban_count, ban_count_expires_at_ms = cmsgpack.unpack(state)
    if ban_count then
      counter.ban_count, counter.ban_count_expires_at_ms = ban_count, ban_count_expires_at_ms
    end
    if banned_until_ms then -- a fixed window without a ban stores only the first three fields
      counter.banned_until_ms, counter.ban_grace_until_ms = banned_until_ms, ban_grace_until_ms
      counter.refill_remainder, counter.refilled_at_ms = refill_remainder, refilled_at_ms
    end
    if counter.is_new then log = migrate_v1_sliding_state(counter, expires_at_ms) end
    if next_window_end_ms == 0 and algorithm ~= CONCURRENT then
      local reserved_until_ms = counter.refilled_at_ms
      if reserved_until_ms > now_ms and counter.ban_grace_until_ms >= reserved_until_ms then
        counter.now_ms, counter.delay_ms = reserved_until_ms, reserved_until_ms - now_ms
      end
      log = correct_future_times(counter, log or '')
    end
  end

  if algorithm == ALIGNED then
    -- The count is in a bucket that many keys share. The state has only rejections and bans.
    counter.bucket_key, counter.index_key = KEYS[key_index - 2], KEYS[key_index - 1]
    counter.stored_count = call('HGET', counter.bucket_key, sub(counter.key, -16))
    counter.used = tonumber(counter.stored_count or 0)
    if counter.window_end_ms ~= next_window_end_ms then
      counter.window_end_ms, counter.rejected_count = next_window_end_ms, 0
    end
  elseif algorithm == CALENDAR then
    advance_calendar_window(counter, next_window_end_ms)
  else
    counter.refill_limit, counter.log = refill_limit, algorithm == SLIDING and (log or '')
    advance_counter(counter)
  end
  if algorithm == CONCURRENT then
    counter.leases_key = KEYS[key_index + 2]
    counter.used = state and call('ZCOUNT', counter.leases_key, now_ms + 1, '+inf') or 0
  end
end

-- Aligned and calendar state outlives its window by this long, for app servers whose clocks lag.
local function get_clock_tolerance(counter)
  return min(counter.period_ms, 60000)
end

local function save_aligned_count(counter)
  -- A count of 0 is kept: release 2.0.0 would recreate a deleted bucket without a TTL.
  if counter.used == 0 and not counter.stored_count then return end
  local bucket_key, index_key = counter.bucket_key, counter.index_key
  call('HSET', bucket_key, sub(counter.key, -16), counter.used)
  local window_ttl_ms = counter.window_end_ms - counter.now_ms
  -- A rejected client may need a reset, so a rejection restores an evicted index.
  if counter.retry_after_ms > 0 or call('PTTL', bucket_key) < window_ttl_ms then
    local ttl_ms = window_ttl_ms + get_clock_tolerance(counter)
    ttl_ms = max(ttl_ms, extend_ttl(bucket_key, ttl_ms))
    call('ZADD', index_key, now_ms + ttl_ms, bucket_key)
    call('ZREMRANGEBYSCORE', index_key, '-inf', now_ms - 1)
    extend_ttl(index_key, ttl_ms)
  end
end

-- A busy key outlives its counters, so each new counter deletes any expired ones in a sample.
local function delete_expired_fields(key)
  local sample = call('HRANDFIELD', key, 4, 'WITHVALUES')
  for index = 1, #sample, 2 do
    if string.find(sample[index], '[FASTCN]$') then -- skip the algorithms of later releases
      local fields = { cmsgpack.unpack(sample[index + 1]) }
      local window_end_ms, expires_at_ms = fields[1], fields[9]
      if (expires_at_ms or window_end_ms) <= now_ms then call('HDEL', key, sample[index]) end
    end
  end
end

local function save_counter(counter)
  local algorithm, ttl_ms = counter.algorithm, counter.period_ms
  local is_retained = get_retention_end(counter) > counter.now_ms - counter.delay_ms
  if algorithm == ALIGNED then
    save_aligned_count(counter)
    if counter.rejected_count == 0 and not is_retained then return end
  elseif not is_active(counter) and (counter.is_new or algorithm ~= CALENDAR) then
    -- A calendar counter with `used == 0` is kept. If it were deleted, an app server with a
    -- lagging clock would reopen the previous window.
    return call('HDEL', counter.key, counter.name)
  end
  if algorithm == FIXED and not is_retained then -- the short form, whose TTL is set once a window
    local state = cmsgpack.pack(counter.window_end_ms, counter.used, counter.rejected_count)
    call('HSET', counter.key, counter.name, state)
    if not counter.is_new_window then return end
  else
    ttl_ms = max(counter.window_end_ms, get_retention_end(counter)) - counter.now_ms
    if counter.used > 0 then ttl_ms = max(ttl_ms, get_time_until_usage(counter, 0)) end
    ttl_ms = ttl_ms + (algorithm == CALENDAR and get_clock_tolerance(counter) or counter.delay_ms)
    local state = cmsgpack.pack(
      counter.window_end_ms, counter.used, counter.rejected_count, counter.banned_until_ms,
      counter.ban_grace_until_ms, counter.refill_remainder, counter.refilled_at_ms,
      counter.refill_limit or 0, now_ms + ttl_ms)
    if counter.ban_count then
      state = state .. cmsgpack.pack(counter.log or '', counter.ban_count, counter.ban_count_expires_at_ms)
    elseif counter.log then
      state = state .. cmsgpack.pack(counter.log)
    end
    call('HSET', counter.key, counter.name, state)
  end
  local had_ttl = extend_ttl(counter.key, ttl_ms) >= 0
  if had_ttl and counter.is_new then delete_expired_fields(counter.key) end
end

-- Load the counter of the request at `offset`, whose keys follow `key_index`. Return it, the next
-- offset, and the index of its last key.
local function load_request(offset, key_index, needs_markers)
  local name, algorithm, later_ban_count, limit, cost, next_window_end_ms, period_ms, capacity,
    ban_ms, window_id, acquired_at_us, expires_at_ms, soft_flag, next_offset =
    struct.unpack(REQUEST_FORMAT, packed_requests, offset)
  local uses_primary_hash = algorithm == FIXED or algorithm == ALIGNED or algorithm == TOKEN_BUCKET
  key_index = key_index + (algorithm == ALIGNED and 3 or 1) -- the index of the primary hash
  local counter = {
    key = KEYS[uses_primary_hash and key_index or key_index + 1], name = name,
    algorithm = algorithm, limit = limit, cost = cost, period_ms = period_ms, capacity = capacity,
    now_ms = next_window_end_ms > 0 and tonumber(ARGV[2]) or now_ms, retry_after_ms = 0,
    window_end_ms = 0, used = 0, rejected_count = 0, banned_until_ms = 0, ban_grace_until_ms = 0,
    refill_remainder = 0, refilled_at_ms = 0, window_id = window_id, is_new = false, log = false,
    ban_ms = ban_ms, acquired_at_us = acquired_at_us, app_expires_at_ms = expires_at_ms,
    extension_key = KEYS[key_index + 1], is_soft = soft_flag == 1, delay_ms = 0,
  }
  if later_ban_count > 0 then
    counter.later_bans_ms = { struct.unpack('<' .. string.rep('d', later_ban_count), packed_requests, next_offset) }
    next_offset = table.remove(counter.later_bans_ms)
  end
  if algorithm == CALENDAR then
    counter.next_window_start_ms, counter.origin_ms, next_offset =
      struct.unpack(CALENDAR_FORMAT, packed_requests, next_offset)
  end
  load_counter(counter, key_index, next_window_end_ms)
  if needs_markers or not uses_primary_hash then key_index = key_index + 1 end
  if counter.leases_key then key_index = key_index + 1 end
  return counter, next_offset, key_index
end
