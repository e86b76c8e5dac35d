-- The L2 cache. ARGV[1] is the global purge bucket, which contains every entry, and ARGV[2] names
-- the operation. All times come from Redis's clock.
local entry_key, lock_key, purge_index_key, expiries_key, sizes_key, purge_log_key = unpack(KEYS)
local global_bucket = ARGV[1]
local time = redis.call('TIME')
local now_micros = time[1] .. string.format('%06d', time[2])
local now_ms = math.floor(tonumber(now_micros) / 1000)

-- Exceeds the maximum TTL of an entry plus the duration of its fetch.
local METADATA_TTL_MS = 2 * 3600 * 1000
local MAX_PURGE_LOG_LENGTH = 10000
-- Redis's memory overhead for one entry.
local ENTRY_OVERHEAD_BYTES = 500
-- The cache takes at most this ratio of maxmemory...
local MAX_CACHE_RATIO = 0.5
-- ...and under noeviction it shrinks to keep Redis's whole usage below this one.
local MAX_USED_RATIO = 0.75
-- Bounds the time for which one call blocks Redis.
local MAX_EVICTIONS = 1000

local function refresh_ttl(...)
  for _, key in ipairs({...}) do redis.call('PEXPIRE', key, METADATA_TTL_MS) end
end

-- Above maxmemory, Redis rejects a script only if its first write can allocate. PEXPIRE cannot.
local function allow_writes_above_maxmemory()
  refresh_ttl(purge_index_key, purge_log_key)
end

local function get_info_field(info, name)
  return string.match(info, '\n' .. name .. ':([^\r\n]+)')
    or error('the INFO reply has no field ' .. name)
end

-- A hybrid logical clock in microseconds. It orders fetches and purges even if TIME steps back.
local function generate_timestamp()
  local previous = tonumber(redis.call('HGET', purge_index_key, 'clock') or 0)
  local timestamp = string.format('%.0f', math.max(tonumber(now_micros), previous + 1))
  redis.call('HSET', purge_index_key, 'clock', timestamp)
  return timestamp
end

-- Invalidates every entry and starts a new epoch, which makes each gateway invalidate its L1.
local function start_epoch(replid)
  allow_writes_above_maxmemory()
  local timestamp = generate_timestamp()
  redis.call('HSET', purge_index_key,
    'epoch', timestamp, 'replid', replid, global_bucket, timestamp)
  refresh_ttl(purge_index_key)
end

-- Starts a new epoch if purges may have been lost: the purge index is gone, or it was written
-- under another replication ID, which changes at each restart and promotion.
local function detect_rollback()
  local replid = get_info_field(redis.call('INFO', 'replication'), 'master_replid')
  local epoch, recorded_replid = unpack(redis.call('HMGET', purge_index_key, 'epoch', 'replid'))
  if epoch and not recorded_replid then
    -- A release that records no replication ID created it. It covers the entries since `epoch`.
    allow_writes_above_maxmemory()
    redis.call('HSET', purge_index_key, 'replid', replid, global_bucket, epoch)
  elseif recorded_replid ~= replid then
    start_epoch(replid)
  end
  return replid
end

local function is_purged_since(buckets, timestamp)
  for bucket in string.gmatch(buckets, '%d+') do
    if tonumber(redis.call('HGET', purge_index_key, bucket) or 0) >= tonumber(timestamp) then
      return true
    end
  end
  return false
end

-- Returns the total size of the remaining entries in bytes.
local function delete_entry(key)
  redis.call('UNLINK', key)
  redis.call('ZREM', expiries_key, key)
  local entry_bytes = tonumber(redis.call('HGET', sizes_key, key) or 0)
  redis.call('HDEL', sizes_key, key)
  return redis.call('HINCRBY', sizes_key, 'total', 0 - entry_bytes)
end

-- The maximum size in bytes that maxmemory allows for this cache.
local function get_memory_limit()
  local info = redis.call('INFO', 'memory')
  local maxmemory = tonumber(get_info_field(info, 'maxmemory'))
  if maxmemory == 0 then return math.huge end
  local limit = maxmemory * MAX_CACHE_RATIO
  if get_info_field(info, 'maxmemory_policy') ~= 'noeviction' then return limit end
  local headroom = maxmemory * MAX_USED_RATIO - tonumber(get_info_field(info, 'used_memory'))
  return math.min(limit, tonumber(redis.call('HGET', sizes_key, 'total') or 0) + headroom)
end

-- Evicts entries in order of expiry. Returns whether the total is now within `max_bytes`.
local function evict_to(max_bytes)
  local total_bytes = tonumber(redis.call('HGET', sizes_key, 'total') or 0)
  for _ = 1, MAX_EVICTIONS do
    if total_bytes <= max_bytes then return true end
    local victim_key = redis.call('ZRANGE', expiries_key, 0, 0)[1]
    if not victim_key then
      -- Any remainder is for entries whose index Redis has evicted.
      redis.call('UNLINK', sizes_key)
      return true
    end
    total_bytes = delete_entry(victim_key)
  end
  return false
end

local function is_lock_owner(owner)
  return redis.call('HGET', lock_key, 'owner') == owner
end

local operations = {}

-- Looks up the entry, and tries to acquire its lock if a fetch is needed.
-- Returns the lock status, a timestamp, the entry's data and its age in milliseconds.
function operations.look(owner, lock_ttl_ms, buckets, min_fresh_ttl_ms)
  detect_rollback()
  local data, stored_at_ms, fresh_until_ms, fetch_started_at, entry_buckets =
    unpack(redis.call('HMGET', entry_key, 'data', 'stored', 'fresh_until', 'began', 'slots'))
  if data and is_purged_since(entry_buckets, fetch_started_at) then data = false end
  local lock_status = 'nobody'
  if not data or fresh_until_ms - now_ms <= tonumber(min_fresh_ttl_ms) then
    local locked_at = redis.call('HGET', lock_key, 'began')
    lock_status = locked_at and not is_purged_since(buckets, locked_at) and 'other' or 'mine'
  end
  local timestamp = now_micros
  if lock_status == 'mine' then
    timestamp = generate_timestamp()
    redis.call('HSET', lock_key, 'owner', owner, 'began', timestamp)
    redis.call('PEXPIRE', lock_key, lock_ttl_ms)
  end
  return {lock_status, timestamp, data, data and now_ms - stored_at_ms or 0}
end

function operations.renew(owner, lock_ttl_ms)
  return is_lock_owner(owner) and redis.call('PEXPIRE', lock_key, lock_ttl_ms) or 0
end

function operations.release(owner)
  return is_lock_owner(owner) and redis.call('DEL', lock_key) or 0
end

-- Stores the entry, evicting others in order of expiry. The cache stays within `max_bytes`, so that
-- it never makes Redis evict other data.
function operations.put(max_bytes, fetch_started_at, buckets, fresh_ttl_ms, storage_ttl_ms, data)
  detect_rollback()
  local entry_bytes = #data + #buckets + ENTRY_OVERHEAD_BYTES
  max_bytes = math.min(tonumber(max_bytes), get_memory_limit())
  if entry_bytes > max_bytes or is_purged_since(buckets, fetch_started_at) then return 0 end
  delete_entry(entry_key)
  for _, key in ipairs(redis.call('ZRANGEBYSCORE', expiries_key, 0, now_ms, 'LIMIT', 0, 8)) do
    delete_entry(key)
  end
  if not evict_to(max_bytes - entry_bytes) then return 0 end
  redis.call('HSET', entry_key, 'data', data, 'stored', now_ms,
    'fresh_until', now_ms + fresh_ttl_ms, 'began', fetch_started_at, 'slots', buckets)
  redis.call('PEXPIRE', entry_key, storage_ttl_ms)
  redis.call('ZADD', expiries_key, now_ms + storage_ttl_ms, entry_key)
  redis.call('HSET', sizes_key, entry_key, entry_bytes)
  redis.call('HINCRBY', sizes_key, 'total', entry_bytes)
  refresh_ttl(expiries_key, sizes_key)
  return 1
end

-- Frees memory after maxmemory was lowered or other data has grown.
function operations.shrink()
  return evict_to(get_memory_limit()) and 1 or 0
end

-- Purges `buckets`. Returns the epoch, the purge count and the purges after the caller's cursor,
-- or nil instead of that list if the log no longer contains all of them.
function operations.purge(buckets, cursor_epoch, cursor_count)
  allow_writes_above_maxmemory()
  local replid = detect_rollback()
  local previous = redis.call('HMGET', purge_index_key, 'epoch', 'count')
  -- The cursor is ahead of the purge index, so an older copy has replaced the index.
  if previous[1] == cursor_epoch and tonumber(previous[2] or 0) < tonumber(cursor_count) then
    start_epoch(replid)
  end
  for bucket in string.gmatch(buckets, '%d+') do
    redis.call('HSET', purge_index_key, bucket, generate_timestamp())
    redis.call('HINCRBY', purge_index_key, 'count', 1)
    redis.call('LPUSH', purge_log_key, bucket)
  end
  redis.call('LTRIM', purge_log_key, 0, MAX_PURGE_LOG_LENGTH - 1)
  refresh_ttl(purge_index_key, purge_log_key)
  local epoch, count = unpack(redis.call('HMGET', purge_index_key, 'epoch', 'count'))
  count = tonumber(count or 0)
  local unread_count = count - cursor_count
  if epoch ~= cursor_epoch or unread_count > redis.call('LLEN', purge_log_key) then
    return {epoch, count, false}
  end
  return {epoch, count,
    unread_count > 0 and redis.call('LRANGE', purge_log_key, 0, unread_count - 1) or {}}
end

return operations[ARGV[2]](unpack(ARGV, 3))
