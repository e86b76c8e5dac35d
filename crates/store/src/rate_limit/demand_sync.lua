-- Records one gateway's demand and removes expired gateways.
-- Returns the number of live gateways and their total demand.
local gateway_id, demand, ttl_ms = unpack(ARGV)
local time = redis.call('TIME')
local now_ms = time[1] * 1000 + time[2] / 1000
redis.call('HSET', KEYS[1], gateway_id, struct.pack('<dd', now_ms + ttl_ms, demand))
redis.call('PEXPIRE', KEYS[1], ttl_ms)

local entries = redis.call('HGETALL', KEYS[1])
local gateway_count = 0
local total_demand = 0
for index = 1, #entries, 2 do
  local expires_at_ms, gateway_demand = struct.unpack('<dd', entries[index + 1])
  if expires_at_ms < now_ms then
    redis.call('HDEL', KEYS[1], entries[index])
  else
    gateway_count = gateway_count + 1
    total_demand = total_demand + gateway_demand
  end
end
return {gateway_count, total_demand}
