//! A thread-safe circuit breaker, with a lock-free fast path while it is closed.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use fastrand::Rng;
use parking_lot::Mutex;
use seawall_policy::breaker::{self as policy, BreakerPermit, CallResult, Event, Options, Request};
use seawall_policy::request_class::RequestClass;
use seawall_policy::{Outcome, Time};
use seawall_store::clock;
use seawall_store::request_class::RequestClassifier;

use crate::success_batches::SuccessBatches;
use crate::{Refusal, Refused};

/// The value of `closed_epoch` while any circuit is not closed.
const NOT_CLOSED: u64 = u64::MAX;

/// A circuit breaker. It refuses calls to a failing dependency, then admits recovery probes
/// (half-open) and ramps traffic up in steps. Clones share their state.
///
/// A [`Guard`](crate::Guard) drives it automatically. It can also be used directly, including from
/// synchronous code:
///
/// ```
/// let breaker = seawall_tower::Breaker::new("disk");
/// let permit = breaker.admit()?;
/// match std::fs::metadata(".") {
///     Ok(_) => permit.succeed(),
///     Err(_) => permit.fail(),
/// }
/// # Ok::<(), seawall_tower::Refused>(())
/// ```
#[derive(Clone, Debug)]
pub struct Breaker(Arc<BreakerInner>);

#[derive(Debug)]
struct BreakerInner {
    name: Arc<str>,
    state_machine: Mutex<StateMachine>,
    /// The policy's epoch while every circuit is closed, or `NOT_CLOSED`. It is written only under
    /// the lock.
    closed_epoch: AtomicU64,
    /// The successes of anonymous callers while every circuit is closed.
    success_batches: SuccessBatches,
    /// The request classes of the guards that use this breaker.
    classifier: Arc<RequestClassifier>,
}

#[derive(Debug)]
struct StateMachine {
    policy: policy::Breaker,
    rng: Rng,
}

/// The state of one admitted call. A closed breaker admits every call, so the state machine is not
/// consulted until the outcome is known.
pub(crate) type PermitState = BreakerPermit;

impl Breaker {
    /// Opens when calls stop succeeding: more than half of at least 200 calls in a minute have
    /// failed, or 10 consecutive calls over 10 s. A partial failure does not open it.
    pub fn new(name: &str) -> Self {
        Self::with_options(name, Options::default())
    }

    /// Opens when more than `failure_ratio`, from 0 to 1, of at least `min_calls` in a minute fail,
    /// even though the others succeed.
    pub fn with_threshold(name: &str, failure_ratio: f64, min_calls: u32) -> Self {
        let options = Options {
            failure_ratio: Some(failure_ratio),
            min_requests: min_calls,
            ..Options::default()
        };
        Self::with_options(name, options)
    }

    fn with_options(name: &str, options: Options) -> Self {
        let state_machine = StateMachine { policy: policy::Breaker::new(options), rng: Rng::new() };
        Self(Arc::new(BreakerInner {
            name: name.into(),
            state_machine: Mutex::new(state_machine),
            closed_epoch: 0.into(),
            success_batches: SuccessBatches::new(),
            classifier: Arc::new(RequestClassifier::new(name)),
        }))
    }

    /// Whether the breaker is closed, and therefore admits every call.
    pub fn is_closed(&self) -> bool {
        self.0.closed_epoch.load(Relaxed) != NOT_CLOSED
    }

    /// Requests a permit for one call.
    ///
    /// # Errors
    ///
    /// [`Refusal::BreakerOpen`], with the retry delay.
    #[inline]
    pub fn admit(&self) -> Result<Pass<'_>, Refused> {
        Ok(Pass { breaker: self, permit_state: Some(self.acquire_permit(Request::default())?) })
    }

    pub(crate) fn get_classifier(&self) -> &Arc<RequestClassifier> {
        &self.0.classifier
    }

    #[inline]
    pub(crate) fn acquire_permit(&self, request: Request) -> Result<PermitState, Refused> {
        match self.0.closed_epoch.load(Relaxed) {
            NOT_CLOSED => self.acquire_permit_locked(request),
            epoch => Ok(BreakerPermit::new_closed(request, epoch)),
        }
    }

    fn acquire_permit_locked(&self, request: Request) -> Result<PermitState, Refused> {
        self.update_state(|state, now| state.policy.try_acquire(now, &mut state.rng, request))
            .map_err(|retry_after| Refused::new(Refusal::BreakerOpen, Some(retry_after)))
    }

    #[inline]
    pub(crate) fn finish_call(&self, permit: PermitState, result: CallResult) {
        let request = permit.get_request();
        let is_handled = self.is_closed()
            && match result.outcome {
                Outcome::Ignored | Outcome::Abandoned => true,
                Outcome::Success => {
                    request.caller_hash == 0 && self.0.success_batches.try_add(request.class)
                }
                Outcome::Failure | Outcome::Timeout => false,
            };
        if !is_handled {
            self.record_result(permit, result);
        }
    }

    fn record_result(&self, permit: BreakerPermit, result: CallResult) {
        let batches = &self.0.success_batches;
        self.update_state(|state, now| {
            if result.outcome != Outcome::Success {
                state.record_batches(now, batches.drain_batches());
            } else if permit.get_request().caller_hash == 0 {
                state.record_batches(now, batches.assign_slot(permit.get_request().class));
            }
            state.policy.record_result(now, permit, result);
        });
    }

    /// Runs `update` under the lock, and emits metrics and events for any state transition after
    /// the lock is released.
    fn update_state<T>(&self, update: impl FnOnce(&mut StateMachine, Time) -> T) -> T {
        let BreakerInner { name, closed_epoch, classifier, .. } = &*self.0;
        let now = clock::now();
        let mut state = self.0.state_machine.lock();
        let result = update(&mut state, now);
        state.policy.remove_idle_circuits(now);
        let events: Vec<_> = state.policy.drain_events().collect();
        if !events.is_empty() {
            closed_epoch.store(state.policy.get_closed_epoch().unwrap_or(NOT_CLOSED), Relaxed);
        }
        drop(state);
        for Event { class, transition } in events {
            let labels = [("breaker", name.to_string()), ("change", transition.label().into())];
            metrics::counter!("seawall_breaker_changes_total", &labels).increment(1);
            let class = (class != RequestClass::default()).then(|| classifier.format_class(class));
            if transition.is_opening() {
                tracing::warn!(breaker = &**name, class, "{transition}");
            } else {
                tracing::info!(breaker = &**name, class, "{transition}");
            }
        }
        result
    }
}

impl StateMachine {
    /// Discards `batches` if a circuit is open: they raced with its opening, and are not probes.
    fn record_batches(
        &mut self,
        now: Time,
        batches: impl IntoIterator<Item = (RequestClass, u32)>,
    ) {
        for (class, count) in batches {
            if let Some(epoch) = self.policy.get_closed_epoch() {
                let permit = BreakerPermit::new_closed(Request { class, caller_hash: 0 }, epoch);
                self.policy.record_successes(now, permit, count.into());
            }
        }
    }
}

/// A [`Breaker`] permit for one call. Dropping it records neither a success nor a failure.
#[derive(Debug)]
#[must_use]
pub struct Pass<'a> {
    breaker: &'a Breaker,
    permit_state: Option<PermitState>,
}

impl Pass<'_> {
    /// Records that the call succeeded.
    #[inline]
    pub fn succeed(mut self) {
        self.complete(Outcome::Success);
    }

    /// Records that the call failed for a reason other than a caller error.
    #[inline]
    pub fn fail(mut self) {
        self.complete(Outcome::Failure);
    }

    #[inline]
    fn complete(&mut self, outcome: Outcome) {
        if let Some(permit_state) = self.permit_state.take() {
            self.breaker.finish_call(permit_state, outcome.into());
        }
    }
}

impl Drop for Pass<'_> {
    #[inline]
    fn drop(&mut self) {
        self.complete(Outcome::Ignored);
    }
}
