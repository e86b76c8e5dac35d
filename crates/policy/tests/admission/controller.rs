//! The controller's contract, call by call.

use std::collections::{HashSet, VecDeque};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::num::NonZeroU32;
use std::time::Duration;

use fastrand::Rng;
use seawall_policy::admission::{
    Backpressure, Caller, Concurrency, Controller, Decision, Options, Permit, Priority, Rejection,
    Request, ShedReason, SheddingEvent, Standing, Ticket,
};
use seawall_policy::request_class::RequestClass;
use seawall_policy::{Outcome, Time};

const OUTCOMES: [Outcome; 5] =
    [Outcome::Success, Outcome::Failure, Outcome::Timeout, Outcome::Abandoned, Outcome::Ignored];
const PRIORITIES: [Priority; 3] = [Priority::Critical, Priority::Normal, Priority::Low];

fn to_time(millis: u64) -> Time {
    Time::from_nanos(1_800_000_000_000_000_000) + Duration::from_millis(millis)
}

fn build_fixed_options(limit: u32) -> Options {
    Options { concurrency: Concurrency::Fixed(NonZeroU32::new(limit).unwrap()), observe: false }
}

fn build_request(address: u32, priority: Priority) -> Request {
    Request {
        priority,
        caller: Caller::new(Ipv4Addr::from(address).into(), None),
        ..Request::default()
    }
}

#[track_caller]
fn admit_request(controller: &mut Controller<u32>, now: Time, request: Request) -> Permit {
    match controller.acquire(now, request, || unreachable!("an admitted request needs no waiter")) {
        Decision::Admitted(permit) => permit,
        other => panic!("{other:?}"),
    }
}

#[track_caller]
fn admit_anonymous(controller: &mut Controller<u32>, now: Time) -> Permit {
    admit_request(controller, now, Request::default())
}

#[track_caller]
fn enqueue_request(
    controller: &mut Controller<u32>,
    now: Time,
    request: Request,
    id: u32,
) -> Ticket {
    match controller.acquire(now, request, || id) {
        Decision::Queued(ticket) => ticket,
        other => panic!("{other:?}"),
    }
}

/// Releases `permit`, and each one that is then issued. Returns the waiters in that order.
fn drain_waiters(controller: &mut Controller<u32>, now: Time, mut permit: Permit) -> Vec<u32> {
    let mut ids = Vec::new();
    loop {
        assert!(controller.poll_waiter(now).is_none());
        controller.release(now, permit, Outcome::Success);
        let Some((id, result)) = controller.poll_waiter(now) else { return ids };
        ids.push(id);
        permit = result.unwrap();
    }
}

#[test]
fn permits_go_by_priority_and_then_by_age() {
    let mut controller = Controller::new(build_fixed_options(1));
    let permit = admit_anonymous(&mut controller, to_time(0));
    for (id, priority) in
        (0..).zip([Priority::Low, Priority::Normal, Priority::Normal, Priority::Critical])
    {
        enqueue_request(
            &mut controller,
            to_time(0),
            Request { priority, ..Request::default() },
            id,
        );
    }
    assert_eq!(drain_waiters(&mut controller, to_time(1), permit), [3, 1, 2, 0]);
}

#[test]
fn a_caller_over_its_share_is_served_last_even_on_a_critical_route() {
    let mut controller = Controller::new(build_fixed_options(1));
    for address in [1; 500].into_iter().chain([2]) {
        let permit =
            admit_request(&mut controller, to_time(0), build_request(address, Priority::Normal));
        controller.release(to_time(0), permit, Outcome::Success);
    }
    let permit = admit_anonymous(&mut controller, to_time(0));
    let requests = [
        (1, Priority::Normal),
        (1, Priority::Critical),
        (3, Priority::Low),
        (2, Priority::Normal),
        (4, Priority::Critical),
    ];
    for (id, (address, priority)) in (0..).zip(requests) {
        enqueue_request(&mut controller, to_time(0), build_request(address, priority), id);
    }
    assert_eq!(drain_waiters(&mut controller, to_time(1), permit), [4, 3, 1, 0, 2]);
}

#[test]
fn addresses_of_one_ipv6_network_are_one_caller() {
    let to_caller = |address: &str| Caller::new(address.parse::<Ipv6Addr>().unwrap().into(), None);
    assert_eq!(to_caller("2001:db8::1"), to_caller("2001:db8::ffff:2"));
    assert_ne!(to_caller("2001:db8::1"), to_caller("2001:db8:0:1::1"));
    assert_ne!(to_caller("::ffff:192.0.2.1"), to_caller("::ffff:192.0.2.2"));
}

#[test]
fn a_waiter_is_shed_at_its_poll_time_and_each_transition_is_reported_once() {
    let mut controller = Controller::new(build_fixed_options(1));
    let _permit = admit_anonymous(&mut controller, to_time(0));
    let ticket = enqueue_request(&mut controller, to_time(0), Request::default(), 7);
    assert_eq!(controller.get_poll_time(to_time(0), &ticket), to_time(250));
    assert!(
        controller.poll_waiter(to_time(248)).is_none() && controller.tick(to_time(248)).is_none()
    );
    assert!(matches!(
        controller.poll_waiter(to_time(250)),
        Some((7, Err(Rejection { reason: ShedReason::QueueTimeout, .. })))
    ));
    controller.cancel(to_time(250), ticket);
    assert!(matches!(
        controller.tick(to_time(300)),
        Some(SheddingEvent::Started { reason: ShedReason::QueueTimeout, .. })
    ));

    enqueue_request(&mut controller, to_time(3000), Request::default(), 8);
    assert_eq!(controller.tick(to_time(3000)), None);
    assert!(matches!(controller.poll_waiter(to_time(3250)), Some((8, Err(_)))));
    assert_eq!(controller.tick(to_time(8000)), None);
    assert_eq!(
        controller.tick(to_time(8250)),
        Some(SheddingEvent::Ended { rejected_count: 2, duration: Duration::from_secs(3) })
    );
    assert_eq!(controller.tick(to_time(9000)), None);
}

#[test]
fn the_backlog_is_bounded_and_retry_after_rises_with_jitter() {
    let mut controller = Controller::new(build_fixed_options(1));
    let rejections: Vec<_> = (0..20_000)
        .filter_map(|id| match controller.acquire(to_time(0), Request::default(), || id) {
            Decision::Shed(rejection) => Some(rejection),
            _ => None,
        })
        .collect();
    assert_eq!(rejections.len(), 20_000 - 16_385);
    assert!(rejections.iter().all(|rejection| rejection.reason == ShedReason::QueueFull
        && rejection.standing == Standing::OverShare));
    let collect_delays = |rejections: &[Rejection]| -> HashSet<_> {
        rejections.iter().map(|rejection| rejection.retry_after.as_secs()).collect()
    };
    assert_eq!(collect_delays(&rejections[..50]), HashSet::from([1, 2]));
    assert_eq!(collect_delays(&rejections[2500..]), (30..=60).collect());
}

#[test]
fn the_backlog_is_bounded_over_all_classes_and_callers() {
    let mut controller = Controller::new(build_fixed_options(1));
    for id in 0..200_000 {
        let class = RequestClass::from_hash(u64::from(id % 1009));
        let request = Request { class, ..build_request(id % 503, PRIORITIES[id as usize % 3]) };
        let _ = controller.acquire(to_time(0), request, || id);
    }
    assert!((16_384..=32_768).contains(&controller.get_waiter_count()));
}

#[test]
fn every_outcome_releases_the_permit() {
    let mut controller = Controller::new(build_fixed_options(5));
    for (millis, outcome) in (0..500).zip(OUTCOMES.into_iter().cycle()) {
        let permits: Vec<_> =
            (0..5).map(|_| admit_anonymous(&mut controller, to_time(millis))).collect();
        let ticket = enqueue_request(&mut controller, to_time(millis), Request::default(), 0);
        controller.cancel(to_time(millis), ticket);
        permits
            .into_iter()
            .for_each(|permit| controller.release(to_time(millis + 1), permit, outcome));
        assert!(controller.poll_waiter(to_time(millis + 1)).is_none());
    }
    let status = controller.get_status(to_time(500));
    assert_eq!((status.in_flight, status.queued), (0, 0));
}

#[test]
fn a_reload_keeps_permits_and_waiters_and_a_fixed_limit_counts_paused_permits() {
    let mut controller = Controller::new(build_fixed_options(2));
    let mut permits = [(); 2].map(|()| admit_anonymous(&mut controller, to_time(0)));
    controller.pause(to_time(0), &mut permits[0]);
    let _tickets =
        [1, 2].map(|id| enqueue_request(&mut controller, to_time(0), Request::default(), id));
    controller.reconfigure(build_fixed_options(3));
    assert!(matches!(controller.poll_waiter(to_time(1)), Some((1, Ok(_)))));
    assert!(controller.poll_waiter(to_time(1)).is_none());
    let status = controller.get_status(to_time(1));
    assert_eq!((status.limit, status.in_flight, status.queued), (Some(3), 3, 1));
}

#[test]
fn paused_streams_use_no_adaptive_limit_and_leave_no_latency_sample() {
    let mut controller = Controller::new(Options::default());
    let mut streams = Vec::new();
    for round in 0..500 {
        let start = to_time(20 * round);
        let permits: Vec<_> = (0..20).map(|_| admit_anonymous(&mut controller, start)).collect();
        permits.into_iter().for_each(|permit| {
            controller.release(to_time(20 * round + 20), permit, Outcome::Success)
        });
        let mut stream = admit_anonymous(&mut controller, to_time(20 * round + 20));
        controller.pause(to_time(20 * round + 20), &mut stream);
        streams.push(stream);
    }
    let status = controller.get_status(to_time(10_000));
    let latencies =
        [status.baseline_latency, status.latency].map(|latency| latency.unwrap().as_millis());
    assert!(latencies.iter().all(|millis| (19..=21).contains(millis)), "{status:?}");
    assert!(status.in_flight == 500 && status.limit.unwrap() < 100, "{status:?}");
}

#[test]
fn observing_a_fixed_limit_marks_the_excess() {
    let mut controller = Controller::new(Options { observe: true, ..build_fixed_options(2) });
    assert_eq!(
        [(); 4].map(|()| admit_anonymous(&mut controller, to_time(0)).would_shed()),
        [false, false, true, true]
    );
    assert!(matches!(controller.tick(to_time(1)), Some(SheddingEvent::Started { .. })));
}

#[test]
fn observing_marks_a_lasting_overload_and_nothing_before_it() {
    // One worker at 10 ms gets a request every 20 ms for five seconds, and then every 5 ms.
    let mut controller = Controller::new(Options { observe: true, ..Options::default() });
    let mut in_flight = VecDeque::new();
    let mut free_at = 0;
    let mut marked = Vec::new();
    for millis in (0..5000).step_by(20).chain((5000..15_000).step_by(5)) {
        while let Some((end, permit)) = in_flight.pop_front_if(|(end, _)| *end <= millis) {
            controller.release(to_time(end), permit, Outcome::Success);
        }
        let permit = admit_anonymous(&mut controller, to_time(millis));
        marked.extend(permit.would_shed().then_some(millis));
        free_at = free_at.max(millis) + 10;
        in_flight.push_back((free_at, permit));
    }
    assert!(
        marked[0] > 7500 && marked.len() > 1000,
        "{} marked from {} ms",
        marked.len(),
        marked[0]
    );
}

#[test]
fn any_order_of_calls_keeps_the_counts_exact() {
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let mut controller = Controller::new(Options::default());
        let mut permits: Vec<Permit> = Vec::new();
        let mut tickets = Vec::new();
        let mut waiters = HashSet::new();
        let mut clock = rng.choice([0, 1 << 60, u64::MAX - (1 << 36)]).unwrap();
        let max_step = 1 << rng.u32(..36);
        let class_count = rng.choice([1, 3, 1000]).unwrap();
        let caller_count = rng.choice([1, 5, 1000]).unwrap();
        for id in 0..3000 {
            clock = clock.saturating_add(rng.u64(..max_step));
            let now = Time::from_nanos(clock.saturating_sub(rng.u64(..=max_step)));
            let request = Request {
                class: RequestClass::from_hash(rng.u64(..class_count)),
                ..build_request(rng.u32(..caller_count), rng.choice(PRIORITIES).unwrap())
            };
            match rng.u32(..100) {
                0 => {
                    let options = rng.choice([
                        Options::default(),
                        Options::default(),
                        build_fixed_options(3),
                        build_fixed_options(u32::MAX),
                    ]);
                    controller
                        .reconfigure(Options { observe: rng.u32(..4) == 0, ..options.unwrap() });
                }
                1 => controller.restore_snapshot(now, &controller.capture_snapshot()),
                2..40 => match controller.acquire(now, request, || id) {
                    Decision::Admitted(permit) => permits.push(permit),
                    Decision::Queued(ticket) => {
                        assert!(controller.get_poll_time(now, &ticket) > now || now == Time::NEVER);
                        tickets.push((id, ticket));
                        waiters.insert(id);
                    }
                    Decision::Shed(_) => {}
                },
                40..72 if !permits.is_empty() => {
                    let permit = permits.swap_remove(rng.usize(..permits.len()));
                    controller.release(now, permit, rng.choice(OUTCOMES).unwrap());
                }
                72..80 if !permits.is_empty() => {
                    let permit = rng.choice(&mut permits).unwrap();
                    match rng.u32(..4) {
                        0 => controller.pause(now, permit),
                        1 => controller.resume(now, permit),
                        2 => permit.mark_backpressure(Backpressure::Unavailable),
                        _ if permit.record_chunk(now) => controller.sample_stream(now, permit),
                        _ => {}
                    }
                }
                80..84 if !tickets.is_empty() => {
                    let (id, ticket) = tickets.swap_remove(rng.usize(..tickets.len()));
                    controller.cancel(now, ticket);
                    waiters.remove(&id);
                }
                _ => {
                    while let Some((id, result)) = controller.poll_waiter(now) {
                        assert!(waiters.remove(&id), "a waiter gets one result");
                        permits.extend(result);
                    }
                }
            }
            let status = controller.get_status(now);
            assert_eq!(
                (status.in_flight as usize, status.queued as usize),
                (permits.len(), waiters.len())
            );
            assert_ne!(status.limit, Some(0));
        }
    }
}

#[test]
fn a_disconnect_from_a_pending_body_is_no_response_and_after_a_second_a_stall() {
    for (wait_millis, expected_count) in [(100, 0.0), (1000, 1.0)] {
        let mut controller = Controller::new(build_fixed_options(1));
        let mut permit = admit_anonymous(&mut controller, to_time(0));
        _ = permit.record_chunk(to_time(2000));
        permit.mark_pending_body();
        controller.release(to_time(2000 + wait_millis), permit, Outcome::Abandoned);
        let activity = controller.take_class_samples()[0].activity;
        assert_eq!((activity.streamed, activity.stalled), (0.0, expected_count));
    }
}
