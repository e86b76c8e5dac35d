//! The embedded store: one redb file for state that must survive a restart.

use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use redb::{
    Builder, ConcurrencyMode, Database, ReadableDatabase, ReadableTable, TableDefinition,
    TableError,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Version of the table layout. A release that increments it must migrate all previous versions.
const FORMAT_VERSION: u32 = 1;

const META_TABLE: TableDefinition<&str, u32> = TableDefinition::new("meta");

/// Small JSON values, keyed by kind and name.
const RECORDS_TABLE: TableDefinition<(&str, &str), &[u8]> = TableDefinition::new("records");

/// redb's default is 1 GiB.
const CACHE_BYTES: usize = 4 * 1024 * 1024;

/// How long an async caller waits for the disk.
const IO_TIMEOUT: Duration = Duration::from_secs(2);

/// How long closing waits for the disk. A file that was not closed is recovered when it is opened.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// Error of an [`EmbeddedStore`] operation.
#[derive(Debug, thiserror::Error)]
pub enum EmbeddedStoreError {
    /// The file has this format version, which a newer release wrote.
    #[error(
        "the file has format version {0}, and this release supports up to {FORMAT_VERSION}: \
         run the newer release"
    )]
    NewerFormat(u32),
    /// A record cannot be converted from or to JSON.
    #[error("a record is corrupt: {0}")]
    InvalidRecord(#[from] serde_json::Error),
    /// redb failed, for example because the disk is full.
    #[error("{0}")]
    Storage(#[from] redb::Error),
    /// The operation timed out, and may still complete.
    #[error("the disk did not complete the operation within timeout={IO_TIMEOUT:?}")]
    Timeout,
    /// The blocking task panicked or was cancelled.
    #[error("the disk operation was aborted: {0}")]
    Aborted(#[from] tokio::task::JoinError),
}

/// Key-value store in one file. Its synchronous methods block, so keep them off async threads.
///
/// Two processes may have it open, as the old and the new one do during a binary upgrade.
pub struct EmbeddedStore {
    path: PathBuf,
    /// `None` after a failure such as a full disk, because redb then rejects every operation until
    /// the file is reopened.
    database: Mutex<Option<Arc<Database>>>,
    /// Held by the one running async operation, so that a hung disk blocks only one thread.
    io_lock: Arc<tokio::sync::Mutex<()>>,
}

fn create_builder() -> Builder {
    let mut builder = Database::builder();
    builder.set_cache_size(CACHE_BYTES).set_concurrency_mode(ConcurrencyMode::MultiWriter);
    builder
}

/// Returns the file's format version. Creates the tables of a new file.
fn initialize_tables(database: &Database) -> Result<u32, redb::Error> {
    // An existing file is only read, so that it opens on a full disk.
    match database.begin_read()?.open_table(META_TABLE) {
        Ok(meta_table) => {
            if let Some(version) = meta_table.get("format")? {
                return Ok(version.value());
            }
        }
        Err(TableError::TableDoesNotExist(_)) => {}
        Err(error) => return Err(error.into()),
    }
    let transaction = database.begin_write()?;
    let version = transaction
        .open_table(META_TABLE)?
        .get("format")?
        .map_or(FORMAT_VERSION, |version| version.value());
    if version <= FORMAT_VERSION {
        transaction.open_table(META_TABLE)?.insert("format", FORMAT_VERSION)?;
        transaction.open_table(RECORDS_TABLE)?;
        transaction.commit()?;
    }
    Ok(version)
}

impl EmbeddedStore {
    /// Opens the store at `path`, creating the file if it does not exist.
    pub fn open(path: &Path) -> Result<Self, EmbeddedStoreError> {
        let database = create_builder().create(path).map_err(redb::Error::from)?;
        match initialize_tables(&database)? {
            ..=FORMAT_VERSION => Ok(Self {
                path: path.into(),
                database: Some(database.into()).into(),
                io_lock: Arc::default(),
            }),
            newer_version => Err(EmbeddedStoreError::NewerFormat(newer_version)),
        }
    }

    /// If `operation` fails, the next call reopens the file.
    pub(crate) fn with_database<T, E: From<redb::Error>>(
        &self,
        operation: impl FnOnce(&Database) -> Result<T, E>,
    ) -> Result<T, E> {
        let database = match &mut *self.database.lock() {
            Some(database) => database.clone(),
            closed => {
                let database = create_builder().open(&self.path).map_err(redb::Error::from)?;
                closed.insert(database.into()).clone()
            }
        };
        let result = operation(&database);
        if result.is_err() {
            self.database.lock().take_if(|current| Arc::ptr_eq(current, &database));
        }
        result
    }

    /// Runs `operation` on a blocking thread. After [`EmbeddedStoreError::Timeout`] it may still
    /// complete, but always before any later operation starts.
    pub async fn run_with_timeout<T: Send + 'static>(
        self: &Arc<Self>,
        operation: impl FnOnce(&Self) -> Result<T, EmbeddedStoreError> + Send + 'static,
    ) -> Result<T, EmbeddedStoreError> {
        let store = self.clone();
        let result = tokio::time::timeout(IO_TIMEOUT, async {
            let guard = self.io_lock.clone().lock_owned().await;
            tokio::task::spawn_blocking(move || {
                let _guard = guard;
                operation(&store)
            })
            .await?
        });
        result.await.unwrap_or(Err(EmbeddedStoreError::Timeout))
    }

    /// Reads the record with this `kind` and `name`, if there is one.
    pub fn get_record<T: DeserializeOwned>(
        &self,
        kind: &str,
        name: &str,
    ) -> Result<Option<T>, EmbeddedStoreError> {
        let json = self.with_database(|database| {
            let records = database.begin_read()?.open_table(RECORDS_TABLE)?;
            Ok::<_, redb::Error>(records.get((kind, name))?.map(|record| record.value().to_vec()))
        })?;
        Ok(json.map(|json| serde_json::from_slice(&json)).transpose()?)
    }

    /// Inserts or replaces the record with this `kind` and `name`. It is durable on return.
    pub fn put_record(
        &self,
        kind: &str,
        name: &str,
        record: &impl Serialize,
    ) -> Result<(), EmbeddedStoreError> {
        let json = serde_json::to_vec(record)?;
        let result = self.with_database(|database| {
            let transaction = database.begin_write()?;
            transaction.open_table(RECORDS_TABLE)?.insert((kind, name), &*json)?;
            Ok::<_, redb::Error>(transaction.commit()?)
        });
        Ok(result?)
    }
}

impl Drop for EmbeddedStore {
    /// Closing commits, so it runs on another thread: a hung disk must not block process exit.
    fn drop(&mut self) {
        let database = self.database.get_mut().take();
        let (closed_sender, closed_receiver) = mpsc::channel::<()>();
        _ = std::thread::Builder::new().name("store-close".into()).spawn(move || {
            drop(database);
            drop(closed_sender);
        });
        _ = closed_receiver.recv_timeout(CLOSE_TIMEOUT);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn write_is_visible_to_a_concurrent_handle_and_after_reopening() {
        let directory = tempfile::tempdir().unwrap();
        let open_store = || EmbeddedStore::open(&directory.path().join("store")).unwrap();
        let old_store = open_store();
        let new_store = open_store();
        old_store.put_record("kind", "name", &7).unwrap();
        assert_eq!(new_store.get_record("kind", "name").unwrap(), Some(7));
        drop(old_store);
        drop(new_store);
        assert_eq!(open_store().get_record("kind", "name").unwrap(), Some(7));
        assert_eq!(open_store().get_record::<u8>("other", "name").unwrap(), None);
    }

    #[test]
    fn newer_format_is_rejected_and_not_modified() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("store");
        let database = create_builder().create(&path).unwrap();
        let transaction = database.begin_write().unwrap();
        transaction.open_table(META_TABLE).unwrap().insert("format", FORMAT_VERSION + 1).unwrap();
        transaction.commit().unwrap();
        for _ in 0..2 {
            assert!(matches!(EmbeddedStore::open(&path), Err(EmbeddedStoreError::NewerFormat(2))));
        }
    }
}
