-- The prelude of the scripts that take permit requests. `load_script` concatenates these files.
--
-- KEYS     for each request: if it is aligned, its bucket and its shard's index; its primary hash;
--          its extension hash, if the counter is stored there or the script needs markers; and the
--          sorted set of its leases, if it is concurrent
-- ARGV[1]  the requests, each packed as REQUEST_FORMAT; then one number for each of its later
--          bans; then, for a calendar request, CALENDAR_FORMAT
-- ARGV[2]  the app's time in Unix milliseconds, unless no request depends on it
-- ARGV[3]  the mode; by default, acquire

-- The ASCII codes of the letters that end the counters' names.
local FIXED, ALIGNED, SLIDING, TOKEN_BUCKET, CALENDAR, CONCURRENT = 70, 65, 83, 84, 67, 78
local REQUEST_FORMAT, STATUS_FORMAT = '<sBBdddddddddB', '<i8i8i8i8i8i8'
local call, struct, cmsgpack = redis.call, struct, cmsgpack
local packed_requests, mode = ARGV[1], ARGV[3] or 'acquire'
local PAUSE_NAME, pause_ms = 'pause:1msF', 0
