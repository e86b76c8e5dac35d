//! The blocking file I/O of startup and reload.

use std::fs::File;
use std::sync::Arc;

use anyhow::Context;
use seawall_store::replicated_map::ReplicatedMap;

use super::RunOptions;
use super::canary_store::CanaryStore;
use super::file_watcher::FileWatcher;
use super::sockets::ListenSockets;
use super::state_directory::StateDirectory;
use super::upgrade::InheritedFds;
use crate::config::ConfigSource;
use crate::runtime_config::RuntimeConfig;
use crate::state::access_log::AccessLog;
use crate::stores::Stores;

/// A runtime config with its open files.
pub(super) struct LoadedConfig {
    pub runtime_config: Arc<RuntimeConfig>,
    pub access_log: Option<AccessLog>,
    pub watcher: notify::Result<FileWatcher>,
}

impl LoadedConfig {
    pub(super) fn open(
        runtime_config: Arc<RuntimeConfig>,
        options: RunOptions,
    ) -> anyhow::Result<Self> {
        let access_log = AccessLog::open(&runtime_config)?;
        let watcher = FileWatcher::start(&runtime_config, options.watch_config);
        Ok(Self { runtime_config, access_log, watcher })
    }
}

/// The resources that a new process opens before it accepts connections.
pub(super) struct StartupResources {
    pub config: LoadedConfig,
    pub inherited_fds: InheritedFds,
    pub sockets: ListenSockets,
    pub state_directory: StateDirectory,
    pub canary_store: CanaryStore,
    pub stores: Arc<Stores>,
    pub replicated_map: ReplicatedMap,
    pub delivery_lock: File,
}

impl StartupResources {
    pub(super) fn open(source: &ConfigSource, options: RunOptions) -> anyhow::Result<Self> {
        let mut inherited_fds = InheritedFds::receive()
            .context("cannot receive the file descriptors of the old process")?;
        let runtime_config = Arc::new(RuntimeConfig::build(source, None)?);
        let sockets = ListenSockets::new(&runtime_config, &mut inherited_fds)?;
        let state_directory = StateDirectory::open(
            &runtime_config,
            &sockets.get_admin_address(),
            &mut inherited_fds,
        )?;
        if let Some(settings) = &runtime_config.config.acme {
            runtime_config.acme.load_certificate(settings, &state_directory.path);
        }
        let canary_store = CanaryStore::restore(state_directory.store.clone(), &runtime_config)?;
        let config = LoadedConfig::open(runtime_config, options)?;
        let stores = Stores::open(&config.runtime_config, &state_directory)?;
        let replicated_map =
            ReplicatedMap::open(state_directory.store.clone(), stores.redis.clone())
                .context("cannot read the overrides")?;
        let delivery_lock = File::open(state_directory.create_private_file("courier.lock")?)?;
        Ok(Self {
            config,
            inherited_fds,
            sockets,
            state_directory,
            canary_store,
            stores,
            replicated_map,
            delivery_lock,
        })
    }
}
