//! The state directory: a lock file, the pid file, the API tokens and the embedded stores.

use crate::util::system::{generate_secret, write_atomically};
use std::fs::{DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use seawall_store::EmbeddedStore;

use super::upgrade::InheritedFds;
use crate::admin::ApiTokens;
use crate::config::ListenAddress;
use crate::runtime_config::RuntimeConfig;
use crate::util::blocking::{FILE_TIMEOUT, run_blocking};

pub(crate) const ADMIN_TOKEN_FILE: &str = "admin-token";
const READ_TOKEN_FILE: &str = "read-token";
const MIN_TOKEN_LENGTH: usize = 16;

/// Invariant: one gateway holds the lock. An upgrade passes the open lock file to the new process,
/// so the lock is never released in between.
pub(crate) struct StateDirectory {
    pub(super) path: PathBuf,
    pub(super) tokens: ApiTokens,
    pub store: Arc<EmbeddedStore>,
    lock: File,
}

impl StateDirectory {
    pub(super) fn open(
        runtime_config: &RuntimeConfig,
        admin_address: &ListenAddress,
        inherited_fds: &mut InheritedFds,
    ) -> anyhow::Result<Self> {
        let path = runtime_config
            .get_state_path(admin_address)
            .context("no state directory: set `state_dir`, STATE_DIRECTORY or HOME")?;
        let hint = "set another with `state_dir` in the config, or with STATE_DIRECTORY";
        Self::open_at(path.clone(), inherited_fds).map_err(|error| {
            anyhow::anyhow!("cannot use the state directory {}: {error:#}; {hint}", path.display())
        })
    }

    fn open_at(path: PathBuf, inherited_fds: &mut InheritedFds) -> anyhow::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
        let lock = match inherited_fds.take(&format_inherited_fd_key(&path)) {
            Some(inherited) => inherited.into(),
            None => open_private_file(&path.join("lock"))?,
        };
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => bail!("another gateway is using it"),
            Err(TryLockError::Error(error)) => return Err(error.into()),
        }
        let store_path = path.join("store.redb");
        // Created first, because redb would create it readable by other users.
        open_private_file(&store_path)?;
        let store = Arc::new(EmbeddedStore::open(&store_path).context("store.redb")?);
        Ok(Self {
            tokens: ApiTokens {
                admin: load_or_create_token(&path, ADMIN_TOKEN_FILE).context(ADMIN_TOKEN_FILE)?,
                read: load_or_create_token(&path, READ_TOKEN_FILE).context(READ_TOKEN_FILE)?,
            },
            path,
            store,
            lock,
        })
    }

    /// Creates the file `name` with mode 0600 unless it exists, and returns its path.
    pub(crate) fn create_private_file(&self, name: &str) -> io::Result<PathBuf> {
        open_private_file(&self.path.join(name)).map(|_| self.path.join(name))
    }

    /// An upgrade changes the process id, and scripts find the new one here.
    pub(super) async fn write_pid(&self) -> anyhow::Result<()> {
        let directory = self.path.clone();
        run_blocking("writing the pid file", FILE_TIMEOUT, move || {
            let pid = std::process::id().to_string();
            if write_atomically(&directory, "pid", &pid).is_err() {
                // On a full disk, the block of the existing file can still be overwritten.
                let line = pid + "\n";
                let mut file = OpenOptions::new().write(true).open(directory.join("pid"))?;
                file.write_all(line.as_bytes())?;
                file.set_len(line.len() as u64)?;
            }
            Ok(())
        })
        .await
    }

    pub(super) fn export_lock_fd(&self) -> (String, BorrowedFd<'_>) {
        (format_inherited_fd_key(&self.path), self.lock.as_fd())
    }
}

fn format_inherited_fd_key(path: &Path) -> String {
    format!("lock {}", path.display())
}

fn open_private_file(file: &Path) -> io::Result<File> {
    OpenOptions::new().create(true).append(true).mode(0o600).open(file)
}

fn load_or_create_token(directory: &Path, file_name: &str) -> anyhow::Result<String> {
    let path = directory.join(file_name);
    if !path.try_exists()? {
        write_atomically(directory, file_name, &generate_secret())?;
    }
    let token = seawall_text::read_file(&path, seawall_text::MAX_DOCUMENT_BYTES)?.trim().to_owned();
    ensure!(
        token.len() >= MIN_TOKEN_LENGTH,
        "the token is too short (minimum {MIN_TOKEN_LENGTH} bytes); delete the file to generate one"
    );
    Ok(token)
}
