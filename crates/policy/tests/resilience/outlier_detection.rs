//! Outlier detection with default options: one of three endpoints fails under 300 requests per
//! second.

use fastrand::Rng;
use seawall_policy::balance::{BalancerOptions, Strategy};

use crate::get_seeds;
use crate::simulation::{
    EndpointBehavior, Report, SimAttempt, Simulation, create_endpoint, sample_exponential,
    sample_uniform,
};

const WHOLE_RUN: std::ops::Range<f64> = 0.0..f64::MAX;

/// The maximum of `measure` over seeds, mean latencies, and a fault from the start or in mid-run.
/// The faulty endpoint's attempts from before its fault are excluded.
fn measure_worst_case(
    simulation: &Simulation,
    fault: impl Fn(SimAttempt, f64) -> EndpointBehavior,
    measure: impl Fn(&Report) -> f64,
) -> f64 {
    let mut samples = Vec::new();
    for mean in [0.001, 0.005, 0.02, 0.05] {
        for fault_start in [0.0, 3.0] {
            for seed in get_seeds() {
                let report = simulation.run(seed, |attempt, rng| {
                    let latency = sample_uniform(mean, rng);
                    let is_faulty = attempt.endpoint == 0 && attempt.time >= fault_start;
                    if is_faulty { fault(attempt, latency) } else { EndpointBehavior::Ok(latency) }
                });
                let calls = report
                    .attempts
                    .iter()
                    .filter(|attempt| attempt.endpoint != 0 || attempt.time >= fault_start);
                samples.push(measure(&Report { attempts: calls.copied().collect(), ..report }));
            }
        }
    }
    let (_, max) = summarize_samples(samples);
    max
}

/// Prints and returns the median and the maximum of `samples`.
fn summarize_samples(mut samples: Vec<f64>) -> (f64, f64) {
    samples.sort_by(f64::total_cmp);
    let median = samples[samples.len() / 2];
    let max = samples[samples.len() - 1];
    println!("median: {:.2}%, worst: {:.2}%", median * 100.0, max * 100.0);
    (median, max)
}

#[test]
fn refusing_endpoint_fails_no_request() {
    let simulation = Simulation { write_ratio: 0.3, ..Simulation::default() };
    assert_eq!(
        measure_worst_case(&simulation, |_, _| EndpointBehavior::Refuse, Report::get_failure_ratio),
        0.0
    );
}

#[test]
fn endpoint_that_responds_503_fails_at_most_two_in_a_thousand_requests() {
    assert!(
        measure_worst_case(
            &Simulation::default(),
            |_, _| EndpointBehavior::Error(0.0002),
            Report::get_failure_ratio
        ) <= 0.002
    );
    assert!(
        measure_worst_case(
            &Simulation::default(),
            |_, latency| EndpointBehavior::Error(latency),
            Report::get_failure_ratio
        ) <= 0.002
    );
}

#[test]
fn hanging_endpoint_fails_at_most_five_in_a_thousand_requests() {
    assert!(
        measure_worst_case(
            &Simulation::default(),
            |_, _| EndpointBehavior::Hang,
            Report::get_failure_ratio
        ) <= 0.005
    );
}

#[test]
fn a_hang_is_avoided_long_before_any_timeout() {
    let simulation = Simulation { client_timeout_seconds: f64::MAX, ..Simulation::default() };
    assert!(
        measure_worst_case(&simulation, |_, _| EndpointBehavior::Hang, Report::get_failure_ratio)
            <= 0.005
    );
}

#[test]
fn an_endpoint_ten_times_slower_stays_out_of_the_99th_percentile() {
    let slow = |_, latency| EndpointBehavior::Ok(latency * 10.0);
    assert!(
        measure_worst_case(&Simulation::default(), slow, |report| report
            .get_traffic_ratio(0..1, WHOLE_RUN))
            < 0.009
    );
}

#[test]
fn an_endpoint_that_fails_only_writes_gets_few_of_them() {
    let fault = |attempt: SimAttempt, latency| {
        if attempt.is_write {
            EndpointBehavior::Error(0.0002)
        } else {
            EndpointBehavior::Ok(latency)
        }
    };
    for write_ratio in [0.2, 1.0] {
        let simulation = Simulation { write_ratio, ..Simulation::default() };
        let get_failed_write_ratio = |report: &Report| report.get_failure_ratio() / write_ratio;
        assert!(measure_worst_case(&simulation, fault, get_failed_write_ratio) < 0.05);
    }
}

#[test]
fn round_robin_ejects_a_hanging_endpoint() {
    let options = BalancerOptions { strategy: Strategy::RoundRobin, ..BalancerOptions::default() };
    let simulation = Simulation { options, ..Simulation::default() };
    assert!(
        measure_worst_case(
            &simulation,
            |_, _| EndpointBehavior::Hang,
            |report| report.get_traffic_ratio(0..1, 4.5..10.0)
        ) < 0.005
    );
}

#[test]
fn recovery_probes_are_rare_and_are_reads() {
    let simulation =
        Simulation { write_ratio: 0.8, duration_seconds: 60.0, ..Simulation::default() };
    let report = simulation.run(1, |attempt, _| {
        if attempt.endpoint == 0 { EndpointBehavior::Hang } else { EndpointBehavior::Ok(0.02) }
    });
    let probes: Vec<_> = report
        .attempts
        .iter()
        .filter(|attempt| attempt.endpoint == 0 && attempt.time > 2.0)
        .collect();
    assert!((3..=6).contains(&probes.len()), "{} probes", probes.len());
    assert!(probes.iter().all(|attempt| !attempt.is_write));
}

#[test]
fn recovered_endpoint_regains_its_traffic_gradually() {
    for fault in [
        EndpointBehavior::Refuse,
        EndpointBehavior::Hang,
        EndpointBehavior::Error(0.001),
        EndpointBehavior::Ok(0.1),
    ] {
        let report =
            Simulation { duration_seconds: 25.0, ..Simulation::default() }.run(1, |attempt, _| {
                if attempt.endpoint == 0 && attempt.time < 3.0 {
                    fault
                } else {
                    EndpointBehavior::Ok(0.01)
                }
            });
        let early = report.get_traffic_ratio(0..1, 3.0..8.0);
        let late = report.get_traffic_ratio(0..1, 20.0..25.0);
        assert!(early > 0.0 && early < 0.2 && late > 0.29, "{fault:?}: {early}, then {late}");
    }
}

/// Simulates identical endpoints, and asserts that none is ejected and that traffic is even.
fn assert_fair(
    simulation: &Simulation,
    respond: impl Fn(SimAttempt, &mut Rng) -> EndpointBehavior,
) {
    let endpoint_count = simulation.endpoints.len();
    let mut max_deviation = 0.0f64;
    for seed in get_seeds() {
        let report = simulation.run(seed, &respond);
        assert_eq!(report.ejections, [], "seed {seed}");
        for index in 0..endpoint_count {
            let relative_load =
                report.get_traffic_ratio(index..index + 1, WHOLE_RUN) * endpoint_count as f64;
            max_deviation = max_deviation.max((relative_load - 1.0).abs());
        }
    }
    println!("maximum deviation from an even split: {:.1}%", max_deviation * 100.0);
    assert!(max_deviation < 0.2);
}

#[test]
fn heavy_tailed_latency_causes_no_ejection() {
    for mean in [0.001, 0.05] {
        assert_fair(&Simulation::default(), |_, rng| {
            EndpointBehavior::Ok(sample_exponential(mean, rng))
        });
        assert_fair(&Simulation::default(), |_, rng| {
            EndpointBehavior::Ok(mean / (1.0 - rng.f64()).powf(0.8))
        });
    }
}

#[test]
fn mix_of_fast_and_slow_routes_causes_no_ejection() {
    let simulation = Simulation {
        client_timeout_seconds: 10.0,
        duration_seconds: 60.0,
        ..Simulation::default()
    };
    for (ratio, slow) in [(0.02, 3.0), (0.1, 0.5), (0.5, 0.2)] {
        assert_fair(&simulation, |attempt, rng| {
            EndpointBehavior::Ok(sample_uniform(
                if attempt.class < ratio { slow } else { 0.002 },
                rng,
            ))
        });
    }
}

#[test]
fn errors_on_all_endpoints_cause_no_ejection() {
    for count in [3, 8] {
        let simulation = Simulation {
            endpoints: (0..count).map(create_endpoint).collect(),
            write_ratio: 0.2,
            ..Simulation::default()
        };
        for (ratio, fault_start) in [(0.05, 0.0), (0.4, 0.0), (0.4, 3.0), (1.0, 3.0)] {
            assert_fair(&simulation, |attempt, rng| {
                let is_failure =
                    attempt.class < ratio && (fault_start..7.0).contains(&attempt.time);
                if is_failure {
                    EndpointBehavior::Error(0.0005)
                } else {
                    EndpointBehavior::Ok(sample_uniform(0.02, rng))
                }
            });
        }
    }
}

#[test]
fn high_request_rate_causes_no_false_ejection() {
    for count in [3, 1000] {
        let simulation = Simulation {
            endpoints: (0..count).map(create_endpoint).collect(),
            requests_per_second: 50_000.0,
            duration_seconds: 5.0,
            write_ratio: 0.2,
            ..Simulation::default()
        };
        let report = simulation.run(1, |attempt, rng| match attempt.class {
            ..0.2 => EndpointBehavior::Error(0.001),
            0.2..0.4 => EndpointBehavior::Ok(sample_exponential(0.1, rng)),
            _ => EndpointBehavior::Ok(sample_exponential(0.005, rng)),
        });
        assert_eq!(report.ejections, []);
    }
}

#[test]
fn slow_endpoint_is_detected_despite_high_latency_variance() {
    let ratio = |seed| {
        let mean = |endpoint| if endpoint == 0 { 0.1 } else { 0.01 };
        let report = Simulation::default().run(seed, |attempt, rng| {
            EndpointBehavior::Ok(sample_exponential(mean(attempt.endpoint), rng))
        });
        report.get_traffic_ratio(0..1, WHOLE_RUN)
    };
    let (median, worst) = summarize_samples(get_seeds().map(ratio).collect());
    assert!(median < 0.01 && worst < 0.03);
}

#[test]
fn outlier_is_ejected_at_a_low_request_rate() {
    for fault in [EndpointBehavior::Hang, EndpointBehavior::Error(0.001), EndpointBehavior::Ok(0.5)]
    {
        let report = Simulation {
            requests_per_second: 1.0,
            duration_seconds: 300.0,
            ..Simulation::default()
        }
        .run(
            1,
            |attempt, _| if attempt.endpoint == 0 { fault } else { EndpointBehavior::Ok(0.01) },
        );
        assert!(report.get_traffic_ratio(0..1, 60.0..300.0) < 0.05, "{fault:?}");
    }
}

#[test]
fn slowdown_of_all_endpoints_causes_no_ejection() {
    assert_fair(&Simulation::default(), |attempt, rng| {
        EndpointBehavior::Ok(sample_uniform(if attempt.time < 3.0 { 0.005 } else { 0.2 }, rng))
    });
}

#[test]
fn fast_failing_endpoint_gets_no_extra_traffic_even_if_it_cannot_be_ejected() {
    let simulation = Simulation {
        options: BalancerOptions { max_ejected_ratio: 0.0, ..BalancerOptions::default() },
        ..Simulation::default()
    };
    let report = simulation.run(1, |attempt, _| {
        if attempt.endpoint == 0 {
            EndpointBehavior::Error(0.0001)
        } else {
            EndpointBehavior::Ok(0.05)
        }
    });
    assert_eq!(report.ejections, []);
    assert!(report.get_traffic_ratio(0..1, WHOLE_RUN) < 0.34);
}

#[test]
fn a_somewhat_slower_endpoint_gets_less_without_being_ejected() {
    let report = Simulation::default()
        .run(1, |attempt, _| EndpointBehavior::Ok(if attempt.endpoint == 0 { 0.05 } else { 0.02 }));
    assert_eq!(report.ejections, []);
    assert!((0.05..0.2).contains(&report.get_traffic_ratio(0..1, WHOLE_RUN)));
}

#[test]
fn weights_hold_at_any_load() {
    for latency in [0.0001, 0.003, 0.01, 0.2] {
        let mut simulation = Simulation { duration_seconds: 30.0, ..Simulation::default() };
        simulation.endpoints[0].weight = 6;
        let ratio = simulation
            .run(1, |_, rng| EndpointBehavior::Ok(sample_uniform(latency, rng)))
            .get_traffic_ratio(0..1, WHOLE_RUN);
        println!("{latency} s: {ratio:.3}");
        assert!((ratio - 0.75).abs() < 0.04, "{latency} s: {ratio}");
    }
}
