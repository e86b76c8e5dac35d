//! Ways in which adaptive limits are known to go wrong.

use crate::results::{RequestOutcome, Run};
use crate::scenario::{Behavior, Flow, Overflow, Phase, Scenario, Senders};
use crate::simulation::simulate;

fn simulate_seeds(scenario: Scenario) -> impl Iterator<Item = Run> {
    (0..8).map(move |seed| simulate(&scenario, seed))
}

#[test]
fn measuring_the_baseline_sheds_no_healthy_traffic() {
    let phase = Phase::new(1.0, 0.0, 1000, 0.05).with_flow(|flow| flow.sigma = 0.0);
    let phases = [phase.with_flow(|flow| flow.client_count = 40), phase.with_duration(15.0)];
    for run in simulate_seeds(Scenario::new(1.0, phases)) {
        assert!(run.iter_scored().count() > 11_000);
        assert!(run.iter_scored().all(
            |request| request.outcome == Some(RequestOutcome::Served) && request.latency < 0.06
        ));
    }
}

#[test]
fn protection_does_not_fade_under_lasting_overload() {
    let phase = Phase::new(8.0, 600.0, 10, 0.05);
    for run in simulate_seeds(Scenario {
        has_disconnects: false,
        ..Scenario::new(1.0, vec![phase.clone(); 10])
    }) {
        let collect_latencies = |outcome| {
            let requests = run
                .iter_scored()
                .filter(|request| request.phase == 9 && request.outcome == Some(outcome));
            let mut latencies: Vec<f64> = requests.map(|request| request.latency).collect();
            latencies.sort_by(f64::total_cmp);
            latencies
        };
        let served = collect_latencies(RequestOutcome::Served);
        let shed = collect_latencies(RequestOutcome::Shed);
        assert!(served.len() as f64 >= 190.0 * phase.duration, "{} served", served.len());
        let p99 = served[served.len() * 99 / 100];
        assert!(p99 < 0.25, "p99 of {p99}");
        assert!(shed[shed.len() * 3 / 4] < 0.005, "most rejections are immediate");
        let [early, late] = [1, 9].map(|index| run.statuses[index].baseline_latency.unwrap());
        assert!(late < early.mul_f64(1.25), "the baseline went from {early:?} to {late:?}");
        assert!(run.statuses[9].limit.unwrap() <= 20, "{:?}", run.statuses[9]);
    }
}

#[test]
fn steady_timeouts_take_the_limit_to_its_floor_until_the_upstream_recovers() {
    let baseline = Phase::new(3.0, 200.0, 50, 0.05);
    let hang = baseline.with_duration(2.0).with_flow(|flow| flow.behavior = Behavior::Blackhole);
    let phases = [vec![baseline.clone()], vec![hang; 10], vec![baseline; 2]].concat();
    for run in simulate_seeds(Scenario { upstream_timeout: 0.5, ..Scenario::new(5.0, phases) }) {
        let limits: Vec<u32> =
            run.statuses[..=10].iter().map(|status| status.limit.unwrap()).collect();
        assert!(
            limits.is_sorted_by(|before, after| after <= before) && limits[10] == 1,
            "{limits:?}"
        );
        let iter_shed =
            || run.iter_scored().filter(|request| request.outcome == Some(RequestOutcome::Shed));
        assert!(iter_shed().count() > 3500);
        assert!(
            iter_shed()
                .filter(|request| (2..=9).contains(&request.phase))
                .all(|request| request.latency < 0.05)
        );
        assert!(
            iter_shed().all(|request| request.phase < 12),
            "rejections end within one phase of the recovery"
        );
    }
}

#[test]
fn requests_that_never_end_do_not_exhaust_the_limit() {
    let baseline = Phase::new(3.0, 50.0, 1000, 0.02);
    let hang = baseline
        .with_duration(0.01)
        .with_flow(|flow| (flow.burst_size, flow.behavior) = (8, Behavior::Blackhole));
    let phases = [baseline.clone(), hang, baseline.clone(), baseline];
    for run in simulate_seeds(Scenario {
        has_disconnects: false,
        upstream_timeout: 1e6,
        ..Scenario::new(1.0, phases)
    }) {
        assert_eq!(run.count_shed(), 0);
        assert!(run.statuses[3].in_flight >= 4);
        assert!(
            run.iter_scored()
                .filter(|request| request.phase == 3)
                .all(|request| request.latency < 0.2)
        );
    }
}

#[test]
fn an_upgrade_in_a_surge_keeps_the_goodput() {
    let phases = [
        Phase::new(4.0, 280.0, 8, 0.02),
        Phase::new(5.0, 4200.0, 8, 0.02),
        Phase::new(3.0, 4200.0, 8, 0.02),
    ];
    for run in simulate_seeds(Scenario { upgrade_at: 9.0, ..Scenario::new(0.5, phases) }) {
        let served_count = run
            .iter_scored()
            .filter(|request| request.phase == 2 && run.is_in_time(request))
            .count();
        assert!(served_count > 1100, "{served_count} of 1200");
    }
}

#[test]
fn priorities_hold_in_front_of_an_upstream_that_sheds_load_itself() {
    let baseline =
        Phase::new(4.0, 240.0, 16, 0.04).with_pool(|pool| pool.overflow = Overflow::Reject);
    for run in simulate_seeds(Scenario::new(
        0.5,
        [baseline.clone(), baseline.with_duration(10.0).with_load(4.0)],
    )) {
        let critical = run.compute_success_ratio(|request| request.is_critical);
        assert!(
            critical > 0.93 && run.compute_goodput() > 0.93,
            "critical {critical}, goodput {}",
            run.compute_goodput()
        );
    }
}

#[test]
fn a_locked_table_leaves_workers_of_a_small_pool_to_other_pages() {
    let baseline = Phase::new(4.0, 80.0, 8, 0.005);
    let other = Flow { rate: 30.0, deadline: Some(20.0), is_unscored: true, ..baseline.flows[0] };
    let locked = Flow { behavior: Behavior::Block, ..other };
    let phases =
        [baseline.with_extra_flow(other), baseline.with_duration(10.0).with_extra_flow(locked)];
    for run in simulate_seeds(Scenario::new(1.0, phases)) {
        let ratio = run.compute_success_ratio(|_| true);
        assert!(ratio > 0.99, "{ratio} of the other pages were served");
    }
}

#[test]
fn a_surge_soon_after_the_start_of_a_slow_upstream_is_recognized() {
    let baseline = Phase::new(9.0, 12.0, 60, 3.0);
    let phases = [baseline.clone(), baseline.with_duration(30.0).with_load(5.0)];
    let runs = simulate_seeds(Scenario::new(9.0, phases));
    let goodputs: Vec<_> = runs.map(|run| run.compute_goodput()).collect();
    assert!(goodputs.iter().filter(|&&goodput| goodput < 0.9).count() <= 1, "{goodputs:.2?}");
}

#[test]
fn a_busy_path_that_hung_is_served_soon_after_it_recovers() {
    let other = Flow { is_unscored: true, ..Flow::new(80.0, 0.015) };
    let baseline = Phase::new(4.0, 400.0, 1000, 0.05).with_extra_flow(other);
    let hang = baseline.with_duration(6.0).with_flow(|flow| flow.behavior = Behavior::Blackhole);
    let phases = [baseline.clone(), hang, baseline.with_duration(3.0), baseline];
    for run in simulate_seeds(Scenario::new(2.0, phases)) {
        let ratio = run.compute_success_ratio(|request| request.phase == 3);
        assert!(ratio > 0.99, "{ratio} of the requests were served 3 s after the hang");
    }
}

#[test]
fn returning_callers_do_not_bypass_the_isolation_of_a_hanging_path() {
    let senders = Senders::Crowd(41);
    let baseline = Phase::new(8.0, 10.0, 16, 0.02).with_flow(|flow| flow.senders = senders);
    let other = Flow { is_unscored: true, ..baseline.flows[0] };
    let locked = Flow { behavior: Behavior::Block, ..other };
    let phases =
        [baseline.with_extra_flow(other), baseline.with_duration(30.0).with_extra_flow(locked)];
    for run in simulate_seeds(Scenario::new(3.0, phases)) {
        let ratio = run.compute_success_ratio(|_| true);
        assert!(ratio > 0.99, "{ratio} of the other pages were served");
    }
}
