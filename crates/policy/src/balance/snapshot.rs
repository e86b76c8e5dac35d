//! What a balancer has learned, in the form that a binary upgrade passes to the new process.

use std::collections::HashMap;
use std::hash::Hash;

use serde::{Deserialize, Serialize};

use super::Balancer;
use super::endpoint_stats::LatencyEwma;
use super::health::HealthSnapshot;
use super::long_lived::LongLivedClasses;
use crate::Time;

/// The health and latency of a [`Balancer`]'s endpoints. It contains no timestamp.
#[derive(Serialize, Deserialize)]
pub struct BalancerSnapshot {
    /// By endpoint name.
    endpoints: HashMap<String, LearnedState>,
    long_lived_classes: LongLivedClasses,
}

#[derive(Serialize, Deserialize)]
struct LearnedState {
    health: HealthSnapshot,
    latency_seconds: Option<f32>,
}

impl<E: Clone + Eq + Hash> Balancer<E> {
    /// Exports what was learned. `get_name` must identify an endpoint in both processes.
    pub fn capture_snapshot(&self, now: Time, get_name: impl Fn(&E) -> String) -> BalancerSnapshot {
        let endpoints = self.endpoints.iter().map(|endpoint| {
            let state = LearnedState {
                health: endpoint.health.capture_snapshot(now),
                latency_seconds: endpoint.stats.latency.map(LatencyEwma::as_seconds),
            };
            (get_name(&endpoint.config.endpoint), state)
        });
        BalancerSnapshot {
            endpoints: endpoints.collect(),
            long_lived_classes: self.long_lived_classes.clone(),
        }
    }

    /// Applies `snapshot` to the endpoints that it names. It emits no ejection event, because the
    /// other process has.
    pub fn restore_snapshot(
        &mut self,
        now: Time,
        snapshot: &BalancerSnapshot,
        get_name: impl Fn(&E) -> String,
    ) {
        for endpoint in &mut self.endpoints {
            if let Some(state) = snapshot.endpoints.get(&get_name(&endpoint.config.endpoint)) {
                endpoint.health = state.health.to_health(now, &self.options);
                endpoint.stats.latency = state.latency_seconds.map(LatencyEwma::from_mean);
            }
        }
        self.long_lived_classes = snapshot.long_lived_classes.clone();
        self.upstream_stats.update(now, &self.endpoints);
        self.rebuild_topology(now);
    }
}
