//! Hot key detection.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::Time;

/// The hit rate from which an entry is hot. Below it, a miss delays only a few requests.
const HOT_HITS_PER_SECOND: u32 = 10;

/// The hits on one cache entry in the current and the previous second. It is stored in the entry,
/// so hot key detection needs no memory beyond the cache's own bound.
///
/// Concurrent updates may lose a hit, which is cheaper than preventing it.
#[derive(Debug, Default)]
pub struct HitRate {
    second: AtomicU64,
    hits: AtomicU32,
    previous_hits: AtomicU32,
}

impl HitRate {
    /// Counts a hit. Returns `true` for the hit that reaches the hot threshold in this second.
    pub fn record_hit(&self, now: Time) -> bool {
        let second = to_epoch_seconds(now);
        let last_second = self.second.load(Relaxed);
        if second > last_second {
            let previous_hits = if second == last_second + 1 { self.hits.load(Relaxed) } else { 0 };
            self.previous_hits.store(previous_hits, Relaxed);
            self.hits.store(0, Relaxed);
            self.second.store(second, Relaxed);
        }
        let hits = self.hits.load(Relaxed).saturating_add(1);
        self.hits.store(hits, Relaxed);
        hits == HOT_HITS_PER_SECOND
    }

    /// The higher hit count of the current and the previous second.
    pub fn get_hits_per_second(&self, now: Time) -> u32 {
        match to_epoch_seconds(now).saturating_sub(self.second.load(Relaxed)) {
            0 => self.hits.load(Relaxed).max(self.previous_hits.load(Relaxed)),
            1 => self.hits.load(Relaxed),
            _ => 0,
        }
    }

    /// Whether the hit rate is high enough to refresh the entry before it expires.
    pub fn is_hot(&self, now: Time) -> bool {
        self.get_hits_per_second(now) >= HOT_HITS_PER_SECOND
    }
}

fn to_epoch_seconds(now: Time) -> u64 {
    now.as_nanos() / 1_000_000_000
}
