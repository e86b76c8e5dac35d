//! The spool's redb tables, and the writer thread that applies jobs to them with group commit.

use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use redb::{Database, ReadableTable, ReadableTableMetadata, Table, TableDefinition};
use tokio::sync::oneshot;

use super::reserve::DiskReserve;
use super::{RecordState, SpoolError, SpoolIndex, SpoolRecord};
use crate::EmbeddedStore;

/// Records that are pending or dead-lettered, by sequence number.
const OPEN_TABLE: TableDefinition<u64, &[u8]> = TableDefinition::new("open");
/// The serialized request of each open record.
const REQUESTS_TABLE: TableDefinition<u64, &[u8]> = TableDefinition::new("requests");
/// Records that are delivered or dropped, retained for status queries.
const CLOSED_TABLE: TableDefinition<u64, &[u8]> = TableDefinition::new("closed");
/// The last sequence number and the used bytes. They are on disk, as two processes may be writing.
const TOTALS_TABLE: TableDefinition<(), (u64, u64)> = TableDefinition::new("totals");

const MAX_CLOSED_RECORDS: u64 = 200_000;

/// Accounted size of a record without its request. It also bounds the size of the in-memory index.
const RECORD_OVERHEAD_BYTES: u64 = 1024;

/// What a redb leaf page needs besides one value: its header, the key and an offset.
const LEAF_OVERHEAD_BYTES: usize = 16;

const MAX_JOBS_PER_COMMIT: usize = 512;

/// Maximum delay until records that another process has added appear in the index.
const INDEX_REFRESH_INTERVAL: Duration = Duration::from_millis(500);

/// Sends a job's result to its caller, given the result of the commit.
type CommitCallback = Box<dyn FnOnce(Result<(), SpoolError>) + Send>;

/// Runs a job on the open tables, or fails it with the given error.
type TransactionFn = dyn FnOnce(Result<&mut SpoolTables<'_>, SpoolError>) -> JobOutput + Send;

struct JobOutput {
    result: Result<(), SpoolError>,
    on_commit: CommitCallback,
}

pub(super) struct WriteJob {
    execute: Box<TransactionFn>,
    is_enqueue: bool,
}

impl WriteJob {
    pub(super) fn new<T: Send + 'static>(
        operation: impl FnOnce(&mut SpoolTables<'_>) -> Result<T, redb::Error> + Send + 'static,
        is_enqueue: bool,
        result_sender: oneshot::Sender<Result<T, SpoolError>>,
    ) -> Self {
        let execute: Box<TransactionFn> = Box::new(move |tables| {
            let output = tables.and_then(|tables| Ok(operation(tables)?));
            let result = output.as_ref().map(drop).map_err(SpoolError::clone);
            let on_commit: CommitCallback =
                Box::new(move |commit_result: Result<(), SpoolError>| {
                    _ = result_sender.send(commit_result.and(output));
                });
            JobOutput { result, on_commit }
        });
        Self { execute, is_enqueue }
    }

    fn fail(self, error: &SpoolError) {
        let JobOutput { result, on_commit } = (self.execute)(Err(error.clone()));
        on_commit(result);
    }
}

impl From<redb::Error> for SpoolError {
    fn from(error: redb::Error) -> Self {
        Self::Disk(Arc::new(error))
    }
}

pub(super) struct SpoolWriter {
    store: EmbeddedStore,
    index: Arc<Mutex<SpoolIndex>>,
    reserve: DiskReserve,
}

impl SpoolWriter {
    pub(super) fn open(path: &Path, index: Arc<Mutex<SpoolIndex>>) -> Result<Self, SpoolError> {
        let reserve = DiskReserve::new(path);
        // A copy-on-write file system needs free space even to rewrite the header.
        let mut store = EmbeddedStore::open(path);
        while matches!(&store, Err(crate::EmbeddedStoreError::Storage(redb::Error::Io(_))))
            && reserve.release()
        {
            store = EmbeddedStore::open(path);
        }
        let store = store.map_err(|error| SpoolError::Disk(Arc::new(error)))?;
        let writer = Self { store, index, reserve };
        // An empty batch loads the index.
        writer.store.with_database(|database| {
            writer.commit_batch(database, &mut std::iter::empty(), &mut Vec::new())
        })?;
        Ok(writer)
    }

    pub(super) fn process_jobs(mut self, job_receiver: &mpsc::Receiver<WriteJob>) {
        // Requests that were accepted without a reserve need one too.
        let used_bytes = self.index.lock().used_bytes;
        if used_bytes > 0 {
            _ = self.reserve.acquire(used_bytes);
        }
        loop {
            let first_job = match job_receiver.recv_timeout(INDEX_REFRESH_INTERVAL) {
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
                result => result.ok(),
            };
            let queued_jobs = first_job.into_iter().chain(job_receiver.try_iter());
            let mut jobs: Vec<_> = queued_jobs.take(MAX_JOBS_PER_COMMIT).collect();
            let used_bytes = self.index.lock().used_bytes;
            if jobs.iter().any(|job| job.is_enqueue)
                && let Err(error) = self.reserve.acquire(used_bytes)
            {
                for job in jobs.extract_if(.., |job| job.is_enqueue) {
                    job.fail(&error);
                }
            }
            let has_enqueue = jobs.iter().any(|job| job.is_enqueue);
            let mut jobs = jobs.into_iter();
            let mut callbacks = Vec::new();
            let commit_result = self
                .store
                .with_database(|database| self.commit_batch(database, &mut jobs, &mut callbacks));
            if let Err(error) = &commit_result {
                self.reserve.record_failure(error);
                if has_enqueue {
                    self.reserve.release_for_enqueue(used_bytes);
                } else {
                    self.reserve.release();
                }
                for job in jobs {
                    job.fail(error);
                }
            }
            for on_commit in callbacks {
                on_commit(commit_result.clone());
            }
        }
    }

    /// Runs `jobs` in one transaction, and adds the callback of each started job to `callbacks`.
    fn commit_batch(
        &self,
        database: &Database,
        jobs: &mut dyn Iterator<Item = WriteJob>,
        callbacks: &mut Vec<CommitCallback>,
    ) -> Result<(), SpoolError> {
        let transaction = database.begin_write().map_err(redb::Error::from)?;
        let last_indexed_number = self.index.lock().last_number;
        let mut tables = SpoolTables::open(&transaction, last_indexed_number)?;
        for WriteJob { execute, .. } in jobs {
            let JobOutput { result, on_commit } = execute(Ok(&mut tables));
            callbacks.push(on_commit);
            result?;
        }
        let delta = tables.write_totals()?;
        if delta.is_modified {
            transaction.commit().map_err(redb::Error::from)?;
        } else {
            transaction.abort().map_err(redb::Error::from)?;
        }

        let mut index = self.index.lock();
        if delta.replaces_index {
            *index = SpoolIndex::default();
        }
        for record in delta.records {
            index.apply_record(record);
        }
        index.last_number = delta.last_number;
        index.used_bytes = delta.used_bytes;
        Ok(())
    }
}

/// The changes to apply to the index after a commit.
#[derive(Default)]
struct IndexDelta {
    records: Vec<SpoolRecord>,
    last_number: u64,
    used_bytes: u64,
    replaces_index: bool,
    /// The transaction has modified a table, so it must be committed.
    is_modified: bool,
}

/// The spool's tables within one write transaction.
pub(super) struct SpoolTables<'a> {
    open_records: Table<'a, u64, &'static [u8]>,
    requests: Table<'a, u64, &'static [u8]>,
    closed_records: Table<'a, u64, &'static [u8]>,
    totals: Table<'a, (), (u64, u64)>,
    delta: IndexDelta,
}

fn decode_record(bytes: &[u8]) -> Result<SpoolRecord, redb::Error> {
    postcard::from_bytes(bytes).map_err(|error| redb::Error::Corrupted(error.to_string()))
}

impl<'a> SpoolTables<'a> {
    fn open(
        transaction: &'a redb::WriteTransaction,
        last_indexed_number: u64,
    ) -> Result<Self, redb::Error> {
        let mut tables = Self {
            open_records: transaction.open_table(OPEN_TABLE)?,
            requests: transaction.open_table(REQUESTS_TABLE)?,
            closed_records: transaction.open_table(CLOSED_TABLE)?,
            totals: transaction.open_table(TOTALS_TABLE)?,
            delta: IndexDelta::default(),
        };
        let (last_number, used_bytes) =
            tables.totals.get(())?.map(|totals| totals.value()).unwrap_or_default();
        tables.delta.last_number = last_number;
        tables.delta.used_bytes = used_bytes;
        let unindexed_records =
            tables.scan_open_after(last_indexed_number)?.collect::<Result<_, _>>()?;
        tables.delta.records = unindexed_records;
        Ok(tables)
    }

    fn write_totals(mut self) -> Result<IndexDelta, redb::Error> {
        if self.delta.is_modified {
            self.totals.insert((), (self.delta.last_number, self.delta.used_bytes))?;
        }
        Ok(self.delta)
    }

    fn scan_open_after(
        &self,
        sequence_number: u64,
    ) -> Result<impl Iterator<Item = Result<SpoolRecord, redb::Error>>, redb::Error> {
        Ok(self.open_records.range(sequence_number + 1..)?.map(|entry| {
            let (_, bytes) = entry?;
            decode_record(bytes.value())
        }))
    }

    pub(super) fn get_record(
        &self,
        sequence_number: u64,
    ) -> Result<Option<SpoolRecord>, redb::Error> {
        self.open_records
            .get(sequence_number)?
            .or(self.closed_records.get(sequence_number)?)
            .map(|bytes| decode_record(bytes.value()))
            .transpose()
    }

    /// Assigns the next sequence number. Returns `None` if the spool would exceed `max_bytes`.
    pub(super) fn append_record(
        &mut self,
        record: SpoolRecord,
        request: &[u8],
        max_bytes: u64,
    ) -> Result<Option<SpoolRecord>, redb::Error> {
        // redb's buddy allocator rounds every page up to a power of two.
        let allocated_bytes = (request.len() + LEAF_OVERHEAD_BYTES).next_power_of_two();
        let size_bytes = RECORD_OVERHEAD_BYTES + (allocated_bytes + record.summary.len()) as u64;
        if self.delta.used_bytes + size_bytes > max_bytes {
            return Ok(None);
        }
        self.delta.last_number += 1;
        self.delta.used_bytes += size_bytes;
        let record = SpoolRecord { sequence_number: self.delta.last_number, size_bytes, ..record };
        self.requests.insert(record.sequence_number, request)?;
        self.put_record(record.clone())?;
        Ok(Some(record))
    }

    pub(super) fn put_record(&mut self, record: SpoolRecord) -> Result<(), redb::Error> {
        let bytes = postcard::to_vec(&record).expect("serializing to a Vec cannot fail");
        if record.state.is_pending() || record.state.is_dead_letter() {
            self.open_records.insert(record.sequence_number, &*bytes)?;
        } else if self.open_records.remove(record.sequence_number)?.is_some() {
            self.requests.remove(record.sequence_number)?;
            self.closed_records.insert(record.sequence_number, &*bytes)?;
            if self.closed_records.len()? > MAX_CLOSED_RECORDS {
                self.closed_records.pop_first()?;
            }
            self.delta.used_bytes -= record.size_bytes;
        }
        self.delta.records.push(record);
        self.delta.is_modified = true;
        Ok(())
    }

    /// Sets a pending record's state to `Sending`, and returns its serialized request.
    pub(super) fn begin_sending(
        &mut self,
        sequence_number: u64,
    ) -> Result<Option<Vec<u8>>, redb::Error> {
        // If the state is already `Sending`, the commit that set it reported an error although it
        // succeeded, so the request was never sent.
        let Some(record) =
            self.get_record(sequence_number)?.filter(|record| record.state.is_pending())
        else {
            return Ok(None);
        };
        self.put_record(SpoolRecord { state: RecordState::Sending, ..record })?;
        Ok(self.requests.get(sequence_number)?.map(|request| request.value().to_vec()))
    }

    /// Rebuilds the index from disk, and returns the records in the `Sending` state.
    pub(super) fn rebuild_index(&mut self) -> Result<Vec<SpoolRecord>, redb::Error> {
        let records: Vec<_> = self.scan_open_after(0)?.collect::<Result<_, _>>()?;
        let sending_records =
            records.iter().filter(|record| record.state == RecordState::Sending).cloned().collect();
        self.delta.records = records;
        self.delta.replaces_index = true;
        Ok(sending_records)
    }

    /// Returns the oldest `max_count` dead letters, restricted to `sequence_numbers` if given.
    pub(super) fn list_dead_letters(
        &self,
        sequence_numbers: Option<&[u64]>,
        max_count: usize,
    ) -> Result<Vec<SpoolRecord>, redb::Error> {
        let is_selected = |record: &SpoolRecord| {
            record.state.is_dead_letter()
                && sequence_numbers.is_none_or(|numbers| numbers.contains(&record.sequence_number))
        };
        self.scan_open_after(0)?
            .filter(|result| result.as_ref().map_or(true, is_selected))
            .take(max_count)
            .collect()
    }
}
