//! Durable queues of write requests that await delivery to their upstream.
//!
//! One thread owns the file and uses group commit. Two processes may enqueue during a binary
//! upgrade, but only one at a time may deliver.
//!
//! Invariant: the `Sending` state is committed before a request is sent. So after a crash, every
//! request that may have been executed is known.

mod index;
mod reserve;
mod writer;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use seawall_policy::Time;
use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, oneshot};
use tokio::time::timeout;

use self::index::SpoolIndex;
use self::writer::{SpoolTables, SpoolWriter, WriteJob};
use crate::clock;
use crate::hashing::{KeyedHasher, generate_unique_id};

/// Bounds memory use, because each job may hold a request body.
const MAX_QUEUED_JOBS: usize = 1024;

/// Status queries are unauthenticated, so they must leave capacity in the job queue for writes.
const MAX_QUEUED_QUERIES: usize = 64;

/// How long a client's request waits for the disk.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// How long deliveries and operators wait for the disk. Their operations may scan the whole spool.
const MAINTENANCE_TIMEOUT: Duration = Duration::from_secs(50);

/// Determines a job's timeout, and whether it requires the disk reserve.
#[derive(Clone, Copy, PartialEq)]
enum JobKind {
    Enqueue,
    Query,
    Maintenance,
}

/// Error of a [`Spool`] operation.
#[derive(Clone, Debug, thiserror::Error)]
pub enum SpoolError {
    /// The request would exceed the spool's size limit.
    #[error("the spool is full")]
    Full,
    /// The job queue is full, or the job timed out before it started. It had no effect.
    #[error("the disk is too slow")]
    Busy,
    /// The job started but was not committed within this timeout. Its outcome is unknown.
    #[error("the disk did not finish a commit within timeout={0:?}, and may still do so")]
    CommitTimeout(Duration),
    /// An I/O or redb error. It is shared, because every job of a failed commit receives it.
    #[error("the spool's storage failed: {0}")]
    Disk(Arc<dyn std::error::Error + Send + Sync>),
}

/// Delivery state of a record. The variant order is a stored format, and the names are in the API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RecordState {
    /// Queued for delivery.
    Waiting,
    /// A delivery attempt is in progress.
    Sending,
    /// The upstream accepted the request.
    Delivered,
    /// Dead-lettered: the upstream rejected the request.
    Rejected,
    /// Dead-lettered: the upstream responded with an error, and the request is not retried.
    Failed,
    /// Dead-lettered: the request may have been executed, so it is not retried automatically.
    InDoubt,
    /// An operator discarded the request.
    Dropped,
}

impl RecordState {
    /// Returns whether an operator must retry or drop the request.
    pub fn is_dead_letter(self) -> bool {
        matches!(self, Self::Rejected | Self::Failed | Self::InDoubt)
    }

    fn is_pending(self) -> bool {
        matches!(self, Self::Waiting | Self::Sending)
    }
}

/// Metadata of a spooled request. The order and types of the fields are a stored format (postcard).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SpoolRecord {
    /// Position in the order of all requests, starting at 1.
    pub sequence_number: u64,
    /// Capability token that authorizes status queries for this record.
    pub secret: u128,
    /// Name of the queue.
    pub queue: String,
    /// Hash of the queue and the caller. Requests with the same key are delivered in order.
    pub ordering_key: u128,
    /// The hash of the caller that all sticky decisions use.
    pub caller_hash: u64,
    /// Name of the route that accepted the request.
    pub route: String,
    /// Human-readable description of the request. It must not contain a secret.
    pub summary: String,
    /// Wall clock time of arrival, since the Unix epoch.
    pub received_at_nanos: u64,
    /// Delivery state.
    pub state: RecordState,
    /// Number of delivery attempts.
    pub attempt_count: u32,
    /// HTTP status code of the upstream's last response.
    pub last_status: Option<u16>,
    /// Accounted size of the record and its request.
    size_bytes: u64,
}

/// Input of [`Spool::enqueue`].
pub struct EnqueueRequest<'a> {
    /// Name of the queue.
    pub queue: &'a str,
    /// The key that identifies the caller.
    pub caller_key: &'a [u8],
    /// The value for [`SpoolRecord::caller_hash`].
    pub caller_hash: u64,
    /// Name of the route that accepted the request.
    pub route: &'a str,
    /// Human-readable description of the request. It must not contain a secret.
    pub summary: String,
    /// The serialized request.
    pub request: Vec<u8>,
}

/// Handle to a spool file. Its writer thread stops when the handle is dropped.
pub struct Spool {
    job_sender: mpsc::SyncSender<WriteJob>,
    index: Arc<Mutex<SpoolIndex>>,
    ordering_key_hasher: KeyedHasher,
    query_permits: Arc<Semaphore>,
}

impl Spool {
    /// Opens or creates the spool at `path`, and starts its writer thread. Blocks on disk I/O.
    pub fn open(path: PathBuf) -> Result<Self, SpoolError> {
        let (job_sender, job_receiver) = mpsc::sync_channel(MAX_QUEUED_JOBS);
        let index = Arc::<Mutex<SpoolIndex>>::default();
        let writer = SpoolWriter::open(&path, index.clone())?;
        std::thread::Builder::new()
            .name("spool".into())
            .spawn(move || writer.process_jobs(&job_receiver))
            .map_err(|error| SpoolError::Disk(Arc::new(error)))?;
        Ok(Self {
            job_sender,
            index,
            ordering_key_hasher: KeyedHasher::new("seawall spool", b""),
            query_permits: Arc::new(Semaphore::new(MAX_QUEUED_QUERIES)),
        })
    }

    /// Returns the result of `operation` once it is committed. `operation` runs even if this future
    /// is dropped, but never after [`SpoolError::Busy`].
    async fn submit_job<T: Send + 'static>(
        &self,
        kind: JobKind,
        operation: impl FnOnce(&mut SpoolTables<'_>) -> Result<T, redb::Error> + Send + 'static,
    ) -> Result<T, SpoolError> {
        // Set by whichever comes first: the start of `operation`, or the timeout.
        let is_started_or_cancelled = Arc::new(AtomicBool::new(false));
        let run_unless_cancelled = {
            let is_started_or_cancelled = is_started_or_cancelled.clone();
            move |tables: &mut SpoolTables<'_>| {
                let is_cancelled = is_started_or_cancelled.swap(true, SeqCst);
                if is_cancelled { Ok(None) } else { operation(tables).map(Some) }
            }
        };
        let (result_sender, result_receiver) = oneshot::channel();
        let job = WriteJob::new(run_unless_cancelled, kind == JobKind::Enqueue, result_sender);
        self.job_sender.try_send(job).or(Err(SpoolError::Busy))?;
        let max_wait = match kind {
            JobKind::Enqueue | JobKind::Query => REQUEST_TIMEOUT,
            JobKind::Maintenance => MAINTENANCE_TIMEOUT,
        };
        match timeout(max_wait, result_receiver).await {
            Ok(Ok(result)) => result?.ok_or(SpoolError::Busy),
            Err(_) if is_started_or_cancelled.swap(true, SeqCst) => {
                Err(SpoolError::CommitTimeout(max_wait))
            }
            Ok(Err(_)) | Err(_) => Err(SpoolError::Busy),
        }
    }

    fn compute_ordering_key(&self, queue: &str, caller_key: &[u8]) -> u128 {
        self.ordering_key_hasher.hash_bytes(&[queue.as_bytes(), caller_key].join(&b'\n'))
    }

    /// Stores a request durably, unless the spool would then exceed `max_bytes`.
    pub async fn enqueue(
        &self,
        now: Time,
        input: EnqueueRequest<'_>,
        max_bytes: u64,
    ) -> Result<SpoolRecord, SpoolError> {
        let EnqueueRequest { queue, caller_key, caller_hash, route, summary, request } = input;
        let record = SpoolRecord {
            sequence_number: 0,
            secret: generate_unique_id(),
            ordering_key: self.compute_ordering_key(queue, caller_key),
            queue: queue.into(),
            caller_hash,
            route: route.into(),
            summary,
            received_at_nanos: clock::to_wall(now).as_nanos(),
            state: RecordState::Waiting,
            attempt_count: 0,
            last_status: None,
            size_bytes: 0,
        };
        self.submit_job(JobKind::Enqueue, move |tables| {
            tables.append_record(record, &request, max_bytes)
        })
        .await?
        .ok_or(SpoolError::Full)
    }

    /// Returns whether no request is pending. Cheaper than [`has_pending`](Self::has_pending).
    pub fn is_idle(&self) -> bool {
        self.index.lock().is_empty()
    }

    /// Returns whether `caller_key` has a pending request in `queue`, which a new request that
    /// bypassed the spool would overtake.
    pub fn has_pending(&self, queue: &str, caller_key: &[u8]) -> bool {
        let ordering_key = self.compute_ordering_key(queue, caller_key);
        self.index.lock().has_pending(ordering_key)
    }

    /// Returns the name of each non-empty queue.
    pub fn list_queue_names(&self) -> Vec<String> {
        self.index.lock().list_queue_names()
    }

    /// Returns the number of pending requests in all queues.
    pub fn count_pending(&self) -> usize {
        self.index.lock().count_pending()
    }

    /// Returns the number of dead letters, and the size in bytes of all stored requests.
    pub fn get_totals(&self) -> SpoolTotals {
        self.index.lock().get_totals()
    }

    /// Returns the first pending record of `queue` whose sequence number exceeds `after_number`.
    pub fn find_next_pending(&self, queue: &str, after_number: u64) -> Option<SpoolRecord> {
        self.index.lock().find_next_pending(queue, after_number)
    }

    /// Rebuilds the index, and returns the records that the previous process was sending. Call it
    /// when this process becomes the one that delivers.
    pub async fn recover_in_flight(&self) -> Result<Vec<SpoolRecord>, SpoolError> {
        self.submit_job(JobKind::Maintenance, |tables| tables.rebuild_index()).await
    }

    /// Stores `updated_record` and marks the record `next_number` as `Sending`, in one commit.
    ///
    /// Returns the serialized request of `next_number`, if that is still pending.
    pub async fn advance_delivery(
        &self,
        updated_record: Option<SpoolRecord>,
        next_number: Option<u64>,
    ) -> Result<Option<Vec<u8>>, SpoolError> {
        self.submit_job(JobKind::Maintenance, move |tables| {
            if let Some(record) = updated_record {
                tables.put_record(record)?;
            }
            match next_number {
                Some(sequence_number) => tables.begin_sending(sequence_number),
                None => Ok(None),
            }
        })
        .await
    }

    /// Returns the record with `sequence_number`, if it exists and its secret equals `secret`.
    pub async fn find_record(
        &self,
        sequence_number: u64,
        secret: u128,
    ) -> Result<Option<SpoolRecord>, SpoolError> {
        let permit = timeout(REQUEST_TIMEOUT, self.query_permits.clone().acquire_owned()).await;
        let permit = permit.or(Err(SpoolError::Busy))?;
        let query = self.submit_job(JobKind::Query, move |tables| {
            drop(permit);
            tables.get_record(sequence_number)
        });
        Ok(query.await?.filter(|record| record.secret ^ secret == 0))
    }

    /// Returns the oldest `max_count` dead letters.
    pub async fn list_dead_letters(
        &self,
        max_count: usize,
    ) -> Result<Vec<SpoolRecord>, SpoolError> {
        self.submit_job(JobKind::Maintenance, move |tables| {
            tables.list_dead_letters(None, max_count)
        })
        .await
    }

    /// Requeues dead letters if `should_retry` is set, or else drops them. Returns their count.
    ///
    /// `sequence_numbers` selects the dead letters. `None` selects all.
    pub async fn resolve_dead_letters(
        &self,
        sequence_numbers: Option<Vec<u64>>,
        should_retry: bool,
    ) -> Result<usize, SpoolError> {
        let state = if should_retry { RecordState::Waiting } else { RecordState::Dropped };
        self.submit_job(JobKind::Maintenance, move |tables| {
            let records = tables.list_dead_letters(sequence_numbers.as_deref(), usize::MAX)?;
            let record_count = records.len();
            for record in records {
                tables.put_record(SpoolRecord { state, attempt_count: 0, ..record })?;
            }
            Ok(record_count)
        })
        .await
    }
}

/// The totals over all queues of a spool.
#[derive(Clone, Copy, Debug)]
pub struct SpoolTotals {
    /// The number of dead-lettered requests.
    pub dead_letter_count: usize,
    /// The size of all stored requests, in bytes.
    pub used_bytes: u64,
}

#[cfg(test)]
mod tests {
    use std::task::{Context, Waker};

    use super::*;

    fn poll_once(future: impl Future) {
        _ = std::pin::pin!(future).poll(&mut Context::from_waker(Waker::noop()));
    }

    fn build_request(route: &str) -> EnqueueRequest<'_> {
        EnqueueRequest {
            queue: "app",
            caller_key: b"",
            caller_hash: 0,
            route,
            summary: String::new(),
            request: Vec::new(),
        }
    }

    #[tokio::test]
    async fn status_queries_cannot_fill_the_job_queue() {
        let directory = tempfile::tempdir().unwrap();
        let spool = Spool::open(directory.path().join("spool")).unwrap();
        let (resume_sender, resume_receiver) = mpsc::channel::<()>();
        poll_once(spool.submit_job(JobKind::Maintenance, move |_| Ok(resume_receiver.recv())));
        for _ in 0..2 * MAX_QUEUED_JOBS {
            poll_once(tokio::task::unconstrained(spool.find_record(1, 0)));
        }

        let enqueue = spool.enqueue(Time::default(), build_request("orders"), u64::MAX);
        let (result, ()) = tokio::join!(enqueue, async { drop(resume_sender) });
        assert_eq!(result.unwrap().sequence_number, 1);
    }

    #[tokio::test]
    async fn timeout_cancels_a_queued_job_and_reports_a_started_commit_as_unknown() {
        let directory = tempfile::tempdir().unwrap();
        let spool = Spool::open(directory.path().join("spool")).unwrap();
        let enqueue = || spool.enqueue(Time::default(), build_request(""), u64::MAX);
        let (resume_sender, resume_receiver) = mpsc::channel::<()>();
        let blocked_job = spool.submit_job(JobKind::Enqueue, move |_| Ok(resume_receiver.recv()));
        let (started_result, queued_result) = tokio::join!(biased; blocked_job, enqueue());
        assert!(matches!(started_result, Err(SpoolError::CommitTimeout(_))), "{started_result:?}");
        assert!(matches!(queued_result, Err(SpoolError::Busy)), "{queued_result:?}");

        drop(resume_sender);
        assert_eq!(enqueue().await.unwrap().sequence_number, 1);
        assert_eq!(spool.count_pending(), 1);
    }
}
