//! Rate limits and the waiting room, on a fake clock.

use std::time::Duration;

use seawall_policy::Time;
use seawall_policy::rate_limit::{HeavyHitters, KeyTable, Quota, QuotaPartition, RateDecision};
use seawall_policy::waiting_room::{TicketStatus, WaitingRoomPolicy};

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_hours(1);

fn at_millis(millis: u64) -> Time {
    Time::from_nanos(1_800_000_000_000_000_000) + Duration::from_millis(millis)
}

fn acquire(table: &mut KeyTable, now: Time, key: u128, quota: &Quota, cost: u32) -> RateDecision {
    table.with_key_state(now, key, quota, |state| {
        state.acquire_local(now, cost, &QuotaPartition::WHOLE)
    })
}

/// Simulates seeded traffic. Returns the release time and cost of each admitted request.
fn simulate(seed: u64, quota: &Quota) -> Vec<(Time, u32)> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut table = KeyTable::new(1);
    let mut now = at_millis(0);
    let mut admitted = Vec::new();
    for _ in 0..150 {
        let max_gap_ms = [1, 1, 30, 300, 2500][rng.usize(..5)];
        now = now + Duration::from_micros(rng.u64(..max_gap_ms * 1000));
        let cost = rng.u32(1..=3);
        let mut decision = acquire(&mut table, now, 0, quota, cost);
        if let Err(wait) = decision
            && rng.u8(..8) == 0
        {
            let margin = Duration::from_micros(10);
            if wait > margin {
                let early = acquire(&mut table, now + (wait - margin), 0, quota, cost);
                assert!(early.is_err(), "seed {seed}: Retry-After is too long for {quota:?}");
            }
            now = now + wait;
            decision = acquire(&mut table, now, 0, quota, cost);
            assert!(decision.is_ok(), "seed {seed}: Retry-After is too short for {quota:?}");
        }
        admitted.extend(decision.map(|status| (now + status.delay, cost)));
    }
    admitted
}

#[test]
fn no_algorithm_exceeds_its_bound_and_retry_after_is_exact() {
    for seed in 0..200 {
        let count = 3 + seed as u32 % 17;
        let rate = f64::from(count);
        let cases: [(Quota, &dyn Fn(f64) -> f64); 4] = [
            (Quota::token_bucket(count, SECOND, 7), &|seconds| 7.0 + rate * seconds),
            (Quota::leaky_bucket(count, SECOND, SECOND), &|seconds| 3.0 + rate * seconds),
            (Quota::sliding_window(count, SECOND), &|seconds| (rate + rate * seconds).ceil()),
            (Quota::fixed_window(count, SECOND), &|seconds| rate * (seconds.floor() + 2.0)),
        ];
        for (quota, bound) in cases {
            let admitted = simulate(seed, &quota);
            assert!(admitted.len() > 20);
            for (first, &(start, _)) in admitted.iter().enumerate() {
                let mut sum = 0.0;
                for &(end, cost) in &admitted[first..] {
                    sum += f64::from(cost);
                    let max_sum = bound((end - start).as_secs_f64()) + 1e-3;
                    assert!(sum <= max_sum, "seed {seed}: {sum} > {max_sum} for {quota:?}");
                }
            }
        }
    }
}

#[test]
fn window_boundary_does_not_double_the_limit() {
    let period = 10 * SECOND;
    for quota in [Quota::token_bucket(10, period, 10), Quota::sliding_window(10, period)] {
        let mut table = KeyTable::new(1);
        let mut admits = |millis| acquire(&mut table, at_millis(millis), 0, &quota, 1).is_ok();
        assert!(admits(0));
        let admitted = (0..30).filter(|index| admits(9800 + index * 400 / 30)).count();
        assert!((9..=11).contains(&admitted), "{admitted} for {quota:?}");
    }
}

#[test]
fn quota_change_applies_immediately_and_refills_nothing() {
    let mut table = KeyTable::new(1);
    let mut count_admitted = |count| {
        let quota = Quota::token_bucket(count, HOUR, count);
        (0..20).filter(|_| acquire(&mut table, at_millis(0), 0, &quota, 1).is_ok()).count()
    };
    assert_eq!([5, 5, 3, 8].map(&mut count_admitted), [5, 0, 0, 3]);
}

#[test]
fn ten_million_keys_do_not_evict_a_key_that_exceeds_its_limit() {
    let mut table = KeyTable::new(1000);
    let quota = Quota::token_bucket(1, HOUR, 1);
    assert_eq!(
        [0, 0].map(|key| acquire(&mut table, at_millis(0), key, &quota, 1).is_ok()),
        [true, false]
    );
    for key in 1..=10_000_000 {
        assert!(acquire(&mut table, at_millis(key / 1000), key.into(), &quota, 1).is_ok());
        assert!(table.key_count() <= 1000);
    }
    assert!(acquire(&mut table, at_millis(10_000), 0, &quota, 1).is_err());
    table.remove_idle(at_millis(10_000) + 2 * HOUR);
    assert_eq!(table.key_count(), 0);
}

#[test]
fn local_decisions_of_all_gateways_sum_to_about_the_limit() {
    let quota = Quota::token_bucket(1000, SECOND, 100);
    let admitted = [2800, 800, 400].map(|demand| {
        let mut table = KeyTable::new(1);
        let partition = QuotaPartition::new(3, demand as f64, 4000.0);
        let mut admits = |now| {
            table.with_key_state(now, 0, &quota, |state| state.acquire_local(now, 1, &partition))
        };
        (0..demand * 10).filter(|index| admits(at_millis(index * 1000 / demand)).is_ok()).count()
    });
    assert!((10_000..=10_100).contains(&admitted.iter().sum::<usize>()), "{admitted:?}");
    assert!(admitted[0] > 5 * admitted[2]);
}

#[test]
fn frequent_key_ranks_first_among_many_unique_keys() {
    let mut heavy_hitters = HeavyHitters::default();
    for index in 0..10_000 {
        let key = if index % 4 == 3 { 0 } else { index + 1 };
        heavy_hitters.record_key(key, || key.to_string());
    }
    let (label, count) = &heavy_hitters.list_counts()[0];
    assert!(label == "0" && (1900..=2500).contains(count));
}

#[test]
fn ticket_use_is_recorded_for_longer_than_the_ticket_is_valid() {
    let policy = WaitingRoomPolicy::new(2, SECOND, 1, HOUR);
    assert_eq!(
        policy.get_ticket_status(at_millis(0), at_millis(1500)),
        TicketStatus::Queued { position: 3, wait: 3 * SECOND / 2 }
    );
    assert_eq!(policy.get_ticket_status(at_millis(0), at_millis(0)), TicketStatus::Due);
    let record_expires_at =
        at_millis(0) + Duration::from_secs_f64(WaitingRoomPolicy::get_ticket_quota().period_secs());
    assert_eq!(policy.get_ticket_status(record_expires_at, at_millis(0)), TicketStatus::Expired);
}
