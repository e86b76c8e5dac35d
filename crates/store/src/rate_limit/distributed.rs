//! The decision path of a limiter whose quota is shared through Redis.

use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::redis_sync::{RedisSync, SyncOperation, SyncResponse};
use super::{AcquireResult, Decision, GrantSource, RateLimiter, TokenDebit};

impl RateLimiter {
    /// Tries the locally leased tokens, then Redis, and then the local fallback.
    pub(super) fn acquire_distributed(
        &self,
        redis_sync: &RedisSync,
        debit: TokenDebit,
        format_label: impl FnOnce() -> String,
    ) -> AcquireResult {
        let TokenDebit { charged_at: now, key_hash, ref quota, cost } = debit;
        let local_state = &self.inner.local_state;
        let is_redis_healthy = redis_sync.is_healthy();
        let mut should_renew = false;
        let leased_decision =
            local_state.with_key_state(now, key_hash, quota, |key_state, partition| {
                let decision = key_state.acquire_leased(now, cost, partition)?;
                should_renew =
                    is_redis_healthy && decision.is_ok() && key_state.try_start_renewal(partition);
                Some(decision)
            });
        if let Some(decision) = leased_decision {
            if should_renew {
                redis_sync.try_enqueue(debit, SyncOperation::RenewLease);
            }
            return AcquireResult::Ready(self.record_decision(
                debit,
                GrantSource::Redis,
                decision,
                format_label,
            ));
        }
        if is_redis_healthy {
            let (response_sender, response_receiver) = oneshot::channel();
            if redis_sync.try_enqueue(debit, SyncOperation::Acquire(response_sender)) {
                let timeout = redis_sync.redis.rate_limit_timeout;
                let future = self.clone().wait_for_decision(
                    debit,
                    response_receiver,
                    timeout,
                    format_label(),
                );
                return AcquireResult::Pending(Box::pin(future));
            }
        }
        // Debt is recorded only for a request that was never sent to Redis. One that timed out may
        // already have been charged there.
        let decision = self.decide_locally(debit, format_label);
        if decision.is_ok() {
            local_state.with_key_state(now, key_hash, quota, |key_state, _| {
                key_state.record_unsynced(cost)
            });
        }
        AcquireResult::Ready(decision)
    }

    async fn wait_for_decision(
        self,
        debit: TokenDebit,
        response_receiver: oneshot::Receiver<SyncResponse>,
        timeout: Duration,
        label: String,
    ) -> Decision {
        let started_at = Instant::now();
        if let Ok(Ok(response)) = tokio::time::timeout(timeout, response_receiver).await {
            let debit = TokenDebit { charged_at: response.decided_at, ..debit };
            return self.record_decision(debit, GrantSource::Redis, response.decision, || label);
        }
        if let Some(redis_sync) = &self.inner.redis_sync {
            redis_sync.mark_unhealthy();
        }
        self.decide_locally(
            TokenDebit { charged_at: debit.charged_at + started_at.elapsed(), ..debit },
            || label,
        )
    }
}
