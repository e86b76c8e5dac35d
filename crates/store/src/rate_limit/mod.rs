//! Rate limiters, local to one process or distributed through Redis.

#[cfg(feature = "redis")]
mod batcher;
#[cfg(feature = "redis")]
mod demand_sync;
#[cfg(feature = "redis")]
mod distributed;
mod keyed_gcra;
mod local_state;
#[cfg(feature = "redis")]
mod redis_sync;
#[cfg(feature = "redis")]
mod transfer;

use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use seawall_policy::Time;
use seawall_policy::rate_limit::{Quota, QuotaStatus, RateDecision};
use siphasher::sip::SipHasher13;

pub use self::keyed_gcra::KeyedGcra;
use self::local_state::LocalState;
#[cfg(feature = "redis")]
use self::redis_sync::{RedisSync, SyncOperation};
#[cfg(feature = "redis")]
pub use self::transfer::{ImportError, UsageExporter};
use crate::hashing::{KeyedHasher, generate_random_bytes};
#[cfg(feature = "redis")]
use crate::redis::Redis;

/// Uninhabited placeholder for the Redis handle when the `redis` feature is disabled.
#[cfg(not(feature = "redis"))]
pub enum Redis {}

/// Default maximum number of keys in a limiter: the capacity of hash tables with 2^20 buckets.
pub const DEFAULT_MAX_KEYS: usize = 917_504;

/// A grant, or the delay after which the same request would be allowed.
pub type Decision = Result<Grant, Duration>;

/// Result of [`RateLimiter::acquire`].
#[must_use]
pub enum AcquireResult {
    /// The decision needed no call to Redis.
    Ready(Decision),
    /// The decision awaits Redis. The future needs a tokio timer, and resolves within the Redis
    /// handle's `rate_limit_timeout`. If it is dropped, the tokens may stay charged.
    Pending(Pin<Box<dyn Future<Output = Decision> + Send>>),
}

impl AcquireResult {
    /// Returns the decision, waiting for it if it is pending.
    pub async fn into_decision(self) -> Decision {
        match self {
            Self::Ready(decision) => decision,
            Self::Pending(future) => future.await,
        }
    }
}

/// Acquired tokens. They stay consumed unless this is passed to [`RateLimiter::refund`].
#[derive(Debug)]
pub struct Grant {
    /// The key's remaining quota, and the delay that the caller must apply.
    pub quota_status: QuotaStatus,
    debit: TokenDebit,
    source: GrantSource,
}

#[derive(Clone, Copy, Debug)]
struct TokenDebit {
    charged_at: Time,
    key_hash: u128,
    quota: Quota,
    cost: u32,
}

#[derive(Clone, Copy, Debug)]
enum GrantSource {
    Local,
    #[cfg(feature = "redis")]
    Redis,
}

/// Statistics of one limiter in this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LimiterStats {
    /// Number of allowed requests, including those that were refunded.
    pub allowed_count: u64,
    /// Number of rejected requests.
    pub rejected_count: u64,
    /// Number of keys in memory.
    pub key_count: usize,
}

/// A named rate limiter. Clones share state, as do limiters with the same name on the same Redis.
///
/// It does not store the quota, so its state survives a change of quota.
#[derive(Clone)]
pub struct RateLimiter {
    inner: Arc<LimiterInner>,
}

struct LimiterInner {
    /// Produces the same hashes on every gateway.
    shared_hasher: KeyedHasher,
    /// Precomputed, because a limit without a key uses it for every request.
    empty_key_hash: u128,
    local_state: Arc<LocalState>,
    #[cfg(feature = "redis")]
    redis_sync: Option<RedisSync>,
    /// Without Redis, hashes need not match those of other gateways, so the faster SipHash is used.
    /// Its secret key is set by the first request, or before that by an import.
    local_hasher: Option<OnceLock<SipHasher13>>,
}

fn create_hasher() -> SipHasher13 {
    SipHasher13::new_with_key(&generate_random_bytes())
}

impl LimiterInner {
    #[inline]
    fn hash_key(&self, key: &[u8]) -> u128 {
        match &self.local_hasher {
            _ if key.is_empty() => self.empty_key_hash,
            Some(hasher) => hasher.get_or_init(create_hasher).hash(key).into(),
            None => self.shared_hasher.hash_bytes(key),
        }
    }
}

impl RateLimiter {
    /// Creates the limiter `name`, which keeps at most `max_keys` keys in memory. With `redis`, the
    /// quota is shared by all gateways.
    pub fn new(name: &str, max_keys: usize, redis: Option<&Redis>) -> Self {
        Self::with_hasher(KeyedHasher::new("seawall limit", name.as_bytes()), max_keys, redis)
    }

    pub(crate) fn with_hasher(
        shared_hasher: KeyedHasher,
        max_keys: usize,
        redis: Option<&Redis>,
    ) -> Self {
        let empty_key_hash = shared_hasher.hash_bytes(b"");
        let local_state = Arc::new(LocalState::new(max_keys));
        #[cfg(feature = "redis")]
        let redis_sync = redis.map(|redis| RedisSync::start(redis, empty_key_hash, &local_state));
        let inner = LimiterInner {
            shared_hasher,
            empty_key_hash,
            local_state,
            #[cfg(feature = "redis")]
            redis_sync,
            local_hasher: redis.is_none().then(OnceLock::new),
        };
        Self { inner: Arc::new(inner) }
    }

    /// Charges `cost` tokens to `key` if `quota` allows it.
    ///
    /// `format_label` names the key in [`list_top_rejected_keys`](Self::list_top_rejected_keys). It
    /// is called when the key enters that list, and whenever the result is pending.
    pub fn acquire(
        &self,
        now: Time,
        key: &[u8],
        quota: &Quota,
        cost: u32,
        format_label: impl FnOnce() -> String,
    ) -> AcquireResult {
        let debit =
            TokenDebit { charged_at: now, key_hash: self.inner.hash_key(key), quota: *quota, cost };
        #[cfg(feature = "redis")]
        if let Some(redis_sync) = &self.inner.redis_sync {
            return self.acquire_distributed(redis_sync, debit, format_label);
        }
        AcquireResult::Ready(self.decide_locally(debit, format_label))
    }

    /// Returns the tokens of `grant`, which this limiter issued for a request that was not served.
    pub fn refund(&self, now: Time, grant: Grant) {
        let TokenDebit { charged_at, key_hash, quota, cost } = grant.debit;
        let local_state = &self.inner.local_state;
        let surplus_tokens =
            local_state.with_key_state(now, key_hash, &quota, |key_state, partition| {
                match grant.source {
                    #[cfg(feature = "redis")]
                    GrantSource::Redis => key_state.refund_leased(charged_at, cost, partition),
                    GrantSource::Local => {
                        key_state.refund_local(charged_at, cost, partition);
                        0
                    }
                }
            });
        #[cfg(not(feature = "redis"))]
        let _: u32 = surplus_tokens;
        #[cfg(feature = "redis")]
        if let Some(redis_sync) = self.inner.redis_sync.as_ref().filter(|_| surplus_tokens > 0) {
            redis_sync.try_enqueue(
                TokenDebit { charged_at: now, cost: surplus_tokens, ..grant.debit },
                SyncOperation::Refund,
            );
        }
    }

    /// Frees the memory of idle keys. Call it about once a second. `max_keys` applies regardless.
    pub fn evict_idle_keys(&self, now: Time) {
        self.inner.local_state.evict_idle_keys(now);
    }

    /// Returns this process's statistics.
    pub fn get_stats(&self) -> LimiterStats {
        self.inner.local_state.get_stats()
    }

    /// Returns the labels of the most frequently rejected keys, with a lower bound on each count.
    pub fn list_top_rejected_keys(&self) -> Vec<(String, u64)> {
        self.inner.local_state.list_top_rejected_keys()
    }

    fn decide_locally(&self, debit: TokenDebit, format_label: impl FnOnce() -> String) -> Decision {
        #[cfg(feature = "redis")]
        if let Some(redis_sync) = &self.inner.redis_sync {
            redis_sync.redis.client.health.record_fallback();
        }
        let TokenDebit { charged_at: now, key_hash, quota, cost } = debit;
        let decision =
            self.inner.local_state.with_key_state(now, key_hash, &quota, |key_state, partition| {
                key_state.acquire_local(now, cost, partition)
            });
        self.record_decision(debit, GrantSource::Local, decision, format_label)
    }

    /// Updates the statistics, and wraps an allowed request's status in a [`Grant`].
    fn record_decision(
        &self,
        debit: TokenDebit,
        source: GrantSource,
        decision: RateDecision,
        format_label: impl FnOnce() -> String,
    ) -> Decision {
        match decision {
            Ok(_) => self.inner.local_state.record_allowed(),
            Err(_) => self.inner.local_state.record_rejected(debit.key_hash, format_label),
        }
        decision.map(|quota_status| Grant { quota_status, debit, source })
    }
}
