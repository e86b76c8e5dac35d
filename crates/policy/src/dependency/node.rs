//! The health and replication state of one node.

use std::collections::VecDeque;
use std::time::Duration;

use super::{DependencyOptions, NodeSetEvent};
use crate::Time;
use crate::event_queue::EventQueue;

/// Consecutive failed probes that mark a node down. One may be an idle connection that was closed.
const DOWN_THRESHOLD: u32 = 2;

/// The delay before the next probe after a first failure.
const RECHECK_DELAY: Duration = Duration::from_millis(100);

/// The probe interval doubles after each this many failures, so that the end of a short outage is
/// detected without delay.
const FAILURES_PER_DOUBLING: u32 = 10;

/// The backoff is capped at four probe intervals.
const MAX_DOUBLINGS: u32 = 2;

/// The number of probes over which the lag trend is computed.
const TREND_SAMPLE_COUNT: usize = 5;

/// A lag change below the probe interval divided by this counts as steady.
const TREND_NOISE_DIVISOR: u32 = 4;

/// Hysteresis: a lagging replica recovers at `max_lag` divided by this, so that it does not flap.
const CATCH_UP_DIVISOR: u32 = 2;

/// The replication role that a node reports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// It accepts writes.
    Primary,
    /// It replicates from a primary.
    Replica,
    /// One of several equivalent nodes, such as an HTTP server or a Kafka broker.
    #[default]
    Peer,
}

/// The result of one successful probe.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ProbeResult {
    /// The role that the node reports.
    pub role: Role,
    /// The replica both receives and applies changes.
    pub is_replicating: bool,
    /// The replica's own estimate of its lag.
    pub lag: Option<Duration>,
    /// The log position that a primary has written, or that a replica has applied.
    pub position: Option<u64>,
    /// The server whose log `position` is in, where each server has its own. A replica's position
    /// is then what it has received, and `lag` covers what it has not yet applied.
    pub log_id: Option<u64>,
    /// The primary acknowledges a commit only after a replica has it.
    pub is_synchronous: Option<bool>,
    /// The number of partitions with an out-of-sync replica.
    pub under_replicated: Option<u32>,
}

/// The direction of a replica's lag over the recent probes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LagTrend {
    /// The lag is increasing.
    Growing,
    /// The lag changes by less than the noise threshold.
    Steady,
    /// The lag is decreasing.
    Shrinking,
}

/// The state of one node according to its probes.
#[derive(Debug)]
pub struct Node<K> {
    /// The caller's identifier for the node.
    pub key: K,
    /// `None` before the first successful probe, and while the node is down.
    last_probe: Option<ProbeResult>,
    last_success_at: Time,
    consecutive_failures: u32,
    /// The last probe was refused for too many connections, so `last_probe` may be outdated.
    is_saturated: bool,
    last_error: Option<String>,
    lag_samples: VecDeque<Duration>,
    trend: Option<LagTrend>,
    is_lagging: bool,
}

impl<K: Clone> Node<K> {
    pub(super) fn new(key: K) -> Self {
        Self {
            key,
            last_probe: None,
            last_success_at: Time::default(),
            consecutive_failures: 0,
            is_saturated: false,
            last_error: None,
            lag_samples: VecDeque::new(),
            trend: None,
            is_lagging: false,
        }
    }

    /// The last successful probe. `None` before the first one, and while the node is down.
    pub fn last_probe(&self) -> Option<&ProbeResult> {
        self.last_probe.as_ref()
    }

    /// Whether the node has failed consecutive probes.
    pub fn is_down(&self) -> bool {
        self.consecutive_failures >= DOWN_THRESHOLD
    }

    /// Why the last probe failed, if it did.
    pub fn last_error(&self) -> Option<&str> {
        self.last_error.as_deref()
    }

    /// The trend of the replication lag, if the lag is known.
    pub fn trend(&self) -> Option<LagTrend> {
        self.trend
    }

    pub(super) fn is_unknown(&self) -> bool {
        self.last_probe.is_none() && !self.is_down()
    }

    pub(super) fn is_saturated(&self) -> bool {
        self.is_saturated
    }

    pub(super) fn is_lagging(&self) -> bool {
        self.is_lagging
    }

    pub(super) fn role(&self) -> Option<Role> {
        self.last_probe.map(|probe| probe.role)
    }

    pub(super) fn get_probe_delay(&self, probe_interval: Duration) -> Duration {
        match self.consecutive_failures {
            1..DOWN_THRESHOLD => RECHECK_DELAY.min(probe_interval),
            consecutive_failures => {
                probe_interval
                    * (1 << (consecutive_failures / FAILURES_PER_DOUBLING).min(MAX_DOUBLINGS))
            }
        }
    }

    pub(super) fn record_failure(
        &mut self,
        reason: String,
        events: &mut EventQueue<NodeSetEvent<K>>,
    ) {
        self.consecutive_failures = self.consecutive_failures.saturating_add(1);
        if self.consecutive_failures == DOWN_THRESHOLD {
            self.last_probe = None;
            self.trend = None;
            self.is_saturated = false;
            self.lag_samples.clear();
            events.push(NodeSetEvent::NodeDown(self.key.clone(), reason.clone()));
        }
        self.last_error = Some(reason);
    }

    pub(super) fn record_saturation(
        &mut self,
        reason: String,
        events: &mut EventQueue<NodeSetEvent<K>>,
    ) {
        if self.is_down() {
            events.push(NodeSetEvent::NodeUp(self.key.clone()));
        }
        self.consecutive_failures = 0;
        self.is_saturated = true;
        self.last_error = Some(reason);
    }

    pub(super) fn record_success(
        &mut self,
        now: Time,
        mut probe: ProbeResult,
        options: &DependencyOptions,
        events: &mut EventQueue<NodeSetEvent<K>>,
    ) {
        if self.is_down() {
            events.push(NodeSetEvent::NodeUp(self.key.clone()));
        }
        self.is_saturated = false;
        let is_replica = probe.role == Role::Replica;
        if is_replica && !probe.is_replicating {
            // A stopped replica cannot measure what it is missing, so its lag grows with the
            // elapsed time.
            probe.lag =
                self.lag_samples.back().map(|lag| lag.saturating_add(now - self.last_success_at));
        }
        self.emit_replication_events(&probe, events);
        self.update_trend(probe.lag, options.probe_interval);

        let max_lag =
            if self.is_lagging { options.max_lag / CATCH_UP_DIVISOR } else { options.max_lag };
        let is_lagging = is_replica && probe.lag.is_none_or(|lag| lag > max_lag);
        let was_lagging = std::mem::replace(&mut self.is_lagging, is_lagging);
        match probe.lag {
            Some(lag) if is_lagging && !was_lagging => {
                events.push(NodeSetEvent::ReplicaLagging(self.key.clone(), lag));
            }
            Some(_) if was_lagging && !is_lagging => {
                events.push(NodeSetEvent::ReplicaCaughtUp(self.key.clone()))
            }
            _ => {}
        }
        self.last_probe = Some(probe);
        self.last_success_at = now;
        self.consecutive_failures = 0;
        self.last_error = None;
    }

    fn emit_replication_events(
        &self,
        current: &ProbeResult,
        events: &mut EventQueue<NodeSetEvent<K>>,
    ) {
        let is_stopped = |probe: &ProbeResult| probe.role == Role::Replica && !probe.is_replicating;
        let was_stopped = self.last_probe.as_ref().is_some_and(is_stopped);
        if !was_stopped && is_stopped(current) {
            events.push(NodeSetEvent::ReplicationStopped(self.key.clone()));
        } else if was_stopped && current.is_replicating {
            events.push(NodeSetEvent::ReplicationResumed(self.key.clone()));
        }
        let was_synchronous = self.last_probe.and_then(|previous| previous.is_synchronous);
        if was_synchronous == Some(true) && current.is_synchronous == Some(false) {
            events.push(NodeSetEvent::SynchronousCommitLost(self.key.clone()));
        }
    }

    fn update_trend(&mut self, lag: Option<Duration>, probe_interval: Duration) {
        let Some(lag) = lag else {
            self.trend = None;
            self.lag_samples.clear();
            return;
        };
        if self.lag_samples.len() == TREND_SAMPLE_COUNT {
            self.lag_samples.pop_front();
        }
        let noise = probe_interval / TREND_NOISE_DIVISOR;
        self.trend = Some(match self.lag_samples.front() {
            Some(&oldest) if lag.saturating_sub(oldest) > noise => LagTrend::Growing,
            Some(&oldest) if oldest.saturating_sub(lag) > noise => LagTrend::Shrinking,
            _ => LagTrend::Steady,
        });
        self.lag_samples.push_back(lag);
    }
}
