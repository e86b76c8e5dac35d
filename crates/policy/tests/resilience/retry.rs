//! The retry policy, and read-your-writes routing.

use fastrand::Rng;
use seawall_policy::read_your_writes::is_recent_write;
use seawall_policy::retry::{
    AttemptFailure, NoRetryReason, RetryBudget, RetryContext, RetryOptions,
};

use crate::{at_millis, duration_ms};

fn create_context(failure: AttemptFailure) -> RetryContext {
    RetryContext {
        failure,
        is_idempotent: true,
        is_replayable: true,
        attempt_count: 1,
        has_untried_endpoint: true,
        is_overloaded: false,
        remaining_time: duration_ms(1000),
    }
}

#[test]
fn a_request_is_retried_only_when_that_is_safe_and_useful() {
    let [unavailable, broken, unsent] =
        [AttemptFailure::Status(503), AttemptFailure::NoResponse, AttemptFailure::NotSent]
            .map(create_context);
    for (context, expected) in [
        (unavailable, None),
        (create_context(AttemptFailure::Status(429)), Some(NoRetryReason::NonRetryableStatus)),
        (RetryContext { is_idempotent: false, ..unavailable }, Some(NoRetryReason::NotIdempotent)),
        (RetryContext { is_idempotent: false, ..broken }, Some(NoRetryReason::NotIdempotent)),
        (
            RetryContext { is_idempotent: false, is_overloaded: true, attempt_count: 3, ..unsent },
            None,
        ),
        (RetryContext { is_replayable: false, ..broken }, Some(NoRetryReason::BodyNotReplayable)),
        (
            RetryContext { has_untried_endpoint: false, ..unavailable },
            Some(NoRetryReason::NoOtherEndpoint),
        ),
        (RetryContext { has_untried_endpoint: false, ..broken }, None),
        (RetryContext { attempt_count: 3, ..unavailable }, Some(NoRetryReason::AttemptsExhausted)),
        (RetryContext { attempt_count: 8, ..unsent }, Some(NoRetryReason::AttemptsExhausted)),
        (
            RetryContext { remaining_time: duration_ms(0), ..unsent },
            Some(NoRetryReason::DeadlineExceeded),
        ),
        (RetryContext { is_overloaded: true, ..unavailable }, Some(NoRetryReason::Overloaded)),
    ] {
        let decision =
            RetryBudget::new(RetryOptions::default()).try_retry(&mut Rng::with_seed(1), context);
        assert_eq!(decision.err(), expected, "{context:?}");
    }
}

/// How many of `count` failures are granted a retry.
fn count_granted(budget: &RetryBudget, count: usize, failure: AttemptFailure) -> usize {
    let mut rng = Rng::with_seed(1);
    (0..count).filter(|_| budget.try_retry(&mut rng, create_context(failure)).is_ok()).count()
}

#[test]
fn retries_are_bounded_by_the_budget_for_sequential_and_concurrent_requests() {
    for batch_size in [1, 1000] {
        let budget = RetryBudget::new(RetryOptions {
            budget_ratio: 0.2,
            reserve: 10,
            ..RetryOptions::default()
        });
        let mut granted_count = 0;
        for _ in 0..1000 / batch_size {
            for _ in 0..batch_size {
                budget.deposit();
            }
            granted_count += count_granted(&budget, 2 * batch_size, AttemptFailure::Status(503));
        }
        assert_eq!(granted_count, 210);
    }
}

#[test]
fn balance_is_capped_and_unsent_requests_need_no_budget() {
    let budget = RetryBudget::new(RetryOptions::default());
    for _ in 0..100_000 {
        budget.deposit();
    }
    assert_eq!(count_granted(&budget, 1000, AttemptFailure::Status(503)), 120);
    assert_eq!(count_granted(&budget, 1000, AttemptFailure::NotSent), 1000);
}

#[test]
fn backoff_is_jittered_and_doubles() {
    let budget = RetryBudget::new(RetryOptions { reserve: 1000, ..RetryOptions::default() });
    let mut rng = Rng::with_seed(1);
    for (attempt_count, max_backoff) in [(1, duration_ms(10)), (2, duration_ms(20))] {
        let context = RetryContext { attempt_count, ..create_context(AttemptFailure::NoResponse) };
        let mut backoffs: Vec<_> =
            (0..200).flat_map(|_| budget.try_retry(&mut rng, context)).collect();
        backoffs.sort();
        assert!(
            backoffs[0] < max_backoff / 10
                && (max_backoff * 9 / 10..=max_backoff).contains(&backoffs[199])
        );
    }
}

#[test]
fn reads_follow_a_recent_write_but_not_a_forged_one() {
    let is_pinned =
        |written_at| is_recent_write(at_millis(100_000), at_millis(written_at), duration_ms(2000));
    assert_eq!([98_001, 100_000, 101_000].map(is_pinned), [true; 3]);
    assert_eq!([0, 98_000, 106_000, u64::MAX].map(is_pinned), [false; 4]);
}
