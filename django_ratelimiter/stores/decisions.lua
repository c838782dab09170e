-- Evaluates a request, and describes its counter. acquire_permits.lua and reserve_permits.lua use it.

local function start_ban(counter)
  local later_bans_ms, clock_ms = counter.later_bans_ms, counter.now_ms
  counter.banned_until_ms = clock_ms + counter.ban_ms
  if not later_bans_ms then return end
  local ban_count = clock_ms < (counter.ban_count_expires_at_ms or 0) and counter.ban_count or 0
  if ban_count > 0 then
    counter.banned_until_ms = clock_ms + later_bans_ms[min(ban_count, #later_bans_ms)]
  end
  counter.ban_count = ban_count + 1
  counter.ban_count_expires_at_ms = counter.banned_until_ms + later_bans_ms[#later_bans_ms]
end

local function get_wait(counter, ban_ms)
  local max_usage, clock_ms = counter.capacity - counter.cost, counter.now_ms
  local retry_after_ms
  if counter.used <= max_usage then
    retry_after_ms = 0
  elseif counter.algorithm == CONCURRENT then
    retry_after_ms = 1000
  elseif max_usage < 0 and counter.algorithm ~= CALENDAR then
    retry_after_ms = counter.period_ms
  else
    retry_after_ms = get_time_until_usage(counter, max_usage)
  end
  if retry_after_ms > 0 and ban_ms > 0 and is_active(counter)
    and clock_ms >= max(counter.banned_until_ms, counter.ban_grace_until_ms) then
    start_ban(counter)
  end
  if counter.banned_until_ms <= clock_ms then return retry_after_ms end
  counter.ban_grace_until_ms = max(counter.ban_grace_until_ms, clock_ms + retry_after_ms)
  return max(retry_after_ms, counter.banned_until_ms - clock_ms)
end

local function evaluate_request(counter, min_wait_ms, can_start_ban)
  if counter.is_soft then return min_wait_ms end
  counter.is_blocked = counter.delay_ms + min_wait_ms > 0
  local ban_ms = can_start_ban and not counter.is_blocked and counter.ban_ms or 0
  return max(counter.delay_ms + get_wait(counter, ban_ms), min_wait_ms)
end

local function build_status(counter)
  local used_capacity, retry_after_ms = min(counter.used, counter.capacity), counter.retry_after_ms
  local reset_after_ms, window_id
  if counter.is_blocked or counter.banned_until_ms > counter.now_ms then
    used_capacity, reset_after_ms = counter.capacity, retry_after_ms
  elseif used_capacity > 0 then
    reset_after_ms = get_time_until_usage(counter, used_capacity - 1)
  else
    reset_after_ms = counter.window_end_ms - counter.now_ms
  end
  if retry_after_ms > 0 then reset_after_ms = min(reset_after_ms, retry_after_ms) end
  if counter.algorithm == TOKEN_BUCKET then
    window_id = counter.now_ms + (counter.used > 0 and get_time_until_usage(counter, 0) or 0)
  elseif counter.leases_key then
    window_id = counter.window_id
  else
    window_id = counter.entry_time_ms or counter.window_end_ms
  end
  return struct.pack(STATUS_FORMAT, retry_after_ms, counter.used, counter.capacity - used_capacity,
    reset_after_ms, window_id, now_us)
end
