//! Divides the store of idempotency records among callers, so that one cannot fill it.
//!
//! The quota is a dynamic threshold, as in a switch's shared buffer: a caller may hold a multiple
//! of the space that is still free. One caller alone can therefore use most of the store, but never
//! all of it. Responses are dropped before claims are rejected, because a write whose response was
//! dropped still runs exactly once.

use std::time::Duration;

use crate::Time;

/// A caller's responses are kept up to this multiple of the free space: 2/3 of an empty store.
const RESPONSE_FACTOR: u64 = 2;
/// Its claims are accepted up to this multiple: 8/9 of an empty store.
const CLAIM_FACTOR: u64 = 8;
/// One part in this many of the store is reserved for claims, however many callers there are.
const CLAIM_RESERVE_DIVISOR: u64 = 16;

/// Usage is kept in a count-min sketch with two rows of this many counters.
const ROW_LENGTH: usize = 1024;

/// The size of a store, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StorageSpace {
    /// The bytes in use.
    pub used: u64,
    /// The size limit.
    pub max: u64,
}

impl StorageSpace {
    fn get_free(self) -> u64 {
        self.max.saturating_sub(self.used)
    }
}

/// The bytes that each caller has stored and that have not expired. Estimates are never too low.
#[derive(Default)]
pub struct StorageQuota {
    /// Empty until the first charge.
    counters: Vec<Counter>,
}

/// Bytes are forgotten a generation at a time, when its last record has expired.
#[derive(Clone, Copy, Default)]
struct Counter {
    current: Generation,
    previous: Generation,
}

#[derive(Clone, Copy, Default)]
struct Generation {
    bytes: u64,
    expires_at: Time,
}

impl StorageQuota {
    /// Whether `caller`, a uniform hash, may add a claim.
    pub fn admits_claim(&self, now: Time, caller: u64, space: StorageSpace) -> bool {
        self.estimate_usage(now, caller) <= space.get_free().saturating_mul(CLAIM_FACTOR)
    }

    /// Whether `caller` may store a response of `bytes`.
    pub fn admits_response(&self, now: Time, caller: u64, bytes: u64, space: StorageSpace) -> bool {
        let free = space.get_free().saturating_sub(bytes);
        free >= space.max / CLAIM_RESERVE_DIVISOR
            && self.estimate_usage(now, caller) + bytes <= free.saturating_mul(RESPONSE_FACTOR)
    }

    /// Counts `bytes` against `caller` for `ttl`.
    pub fn charge(&mut self, now: Time, caller: u64, bytes: u64, ttl: Duration) {
        self.counters.resize(2 * ROW_LENGTH, Counter::default());
        for index in get_counter_indexes(caller) {
            let counter = &mut self.counters[index];
            if counter.previous.expires_at <= now {
                counter.previous = std::mem::take(&mut counter.current);
            }
            counter.current.bytes += bytes;
            counter.current.expires_at = counter.current.expires_at.max(now + ttl);
        }
    }

    fn estimate_usage(&self, now: Time, caller: u64) -> u64 {
        let get_live_bytes = |counter: &Counter| {
            let generations = [counter.current, counter.previous].into_iter();
            generations
                .filter(|generation| now < generation.expires_at)
                .map(|live| live.bytes)
                .sum()
        };
        let counters =
            get_counter_indexes(caller).into_iter().flat_map(|index| self.counters.get(index));
        counters.map(get_live_bytes).min().unwrap_or_default()
    }
}

fn get_counter_indexes(caller: u64) -> [usize; 2] {
    [caller as usize % ROW_LENGTH, ROW_LENGTH + (caller >> 32) as usize % ROW_LENGTH]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hash;

    const TTL: Duration = Duration::from_hours(24);
    const MAX: u64 = 1 << 30;

    /// Stores records of `bytes` until `admits` rejects one.
    fn fill(
        quota: &mut StorageQuota,
        space: &mut StorageSpace,
        bytes: u64,
        admits: impl Fn(&StorageQuota, StorageSpace) -> bool,
    ) {
        while admits(quota, *space) {
            quota.charge(Time::default(), hash::hash_key(b"heavy"), bytes, TTL);
            space.used += bytes;
        }
    }

    #[test]
    fn one_caller_loses_responses_then_claims_and_others_keep_both() {
        let now = Time::default();
        let heavy = hash::hash_key(b"heavy");
        let other = hash::hash_key(b"other");
        let mut quota = StorageQuota::default();
        let mut space = StorageSpace { used: 0, max: MAX };

        fill(&mut quota, &mut space, 1 << 20, |quota, space| {
            quota.admits_response(now, heavy, 1 << 20, space)
        });
        assert_eq!(space.used * 100 / MAX, 66);
        fill(&mut quota, &mut space, 4096, |quota, space| quota.admits_claim(now, heavy, space));
        assert_eq!(space.used * 100 / MAX, 88);

        assert!(quota.admits_claim(now, other, space));
        assert!(quota.admits_response(now, other, 1 << 20, space));
        assert!(quota.admits_response(now + TTL, heavy, 1 << 20, space));
    }

    #[test]
    fn responses_of_many_callers_leave_space_for_claims() {
        let quota = StorageQuota::default();
        let space = StorageSpace { used: MAX - MAX / CLAIM_RESERVE_DIVISOR, max: MAX };
        assert!(!quota.admits_response(Time::default(), 1, 100, space));
        assert!(quota.admits_claim(Time::default(), 1, space));
    }
}
