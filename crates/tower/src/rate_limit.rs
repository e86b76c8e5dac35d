//! A keyed rate limiter, local to the process or shared through Redis.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use seawall_policy::Time;
use seawall_store::clock;
use seawall_store::rate_limit::{AcquireResult, DEFAULT_MAX_KEYS, KeyedGcra, RateLimiter};

use crate::error::{AdvertisedQuota, to_nonzero_nanos};
use crate::interval::IntervalTrigger;
use crate::{Quota, Refused};

/// A rate limit with one bucket per key, in bounded memory. Clones share their buckets.
///
/// It uses real time, even while tokio's clock is paused.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// use std::time::Duration;
/// use seawall_tower::{Quota, RateLimit};
///
/// let logins = RateLimit::new(Quota::fixed_window(1, Duration::from_secs(60)));
/// assert!(logins.acquire("ada").await.is_ok());
/// assert!(logins.acquire("ada").await.is_err());
/// assert!(logins.acquire("bob").await.is_ok());
/// # }
/// ```
#[derive(Clone)]
pub struct RateLimit(Arc<RateLimitInner>);

struct RateLimitInner {
    quota: Quota,
    advertised_quota: AdvertisedQuota,
    backend: RateLimitBackend,
    /// The CPU's timestamp counter is several times cheaper to read than the system clock.
    cpu_clock: quanta::Clock,
    /// The raw value of `cpu_clock` at `start_time`.
    start_ticks: u64,
    start_time: Time,
    sweep_trigger: IntervalTrigger,
}

enum RateLimitBackend {
    /// The fast path for the common case: local GCRA buckets.
    Buckets(KeyedGcra),
    Limiter(RateLimiter),
}

impl RateLimit {
    /// Creates a rate limit that is local to this process.
    pub fn new(quota: Quota) -> Self {
        let build_limiter =
            || RateLimitBackend::Limiter(RateLimiter::new("", DEFAULT_MAX_KEYS, None));
        Self::with_backend(
            quota,
            KeyedGcra::new(&quota, DEFAULT_MAX_KEYS)
                .map_or_else(build_limiter, RateLimitBackend::Buckets),
        )
    }

    /// Creates one rate limit for all processes that use `name`. While Redis is unavailable, each
    /// process enforces its fraction of the quota.
    #[cfg(feature = "redis")]
    pub fn shared(redis: &crate::Redis, name: &str, quota: Quota) -> Self {
        Self::with_backend(
            quota,
            RateLimitBackend::Limiter(RateLimiter::new(
                name,
                DEFAULT_MAX_KEYS,
                Some(redis.handle()),
            )),
        )
    }

    fn with_backend(quota: Quota, backend: RateLimitBackend) -> Self {
        let cpu_clock = quanta::Clock::new();
        let start_ticks = cpu_clock.raw();
        let start_time = clock::now();
        let (count, window_seconds) = quota.advertised();
        Self(Arc::new(RateLimitInner {
            quota,
            advertised_quota: AdvertisedQuota { count, window_seconds },
            backend,
            cpu_clock,
            start_ticks,
            start_time,
            sweep_trigger: IntervalTrigger::default(),
        }))
    }

    /// Takes a token from the bucket of `key`. It waits only for Redis, or for a leaky bucket's
    /// delay.
    ///
    /// # Errors
    ///
    /// [`RateLimited`](crate::Refusal::RateLimited), with the time until the next token.
    pub async fn acquire(&self, key: impl AsRef<[u8]>) -> Result<(), Refused> {
        // Calling `try_acquire` here would double the cost of this path.
        if let RateLimitBackend::Buckets(buckets) = &self.0.backend {
            return self.take_token(buckets, key.as_ref());
        }
        match self.try_acquire(key.as_ref())? {
            None => Ok(()),
            Some(pending) => Box::pin(self.wait_for_token(*pending)).await,
        }
    }

    /// Takes a token without waiting. If the call cannot proceed immediately, returns the pending
    /// decision for `wait_for_token`.
    #[inline]
    pub(crate) fn try_acquire(&self, key: &[u8]) -> Result<Option<Box<AcquireResult>>, Refused> {
        match &self.0.backend {
            RateLimitBackend::Buckets(buckets) => self.take_token(buckets, key).map(|()| None),
            RateLimitBackend::Limiter(limiter) => self.take_from_limiter(limiter, key),
        }
    }

    #[inline]
    fn elapsed_nanos(&self) -> u64 {
        self.0.cpu_clock.delta_as_nanos(self.0.start_ticks, self.0.cpu_clock.raw())
    }

    #[inline]
    fn take_token(&self, buckets: &KeyedGcra, key: &[u8]) -> Result<(), Refused> {
        let now = Time::from_nanos(self.elapsed_nanos());
        if !key.is_empty() && self.0.sweep_trigger.try_fire(now) {
            buckets.evict_idle_keys(now);
        }
        buckets
            .try_acquire(now, key)
            .map_err(|retry_after| Refused::rate_limited(self.0.advertised_quota, retry_after))
    }

    #[inline(never)]
    fn take_from_limiter(
        &self,
        limiter: &RateLimiter,
        key: &[u8],
    ) -> Result<Option<Box<AcquireResult>>, Refused> {
        let RateLimitInner { quota, sweep_trigger, start_time, .. } = &*self.0;
        let now = *start_time + Duration::from_nanos(self.elapsed_nanos());
        if sweep_trigger.try_fire(now) {
            limiter.evict_idle_keys(now);
        }
        match limiter.acquire(now, key, quota, 1, String::new) {
            AcquireResult::Ready(Ok(grant)) if grant.quota_status.delay.is_zero() => Ok(None),
            AcquireResult::Ready(Err(retry_after)) => Err(self.build_refusal(retry_after)),
            pending => Ok(Some(Box::new(pending))),
        }
    }

    pub(crate) async fn wait_for_token(&self, pending: AcquireResult) -> Result<(), Refused> {
        let delay = pending
            .into_decision()
            .await
            .map_err(|retry_after| self.build_refusal(retry_after))?
            .quota_status
            .delay;
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        Ok(())
    }

    fn build_refusal(&self, retry_after: Duration) -> Refused {
        Refused::rate_limited(self.0.advertised_quota, to_nonzero_nanos(retry_after))
    }
}

impl fmt::Debug for RateLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RateLimit").field(&self.0.quota).finish()
    }
}
