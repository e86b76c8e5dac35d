//! The state of a deferred write after a delivery attempt.
//!
//! Invariant: a write that may have executed is resent only to an upstream that deduplicates by
//! `Idempotency-Key`.

use std::time::Duration;

/// Short enough that delivery resumes within two seconds of the upstream's recovery.
const UNREACHABLE_BACKOFF: Duration = Duration::from_millis(500);
const ERROR_BACKOFF: Duration = Duration::from_millis(1500);

/// Bounds how long a write that causes an error blocks the writes queued after it.
const MAX_ERROR_ATTEMPTS: u32 = 5;
/// The higher bound for an upstream that reports overload.
const MAX_OVERLOAD_ATTEMPTS: u32 = 40;

/// The outcome of one delivery attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttemptOutcome {
    /// No byte of the request reached the upstream.
    NotSent,
    /// The request was or may have been sent, and no response arrived.
    NoResponse,
    /// The upstream responded with this status.
    Response(u16),
}

/// The state of a deferred write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeliveryState {
    /// It stays queued for another attempt.
    Pending,
    /// The upstream accepted it.
    Delivered,
    /// The upstream rejected it.
    Rejected,
    /// The upstream responded with an error, and the write is not retried.
    Failed,
    /// It is unknown whether the write executed.
    InDoubt,
}

/// What a route declares about its upstream.
#[derive(Clone, Copy, Debug, Default)]
pub struct DeliveryOptions {
    /// The upstream executes at most one write per `Idempotency-Key`.
    pub upstream_deduplicates: bool,
    /// The upstream responds with 302 or 303 only after a write has succeeded.
    pub redirect_means_success: bool,
}

/// Returns the write's new state and the backoff of its queue. `attempt_count` counts the attempts
/// that were sent, including this one.
pub fn classify_attempt(
    outcome: AttemptOutcome,
    options: DeliveryOptions,
    attempt_count: u32,
) -> (DeliveryState, Duration) {
    let DeliveryOptions { upstream_deduplicates, redirect_means_success } = options;
    let (may_retry, max_attempts, final_state) = match outcome {
        AttemptOutcome::NotSent => return (DeliveryState::Pending, UNREACHABLE_BACKOFF),
        AttemptOutcome::Response(..300) => return (DeliveryState::Delivered, Duration::ZERO),
        // A form's success page and a login page for an expired session use the same statuses.
        AttemptOutcome::Response(302 | 303) if redirect_means_success => {
            return (DeliveryState::Delivered, Duration::ZERO);
        }
        // These two statuses state that the request was not processed.
        AttemptOutcome::Response(408 | 429) => (true, MAX_OVERLOAD_ATTEMPTS, DeliveryState::Failed),
        // A previous attempt is still in progress at the upstream.
        AttemptOutcome::Response(409) if upstream_deduplicates && attempt_count > 1 => {
            (true, MAX_OVERLOAD_ATTEMPTS, DeliveryState::InDoubt)
        }
        AttemptOutcome::Response(..500) => return (DeliveryState::Rejected, Duration::ZERO),
        AttemptOutcome::Response(502..=504) => {
            (upstream_deduplicates, MAX_OVERLOAD_ATTEMPTS, DeliveryState::Failed)
        }
        AttemptOutcome::Response(_) => {
            (upstream_deduplicates, MAX_ERROR_ATTEMPTS, DeliveryState::Failed)
        }
        AttemptOutcome::NoResponse => {
            (upstream_deduplicates, MAX_ERROR_ATTEMPTS, DeliveryState::InDoubt)
        }
    };
    let is_retried = may_retry && attempt_count < max_attempts;
    (if is_retried { DeliveryState::Pending } else { final_state }, ERROR_BACKOFF)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redirect_is_dead_lettered_unless_the_route_declares_it_a_success() {
        let classify = |status, redirect_means_success| {
            let options = DeliveryOptions { redirect_means_success, ..DeliveryOptions::default() };
            classify_attempt(AttemptOutcome::Response(status), options, 1).0
        };
        for status in 300..400 {
            assert_eq!(classify(status, false), DeliveryState::Rejected);
            assert_eq!(
                classify(status, true) == DeliveryState::Delivered,
                matches!(status, 302 | 303)
            );
        }
        assert_eq!(classify(201, false), DeliveryState::Delivered);
    }

    #[test]
    fn ambiguous_write_is_retried_a_bounded_number_of_times_and_only_if_deduplicated() {
        let ambiguous_outcomes =
            (500..600).map(AttemptOutcome::Response).chain([AttemptOutcome::NoResponse]);
        for outcome in ambiguous_outcomes {
            let is_retried = |upstream_deduplicates, attempt_count| {
                let options =
                    DeliveryOptions { upstream_deduplicates, ..DeliveryOptions::default() };
                classify_attempt(outcome, options, attempt_count).0 == DeliveryState::Pending
            };
            assert_eq!(
                [is_retried(false, 1), is_retried(true, 1), is_retried(true, 100)],
                [false, true, false]
            );
        }
        assert_eq!(
            classify_attempt(AttemptOutcome::NotSent, DeliveryOptions::default(), 100).0,
            DeliveryState::Pending
        );
    }
}
