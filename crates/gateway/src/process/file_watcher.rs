//! Detects changes to the files that the config references and, optionally, to the config file.

use std::collections::HashSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use notify::event::{AccessKind, AccessMode, EventKind, ModifyKind};
use notify::{Event, RecommendedWatcher, RecursiveMode, Watcher};
use parking_lot::Mutex;
use seawall_policy::hash;
use tokio::sync::{Notify, mpsc};

use crate::config::ConfigSource;
use crate::runtime_config::RuntimeConfig;
use crate::util::blocking::{CONFIG_TIMEOUT, run_blocking};

/// Related files, such as a certificate and its key, are replaced within this time.
const DEBOUNCE_DELAY: Duration = Duration::from_millis(200);

#[derive(Default)]
struct FileChangeState {
    /// Watched files that have been written to and not yet closed.
    open_for_writing: Mutex<HashSet<PathBuf>>,
    changed: Notify,
}

impl FileChangeState {
    fn record_event(&self, event: &Event, files: &HashSet<PathBuf>) {
        let mut open_for_writing = self.open_for_writing.lock();
        for path in event.paths.iter().filter(|path| files.contains(*path)) {
            match event.kind {
                // Only Linux reports the close.
                EventKind::Modify(ModifyKind::Data(_)) if cfg!(target_os = "linux") => {
                    open_for_writing.insert(path.clone());
                }
                EventKind::Access(AccessKind::Close(AccessMode::Write))
                | EventKind::Modify(ModifyKind::Name(_))
                | EventKind::Remove(_) => drop(open_for_writing.remove(path)),
                _ => {}
            }
        }
        // Any new directory entry may be a symbolic link to a watched file, as in Kubernetes.
        let is_new_name =
            matches!(event.kind, EventKind::Create(_) | EventKind::Modify(ModifyKind::Name(_)));
        let is_write = matches!(
            event.kind,
            EventKind::Modify(_) | EventKind::Access(AccessKind::Close(AccessMode::Write))
        );
        if is_new_name || is_write && event.paths.iter().any(|path| files.contains(path)) {
            self.changed.notify_one();
        }
    }
}

/// Returns the absolute path of `file` itself, and the path after resolving symbolic links.
fn resolve_watch_paths(file: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let resolve_parent = || {
        let file = std::path::absolute(file).ok()?;
        Some(file.parent()?.canonicalize().ok()?.join(file.file_name()?))
    };
    resolve_parent().into_iter().chain(file.canonicalize().ok())
}

fn fingerprint_file(file: &Path) -> Option<u64> {
    let bytes = seawall_text::read_bytes(File::open(file).ok()?, seawall_text::MAX_LIST_BYTES);
    Some(hash::hash_key(&bytes.ok()?))
}

#[derive(PartialEq)]
struct FileSnapshot {
    /// The config to apply. `None` if it is unreadable.
    source: Option<ConfigSource>,
    /// The content hash of each referenced file. `None` for one that is unreadable.
    fingerprints: Vec<Option<u64>>,
}

pub(super) struct FileWatcher {
    runtime_config: Arc<RuntimeConfig>,
    /// `None` unless the config itself is watched.
    config_file: Option<PathBuf>,
    change_state: Arc<FileChangeState>,
    last_snapshot: FileSnapshot,
    _watcher: Option<RecommendedWatcher>,
}

fn fingerprint_files(runtime_config: &RuntimeConfig) -> Vec<Option<u64>> {
    runtime_config.watched_files.iter().map(|file| fingerprint_file(file)).collect()
}

impl FileWatcher {
    /// Blocks on the file system.
    pub(super) fn start(
        runtime_config: &Arc<RuntimeConfig>,
        watch_config: bool,
    ) -> notify::Result<Self> {
        let config_file = runtime_config.source.file.clone().filter(|_| watch_config);
        let files: HashSet<_> = runtime_config
            .watched_files
            .iter()
            .chain(&config_file)
            .flat_map(|file| resolve_watch_paths(file))
            .collect();
        let change_state = Arc::new(FileChangeState::default());
        let mut watcher = None;
        if !files.is_empty() {
            let directories: HashSet<_> =
                files.iter().filter_map(|file| file.parent().map(Path::to_owned)).collect();
            let change_state = change_state.clone();
            let watcher = watcher.insert(notify::recommended_watcher(
                move |event: notify::Result<Event>| {
                    if let Ok(event) = event {
                        change_state.record_event(&event, &files);
                    }
                },
            )?);
            for directory in directories {
                // A link's old target may already be deleted. The watch on the link's directory
                // reports the new one.
                watcher
                    .watch(&directory, RecursiveMode::NonRecursive)
                    .or_else(|error| if directory.exists() { Err(error) } else { Ok(()) })?;
            }
        }

        let last_snapshot = FileSnapshot {
            source: Some(runtime_config.source.clone()),
            fingerprints: fingerprint_files(runtime_config),
        };
        // The config may have changed again while it was being applied.
        change_state.changed.notify_one();
        Ok(Self {
            runtime_config: runtime_config.clone(),
            config_file,
            change_state,
            last_snapshot,
            _watcher: watcher,
        })
    }

    /// Sends a config to `reload_sender` whenever a file has changed and is completely written. If
    /// the config file is not watched, it sends the running config, to reload the referenced files.
    pub(super) async fn run(mut self, reload_sender: mpsc::Sender<ConfigSource>) {
        loop {
            self.change_state.changed.notified().await;
            match self.read_change().await {
                Ok(Some(source)) => _ = reload_sender.send(source).await,
                Ok(None) => {}
                Err(error) => tracing::warn!("{error:#}; send SIGHUP to apply a change"),
            }
        }
    }

    async fn read_change(&mut self) -> anyhow::Result<Option<ConfigSource>> {
        let snapshot = self.read_snapshot().await?;
        tokio::time::sleep(DEBOUNCE_DELAY).await;
        if snapshot == self.last_snapshot
            || snapshot != self.read_snapshot().await?
            || !self.change_state.open_for_writing.lock().is_empty()
        {
            return Ok(None);
        }
        self.last_snapshot = snapshot;
        Ok(self.last_snapshot.source.clone())
    }

    async fn read_snapshot(&self) -> anyhow::Result<FileSnapshot> {
        let runtime_config = self.runtime_config.clone();
        let config_file = self.config_file.clone();
        run_blocking("reading the watched files", CONFIG_TIMEOUT, move || {
            let source = config_file
                .map_or(Some(runtime_config.source.clone()), |file| ConfigSource::read(&file).ok());
            Ok(FileSnapshot { source, fingerprints: fingerprint_files(&runtime_config) })
        })
        .await
    }
}
