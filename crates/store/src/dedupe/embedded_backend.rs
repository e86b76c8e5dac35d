//! Idempotency records in the embedded store, written by one thread with group commit.

use std::io;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use redb::{Database, ReadableTable, Table, TableDefinition};
use seawall_policy::Time;
use seawall_policy::idempotency::{DuplicateStatus, IdempotencyRecord, StorageSpace};
use tokio::sync::oneshot;

use super::{ClaimRequest, ClaimUpdate, IdempotencyStoreError, MAX_CLAIMS, RECORD_OVERHEAD_BYTES};
use crate::{EmbeddedStore, clock};

/// Stored format: owner, fingerprint, lease expiry, record expiry and response.
type ClaimRecord = (u128, u128, u64, u64, Option<&'static [u8]>);

const CLAIMS_TABLE: TableDefinition<u128, ClaimRecord> = TableDefinition::new("claims");

/// The size in bytes of each record, by expiry time and key.
const EXPIRIES_TABLE: TableDefinition<(u64, u128), u64> = TableDefinition::new("claim_expiries");

/// The sum of those sizes. It is on disk, as two processes may be writing.
const USED_BYTES_TABLE: TableDefinition<(), u64> = TableDefinition::new("claim_bytes");

const MAX_WRITES_PER_COMMIT: usize = 256;

/// A commit can remove more expired records than it can add, so cleanup never falls behind.
const MAX_REMOVALS_PER_COMMIT: usize = 4 * MAX_WRITES_PER_COMMIT;

/// Interval between removals of expired records while there are no writes.
const IDLE_CLEANUP_INTERVAL: Duration = Duration::from_mins(1);

/// `Ok(Some(_))` if another request owns the record.
type WriteResult = Result<Option<DuplicateStatus>, IdempotencyStoreError>;

struct WriteRequest {
    claim: ClaimRequest,
    update: ClaimUpdate,
    result_sender: oneshot::Sender<WriteResult>,
}

/// Handle to the writer thread, which exits when the handle is dropped.
pub(super) struct EmbeddedBackend {
    request_sender: mpsc::SyncSender<WriteRequest>,
    /// The usage is as of this process's last transaction.
    pub(super) space: Arc<Mutex<StorageSpace>>,
}

impl EmbeddedBackend {
    pub(super) fn start(store: Arc<EmbeddedStore>, max_bytes: u64) -> io::Result<Self> {
        let (request_sender, request_receiver) = mpsc::sync_channel(MAX_CLAIMS);
        let thread = std::thread::Builder::new().name("dedupe-disk".into());
        let space = Arc::new(Mutex::new(StorageSpace { used: 0, max: max_bytes }));
        let thread_space = space.clone();
        thread.spawn(move || process_requests(&store, &thread_space, &request_receiver))?;
        Ok(Self { request_sender, space })
    }

    pub(super) async fn apply_update(
        &self,
        claim: ClaimRequest,
        update: &ClaimUpdate,
    ) -> WriteResult {
        let (result_sender, result_receiver) = oneshot::channel();
        self.request_sender
            .try_send(WriteRequest { claim, update: update.clone(), result_sender })
            .or(Err(IdempotencyStoreError::Busy))?;
        result_receiver.await.unwrap_or(Err(IdempotencyStoreError::Busy))
    }
}

fn process_requests(
    store: &EmbeddedStore,
    space: &Mutex<StorageSpace>,
    receiver: &mpsc::Receiver<WriteRequest>,
) {
    // Loads the usage that a previous process left. An error here recurs with the first request.
    _ = store.with_database(|database| commit_batch(database, space, &[]));
    loop {
        let first_request = match receiver.recv_timeout(IDLE_CLEANUP_INTERVAL) {
            Err(mpsc::RecvTimeoutError::Disconnected) => return,
            result => result.ok(),
        };
        let queued_requests = first_request.into_iter().chain(receiver.try_iter());
        let requests: Vec<_> = queued_requests.take(MAX_WRITES_PER_COMMIT).collect();
        let commit_result =
            store.with_database(|database| commit_batch(database, space, &requests));
        let results = commit_result.unwrap_or_else(|error| {
            requests.iter().map(|_| Err(IdempotencyStoreError::Disk(error.to_string()))).collect()
        });
        for (request, result) in requests.into_iter().zip(results) {
            _ = request.result_sender.send(result);
        }
    }
}

fn commit_batch(
    database: &Database,
    space: &Mutex<StorageSpace>,
    requests: &[WriteRequest],
) -> Result<Vec<WriteResult>, redb::Error> {
    let transaction = database.begin_write()?;
    let mut results = Vec::with_capacity(requests.len());
    let is_modified = {
        let mut used_bytes_table = transaction.open_table(USED_BYTES_TABLE)?;
        let mut tables = ClaimTables {
            claims: transaction.open_table(CLAIMS_TABLE)?,
            expiries: transaction.open_table(EXPIRIES_TABLE)?,
            now: clock::read_wall_clock(),
            used_bytes: used_bytes_table.get(())?.map_or(0, |bytes| bytes.value()),
            max_bytes: space.lock().max,
            is_modified: false,
        };
        tables.remove_expired()?;
        for request in requests {
            results.push(tables.apply_update(&request.claim, &request.update)?);
        }
        used_bytes_table.insert((), tables.used_bytes)?;
        space.lock().used = tables.used_bytes;
        tables.is_modified
    };
    // A batch of duplicates only reads, so it need not wait for the disk.
    if is_modified {
        transaction.commit()?;
    }
    Ok(results)
}

struct ClaimTables<'a> {
    claims: Table<'a, u128, ClaimRecord>,
    expiries: Table<'a, (u64, u128), u64>,
    now: Time,
    used_bytes: u64,
    max_bytes: u64,
    is_modified: bool,
}

impl ClaimTables<'_> {
    fn apply_update(
        &mut self,
        claim: &ClaimRequest,
        update: &ClaimUpdate,
    ) -> redb::Result<WriteResult> {
        let mut replaced_bytes = 0;
        if let Some(row) = self.claims.get(claim.key_hash)? {
            let (owner, fingerprint, leased_until_nanos, expires_at_nanos, response) = row.value();
            if owner != claim.owner && expires_at_nanos > self.now.as_nanos() {
                let record = IdempotencyRecord {
                    fingerprint,
                    lease_expires_at: Time::from_nanos(leased_until_nanos),
                    response: response.map(Vec::from),
                };
                return Ok(Ok(Some(record.classify_duplicate(self.now, claim.fingerprint))));
            }
            replaced_bytes = compute_record_bytes(response);
        }
        let (lease_ttl, response) = match update {
            ClaimUpdate::SetLease(lease_ttl) => (*lease_ttl, None),
            ClaimUpdate::Complete(response) => (Duration::ZERO, Some(&**response)),
            ClaimUpdate::Release => return self.remove_record(claim.key_hash).map(|()| Ok(None)),
        };
        let record_bytes = compute_record_bytes(response);
        let added_bytes = record_bytes.saturating_sub(replaced_bytes);
        if added_bytes > 0 && self.used_bytes + added_bytes > self.max_bytes {
            return Ok(Err(IdempotencyStoreError::Full));
        }
        self.remove_record(claim.key_hash)?;
        let leased_until_nanos = (self.now + lease_ttl).as_nanos();
        let expires_at_nanos = (self.now + claim.ttl).as_nanos();
        self.claims.insert(
            claim.key_hash,
            (claim.owner, claim.fingerprint, leased_until_nanos, expires_at_nanos, response),
        )?;
        self.expiries.insert((expires_at_nanos, claim.key_hash), record_bytes)?;
        self.used_bytes += record_bytes;
        self.is_modified = true;
        Ok(Ok(None))
    }

    fn remove_record(&mut self, key_hash: u128) -> redb::Result<()> {
        if let Some(row) = self.claims.remove(key_hash)? {
            let (.., expires_at_nanos, _) = row.value();
            let freed_bytes =
                self.expiries.remove((expires_at_nanos, key_hash))?.map_or(0, |size| size.value());
            self.used_bytes = self.used_bytes.saturating_sub(freed_bytes);
            self.is_modified = true;
        }
        Ok(())
    }

    fn remove_expired(&mut self) -> redb::Result<()> {
        for _ in 0..MAX_REMOVALS_PER_COMMIT {
            let earliest_expiry = self.expiries.first()?.map(|(entry, _)| entry.value());
            match earliest_expiry {
                Some((expires_at_nanos, key_hash)) if expires_at_nanos <= self.now.as_nanos() => {
                    self.remove_record(key_hash)?;
                }
                _ => break,
            }
        }
        Ok(())
    }
}

fn compute_record_bytes(response: Option<&[u8]>) -> u64 {
    RECORD_OVERHEAD_BYTES + response.map_or(0, |response| response.len() as u64)
}
