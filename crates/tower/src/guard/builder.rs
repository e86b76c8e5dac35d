//! The builder of a [`Guard`].

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use seawall_policy::admission::{Concurrency, Options};
use seawall_policy::retry::{self, RetryBudget};
use seawall_store::admission::AdmissionController;
use seawall_store::request_class::RequestClassifier;

use super::{Guard, GuardMetrics, GuardStages, RateLimitScope, RateLimitStage};
use crate::{Breaker, RateLimit};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// Starts a [`Guard`] with the gateway's defaults: a circuit breaker, adaptive admission control
/// and a deadline of 60 s. `name` labels its metrics and events.
pub fn protect(name: &str) -> GuardBuilder {
    Guard::builder(name).breaker(Breaker::new(name)).admission().deadline(DEFAULT_TIMEOUT)
}

/// Configures the stages of a [`Guard`]. The order of the method calls does not matter.
#[derive(Clone, Debug)]
#[must_use]
pub struct GuardBuilder {
    name: String,
    rate_limit: Option<RateLimitStage>,
    breaker: Option<Breaker>,
    bulkhead: Option<Concurrency>,
    admission: Option<Concurrency>,
    timeout: Option<Duration>,
    retry: retry::RetryOptions,
}

impl GuardBuilder {
    pub(super) fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            rate_limit: None,
            breaker: None,
            bulkhead: None,
            admission: None,
            timeout: None,
            retry: retry::RetryOptions::default(),
        }
    }

    /// Counts all calls in one bucket. A guard has one rate limit, so this replaces any previous
    /// one.
    pub fn rate_limit(self, limit: RateLimit) -> Self {
        Self { rate_limit: Some(RateLimitStage { limit, scope: RateLimitScope::Global }), ..self }
    }

    /// Uses one bucket per [caller](crate::Call::caller). Anonymous calls share a bucket.
    pub fn rate_limit_per_caller(self, limit: RateLimit) -> Self {
        Self {
            rate_limit: Some(RateLimitStage { limit, scope: RateLimitScope::PerCaller }),
            ..self
        }
    }

    /// Refuses calls while `breaker` is open.
    pub fn breaker(self, breaker: Breaker) -> Self {
        Self { breaker: Some(breaker), ..self }
    }

    /// Limits concurrent calls to `max_concurrency`, or to 1 if that is zero. Excess calls are
    /// queued briefly.
    pub fn bulkhead(mut self, max_concurrency: u32) -> Self {
        let limit = NonZeroU32::new(max_concurrency).unwrap_or(NonZeroU32::MIN);
        self.bulkhead = Some(Concurrency::Fixed(limit));
        self
    }

    /// Adapts the concurrency limit to the observed latency, and sheds excess calls by priority.
    pub fn admission(mut self) -> Self {
        self.admission = Some(Concurrency::Adaptive);
        self
    }

    /// Cancels a call after `timeout`, which includes queueing and retries.
    pub fn deadline(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Configures retries, for the calls that use them. `max_attempts` is the limit per call, and
    /// `ratio`, from 0 to 1, is the retry budget that each call adds. The defaults are 3 and 0.1.
    pub fn retry_budget(self, max_attempts: u32, ratio: f64) -> Self {
        let retry = retry::RetryOptions { max_attempts, budget_ratio: ratio, ..self.retry };
        Self { retry, ..self }
    }

    /// Builds the guard. Install the metrics recorder first, because the counters are registered
    /// here.
    pub fn build(self) -> Guard {
        let Self { name, rate_limit, breaker, bulkhead, admission, timeout, retry } = self;
        let build_controller = |concurrency| {
            let controller = AdmissionController::default();
            controller.configure(Options { concurrency, observe: false });
            controller
        };
        let has_controller = bulkhead.is_some() || admission.is_some();
        let classifier = match &breaker {
            Some(breaker) => Some(breaker.get_classifier().clone()),
            None => has_controller.then(|| Arc::new(RequestClassifier::new(&name))),
        };
        Guard(Arc::new(GuardStages {
            classifier,
            rate_limit,
            breaker,
            controllers: [bulkhead.map(build_controller), admission.map(build_controller)],
            timeout,
            retry_budget: RetryBudget::new(retry),
            metrics: GuardMetrics::new(name),
        }))
    }
}
