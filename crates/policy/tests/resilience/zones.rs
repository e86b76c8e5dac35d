//! Zone-aware balancing. The gateway is in zone `a`, which has the first half of the endpoints.

use seawall_policy::balance::{BalancerEndpoint, BalancerOptions};

use crate::get_seeds;
use crate::simulation::{EndpointBehavior, Simulation, create_endpoint, sample_uniform};

const FAULTS: [EndpointBehavior; 3] =
    [EndpointBehavior::Refuse, EndpointBehavior::Hang, EndpointBehavior::Error(0.001)];

fn create_two_zone_simulation(zone_size: usize) -> Simulation {
    let zone = |index| Some(if index < zone_size { "a" } else { "b" }.to_owned());
    Simulation {
        endpoints: (0..2 * zone_size)
            .map(|index| BalancerEndpoint { zone: zone(index), ..create_endpoint(index) })
            .collect(),
        options: BalancerOptions { local_zone: zone(0), ..BalancerOptions::default() },
        write_ratio: 0.2,
        duration_seconds: 30.0,
        ..Simulation::default()
    }
}

#[test]
fn traffic_leaves_a_failed_zone_within_three_seconds_and_returns_gradually() {
    for (fault, zone_size) in
        FAULTS.into_iter().flat_map(|fault| [1, 3].map(|zone_size| (fault, zone_size)))
    {
        let mut max_failover_seconds = 0.0f64;
        for (seed, fault_start) in get_seeds().zip([0.0, 3.0].into_iter().cycle()) {
            let report = create_two_zone_simulation(zone_size).run(seed, |attempt, rng| {
                let is_faulty =
                    attempt.endpoint < zone_size && (fault_start..7.0).contains(&attempt.time);
                if is_faulty { fault } else { EndpointBehavior::Ok(sample_uniform(0.01, rng)) }
            });
            let get_local_ratio = |period| report.get_traffic_ratio(0..zone_size, period);
            let failover_seconds = (0..40)
                .map(|tenths| f64::from(tenths) / 10.0)
                .find(|delay| get_local_ratio(fault_start + delay..7.0) < 0.01);
            max_failover_seconds = max_failover_seconds.max(failover_seconds.unwrap_or(f64::MAX));
            assert!(
                get_local_ratio(7.0..10.0) < 0.4 && get_local_ratio(27.0..30.0) == 1.0,
                "{fault:?}, seed {seed}"
            );
            assert!(fault != EndpointBehavior::Refuse || report.failure_times.is_empty());
        }
        println!("{fault:?}, {zone_size} per zone: failover after {max_failover_seconds} s");
        assert!(max_failover_seconds < 3.0, "{fault:?}");
    }
}

#[test]
fn large_failed_zone_loses_its_traffic_despite_the_ejection_cap() {
    for fault in [EndpointBehavior::Refuse, EndpointBehavior::Hang] {
        let mut simulation =
            Simulation { duration_seconds: 35.0, ..create_two_zone_simulation(500) };
        simulation.options.max_ejected_ratio = 0.1;
        let report = simulation.run(1, |attempt, _| {
            let is_faulty = attempt.endpoint < 500 && (2.0..8.0).contains(&attempt.time);
            if is_faulty { fault } else { EndpointBehavior::Ok(0.01) }
        });
        assert!(report.get_traffic_ratio(0..500, 4.0..8.0) < 0.015, "{fault:?}");
        assert!(report.get_traffic_ratio(0..500, 30.0..35.0) > 0.99, "{fault:?}");
    }
}

#[test]
fn spillover_ratio_equals_the_ratio_of_failed_local_endpoints() {
    for failed_count in 0..4 {
        let respond = |endpoint| {
            if endpoint < failed_count {
                EndpointBehavior::Refuse
            } else {
                EndpointBehavior::Ok(0.002)
            }
        };
        let spillover_ratio = create_two_zone_simulation(4)
            .run(1, |attempt, _| respond(attempt.endpoint))
            .get_traffic_ratio(4..8, 1.0..30.0);
        assert!(
            (spillover_ratio - failed_count as f64 / 4.0).abs() < 0.04,
            "{failed_count} failed: {spillover_ratio}"
        );
    }
}

#[test]
fn remote_zone_is_not_ejected_for_its_network_latency() {
    let report = create_two_zone_simulation(3).run(1, |attempt, _| match attempt.endpoint {
        0 => EndpointBehavior::Refuse,
        1 | 2 => EndpointBehavior::Ok(0.002),
        _ => EndpointBehavior::Ok(0.05),
    });
    assert!(report.ejections.iter().all(|&(endpoint, _)| endpoint == 0));
}

#[test]
fn a_standby_serves_only_while_no_active_endpoint_can() {
    for fault in FAULTS {
        let mut simulation = Simulation { duration_seconds: 50.0, ..Simulation::default() };
        simulation.endpoints[2].is_standby = true;
        let report = simulation.run(1, |attempt, _| match attempt.endpoint {
            0 if (1.0..12.0).contains(&attempt.time) => fault,
            1 if (6.0..12.0).contains(&attempt.time) => fault,
            _ => EndpointBehavior::Ok(0.01),
        });
        let get_standby_ratio = |period| report.get_traffic_ratio(2..3, period);
        assert_eq!(
            [get_standby_ratio(0.0..6.0), get_standby_ratio(40.0..50.0)],
            [0.0, 0.0],
            "{fault:?}"
        );
        assert!(get_standby_ratio(9.0..12.0) > 0.99, "{fault:?}");
    }
}
