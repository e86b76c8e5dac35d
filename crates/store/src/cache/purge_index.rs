//! Lazy cache invalidation: a fixed-size table of purge timestamps, checked on every lookup.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use seawall_policy::{Time, hash};

/// Every write purges a single item, so items and groups have separate bucket ranges. Otherwise a
/// hash collision with an item would invalidate a large group repeatedly.
const ITEM_BUCKET_COUNT: u32 = 1 << 18;
const GROUP_BUCKET_COUNT: u32 = 1 << 16;

/// The hash bucket of a purge target, such as a URL or a tag.
///
/// A collision causes an unnecessary fetch, but never a stale hit. The mapping must be the same in
/// every gateway and release.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "redis", derive(serde::Serialize, serde::Deserialize))]
pub struct PurgeBucket(pub(super) u32);

impl PurgeBucket {
    /// The bucket that contains every entry. It is purged when other purges may have been missed.
    pub(super) const GLOBAL: Self = Self(ITEM_BUCKET_COUNT + GROUP_BUCKET_COUNT);

    /// Returns the bucket of a single item, such as a URL.
    pub fn from_item(name: &[u8]) -> Self {
        Self(hash::hash_key(name) as u32 % ITEM_BUCKET_COUNT)
    }

    /// Returns the bucket of a group of items, such as a tag.
    pub fn from_group(name: &[u8]) -> Self {
        Self(ITEM_BUCKET_COUNT + hash::hash_key(name) as u32 % GROUP_BUCKET_COUNT)
    }
}

/// The time of the last purge of each bucket, in fixed memory.
///
/// Invariant: an entry is valid only if its fetch started after the last purge of each of its
/// buckets. So a purge modifies no entry, and a concurrent fetch cannot restore a purged value.
#[derive(Default)]
pub struct PurgeIndex {
    /// Indexed by bucket. Allocated by the first purge.
    purged_at_nanos: OnceLock<Box<[AtomicU64]>>,
    last_purge_nanos: AtomicU64,
    last_group_purge_nanos: AtomicU64,
}

impl PurgeIndex {
    /// Invalidates the entries in `bucket` whose fetch started at or before `now`.
    pub fn purge(&self, bucket: PurgeBucket, now: Time) {
        let timestamps = self
            .purged_at_nanos
            .get_or_init(|| (0..=PurgeBucket::GLOBAL.0).map(|_| 0.into()).collect());
        let Some(timestamp) = timestamps.get(bucket.0 as usize) else { return };
        timestamp.fetch_max(now.as_nanos(), Release);
        if bucket.0 >= ITEM_BUCKET_COUNT {
            self.last_group_purge_nanos.fetch_max(now.as_nanos(), Release);
        }
        self.last_purge_nanos.fetch_max(now.as_nanos(), Release);
    }

    /// Returns whether an entry in `buckets` is unaffected by purges since `fetch_started_at`.
    pub fn is_valid(&self, buckets: &[PurgeBucket], fetch_started_at: Time) -> bool {
        self.last_purge_nanos.load(Acquire) < fetch_started_at.as_nanos()
            || self.find_last_purge(buckets) < fetch_started_at
    }

    /// Like [`is_valid`](Self::is_valid), but ignores the global bucket. An entry that may have
    /// missed a purge is still preferable to an error.
    pub fn is_possibly_valid(&self, buckets: &[PurgeBucket], fetch_started_at: Time) -> bool {
        buckets.iter().all(|bucket| self.get_purge_time(bucket) < fetch_started_at)
    }

    /// Returns the time after which a fetch must have started to be joined.
    ///
    /// `buckets` are those that are known before the response. The response may belong to any
    /// group, so every group purge counts.
    pub fn get_join_cutoff(&self, buckets: &[PurgeBucket]) -> Time {
        let last_purge = self.find_last_purge(buckets);
        last_purge.max(Time::from_nanos(self.last_group_purge_nanos.load(Acquire)))
    }

    fn find_last_purge(&self, buckets: &[PurgeBucket]) -> Time {
        let purge_times = buckets.iter().map(|bucket| self.get_purge_time(bucket));
        purge_times.fold(self.get_purge_time(&PurgeBucket::GLOBAL), Time::max)
    }

    fn get_purge_time(&self, bucket: &PurgeBucket) -> Time {
        let timestamps = self.purged_at_nanos.get();
        let timestamp = timestamps.and_then(|timestamps| timestamps.get(bucket.0 as usize));
        Time::from_nanos(timestamp.map_or(0, |timestamp| timestamp.load(Acquire)))
    }
}
