//! What a request holds from its response head to the end of its body.

use std::sync::Arc;
use std::time::Duration;

use seawall_policy::Time;
use seawall_policy::admission::Permit;
use seawall_policy::balance::InFlightAttempt;
use seawall_policy::response_progress::BodyResult;

use super::breaker_permit::DetachedBreakerPermit;
use super::route::ProxyRoute;
use crate::upstream::{AdmissionPermit, Endpoint, Upstream};

/// The permits and the endpoint load of a request whose response body is still arriving.
///
/// Invariant: its owner calls [`Self::finish`], at the latest in its own `Drop`.
pub(super) struct ResponsePermits {
    pub(super) route: ProxyRoute,
    pub(super) upstream: Arc<Upstream>,
    pub(super) route_permit: Option<Permit>,
    pub(super) upstream_permit: Option<Permit>,
    pub(super) breaker_permit: Option<DetachedBreakerPermit>,
    pub(super) attempt: Option<InFlightAttempt<Endpoint>>,
}

impl ResponsePermits {
    fn update_admission_permits(&mut self, update: impl Fn(&mut AdmissionPermit<'_>)) {
        self.upstream.state.admission.update_permit(&mut self.upstream_permit, &update);
        if let Some(bulkhead) = &self.route.get_action().bulkhead {
            bulkhead.controller.update_permit(&mut self.route_permit, &update);
        }
    }

    /// Ends the endpoint's latency sample at `head_at`.
    pub(super) fn record_head(&mut self, head_at: Time) {
        if let Some(attempt) = &mut self.attempt {
            self.upstream.state.balancer.lock().record_response_head(head_at, attempt);
        }
    }

    pub(super) fn record_chunk(&mut self, now: Time) {
        self.update_admission_permits(|permit| permit.record_chunk(now));
    }

    pub(super) fn mark_pending_body(&mut self) {
        self.update_admission_permits(|permit| permit.mark_pending_body());
    }

    pub(super) fn pause(&mut self, now: Time) {
        self.update_admission_permits(|permit| permit.pause(now));
    }

    /// Takes the balancer's lock only the first time.
    pub(super) fn mark_long_lived(&mut self) {
        if let Some(attempt) = &mut self.attempt
            && !attempt.is_marked_long_lived()
        {
            self.upstream.state.balancer.lock().mark_long_lived(attempt);
        }
    }

    /// Reports a recovery probe as a success once its stream is established. A half-open breaker
    /// cannot wait for a response that may never end.
    pub(super) fn finish_recovery_probe(&mut self, now: Time) {
        if let Some(permit) = self.breaker_permit.take_if(|permit| permit.is_recovery_probe()) {
            permit.finish(now, BodyResult::SUCCESS, Duration::ZERO);
        }
    }

    /// `upstream_delay` is the latency that the body has added to that of the head.
    pub(super) fn finish(&mut self, now: Time, result: BodyResult, upstream_delay: Duration) {
        if let Some(attempt) = self.attempt.take() {
            self.upstream.state.balancer.lock().finish_attempt(now, attempt, result.outcome);
        }
        self.update_admission_permits(|permit| {
            permit.mark_backpressure(result.backpressure);
            permit.finish(now, result.admission_outcome);
        });
        if let Some(permit) = self.breaker_permit.take() {
            permit.finish(now, result, upstream_delay);
        }
    }
}
