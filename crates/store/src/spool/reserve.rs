//! Disk space reserved for deliveries, as a ballast file.
//!
//! redb is copy-on-write, so recording a delivery needs free space before it frees any.
//!
//! Invariant: a request is accepted only while the reserve file has its full size, or the spool's
//! own file is at least half empty. A commit that enqueues may take only half of the reserve.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::SpoolError;
use crate::hashing::generate_random_bytes;

const CHUNK_BYTES: usize = 64 << 10;
const RESERVE_BYTES: u64 = 2 << 20;

/// Space is released in steps, because another program may take whatever is free.
const RELEASE_BYTES: u64 = 256 << 10;

/// How long new requests are rejected after a failure, so that deliveries commit without them.
const BACKOFF: Duration = Duration::from_secs(1);

/// After a release for a new request, the reserve does not take that space back for this long.
const REGROW_DELAY: Duration = Duration::from_mins(1);

/// The unit of `st_blocks`.
const BLOCK_BYTES: u64 = 512;

struct RecentFailure {
    failed_at: Instant,
    error: SpoolError,
}

fn check_backoff(failure: Option<&RecentFailure>) -> Result<(), SpoolError> {
    match failure {
        Some(failure) if failure.failed_at.elapsed() < BACKOFF => Err(failure.error.clone()),
        _ => Ok(()),
    }
}

#[derive(Debug, thiserror::Error)]
#[error("cannot write {}: {source}", path.display())]
struct ReserveError {
    path: PathBuf,
    source: std::io::Error,
}

pub(super) struct DiskReserve {
    path: PathBuf,
    spool_path: PathBuf,
    commit_failure: Option<RecentFailure>,
    grow_failure: Option<RecentFailure>,
    released_for_enqueue_at: Option<Instant>,
}

impl DiskReserve {
    pub(super) fn new(spool_path: &Path) -> Self {
        Self {
            path: spool_path.with_extension("reserve"),
            spool_path: spool_path.into(),
            commit_failure: None,
            grow_failure: None,
            released_for_enqueue_at: None,
        }
    }

    /// An error means that new requests must be rejected. `used_bytes` is the spool's usage.
    pub(super) fn acquire(&mut self, used_bytes: u64) -> Result<(), SpoolError> {
        check_backoff(self.commit_failure.as_ref())?;
        if self.released_for_enqueue_at.is_some_and(|at| at.elapsed() < REGROW_DELAY)
            && self.is_spool_half_empty(used_bytes)
        {
            return Ok(());
        }
        let grow_result = check_backoff(self.grow_failure.as_ref()).and_then(|()| {
            self.grow_file().map_err(|error| {
                let error = SpoolError::Disk(Arc::new(ReserveError {
                    path: self.path.clone(),
                    source: error,
                }));
                self.grow_failure =
                    Some(RecentFailure { failed_at: Instant::now(), error: error.clone() });
                error
            })
        });
        grow_result
            .or_else(|error| if self.is_spool_half_empty(used_bytes) { Ok(()) } else { Err(error) })
    }

    /// redb keeps freed pages in its file, so deliveries may not have freed any disk space.
    fn is_spool_half_empty(&self, used_bytes: u64) -> bool {
        let block_count = self.spool_path.metadata().map_or(0, |metadata| metadata.blocks());
        used_bytes < block_count * BLOCK_BYTES / 2
    }

    /// A free page of the spool's file may be a hole, which needs disk space to be written. Without
    /// a release, an empty spool on a disk that it once filled would reject every request.
    pub(super) fn release_for_enqueue(&mut self, used_bytes: u64) {
        if self.is_spool_half_empty(used_bytes)
            && self.get_length() > RESERVE_BYTES / 2
            && self.release()
        {
            self.released_for_enqueue_at = Some(Instant::now());
        }
    }

    pub(super) fn record_failure(&mut self, error: &SpoolError) {
        self.commit_failure =
            Some(RecentFailure { failed_at: Instant::now(), error: error.clone() });
    }

    /// Returns whether any space was released.
    pub(super) fn release(&self) -> bool {
        let length = self.get_length();
        let shrink = |file: File| file.set_len(length.saturating_sub(RELEASE_BYTES));
        length > 0 && self.open_file().and_then(shrink).is_ok()
    }

    fn get_length(&self) -> u64 {
        self.path.metadata().map_or(0, |metadata| metadata.len())
    }

    fn open_file(&self) -> io::Result<File> {
        OpenOptions::new().create(true).append(true).mode(0o600).open(&self.path)
    }

    /// Restores the previous length if it fails.
    fn grow_file(&self) -> io::Result<()> {
        let length = self.get_length();
        if length >= RESERVE_BYTES {
            return Ok(());
        }
        let mut file = self.open_file()?;
        // The content is random, because a compressing file system stores no zeros.
        let result = (length..RESERVE_BYTES)
            .step_by(CHUNK_BYTES)
            .try_for_each(|_| file.write_all(&generate_random_bytes::<CHUNK_BYTES>()))
            .and_then(|()| file.sync_data());
        if result.is_err() {
            _ = file.set_len(length);
        }
        result
    }
}

#[test]
fn a_half_empty_spool_may_use_half_of_the_reserve_for_new_requests() {
    let directory = tempfile::tempdir().unwrap();
    let spool_path = directory.path().join("spool.redb");
    std::fs::write(&spool_path, generate_random_bytes::<CHUNK_BYTES>()).unwrap();
    let full_bytes = CHUNK_BYTES as u64;
    let mut reserve = DiskReserve::new(&spool_path);
    reserve.acquire(0).unwrap();
    reserve.release_for_enqueue(full_bytes);
    assert_eq!(reserve.get_length(), RESERVE_BYTES);
    for _ in 0..RESERVE_BYTES / RELEASE_BYTES {
        reserve.release_for_enqueue(0);
        reserve.acquire(0).unwrap();
    }
    assert_eq!(reserve.get_length(), RESERVE_BYTES / 2);
    reserve.acquire(full_bytes).unwrap();
    assert_eq!(reserve.get_length(), RESERVE_BYTES);
}
