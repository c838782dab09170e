-- Acquires the permits of several requests, all or none. The mode is acquire or peek.
--
-- Returns  one byte that is 1 if the permits were acquired, then STATUS_FORMAT for each request

-- Load and evaluate every counter.
local counters, is_acquired = {}, mode == 'acquire'
local counter, offset, key_index = nil, 1, 0
while offset < #packed_requests do
  counter, offset, key_index = load_request(offset, key_index, false)
  counter.retry_after_ms = evaluate_request(counter, pause_ms, mode == 'acquire')
  is_acquired = is_acquired and counter.retry_after_ms == 0
  counters[#counters + 1] = counter
end

-- Record the decision in every counter.
local reply = is_acquired and '\1' or '\0'
for _, counter in ipairs(counters) do
  if is_acquired then
    add_usage(counter, counter.cost, counter.now_ms)
  elseif mode == 'acquire' and is_active(counter) then
    -- A rejection creates no counter. Otherwise rejected clients could fill the store with keys.
    counter.rejected_count = min(counter.rejected_count + counter.cost, MAX_COUNT)
  end
  if mode ~= 'peek' then save_counter(counter) end
  reply = reply .. build_status(counter)
end
return reply
