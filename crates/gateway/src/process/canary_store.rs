//! Persists each canary's start time and rollback across restarts.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Context;
use seawall_policy::Time;
use seawall_store::EmbeddedStore;
use serde::{Deserialize, Serialize};

use crate::runtime_config::{Rollout, RolloutState, RuntimeConfig};
use crate::util::clock;
use crate::util::log::LogThrottle;

const RECORD_KIND: &str = "canary";
const RECORD_KEY: &str = "all";

/// Part of the storage format.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct StoredCanary {
    id: String,
    /// Wall-clock time.
    started_nanos: u64,
    rolled_back: bool,
}

/// By route name. A canary that is removed from the config is deleted, so it restarts at its first
/// step if it is added again.
type StoredCanaries = BTreeMap<String, StoredCanary>;

pub(super) struct CanaryStore {
    store: Arc<EmbeddedStore>,
    /// `None` after a failed write, which may still complete.
    on_disk: tokio::sync::Mutex<Option<StoredCanaries>>,
    /// False after an upgrade, when the new process owns the record.
    owns_record: Cell<bool>,
    failure_log: LogThrottle,
}

fn iter_rollouts(runtime_config: &RuntimeConfig) -> impl Iterator<Item = (&str, &Rollout)> {
    runtime_config.iter_proxy_routes().filter_map(|(route, proxy_action)| {
        Some((&*route.name, proxy_action.backends.rollout.as_ref()?))
    })
}

impl CanaryStore {
    pub(super) fn restore(
        store: Arc<EmbeddedStore>,
        runtime_config: &RuntimeConfig,
    ) -> anyhow::Result<Self> {
        let record: Option<StoredCanaries> =
            store.get_record(RECORD_KIND, RECORD_KEY).context("cannot read the canaries")?;
        let record = record.unwrap_or_default();
        for (route, rollout) in iter_rollouts(runtime_config) {
            if let Some(stored) = record.get(route).filter(|stored| stored.id == rollout.id) {
                let started_at = clock::from_wall(Time::from_nanos(stored.started_nanos));
                *rollout.state.lock() =
                    RolloutState::new(&rollout.options, started_at, stored.rolled_back);
                if stored.rolled_back {
                    tracing::warn!("canary {route}: stays rolled back until its `release` changes");
                }
            }
        }
        Ok(Self {
            store,
            on_disk: Some(record).into(),
            owns_record: true.into(),
            failure_log: LogThrottle::default(),
        })
    }

    /// Writes the record only if it has changed, which is rare. Returns false if the write failed;
    /// the next call then retries it.
    pub(super) async fn save(&self, runtime_config: &RuntimeConfig) -> bool {
        let mut on_disk = self.on_disk.lock().await;
        let to_stored = |rollout: &Rollout| {
            let progress = rollout.state.lock();
            StoredCanary {
                id: rollout.id.clone(),
                started_nanos: clock::to_wall(progress.started_at).as_nanos(),
                rolled_back: progress.canary.is_rolled_back(),
            }
        };
        let record: StoredCanaries = iter_rollouts(runtime_config)
            .map(|(route, rollout)| (route.into(), to_stored(rollout)))
            .collect();
        if !self.owns_record.get() || on_disk.as_ref() == Some(&record) {
            return true;
        }
        *on_disk = None;
        let write = move |store: &EmbeddedStore| {
            store.put_record(RECORD_KIND, RECORD_KEY, &record).map(|()| record)
        };
        match self.store.run_with_timeout(write).await {
            Ok(record) => *on_disk = Some(record),
            Err(error) => self.failure_log.warn(format_args!("cannot save the canaries: {error}")),
        }
        on_disk.is_some()
    }

    pub(super) fn stop_saving(&self) {
        self.owns_record.set(false);
    }
}
