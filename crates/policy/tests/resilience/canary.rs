//! Canary rollouts against a simulated upstream.

use fastrand::Rng;
use seawall_policy::Outcome;
use seawall_policy::canary::{Canary, CanaryEvent, CanaryGroup, CanaryOptions};

use crate::simulation::sample_exponential;
use crate::{at_millis, duration_ms, get_seeds};

/// Four steps of 100 s.
fn create_options() -> CanaryOptions {
    CanaryOptions { step_interval: duration_ms(100_000), ..CanaryOptions::default() }
}

/// Simulates 100 requests per second from 5,000 callers. `model` maps the group, time and caller to
/// a failure probability and a mean latency in milliseconds. Returns the rollback event, if any,
/// and the number of requests that the canary served.
fn simulate_rollout(
    seed: u64,
    model: impl Fn(CanaryGroup, u64, u64) -> (f64, f64),
) -> Option<(CanaryEvent, u32)> {
    let mut canary = Canary::new(create_options(), at_millis(0), false);
    let mut rng = Rng::with_seed(seed);
    let mut canary_count = 0;
    for time in (0..350_000).step_by(10) {
        let caller = rng.u64(..5000);
        let group = canary.get_group(at_millis(time), caller);
        canary_count += u32::from(group == CanaryGroup::Canary);
        let (error_ratio, mean) = model(group, time, caller);
        let outcome = if rng.f64() < error_ratio { Outcome::Failure } else { Outcome::Success };
        canary.record_outcome(
            at_millis(time),
            group,
            caller,
            outcome,
            duration_ms(1).mul_f64(sample_exponential(mean, &mut rng)),
        );
    }
    canary
        .drain_events()
        .last()
        .filter(|_| canary.is_rolled_back())
        .map(|event| (event, canary_count))
}

#[test]
fn callers_stay_on_the_canary_as_its_ratio_grows() {
    let canary = Canary::new(create_options(), at_millis(0), false);
    let mut previous_callers = Vec::new();
    for (time, ratio) in [(0, 0.01), (100_000, 0.1), (299_999, 0.5), (9_000_000, 1.0)] {
        let canary_callers: Vec<_> = (0..20_000)
            .filter(|&caller| canary.get_group(at_millis(time), caller) == CanaryGroup::Canary)
            .collect();
        assert!((canary_callers.len() as f64 / 20_000.0 / ratio - 1.0).abs() < 0.15);
        assert!(previous_callers.iter().all(|caller| canary_callers.binary_search(caller).is_ok()));
        previous_callers = canary_callers;
    }
}

#[test]
fn noise_and_shared_outages_cause_no_rollback() {
    for seed in get_seeds() {
        for error_ratio in [0.001, 0.05, 0.4] {
            assert_eq!(simulate_rollout(seed, |_, _, _| (error_ratio, 20.0)), None);
        }
        let outage = |time| if time % 100_000 < 20_000 { (0.9, 400.0) } else { (0.0, 20.0) };
        assert_eq!(simulate_rollout(seed, |_, time, _| outage(time)), None);
    }
}

#[test]
fn a_clearly_worse_canary_is_rolled_back_early() {
    for (canary_model, label, expected_max) in [
        ((1.0, 20.0), "rolled_back_errors", 15),
        ((0.2, 20.0), "rolled_back_errors", 300),
        ((0.01, 100.0), "rolled_back_latency", 100),
    ] {
        let mut max_count = 0;
        for seed in get_seeds() {
            let model = |group, _, _| {
                if group == CanaryGroup::Canary { canary_model } else { (0.01, 20.0) }
            };
            let (event, canary_count) = simulate_rollout(seed, model).expect("a rollback");
            assert_eq!(event.label(), label, "{event}");
            max_count = max_count.max(canary_count);
        }
        println!("{canary_model:?}: rolled back within {max_count} canary requests");
        assert!(max_count <= expected_max);
    }
}

#[test]
fn early_successes_do_not_hide_a_late_fault() {
    let error_ratio =
        |group, time| if group == CanaryGroup::Canary && time > 290_000 { 0.5 } else { 0.0 };
    assert!(simulate_rollout(1, |group, time, _| (error_ratio(group, time), 20.0)).is_some());
}

#[test]
fn failures_of_one_caller_cause_no_rollback() {
    let mut canary = Canary::new(create_options(), at_millis(0), false);
    for time in 0..5000 {
        canary.record_outcome(
            at_millis(time),
            CanaryGroup::Baseline,
            time,
            Outcome::Success,
            duration_ms(5),
        );
        canary.record_outcome(
            at_millis(time),
            CanaryGroup::Canary,
            time + 1,
            Outcome::Success,
            duration_ms(5),
        );
        canary.record_outcome(
            at_millis(time),
            CanaryGroup::Canary,
            0,
            Outcome::Failure,
            duration_ms(500),
        );
    }
    assert!(!canary.is_rolled_back());
}

#[test]
fn stored_rollback_is_permanent() {
    let canary = Canary::new(create_options(), at_millis(0), true);
    assert!(
        (0..1000)
            .all(|caller| canary.get_group(at_millis(9_000_000), caller) == CanaryGroup::Baseline)
    );
}
