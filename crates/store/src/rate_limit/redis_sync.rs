//! The channel between a limiter and its background tasks on the Redis thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use seawall_policy::Time;
use seawall_policy::rate_limit::RateDecision;
use tokio::sync::{mpsc, oneshot};
use tokio::task::AbortHandle;

use super::local_state::LocalState;
use super::{TokenDebit, batcher, demand_sync};
use crate::redis::{Client, Redis};

/// About the number of keys that Redis can process within a request's timeout.
const MAX_QUEUED_REQUESTS: usize = 8192;

/// A worker's request to the batching task.
pub(super) struct SyncRequest {
    pub(super) debit: TokenDebit,
    pub(super) operation: SyncOperation,
    pub(super) queued_at: Instant,
}

pub(super) enum SyncOperation {
    /// Acquires the debit's cost for a request that waits for the response.
    Acquire(oneshot::Sender<SyncResponse>),
    /// Renews the key's token lease before it is exhausted.
    RenewLease,
    /// Returns the debit's cost to Redis.
    Refund,
}

pub(super) struct SyncResponse {
    /// When the tokens were charged, on the caller's clock.
    pub(super) decided_at: Time,
    pub(super) decision: RateDecision,
}

/// State shared between the workers and the tasks on the Redis thread.
pub(super) struct SyncState {
    pub(super) client: Arc<Client>,
    pub(super) local_state: Arc<LocalState>,
    /// Cleared when a request gets no response, so that later requests do not wait for Redis. The
    /// next successful demand sync sets it again.
    pub(super) is_redis_healthy: AtomicBool,
}

/// Handle to a limiter's tasks on the Redis thread. `Drop` stops them.
pub(super) struct RedisSync {
    pub(super) redis: Redis,
    state: Arc<SyncState>,
    request_sender: mpsc::Sender<SyncRequest>,
    demand_task: AbortHandle,
}

impl RedisSync {
    pub(super) fn start(redis: &Redis, limiter_id: u128, local_state: &Arc<LocalState>) -> Self {
        let state = Arc::new(SyncState {
            client: redis.client.clone(),
            local_state: local_state.clone(),
            is_redis_healthy: AtomicBool::new(true),
        });
        let (request_sender, request_receiver) = mpsc::channel(MAX_QUEUED_REQUESTS);
        let demand_task =
            redis.thread.spawn(demand_sync::sync_demand(state.clone(), limiter_id)).abort_handle();
        redis.thread.spawn(batcher::process_requests(state.clone(), request_receiver));
        Self { redis: redis.clone(), state, request_sender, demand_task }
    }

    pub(super) fn is_healthy(&self) -> bool {
        self.state.is_redis_healthy.load(Relaxed)
    }

    pub(super) fn mark_unhealthy(&self) {
        self.state.is_redis_healthy.store(false, Relaxed);
    }

    /// Returns `false` if the queue is full. A lost renewal or refund causes no over-admission.
    pub(super) fn try_enqueue(&self, debit: TokenDebit, operation: SyncOperation) -> bool {
        let request = SyncRequest { debit, operation, queued_at: Instant::now() };
        self.request_sender.try_send(request).is_ok()
    }
}

impl Drop for RedisSync {
    fn drop(&mut self) {
        self.demand_task.abort();
    }
}
