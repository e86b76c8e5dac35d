-- Compare-and-swap: stores `new_replica`, if given, when the version equals `expected_version`.
-- Returns the current version, followed by the stored replica if the versions differ.
local expected_version = ARGV[1]
local new_replica = ARGV[2]
local version = redis.call('HGET', KEYS[1], 'version') or ''
if version ~= expected_version then
  return {version, redis.call('HGET', KEYS[1], 'board') or ''}
end
if new_replica then
  version = redis.sha1hex(new_replica)
  redis.call('HSET', KEYS[1], 'version', version, 'board', new_replica)
end
return {version}
