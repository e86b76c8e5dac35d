//! Tunnels, streams and long polls beside short requests, and the balancer's snapshot.

use std::collections::VecDeque;

use fastrand::Rng;
use seawall_policy::Outcome;
use seawall_policy::balance::{Balancer, BalancerOptions, EjectionReason, PickContext};
use seawall_policy::request_class::RequestClass;

use crate::balance::create_balancer;
use crate::simulation::create_endpoint;
use crate::{at_millis, duration_ms};

fn build_context(class_hash: u64) -> PickContext<'static, usize> {
    PickContext { class: RequestClass::from_hash(class_hash).into(), ..PickContext::default() }
}

fn list_in_flight(balancer: &Balancer<usize>) -> Vec<u32> {
    balancer.iter_snapshots().map(|snapshot| snapshot.in_flight).collect()
}

#[test]
fn idle_streams_fill_a_new_endpoint_and_do_not_divert_short_requests() {
    let options = BalancerOptions { slow_start: duration_ms(0), ..BalancerOptions::default() };
    let mut balancer = create_balancer(2, options);
    let mut rng = Rng::with_seed(1);
    let now = at_millis(0);
    let mut open_streams = |balancer: &mut Balancer<usize>, count| {
        for _ in 0..count {
            let mut attempt = balancer.pick(now, &mut rng, build_context(1)).unwrap();
            balancer.record_response_head(now, &mut attempt);
            balancer.mark_long_lived(&mut attempt);
        }
    };
    open_streams(&mut balancer, 200);
    balancer.set_endpoints(now, (0..3).map(create_endpoint));
    let mut request_counts = [0; 3];
    let mut short_rng = Rng::with_seed(2);
    for _ in 0..3000 {
        let attempt = balancer.pick(now, &mut short_rng, build_context(2)).unwrap();
        request_counts[*attempt.endpoint()] += 1;
        balancer.finish_attempt(now, attempt, Outcome::Success);
    }
    assert!(request_counts.iter().all(|count| (900..1100).contains(count)), "{request_counts:?}");
    open_streams(&mut balancer, 100);
    assert_eq!(list_in_flight(&balancer), [100; 3]);
}

#[test]
fn long_polls_and_long_bodies_do_not_affect_latency_or_eject() {
    let mut balancer = create_balancer(3, BalancerOptions::default());
    let mut rng = Rng::with_seed(1);
    let mut pending = VecDeque::new();
    for millis in (0..60_000).step_by(20) {
        let now = at_millis(millis);
        let short = balancer.pick(now, &mut rng, build_context(1)).unwrap();
        let poll = balancer.pick(now, &mut rng, build_context(2)).unwrap();
        let mut download = balancer.pick(now, &mut rng, build_context(3)).unwrap();
        let now = now + duration_ms(10);
        balancer.finish_attempt(now, short, Outcome::Success);
        balancer.record_response_head(now, &mut download);
        pending.push_back([poll, download]);
        if millis >= 5000 {
            for attempt in pending.pop_front().unwrap() {
                balancer.finish_attempt(now, attempt, Outcome::Success);
            }
        }
        balancer.tick(now);
    }
    assert_eq!(balancer.drain_events().count(), 0);
    for snapshot in balancer.iter_snapshots() {
        assert!(snapshot.latency.unwrap() < duration_ms(12), "{snapshot:?}");
    }
}

#[test]
fn snapshot_restores_health_latency_and_slow_start_on_another_clock() {
    let options = BalancerOptions { uses_health_checks: true, ..BalancerOptions::default() };
    let mut old = create_balancer(3, options.clone());
    let now = at_millis(0);
    let start_attempt = |balancer: &mut Balancer<usize>, endpoint| {
        balancer.resume_attempt(now, &endpoint, PickContext::default()).unwrap()
    };
    let attempt = start_attempt(&mut old, 0);
    old.finish_attempt(at_millis(10), attempt, Outcome::Success);
    old.record_health_check(now, &1, false);
    for _ in 0..2 {
        let attempt = start_attempt(&mut old, 2);
        old.record_connect_failure(now, attempt);
    }
    old.set_endpoints(now, (0..4).map(create_endpoint));
    old.tick(at_millis(5000));

    let mut new = create_balancer(4, options);
    let snapshot = old.capture_snapshot(at_millis(5000), usize::to_string);
    new.restore_snapshot(at_millis(900_000), &snapshot, usize::to_string);
    // The requests without a response belong to the old process.
    let format_state = |balancer: &Balancer<usize>| {
        let snapshots = balancer.iter_snapshots().map(|mut snapshot| {
            snapshot.unanswered_since = None;
            snapshot
        });
        format!("{:?}", snapshots.collect::<Vec<_>>())
    };
    assert_eq!(format_state(&new), format_state(&old));
    let reasons: Vec<_> = new.iter_snapshots().filter_map(|state| state.ejection_reason).collect();
    assert_eq!(reasons, [EjectionReason::FailedHealthChecks, EjectionReason::Unreachable]);
}
