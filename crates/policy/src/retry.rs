//! The retry policy: whether to retry a request, and after which backoff.
//!
//! Retries hide the loss of one endpoint, but multiply the load on an upstream that is failing as a
//! whole. They are therefore limited by a [`RetryBudget`] that only first attempts refill.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use fastrand::Rng;

/// The cost of one retry. Balances are in millionths of a retry, so that deposits are integers.
const RETRY_COST: u64 = 1_000_000;
/// The balance holds the deposits of at most this many requests, so that a long healthy period
/// cannot fund a retry storm.
const MAX_DEPOSIT_COUNT: u64 = 1000;
/// Additional attempts for a request that was never sent: enough to skip an unreachable zone.
const EXTRA_UNSENT_ATTEMPTS: u32 = 5;
/// The maximum backoff, as a multiple of the first.
const MAX_BACKOFF_FACTOR: u32 = 8;

/// The retry settings of one upstream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RetryOptions {
    /// The maximum attempts per request, including the first. 1 disables retries.
    pub max_attempts: u32,
    /// The retries that each request adds to the budget, from 0 to 1.
    pub budget_ratio: f64,
    /// The initial balance, in retries. The default covers the failures that eject an endpoint.
    pub reserve: u32,
    /// The maximum backoff before the first retry. It doubles for each later retry.
    pub backoff: Duration,
}

impl Default for RetryOptions {
    fn default() -> Self {
        Self { max_attempts: 3, budget_ratio: 0.1, reserve: 20, backoff: Duration::from_millis(10) }
    }
}

/// How an attempt failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttemptFailure {
    /// Provably, no byte of the request reached the endpoint.
    NotSent,
    /// The connection broke or timed out, and the request may have executed.
    NoResponse,
    /// The endpoint responded with this status.
    Status(u16),
}

/// The inputs of the retry decision for a request whose attempt has just failed.
#[derive(Clone, Copy, Debug)]
pub struct RetryContext {
    /// How the attempt failed.
    pub failure: AttemptFailure,
    /// Executing the request twice has the same effect as executing it once.
    pub is_idempotent: bool,
    /// The whole body can be sent again.
    pub is_replayable: bool,
    /// Attempts so far, including the failed one.
    pub attempt_count: u32,
    /// An untried endpoint is available. A retry that is granted without one goes to the same
    /// endpoint.
    pub has_untried_endpoint: bool,
    /// Admission control is queueing or shedding requests.
    pub is_overloaded: bool,
    /// The time until the request's deadline.
    pub remaining_time: Duration,
}

/// Why a request is not retried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoRetryReason {
    /// Another endpoint would respond with the same status.
    NonRetryableStatus,
    /// The request may have executed, and is not idempotent.
    NotIdempotent,
    /// The request body is no longer buffered.
    BodyNotReplayable,
    /// No untried endpoint is available.
    NoOtherEndpoint,
    /// The request has reached its maximum number of attempts.
    AttemptsExhausted,
    /// The backoff would not end before the deadline.
    DeadlineExceeded,
    /// Admission control is queueing or shedding requests.
    Overloaded,
    /// The retry budget is empty.
    BudgetExhausted,
}

impl NoRetryReason {
    /// The name in metrics and logs.
    pub fn label(self) -> &'static str {
        match self {
            Self::NonRetryableStatus => "final_status",
            Self::NotIdempotent => "not_idempotent",
            Self::BodyNotReplayable => "body_gone",
            Self::NoOtherEndpoint => "no_other_endpoint",
            Self::AttemptsExhausted => "attempts",
            Self::DeadlineExceeded => "deadline",
            Self::Overloaded => "overloaded",
            Self::BudgetExhausted => "budget",
        }
    }
}

/// The retry budget of one upstream: a token bucket that requests refill. It is lock-free and
/// shared by all workers.
///
/// Invariant: retries that reach the upstream never exceed `reserve` plus `budget_ratio` of the
/// requests.
#[derive(Debug)]
pub struct RetryBudget {
    options: RetryOptions,
    deposit_amount: u64,
    max_balance: u64,
    balance: AtomicU64,
}

impl RetryBudget {
    /// Creates a budget whose balance is `options.reserve`.
    pub fn new(options: RetryOptions) -> Self {
        let deposit_amount = (options.budget_ratio.clamp(0.0, 1.0) * RETRY_COST as f64) as u64;
        let reserve = u64::from(options.reserve) * RETRY_COST;
        let max_balance = reserve + deposit_amount * MAX_DEPOSIT_COUNT;
        Self { options, deposit_amount, max_balance, balance: AtomicU64::new(reserve) }
    }

    /// Adds one request's deposit. Call it once per request, not per retry. A full budget is only
    /// read, which avoids contention.
    pub fn deposit(&self) {
        let _ = self.balance.try_update(Relaxed, Relaxed, |balance| {
            (balance < self.max_balance)
                .then(|| self.max_balance.min(balance + self.deposit_amount))
        });
    }

    /// Grants a retry and returns its backoff, or returns the reason for denying it.
    ///
    /// An unsent request has put no load on the upstream, so its retry is free, immediate and
    /// allowed under overload: an endpoint that crashes during a burst loses none of the requests
    /// it refuses.
    pub fn try_retry(
        &self,
        rng: &mut Rng,
        context: RetryContext,
    ) -> Result<Duration, NoRetryReason> {
        let require = |condition: bool, reason| if condition { Ok(()) } else { Err(reason) };
        let is_unsent = context.failure == AttemptFailure::NotSent;
        let extra_attempts =
            if is_unsent && self.options.max_attempts > 1 { EXTRA_UNSENT_ATTEMPTS } else { 0 };
        let backoff = if is_unsent {
            Duration::ZERO
        } else {
            self.sample_backoff(rng, context.attempt_count)
        };

        if let AttemptFailure::Status(status) = context.failure {
            require(matches!(status, 500 | 502..=504), NoRetryReason::NonRetryableStatus)?;
        }
        require(is_unsent || context.is_idempotent, NoRetryReason::NotIdempotent)?;
        require(context.is_replayable, NoRetryReason::BodyNotReplayable)?;
        // A broken connection, unlike an error response or a refused connection, may not recur at
        // the same endpoint.
        let may_reuse_endpoint =
            context.failure == AttemptFailure::NoResponse && context.attempt_count == 1;
        require(
            context.has_untried_endpoint || may_reuse_endpoint,
            NoRetryReason::NoOtherEndpoint,
        )?;
        require(
            context.attempt_count < self.options.max_attempts.saturating_add(extra_attempts),
            NoRetryReason::AttemptsExhausted,
        )?;
        require(backoff < context.remaining_time, NoRetryReason::DeadlineExceeded)?;
        require(is_unsent || !context.is_overloaded, NoRetryReason::Overloaded)?;
        require(is_unsent || self.try_withdraw(), NoRetryReason::BudgetExhausted)?;
        Ok(backoff)
    }

    fn try_withdraw(&self) -> bool {
        self.balance.try_update(Relaxed, Relaxed, |balance| balance.checked_sub(RETRY_COST)).is_ok()
    }

    /// Exponential backoff with full jitter, so that requests that failed together retry apart.
    fn sample_backoff(&self, rng: &mut Rng, attempt_count: u32) -> Duration {
        let factor = 2u32.saturating_pow(attempt_count.saturating_sub(1)).min(MAX_BACKOFF_FACTOR);
        self.options.backoff.saturating_mul(factor).mul_f64(rng.f64())
    }
}
