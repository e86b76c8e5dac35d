//! The state of one call as it passes through a guard's stages.

use std::time::Duration;

use seawall_policy::admission::{Backpressure, Caller, Permit, Request};
use seawall_policy::breaker::{self, CallResult, FailureCause};
use seawall_policy::request_class::RequestClass;
use seawall_policy::response_progress::BodyResult;
use seawall_policy::retry::{AttemptFailure, RetryContext};
use seawall_policy::{Outcome, Time, hash};
use seawall_store::admission::AdmissionPermit;
use seawall_store::clock;
use seawall_store::rate_limit::AcquireResult;
use tokio::time::sleep_until;

use super::{DeadlineFuture, GuardStages, RateLimitScope, RateLimitStage};
use crate::breaker::PermitState;
use crate::{Call, Guard, Refusal, Refused};

/// A handle to the stages: a borrow for a direct call, or an `Arc` for a layer's future, which must
/// be `'static`.
pub(crate) trait StagesRef {
    fn stages(&self) -> &GuardStages;
}

impl StagesRef for &GuardStages {
    fn stages(&self) -> &GuardStages {
        self
    }
}

impl StagesRef for Guard {
    fn stages(&self) -> &GuardStages {
        &self.0
    }
}

/// Invariant: it owns every permit of the call, and releases them on drop.
pub(crate) struct CallState<O: StagesRef> {
    pub(crate) stages_ref: O,
    breaker_permit: Option<PermitState>,
    backpressure: Option<Backpressure>,
    caller_hash: u64,
    permits: [Option<Permit>; 2],
    deadline: Time,
    /// Whether the caller's timeout set the deadline. Its expiry then counts as a cancellation,
    /// because it says nothing about the dependency's health.
    is_caller_deadline: bool,
    attempt_count: u32,
    /// When the call arrived. It is set only if a stage needs the time.
    arrived_at: Time,
}

/// The remaining admission steps of a call that could not be admitted immediately.
pub(crate) struct PendingAdmission {
    /// Set if the call is waiting for the rate limit, and so has not reached the circuit breaker.
    pending_token: Option<Box<AcquireResult>>,
    request: Request,
}

impl<O: StagesRef> CallState<O> {
    #[inline]
    pub(crate) fn new(stages_ref: O, call: &Call<'_>) -> Self {
        let stages = stages_ref.stages();
        let needs_clock = stages.timeout.or(call.timeout).is_some()
            || stages.controllers.iter().any(Option::is_some);
        let arrived_at = if needs_clock { clock::now() } else { Time::default() };
        let guard_deadline = stages.timeout.map_or(Time::NEVER, |timeout| arrived_at + timeout);
        let caller_deadline = call.timeout.map_or(Time::NEVER, |timeout| arrived_at + timeout);
        let deadline = guard_deadline.min(caller_deadline);
        let is_caller_deadline = caller_deadline < guard_deadline;
        Self {
            stages_ref,
            breaker_permit: None,
            backpressure: None,
            caller_hash: 0,
            permits: [None, None],
            deadline,
            is_caller_deadline,
            attempt_count: 0,
            arrived_at,
        }
    }

    /// Passes as many stages as possible without waiting or allocating.
    #[inline]
    pub(crate) fn try_admit(
        &mut self,
        call: &Call<'_>,
    ) -> Result<Option<PendingAdmission>, Refused> {
        let stages = self.stages_ref.stages();
        stages.metrics.publish_if_due(self.arrived_at, &stages.controllers);
        let caller_hash = if call.caller.is_empty() { 0 } else { hash::hash_key(&call.caller) };
        self.caller_hash = caller_hash;
        let request_class = stages.classify_call(call, caller_hash, self.arrived_at);
        let caller = if call.caller.is_empty() {
            Caller::default()
        } else {
            Caller::from_identity(caller_hash)
        };
        let request = Request { priority: call.priority, class: request_class, caller };
        let build_pending = |pending_token| PendingAdmission { pending_token, request };
        if let Some(RateLimitStage { limit, scope }) = &stages.rate_limit {
            let key = if *scope == RateLimitScope::PerCaller { &*call.caller } else { &[] };
            let pending_token =
                limit.try_acquire(key).map_err(|refused| stages.metrics.record_refusal(refused))?;
            if pending_token.is_some() {
                return Ok(Some(build_pending(pending_token)));
            }
        }
        self.acquire_breaker_permit(caller_hash, request_class)?;
        for (controller, permit) in
            self.stages_ref.stages().controllers.iter().zip(&mut self.permits)
        {
            let Some(controller) = controller else { continue };
            match controller.try_acquire(self.arrived_at, request) {
                Some(acquired) => *permit = acquired.detach(),
                None => return Ok(Some(build_pending(None))),
            }
        }
        Ok(None)
    }

    pub(crate) async fn wait_for_admission(
        &mut self,
        pending: PendingAdmission,
    ) -> Result<(), Refused> {
        let result = self.acquire_remaining_permits(pending).await;
        if result.is_err() {
            self.release_permits(Outcome::Ignored);
        }
        result
    }

    async fn acquire_remaining_permits(
        &mut self,
        pending: PendingAdmission,
    ) -> Result<(), Refused> {
        if let Some(pending_token) = pending.pending_token
            && let Some(RateLimitStage { limit, .. }) = &self.stages_ref.stages().rate_limit
        {
            let result =
                DeadlineFuture::new(self.deadline, limit.wait_for_token(*pending_token)).await;
            let result = result.unwrap_or(Err(Refused::new(Refusal::RateLimited, None)));
            result.map_err(|refused| self.stages_ref.stages().metrics.record_refusal(refused))?;
            self.acquire_breaker_permit(self.caller_hash, pending.request.class)?;
        }
        let stages = self.stages_ref.stages();
        let mut now = clock::now();
        for (index, reason) in [Refusal::RouteFull, Refusal::Overloaded].into_iter().enumerate() {
            if let Some(controller) = &stages.controllers[index]
                && self.permits[index].is_none()
            {
                let acquired = controller
                    .acquire(&mut now, pending.request, self.deadline, sleep_until)
                    .await
                    .map_err(|error| stages.metrics.record_acquire_error(reason, error))?;
                self.permits[index] = acquired.detach();
            }
        }
        Ok(())
    }

    #[inline]
    fn acquire_breaker_permit(
        &mut self,
        caller_hash: u64,
        request_class: RequestClass,
    ) -> Result<(), Refused> {
        let stages = self.stages_ref.stages();
        if let Some(breaker) = &stages.breaker {
            let result =
                breaker.acquire_permit(breaker::Request { class: request_class, caller_hash });
            self.breaker_permit =
                Some(result.map_err(|refused| stages.metrics.record_refusal(refused))?);
        }
        Ok(())
    }

    /// Starts an attempt. The caller must then call `on_timeout` or `finish_attempt`.
    #[inline]
    pub(crate) fn start_attempt<F>(&mut self, operation: F) -> DeadlineFuture<F> {
        if self.attempt_count == 0 {
            self.stages_ref.stages().retry_budget.deposit();
        }
        self.attempt_count += 1;
        DeadlineFuture::new(self.deadline, operation)
    }

    /// Records the backpressure of the latest attempt, which replaces that of the previous one.
    #[inline]
    pub(crate) fn set_backpressure(&mut self, backpressure: Option<Backpressure>) {
        self.backpressure = backpressure;
    }

    pub(crate) fn get_caller_hash(&self) -> u64 {
        self.caller_hash
    }

    /// Moves the permits to a state that can outlive the call's future.
    #[inline]
    pub(crate) fn detach(&mut self, guard: Guard) -> CallState<Guard> {
        CallState {
            stages_ref: guard,
            breaker_permit: self.breaker_permit.take(),
            backpressure: None,
            caller_hash: self.caller_hash,
            permits: std::mem::take(&mut self.permits),
            deadline: self.deadline,
            is_caller_deadline: self.is_caller_deadline,
            attempt_count: self.attempt_count,
            arrived_at: self.arrived_at,
        }
    }

    pub(crate) fn update_permits(&mut self, update: impl Fn(&mut AdmissionPermit<'_>)) {
        let controllers = &self.stages_ref.stages().controllers;
        for (controller, permit) in controllers.iter().zip(&mut self.permits) {
            if let Some(controller) = controller {
                controller.update_permit(permit, &update);
            }
        }
    }

    /// Reports a success at once if the call is a recovery probe. A half-open circuit cannot wait
    /// for a stream that may never end.
    pub(crate) fn finish_recovery_probe(&mut self) {
        if self.breaker_permit.as_ref().is_some_and(PermitState::is_recovery_probe) {
            self.release_breaker_permit(Outcome::Success);
        }
    }

    /// Completes the call at the end of its response body.
    #[inline]
    pub(crate) fn finish_response(&mut self, result: BodyResult) {
        let metrics = &self.stages_ref.stages().metrics;
        match result.outcome {
            Outcome::Success => metrics.served.increment(1),
            Outcome::Failure | Outcome::Timeout => metrics.failed.increment(1),
            Outcome::Abandoned | Outcome::Ignored => {}
        }
        self.backpressure = result.backpressure;
        self.release_breaker_permit(result.outcome);
        self.release_permits(result.admission_outcome);
    }

    pub(crate) fn on_timeout(&mut self) -> Refused {
        self.release_permits(if self.is_caller_deadline {
            Outcome::Abandoned
        } else {
            Outcome::Timeout
        });
        self.stages_ref.stages().metrics.record_refusal(Refused::new(Refusal::Timeout, None))
    }

    /// Completes the call, or returns the backoff before its next attempt.
    #[inline]
    pub(crate) fn finish_attempt(
        &mut self,
        failure: Option<AttemptFailure>,
        is_retryable: bool,
    ) -> Option<Duration> {
        let metrics = &self.stages_ref.stages().metrics;
        let Some(failure) = failure else {
            metrics.served.increment(1);
            self.release_permits(Outcome::Success);
            return None;
        };
        let backoff = if is_retryable { self.decide_retry(failure) } else { None };
        if backoff.is_some() {
            metrics.retried.increment(1);
            self.backpressure = None;
        } else {
            metrics.failed.increment(1);
            self.release_permits(Outcome::Failure);
        }
        backoff
    }

    fn decide_retry(&self, failure: AttemptFailure) -> Option<Duration> {
        let stages = self.stages_ref.stages();
        let context = RetryContext {
            failure,
            is_idempotent: true,
            is_replayable: true,
            attempt_count: self.attempt_count,
            // A pool or load balancer below the guard may select another endpoint.
            has_untried_endpoint: true,
            is_overloaded: stages.queued_count() > 0,
            remaining_time: self.deadline - clock::now(),
        };
        stages.retry_budget.try_retry(&mut fastrand::Rng::new(), context).ok()
    }

    #[inline]
    fn release_permits(&mut self, outcome: Outcome) {
        let stages = self.stages_ref.stages();
        let mut now = None;
        for (controller, permit) in stages.controllers.iter().zip(&mut self.permits).rev() {
            if let Some(permit) = permit.take()
                && let Some(controller) = controller
            {
                let mut permit = controller.attach_permit(permit);
                permit.mark_backpressure(self.backpressure);
                permit.finish(*now.get_or_insert_with(clock::now), outcome);
            }
        }
        self.release_breaker_permit(outcome);
    }

    #[inline]
    fn release_breaker_permit(&mut self, outcome: Outcome) {
        if let Some(breaker_permit) = self.breaker_permit.take()
            && let Some(breaker) = &self.stages_ref.stages().breaker
        {
            let failure_cause = self.backpressure.map(|_| FailureCause::Backpressure);
            let result = CallResult { failure_cause, ..outcome.into() };
            breaker.finish_call(breaker_permit, result);
        }
    }
}

impl<O: StagesRef> Drop for CallState<O> {
    fn drop(&mut self) {
        self.release_permits(if self.attempt_count == 0 {
            Outcome::Ignored
        } else {
            Outcome::Abandoned
        });
    }
}
