//! The request, permit and result of one call through a circuit breaker.

use std::time::Duration;

use crate::Outcome;
use crate::request_class::RequestClass;

/// The properties of a request that select its circuit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Request {
    /// The request class.
    pub class: RequestClass,
    /// The hash of the caller key, or 0 for an anonymous caller.
    pub caller_hash: u64,
}

/// A permit to send one request. Pass it to [`super::Breaker::record_result`].
#[derive(Debug)]
#[must_use]
pub struct BreakerPermit {
    pub(super) request: Request,
    /// The breaker's epoch when the request was admitted.
    pub(super) epoch: u64,
    /// Whether a recovery step is evaluated on this request.
    pub(super) is_sample: bool,
    pub(super) is_recovery_probe: bool,
}

impl BreakerPermit {
    /// Creates a permit without access to the breaker, for a caller that has cached the result of
    /// [`Breaker::get_closed_epoch`](super::Breaker::get_closed_epoch) as `epoch`.
    #[inline]
    pub fn new_closed(request: Request, epoch: u64) -> Self {
        Self { request, epoch, is_sample: false, is_recovery_probe: false }
    }

    /// Whether the request's circuit was not closed, and so is waiting for its result.
    #[inline]
    pub fn is_recovery_probe(&self) -> bool {
        self.is_recovery_probe
    }

    /// The request that was admitted.
    #[inline]
    pub fn get_request(&self) -> Request {
        self.request
    }
}

/// A cause of failure that the breaker handles differently from a server error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureCause {
    /// The upstream shed the request: 503, 429 or gRPC `RESOURCE_EXHAUSTED`.
    Backpressure,
    /// No connection was established, so the request used no upstream resources.
    ConnectionRefused,
}

/// The result of a request's last attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallResult {
    /// A rejection by a later stage is [`Outcome::Ignored`], so overload does not open the breaker.
    pub outcome: Outcome,
    /// It has an effect only if `outcome` is [`Outcome::Failure`].
    pub failure_cause: Option<FailureCause>,
    /// The upstream's latency, without time in the admission queue.
    pub latency: Duration,
}

impl From<Outcome> for CallResult {
    fn from(outcome: Outcome) -> Self {
        Self { outcome, failure_cause: None, latency: Duration::ZERO }
    }
}
