-- The prelude of the scripts that need the time: Redis's own clock, as Unix time.
local server_time = redis.call('TIME')
local now_us = server_time[1] * 1000000 + server_time[2]
local now_ms = (now_us - now_us % 1000) / 1000
