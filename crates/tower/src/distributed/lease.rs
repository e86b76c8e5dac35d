//! Leader election with a Redis lease and fencing tokens.

use std::fmt;
use std::time::Duration;

use seawall_store::lease;
pub use seawall_store::lease::Lost;

use crate::Redis;

/// A shorter lease would expire during ordinary process pauses.
const MIN_TTL: Duration = Duration::from_millis(100);
/// A longer lease would delay a failover beyond any practical use.
const MAX_TTL: Duration = Duration::from_hours(24);

/// A distributed lease that one process holds at a time. To share it with `seawall lead NAME`, name
/// it `lead:NAME`.
#[derive(Clone)]
pub struct Lease {
    name: String,
    lease: lease::Lease,
}

impl Lease {
    /// Creates a lease with a TTL of 30 s, which is longer than a Redis failover.
    pub fn new(redis: &Redis, name: &str) -> Self {
        Self::with_length(redis, name, lease::DEFAULT_TTL)
    }

    /// Creates a lease with the given `ttl`, clamped to between 100 ms and one day. It is how long
    /// the other processes wait after a leader has crashed.
    pub fn with_length(redis: &Redis, name: &str, ttl: Duration) -> Self {
        let lease = lease::Lease::with_redis(redis.handle(), name, ttl.clamp(MIN_TTL, MAX_TTL));
        Self { name: name.into(), lease }
    }

    /// Waits to acquire the lease, runs `task` while it is held, and then releases it.
    ///
    /// `task` receives a fencing token that is higher than every previous leader's. A paused leader
    /// can resume after its lease has expired, so the storage that it writes to should reject a
    /// token lower than the highest that it has seen.
    ///
    /// # Errors
    ///
    /// [`Lost`] if the lease could not be renewed. `task` has then been cancelled.
    pub async fn lead<F: Future>(&self, task: impl FnOnce(u64) -> F) -> Result<F::Output, Lost> {
        let lease_guard = self.lease.acquire().await;
        tracing::info!(lease = self.name, fence = lease_guard.fencing_token(), "leading");
        let result = lease_guard.run_while_held(task(lease_guard.fencing_token())).await;
        match result {
            Ok(_) => lease_guard.release().await,
            Err(Lost) => tracing::warn!(lease = self.name, "the lease was lost"),
        }
        result
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Lease").field(&self.name).finish()
    }
}
