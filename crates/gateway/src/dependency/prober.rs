//! The task that probes one node. It outlives reloads.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};
use url::Url;

use super::probe::{Probe, ProbeOutcome};
use super::{DependencyState, Node};
use crate::config::dependency::NodeUrl;
use crate::util::clock;

/// Handle to the task. `Drop` aborts it.
pub(super) struct Prober {
    url: Url,
    probe_timeout: watch::Sender<Duration>,
    _tasks: JoinSet<()>,
}

impl Prober {
    pub(super) fn spawn(
        state: &Arc<DependencyState>,
        node: Arc<Node>,
        url: &NodeUrl,
        timeout: Duration,
    ) -> Self {
        let probe_timeout = watch::Sender::new(timeout);
        let probe = Probe::new(url, node.clone());
        let mut tasks = JoinSet::new();
        tasks.spawn_local(run_probes(Arc::downgrade(state), probe, probe_timeout.subscribe()));
        tasks.spawn_local(async move { node.refresh_dns_periodically().await });
        Self { url: url.secret_url.clone(), probe_timeout, _tasks: tasks }
    }

    pub(super) fn has_url(&self, url: &NodeUrl) -> bool {
        self.url == url.secret_url
    }

    /// Sets the timeout, and starts the next probe now so that a new interval applies at once.
    pub(super) fn with_timeout(self, timeout: Duration) -> Self {
        self.probe_timeout.send_replace(timeout);
        self
    }
}

async fn run_probes(
    state: Weak<DependencyState>,
    mut probe: Probe,
    mut probe_timeout: watch::Receiver<Duration>,
) {
    let node = probe.node.clone();
    loop {
        let started_at = Instant::now();
        let timeout = *probe_timeout.borrow_and_update();
        let result = probe.run(timeout).await;
        let Some(state) = state.upgrade() else { return };
        let delay = state.update_node_set(|node_set| match result {
            ProbeOutcome::Responded { reading, latency } => {
                *node.latency.lock() = latency;
                node_set.record_probe(clock::now(), &node, Ok(reading))
            }
            ProbeOutcome::Saturated(reason) => node_set.record_saturation(&node, reason),
            ProbeOutcome::Failed(reason) => node_set.record_probe(clock::now(), &node, Err(reason)),
        });
        drop(state);
        _ = timeout_at(started_at + delay, probe_timeout.changed()).await;
    }
}
