//! The state of one endpoint, and its load estimate.

use super::endpoint_stats::{LatencyEwma, OutlierWindow, UnansweredRequests};
use super::health::Health;
use super::{BalancerEndpoint, BalancerOptions, EjectionReason, Strategy};
use crate::Time;
use crate::failure_attribution::FailureAttribution;

/// The second sample must be cheaper by this factor, so that latency noise moves no traffic.
const MIN_COST_FACTOR: f32 = 1.2;

/// Endpoint classes, most preferred first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum LocalityTier {
    Local,
    Remote,
    Standby,
}

impl LocalityTier {
    pub(super) const ALL: [Self; 3] = [Self::Local, Self::Remote, Self::Standby];

    /// An endpoint without a zone is local everywhere. Hashing ignores zones, because a key must
    /// map to the same endpoint from every zone.
    pub(super) fn from_config<E>(config: &BalancerEndpoint<E>, options: &BalancerOptions) -> Self {
        let is_hashed = matches!(options.strategy, Strategy::Hash { .. });
        match (&config.zone, &options.local_zone) {
            _ if config.is_standby => Self::Standby,
            (Some(zone), Some(local_zone)) if zone != local_zone && !is_hashed => Self::Remote,
            _ => Self::Local,
        }
    }
}

/// The signals of outlier detection. Each is evaluated separately, so that successful reads cannot
/// hide failed writes.
#[derive(Clone, Copy, Debug)]
pub(super) enum OutlierSignal {
    Reads,
    Writes,
    Latency,
}

impl OutlierSignal {
    pub(super) fn to_ejection_reason(self) -> EjectionReason {
        match self {
            Self::Reads => EjectionReason::FailedReads,
            Self::Writes => EjectionReason::FailedWrites,
            Self::Latency => EjectionReason::Slow,
        }
    }
}

/// The configuration and runtime state of one endpoint.
#[derive(Debug)]
pub(super) struct Endpoint<E> {
    pub(super) config: BalancerEndpoint<E>,
    /// Distinguishes it from a removed endpoint with the same handle, which may still have attempts
    /// in flight.
    pub(super) generation: u64,
    pub(super) tier: LocalityTier,
    /// The index of its zone in the balancer.
    pub(super) zone_index: usize,
    /// Its planned ratio of the traffic, from 0 to 1.
    pub(super) traffic_ratio: f32,
    pub(super) in_flight: u32,
    /// The tunnels, streams and long polls among `in_flight`.
    pub(super) long_lived_count: u32,
    /// The replica that it reads from is not fresh.
    pub(super) is_lagging: bool,
    /// It lags, and an endpoint that does not is available. Set when the distribution is updated.
    pub(super) is_excluded_from_reads: bool,
    pub(super) health: Health,
    pub(super) stats: EndpointStats,
}

/// Statistics of the requests since an endpoint was added or restored.
#[derive(Debug, Default)]
pub(super) struct EndpointStats {
    pub(super) latency: Option<LatencyEwma>,
    pub(super) unanswered: UnansweredRequests,
    /// When the most recent request that got a fast response was sent.
    pub(super) last_fast_sent_at: Time,
    pub(super) last_attempt_failed: bool,
    /// Connection failures since the last response.
    pub(super) connect_failures: u8,
    /// Indexed by [`OutlierSignal`].
    pub(super) outlier_windows: [OutlierWindow; 3],
    /// Indexed by [`OutlierSignal`]. Under hashing, all invalid requests for one key reach one
    /// endpoint.
    pub(super) attribution: [FailureAttribution; 3],
}

impl<E> Endpoint<E> {
    pub(super) fn new(config: BalancerEndpoint<E>, generation: u64, health: Health) -> Self {
        Self {
            config,
            generation,
            tier: LocalityTier::Local,
            zone_index: 0,
            traffic_ratio: 0.0,
            in_flight: 0,
            long_lived_count: 0,
            is_lagging: false,
            is_excluded_from_reads: false,
            health,
            stats: EndpointStats::default(),
        }
    }

    pub(super) fn get_weight(&self) -> u32 {
        self.config.weight.max(1)
    }

    /// Whether it is expected to respond at all, even if slowly or with errors.
    pub(super) fn is_responsive(&self) -> bool {
        self.health.get_ejection_reason().is_none_or(EjectionReason::is_responsive)
    }

    /// Whether `other` would still have the lower cost after taking over half a request.
    ///
    /// An idle endpoint is never replaced. Weights therefore hold at low load, and no endpoint is
    /// starved of the requests that would correct a wrong estimate. An endpoint whose last attempt
    /// failed is never preferred, because it may be idle only because it fails fast.
    pub(super) fn is_costlier_than(&self, other: &Self, now: Time) -> bool {
        !other.stats.last_attempt_failed
            && other.estimate_cost(now, 0.5, self) * MIN_COST_FACTOR
                < self.estimate_cost(now, -0.5, other)
    }

    /// Load × latency ÷ traffic ratio. An endpoint without a latency sample uses that of `peer`.
    fn estimate_cost(&self, now: Time, extra_load: f32, peer: &Self) -> f32 {
        let unanswered = &self.stats.unanswered;
        let latency =
            self.stats.latency.or(peer.stats.latency).map_or(1.0, LatencyEwma::as_seconds);
        let short_count = self.in_flight.saturating_sub(self.long_lived_count);
        // A backlog counts as load even after its callers have cancelled.
        let load = short_count.max(unanswered.get_backlog().unwrap_or(0)) as f32 + extra_load;
        load * latency.max(unanswered.get_age_seconds(now).unwrap_or(0.0)) / self.traffic_ratio
    }
}
