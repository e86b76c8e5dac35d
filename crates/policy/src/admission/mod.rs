//! Admission control: how many requests an upstream has in flight, and which ones wait.
//!
//! No request is delayed or rejected without evidence that it competes for a congested resource.
//! A [`Controller`] keeps two decisions apart. *Limits* keep the upstream's own queue short, and
//! only delay requests. The *wait queue* decides when waiting is pointless, and only it rejects.
//! So a limit that is wrong for a moment costs a delay, and not an error.
//!
//! | Limit | Applies to | Module |
//! |---|---|---|
//! | Standby | A request class that is on time | `standby` |
//! | Adaptive | The classes that are late together | `group`, `adaptive_limit` |
//! | Collapse | The classes with no baseline, while every request is lost | `limits::collapse` |
//! | Isolation | A class that hangs while others are on time | `isolation` |
//! | Subordinate | The requests of callers that cost far more than the others | `subordinate_limit` |
//! | Backpressure | The classes that the upstream rejects above some concurrency | `backpressure` |
//!
//! `callers` ranks the senders of the requests that wait, and `backlog` holds those requests.

mod adaptive_limit;
mod backlog;
mod backpressure;
mod baseline;
mod bypass;
mod callers;
mod class_state;
mod class_table;
mod controller;
mod group;
mod in_flight;
mod isolation;
mod latency_history;
mod latency_stats;
mod limits;
mod permit;
mod probe;
mod retry_after;
mod samples;
mod shedding_events;
mod snapshot;
mod standby;
mod stream_timing;
mod subordinate_limit;
mod window;

use std::fmt;
use std::num::NonZeroU32;
use std::time::Duration;

pub use backlog::Ticket;
pub use backpressure::Backpressure;
pub use callers::{Caller, Standing};
pub use controller::{Controller, Decision};
pub use permit::Permit;
pub use shedding_events::SheddingEvent;
pub use snapshot::Snapshot;

use crate::request_class::RequestClass;

/// The order in which queued requests are admitted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Priority {
    /// Admitted before all other requests.
    Critical,
    /// Admitted when no critical request is queued.
    #[default]
    Normal,
    /// Admitted only when no other request is queued.
    Low,
}

impl Priority {
    /// The name in metrics and logs.
    pub fn label(self) -> &'static str {
        match self {
            Self::Critical => "critical",
            Self::Normal => "normal",
            Self::Low => "low",
        }
    }
}

/// The properties of a request that admission depends on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Request {
    /// The request's priority.
    pub priority: Priority,
    /// The request's class.
    pub class: RequestClass,
    /// The request's sender.
    pub caller: Caller,
}

/// The source of the concurrency limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Concurrency {
    /// Limits are derived from the measured latency.
    #[default]
    Adaptive,
    /// At most this many requests are in flight, idle streams included.
    Fixed(NonZeroU32),
}

/// The configuration of a [`Controller`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Options {
    /// The source of the concurrency limit.
    pub concurrency: Concurrency,
    /// Admit every request immediately, and mark those that would have been shed.
    pub observe: bool,
}

/// The reason why a request was shed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShedReason {
    /// Its queue is at capacity.
    QueueFull,
    /// No permit became available within the queue timeout.
    QueueTimeout,
}

impl fmt::Display for ShedReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::QueueFull => "the service is at its limit and the queue is full",
            Self::QueueTimeout => "the service is at its limit and a queued request timed out",
        })
    }
}

/// Why a request was shed, and when its caller should try again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rejection {
    /// The state of the request's queue.
    pub reason: ShedReason,
    /// The caller's standing, which tells why this request was shed and not another.
    pub standing: Standing,
    /// In whole seconds. It rises with the overload, and has jitter.
    pub retry_after: Duration,
}

/// The current state of a [`Controller`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    /// The limit on the congested request classes or, if there are none, the sum of the standby
    /// limits. `None` while no class has a baseline.
    pub limit: Option<u32>,
    /// The number of requests that hold a permit.
    pub in_flight: u32,
    /// The number of requests that wait for a permit.
    pub queued: u32,
    /// The upstream's mean latency without a queue. A fixed limit does not estimate it.
    pub baseline_latency: Option<Duration>,
    /// The mean latency of recent responses.
    pub latency: Option<Duration>,
}
