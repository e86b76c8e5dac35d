//! Traffic that looks like an overload for a moment, and must not be shed.

use crate::results::{RequestOutcome, Run};
use crate::scenario::{Behavior, Flow, Phase, Scenario, Senders, SessionPlan};
use crate::simulation::simulate;

/// Simulates `phases` for clients that never disconnect.
fn simulate_without_disconnects(phases: impl Into<Vec<Phase>>) -> impl Iterator<Item = Run> {
    let scenario = Scenario { has_disconnects: false, ..Scenario::new(60.0, phases) };
    (0..8).map(move |seed| simulate(&scenario, seed))
}

#[test]
fn a_burst_is_served_whatever_came_before_it() {
    for (worker_count, service_time, max_latency) in
        [(1000, 0.05, 0.8), (1000, 1.0, 14.0), (8, 0.02, 1.8), (2, 0.006, 2.4)]
    {
        let idle = Phase::new(1.0, 0.0, worker_count, service_time);
        let light = idle
            .with_duration(100.0 * service_time)
            .with_flow(|flow| flow.rate = 0.5 / service_time);
        let burst = idle.with_flow(|flow| flow.burst_size = 500);
        for before in
            [vec![idle.clone()], vec![light.clone()], vec![light, idle.with_duration(3600.0)]]
        {
            for run in simulate_without_disconnects([before.clone(), vec![burst.clone()]].concat())
            {
                assert_eq!(run.count_shed(), 0, "{worker_count} workers after {before:?}");
                let latency = run.get_max_latency();
                assert!(
                    latency < max_latency,
                    "{latency} s for {worker_count} workers after {before:?}"
                );
            }
        }
    }
}

#[test]
fn a_burst_after_a_long_pause_hardly_waits() {
    let idle = Phase::new(60.0, 0.0, 1000, 0.2).with_flow(|flow| flow.sigma = 0.0);
    let phases = [
        idle.with_flow(|flow| flow.rate = 2.0),
        idle.clone(),
        idle.with_flow(|flow| flow.burst_size = 500),
    ];
    for run in simulate_without_disconnects(phases) {
        assert!(run.get_max_latency() < 0.26, "{} s", run.get_max_latency());
    }
}

#[test]
fn a_hundredfold_slowdown_without_a_queue_is_followed() {
    for run in simulate_without_disconnects([
        Phase::new(3.0, 100.0, 1000, 0.02),
        Phase::new(30.0, 100.0, 1000, 2.0),
    ]) {
        assert_eq!(run.count_shed(), 0);
    }
}

#[test]
fn closed_loop_clients_on_a_busy_processor_are_neither_shed_nor_starved() {
    for service_time in [0.000_02, 0.000_1, 0.002] {
        let phase = Phase::new((1e5f64 * service_time).min(8.0), 0.0, 1, service_time)
            .with_pool(|pool| (pool.pause, pool.pause_period) = (0.05, 0.5));
        for (seed, senders) in
            (0..4).zip([Senders::Anonymous, Senders::Crowd(128)].into_iter().cycle())
        {
            let phases = [
                phase.with_duration(0.0),
                phase.with_flow(|flow| (flow.client_count, flow.senders) = (128, senders)),
            ];
            let run = simulate(&Scenario { tick: 0.000_05, ..Scenario::new(2.0, phases) }, seed);
            assert_eq!(run.count_shed(), 0, "at {service_time} s");
            let latency = run.get_max_latency();
            assert!(
                run.compute_success_ratio(|_| true) > 0.999 && latency < 1.0,
                "{latency} s at {service_time} s"
            );
            let utilization = run.iter_scored().count() as f64 * service_time / phase.duration;
            assert!(utilization > 0.8, "utilization {utilization} at {service_time} s");
        }
    }
}

#[test]
fn closed_loop_clients_share_an_overloaded_upstream() {
    let baseline = Phase::new(3.0, 280.0, 8, 0.02);
    let overload =
        baseline.with_duration(18.0).with_flow(|flow| (flow.rate, flow.client_count) = (600.0, 20));
    for run in simulate_without_disconnects([baseline, overload]) {
        let mut served_counts = [0; 20];
        let served =
            run.iter_scored().filter(|request| request.outcome == Some(RequestOutcome::Served));
        served
            .filter_map(|request| request.client)
            .for_each(|client| served_counts[client as usize] += 1);
        assert!(served_counts.iter().all(|&count| count >= 30), "{served_counts:?}");
    }
}

#[test]
fn fast_failures_do_not_become_the_baseline() {
    let baseline = Phase::new(3.0, 600.0, 50, 0.05);
    let failing = baseline.with_flow(|flow| flow.behavior = Behavior::Fail);
    for first in [&baseline, &failing] {
        for run in simulate_without_disconnects([first.clone(), failing.clone(), baseline.clone()])
        {
            let baseline = run.statuses[2].baseline_latency.unwrap().as_secs_f64();
            assert_eq!(run.count_shed(), 0);
            assert!((0.04..0.065).contains(&baseline), "baseline {baseline}");
        }
    }
}

#[test]
fn a_shift_toward_a_slow_route_is_not_taken_for_a_queue() {
    let baseline = Phase::new(5.0, 500.0, 9000, 0.035)
        .with_flow(|flow| (flow.slow_ratio, flow.slow_factor) = (0.05, 30.0));
    let shifted = baseline.with_duration(12.0).with_flow(|flow| flow.slow_ratio = 0.7);
    for run in simulate_without_disconnects([baseline, shifted]) {
        assert_eq!(run.count_shed(), 0);
    }
}

#[test]
fn ten_thousand_closed_loop_clients_are_not_shed() {
    let phase = Phase::new(1.0, 0.0, 1, 0.000_02);
    let phases = [phase.with_duration(0.0), phase.with_flow(|flow| flow.client_count = 10_000)];
    assert_eq!(
        simulate(&Scenario { tick: 0.000_05, ..Scenario::new(2.0, phases) }, 0).count_shed(),
        0
    );
}

#[test]
fn polls_that_their_clients_always_cancel_are_not_limited_beside_sparse_successes() {
    let polls = Flow { sigma: 0.0, deadline: Some(3.0), ..Flow::new(50.0, 30.0) };
    let phase = Phase::new(60.0, 2.0, 100, 0.02).with_extra_flow(polls);
    for seed in 0..8 {
        let run = simulate(&Scenario::new(0.5, [phase.with_duration(0.0), phase.clone()]), seed);
        assert_eq!(run.count_shed(), 0, "seed {seed}");
    }
}

#[test]
fn a_sudden_slowdown_with_spare_capacity_regains_its_request_rate() {
    let alone = Phase::new(5.0, 150.0, 9000, 0.015).with_flow(|flow| flow.sigma = 0.15);
    // Beside a class that stays on time, it is first isolated as hanging.
    let with_neighbor =
        alone.with_flow(|flow| flow.rate = 40.0).with_extra_flow(Flow::new(100.0, 0.01));
    for (before, service_time, deadline, min_ratio) in
        [(alone, 0.6, 1.5, 0.98), (with_neighbor, 3.0, 6.0, 0.85)]
    {
        let after = before.with_duration(14.0).with_flow(|flow| flow.service_time = service_time);
        let scenario = Scenario::new(deadline, [before, after]);
        let get_ratio =
            |seed| simulate(&scenario, seed).compute_success_ratio(|request| request.flow == 0);
        let mean_ratio = (0..20).map(get_ratio).sum::<f64>() / 20.0;
        assert!(mean_ratio > min_ratio, "{mean_ratio} at {service_time} s");
    }
}

#[test]
fn polls_that_their_clients_always_cancel_are_not_shed_as_the_only_traffic() {
    for (rate, deadline) in [(5.0, 8.0), (30.0, 1.5), (1000.0, 0.5)] {
        let flows = vec![Flow { sigma: 0.0, ..Flow::new(rate, 30.0) }];
        let phase = Phase { duration: 40.0, pools: Vec::new(), flows };
        let run = simulate(&Scenario::new(deadline, [phase.with_duration(0.0), phase]), 0);
        assert_eq!(run.count_shed(), 0, "at {rate} requests/s");
    }
}

#[test]
fn page_loads_of_new_callers_are_not_shed_after_a_start() {
    let plan = SessionPlan { steps: &[1, 12], think_time: 0.1, has_asset_class: false };
    let phase = Phase::new(3.0, 18.0, 8, 0.02).with_sessions(plan);
    for gateway_count in [1, 3] {
        let phases = [phase.with_duration(0.0), phase.clone()];
        let scenario = Scenario { gateway_count, ..Scenario::new(1.0, phases) };
        for seed in 0..30 {
            assert_eq!(simulate(&scenario, seed).count_shed(), 0, "{gateway_count}, seed {seed}");
        }
    }
}

#[test]
fn polls_that_are_rarely_answered_are_not_limited_permanently() {
    // Few of these latencies are below the deadline.
    for (service_time, sigma) in [(60.0, 1.2), (12.0, 0.6), (10.0, 1.0)] {
        let flows = vec![Flow { sigma, ..Flow::new(40.0, service_time) }];
        let phase = Phase { duration: 60.0, pools: Vec::new(), flows };
        let scenario = Scenario::new(3.0, [phase.with_duration(0.0), phase.clone(), phase]);
        for seed in 0..12 {
            let run = simulate(&scenario, seed);
            let pass_through = simulate(&Scenario { gateway_count: 0, ..scenario.clone() }, seed);
            let [ratio, expected] = [&run, &pass_through]
                .map(|run| run.compute_success_ratio(|request| request.phase == 2));
            let label = format!("{service_time} s, seed {seed}");
            assert_eq!(run.count_shed(), 0, "{label}");
            assert!(ratio > 0.9 * expected, "{ratio} of {expected} at {label}");
        }
    }
}

#[test]
fn overtaken_requests_are_not_shed_from_a_short_backlog() {
    let plan = SessionPlan { steps: &[1, 12], think_time: 0.05, has_asset_class: true };
    for senders in [Senders::Anonymous, Senders::Crowd(20), Senders::Crowd(u64::MAX)] {
        let phase = Phase::new(5.0, 0.0, 8, 0.02).with_sessions(plan).with_load(0.9 / 13.0);
        let phase = phase.with_flow(|flow| flow.senders = senders);
        let mut max_latencies = Vec::new();
        for run in simulate_without_disconnects([phase.clone(), phase.with_duration(40.0)]) {
            assert_eq!(run.count_shed(), 0, "for {senders:?}");
            max_latencies.push(run.get_max_latency());
        }
        // About one run in 50 has such a latency by chance.
        let outlier_count = max_latencies.iter().filter(|&&latency| latency >= 5.0).count();
        assert!(outlier_count <= 1, "{max_latencies:?} s for {senders:?}");
    }
}

#[test]
fn a_burst_of_six_seconds_of_work_is_served() {
    let baseline = Phase::new(5.0, 20.0, 8, 0.04);
    let burst = baseline.with_duration(12.0).with_flow(|flow| flow.burst_size = 1200);
    for run in simulate_without_disconnects([baseline, burst]) {
        assert_eq!(run.count_shed(), 0);
    }
}

#[test]
fn a_burst_of_slow_requests_hardly_delays_the_fast_ones_of_its_class() {
    for (rate, service_time, burst_size, slow_time, other_rate) in [
        (15.0, 0.01, 40, 3.0, 0.0),
        (10.0, 0.03, 60, 8.0, 0.0),
        (100.0, 0.005, 200, 2.0, 0.0),
        (15.0, 0.01, 40, 3.0, 20.0),
    ] {
        let slow_flow = Flow { shares_classes: true, ..Flow::new(0.0, slow_time) };
        let calm = Phase::new(10.0, rate, 1000, service_time)
            .with_extra_flow(slow_flow)
            .with_extra_flow(Flow::new(other_rate, 0.02));
        let mut burst = calm.with_duration(20.0);
        burst.flows[1].burst_size = burst_size;
        for run in simulate_without_disconnects([calm, burst]) {
            let fast_requests = run.iter_scored().filter(|request| request.flow == 0);
            let delayed_count = fast_requests.filter(|request| request.latency > 0.25).count();
            assert_eq!(run.count_shed(), 0, "at {rate} requests/s");
            assert!(delayed_count <= 6, "{delayed_count} were delayed at {rate} requests/s");
        }
    }
}

#[test]
fn slow_requests_of_one_caller_are_not_shed_while_the_others_are_on_time() {
    let slow_flow =
        Flow { shares_classes: true, senders: Senders::Crowd(1), ..Flow::new(0.0, 3.0) };
    let calm = Phase::new(10.0, 15.0, 1000, 0.01)
        .with_flow(|flow| flow.senders = Senders::Crowd(40))
        .with_extra_flow(slow_flow);
    let mut burst = calm.with_duration(1.0);
    burst.flows[1].rate = 40.0;
    for run in simulate_without_disconnects([calm.clone(), burst, calm]) {
        assert_eq!(run.count_shed(), 0);
    }
}

#[test]
fn bursts_on_row_locks_hardly_delay_the_other_callers() {
    for (other_caller_count, lock_count, burst_size, lock_time, burst_duration) in [
        (40, 1, 100.0, 0.04, 0.01),
        (1, 1, 100.0, 0.04, 0.2),
        (5, 1, 30.0, 0.2, 0.5),
        (40, 1, 150.0, 0.02, 1.0),
        (40, 2, 60.0, 0.04, 0.2),
    ] {
        let locked_flow =
            Flow { shares_classes: true, senders: Senders::Crowd(1), ..Flow::new(0.0, lock_time) };
        let others = Phase::new(10.0, 15.0, 1000, 0.04)
            .with_flow(|flow| flow.senders = Senders::Crowd(other_caller_count));
        let calm = (0..lock_count).fold(others, |phase, _| phase.with_extra_pool(1, locked_flow));
        let mut burst = calm.with_duration(burst_duration);
        burst.flows[1..].iter_mut().for_each(|flow| flow.rate = burst_size / burst_duration);
        let label = format!("lock_count={lock_count}, burst_size={burst_size}");
        let mut delayed_count = 0;
        for run in simulate_without_disconnects([calm.clone(), burst, calm]) {
            let others = run.iter_scored().filter(|request| request.flow == 0);
            delayed_count += others.filter(|request| request.latency > 0.25).count();
            assert_eq!(run.count_shed(), 0, "{label}");
        }
        assert!(delayed_count <= 8, "{delayed_count} were delayed at {label}");
    }
}
