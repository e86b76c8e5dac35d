//! A lock-free token bucket, implemented as the generic cell rate algorithm (GCRA).

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{Algorithm, Quota, RetentionPriority};
use crate::Time;

/// Below this emission interval, rounding to whole nanoseconds would cost over 0.1% of the rate.
const MIN_ROUNDED_INTERVAL_NANOS: f64 = 1000.0;

/// A key's rejections are counted up to this. Later ones write nothing, so threads that reject the
/// same key do not contend for its cache line.
const MAX_REJECTION_COUNT: u32 = 64;

/// The nanoseconds until a token is available.
pub type WaitNanos = NonZeroU64;

/// A token bucket in one atomic word (GCRA), for threads that share a fixed quota without a lock. A
/// [`UsageCounter`](super::UsageCounter) needs a lock, because it also supports costs, refunds and
/// quota changes.
///
/// Invariant: it never admits more than a usage counter with the same quota.
#[derive(Debug)]
pub struct Gcra {
    /// When the bucket is full again: the theoretical arrival time of GCRA.
    full_at_nanos: AtomicU64,
    emission_interval_nanos: u64,
    burst_nanos: u64,
}

impl Gcra {
    /// Returns `None` unless `quota` is a token bucket that whole nanoseconds can represent.
    pub fn new(quota: &Quota) -> Option<Self> {
        let exact_interval_nanos = 1e9 / quota.rate();
        let emission_interval_nanos = exact_interval_nanos.ceil() as u64;
        let burst_nanos = emission_interval_nanos
            .checked_mul(quota.capacity(1.0) as u64)
            .filter(|nanos| *nanos < 1 << 62)?;
        (quota.algorithm() == Algorithm::TokenBucket
            && (exact_interval_nanos >= MIN_ROUNDED_INTERVAL_NANOS
                || exact_interval_nanos.fract() == 0.0))
            .then(|| Self {
                full_at_nanos: AtomicU64::new(0),
                emission_interval_nanos,
                burst_nanos,
            })
    }

    /// Acquires a token, or returns the time until one is available. A rejection charges nothing.
    #[inline]
    pub fn try_acquire(&self, now: Time) -> Result<(), WaitNanos> {
        let mut observed = self.full_at_nanos.load(Relaxed);
        loop {
            let full_at_nanos = self.try_charge(observed, now)?;
            match self.full_at_nanos.compare_exchange_weak(
                observed,
                full_at_nanos,
                Relaxed,
                Relaxed,
            ) {
                Ok(_) => return Ok(()),
                Err(current) => observed = current,
            }
        }
    }

    /// Like [`try_acquire`](Self::try_acquire), for the per-key bucket in `state`.
    #[inline]
    pub fn try_acquire_for_key(
        &self,
        state: &mut GcraKeyState,
        now: Time,
    ) -> Result<(), WaitNanos> {
        let result = self.try_charge(state.full_at_nanos, now);
        match result {
            Ok(full_at_nanos) => state.full_at_nanos = full_at_nanos,
            Err(_) if state.rejection_count < MAX_REJECTION_COUNT => state.rejection_count += 1,
            Err(_) => {}
        }
        result.map(drop)
    }

    #[inline]
    fn try_charge(&self, full_at_nanos: u64, now: Time) -> Result<u64, WaitNanos> {
        let full_at_nanos =
            full_at_nanos.max(now.as_nanos()).saturating_add(self.emission_interval_nanos);
        let wait_nanos = (full_at_nanos - now.as_nanos()).saturating_sub(self.burst_nanos);
        WaitNanos::new(wait_nanos).map_or(Ok(full_at_nanos), Err)
    }
}

/// The GCRA state of one key.
#[derive(Debug, Default)]
pub struct GcraKeyState {
    full_at_nanos: u64,
    rejection_count: u32,
}

impl RetentionPriority for GcraKeyState {
    fn get_retention_priority(&self, now: Time) -> Option<f64> {
        let refill_seconds = (Time::from_nanos(self.full_at_nanos) - now).as_secs_f64();
        (refill_seconds > 0.0)
            .then(|| refill_seconds / (refill_seconds + 1.0) + f64::from(self.rejection_count))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::rate_limit::UsageCounter;

    #[test]
    fn gcra_admits_the_same_requests_as_a_usage_counter() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (count, burst) in [(1, 1), (5, 50), (200, 3), (1000, 1000)] {
            let quota = Quota::token_bucket(count, Duration::from_secs(1), burst);
            let gcra = Gcra::new(&quota).unwrap();
            let mut counter = UsageCounter::default();
            let mut now = Time::default();
            let mut rejected_count = 0;
            for _ in 0..20_000 {
                now = now + Duration::from_micros(rng.u64(0..1_000_000 / u64::from(count)));
                let is_admitted = counter.try_acquire(now, &quota, 1.0).is_ok();
                assert_eq!(gcra.try_acquire(now).is_ok(), is_admitted);
                rejected_count += u32::from(!is_admitted);
            }
            assert!(rejected_count > 5000);
        }
    }
}
