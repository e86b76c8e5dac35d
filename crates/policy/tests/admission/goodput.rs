//! Goodput in overloads, and the comparison with a pass-through proxy in healthy traffic.

use crate::families::{Family, HEALTHY, OVERLOADS, build_collapse, build_storms, draw_scenario};
use crate::results::Run;
use crate::scenario::{Phase, Scenario, Senders};
use crate::scores::{Scores, get_seeds, is_selected};
use crate::simulation::simulate;

struct Measurement {
    goodput: Scores,
    critical: Scores,
    shedding_run_count: usize,
}

fn measure_goodput(name: &str, build_scenario: impl Fn(u64) -> Scenario) -> Measurement {
    let summarize = |run: Run| {
        let critical = run.compute_success_ratio(|request| request.is_critical);
        (run.compute_goodput(), critical, run.count_shed() > 0)
    };
    let results: Vec<_> =
        get_seeds().map(|seed| summarize(simulate(&build_scenario(seed), seed))).collect();
    let goodput = Scores::new(results.iter().map(|&(goodput, ..)| goodput));
    let critical = Scores::new(results.iter().map(|&(_, critical, _)| critical));
    println!("{name:22} goodput {} critical {}", goodput.format(), critical.format());
    let shedding_run_count = results.iter().filter(|&&(.., has_shed)| has_shed).count();
    Measurement { goodput, critical, shedding_run_count }
}

/// The success ratio of the worst flow, minus what a pass-through proxy gets for that flow.
fn compare_with_pass_through(family: Family, seed: u64) -> f64 {
    let scenario = draw_scenario(family, seed);
    let run = simulate(&scenario, seed);
    let pass_through = simulate(&Scenario { gateway_count: 0, ..scenario.clone() }, seed);
    let get_difference = |flow| {
        run.compute_success_ratio(|request| request.flow == flow)
            - pass_through.compute_success_ratio(|request| request.flow == flow)
    };
    (0..scenario.phases[0].flows.len()).map(get_difference).fold(f64::INFINITY, f64::min)
}

#[test]
fn fixed_storms_keep_their_goodput_alone_and_in_fleets() {
    let mut misses = Vec::new();
    for (name, scenario) in build_storms().into_iter().filter(|(name, _)| is_selected(name)) {
        for gateway_count in [1, 3, 10] {
            let label = format!("{name}, fleet of {gateway_count}");
            let Measurement { goodput, critical, shedding_run_count } =
                measure_goodput(&label, |_| Scenario { gateway_count, ..scenario.clone() });
            let is_large = gateway_count == 10;
            let has_goodput = match name {
                "calm" | "far" | "roomy" => {
                    goodput.reaches(0.999, 0.99) && (is_large || shedding_run_count == 0)
                }
                // Ten gateways fill eight workers' queue before any of them has evidence.
                "thrash" if is_large => goodput.reaches(0.5, 0.3),
                "thrash" => goodput.reaches(0.94, 0.93),
                _ => goodput.reaches(0.97, 0.95),
            };
            let min_critical = if is_large { 0.93 } else { 0.98 };
            let has_critical =
                critical.reaches(min_critical, min_critical) || (is_large && name == "thrash");
            if !has_goodput || !has_critical {
                misses.push(label);
            }
        }
    }
    assert_eq!(misses, [""; 0]);
}

#[test]
fn random_overloads_keep_their_goodput() {
    let mut misses = Vec::new();
    for (name, family) in OVERLOADS.into_iter().filter(|(name, _)| is_selected(name)) {
        let Measurement { goodput, critical, .. } =
            measure_goodput(name, |seed| draw_scenario(family, seed));
        if !goodput.reaches(0.97, 0.9) || !critical.reaches(0.9, 0.6) {
            misses.push(name);
        }
    }
    assert_eq!(misses, [""; 0]);
}

#[test]
fn random_upstreams_recover_from_a_collapse_that_precedes_the_gateway() {
    let build_scenario = |seed| {
        let mut scenario =
            Scenario { has_disconnects: true, ..draw_scenario(build_collapse, seed) };
        // A neighbor that succeeds rules a collapse out.
        scenario.phases.iter_mut().for_each(|phase| phase.flows.truncate(1));
        scenario
    };
    assert!(measure_goodput("collapsed", build_scenario).goodput.reaches(0.97, 0.9));
}

#[test]
fn random_healthy_traffic_is_within_one_point_of_pass_through() {
    let mut misses = Vec::new();
    for (name, family) in HEALTHY.into_iter().filter(|(name, _)| is_selected(name)) {
        let scores = Scores::new(get_seeds().map(|seed| compare_with_pass_through(family, seed)));
        let miss_count = scores.0.iter().filter(|&&(difference, _)| difference < -0.01).count();
        println!("{name:22} difference {} {miss_count} runs below -1", scores.format());
        if miss_count > 0 {
            misses.push(name);
        }
    }
    assert_eq!(misses, [""; 0]);
}

#[test]
fn mild_overloads_keep_their_goodput_if_clients_time_out_without_disconnecting() {
    let baseline = Phase::new(4.0, 120.0, 8, 0.04);
    for load in [1.05, 1.15, 1.3, 1.6] {
        let phases = [baseline.clone(), baseline.with_duration(30.0).with_load(load)];
        let scenario = Scenario { has_disconnects: false, ..Scenario::new(1.0, phases) };
        let label = format!("load {load}");
        assert!(
            measure_goodput(&label, |_| scenario.clone()).goodput.reaches(0.92, 0.9),
            "{label}"
        );
    }
}

#[test]
fn cancellations_do_not_leave_a_slow_upstream_idle() {
    let baseline =
        Phase::new(9.0, 12.0, 60, 3.0).with_flow(|flow| flow.senders = Senders::Crowd(1000));
    let phases = [baseline.clone(), baseline.with_duration(30.0).with_load(5.0)];
    // With these seeds, the first round trip admits three times the upstream's workers.
    for seed in [7, 14, 38] {
        let goodput = simulate(&Scenario::new(9.0, phases.clone()), seed).compute_goodput();
        assert!(goodput > 0.85, "{goodput} with seed {seed}");
    }
}
