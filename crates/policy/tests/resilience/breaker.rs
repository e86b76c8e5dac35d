//! The circuit breaker. Times are in milliseconds.

use std::ops::Range;

use fastrand::Rng;
use seawall_policy::Outcome::{self, Abandoned, Failure, Ignored, Success, Timeout};
use seawall_policy::breaker::{
    Breaker, BreakerPermit, CallResult, FailureCause, MAX_CIRCUITS, Options, Request, State,
    Transition,
};
use seawall_policy::request_class::RequestClass;

use crate::{at_millis, duration_ms, get_seeds};

/// A request, and the result that it has if it is admitted.
#[derive(Clone, Copy)]
struct Call {
    request: Request,
    result: CallResult,
}

impl Call {
    fn new(caller_hash: u64, outcome: Outcome) -> Self {
        let result = CallResult { latency: duration_ms(10), ..outcome.into() };
        Self { request: Request { caller_hash, ..Request::default() }, result }
    }

    fn failing_if(caller_hash: u64, is_failure: bool) -> Self {
        Self::new(caller_hash, if is_failure { Failure } else { Success })
    }

    fn with_class(mut self, class: u64) -> Self {
        self.request.class = RequestClass::from_hash(class);
        self
    }

    fn with_cause(mut self, cause: FailureCause) -> Self {
        self.result.failure_cause = Some(cause);
        self
    }
}

struct Fixture {
    breaker: Breaker,
    rng: Rng,
}

impl Fixture {
    fn new(options: Options) -> Self {
        Self { breaker: Breaker::new(options), rng: Rng::with_seed(1) }
    }

    /// A breaker that opened at 200 ms.
    fn new_open(options: Options) -> Self {
        let mut fixture = Self::new(options);
        fixture.send_calls(1..201, 1, |time| Call::new(time, Timeout));
        assert_eq!(fixture.breaker.get_state(), State::Open);
        fixture
    }

    fn try_acquire(&mut self, time: u64) -> Result<BreakerPermit, std::time::Duration> {
        self.breaker.try_acquire(at_millis(time), &mut self.rng, Request::default())
    }

    /// Sends one call per `interval`, and returns the times of those that were rejected.
    fn send_calls(
        &mut self,
        period: Range<u64>,
        interval: usize,
        mut build_call: impl FnMut(u64) -> Call,
    ) -> Vec<u64> {
        let is_rejected = |&time: &u64| {
            let (now, call) = (at_millis(time), build_call(time));
            let permit = self.breaker.try_acquire(now, &mut self.rng, call.request);
            permit.map(|permit| self.breaker.record_result(now, permit, call.result)).is_err()
        };
        period.step_by(interval).filter(is_rejected).collect()
    }

    fn drain_transitions(&mut self) -> Vec<Transition> {
        self.breaker.drain_events().map(|event| event.transition).collect()
    }
}

fn with_failure_ratio(ratio: f64) -> Options {
    Options { failure_ratio: Some(ratio), ..Options::default() }
}

#[test]
fn configured_failure_ratio_opens_after_min_requests() {
    for (count, success_interval, expected) in
        [(199, 200, State::Closed), (900, 2, State::Closed), (200, 3, State::Open)]
    {
        let mut fixture = Fixture::new(with_failure_ratio(0.5));
        fixture
            .send_calls(0..count, 1, |time| Call::failing_if(time, time % success_interval != 0));
        assert_eq!(
            fixture.breaker.get_state(),
            expected,
            "one success in {success_interval} of {count}"
        );
    }
}

#[test]
fn configured_failure_ratio_applies_to_a_single_caller() {
    let (mut fixture, mut rng) = (Fixture::new(with_failure_ratio(0.2)), Rng::with_seed(1));
    assert!(!fixture.send_calls(0..1000, 1, |_| Call::failing_if(0, rng.f64() < 0.35)).is_empty());
}

#[test]
fn partial_failure_is_not_amplified() {
    for seed in get_seeds() {
        for (ratio, interval, caller_count) in
            [(0.6, 2, 1000), (0.6, 2, 1), (0.9, 2, 1000), (0.6, 1000, 50)]
        {
            let (mut fixture, mut rng) = (Fixture::new(Options::default()), Rng::with_seed(seed));
            let end = 3000 * interval as u64;
            let rejections = fixture.send_calls(0..end, interval, |_| {
                Call::failing_if(rng.u64(..caller_count), rng.f64() < ratio)
            });
            let max_count = if interval == 1000 { 15 } else { 0 };
            assert!(rejections.len() <= max_count, "seed {seed}, ratio {ratio}: {rejections:?}");
        }
    }
}

#[test]
fn closes_when_an_outage_becomes_a_partial_failure() {
    for seed in get_seeds() {
        let (mut fixture, mut rng) = (Fixture::new_open(Options::default()), Rng::with_seed(seed));
        let rejections =
            fixture.send_calls(200..60_000, 5, |time| Call::failing_if(time, rng.f64() < 0.6));
        assert!(rejections.last() < Some(&20_000), "seed {seed}: {:?}", rejections.last());
    }
}

#[test]
fn old_failures_leave_the_window() {
    let mut fixture = Fixture::new(Options { streak: None, ..Options::default() });
    assert_eq!(fixture.send_calls(0..600_000, 400, |time| Call::new(time, Failure)), []);
}

#[test]
fn recovery_passes_through_every_step() {
    let mut fixture = Fixture::new_open(Options::default());
    assert_eq!(fixture.try_acquire(700).err(), Some(duration_ms(500)));
    let rejections = fixture.send_calls(1200..5000, 1, |time| Call::new(time, Success));
    let steps = [0.01, 0.1, 0.5, 1.0].map(|ratio| Transition::Stepped { ratio });
    assert_eq!(fixture.drain_transitions()[1..], [&steps[..], &[Transition::Closed]].concat());
    assert!(rejections.len() > 40 && rejections.last() < Some(&1500), "{rejections:?}");
}

#[test]
fn step_waits_for_the_results_of_its_first_requests() {
    let mut fixture = Fixture::new_open(Options { steps: vec![0.01, 1.0], ..Options::default() });
    fixture.send_calls(1200..1201, 1, |time| Call::new(time, Success));
    let slow_permits: Vec<_> = (0..10).map(|_| fixture.try_acquire(1201).unwrap()).collect();
    fixture.send_calls(1202..3000, 1, |time| Call::new(time, Success));
    assert_eq!(fixture.breaker.get_state(), State::HalfOpen(1.0));
    for permit in slow_permits {
        fixture.breaker.record_result(at_millis(3000), permit, Timeout.into());
    }
    assert_eq!(fixture.breaker.get_state(), State::Open);
}

#[test]
fn failed_step_doubles_the_backoff_up_to_max_open() {
    let mut fixture =
        Fixture::new_open(Options { max_open: duration_ms(30_000), ..Options::default() });
    fixture.send_calls(200..100_000, 10, |time| Call::new(time, Failure));
    let backoffs =
        fixture.drain_transitions().into_iter().filter_map(|transition| match transition {
            Transition::Reopened { backoff, .. } => Some(backoff.as_secs()),
            _ => None,
        });
    assert_eq!(backoffs.collect::<Vec<_>>(), [2, 4, 8, 16, 30]);

    let mut fixture = Fixture::new_open(Options::default());
    fixture.send_calls(1200..1201, 1, |time| Call::new(time, Success));
    fixture.send_calls(1201..1700, 1, |time| Call::new(time, Failure));
    assert_eq!(fixture.breaker.get_state(), State::Open);
}

#[test]
fn two_second_outage_has_a_short_recovery() {
    for (interval, start) in [(1, 0), (3, 0), (10, 0), (3, 500), (3, 60_000), (1000, 0)] {
        let outage = start..start + 2000;
        let build_call = |time| Call::failing_if(0, outage.contains(&time));
        let last = Fixture::new(Options::default())
            .send_calls(0..start + 30_000, interval, build_call)
            .pop();
        assert!(last.is_none_or(|time| time < outage.end + 4000), "interval {interval}: {last:?}");
    }
}

#[test]
fn closes_within_half_a_second_after_connections_are_accepted() {
    for seed in get_seeds() {
        let (mut fixture, mut rng) = (Fixture::new(Options::default()), Rng::with_seed(seed));
        let (class_count, caller_count) = (rng.u64(1..20), rng.u64(1..100));
        let outage = 2000..rng.u64(30_000..120_000);
        let rejections = fixture.send_calls(0..outage.end + 5000, 20, |time| {
            let call = Call::failing_if(rng.u64(..caller_count), outage.contains(&time));
            call.with_class(rng.u64(..class_count)).with_cause(FailureCause::ConnectionRefused)
        });
        let last = *rejections.last().expect("the breaker opens");
        assert!(last < outage.end + 500, "seed {seed}: {last} after {outage:?}");
        assert_eq!(fixture.breaker.get_state(), State::Closed);
    }
}

#[test]
fn opens_and_closes_at_low_traffic() {
    let mut fixture = Fixture::new(Options::default());
    fixture.send_calls(0..90_000, 2000, |time| Call::new(time, Failure));
    assert_ne!(fixture.breaker.get_state(), State::Closed);
    let rejections = fixture.send_calls(90_000..140_000, 2000, |time| Call::new(time, Success));
    assert_eq!((fixture.breaker.get_state(), rejections), (State::Closed, vec![]));
}

#[test]
fn no_probe_outcome_leaves_the_circuit_half_open() {
    for outcome in [Some(Abandoned), Some(Ignored), Some(Success), Some(Timeout), None] {
        let mut fixture =
            Fixture::new_open(Options { max_open: duration_ms(1000), ..Options::default() });
        let probe = fixture.try_acquire(1200).expect("a probe is admitted");
        assert!(probe.is_recovery_probe());
        let rejections = fixture.send_calls(1200..2200, 10, |time| Call::new(time, Success));
        assert_eq!(rejections.len(), 100, "only one probe is in flight");
        if let Some(outcome) = outcome {
            fixture.breaker.record_result(at_millis(2200), probe, outcome.into());
        }
        let last = fixture.send_calls(2200..10_000, 10, |time| Call::new(time, Success)).pop();
        assert!(last < Some(if outcome.is_some() { 4200 } else { 8200 }), "{outcome:?}: {last:?}");
    }
}

#[test]
fn failures_of_a_few_callers_never_reject_the_others() {
    for (seed, others_start) in get_seeds().zip([0, 20_000].into_iter().cycle()) {
        for options in [Options::default(), with_failure_ratio(0.5)] {
            let (mut fixture, mut rng) = (Fixture::new(options), Rng::with_seed(seed));
            let is_other = |time| time >= others_start && time % 500 == 0;
            let rejections = fixture.send_calls(0..60_000, 2, |time| match is_other(time) {
                true => Call::failing_if(rng.u64(100..), time > others_start && rng.u8(..20) == 0),
                false => Call::new(rng.u64(..=seed % 7), Failure),
            });
            assert!(!rejections.into_iter().any(is_other), "seed {seed}");
            assert_eq!(fixture.breaker.get_state(), State::Closed);
        }
    }
}

#[test]
fn opens_for_a_single_caller_and_for_all_once_many_fail() {
    let mut fixture = Fixture::new(Options::default());
    fixture.send_calls(0..50, 1, |_| Call::new(7, Success));
    assert_eq!(fixture.send_calls(50..300, 1, |_| Call::new(7, Failure)).len(), 100);
    assert_eq!(fixture.send_calls(300..311, 1, |time| Call::new(time, Failure)), [309, 310]);
}

#[test]
fn failing_caller_cannot_keep_the_circuit_open_by_taking_every_probe() {
    let mut fixture = Fixture::new_open(Options::default());
    fixture.send_calls(201..5000, 1, |_| Call::new(7, Failure));
    assert_eq!(fixture.send_calls(5000..5100, 1, |time| Call::new(time, Success)), []);
}

#[test]
fn cancellations_and_rejections_by_later_stages_are_not_failures() {
    let mut fixture = Fixture::new(with_failure_ratio(0.5));
    let outcomes = [Success, Ignored, Ignored, Abandoned, Abandoned, Success, Timeout];
    assert_eq!(
        fixture.send_calls(0..100_000, 1, |time| Call::new(time, outcomes[time as usize % 7])),
        []
    );
}

#[test]
fn backpressure_opens_the_circuit_only_without_successes() {
    let build_call = |time, is_failure| {
        Call::failing_if(time, is_failure).with_cause(FailureCause::Backpressure)
    };
    let mut fixture = Fixture::new(with_failure_ratio(0.5));
    assert_eq!(fixture.send_calls(0..60_000, 1, |time| build_call(time, time % 1000 != 0)), []);
    assert!(!fixture.send_calls(60_000..71_000, 1, |time| build_call(time, true)).is_empty());
}

#[test]
fn late_success_closes_a_circuit_that_backpressure_opened() {
    let mut fixture = Fixture::new(Options::default());
    let permit = fixture.try_acquire(0).unwrap();
    assert!(!permit.is_recovery_probe());
    fixture.send_calls(0..500, 1, |time| {
        Call::new(time, Failure).with_cause(FailureCause::Backpressure)
    });
    assert_eq!(fixture.breaker.get_state(), State::Open);
    fixture.breaker.record_result(at_millis(500), permit, Success.into());
    assert_eq!(fixture.breaker.get_state(), State::Closed);
}

#[test]
fn slow_calls_are_failures_above_the_threshold() {
    let mut fixture = Fixture::new(Options::default());
    assert_eq!(fixture.send_calls(0..100, 1, |time| Call::new(time, Success)), []);
    fixture
        .breaker
        .reconfigure(Options { slow_threshold: Some(duration_ms(5)), ..Options::default() });
    assert_eq!(
        fixture.send_calls(100..300, 1, |time| Call::new(time, Success)).first(),
        Some(&201)
    );
}

#[test]
fn unused_breaker_is_small() {
    assert!(size_of::<Breaker>() <= 640, "{} bytes", size_of::<Breaker>());
}

#[test]
fn failing_classes_never_reject_a_class_that_succeeds() {
    for (failing_count, healthy_interval) in [(1, 10), (2, 10), (50, 10), (2, 7001), (50, 7001)] {
        let mut fixture = Fixture::new(Options::default());
        let is_healthy = |time| time % healthy_interval == healthy_interval - 1;
        let rejections = fixture.send_calls(0..60_000, 1, |time| match is_healthy(time) {
            true => Call::new(time, Success).with_class(1000),
            false => Call::new(time, Failure).with_class(time % failing_count),
        });
        assert!(rejections.len() > 40_000, "{failing_count} classes: {}", rejections.len());
        assert!(!rejections.into_iter().any(is_healthy));
    }
}

#[test]
fn classes_that_fail_together_open_and_recover_together() {
    let mut fixture = Fixture::new(Options::default());
    let build_call = |time, outcome| Call::new(time, outcome).with_class(time % 7);
    assert!(fixture.send_calls(0..1000, 1, |time| build_call(time, Timeout)).len() > 750);
    assert_eq!(fixture.breaker.iter_open_circuits().count(), 7);
    fixture.send_calls(1000..40_000, 1, |time| build_call(time, Timeout));
    fixture.send_calls(40_000..40_001, 1, |time| Call::new(time, Success).with_class(100));
    fixture.send_calls(40_001..43_000, 1, |time| build_call(time, Success));
    assert_eq!(fixture.breaker.get_state(), State::Closed);
}

#[test]
fn circuits_are_bounded_and_expire() {
    let mut fixture = Fixture::new(Options::default());
    fixture.send_calls(0..20_000, 1, |time| Call::new(0, Failure).with_class(time / 10));
    assert_eq!(fixture.breaker.iter_open_circuits().count(), MAX_CIRCUITS);
    fixture.breaker.remove_idle_circuits(at_millis(400_000));
    assert_eq!(fixture.drain_transitions().last(), Some(&Transition::Expired));
    assert!(fixture.breaker.get_closed_epoch().is_some());
}

#[test]
fn a_long_outage_has_a_short_recovery_and_few_events() {
    for (interval, end) in [(1, 30_000), (10, 600_000), (125, 30_000), (125, 47_000)] {
        let mut fixture = Fixture::new(Options::default());
        let rejected_times =
            fixture.send_calls(0..end + 30_000, interval, |time| Call::failing_if(0, time < end));
        let last = rejected_times.last().unwrap();
        assert!(*last < end + 4000, "interval {interval}: rejected at {last} ms");
        let transitions = fixture.drain_transitions();
        assert!(transitions.len() < 12, "interval {interval}: {transitions:?}");
    }
}

#[test]
fn a_circuit_closes_when_a_fifth_of_the_only_callers_requests_succeed() {
    for seed in get_seeds() {
        let (mut fixture, mut rng) = (Fixture::new(Options::default()), Rng::with_seed(seed));
        fixture.send_calls(0..14_000, 200, |_| Call::new(0, Failure));
        assert_ne!(fixture.breaker.get_state(), State::Closed);
        let rejected_times =
            fixture.send_calls(14_000..74_000, 200, |_| Call::failing_if(0, rng.u8(..5) > 0));
        assert_eq!(fixture.breaker.get_state(), State::Closed, "seed {seed}");
        assert!(rejected_times.len() < 150, "seed {seed}: {} of 300", rejected_times.len());
    }
}
