-- Records one gateway's heartbeat, removes expired members, and returns the others' statuses too.
-- Each hash field is a gateway name. Its value is "<heartbeat time in seconds> <status>".
local MEMBER_TTL_SECONDS = 5
local now_seconds = tonumber(redis.call('TIME')[1])
redis.call('HSET', KEYS[1], ARGV[1], now_seconds .. ' ' .. ARGV[2])
redis.call('EXPIRE', KEYS[1], MEMBER_TTL_SECONDS)

local members = redis.call('HGETALL', KEYS[1])
local statuses = {}
for index = 1, #members, 2 do
  local heartbeat_seconds, status = string.match(members[index + 1], '^(%d+) (.*)$')
  if now_seconds - tonumber(heartbeat_seconds) > MEMBER_TTL_SECONDS then
    redis.call('HDEL', KEYS[1], members[index])
  else
    statuses[#statuses + 1] = status
  end
end
return statuses
