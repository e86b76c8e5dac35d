//! The state that a binary upgrade hands over. To add an item, list it in [`collect_items`].

use std::collections::BTreeMap;

use seawall_store::rate_limit::{RateLimiter, UsageExporter};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::permits::ClaimedPermits;
use crate::state::shared_state::SharedState;
use crate::util::clock;

/// The items by name. A name must have the same meaning in every release.
pub(super) type Items = BTreeMap<String, Box<dyn Item>>;

pub(super) fn collect_items(shared: &SharedState) -> Items {
    let runtime_config = shared.get_runtime_config();
    let mut items = Items::new();
    for limit in &runtime_config.rate_limits {
        let limiter = limit.get_limiter(&shared.stores).clone();
        items.insert(format!("limit {}", limit.name), Box::new(limiter));
    }
    for upstream in &runtime_config.upstreams {
        let admission = build_snapshot_item(
            upstream.state.clone(),
            |state| state.admission.capture_snapshot(),
            |state, snapshot| state.admission.restore_snapshot(&snapshot),
        );
        items.insert(format!("admission {}", upstream.name), admission);
        let permits = ClaimedPermits::new(upstream.state.admission.clone());
        items.insert(format!("upstream permits {}", upstream.name), Box::new(permits));
        let balancer = build_snapshot_item(
            upstream.state.clone(),
            |state| state.balancer.capture_snapshot(),
            |state, snapshot| state.balancer.restore_snapshot(&snapshot),
        );
        items.insert(format!("balancer {}", upstream.name), balancer);
    }
    for route in &runtime_config.routes {
        if let Some(room) = &route.waiting_room {
            for (part, limiter) in room.get_state(&shared.stores).get_limiters() {
                items.insert(format!("room {part} {}", route.name), Box::new(limiter.clone()));
            }
        }
    }
    for (route, action) in runtime_config.iter_proxy_routes() {
        // One item for each route, because the templates of all routes may exceed one frame.
        let templates = build_snapshot_item(
            action.classifier.clone(),
            |classifier| classifier.capture_snapshot(),
            |classifier, snapshot| classifier.restore_snapshot(clock::now(), snapshot),
        );
        items.insert(format!("templates {}", route.name), templates);
        if let Some(bulkhead) = &action.bulkhead {
            let item = build_snapshot_item(
                bulkhead.controller.clone(),
                |controller| controller.capture_snapshot(),
                |controller, snapshot| controller.restore_snapshot(&snapshot),
            );
            items.insert(format!("bulkhead {}", route.name), item);
            let permits = ClaimedPermits::new(bulkhead.controller.clone());
            items.insert(format!("route permits {}", route.name), Box::new(permits));
        }
    }
    items
}

/// State that the old process exports in chunks, and that the new process imports.
pub(super) trait Item {
    fn create_exporter(&self) -> Box<dyn Exporter>;
    fn import_chunk(&self, chunk: &[u8]) -> anyhow::Result<()>;
    /// Called when the transfer has ended, normally because the old process has exited.
    fn finish_import(&self) {}
}

/// Produces an item's chunks in each round.
pub(super) trait Exporter {
    fn count_chunks(&self) -> usize;
    /// Returns `None` if the chunk at `index` has nothing new.
    fn export_chunk(&mut self, index: usize) -> Option<Vec<u8>>;
    /// Whether it is also exported in the short rounds between the complete ones.
    fn is_urgent(&self) -> bool {
        false
    }
}

impl Item for RateLimiter {
    fn create_exporter(&self) -> Box<dyn Exporter> {
        match UsageExporter::new(self) {
            Some(exporter) => Box::new(exporter),
            None => Box::new(SingleChunk(None)),
        }
    }

    fn import_chunk(&self, chunk: &[u8]) -> anyhow::Result<()> {
        Ok(self.import_usage(clock::now(), chunk)?)
    }
}

impl Exporter for UsageExporter {
    fn count_chunks(&self) -> usize {
        self.count_shards()
    }

    fn export_chunk(&mut self, index: usize) -> Option<Vec<u8>> {
        self.export_shard(clock::now(), index)
    }
}

/// An item that is sent once. It is JSON, so that a changed layout is detected and not misread.
pub(super) fn build_snapshot_item<Owner: 'static, T: Serialize + DeserializeOwned + 'static>(
    owner: Owner,
    capture: fn(&Owner) -> T,
    restore: fn(&Owner, T),
) -> Box<dyn Item> {
    Box::new(SnapshotItem { owner, capture, restore })
}

struct SnapshotItem<Owner, T> {
    owner: Owner,
    capture: fn(&Owner) -> T,
    restore: fn(&Owner, T),
}

impl<Owner, T: Serialize + DeserializeOwned> Item for SnapshotItem<Owner, T> {
    fn create_exporter(&self) -> Box<dyn Exporter> {
        let chunk = serde_json::to_vec(&(self.capture)(&self.owner)).inspect_err(|error| {
            tracing::warn!("cannot encode {}: {error}", std::any::type_name::<T>())
        });
        Box::new(SingleChunk(chunk.ok()))
    }

    fn import_chunk(&self, chunk: &[u8]) -> anyhow::Result<()> {
        (self.restore)(&self.owner, serde_json::from_slice(chunk)?);
        Ok(())
    }
}

struct SingleChunk(Option<Vec<u8>>);

impl Exporter for SingleChunk {
    fn count_chunks(&self) -> usize {
        1
    }

    fn export_chunk(&mut self, _index: usize) -> Option<Vec<u8>> {
        self.0.take()
    }
}
