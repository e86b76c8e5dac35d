//! The L2 cache: values, fetch locks and the purge log in Redis.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use seawall_policy::Time;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::{PurgeBucket, PurgeIndex};
use crate::hashing::{KeyedHasher, generate_unique_id};
use crate::redis::{Client, ConnectionClass, Event, Redis, Reply, Script, ScriptInvocation};

static CACHE_SCRIPT: Script = Script::new(include_str!("l2.lua"));

/// How long other gateways wait for a lock holder that crashed during its fetch.
const LOCK_TTL: Duration = Duration::from_secs(2);
const LOCK_RENEWAL_INTERVAL: Duration = Duration::from_millis(500);

/// Eviction is in order of expiry, so a longer TTL would let cold entries displace the others.
const MAX_TTL: Duration = Duration::from_hours(1);

/// Redis blocks all other clients while it copies a value.
const MAX_VALUE_BYTES: usize = 2 << 20;

const PURGE_POLL_INTERVAL: Duration = Duration::from_millis(100);
const MAX_PURGES_PER_POLL: usize = 1000;

/// One poll in this many also shrinks the cache to what `maxmemory` allows.
const POLLS_PER_SHRINK: u64 = 10;

/// Size-bounded cache in Redis, with a distributed single-flight lock for each key.
#[derive(Clone)]
pub struct RedisCache {
    state: Arc<RedisCacheState>,
    /// After this timeout, a request proceeds as if there were no L2 cache.
    timeout: Duration,
}

struct RedisCacheState {
    redis: Redis,
    key_hasher: KeyedHasher,
    max_bytes: u64,
    /// Purges that Redis has not acknowledged. The number of buckets bounds its size.
    pending_purges: Mutex<HashSet<PurgeBucket>>,
}

/// Result of [`RedisCache::lookup_entry`].
pub struct L2Lookup {
    /// The cached value, if there is one.
    pub value: Option<L2Value>,
    /// Whether a fetch is needed, and who performs it.
    pub lock_state: LockState,
}

/// A value that was read from Redis.
pub struct L2Value {
    /// The serialized value.
    pub bytes: Vec<u8>,
    /// The time since the value was stored in Redis.
    pub age: Duration,
}

/// State of the fetch lock of a key after a lookup.
pub enum LockState {
    /// The cached value is fresh enough, so no fetch is needed.
    NotNeeded,
    /// The caller holds the lock and must fetch the value.
    Acquired(CacheLock),
    /// Another gateway is fetching the value.
    HeldByOther,
}

/// An entry to store with [`CacheLock::store_entry`].
pub struct L2Write<'a> {
    /// The serialized value.
    pub value: Vec<u8>,
    /// The buckets whose purge invalidates the entry.
    pub purge_buckets: &'a [PurgeBucket],
    /// Remaining freshness lifetime.
    pub fresh_ttl: Duration,
    /// Time until Redis deletes the entry, including the time for which it may be served stale.
    pub storage_ttl: Duration,
}

/// Distributed lock on the fetch of one key. It is renewed in the background until it is dropped.
pub struct CacheLock {
    cache: RedisCache,
    /// Timestamp of the acquisition, from the logical clock in Redis.
    acquired_at: Vec<u8>,
    _release_sender: oneshot::Sender<()>,
}

/// A gateway's read position in the purge log.
#[derive(Default)]
struct PurgeCursor {
    /// Identifies the log. It changes when Redis may have lost purges.
    epoch: Vec<u8>,
    purge_count: i64,
}

fn encode_number(number: impl ToString) -> Vec<u8> {
    number.to_string().into()
}

fn encode_buckets<'a>(buckets: impl IntoIterator<Item = &'a PurgeBucket>) -> Vec<u8> {
    buckets.into_iter().flat_map(|bucket| format!("{} ", bucket.0).into_bytes()).collect()
}

fn encode_buckets_with_global(buckets: &[PurgeBucket]) -> Vec<u8> {
    encode_buckets(buckets.iter().chain([&PurgeBucket::GLOBAL]))
}

fn decode_bucket(reply: &Reply) -> Option<PurgeBucket> {
    let Reply::Bytes(digits) = reply else { return None };
    str::from_utf8(digits).ok()?.parse().ok().map(PurgeBucket)
}

fn build_purge_arguments(buckets: &[PurgeBucket], cursor: &PurgeCursor) -> Vec<Vec<u8>> {
    vec![
        "purge".into(),
        encode_buckets(buckets),
        cursor.epoch.clone(),
        encode_number(cursor.purge_count),
    ]
}

/// All keys have the same hash tag, because one script accesses the entry, the purge log and the
/// size accounting.
async fn run_script(client: &Client, key_hash: u128, arguments: Vec<Vec<u8>>) -> Option<Reply> {
    let key_parts = [
        ("cache", key_hash),
        ("fetching", key_hash),
        ("purged", 0),
        ("expiries", 0),
        ("sizes", 0),
        ("purges", 0),
    ];
    let invocation = ScriptInvocation {
        script: &CACHE_SCRIPT,
        keys: key_parts.map(|(kind, id)| client.build_key(kind, 0, id)).into(),
        arguments: [encode_number(PurgeBucket::GLOBAL.0)].into_iter().chain(arguments).collect(),
        connection_class: ConnectionClass::NonBlocking,
    };
    client.invoke_script(&invocation).await.ok()
}

impl RedisCache {
    /// Default for [`with_timeout`](Self::with_timeout).
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_millis(100);

    /// Creates a cache of at most `max_bytes`. `redis` should be a dedicated handle, so that large
    /// values do not delay other commands.
    pub fn new(redis: Redis, max_bytes: u64) -> Self {
        let state = RedisCacheState {
            redis,
            key_hasher: KeyedHasher::new("seawall cache", b""),
            max_bytes,
            pending_purges: Mutex::default(),
        };
        Self { state: Arc::new(state), timeout: Self::DEFAULT_TIMEOUT }
    }

    /// Sets how long a request waits for each reply.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Returns whether Redis responds and accepts writes.
    pub fn is_up(&self) -> bool {
        self.state.redis.get_status().is_up
    }

    /// Removes and returns the events of its Redis handle since the last call, oldest first.
    pub fn drain_events(&self) -> Vec<Event> {
        self.state.redis.drain_events()
    }

    /// Hits and purges still work on a Redis that is out of memory.
    fn is_reachable(&self) -> bool {
        self.state.redis.get_status().is_reachable
    }

    /// Runs `task` on the Redis thread. After the timeout it returns `None`, and `task` continues.
    async fn spawn_with_timeout<T: Send + 'static>(
        &self,
        task: impl Future<Output = Option<T>> + Send + 'static,
    ) -> Option<T> {
        timeout(self.timeout, self.state.redis.thread.spawn(task)).await.ok()?.ok()?
    }

    /// Looks up `key`, and tries to acquire its lock if the value is missing or stays fresh for at
    /// most `min_fresh_ttl`.
    ///
    /// `buckets` are the key's purge buckets that are known before a fetch. Returns `None` if Redis
    /// is unavailable or a purge is pending.
    pub async fn lookup_entry(
        &self,
        key: &[u8],
        buckets: &[PurgeBucket],
        min_fresh_ttl: Duration,
    ) -> Option<L2Lookup> {
        if !self.is_reachable() || !self.state.pending_purges.lock().is_empty() {
            return None;
        }
        let cache = self.clone();
        let key_hash = self.state.key_hasher.hash_bytes(key);
        let owner = encode_number(generate_unique_id());
        let arguments = vec![
            "look".into(),
            owner.clone(),
            encode_number(LOCK_TTL.as_millis()),
            encode_buckets_with_global(buckets),
            encode_number(min_fresh_ttl.as_millis()),
        ];
        self.spawn_with_timeout(async move {
            let reply = run_script(&cache.state.redis.client, key_hash, arguments).await?;
            let Reply::Array(fields) = reply else { return None };
            let [Reply::Bytes(lock_status), Reply::Bytes(timestamp), value, Reply::Integer(age_ms)] =
                <[Reply; 4]>::try_from(fields).ok()?
            else {
                return None;
            };
            let age = Duration::from_millis(age_ms.try_into().unwrap_or(0));
            let value = match value {
                Reply::Bytes(bytes) => Some(L2Value { bytes, age }),
                _ => None,
            };
            let lock_state = match &lock_status[..] {
                b"mine" => LockState::Acquired(CacheLock::start_renewal(cache, key_hash, owner, timestamp)),
                b"other" => LockState::HeldByOther,
                _ => LockState::NotNeeded,
            };
            Some(L2Lookup { value, lock_state })
        })
        .await
    }

    /// Purges `buckets` in Redis, from where the purge propagates to every gateway.
    ///
    /// Returns `false` if Redis has not acknowledged it. The purge is then retried until it
    /// succeeds, and this gateway bypasses L2 in the meantime.
    pub async fn purge(&self, buckets: &[PurgeBucket]) -> bool {
        let state = self.state.clone();
        let task_buckets = buckets.to_vec();
        // The task records its own failure, because the caller may have been cancelled.
        let task = async move {
            let arguments = build_purge_arguments(&task_buckets, &PurgeCursor::default());
            let reply = run_script(&state.redis.client, 0, arguments).await;
            if reply.is_none() {
                state.pending_purges.lock().extend(task_buckets);
            }
            reply
        };
        let is_acknowledged = self.is_reachable() && self.spawn_with_timeout(task).await.is_some();
        if !is_acknowledged {
            self.state.pending_purges.lock().extend(buckets);
        }
        is_acknowledged
    }

    /// Polls the purge log and applies it to `purge_index`, and retries pending purges. `get_now`
    /// reads the clock of `purge_index`. The future never completes.
    pub async fn sync_purges(self, purge_index: &PurgeIndex, get_now: impl Fn() -> Time) {
        let mut cursor = PurgeCursor::default();
        let mut poll_count: u64 = 0;
        loop {
            poll_count += 1;
            if poll_count.is_multiple_of(POLLS_PER_SHRINK) {
                let client = self.state.redis.client.clone();
                let shrink = async move { run_script(&client, 0, vec!["shrink".into()]).await };
                self.spawn_with_timeout(shrink).await;
            }
            let retried_buckets: Vec<_> = self
                .state
                .pending_purges
                .lock()
                .iter()
                .take(MAX_PURGES_PER_POLL)
                .copied()
                .collect();
            let client = self.state.redis.client.clone();
            let arguments = build_purge_arguments(&retried_buckets, &cursor);
            let poll = async move { run_script(&client, 0, arguments).await };
            let result = self.state.redis.thread.spawn(poll).await;
            if let [Reply::Bytes(epoch), Reply::Integer(purge_count), new_purges] =
                result.ok().flatten().unwrap_or(Reply::Nil).as_array()
            {
                let mut pending_purges = self.state.pending_purges.lock();
                for bucket in &retried_buckets {
                    pending_purges.remove(bucket);
                }
                cursor = PurgeCursor { epoch: epoch.clone(), purge_count: *purge_count };
                for bucket in new_purges.as_array().iter().filter_map(decode_bucket) {
                    purge_index.purge(bucket, get_now());
                }
                // Nil means that purges were missed, so any L1 entry may be invalid.
                if *new_purges == Reply::Nil {
                    purge_index.purge(PurgeBucket::GLOBAL, get_now());
                }
            }
            tokio::time::sleep(PURGE_POLL_INTERVAL).await;
        }
    }
}

impl CacheLock {
    /// Must be called on the Redis thread.
    fn start_renewal(
        cache: RedisCache,
        key_hash: u128,
        owner: Vec<u8>,
        acquired_at: Vec<u8>,
    ) -> Self {
        let (release_sender, mut release_receiver) = oneshot::channel();
        let client = cache.state.redis.client.clone();
        tokio::spawn(async move {
            while timeout(LOCK_RENEWAL_INTERVAL, &mut release_receiver).await.is_err() {
                let ttl_ms = encode_number(LOCK_TTL.as_millis());
                run_script(&client, key_hash, vec!["renew".into(), owner.clone(), ttl_ms]).await;
            }
            run_script(&client, key_hash, vec!["release".into(), owner]).await;
        });
        Self { cache, acquired_at, _release_sender: release_sender }
    }

    /// Stores `entry` under `key`, unless one of its buckets was purged since the lock was taken.
    pub async fn store_entry(&self, key: &[u8], entry: L2Write<'_>) {
        let state = &*self.cache.state;
        let fresh_ttl_ms = entry.fresh_ttl.min(MAX_TTL).as_millis();
        let storage_ttl_ms = entry.storage_ttl.min(MAX_TTL).as_millis();
        if entry.value.len() <= MAX_VALUE_BYTES && storage_ttl_ms > 0 {
            let client = state.redis.client.clone();
            let key_hash = state.key_hasher.hash_bytes(key);
            let arguments = vec![
                "put".into(),
                encode_number(state.max_bytes),
                self.acquired_at.clone(),
                encode_buckets_with_global(entry.purge_buckets),
                encode_number(fresh_ttl_ms),
                encode_number(storage_ttl_ms),
                entry.value,
            ];
            self.cache
                .spawn_with_timeout(async move { run_script(&client, key_hash, arguments).await })
                .await;
        }
    }
}
