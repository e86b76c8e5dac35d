//! The guard: the ordered protection stages of one service or dependency.

mod builder;
mod call_state;
mod metrics;
#[cfg(test)]
mod tests;
mod timeout;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use seawall_policy::Time;
use seawall_policy::request_class::RequestClass;
use seawall_policy::retry::{AttemptFailure, RetryBudget};
use seawall_store::admission::AdmissionController;
use seawall_store::clock;
use seawall_store::request_class::RequestClassifier;

pub use self::builder::{GuardBuilder, protect};
pub(crate) use self::call_state::{CallState, StagesRef};
use self::metrics::GuardMetrics;
pub(crate) use self::timeout::DeadlineFuture;
use crate::{Breaker, Call, Error, RateLimit};

/// Protects one service or dependency. Its clones and layers share its state.
///
/// ```text
/// rate limit → breaker → bulkhead → admission → the call ⟲ retry        all within the deadline
/// ```
///
/// The cheapest checks run first, and a retry keeps its permits. A call that is dropped at any
/// point releases all of its permits.
#[derive(Clone)]
pub struct Guard(pub(crate) Arc<GuardStages>);

pub(crate) struct GuardStages {
    rate_limit: Option<RateLimitStage>,
    /// `None` if no stage uses request classes.
    classifier: Option<Arc<RequestClassifier>>,
    breaker: Option<Breaker>,
    /// The bulkhead, followed by adaptive admission control.
    controllers: [Option<AdmissionController>; 2],
    timeout: Option<Duration>,
    retry_budget: RetryBudget,
    metrics: GuardMetrics,
}

#[derive(Clone, Debug)]
struct RateLimitStage {
    limit: RateLimit,
    scope: RateLimitScope,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum RateLimitScope {
    Global,
    PerCaller,
}

impl Guard {
    /// Starts a guard with no stages. [`protect`] starts with the default ones.
    pub fn builder(name: &str) -> GuardBuilder {
        GuardBuilder::new(name)
    }

    /// Runs `operation` once. Every `Err` counts as a failure of the dependency, so return a caller
    /// error, such as a missing row, inside `Ok`.
    ///
    /// # Errors
    ///
    /// A refusal, or the error of `operation`.
    pub async fn call<T, E>(
        &self,
        operation: impl Future<Output = Result<T, E>>,
    ) -> Result<T, Error<E>> {
        self.call_as(Call::new(), operation).await
    }

    /// Like [`call`](Self::call), with a priority, a caller or a shorter deadline.
    pub async fn call_as<T, E>(
        &self,
        call: Call<'_>,
        operation: impl Future<Output = Result<T, E>>,
    ) -> Result<T, Error<E>> {
        let mut call_state = CallState::new(&*self.0, &call);
        if let Some(pending) = call_state.try_admit(&call)? {
            Box::pin(call_state.wait_for_admission(pending)).await?;
        }
        let result =
            call_state.start_attempt(operation).await.ok_or_else(|| call_state.on_timeout())?;
        call_state.finish_attempt(result.is_err().then_some(AttemptFailure::NoResponse), false);
        result.map_err(Error::Failed)
    }

    /// Runs `operation`, and retries it after an error while the retry budget and the deadline
    /// allow. It must be idempotent.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")] async fn main() {
    /// let database = seawall_tower::protect("database").build();
    /// let mut results = [Err("reset"), Ok(7)].into_iter();
    /// let row = database.retry(|| std::future::ready(results.next().unwrap())).await;
    /// assert_eq!(row, Ok(7));
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// A refusal, or the error of the last attempt.
    pub async fn retry<T, E, F>(&self, operation: impl FnMut() -> F) -> Result<T, Error<E>>
    where
        F: Future<Output = Result<T, E>>,
    {
        self.retry_as(Call::new(), operation).await
    }

    /// Like [`retry`](Self::retry), with a priority, a caller or a shorter deadline.
    pub async fn retry_as<T, E, F>(
        &self,
        call: Call<'_>,
        mut operation: impl FnMut() -> F,
    ) -> Result<T, Error<E>>
    where
        F: Future<Output = Result<T, E>>,
    {
        let mut call_state = CallState::new(&*self.0, &call);
        if let Some(pending) = call_state.try_admit(&call)? {
            Box::pin(call_state.wait_for_admission(pending)).await?;
        }
        loop {
            let backoff = {
                let result = call_state
                    .start_attempt(operation())
                    .await
                    .ok_or_else(|| call_state.on_timeout())?;
                match call_state
                    .finish_attempt(result.is_err().then_some(AttemptFailure::NoResponse), true)
                {
                    Some(backoff) => backoff,
                    None => return result.map_err(Error::Failed),
                }
            };
            tokio::time::sleep(backoff).await;
        }
    }

    /// The number of calls that hold a permit. It is zero without a bulkhead or admission control.
    pub fn in_flight(&self) -> u32 {
        let controllers = self.0.controllers.iter().flatten();
        controllers.map(|controller| controller.get_status().in_flight).max().unwrap_or(0)
    }

    /// The number of calls that are queued for a permit.
    pub fn queued(&self) -> u32 {
        self.0.queued_count() as u32
    }
}

impl GuardStages {
    /// Returns the request class of `call`. `arrived_at` is zero if the clock has not been read.
    #[inline]
    fn classify_call(&self, call: &Call<'_>, caller_hash: u64, arrived_at: Time) -> RequestClass {
        let (Some(classifier), Some(target)) = (&self.classifier, call.target) else {
            return RequestClass::default();
        };
        let now = if arrived_at == Time::default() { clock::now() } else { arrived_at };
        classifier.classify(now, target, caller_hash)
    }

    fn queued_count(&self) -> usize {
        self.controllers.iter().flatten().map(|controller| controller.get_waiter_count()).sum()
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Guard").field(&self.0.metrics.name).finish()
    }
}
