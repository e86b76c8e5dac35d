//! The cache state that all routes and workers share.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use http::HeaderName;
use http::request::Parts;
use parking_lot::Mutex;
use seawall_api::HotKey;
use seawall_policy::Time;
use seawall_store::cache::{MemoryCache, PurgeIndex, RedisCache, SingleFlight};

use super::entry::CacheEntry;
use super::fill_result::FillResult;
use crate::util::{clock, log};

const MAX_HOT_KEYS: usize = 64;

/// Fills in progress may buffer `cache.memory / FILL_BUDGET_DIVISOR` bytes in addition to L1.
const FILL_BUDGET_DIVISOR: usize = 8;

#[derive(Clone)]
pub(crate) enum L1Value {
    Entry(Arc<CacheEntry>),
    /// The responses for this key are stored per variant of these request headers.
    Vary(Arc<[HeaderName]>),
    /// The key of the variant in one language, for every request that prefers that language.
    Alias(Arc<[u8]>),
    /// The compressed form of an entry or of a file.
    Compressed(Bytes),
    /// Requests are not coalesced until this time.
    HitForPass(Time),
}

/// Owned by the runtime config, because a reload may change its capacity.
pub(crate) type L1Cache = MemoryCache<L1Value>;

struct HotEntry {
    url: String,
    entry: Weak<CacheEntry>,
}

pub(crate) struct CacheState {
    pub(crate) purge_index: PurgeIndex,
    pub(crate) single_flight: SingleFlight<FillResult>,
    pub l2: Option<RedisCache>,
    hot_entries: Mutex<Vec<HotEntry>>,
    /// The bytes buffered by all fills in progress.
    fill_bytes: Arc<AtomicUsize>,
    /// The bytes of all large bodies, including evicted ones that slow clients still read.
    retained_bytes: Arc<AtomicUsize>,
}

impl CacheState {
    pub(crate) fn new(l2: Option<RedisCache>) -> Self {
        Self {
            purge_index: PurgeIndex::default(),
            single_flight: SingleFlight::default(),
            l2,
            hot_entries: Mutex::default(),
            fill_bytes: Arc::default(),
            retained_bytes: Arc::default(),
        }
    }

    pub(crate) fn count_waiting_requests(&self) -> usize {
        self.single_flight.count_followers()
    }

    pub(crate) fn is_l2_available(&self) -> bool {
        self.l2.as_ref().is_some_and(RedisCache::is_up)
    }

    pub(crate) async fn follow_purges(&self) {
        if let Some(l2) = self.l2.clone() {
            l2.sync_purges(&self.purge_index, clock::now).await;
        }
    }

    /// Adds `entry` to the hot list. If the list is full, the entry with the lowest hit rate is
    /// evicted.
    pub(crate) fn record_hot_entry(&self, now: Time, head: &Parts, entry: &Arc<CacheEntry>) {
        let mut hot_entries = self.hot_entries.lock();
        let entry = Arc::downgrade(entry);
        if hot_entries.iter().any(|listed| listed.entry.ptr_eq(&entry)) {
            return;
        }
        if hot_entries.len() == MAX_HOT_KEYS {
            let coldest_index = (0..hot_entries.len())
                .min_by_key(|&index| get_hit_rate(&hot_entries[index].entry, now));
            hot_entries.swap_remove(coldest_index.unwrap_or(0));
        }
        let target =
            log::line_formatter::redact_secrets(crate::util::request_head::get_target(head));
        hot_entries.push(HotEntry {
            url: format!("{}{target}", crate::util::request_head::get_host(head)),
            entry,
        });
    }

    /// The hot URLs with their hits per second, in descending order.
    pub(crate) fn list_hot_keys(&self) -> Vec<HotKey> {
        let now = clock::now();
        let hot_entries = self.hot_entries.lock();
        let mut keys: Vec<_> = hot_entries
            .iter()
            .map(|listed| HotKey {
                url: listed.url.clone(),
                hits_per_second: get_hit_rate(&listed.entry, now),
            })
            .collect();
        keys.retain(|key| key.hits_per_second > 0);
        keys.sort_by_key(|key| std::cmp::Reverse(key.hits_per_second));
        keys
    }

    /// Returns an empty reservation for the buffer of a fill in progress.
    pub(crate) fn reserve_fill(&self, memory_bytes: usize) -> Reservation {
        let budget_bytes = memory_bytes / FILL_BUDGET_DIVISOR;
        Reservation { total_bytes: self.fill_bytes.clone(), budget_bytes, bytes: 0 }
    }

    /// Returns an empty reservation for a large body, to be held for as long as it is in memory.
    pub(crate) fn reserve_retention(&self, memory_bytes: usize) -> Reservation {
        let budget_bytes = memory_bytes.saturating_add(memory_bytes / FILL_BUDGET_DIVISOR);
        Reservation { total_bytes: self.retained_bytes.clone(), budget_bytes, bytes: 0 }
    }
}

fn get_hit_rate(entry: &Weak<CacheEntry>, now: Time) -> u32 {
    entry.upgrade().map_or(0, |entry| entry.hit_rate.get_hits_per_second(now))
}

/// One body's part of a budget. `Drop` releases it.
pub(crate) struct Reservation {
    total_bytes: Arc<AtomicUsize>,
    budget_bytes: usize,
    bytes: usize,
}

impl Reservation {
    /// Changes nothing if it fails.
    pub(crate) fn try_grow_to(&mut self, bytes: usize) -> bool {
        let additional_bytes = bytes.saturating_sub(self.bytes);
        let add = |total: usize| {
            total.checked_add(additional_bytes).filter(|&sum| sum <= self.budget_bytes)
        };
        let is_granted = self.total_bytes.try_update(Relaxed, Relaxed, add).is_ok();
        self.bytes += if is_granted { additional_bytes } else { 0 };
        is_granted
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.total_bytes.fetch_sub(self.bytes, Relaxed);
    }
}
