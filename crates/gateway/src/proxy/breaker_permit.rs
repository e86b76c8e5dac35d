//! The circuit breaker stage.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use seawall_policy::breaker::{self, Breaker, CallResult, FailureCause};
use seawall_policy::request_class::RequestClass;
use seawall_policy::response_progress::BodyResult;
use seawall_policy::{Outcome, Time};

use super::RequestContext;
use crate::runtime_config::{Backend, BackendBreaker};
use crate::util::clock;
use seawall_policy::refusal::Refusal;

/// Circuit breaker permit for one upstream request. `Drop` reports an unfinished request, so a
/// half-open breaker never waits for a recovery probe that was cancelled.
pub(super) struct BreakerPermit<'a> {
    /// `None` if the backend has no breaker, or after `finish`.
    held: Option<HeldPermit<'a>>,
    /// When the request was fully sent to the upstream.
    sent_at: Option<Time>,
    failure_cause: Option<FailureCause>,
}

struct HeldPermit<'a> {
    breaker: &'a Arc<Mutex<Breaker>>,
    permit: breaker::BreakerPermit,
}

impl<'a> BreakerPermit<'a> {
    pub(super) fn try_acquire(
        context: &mut RequestContext,
        backend: &'a Backend,
        class: RequestClass,
    ) -> Result<Self, Refusal> {
        let Some(BackendBreaker { state: breaker, .. }) = &backend.breaker else {
            return Ok(Self { held: None, sent_at: None, failure_cause: None });
        };
        let admitted = breaker.lock().try_acquire(
            context.now,
            &mut context.worker_context.rng.borrow_mut(),
            breaker::Request { class, caller_hash: context.caller_hash },
        );
        match admitted {
            Ok(permit) => Ok(Self {
                held: Some(HeldPermit { breaker, permit }),
                sent_at: None,
                failure_cause: None,
            }),
            Err(retry_after) => {
                context.set_retry_after(retry_after);
                Err(Refusal::BreakerOpen)
            }
        }
    }

    pub(super) fn set_sent_at(&mut self, sent_at: Option<Time>) {
        self.sent_at = sent_at;
    }

    /// Sets the cause that `finish` reports with a failure. Call it after every attempt, so that a
    /// retry replaces the cause of the previous attempt.
    pub(super) fn set_failure_cause(&mut self, failure_cause: Option<FailureCause>) {
        self.failure_cause = failure_cause;
    }

    fn measure_latency(&self, now: Time) -> Duration {
        self.sent_at.map_or(Duration::ZERO, |sent_at| now - sent_at)
    }

    /// Extracts the permit for the body of a response whose head arrived at `now`.
    pub(super) fn detach(&mut self, now: Time) -> Option<DetachedBreakerPermit> {
        let HeldPermit { breaker, permit } = self.held.take()?;
        Some(DetachedBreakerPermit {
            breaker: breaker.clone(),
            permit,
            head_latency: self.measure_latency(now),
        })
    }

    pub(super) fn finish(&mut self, now: Time, outcome: Outcome) {
        if let Some(HeldPermit { breaker, permit }) = self.held.take() {
            let latency = self.measure_latency(now);
            let result = CallResult { outcome, failure_cause: self.failure_cause, latency };
            breaker.lock().record_result(now, permit, result);
        }
    }
}

impl Drop for BreakerPermit<'_> {
    fn drop(&mut self) {
        if self.held.is_some() {
            self.finish(
                clock::now(),
                self.sent_at.map_or(Outcome::Ignored, |_| Outcome::Abandoned),
            );
        }
    }
}

/// The circuit breaker permit of a response whose body is still arriving.
pub(super) struct DetachedBreakerPermit {
    breaker: Arc<Mutex<Breaker>>,
    permit: breaker::BreakerPermit,
    head_latency: Duration,
}

impl DetachedBreakerPermit {
    pub(super) fn is_recovery_probe(&self) -> bool {
        self.permit.is_recovery_probe()
    }

    /// `upstream_delay` is the latency that the body has added to that of the head.
    pub(super) fn finish(self, now: Time, result: BodyResult, upstream_delay: Duration) {
        let result = CallResult {
            outcome: result.outcome,
            failure_cause: result.backpressure.map(|_| FailureCause::Backpressure),
            latency: self.head_latency + upstream_delay,
        };
        self.breaker.lock().record_result(now, self.permit, result);
    }
}
