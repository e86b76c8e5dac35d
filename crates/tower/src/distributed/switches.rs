//! Read-only access to the gateways' feature switches.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::RwLock;
use seawall_policy::hash;
use seawall_store::replicated_map::{ReplicatedMap, SYNC_INTERVAL};
use seawall_store::{clock, overrides};
use tokio::task::JoinSet;

use crate::Redis;

/// The features and routes that operators have disabled with `seawall ctl switch`, `degrade` or a
/// plan.
///
/// Reads use an in-memory copy. A change arrives within about 200 ms. While Redis is unavailable,
/// the last known values apply.
#[derive(Clone, Debug)]
pub struct Switches {
    disabled_ratios: Arc<RwLock<HashMap<String, f64>>>,
    _poll_task: Arc<JoinSet<()>>,
}

impl Switches {
    /// Reads the switches once, if Redis is available, and then polls them in the background.
    pub async fn follow(redis: &Redis) -> Self {
        let overrides = ReplicatedMap::new_in_memory(redis.handle().clone());
        let disabled_ratios = Arc::new(RwLock::new(fetch_disabled_ratios(&overrides).await));
        let shared_ratios = disabled_ratios.clone();
        let mut poll_task = JoinSet::new();
        poll_task.spawn(async move {
            loop {
                tokio::time::sleep(SYNC_INTERVAL).await;
                let ratios = fetch_disabled_ratios(&overrides).await;
                *shared_ratios.write() = ratios;
            }
        });
        Self { disabled_ratios, _poll_task: poll_task.into() }
    }

    /// Whether the switch or route `name` is disabled for all callers.
    pub fn is_off(&self, name: &str) -> bool {
        self.share_off(name) >= 1.0
    }

    /// Whether `name` is disabled for `caller`. A caller stays disabled as the ratio increases.
    pub fn is_off_for(&self, name: &str, caller: impl AsRef<[u8]>) -> bool {
        hash::is_sampled(hash::hash_key(caller.as_ref()), name, self.share_off(name))
    }

    /// The ratio of callers for which `name` is disabled, from 0 to 1.
    pub fn share_off(&self, name: &str) -> f64 {
        self.disabled_ratios.read().get(name).copied().unwrap_or(0.0)
    }
}

async fn fetch_disabled_ratios(overrides: &ReplicatedMap) -> HashMap<String, f64> {
    overrides.sync_with_redis(clock::read_wall_clock()).await;
    overrides::compute_disabled_ratios(
        overrides.get_entries(clock::read_wall_clock()).into_values(),
    )
}
