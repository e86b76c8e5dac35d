//! The task that acquires, renews and finalizes one claim, even if its request is cancelled.

use std::sync::Arc;
use std::time::Duration;

use seawall_policy::idempotency::{DuplicateStatus, get_renewal_interval};
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::time::{Instant, sleep, timeout};

use super::{ClaimRequest, ClaimUpdate, IdempotencyStoreError, StoreInner};

/// How long the final update is retried. It exceeds a failover at Sentinel's default settings.
const RETRY_TIMEOUT: Duration = Duration::from_mins(2);

/// The exponential backoff between retries doubles from `MIN_BACKOFF` to `MAX_BACKOFF`.
const MIN_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(1);

/// The last update of a record.
#[derive(Debug)]
pub(super) struct FinalUpdate {
    pub(super) update: ClaimUpdate,
    /// Receives the result of the first attempt only.
    pub(super) result_sender: oneshot::Sender<Result<(), IdempotencyStoreError>>,
}

pub(super) struct ClaimTask {
    pub(super) store: Arc<StoreInner>,
    pub(super) request: ClaimRequest,
    pub(super) _permit: OwnedSemaphorePermit,
}

impl ClaimTask {
    pub(super) async fn run(
        self,
        result_sender: oneshot::Sender<Result<Option<DuplicateStatus>, IdempotencyStoreError>>,
        mut final_update_receiver: oneshot::Receiver<FinalUpdate>,
    ) {
        let lease_update = ClaimUpdate::SetLease(self.store.lease_ttl);
        let result = self.store.apply_update(self.request, &lease_update).await;
        let may_own_record = match &result {
            Ok(duplicate) => duplicate.is_none(),
            Err(IdempotencyStoreError::Redis(error)) => error.may_have_run(),
            Err(error) => *error != IdempotencyStoreError::Full,
        };
        _ = result_sender.send(result);
        if !may_own_record {
            return;
        }
        let received = loop {
            match timeout(get_renewal_interval(self.store.lease_ttl), &mut final_update_receiver)
                .await
            {
                Ok(received) => break received,
                // A failed renewal does not stop later renewals.
                Err(_) => _ = self.store.apply_update(self.request, &lease_update).await,
            }
        };
        if let Ok(final_update) = received {
            self.finalize_claim(final_update).await;
        }
    }

    /// Retrying is safe because updates are idempotent: each names its owner and sets a state.
    async fn finalize_claim(&self, FinalUpdate { mut update, result_sender }: FinalUpdate) {
        let mut result = self.write_as_owner(&update).await;
        _ = result_sender.send(result.clone());
        let deadline = Instant::now() + RETRY_TIMEOUT;
        let mut backoff = MIN_BACKOFF;
        while !matches!(result, Ok(()) | Err(IdempotencyStoreError::ClaimLost))
            && Instant::now() < deadline
        {
            // An empty response takes no more space than the claim, and records that the request ran.
            if result == Err(IdempotencyStoreError::Full) {
                update = ClaimUpdate::Complete(Arc::default());
            }
            sleep(backoff).await;
            backoff = (2 * backoff).min(MAX_BACKOFF);
            result = self.write_as_owner(&update).await;
        }
    }

    async fn write_as_owner(&self, update: &ClaimUpdate) -> Result<(), IdempotencyStoreError> {
        match self.store.apply_update(self.request, update).await? {
            None => Ok(()),
            Some(_) => Err(IdempotencyStoreError::ClaimLost),
        }
    }
}
