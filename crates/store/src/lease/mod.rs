//! Distributed leases with fencing tokens, for mutual exclusion between processes.
//!
//! A holder can be suspended at any time and resume after its lease has expired. So pass
//! [`LeaseGuard::fencing_token`] with every write, and have the receiver reject a token that is
//! lower than one it has already seen.
//!
//! ```no_run
//! # async fn example(redis: &seawall_store::redis::Redis) {
//! # async fn send_invoices(_fencing_token: u64) {}
//! use seawall_store::lease::{DEFAULT_TTL, Lease};
//!
//! let guard = Lease::with_redis(redis, "invoices", DEFAULT_TTL).acquire().await;
//! let result = guard.run_while_held(send_invoices(guard.fencing_token())).await;
//! guard.release().await;
//! # }
//! ```
//!
//! Every future in this module is `Send`, requires a tokio runtime, and is cancellation safe: a
//! lease that is granted after its caller was cancelled is released.

mod backend;
mod guard;

use std::sync::Arc;
use std::time::Duration;

use seawall_policy::Time;
pub use seawall_policy::lease::AcquireError;
use seawall_policy::lease::LeaseTiming;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use self::backend::{LeaseBackend, LeaseOperation};
pub use self::guard::{LeaseGuard, Lost};
use crate::EmbeddedStore;
use crate::hashing::{KeyedHasher, generate_unique_id};
use crate::redis::{CommandError, Redis};

/// Default lease duration: longer than a Redis failover, yet a tolerable time without a leader.
pub const DEFAULT_TTL: Duration = Duration::from_secs(30);

/// Error of [`Lease::claim_tick`].
#[derive(Debug, thiserror::Error)]
pub enum LeaseError {
    /// The store responded, and did not grant the lease.
    #[error("{}", describe_denial(.0))]
    Denied(AcquireError),
    /// The Redis command failed.
    #[error("Redis: {0}")]
    Redis(#[from] CommandError),
    /// The embedded store failed.
    #[error("the embedded store: {0}")]
    Embedded(#[from] crate::EmbeddedStoreError),
    /// The runtime dropped the task that acquires the lease.
    #[error("the runtime is shutting down")]
    RuntimeShutdown,
}

fn describe_denial(denial: &AcquireError) -> &'static str {
    match denial {
        AcquireError::HeldByOther => "the lease has another holder",
        AcquireError::TickClaimed => "the tick has been claimed",
        AcquireError::StateLost => "Redis started after this tick, so it may have run already",
        AcquireError::ClockSkew => "the local clock is ahead of the store's clock",
    }
}

/// A named lease. Any number of tasks and processes may contend for it.
#[derive(Clone)]
pub struct Lease {
    backend: LeaseBackend,
    /// Hash of the lease's name.
    id: u128,
    timing: LeaseTiming,
}

impl Lease {
    /// Creates a lease for all processes that use the same Redis and key prefix.
    pub fn with_redis(redis: &Redis, name: &str, ttl: Duration) -> Self {
        Self::new(LeaseBackend::Redis(redis.clone()), name, ttl)
    }

    /// Creates a lease for all processes that open the file of `store`.
    pub fn with_embedded_store(store: Arc<EmbeddedStore>, name: &str, ttl: Duration) -> Self {
        Self::new(LeaseBackend::Embedded(store), name, ttl)
    }

    fn new(backend: LeaseBackend, name: &str, ttl: Duration) -> Self {
        let id = KeyedHasher::new("seawall lease", b"").hash_bytes(name.as_bytes());
        Self { backend, id, timing: LeaseTiming { ttl } }
    }

    /// Waits until the lease is acquired, retrying through any outage of the store.
    pub async fn acquire(&self) -> LeaseGuard {
        // Attempts reuse the owner ID, so that a lost reply does not block the lease for a full TTL.
        let mut owner = generate_unique_id();
        loop {
            match self.try_acquire(owner, None).await {
                Ok(guard) if guard.is_held() => return guard,
                // The grant arrived after its deadline. A new owner ID keeps its release from
                // ending the next grant.
                Ok(_) => owner = generate_unique_id(),
                Err(_) => {}
            }
            sleep(self.timing.get_retry_interval()).await;
        }
    }

    /// Acquires the lease for one `tick` of a schedule. A tick is granted at most once, and never
    /// after a later tick.
    ///
    /// Store errors are retried while `should_retry` returns `true`.
    pub async fn claim_tick(
        &self,
        tick: Time,
        should_retry: impl Fn() -> bool,
    ) -> Result<LeaseGuard, LeaseError> {
        let owner = generate_unique_id();
        loop {
            let error = match self.try_acquire(owner, Some(tick)).await {
                Err(error @ (LeaseError::Redis(_) | LeaseError::Embedded(_))) => error,
                result => return result,
            };
            sleep(self.timing.get_retry_interval()).await;
            if !should_retry() {
                return Err(error);
            }
        }
    }

    /// Runs in its own task, so that a granted lease is released even if the caller is cancelled.
    async fn try_acquire(&self, owner: u128, tick: Option<Time>) -> Result<LeaseGuard, LeaseError> {
        let lease = self.clone();
        let (result_sender, result_receiver) = oneshot::channel();
        self.backend.spawn(async move {
            let sent_at = Instant::now();
            match lease.apply_operation(owner, LeaseOperation::Acquire(tick)).await {
                Ok(fencing_token) => {
                    let (guard, renewal_task) =
                        LeaseGuard::create_with_renewal_task(lease, owner, fencing_token, sent_at);
                    drop(result_sender.send(Ok(guard)));
                    renewal_task.await;
                }
                Err(error) => drop(result_sender.send(Err(error))),
            }
        });
        result_receiver.await.unwrap_or(Err(LeaseError::RuntimeShutdown))
    }

    async fn apply_operation(
        &self,
        owner: u128,
        operation: LeaseOperation,
    ) -> Result<u64, LeaseError> {
        self.backend.apply_operation(self.id, owner, self.timing.ttl, operation).await
    }
}
