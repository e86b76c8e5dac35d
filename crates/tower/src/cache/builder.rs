//! The builder of a [`Cache`].

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use metrics::counter;
use seawall_policy::cache::FreshnessOptions;
use seawall_store::cache::{MemoryCache, SingleFlight};

use super::{Cache, CacheCounters, CacheInner};

/// The weight allowance of one entry. An entry with a larger key counts as more than one.
const ENTRY_BYTES: u64 = 4096;

/// Ten years, which keeps arithmetic on durations far from overflow.
const MAX_DURATION: Duration = Duration::from_hours(10 * 365 * 24);

/// Configures a [`Cache`].
#[must_use]
pub struct CacheBuilder<V> {
    name: Arc<str>,
    options: FreshnessOptions,
    stale_if_error: Duration,
    max_entries: u32,
    #[cfg(feature = "redis")]
    l2: Option<super::l2::L2Cache<V>>,
    value: PhantomData<fn() -> V>,
}

impl<V: Clone> CacheBuilder<V> {
    pub(super) fn new(name: &str, ttl: Duration) -> Self {
        Self {
            name: name.into(),
            options: FreshnessOptions {
                ttl: Some(ttl.min(MAX_DURATION)),
                ..FreshnessOptions::default()
            },
            stale_if_error: Duration::from_secs(60),
            max_entries: 10_000,
            #[cfg(feature = "redis")]
            l2: None,
            value: PhantomData,
        }
    }

    /// Sets the maximum number of entries in this process. The default is 10,000.
    pub fn entries(self, max_entries: u32) -> Self {
        Self { max_entries, ..self }
    }

    /// Sets the TTL of negative entries (keys without a value). It is capped at the TTL of a value.
    /// The default is 30 s.
    pub fn missing_ttl(mut self, ttl: Duration) -> Self {
        self.options.negative_ttl = ttl;
        self
    }

    /// Sets how long after its expiry an entry is served if a load fails (stale-if-error). The
    /// default is 60 s.
    pub fn stale_on_error(self, duration: Duration) -> Self {
        Self { stale_if_error: duration.min(MAX_DURATION), ..self }
    }

    /// Adds Redis as an L2 cache, shared by all caches with this name. Values are stored as JSON,
    /// and one that cannot be deserialized is a miss.
    #[cfg(feature = "redis")]
    pub fn shared(self, redis: &crate::Redis) -> Self
    where
        V: serde::Serialize + serde::de::DeserializeOwned,
    {
        Self { l2: Some(super::l2::L2Cache::new(redis)), ..self }
    }

    /// Builds the cache. Install the metrics recorder first, because the counters are registered
    /// here.
    pub fn build(self) -> Cache<V> {
        let max_entries = u64::from(self.max_entries.max(1));
        let register_lookup_counter = |result: &'static str| {
            let name = self.name.clone();
            counter!("seawall_cache_lookups_total", "cache" => name, "result" => result)
        };
        let purge_index = Arc::default();
        #[cfg(feature = "redis")]
        let purge_index = self.l2.as_ref().map_or(purge_index, |l2| l2.purge_index());
        Cache(Arc::new(CacheInner {
            counters: CacheCounters {
                hit: register_lookup_counter("hit"),
                miss: register_lookup_counter("miss"),
                refresh: register_lookup_counter("refresh"),
                stale: counter!("seawall_cache_stale_total", "cache" => self.name.clone()),
            },
            prefix: format!("{}:{}", self.name.len(), self.name),
            options: self.options,
            stale_if_error: self.stale_if_error,
            l1: MemoryCache::new(max_entries * ENTRY_BYTES, Some(max_entries)),
            single_flight: SingleFlight::default(),
            purge_index,
            #[cfg(feature = "redis")]
            l2: self.l2,
        }))
    }
}

impl<V> fmt::Debug for CacheBuilder<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CacheBuilder").field("name", &self.name).finish_non_exhaustive()
    }
}
