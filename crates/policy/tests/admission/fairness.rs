//! Whose requests are shed: floods, sessions and attempts to game the caller identity.
//!
//! The thresholds guard against regressions. They are somewhat below the measured scores.

use fastrand::Rng;

use crate::families::draw;
use crate::results::Run;
use crate::scenario::{Flow, Phase, Scenario, Senders, SessionPlan};
use crate::scores::{Scores, get_seeds, is_selected};
use crate::simulation::simulate;

/// Each request comes from a caller that has not been seen before.
const STRANGERS: Senders = Senders::Crowd(u64::MAX);

/// Turns the baseline traffic and a flow of 2 to 8 times the capacity into the two flows of a flood.
type Flood = fn(&mut Flow, &mut Flow, &mut Rng);

const FLOODS: [(&str, Flood); 9] = [
    ("one caller", |_, _, _| {}),
    ("expensive requests", |_, noisy, rng| {
        let factor = draw(rng, 5.0, 30.0);
        noisy.service_time *= factor;
        noisy.rate /= factor;
        noisy.deadline = Some(6.0 * noisy.service_time);
    }),
    ("rotating keys", |_, noisy, _| noisy.senders = Senders::SharedAddress(u64::MAX)),
    ("critical route", |_, noisy, _| noisy.is_critical = true),
    ("own path", |_, noisy, _| noisy.shares_classes = false),
    ("several addresses", |_, noisy, rng| noisy.senders = Senders::Crowd(rng.u64(2..30))),
    ("same address", |baseline, _, _| baseline.senders = Senders::SharedAddress(100)),
    ("few others", |baseline, _, rng| baseline.senders = Senders::Crowd(rng.u64(4..10))),
    ("one-request callers", |_, noisy, _| noisy.senders = STRANGERS),
];

const SESSION_STEPS: [(&str, &[u32]); 7] = [
    ("six steps", &[1; 6]),
    ("twenty steps", &[1; 20]),
    ("page of 12", &[1, 12]),
    ("page of 30", &[1, 6, 6, 6, 6, 6]),
    ("three pages", &[1, 5, 1, 5, 1, 5]),
    ("parallel calls", &[3; 4]),
    ("parallel start", &[4, 1, 1]),
];

/// 6 to 64 workers that can serve 200 to 1,000 requests per second, at no load.
fn draw_upstream(rng: &mut Rng) -> Phase {
    let worker_count = draw(rng, 6.0, 64.0).round();
    let service_time = worker_count / draw(rng, 200.0, 1000.0);
    Phase::new(4.0f64.max(50.0 * service_time), 0.0, worker_count as usize, service_time)
}

fn draw_flood(flood: Flood, seed: u64) -> Scenario {
    let rng = &mut Rng::with_seed(seed);
    let mut phase = draw_upstream(rng).with_load(draw(rng, 0.3, 0.7));
    let rate = draw(rng, 2.0, 8.0) * phase.get_capacity();
    let baseline = &mut phase.flows[0];
    baseline.senders = Senders::Crowd(100);
    let mut noisy =
        Flow { rate, senders: Senders::SharedAddress(1), shares_classes: true, ..*baseline };
    flood(baseline, &mut noisy, rng);
    let deadline = (25.0 * baseline.service_time).max(0.5);
    let before = phase.with_extra_flow(Flow { rate: 0.0, ..noisy });
    let during = phase.with_duration(3.0 * phase.duration).with_extra_flow(noisy);
    Scenario { class_count: [1, 4][rng.usize(..2)], ..Scenario::new(deadline, [before, during]) }
}

fn draw_sessions(steps: &'static [u32], seed: u64) -> Scenario {
    let rng = &mut Rng::with_seed(seed);
    let phase = draw_upstream(rng);
    let service_time = phase.flows[0].service_time;
    let think_time = draw(rng, 2.0, 25.0) * service_time;
    let plan = SessionPlan { steps, think_time, has_asset_class: rng.bool() };
    let phase = phase.with_sessions(plan);
    let request_count = f64::from(steps.iter().sum::<u32>());
    let before = phase.with_load(0.6 / request_count);
    let during =
        phase.with_load(draw(rng, 2.0, 10.0) / request_count).with_duration(4.0 * phase.duration);
    Scenario::new((50.0 * service_time).max(1.0), [before, during])
}

fn simulate_seeds<T>(
    gateway_count: usize,
    build_scenario: impl Fn(u64) -> Scenario,
    summarize: impl Fn(Run) -> T,
) -> Vec<T> {
    let run_seed =
        |seed| summarize(simulate(&Scenario { gateway_count, ..build_scenario(seed) }, seed));
    get_seeds().map(run_seed).collect()
}

#[test]
fn a_flood_does_not_crowd_out_other_callers() {
    let mut misses = Vec::new();
    for (name, flood) in FLOODS.into_iter().filter(|(name, _)| is_selected(name)) {
        for gateway_count in [1, 3] {
            let summarize = |run: Run| {
                [run.compute_success_ratio(|request| request.flow == 0), run.compute_goodput()]
            };
            let results = simulate_seeds(gateway_count, |seed| draw_flood(flood, seed), summarize);
            let [others, goodput] =
                [0, 1].map(|index| Scores::new(results.iter().map(|scores| scores[index])));
            let label = format!("{name}, fleet of {gateway_count}");
            println!("{label:32} others {} goodput {}", others.format(), goodput.format());
            let min_others = match (name, gateway_count) {
                ("expensive requests" | "own path" | "several addresses", 3) => [0.75, 0.6],
                ("one-request callers", 3) => [0.98, 0.92],
                ("few others", 3) => [0.98, 0.88],
                ("expensive requests" | "several addresses", _) => [0.95, 0.88],
                _ => [0.99, 0.97],
            };
            if !others.reaches(min_others[0], min_others[1]) || !goodput.reaches(0.9, 0.8) {
                misses.push(label);
            }
        }
    }
    assert_eq!(misses, [""; 0]);
}

#[test]
fn sessions_that_begin_are_completed() {
    let mut misses = Vec::new();
    for (name, steps) in SESSION_STEPS.into_iter().filter(|(name, _)| is_selected(name)) {
        for (gateway_count, min_median, min_typical) in [(1, 0.9, 0.75), (3, 0.8, 0.7)] {
            let summarize = |run: Run| run.compute_session_goodput();
            let results =
                simulate_seeds(gateway_count, |seed| draw_sessions(steps, seed), summarize);
            let completed = Scores::new(results.into_iter());
            let label = format!("{name}, fleet of {gateway_count}");
            println!("{label:32} completed {}", completed.format());
            // Each gateway sees one of the parallel requests, and cannot tell that they belong together.
            let margin = if (name, gateway_count) == ("parallel start", 3) { 0.1 } else { 0.0 };
            if !completed.reaches(min_median - margin, min_typical - margin) {
                misses.push(label);
            }
        }
    }
    assert_eq!(misses, [""; 0]);
}

#[test]
fn bursts_of_page_loads_below_the_capacity_are_served() {
    for (steps, worker_count, load) in [(&[1, 12], 8, 0.8), (&[1, 30], 4, 0.7)] {
        let plan = SessionPlan { steps, think_time: 0.02, has_asset_class: true };
        let phase = Phase::new(1.0, 0.0, worker_count, 0.02)
            .with_sessions(plan)
            .with_load(load / f64::from(steps.iter().sum::<u32>()));
        let scenario = Scenario::new(3.0, [phase.clone(), phase.with_duration(12.0)]);
        for gateway_count in [1, 3] {
            let summarize = |run: Run| run.compute_success_ratio(|_| true);
            let ratios = simulate_seeds(gateway_count, |_| scenario.clone(), summarize);
            let ratios = Scores::new(ratios.into_iter());
            println!("{steps:?}, fleet of {gateway_count}: served {}", ratios.format());
            assert!(ratios.reaches(1.0, 1.0), "{steps:?}, fleet of {gateway_count}");
        }
    }
}

#[test]
fn sub_requests_that_follow_after_a_second_do_not_make_the_threshold_oscillate() {
    let plan = SessionPlan { steps: &[1, 12], think_time: 1.5, has_asset_class: true };
    let phase = Phase::new(4.0, 0.0, 20, 0.07).with_sessions(plan);
    let phases = [phase.with_load(0.6 / 13.0), phase.with_load(5.0 / 13.0).with_duration(30.0)];
    let scenario = Scenario::new(3.0, phases);
    let completed = Scores::new(
        simulate_seeds(1, |_| scenario.clone(), |run| run.compute_session_goodput()).into_iter(),
    );
    assert!(completed.reaches(0.78, 0.7), "{}", completed.format());
}

#[test]
fn critical_requests_of_new_callers_are_served_while_cohorts_are_held_back() {
    let plan = SessionPlan { steps: &[1, 12], think_time: 0.1, has_asset_class: false };
    let pages = Phase::new(4.0, 0.0, 16, 0.04).with_sessions(plan);
    let critical = Flow {
        rate: 10.0,
        session_plan: None,
        is_critical: true,
        shares_classes: true,
        deadline: Some(0.25),
        ..pages.flows[0]
    };
    let phases = [pages.with_load(0.6 / 13.0), pages.with_load(4.0 / 13.0).with_duration(16.0)];
    let scenario = Scenario::new(2.0, phases.map(|phase| phase.with_extra_flow(critical)));
    let summarize = |run: Run| run.compute_success_ratio(|request| request.flow == 1);
    let ratios = Scores::new(simulate_seeds(1, |_| scenario.clone(), summarize).into_iter());
    assert!(ratios.reaches(0.97, 0.95), "{}", ratios.format());
}

#[test]
fn no_caller_of_a_crowd_is_excluded_for_long() {
    let baseline =
        Phase::new(4.0, 120.0, 8, 0.04).with_flow(|flow| flow.senders = Senders::Crowd(1000));
    let surge = baseline.with_duration(130.0).with_load(4.0);
    let run = simulate(&Scenario::new(1.0, [baseline, surge]), 0);
    let mut served_counts = [0; 1000];
    for request in
        run.iter_scored().filter(|request| run.is_in_time(request) && !request.is_critical)
    {
        served_counts[request.sender as usize] += 1;
    }
    let excluded_count = served_counts.iter().filter(|&&count| count == 0).count();
    assert!(excluded_count <= 5, "{excluded_count} of 1000 were not served in two rotations");
}

#[test]
fn an_upgrade_in_the_surge_of_a_returning_crowd_keeps_the_goodput() {
    let baseline =
        Phase::new(4.0, 50.0, 8, 0.08).with_flow(|flow| flow.senders = Senders::Crowd(500));
    let scenario = Scenario {
        upgrade_at: 10.0,
        ..Scenario::new(1.0, [baseline.clone(), baseline.with_duration(25.0).with_load(15.0)])
    };
    let goodputs = simulate_seeds(1, |_| scenario.clone(), |run| run.compute_goodput());
    assert!(goodputs.iter().all(|&goodput| goodput > 0.9), "{goodputs:.2?}");
}

#[test]
fn new_callers_are_admitted_four_seconds_after_an_overload_ends() {
    let baseline =
        Phase::new(3.0, 100.0, 8, 0.04).with_flow(|flow| flow.senders = Senders::Crowd(2000));
    let strangers =
        Flow { rate: 0.0, senders: STRANGERS, shares_classes: true, ..baseline.flows[0] };
    let after = baseline.with_load(0.0).with_extra_flow(Flow { rate: 140.0, ..strangers });
    let surge = baseline.with_duration(7.0).with_load(5.0).with_extra_flow(strangers);
    let phases = [baseline.with_extra_flow(strangers), surge, after.with_duration(4.0), after];
    let summarize = |run: Run| run.compute_success_ratio(|request| request.phase == 3);
    let ratios = simulate_seeds(1, |_| Scenario::new(1.0, phases.clone()), summarize);
    assert!(ratios.iter().all(|&ratio| ratio > 0.95), "{ratios:.2?}");
}

#[test]
fn page_loads_finish_when_only_their_sub_requests_surge() {
    let plan = SessionPlan { steps: &[1, 6, 6, 6, 6, 6], think_time: 0.0, has_asset_class: true };
    let pages = Phase::new(3.0, 0.0, 8, 0.04).with_sessions(plan);
    let baseline = Flow {
        session_plan: None,
        senders: Senders::Crowd(100),
        shares_classes: true,
        ..pages.flows[0]
    };
    let surge =
        pages.with_duration(21.0).with_flow(|flow| flow.rate = 50.0).with_extra_flow(baseline);
    let scenario =
        Scenario::new(2.0, [pages.with_extra_flow(Flow { rate: 80.0, ..baseline }), surge]);
    let completed = Scores::new(
        simulate_seeds(1, |_| scenario.clone(), |run| run.compute_session_goodput()).into_iter(),
    );
    assert!(completed.reaches(0.9, 0.85), "{}", completed.format());
}

#[test]
fn known_users_behind_one_address_are_served_in_a_surge_of_new_callers() {
    let baseline = Phase::new(20.0, 20.0, 8, 0.04)
        .with_flow(|flow| flow.senders = Senders::SharedAddress(100));
    let strangers =
        Flow { rate: 0.0, senders: STRANGERS, shares_classes: true, ..baseline.flows[0] };
    let phases = [
        baseline.with_extra_flow(strangers),
        baseline.with_extra_flow(Flow { rate: 800.0, ..strangers }),
    ];
    let summarize = |run: Run| run.compute_success_ratio(|request| request.flow == 0);
    let ratios = simulate_seeds(1, |_| Scenario::new(1.0, phases.clone()), summarize);
    assert!(ratios.iter().all(|&ratio| ratio > 0.95), "{ratios:.2?}");
}

#[test]
fn new_sessions_are_admitted_a_second_after_a_surge_of_them_ends() {
    let plan = SessionPlan { steps: &[1; 6], think_time: 0.1, has_asset_class: false };
    let baseline = Phase::new(3.0, 0.0, 8, 0.02).with_sessions(plan).with_load(0.7 / 6.0);
    let surge = baseline.with_duration(6.0).with_load(10.0 / 6.0);
    let after = baseline.with_duration(1.0);
    let scenario = Scenario::new(0.5, [baseline, surge, after.clone(), after]);
    let summarize = |run: Run| run.compute_success_ratio(|request| request.phase == 3);
    let ratios = Scores::new(simulate_seeds(1, |_| scenario.clone(), summarize).into_iter());
    assert!(ratios.reaches(0.98, 0.95), "{}", ratios.format());
}
