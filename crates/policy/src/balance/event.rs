//! The events that a balancer reports.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Why an endpoint receives no regular traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum EjectionReason {
    /// Its failure ratio for reads is an outlier.
    FailedReads,
    /// Its failure ratio for writes is an outlier.
    FailedWrites,
    /// Its ratio of slow responses is an outlier.
    Slow,
    /// It, or its whole zone, has a backlog of unanswered requests.
    Unresponsive,
    /// Consecutive connection attempts failed.
    Unreachable,
    /// It fails its active health checks.
    FailedHealthChecks,
}

impl EjectionReason {
    /// The label value in metrics.
    pub fn label(self) -> &'static str {
        match self {
            Self::FailedReads => "failed_reads",
            Self::FailedWrites => "failed_writes",
            Self::Slow => "slow",
            Self::Unresponsive => "silent",
            Self::Unreachable => "unreachable",
            Self::FailedHealthChecks => "failed_checks",
        }
    }

    /// Whether such an endpoint still serves some requests, which the others must take over.
    pub(super) fn is_responsive(self) -> bool {
        matches!(self, Self::FailedReads | Self::FailedWrites | Self::Slow)
    }
}

impl fmt::Display for EjectionReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::FailedReads => "its read failure ratio is far above that of other endpoints",
            Self::FailedWrites => "its write failure ratio is far above that of other endpoints",
            Self::Slow => "its latency is far above that of other endpoints",
            Self::Unresponsive => "it or its zone has stopped responding",
            Self::Unreachable => "connections to it fail",
            Self::FailedHealthChecks => "it fails its health checks",
        })
    }
}

/// Which endpoints receive an upstream's traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RoutingMode {
    /// Only the preferred endpoints.
    Normal,
    /// Endpoints in other zones receive some or all of it.
    ZoneSpillover,
    /// Standby endpoints receive some or all of it.
    Standby,
    /// Unhealthy endpoints receive it, because there is no healthy one (fail open).
    AllUnhealthy,
}

/// A state change. Its `Display` text omits the endpoint's name, which only the caller knows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BalancerEvent<E> {
    /// The endpoint was added to the upstream.
    Added(E),
    /// The endpoint was removed from the upstream.
    Removed(E),
    /// The endpoint stopped receiving regular traffic.
    Ejected(E, EjectionReason),
    /// The endpoint receives traffic again, after an ejection for this reason.
    Restored(E, EjectionReason),
    /// The upstream entered this routing mode.
    ModeChanged(RoutingMode),
}

impl<E> BalancerEvent<E> {
    /// The affected endpoint, or `None` if the event applies to the whole upstream.
    pub fn endpoint(&self) -> Option<&E> {
        match self {
            Self::Added(endpoint)
            | Self::Removed(endpoint)
            | Self::Ejected(endpoint, _)
            | Self::Restored(endpoint, _) => Some(endpoint),
            Self::ModeChanged(_) => None,
        }
    }

    /// The event name in metrics. For an ejection it is the reason's label.
    pub fn label(&self) -> &'static str {
        match self {
            Self::Added(_) => "joined",
            Self::Removed(_) => "left",
            Self::Ejected(_, reason) => reason.label(),
            Self::Restored(..) => "returned",
            Self::ModeChanged(RoutingMode::Normal) => "normal",
            Self::ModeChanged(RoutingMode::ZoneSpillover) => "spilling",
            Self::ModeChanged(RoutingMode::Standby) => "standby",
            Self::ModeChanged(RoutingMode::AllUnhealthy) => "all_sick",
        }
    }
}

impl<E> fmt::Display for BalancerEvent<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ejected(_, reason) => return write!(f, "ejected: {reason}"),
            Self::Added(_) => "added to the upstream",
            Self::Removed(_) => "removed from the upstream",
            Self::Restored(_, EjectionReason::FailedHealthChecks) => {
                "returned: health checks no longer fail"
            }
            Self::Restored(..) => "returned: requests to it succeed again",
            Self::ModeChanged(RoutingMode::Normal) => {
                "all traffic is back on the preferred endpoints"
            }
            Self::ModeChanged(RoutingMode::ZoneSpillover) => {
                "spilling to other zones: the local zone is degraded"
            }
            Self::ModeChanged(RoutingMode::Standby) => {
                "using standby endpoints: the active ones cannot serve"
            }
            Self::ModeChanged(RoutingMode::AllUnhealthy) => {
                "using unhealthy endpoints: there is no healthy one"
            }
        })
    }
}
