//! Idempotency records, which let a request with an idempotency key execute at most once.
//!
//! Invariant: before its record expires, a key is released only if its owner reports that the
//! request was not processed, or never learned that it was the owner.

mod claim_task;
mod embedded_backend;
mod redis_backend;

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use seawall_policy::idempotency::{DuplicateStatus, StorageQuota, StorageSpace};
use tokio::sync::{Semaphore, oneshot};

use self::claim_task::{ClaimTask, FinalUpdate};
use crate::hashing::{KeyedHasher, generate_unique_id};
use crate::redis::{Client, CommandError, Redis};
use crate::runtime_thread::RuntimeThread;
use crate::{EmbeddedStore, clock};

/// Default time after which the claim of a crashed owner changes from `Running` to `Unknown`.
pub const DEFAULT_LEASE_TTL: Duration = Duration::from_secs(10);

/// Size of a record without its response, rounded up.
const RECORD_OVERHEAD_BYTES: u64 = 128;

/// A shorter lease could expire while its own renewal is in flight.
const MIN_LEASE_TTL: Duration = Duration::from_millis(100);

/// Ten years, which keeps every expiry time within the range that Redis accepts.
const MAX_TTL: Duration = Duration::from_hours(10 * 365 * 24);

/// How long a caller waits for the store. It covers a slow disk or replica plus one reply timeout.
const STORE_TIMEOUT: Duration = Duration::from_secs(2);

/// Maximum number of open claims in one process, including those whose final update is retried.
const MAX_CLAIMS: usize = 16_384;

/// Error of an [`IdempotencyStore`] or [`Claim`] operation.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum IdempotencyStoreError {
    /// The Redis command failed.
    #[error("Redis failed: {0}")]
    Redis(#[from] CommandError),
    /// The embedded store failed with this message.
    #[error("the embedded store failed: {0}")]
    Disk(String),
    /// The record would exceed the embedded store's size limit.
    #[error("the store is full; raise dedupe.max_size or lower the route's dedupe.ttl")]
    Full,
    /// The caller has exhausted its storage quota.
    #[error(
        "the caller has used its share of the store; raise dedupe.max_size or Redis's maxmemory"
    )]
    OverQuota,
    /// The operation timed out, or too many operations are in progress.
    #[error("the store is too slow or too busy")]
    Busy,
    /// The record was lost, and another request now owns the key.
    #[error("the store lost the claim, and another request has the key")]
    ClaimLost,
}

/// Result of [`IdempotencyStore::claim_key`].
#[derive(Debug)]
pub enum ClaimResult {
    /// The key was unused, so the request may execute.
    Acquired(Claim),
    /// The original request is still in progress.
    Running,
    /// The original request completed with this serialized response.
    Completed(Vec<u8>),
    /// The key was used for a request with a different fingerprint.
    Mismatch,
    /// The original request may or may not have been executed.
    Unknown,
}

/// One request's attempt to own a key.
#[derive(Clone, Copy)]
struct ClaimRequest {
    key_hash: u128,
    owner: u128,
    fingerprint: u128,
    /// Time from each write until the record expires.
    ttl: Duration,
}

/// A conditional write. It applies only if the record does not exist or the writer owns it.
#[derive(Clone, Debug)]
enum ClaimUpdate {
    /// Sets the lease to expire after this duration.
    SetLease(Duration),
    /// Stores the serialized response.
    Complete(Arc<[u8]>),
    /// Deletes the record.
    Release,
}

impl ClaimUpdate {
    /// An expired lease without a response means that the outcome is unknown.
    const ABANDON: Self = Self::SetLease(Duration::ZERO);
}

enum Backend {
    Embedded(embedded_backend::EmbeddedBackend),
    Redis(Arc<Client>),
}

/// Store of idempotency records, in Redis or on disk. Clones share the same state.
#[derive(Clone)]
pub struct IdempotencyStore {
    inner: Arc<StoreInner>,
}

struct StoreInner {
    backend: Backend,
    thread: Arc<RuntimeThread>,
    hasher: KeyedHasher,
    lease_ttl: Duration,
    claim_permits: Arc<Semaphore>,
    quota: Mutex<StorageQuota>,
    dropped_response_count: AtomicU64,
}

impl StoreInner {
    /// Returns `Some`, and modifies nothing, if another request owns the record.
    async fn apply_update(
        &self,
        request: ClaimRequest,
        update: &ClaimUpdate,
    ) -> Result<Option<DuplicateStatus>, IdempotencyStoreError> {
        match &self.backend {
            Backend::Embedded(backend) => backend.apply_update(request, update).await,
            Backend::Redis(client) => redis_backend::apply_update(client, request, update).await,
        }
    }
}

impl IdempotencyStore {
    /// Creates a store that keeps up to `max_bytes` of records in `store`.
    pub fn with_embedded_store(
        store: Arc<EmbeddedStore>,
        max_bytes: u64,
        lease_ttl: Duration,
    ) -> io::Result<Self> {
        let backend =
            Backend::Embedded(embedded_backend::EmbeddedBackend::start(store, max_bytes)?);
        Ok(Self::new(backend, Arc::new(RuntimeThread::start("dedupe")?), lease_ttl))
    }

    /// Creates a store whose records all gateways share through `redis`.
    pub fn with_redis(redis: &Redis, lease_ttl: Duration) -> Self {
        Self::new(Backend::Redis(redis.client.clone()), redis.thread.clone(), lease_ttl)
    }

    fn new(backend: Backend, thread: Arc<RuntimeThread>, lease_ttl: Duration) -> Self {
        let inner = StoreInner {
            backend,
            thread,
            hasher: KeyedHasher::new("seawall dedupe", b""),
            lease_ttl: lease_ttl.clamp(MIN_LEASE_TTL, MAX_TTL),
            claim_permits: Arc::new(Semaphore::new(MAX_CLAIMS)),
            quota: Mutex::default(),
            dropped_response_count: AtomicU64::new(0),
        };
        Self { inner: Arc::new(inner) }
    }

    /// Sets the size limit of the embedded backend. Redis is limited by its `maxmemory`.
    pub fn set_max_bytes(&self, max_bytes: u64) {
        if let Backend::Embedded(backend) = &self.inner.backend {
            backend.space.lock().max = max_bytes;
        }
    }

    /// Returns the used and maximum size of the backend, or `None` for a Redis without `maxmemory`.
    pub fn get_space(&self) -> Option<StorageSpace> {
        match &self.inner.backend {
            Backend::Embedded(backend) => Some(*backend.space.lock()),
            Backend::Redis(client) => client.health.get_status().memory,
        }
    }

    /// Returns whether `caller`, a uniform hash, is within its storage quota and may add a claim.
    pub fn admits_claim(&self, caller: u64) -> bool {
        self.get_space()
            .is_none_or(|space| self.inner.quota.lock().admits_claim(clock::now(), caller, space))
    }

    /// Charges `record_count` records to the quota of `caller` for `ttl`. Returns whether a
    /// response of `response_bytes` also fits, in which case it is charged too.
    pub fn charge_records(
        &self,
        caller: u64,
        record_count: u64,
        response_bytes: u64,
        ttl: Duration,
    ) -> bool {
        let Some(space) = self.get_space() else { return true };
        let now = clock::now();
        let mut quota = self.inner.quota.lock();
        let response_fits =
            response_bytes == 0 || quota.admits_response(now, caller, response_bytes, space);
        let bytes =
            record_count * RECORD_OVERHEAD_BYTES + if response_fits { response_bytes } else { 0 };
        quota.charge(now, caller, bytes, ttl.min(MAX_TTL));
        if let Backend::Redis(client) = &self.inner.backend {
            client.health.add_used_memory(bytes);
        }
        self.inner.dropped_response_count.fetch_add((!response_fits).into(), Relaxed);
        response_fits
    }

    /// Returns the number of responses that exceeded their caller's quota.
    pub fn get_dropped_response_count(&self) -> u64 {
        self.inner.dropped_response_count.load(Relaxed)
    }

    /// Claims `key`, or returns the status of the request that owns it. The record expires `ttl`
    /// after that request ends, and `ttl` is raised to at least the lease TTL.
    ///
    /// After an error or cancellation, any claim that was written is released in the background.
    pub async fn claim_key(
        &self,
        key: &[u8],
        fingerprint: &[u8],
        ttl: Duration,
    ) -> Result<ClaimResult, IdempotencyStoreError> {
        let inner = &self.inner;
        let permit =
            inner.claim_permits.clone().try_acquire_owned().or(Err(IdempotencyStoreError::Busy))?;
        let request = ClaimRequest {
            key_hash: inner.hasher.hash_bytes(key),
            owner: generate_unique_id(),
            fingerprint: inner.hasher.hash_bytes(fingerprint),
            ttl: ttl.clamp(inner.lease_ttl, MAX_TTL),
        };
        let (result_sender, result_receiver) = oneshot::channel();
        let (final_update_sender, final_update_receiver) = oneshot::channel();
        let mut claim = Claim {
            final_update_sender: Some(final_update_sender),
            update_on_drop: ClaimUpdate::Release,
        };
        inner.thread.spawn(
            ClaimTask { store: inner.clone(), request, _permit: permit }
                .run(result_sender, final_update_receiver),
        );
        Ok(match receive_with_timeout(result_receiver).await? {
            None => {
                claim.update_on_drop = ClaimUpdate::ABANDON;
                ClaimResult::Acquired(claim)
            }
            Some(DuplicateStatus::InProgress) => ClaimResult::Running,
            Some(DuplicateStatus::Completed(response)) => ClaimResult::Completed(response),
            Some(DuplicateStatus::FingerprintMismatch) => ClaimResult::Mismatch,
            Some(DuplicateStatus::OutcomeUnknown) => ClaimResult::Unknown,
        })
    }
}

/// Ownership of an idempotency key. Its lease is renewed in the background, and `Drop` records the
/// outcome as unknown.
#[derive(Debug)]
pub struct Claim {
    final_update_sender: Option<oneshot::Sender<FinalUpdate>>,
    update_on_drop: ClaimUpdate,
}

impl Claim {
    /// Stores `response` for duplicate requests. The write starts at once and is retried in the
    /// background if it fails. The future reports only the result of the first attempt.
    pub fn complete(
        mut self,
        response: &[u8],
    ) -> impl Future<Output = Result<(), IdempotencyStoreError>> + use<> {
        receive_with_timeout(self.send_final_update(ClaimUpdate::Complete(response.into())))
    }

    /// Releases the key of a request that provably was not processed. The write is retried as in
    /// [`complete`](Self::complete).
    pub fn release(mut self) -> impl Future<Output = Result<(), IdempotencyStoreError>> {
        receive_with_timeout(self.send_final_update(ClaimUpdate::Release))
    }

    /// Records the outcome as unknown, as `Drop` does. The future reports the result of the write.
    pub fn abandon(mut self) -> impl Future<Output = Result<(), IdempotencyStoreError>> {
        receive_with_timeout(self.send_final_update(ClaimUpdate::ABANDON))
    }

    fn send_final_update(
        &mut self,
        update: ClaimUpdate,
    ) -> oneshot::Receiver<Result<(), IdempotencyStoreError>> {
        let (result_sender, result_receiver) = oneshot::channel();
        if let Some(sender) = self.final_update_sender.take() {
            _ = sender.send(FinalUpdate { update, result_sender });
        }
        result_receiver
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.send_final_update(self.update_on_drop.clone());
    }
}

async fn receive_with_timeout<T>(
    receiver: oneshot::Receiver<Result<T, IdempotencyStoreError>>,
) -> Result<T, IdempotencyStoreError> {
    match tokio::time::timeout(STORE_TIMEOUT, receiver).await {
        Ok(Ok(result)) => result,
        Ok(Err(_)) | Err(_) => Err(IdempotencyStoreError::Busy),
    }
}
