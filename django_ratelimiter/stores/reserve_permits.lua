-- Reserves the permits of several requests for the earliest time at which all of them fit.
--
-- ARGV[4]  the minimum delay, in milliseconds
-- ARGV[5]  the delay from which the requests are rejected
-- Returns  what acquire_permits.lua does, then the delay as one more integer

local function has_clock_windows(counter)
  return counter.algorithm == ALIGNED or counter.algorithm == CALENDAR
end

local function can_reserve(counter, delay_ms)
  if counter.cost > counter.capacity and not counter.is_soft then return false end
  return not has_clock_windows(counter) or delay_ms < get_time_until_usage(counter, 0)
end

local function advance_to_reservation(counter, time_ms)
  local previous_log, min_time_ms, archived_log = counter.log
  if previous_log then min_time_ms, archived_log = load_archive(counter) end
  counter.now_ms = time_ms
  advance_counter(counter)
  set_reserved_until(counter, time_ms)
  if previous_log then
    save_archive(counter, min_time_ms, archived_log .. sub(previous_log, 1, #previous_log - #counter.log))
  end
end

local counters, min_delay_ms, delay_ms = {}, max(pause_ms, tonumber(ARGV[4])), 0
local counter, offset, key_index = nil, 1, 0
while offset < #packed_requests do
  counter, offset, key_index = load_request(offset, key_index, false)
  counter.retry_after_ms = evaluate_request(counter, min_delay_ms, false)
  counters[#counters + 1], delay_ms = counter, max(delay_ms, counter.retry_after_ms)
end

local is_acquired = delay_ms < tonumber(ARGV[5])
for _, counter in ipairs(counters) do is_acquired = is_acquired and can_reserve(counter, delay_ms) end

local reply = is_acquired and '\1' or '\0'
for _, counter in ipairs(counters) do
  if is_acquired then
    local time_ms = counter.now_ms - counter.delay_ms + delay_ms
    counter.retry_after_ms, counter.is_blocked = 0, false
    if time_ms > counter.now_ms and not has_clock_windows(counter) then
      advance_to_reservation(counter, time_ms)
    end
    add_usage(counter, counter.cost, counter.now_ms)
    save_counter(counter)
    counter.now_ms = time_ms
  end
  reply = reply .. build_status(counter)
end
return reply .. struct.pack('<i8', is_acquired and delay_ms or 0)
