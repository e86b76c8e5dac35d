//! Endpoint changes, health checks and the ejection cap, without the simulator.

use fastrand::Rng;
use seawall_policy::balance::{
    Balancer, BalancerEndpoint, BalancerEvent, BalancerOptions, EjectionReason, PickContext,
    RoutingMode, Strategy,
};
use seawall_policy::{Outcome, Time};

use crate::simulation::create_endpoint;
use crate::{at_millis, get_seeds};

pub(crate) fn create_balancer(count: usize, options: BalancerOptions) -> Balancer<usize> {
    let mut balancer = Balancer::new(options);
    balancer.set_endpoints(at_millis(0), (0..count).map(create_endpoint));
    balancer
}

fn create_health_check_options() -> BalancerOptions {
    BalancerOptions { uses_health_checks: true, ..BalancerOptions::default() }
}

/// Sends `count` requests sequentially, and returns the endpoint of each.
fn send_requests(
    balancer: &mut Balancer<usize>,
    now: Time,
    count: usize,
    get_outcome: impl Fn(usize) -> Outcome,
) -> Vec<usize> {
    let mut rng = Rng::with_seed(1);
    let mut endpoints = Vec::new();
    for _ in 0..count {
        let attempt = balancer.pick(now, &mut rng, PickContext::default()).expect("an endpoint");
        let endpoint = *attempt.endpoint();
        balancer.finish_attempt(now, attempt, get_outcome(endpoint));
        endpoints.push(endpoint);
    }
    endpoints
}

fn measure_ratio(balancer: &mut Balancer<usize>, now: Time, endpoint: usize) -> f64 {
    balancer.tick(now);
    let picks = send_requests(balancer, now, 5000, |_| Outcome::Success);
    picks.iter().filter(|&&pick| pick == endpoint).count() as f64 / 5000.0
}

#[test]
fn round_robin_rotates_and_follows_weights() {
    let mut balancer = create_balancer(
        3,
        BalancerOptions { strategy: Strategy::RoundRobin, ..create_health_check_options() },
    );
    let picks = send_requests(&mut balancer, at_millis(0), 300, |_| Outcome::Success);
    assert!(picks.windows(2).all(|pair| pair[1] == (pair[0] + 1) % 3));
    balancer.set_endpoints(
        at_millis(0),
        [BalancerEndpoint { weight: 3, ..create_endpoint(0) }, create_endpoint(1)],
    );
    assert!((measure_ratio(&mut balancer, at_millis(0), 0) - 0.75).abs() < 0.002);
}

#[test]
fn added_endpoint_gets_slow_start() {
    let mut balancer = create_balancer(1, BalancerOptions::default());
    balancer.set_endpoints(at_millis(0), (0..2).map(create_endpoint));
    for (time, expected) in [(0, 0.09), (5000, 0.33), (10_000, 0.5)] {
        assert!((measure_ratio(&mut balancer, at_millis(time), 1) - expected).abs() < 0.02);
    }
    assert!(balancer.drain_events().eq([BalancerEvent::Added(1)]));
}

#[test]
fn a_reload_keeps_the_results_of_health_checks() {
    let mut balancer = create_balancer(2, create_health_check_options());
    balancer.record_health_check(at_millis(0), &1, false);
    for reload in 1..=20 {
        balancer.reconfigure(at_millis(reload * 1000), create_health_check_options());
        balancer.set_endpoints(at_millis(reload * 1000), [create_endpoint(1), create_endpoint(0)]);
        assert_eq!(measure_ratio(&mut balancer, at_millis(reload * 1000), 1), 0.0);
    }
    balancer.reconfigure(at_millis(21_000), BalancerOptions::default());
    let reason = EjectionReason::FailedHealthChecks;
    assert!(
        balancer
            .drain_events()
            .eq([BalancerEvent::Ejected(1, reason), BalancerEvent::Restored(1, reason)])
    );
}

#[test]
fn reloads_do_not_hide_an_unresponsive_zone() {
    let options = BalancerOptions { local_zone: Some("0".into()), ..BalancerOptions::default() };
    let endpoints = || {
        (0..200).map(|index| BalancerEndpoint {
            zone: Some((index % 2).to_string()),
            ..create_endpoint(index)
        })
    };
    let mut balancer = Balancer::new(options);
    let mut rng = Rng::with_seed(1);
    for time in (0..2000).step_by(50) {
        balancer.set_endpoints(at_millis(time), endpoints());
        let _unanswered = balancer.pick(at_millis(time), &mut rng, PickContext::default());
        balancer.tick(at_millis(time));
    }
    assert!(balancer.iter_snapshots().all(|snapshot| snapshot.ejection_reason
        == (snapshot.endpoint % 2 == 0).then_some(EjectionReason::Unresponsive)));
}

#[test]
fn single_contrary_health_check_does_not_change_the_state() {
    let mut balancer = create_balancer(2, create_health_check_options());
    let ejected_counts =
        [true, false, true, false, false, true, false, true, true].map(|is_healthy| {
            balancer.record_health_check(at_millis(0), &0, is_healthy);
            u8::from(balancer.iter_snapshots().any(|status| status.ejection_reason.is_some()))
        });
    assert_eq!(ejected_counts, [0, 0, 0, 0, 1, 1, 1, 1, 0]);
}

#[test]
fn all_endpoints_are_used_when_all_are_unhealthy() {
    let mut balancer = create_balancer(3, create_health_check_options());
    for endpoint in 0..3 {
        balancer.record_health_check(at_millis(0), &endpoint, false);
    }
    assert_eq!(
        balancer.drain_events().last(),
        Some(BalancerEvent::ModeChanged(RoutingMode::AllUnhealthy))
    );
    assert!((0..3).all(|endpoint| measure_ratio(&mut balancer, at_millis(0), endpoint) > 0.3));
}

#[test]
fn ejection_cap_includes_the_next_ejection() {
    for (max_ejected_ratio, expected_count) in [(0.0, 0), (0.5, 1), (0.67, 2)] {
        let options = BalancerOptions { max_ejected_ratio, ..BalancerOptions::default() };
        let mut balancer = create_balancer(3, options);
        for last_failing in 0..3 {
            let outcome = |endpoint| {
                if endpoint <= last_failing { Outcome::Failure } else { Outcome::Success }
            };
            send_requests(&mut balancer, at_millis(0), 500, outcome);
        }
        assert_eq!(
            balancer.iter_snapshots().filter(|status| status.ejection_reason.is_some()).count(),
            expected_count
        );
    }
}

#[test]
fn attempt_tracks_its_endpoint_and_not_a_replacement_with_the_same_handle() {
    let mut balancer = create_balancer(1, BalancerOptions::default());
    let mut rng = Rng::with_seed(1);
    let mut pick = |balancer: &mut Balancer<_>| {
        balancer.pick(at_millis(0), &mut rng, PickContext::default()).unwrap()
    };
    let list_in_flight = |balancer: &Balancer<_>| {
        balancer.iter_snapshots().map(|snapshot| snapshot.in_flight).collect::<Vec<_>>()
    };
    let stale = pick(&mut balancer);
    balancer.set_endpoints(at_millis(0), []);
    balancer.set_endpoints(at_millis(0), [create_endpoint(0)]);
    let moved = pick(&mut balancer);
    balancer.finish_attempt(at_millis(0), stale, Outcome::Failure);
    balancer.set_endpoints(at_millis(0), [create_endpoint(1), create_endpoint(0)]);
    assert_eq!(list_in_flight(&balancer), [0, 1]);
    balancer.finish_attempt(at_millis(0), moved, Outcome::Success);
    assert_eq!(list_in_flight(&balancer), [0, 0]);
}

#[test]
fn undrained_events_stay_bounded() {
    let mut balancer = create_balancer(1, BalancerOptions::default());
    for endpoint in 1..5000 {
        balancer.set_endpoints(at_millis(0), [create_endpoint(endpoint)]);
    }
    let events: Vec<_> = balancer.drain_events().collect();
    assert!(events.len() < 3000 && events.ends_with(&[BalancerEvent::Removed(4998)]));
}

#[test]
fn no_order_of_calls_leaves_a_request_without_an_endpoint() {
    use Outcome::{Abandoned, Failure, Ignored, Success, Timeout};
    let strategies = [Strategy::LeastLoad, Strategy::RoundRobin, Strategy::Hash { strict: false }];
    for seed in get_seeds() {
        let mut balancer = create_balancer(3, create_health_check_options());
        let mut rng = Rng::with_seed(seed);
        let sample_zone =
            |rng: &mut Rng| rng.choice([None, Some("a"), Some("b")])?.map(String::from);
        let mut attempts = Vec::new();
        for step in 0..5000 {
            let now = at_millis(step * 20 + rng.u64(..100));
            match rng.u32(..400) {
                0 => {
                    let endpoints = (0..rng.usize(..6)).map(|_| BalancerEndpoint {
                        weight: rng.u32(..4),
                        zone: sample_zone(&mut rng),
                        is_standby: rng.u8(..4) == 0,
                        ..create_endpoint(rng.usize(..6))
                    });
                    balancer.set_endpoints(now, endpoints);
                }
                1 => {
                    let strategy = strategies[rng.usize(..3)];
                    let local_zone = sample_zone(&mut rng);
                    let options =
                        BalancerOptions { strategy, local_zone, ..create_health_check_options() };
                    balancer.reconfigure(now, options);
                }
                2..20 => balancer.record_health_check(now, &rng.usize(..6), rng.bool()),
                20..60 => balancer.tick(now),
                60..230 => {
                    let candidates = [rng.usize(..6)];
                    let hash_key = Some(rng.u64(..));
                    let tried = &candidates[..rng.usize(..2)];
                    let context = PickContext {
                        hash_key,
                        tried_endpoints: tried,
                        is_write: rng.bool(),
                        ..PickContext::default()
                    };
                    let expected = balancer.has_untried_endpoint(&context);
                    let attempt = balancer.pick(now, &mut rng, context);
                    assert_eq!(attempt.is_some(), expected);
                    assert!(
                        !tried.is_empty() || expected || balancer.iter_snapshots().count() == 0
                    );
                    assert!(attempt.iter().all(|attempt| !tried.contains(attempt.endpoint())));
                    attempts.extend(attempt);
                }
                _ if attempts.is_empty() => {}
                _ => {
                    let attempt = attempts.swap_remove(rng.usize(..attempts.len()));
                    match [Success, Failure, Timeout, Abandoned, Ignored].get(rng.usize(..7)) {
                        Some(&outcome) => balancer.finish_attempt(now, attempt, outcome),
                        None => balancer.record_connect_failure(now, attempt),
                    }
                }
            }
            let total: f32 = balancer.iter_snapshots().map(|status| status.traffic_ratio).sum();
            assert!((total - 1.0).abs() < 0.001 || balancer.iter_snapshots().count() == 0);
        }
    }
}

#[test]
fn a_lagging_endpoint_receives_writes_and_receives_reads_only_as_the_last_resort() {
    for strategy in [Strategy::LeastLoad, Strategy::RoundRobin, Strategy::Hash { strict: false }] {
        let mut balancer =
            create_balancer(3, BalancerOptions { strategy, ..create_health_check_options() });
        let count_picks = |balancer: &mut Balancer<usize>, template: PickContext<'_, usize>| {
            let mut rng = Rng::with_seed(1);
            let mut counts = [0; 3];
            for _ in 0..300 {
                let context = PickContext { hash_key: Some(rng.u64(..)), ..template };
                let attempt = balancer.pick(at_millis(0), &mut rng, context).unwrap();
                counts[*attempt.endpoint()] += 1;
                balancer.finish_attempt(at_millis(0), attempt, Outcome::Success);
            }
            counts
        };
        balancer.set_lagging(at_millis(0), |&endpoint| endpoint == 0);
        let read_counts = count_picks(&mut balancer, PickContext::default());
        assert!(matches!(read_counts, [0, (110..), (110..)]), "{strategy:?} {read_counts:?}");
        for is_write in [true, false] {
            let template =
                PickContext { is_write, is_idempotent_write: !is_write, ..PickContext::default() };
            let write_counts = count_picks(&mut balancer, template);
            assert!(write_counts[0] > 60, "{strategy:?} {write_counts:?}");
        }
        balancer.record_health_check(at_millis(0), &1, false);
        balancer.record_health_check(at_millis(0), &2, false);
        assert_eq!(count_picks(&mut balancer, PickContext::default()), [300, 0, 0], "{strategy:?}");
    }
}
