-- The archives of sliding logs. transactions/reservations.py is the Python equivalent, and explains
-- them. An archive is stored as its expiry, the earliest time to which it is complete, and its log.

local MAX_ARCHIVE_SIZE = 32 * ENTRY_SIZE

local function set_reserved_until(counter, time_ms)
  if counter.ban_grace_until_ms <= max(counter.refilled_at_ms, time_ms) then
    counter.ban_grace_until_ms = time_ms
  end
  counter.refilled_at_ms, counter.now_ms = time_ms, max(time_ms, now_ms)
  counter.delay_ms = counter.now_ms - now_ms
end

local function load_archive(counter)
  local archive = counter.delay_ms > 0 and call('HGET', counter.key, '~>' .. counter.name)
  if not archive then return counter.now_ms, '' end
  return select(2, cmsgpack.unpack(archive))
end

local function save_archive(counter, min_time_ms, log)
  if #log > MAX_ARCHIVE_SIZE then
    min_time_ms =
      struct.unpack(LOG_ENTRY, log, #log - MAX_ARCHIVE_SIZE - ENTRY_SIZE + 1) + counter.period_ms
    log = sub(log, -MAX_ARCHIVE_SIZE)
  end
  call('HSET', counter.key, '~>' .. counter.name, cmsgpack.pack(counter.now_ms, min_time_ms, log))
end
