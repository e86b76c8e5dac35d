//! Copies the usage of a local limiter to another process, for a binary upgrade.

use std::collections::HashMap;
use std::convert::Infallible;

use seawall_policy::Time;
use seawall_policy::rate_limit::{Quota, UsageCounter};
use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher13;

use super::{RateLimiter, create_hasher};

/// The new usage in one shard. A release that changes the layout adds a variant.
#[derive(Serialize, Deserialize)]
enum UsageChunk {
    V1 { hash_key: [u8; 16], entries: Vec<KeyUsage> },
}

#[derive(Serialize, Deserialize)]
struct KeyUsage {
    key_hash: u128,
    quota: (u8, u32, f64, f64),
    /// An age instead of a timestamp, because each process has its own clock.
    age_nanos: u64,
    level: f64,
    previous: f64,
}

/// Error of [`RateLimiter::import_usage`].
#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    /// The chunk is truncated or has an unknown format.
    #[error("cannot decode the usage: {0}")]
    Decode(#[from] postcard::DeserializerError<postcard::UnexpectedEnd, Infallible>),
    /// The limiter has already served a request, or imported from another process.
    #[error("the limiter already uses a different hash key")]
    HashKeyMismatch,
}

/// Exports a limiter repeatedly. Each export holds only the usage since the previous one.
pub struct UsageExporter {
    limiter: RateLimiter,
    /// For each shard, the usage counters as of its last export.
    exported: Vec<HashMap<u128, UsageCounter>>,
}

impl UsageExporter {
    /// Returns `None` for a limiter whose state is in Redis.
    pub fn new(limiter: &RateLimiter) -> Option<Self> {
        limiter.inner.local_hasher.as_ref()?;
        let exported = vec![HashMap::new(); limiter.inner.local_state.count_shards()];
        Some(Self { limiter: limiter.clone(), exported })
    }

    /// Returns the exclusive upper bound of the `index` of [`export_shard`](Self::export_shard).
    pub fn count_shards(&self) -> usize {
        self.exported.len()
    }

    /// Returns at most 256 KiB for [`RateLimiter::import_usage`], or `None` if the shard has no new
    /// usage. Shard 0 always produces a chunk, to transfer the hash key.
    pub fn export_shard(&mut self, now: Time, index: usize) -> Option<Vec<u8>> {
        let exported = self.exported.get_mut(index)?;
        let previous_export = std::mem::take(exported);
        let mut entries = Vec::new();
        self.limiter.inner.local_state.visit_shard(index, |key_hash, key_state| {
            let mut counter = previous_export.get(&key_hash).copied().unwrap_or_default();
            entries.extend(key_state.export_usage(now, &mut counter).map(|usage| KeyUsage {
                key_hash,
                quota: key_state.get_quota().to_parts(),
                age_nanos: now.as_nanos().saturating_sub(usage.reference_time.as_nanos()),
                level: usage.level,
                previous: usage.previous,
            }));
            exported.insert(key_hash, counter);
        });
        if entries.is_empty() && index > 0 {
            return None;
        }
        let hash_key = self.limiter.inner.local_hasher.as_ref()?.get_or_init(create_hasher).key();
        postcard::to_vec(&UsageChunk::V1 { hash_key, entries }).ok()
    }
}

impl RateLimiter {
    /// Adds a `chunk` from a [`UsageExporter`]. The first call must precede the first request. A
    /// limiter whose state is in Redis ignores it.
    pub fn import_usage(&self, now: Time, chunk: &[u8]) -> Result<(), ImportError> {
        let Some(hasher) = &self.inner.local_hasher else { return Ok(()) };
        let UsageChunk::V1 { hash_key, entries } = postcard::from_bytes(chunk)?;
        if hasher.get_or_init(|| SipHasher13::new_with_key(&hash_key)).key() != hash_key {
            return Err(ImportError::HashKeyMismatch);
        }
        for KeyUsage { key_hash, quota, age_nanos, level, previous } in entries {
            let Some(quota) = Quota::from_parts(quota) else { continue };
            let since = Time::from_nanos(now.as_nanos().saturating_sub(age_nanos));
            let usage = UsageCounter { reference_time: since, level, previous };
            self.inner.local_state.with_key_state(now, key_hash, &quota, |key_state, _| {
                key_state.import_usage(now, usage)
            });
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::rate_limit::{AcquireResult, DEFAULT_MAX_KEYS};

    #[test]
    fn every_key_is_transferred_between_different_clocks_in_bounded_chunks() {
        let day = Duration::from_hours(24);
        let quota = Quota::fixed_window(1, day);
        let is_allowed = |limiter: &RateLimiter, now, key: u32| {
            let result = limiter.acquire(now, &key.to_le_bytes(), &quota, 1, String::new);
            matches!(result, AcquireResult::Ready(Ok(_)))
        };
        let old_now = Time::default() + 100 * day;
        let new_now = Time::default() + 200 * day;
        let old_limiter = RateLimiter::new("limit", 3584, None);
        assert!((0..3584).all(|key| is_allowed(&old_limiter, old_now, key)));

        let mut exporter = UsageExporter::new(&old_limiter).unwrap();
        assert_eq!(exporter.count_shards(), 1);
        let chunk = exporter.export_shard(old_now + day / 2, 0).unwrap();
        assert!(chunk.len() <= 256 << 10, "{}", chunk.len());
        let new_limiter = RateLimiter::new("limit", DEFAULT_MAX_KEYS, None);
        assert!(new_limiter.import_usage(new_now, &chunk[..chunk.len() / 2]).is_err());
        new_limiter.import_usage(new_now, &chunk).unwrap();

        assert!((0..3584).all(|key| !is_allowed(&new_limiter, new_now, key)));
        assert!(is_allowed(&new_limiter, new_now, 3584));
        assert!(is_allowed(&new_limiter, new_now + day / 2, 0), "the window keeps its age");
    }
}
