-- Writes or deletes the record of `owner`. If the record has another owner, returns it instead.
local record_key = KEYS[1]
local tombstone_key = KEYS[2]
local action, owner, fingerprint, lease_ttl_ms, ttl_ms, response = unpack(ARGV)
local stored_owner, stored_fingerprint, leased_until_ms, stored_response =
  unpack(redis.call('HMGET', record_key, 'owner', 'fingerprint', 'leased_until', 'answer'))

if action == 'release' then
  -- A write that timed out may still arrive on an abandoned connection. The tombstone blocks it.
  redis.call('SET', tombstone_key, '', 'PX', ttl_ms)
  if stored_owner == owner then redis.call('DEL', record_key) end
  return false
end

local time = redis.call('TIME')
local now_ms = time[1] * 1000 + math.floor(time[2] / 1000)
if stored_owner and stored_owner ~= owner then
  return {now_ms, stored_fingerprint, tonumber(leased_until_ms), stored_response}
end
if stored_response or redis.call('EXISTS', tombstone_key) == 1 then return false end

redis.call('HSET', record_key,
  'owner', owner, 'fingerprint', fingerprint, 'leased_until', now_ms + lease_ttl_ms)
if response then redis.call('HSET', record_key, 'answer', response) end
redis.call('PEXPIRE', record_key, ttl_ms)
return false
