//! Derives each route's request counts in a period from its cumulative counters.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use seawall_policy::Time;
use seawall_policy::diagnosis::is_failure;

use crate::runtime_config::{RequestOutcome, RouteStats, RuntimeConfig};

const WINDOW: Duration = Duration::from_mins(1);
/// The window is up to this much shorter than `WINDOW`.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(5);
const FAILURE_VALIDITY: Duration = Duration::from_secs(8);

/// The counts that are not zero.
#[derive(Clone, Default)]
pub(super) struct OutcomeCounts {
    pub by_outcome: Vec<(RequestOutcome, u64)>,
    pub client_timeout_count: u64,
}

impl OutcomeCounts {
    fn read(stats: &RouteStats) -> Self {
        Self {
            by_outcome: stats.iter_outcome_counts().filter(|&(_, count)| count > 0).collect(),
            client_timeout_count: stats.get_client_timeout_count(),
        }
    }

    pub(super) fn get_count(&self, outcome: RequestOutcome) -> u64 {
        let mut counts = self.by_outcome.iter();
        counts.find(|(other, _)| *other == outcome).map_or(0, |&(_, count)| count)
    }

    fn subtract(&self, earlier: &Self) -> Self {
        let differences = self
            .by_outcome
            .iter()
            .map(|&(outcome, count)| (outcome, count.saturating_sub(earlier.get_count(outcome))));
        Self {
            by_outcome: differences.filter(|&(_, count)| count > 0).collect(),
            client_timeout_count: self
                .client_timeout_count
                .saturating_sub(earlier.client_timeout_count),
        }
    }
}

struct RouteHistory {
    latest: OutcomeCounts,
    /// When a request last failed, or got a fallback.
    failed_at: Option<Time>,
    /// Oldest first. The first is the start of the window.
    checkpoints: VecDeque<(Time, OutcomeCounts)>,
}

/// By route name. Requests that match no route have the empty name.
#[derive(Default)]
pub(super) struct RouteCounts(HashMap<String, RouteHistory>);

impl RouteCounts {
    /// Forgets the routes that a reload has removed.
    pub(super) fn retain_routes(&mut self, runtime_config: &RuntimeConfig) {
        let indexes = &runtime_config.route_index_by_name;
        self.0.retain(|name, _| name.is_empty() || indexes.contains_key(name.as_str()));
    }

    /// Returns the counts since the previous call.
    pub(super) fn take_sample(
        &mut self,
        now: Time,
        name: &str,
        stats: &RouteStats,
    ) -> OutcomeCounts {
        let history = self.0.entry(name.into()).or_insert_with(|| RouteHistory {
            latest: OutcomeCounts::default(),
            failed_at: None,
            checkpoints: [(now, OutcomeCounts::default())].into(),
        });
        let previous = std::mem::replace(&mut history.latest, OutcomeCounts::read(stats));
        let RouteHistory { latest, failed_at, checkpoints } = history;
        if checkpoints.back().is_none_or(|&(time, _)| now - time >= CHECKPOINT_INTERVAL) {
            checkpoints.push_back((now, latest.clone()));
        }
        checkpoints.retain(|&(time, _)| now - time <= WINDOW);
        let sample = latest.subtract(&previous);
        let mut outcomes = sample.by_outcome.iter().map(|&(outcome, _)| outcome);
        if sample.client_timeout_count > 0
            || outcomes.any(|outcome| is_failure(outcome) || outcome == RequestOutcome::Degraded)
        {
            *failed_at = Some(now);
        }
        sample
    }

    /// A breaker stays open while its class has no requests, but then it affects nobody.
    pub(super) fn has_recent_failure(&self, now: Time, name: &str) -> bool {
        let failed_at = self.0.get(name).and_then(|history| history.failed_at);
        failed_at.is_some_and(|time| now - time < FAILURE_VALIDITY)
    }

    pub(super) fn count_last_minute(
        &self,
        name: &str,
        stats: &RouteStats,
    ) -> Vec<(RequestOutcome, u64)> {
        if !stats.has_requests() {
            return Vec::new();
        }
        let counts = OutcomeCounts::read(stats);
        match self.0.get(name).and_then(|history| history.checkpoints.front()) {
            Some((_, start)) => counts.subtract(start).by_outcome,
            None => counts.by_outcome,
        }
    }
}
