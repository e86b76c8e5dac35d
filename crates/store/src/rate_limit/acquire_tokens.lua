-- Applies one token request for each key. It mirrors how the policy crate's `UsageCounter` advances
-- and computes its usage. The caller derives everything else from the returned counter.
-- Times are in microseconds.
local LEAKY_BUCKET = 1
local SLIDING_WINDOW = 2
local ROUNDING_EPSILON = 1e-6
-- About 30 years. Redis would receive a larger number in exponent notation.
local MAX_TTL_MS = 1e12
local floor = math.floor
local max = math.max
local min = math.min
local time = redis.call('TIME')
local now = time[1] * 1e6 + time[2]
local stored_counters = redis.call('MGET', unpack(KEYS))
local responses = {}

for index, key in ipairs(KEYS) do
  local algorithm, rate, period, capacity, refund, debt, min_tokens, max_tokens =
    struct.unpack('<dddddddd', ARGV[index])
  local started_at = 0
  local level = 0
  local previous_level = 0
  if stored_counters[index] then
    started_at, level, previous_level = struct.unpack('<ddd', stored_counters[index])
  end

  local age = max(now - started_at, 0)
  level = max(level - refund, 0)
  if algorithm <= LEAKY_BUCKET then
    started_at = max(started_at, now)
    level = max(level - age * rate, 0)
    previous_level = 0
  elseif algorithm == SLIDING_WINDOW and age >= period and age < 2 * period then
    started_at = started_at + period
    previous_level = level
    level = 0
  elseif age >= period then
    started_at = now
    level = 0
    previous_level = 0
  end
  age = max(now - started_at, 0)
  level = level + debt

  local used = level
  if algorithm == SLIDING_WINDOW then used = used + floor(previous_level * (1 - age / period)) end
  local granted = min(floor(capacity - used + ROUNDING_EPSILON), max_tokens)
  if granted < min_tokens then granted = 0 end
  responses[index] = struct.pack('<dddd', granted, age, level, previous_level)

  level = level + granted
  local ttl = period - age
  if algorithm <= LEAKY_BUCKET then
    ttl = level / rate
  elseif algorithm == SLIDING_WINDOW then
    ttl = ttl + period
  end
  local ttl_ms = min(floor(ttl / 1000) + 2, MAX_TTL_MS)
  redis.call('SET', key, struct.pack('<ddd', started_at, level, previous_level), 'PX', ttl_ms)
end
return table.concat(responses)
