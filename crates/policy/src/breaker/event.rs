//! The states of a circuit, and the events that report their changes.

use std::fmt;
use std::time::Duration;

use crate::request_class::RequestClass;

/// The state of a circuit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    /// All requests are admitted.
    Closed,
    /// Requests are rejected until the next recovery probe is due.
    Open,
    /// This ratio of requests is admitted, from 0 to 1.
    HalfOpen(f64),
}

impl State {
    /// The ratio of requests that are admitted, from 0 to 1.
    pub fn get_admitted_ratio(self) -> f64 {
        match self {
            Self::Closed => 1.0,
            Self::Open => 0.0,
            Self::HalfOpen(ratio) => ratio,
        }
    }
}

/// A state change of one request class's circuit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Event {
    /// The class whose circuit changed.
    pub class: RequestClass,
    /// The change.
    pub transition: Transition,
}

/// A change of [`State`], with its reason.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transition {
    /// Too many recent requests failed or were slow.
    Opened {
        /// The number of failures among the requests that were evaluated.
        failure_count: u64,
        /// The number of requests that were evaluated.
        request_count: u64,
        /// The delay before the first recovery probe.
        backoff: Duration,
    },
    /// A recovery step failed.
    Reopened {
        /// The number of failures in the step.
        failure_count: u64,
        /// The number of results in the step.
        request_count: u64,
        /// The delay before the next recovery probe.
        backoff: Duration,
    },
    /// A recovery step began.
    Stepped {
        /// The ratio of requests that are admitted, from 0 to 1.
        ratio: f64,
    },
    /// Requests succeed again.
    Closed,
    /// The circuit was removed while it was not closed, because its class has no requests.
    Expired,
}

impl Transition {
    /// The label value in metrics and events.
    pub fn label(&self) -> &'static str {
        match self {
            Self::Opened { .. } => "opened",
            Self::Reopened { .. } => "reopened",
            Self::Stepped { .. } => "stepped",
            Self::Closed | Self::Expired => "closed",
        }
    }

    /// Whether the circuit is open after this transition.
    pub fn is_opening(&self) -> bool {
        matches!(self, Self::Opened { .. } | Self::Reopened { .. })
    }
}

impl fmt::Display for Transition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Opened { failure_count, request_count, backoff } => write!(
                f,
                "opened for {backoff:?}: {failure_count} of the last {request_count} requests failed"
            ),
            Self::Reopened { failure_count, request_count, backoff } => write!(
                f,
                "reopened for {backoff:?}: {failure_count} of {request_count} recovery probes failed"
            ),
            Self::Stepped { ratio } => write!(f, "lets {:.0}% of requests through", ratio * 100.0),
            Self::Closed => write!(f, "closed: requests succeed again"),
            Self::Expired => write!(f, "closed: the request class is idle"),
        }
    }
}
