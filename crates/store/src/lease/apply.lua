-- Acquires, renews or releases a lease, by the rules of `LeaseRecord` in the policy crate.
-- Returns the fencing token, or a string that gives the reason for the denial.
local lease_key = KEYS[1]
local history_key = KEYS[2]
local action, owner, ttl_ms, tick_ms, max_skew_ms, history_ttl_ms = unpack(ARGV)

local holder, fencing_token = unpack(redis.call('HMGET', lease_key, 'owner', 'fence'))
if holder == owner then
  redis.call('PEXPIRE', lease_key, action == 'release' and 0 or ttl_ms)
  return tonumber(fencing_token)
end
if action ~= 'take' then return 'held' end

local function write_history(field, value)
  redis.call('HSET', history_key, field, value)
  redis.call('PEXPIRE', history_key, history_ttl_ms)
end

local time = redis.call('TIME')
local now_micros = time[1] * 1000000 + time[2]
local last_token, last_tick_ms = unpack(redis.call('HMGET', history_key, 'fence', 'tick'))
if tick_ms ~= '' then
  if tonumber(tick_ms) > now_micros / 1000 + max_skew_ms then return 'early' end
  if tonumber(tick_ms) <= tonumber(last_tick_ms or 0) then return 'claimed' end
  if not last_tick_ms then
    -- A tick from before this server started may have been claimed in data that it has lost.
    local uptime_seconds = string.match(redis.call('INFO', 'server'), 'uptime_in_seconds:(%d+)')
    if tonumber(tick_ms) <= (time[1] - uptime_seconds) * 1000 then return 'forgotten' end
  end
  write_history('tick', tick_ms)
end
if holder then return 'held' end

-- The token is at least the current time, so it stays monotonic when Redis loses its data.
fencing_token = string.format('%.0f', math.max(now_micros, (last_token or 0) + 1))
write_history('fence', fencing_token)
redis.call('HSET', lease_key, 'owner', owner, 'fence', fencing_token)
redis.call('PEXPIRE', lease_key, ttl_ms)
return tonumber(fencing_token)
