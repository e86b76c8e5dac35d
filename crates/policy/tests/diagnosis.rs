//! The diagnosis of simulated upstreams, on a fake clock.

use std::time::Duration;

use seawall_policy::Time;
use seawall_policy::alert::AlertSet;
use seawall_policy::breaker::State;
use seawall_policy::diagnosis::{
    CallerSample, Cause, ClassSample, Diagnoser, EndpointSample, Finding, HostSample, Measurements,
    NextStep, RouteSample, SAMPLE_INTERVAL, UpstreamSample, sort_by_rank,
};
use seawall_policy::refusal::Refusal;
use seawall_policy::request_class::RequestClass;
use seawall_policy::slo::RequestOutcome;

const SEED_COUNT: u64 = 30;

/// One class's traffic. Rates are per second.
#[derive(Clone, Copy)]
struct Flow {
    rate: f64,
    /// Requests above this rate are shed.
    capacity: f64,
    /// The median, in seconds. If it is infinite, clients give up.
    latency: f64,
    /// The standard deviation of the latency's natural logarithm.
    sigma: f64,
    failure_ratio: f64,
}

const HEALTHY: Flow =
    Flow { rate: 50.0, capacity: 200.0, latency: 0.02, sigma: 0.5, failure_ratio: 0.0 };
const FROZEN: Flow = Flow { latency: f64::INFINITY, ..HEALTHY };
const QUIET: Flow = Flow { rate: 4.0, ..HEALTHY };

struct Simulation {
    diagnoser: Diagnoser,
    alerts: AlertSet<Cause, Finding>,
    now: Time,
    rng: fastrand::Rng,
    /// Changes each sample before it is diagnosed.
    adjust: fn(Time, &mut Measurements<'_>),
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let rng = fastrand::Rng::with_seed(seed);
        Self {
            diagnoser: Diagnoser::default(),
            alerts: AlertSet::default(),
            now: Time::default(),
            rng,
            adjust: |_, _| {},
        }
    }

    /// Draws a Poisson process.
    fn draw_sample(&mut self, index: usize, flow: Flow) -> ClassSample {
        let rng = &mut self.rng;
        let mut sample =
            ClassSample { class: RequestClass::from_hash(index as u64), ..Default::default() };
        let activity = &mut sample.activity;
        let mut seconds = 0.0;
        loop {
            seconds -= (1.0 - rng.f64()).ln() / flow.rate;
            if seconds >= SAMPLE_INTERVAL.as_secs_f64() {
                sample.in_flight = if flow.latency.is_infinite() { 10 } else { 0 };
                return sample;
            }
            activity.arrived += 1.0;
            if rng.f64() * flow.rate > flow.capacity {
                activity.rejected += 1.0;
            } else if flow.latency.is_infinite() {
                activity.abandoned += 1.0;
            } else if rng.f64() < flow.failure_ratio {
                activity.failed += 1.0;
            } else {
                let normal = (0..12).map(|_| rng.f64()).sum::<f64>() - 6.0;
                activity.succeeded += 1.0;
                activity.record_latency(Duration::from_secs_f64(
                    flow.latency * (flow.sigma * normal).exp(),
                ));
            }
        }
    }

    /// Returns the first finding after each sample. The third flow is a critical route.
    fn run(&mut self, seconds: u64, flows: &[Flow]) -> Vec<Option<Cause>> {
        let mut first_causes = Vec::new();
        for _ in 0..2 * seconds {
            self.now = self.now + SAMPLE_INTERVAL;
            let classes: Vec<_> = flows
                .iter()
                .enumerate()
                .map(|(index, &flow)| self.draw_sample(index, flow))
                .collect();
            let route = classes.get(2).map(|class| RouteSample {
                name: "checkout",
                is_critical: true,
                upstream_names: vec!["app"],
                outcome_counts: vec![
                    (RequestOutcome::Served, class.activity.succeeded as u64),
                    (RequestOutcome::UpstreamError, class.activity.failed as u64),
                ],
                client_timeout_count: 0,
            });
            let mut measurements = Measurements {
                elapsed: SAMPLE_INTERVAL,
                upstreams: vec![UpstreamSample { name: "app", classes, ..Default::default() }],
                routes: route.into_iter().collect(),
                callers: Vec::new(),
                host: HostSample::default(),
                fleet: None,
                format_class: &|class| class.as_hash().to_string(),
            };
            (self.adjust)(self.now, &mut measurements);
            let findings = self.diagnoser.update(self.now, &measurements);
            self.alerts
                .update(self.now, findings.into_iter().map(|finding| (finding.cause, finding)));
            self.alerts.resolve_superseded(self.now, Finding::supersedes);
            let firing = self.alerts.iter().filter(|(_, alert)| alert.resolved_at.is_none());
            let mut findings: Vec<_> = firing.map(|(_, alert)| &alert.condition).collect();
            sort_by_rank(&mut findings, |finding| finding);
            first_causes.push(findings.first().map(|finding| finding.cause));
        }
        first_causes
    }
}

#[test]
fn an_incident_is_named_within_5_seconds_stays_and_clears_within_15() {
    let surge = Flow { rate: 750.0, latency: 0.04, ..HEALTHY };
    let slow = Flow { latency: 0.4, ..HEALTHY };
    let saturated = Flow { capacity: 15.0, ..slow };
    let failing = Flow { failure_ratio: 0.5, ..HEALTHY };
    for (flows, expected) in [
        ([surge, surge, QUIET], Cause::UpstreamOverloaded),
        ([surge, HEALTHY, QUIET], Cause::UpstreamOverloaded),
        ([FROZEN, FROZEN, Flow { rate: 4.0, ..FROZEN }], Cause::UpstreamUnresponsive),
        ([slow, slow, Flow { rate: 4.0, ..slow }], Cause::UpstreamSlow),
        ([saturated, saturated, Flow { rate: 4.0, ..slow }], Cause::UpstreamSlow),
        ([HEALTHY, FROZEN, QUIET], Cause::ClassHanging),
        ([HEALTHY, slow, QUIET], Cause::ClassSlow),
        ([HEALTHY, failing, QUIET], Cause::ClassFailing),
        ([HEALTHY, HEALTHY, Flow { rate: 4.0, ..failing }], Cause::CriticalRouteFailing),
    ] {
        for seed in 0..SEED_COUNT {
            let mut simulation = Simulation::new(seed);
            let healthy_flows = [HEALTHY, HEALTHY, QUIET];
            assert_eq!(simulation.run(30, &healthy_flows), [None; 60]);
            let causes = simulation.run(120, &flows);
            assert!(
                causes[9..].iter().all(|&cause| cause == Some(expected)),
                "{expected:?} {seed}: {causes:?}"
            );
            let causes = simulation.run(30, &healthy_flows);
            assert!(causes[29..].iter().all(Option::is_none), "{expected:?} {seed}: {causes:?}");
        }
    }
}

#[test]
fn retries_do_not_turn_a_slowdown_into_a_surge() {
    let mut simulation = Simulation::new(0);
    let saturated = Flow { capacity: 15.0, latency: 0.4, ..HEALTHY };
    simulation.run(30, &[HEALTHY]);
    simulation.run(5, &[saturated]);
    let causes = simulation.run(60, &[Flow { rate: 200.0, ..saturated }]);
    assert_eq!(causes, [Some(Cause::UpstreamSlow); 120]);
    assert!(!simulation.diagnoser.is_traffic_bound("app"));
}

#[test]
fn gradual_growth_beyond_the_capacity_is_not_a_slowdown() {
    let mut simulation = Simulation::new(0);
    let mut causes = Vec::new();
    for rate in 50..300 {
        causes.extend(simulation.run(2, &[Flow { rate: rate.into(), ..HEALTHY }]));
    }
    assert!(causes.iter().flatten().all(|&cause| cause == Cause::UpstreamOverloaded), "{causes:?}");
    assert!(simulation.diagnoser.is_traffic_bound("app"));
}

#[test]
fn healthy_traffic_of_any_shape_has_no_finding() {
    for seed in 0..SEED_COUNT {
        let mut simulation = Simulation::new(seed);
        let flows = [
            Flow { sigma: 1.5, latency: 0.1, failure_ratio: 0.005, ..HEALTHY },
            Flow { rate: 0.3, latency: 0.2, sigma: 1.0, ..HEALTHY },
            QUIET,
            Flow { rate: 2.0, latency: 20.0, ..HEALTHY },
        ];
        assert!(simulation.run(600, &flows).iter().all(Option::is_none), "{seed}");
        let busier_flows = flows.map(|flow| Flow { rate: 3.0 * flow.rate, ..flow });
        assert!(simulation.run(60, &busier_flows).iter().all(Option::is_none), "{seed}");
    }
}

#[test]
fn a_lasting_slowdown_that_sheds_nothing_becomes_the_baseline() {
    let mut simulation = Simulation::new(0);
    simulation.run(30, &[HEALTHY]);
    let causes = simulation.run(31 * 60, &[Flow { latency: 0.4, ..HEALTHY }]);
    assert_eq!([causes[2 * 29 * 60], causes[causes.len() - 1]], [Some(Cause::UpstreamSlow), None]);
}

#[test]
fn a_command_quotes_text_from_clients() {
    let step = NextStep::tail_log("Look", "class", "GET /$(id)");
    assert_eq!(step.command, "seawall ctl tail 'class=GET /$(id)'");
}

#[test]
fn requests_that_stay_in_flight_without_new_arrivals_are_an_unresponsive_upstream() {
    let mut simulation = Simulation::new(0);
    simulation.run(30, &[HEALTHY]);
    let causes = simulation.run(30, &[Flow { rate: 0.0, latency: f64::INFINITY, ..HEALTHY }]);
    assert_eq!(causes[9..], [Some(Cause::UpstreamUnresponsive); 51]);
}

#[test]
fn failures_that_are_spread_over_many_quiet_classes_belong_to_the_upstream() {
    for seed in 0..SEED_COUNT {
        let mut simulation = Simulation::new(seed);
        let mut flows = [Flow { rate: 0.7, ..HEALTHY }; 30];
        flows[2].rate = 0.0;
        simulation.run(30, &flows);
        let causes = simulation.run(60, &flows.map(|flow| Flow { failure_ratio: 0.3, ..flow }));
        assert_eq!(causes[20..], [Some(Cause::UpstreamFailing); 100], "{seed}");
    }
}

/// Adds a normal route that has the requests of the second flow.
fn add_normal_route(measurements: &mut Measurements<'_>) {
    let activity = measurements.upstreams[0].classes[1].activity;
    measurements.routes.push(RouteSample {
        name: "web",
        is_critical: false,
        upstream_names: vec!["app"],
        outcome_counts: vec![(RequestOutcome::Served, activity.succeeded as u64)],
        client_timeout_count: activity.abandoned as u64,
    });
}

#[test]
fn long_polls_that_clients_always_cancel_are_no_finding_and_hide_no_freeze() {
    for seed in 0..SEED_COUNT {
        let mut simulation = Simulation::new(seed);
        simulation.adjust = |_, measurements| add_normal_route(measurements);
        assert_eq!(simulation.run(60, &[HEALTHY, FROZEN]), [None; 120]);
        assert_eq!(simulation.run(120, &[Flow { rate: 0.0, ..HEALTHY }, FROZEN]), [None; 240]);
        assert_eq!(
            simulation.run(10, &[FROZEN, FROZEN])[9..],
            [Some(Cause::UpstreamUnresponsive); 11]
        );
    }
}

#[test]
fn a_class_that_never_succeeded_hangs_if_it_times_out_or_if_no_other_has_succeeded() {
    let mut simulation = Simulation::new(0);
    simulation.run(1, &[Flow { failure_ratio: 1.0, ..HEALTHY }]);
    assert_eq!(simulation.run(10, &[FROZEN])[9..], [Some(Cause::UpstreamUnresponsive); 11]);

    let mut simulation = Simulation::new(0);
    simulation.adjust = |_, measurements| {
        let activity = &mut measurements.upstreams[0].classes[1].activity;
        activity.timed_out = std::mem::take(&mut activity.abandoned);
    };
    assert_eq!(simulation.run(10, &[HEALTHY, FROZEN])[9..], [Some(Cause::ClassHanging); 11]);
}

#[test]
fn a_slowdown_precedes_a_failing_critical_route_only_on_its_own_upstream() {
    let flows = [Flow { latency: 0.4, ..HEALTHY }, HEALTHY, Flow { failure_ratio: 0.3, ..HEALTHY }];
    for (has_own_upstream, expected) in
        [(false, Cause::ClassSlow), (true, Cause::CriticalRouteFailing)]
    {
        let mut simulation = Simulation::new(0);
        if has_own_upstream {
            simulation.adjust = |_, measurements| {
                let classes = measurements.upstreams[0].classes.split_off(1);
                measurements.upstreams.push(UpstreamSample {
                    name: "payments",
                    classes,
                    ..Default::default()
                });
                measurements.routes[0].upstream_names = vec!["payments"];
            };
        }
        simulation.run(30, &[HEALTHY; 3]);
        assert_eq!(simulation.run(30, &flows)[9..], [Some(expected); 51]);
    }
}

#[test]
fn a_caller_is_named_as_soon_as_it_is_found_to_cause_a_confirmed_overload() {
    let surge = Flow { rate: 750.0, ..HEALTHY };
    let mut simulation = Simulation::new(0);
    simulation.run(30, &[HEALTHY]);
    assert_eq!(simulation.run(2, &[surge])[3], Some(Cause::UpstreamOverloaded));
    simulation.adjust = |_, measurements| {
        measurements.callers.push(CallerSample {
            name: "203.0.113.9".into(),
            is_address: true,
            request_count: 10,
            request_ratio: 0.1,
            service_time_ratio: 0.6,
        });
    };
    assert_eq!(simulation.run(10, &[surge]), [Some(Cause::HeavyCaller); 20]);
}

#[test]
fn a_caller_with_a_third_of_the_usage_is_blamed_for_a_slowdown_only_if_it_is_new() {
    fn add_caller(measurements: &mut Measurements<'_>, ratio: f64) {
        measurements.callers.push(CallerSample {
            name: "203.0.113.9".into(),
            is_address: true,
            request_count: 10,
            request_ratio: ratio,
            service_time_ratio: ratio,
        });
    }
    for (is_new, expected) in [(true, Cause::HeavyCaller), (false, Cause::UpstreamSlow)] {
        let mut simulation = Simulation::new(0);
        if !is_new {
            simulation.adjust = |_, measurements| add_caller(measurements, 0.2);
        }
        simulation.run(30, &[HEALTHY]);
        simulation.adjust = |_, measurements| add_caller(measurements, 0.35);
        let slow = Flow { latency: 0.4, capacity: 25.0, ..HEALTHY };
        assert_eq!(simulation.run(15, &[slow])[9..], [Some(expected); 21]);
    }
}

#[test]
fn bodies_that_stall_are_no_responses_unless_the_class_has_always_streamed() {
    for (has_baseline, expected) in [(true, Some(Cause::UpstreamUnresponsive)), (false, None)] {
        let mut simulation = Simulation::new(0);
        simulation.adjust = |_, measurements| {
            let activity = &mut measurements.upstreams[0].classes[0].activity;
            activity.stalled = std::mem::take(&mut activity.abandoned);
        };
        if has_baseline {
            simulation.run(30, &[HEALTHY]);
        }
        assert_eq!(simulation.run(30, &[FROZEN])[9..], [expected; 51]);
    }
}

/// The first of three endpoints gets a request at second 30 and another at second 32, and responds
/// at second 40.
fn add_hanging_endpoint(now: Time, measurements: &mut Measurements<'_>) {
    let at_second = |second| Time::default() + Duration::from_secs(second);
    let is_hanging = now > at_second(32) && now < at_second(40);
    measurements.upstreams[0].endpoints =
        Vec::from([is_hanging, false, false].map(|is_hanging| EndpointSample {
            address: "10.0.0.1:80".into(),
            zone: None,
            ejection_reason: None,
            unanswered_since: is_hanging.then(|| at_second(30)),
        }));
}

#[test]
fn a_hanging_endpoint_is_named_before_its_ejection_unless_a_class_explains_the_wait() {
    let flow = Flow { rate: 15.0, ..HEALTHY };
    for (other_flow, expected) in [
        (QUIET, Some(Cause::EndpointsLost)),
        (Flow { latency: 20.0, ..QUIET }, None),
        (Flow { rate: 4.0, ..FROZEN }, None),
    ] {
        for seed in 0..SEED_COUNT {
            let mut simulation = Simulation::new(seed);
            simulation.adjust = add_hanging_endpoint;
            assert_eq!(simulation.run(32, &[flow, other_flow]), [None; 64]);
            let causes = simulation.run(20, &[flow, other_flow]);
            assert_eq!(causes[4..16], [expected; 12], "{seed}");
            assert_eq!(causes[26..], [None; 14], "{seed}");
        }
    }
}

#[test]
fn a_breaker_that_restores_the_traffic_of_a_recovered_class_is_no_finding() {
    let is_impaired = |simulation: &Simulation, state| {
        simulation.diagnoser.is_circuit_impaired("app", RequestClass::from_hash(1), state)
    };
    let mut simulation = Simulation::new(0);
    simulation.run(30, &[HEALTHY, Flow { failure_ratio: 1.0, ..QUIET }]);
    assert!(is_impaired(&simulation, State::HalfOpen(0.1)));

    simulation.adjust = |_, measurements| {
        add_normal_route(measurements);
        let rejections = (RequestOutcome::Refused(Refusal::BreakerOpen), 1);
        measurements.routes[0].outcome_counts.push(rejections);
    };
    let flows = [HEALTHY, Flow { rate: 1.5, ..HEALTHY }];
    simulation.run(5, &flows);
    assert!(!is_impaired(&simulation, State::HalfOpen(0.1)));
    assert!(is_impaired(&simulation, State::Open));
    assert_eq!(simulation.run(30, &flows)[19..], [None; 41]);
}

#[test]
fn a_class_that_never_succeeded_hangs_if_its_clients_have_an_ordinary_timeout() {
    fn delay_cancellations<const SECONDS: u64>(now: Time, measurements: &mut Measurements<'_>) {
        if now - Time::default() <= Duration::from_secs(SECONDS) {
            measurements.upstreams[0].classes[1].activity.abandoned = 0.0;
        }
    }
    let mut simulation = Simulation::new(0);
    simulation.adjust = delay_cancellations::<5>;
    assert_eq!(simulation.run(20, &[HEALTHY, FROZEN])[20..], [Some(Cause::ClassHanging); 20]);

    let mut simulation = Simulation::new(0);
    simulation.adjust = delay_cancellations::<25>;
    assert_eq!(simulation.run(60, &[HEALTHY, FROZEN]), [None; 120]);
}

#[test]
fn a_failed_node_supersedes_only_the_outage_of_its_own_dependency() {
    let create_finding =
        |cause, subject| Finding::new(cause, subject, String::new(), NextStep::new("", &[]));
    let mut node = create_finding(Cause::NodeDown, "10.0.0.1:6379 of user-sessions");
    node.dependency_name = Some("user-sessions".into());
    assert!(node.supersedes(&create_finding(Cause::DependencyDown, "user-sessions")));
    assert!(!node.supersedes(&create_finding(Cause::DependencyDown, "sessions")));
}
