//! A typed cache with an in-process L1 and an optional Redis L2.

mod builder;
#[cfg(feature = "redis")]
mod l2;

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use metrics::Counter;
use seawall_policy::Time;
use seawall_policy::cache::{Freshness, FreshnessOptions, FreshnessState, HitRate};
#[cfg(feature = "redis")]
use seawall_store::cache::LockWaitResult;
use seawall_store::cache::{
    FlightRole, MAX_FILL_WAIT, MemoryCache, PurgeBucket, PurgeIndex, SingleFlight,
};
use seawall_store::clock;
use tokio::time::timeout_at;

pub use self::builder::CacheBuilder;

/// A read-through cache that protects its backend from stampedes. Clones share their entries.
///
/// - Single-flight: concurrent misses of one key share one load.
/// - Negative caching: the absence of a value is cached too.
/// - TTL jitter: entries expire at a random point in the last fifth of their TTL, so entries that
///   were loaded together do not expire together.
/// - Refresh-ahead: a key that is read ten times per second is reloaded by one caller shortly
///   before it expires, while the other callers get the current value.
/// - Stale-if-error: if a load fails, a recently expired value is served.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// use std::{io, time::Duration};
///
/// let names = seawall_tower::Cache::builder("names", Duration::from_secs(30)).build();
/// let first = names.get_or_load("7", || async { io::Result::Ok(Some("Ada")) }).await;
/// let second = names.get_or_load("7", || async { io::Result::Ok(Some("Bob")) }).await;
/// assert_eq!([first.unwrap(), second.unwrap()], [Some("Ada"); 2]);
/// # }
/// ```
pub struct Cache<V>(Arc<CacheInner<V>>);

struct CacheInner<V> {
    /// The key prefix in structures that caches share. It includes the length of the name, so that
    /// keys of different caches cannot collide.
    prefix: String,
    options: FreshnessOptions,
    stale_if_error: Duration,
    l1: MemoryCache<Arc<CacheEntry<V>>>,
    single_flight: SingleFlight<LoadResult<V>>,
    purge_index: Arc<PurgeIndex>,
    counters: CacheCounters,
    #[cfg(feature = "redis")]
    l2: Option<l2::L2Cache<V>>,
}

/// The error is type-erased, because callers of one key may have different error types.
type LoadResult<V> = Result<Arc<CacheEntry<V>>, Arc<dyn Any + Send + Sync>>;

struct CacheCounters {
    hit: Counter,
    miss: Counter,
    refresh: Counter,
    stale: Counter,
}

struct CacheEntry<V> {
    value: Option<V>,
    freshness: Freshness,
    /// When its load started. A later eviction invalidates the entry.
    load_started_at: Time,
    buckets: [PurgeBucket; 2],
    hit_rate: HitRate,
}

/// The state of one load of one key.
struct CacheFill<V> {
    full_key: Vec<u8>,
    buckets: [PurgeBucket; 2],
    started_at: Time,
    /// The last known entry, which may have expired.
    previous_entry: Option<Arc<CacheEntry<V>>>,
}

impl<V: Clone + Send + Sync> Cache<V> {
    /// Starts a cache whose values expire after at most `ttl`. `name` labels the metrics and
    /// identifies the cache in Redis.
    pub fn builder(name: &str, ttl: Duration) -> CacheBuilder<V> {
        CacheBuilder::new(name, ttl)
    }

    /// Returns the cached value of `key`, or calls `load` on a miss. `None` means that the key has
    /// no value.
    ///
    /// If the loading caller is cancelled, a waiting caller takes over the load. A caller that has
    /// waited 10 s for another caller's load calls its own `load`. Give `load` a deadline, for
    /// example with a [`Guard`](crate::Guard).
    ///
    /// # Errors
    ///
    /// The error of the load, shared by all waiting callers, if no stale value can be served.
    pub async fn get_or_load<E, F>(
        &self,
        key: impl AsRef<[u8]>,
        load: impl FnOnce() -> F,
    ) -> Result<Option<V>, Arc<E>>
    where
        F: Future<Output = Result<Option<V>, E>>,
        E: Send + Sync + 'static,
    {
        let counters = &self.0.counters;
        let key = key.as_ref();
        let now = clock::now();
        match self.0.get_from_l1(key).map(|entry| (entry.freshness.get_state(now), entry)) {
            Some((state @ (FreshnessState::Fresh | FreshnessState::NearExpiry), entry)) => {
                entry.hit_rate.record_hit(now);
                if state == FreshnessState::Fresh || !entry.hit_rate.is_hot(now) {
                    counters.hit.increment(1);
                    return Ok(entry.value.clone());
                }
                counters.refresh.increment(1);
            }
            _ => counters.miss.increment(1),
        }
        Box::pin(self.0.load_coalesced(key, load)).await.map(|entry| entry.value.clone())
    }

    /// Invalidates `key`, including a value that is still being loaded. Call it after a write.
    ///
    /// Other processes apply the eviction within about 100 ms. Returns `false` if Redis has not
    /// confirmed it, in which case it is retried in the background until Redis does.
    pub async fn evict(&self, key: impl AsRef<[u8]>) -> bool {
        self.0.purge(PurgeBucket::from_item(&self.0.build_full_key(key.as_ref()))).await
    }

    /// Like [`evict`](Self::evict), for every key.
    pub async fn clear(&self) -> bool {
        self.0.purge(self.0.group_bucket()).await
    }
}

impl<V: Clone> CacheInner<V> {
    fn build_full_key(&self, key: &[u8]) -> Vec<u8> {
        [self.prefix.as_bytes(), key].concat()
    }

    fn group_bucket(&self) -> PurgeBucket {
        PurgeBucket::from_group(self.prefix.as_bytes())
    }

    fn is_valid(&self, entry: &CacheEntry<V>) -> bool {
        self.purge_index.is_valid(&entry.buckets, entry.load_started_at)
    }

    fn get_from_l1(&self, key: &[u8]) -> Option<Arc<CacheEntry<V>>> {
        self.l1.get(key).filter(|entry| self.is_valid(entry))
    }

    /// L1 is purged again after L2, so that it cannot be refilled with the old value from L2.
    async fn purge(&self, bucket: PurgeBucket) -> bool {
        // This takes effect even if the caller is cancelled during the Redis request.
        self.purge_index.purge(bucket, clock::now());
        #[cfg(feature = "redis")]
        if let Some(l2) = &self.l2 {
            let is_confirmed = l2.store().purge(&[bucket]).await;
            self.purge_index.purge(bucket, clock::now());
            return is_confirmed;
        }
        true
    }

    async fn load_coalesced<E, F>(
        &self,
        key: &[u8],
        load: impl FnOnce() -> F,
    ) -> Result<Arc<CacheEntry<V>>, Arc<E>>
    where
        F: Future<Output = Result<Option<V>, E>>,
        E: Send + Sync + 'static,
    {
        let full_key = self.build_full_key(key);
        let buckets = [PurgeBucket::from_item(&full_key), self.group_bucket()];
        let mut wait_deadline = None;
        let (flight, started_at) = loop {
            let now = clock::now();
            let receiver =
                match self.single_flight.join(key, now, self.purge_index.get_join_cutoff(&buckets))
                {
                    FlightRole::Leader(flight) => break (Some(flight), now),
                    FlightRole::Follower(receiver) => receiver,
                };
            if let Some(entry) =
                self.get_from_l1(key).filter(|entry| now < entry.freshness.get_expiry())
            {
                return Ok(entry);
            }
            let deadline = *wait_deadline.get_or_insert(now + MAX_FILL_WAIT);
            let Ok(leader_result) = timeout_at(clock::to_instant(deadline), receiver).await else {
                break (None, deadline);
            };
            // Retry if the leader was cancelled, or failed with a different error type.
            match leader_result.map(|result| result.map_err(Arc::downcast)) {
                Some(Ok(entry)) => return Ok(entry),
                Some(Err(Ok(error))) => return Err(error),
                _ => {}
            }
        };
        let mut fill =
            CacheFill { full_key, buckets, started_at, previous_entry: self.get_from_l1(key) };
        let result = match &fill.previous_entry {
            // Another load completed between this caller's miss and its becoming the leader.
            Some(entry) if entry.freshness.get_state(started_at) == FreshnessState::Fresh => {
                Ok(entry.clone())
            }
            _ => match self.load_entry(&mut fill, load).await {
                Ok(entry) => {
                    if self.is_valid(&entry) {
                        self.l1.insert(key, entry.clone(), fill.full_key.len() - key.len());
                    }
                    Ok(entry)
                }
                Err(error) => {
                    let previous = fill.previous_entry.or_else(|| self.l1.peek(key));
                    let stale = previous.filter(|entry| {
                        self.purge_index.is_possibly_valid(&entry.buckets, entry.load_started_at)
                            && entry.freshness.may_serve_on_error(clock::now())
                    });
                    match stale {
                        Some(entry) => {
                            self.counters.stale.increment(1);
                            Ok(entry)
                        }
                        None => Err(Arc::new(error)),
                    }
                }
            },
        };
        if let Some(flight) = flight {
            flight.complete(result.clone().map_err(|error| error as _));
        }
        result
    }

    async fn load_entry<E, F>(
        &self,
        fill: &mut CacheFill<V>,
        load: impl FnOnce() -> F,
    ) -> Result<Arc<CacheEntry<V>>, E>
    where
        F: Future<Output = Result<Option<V>, E>>,
    {
        #[cfg(feature = "redis")]
        let lock = match &self.l2 {
            Some(l2) => match l2.lookup_entry(fill, self.stale_if_error).await {
                LockWaitResult::Hit(entry) => return Ok(entry),
                LockWaitResult::Miss(lock) => lock.map(|lock| (l2, lock)),
            },
            None => None,
        };
        let value = load().await?;
        let ttl = self.options.sample_lifetime(value.is_some(), &mut fastrand::Rng::new());
        let entry =
            fill.create_entry(value, Freshness::new(clock::now(), ttl, self.stale_if_error));
        #[cfg(feature = "redis")]
        if let Some((l2, lock)) = lock {
            l2.store_entry(&lock, &fill.full_key, &entry).await;
        }
        Ok(entry)
    }
}

impl<V> CacheFill<V> {
    fn create_entry(&self, value: Option<V>, freshness: Freshness) -> Arc<CacheEntry<V>> {
        Arc::new(CacheEntry {
            value,
            freshness,
            load_started_at: self.started_at,
            buckets: self.buckets,
            hit_rate: HitRate::default(),
        })
    }
}

impl<V> Clone for Cache<V> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<V> fmt::Debug for Cache<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache").field("options", &self.0.options).finish_non_exhaustive()
    }
}
