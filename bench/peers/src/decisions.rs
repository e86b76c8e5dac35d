//! Benchmarks single rate limit and circuit breaker decisions against specialized libraries.

use std::num::NonZeroU32;
use std::time::Duration;

use failsafe::CircuitBreaker;
use governor::RateLimiter;
use seawall_tower::{Breaker, Quota, RateLimit};

use crate::race::{build_runner, compare_runners};

/// One token per nanosecond, which no caller can exhaust.
pub const UNLIMITED_RATE: u32 = 1_000_000_000;
const KEY_COUNT: usize = 10_000;

pub fn run_benchmarks() {
    let keys: Vec<_> = (0..KEY_COUNT).map(|key| format!("user-{key}")).collect();
    let select_key = |call_index: usize| &keys[call_index.wrapping_mul(7919) % KEY_COUNT];
    for (decision, count, seconds) in [("admits", UNLIMITED_RATE, 1), ("refuses", 1, 3600)] {
        let period = Duration::from_secs(seconds);
        let should_admit = count == UNLIMITED_RATE;
        let seawall = RateLimit::new(Quota::token_bucket(count, period, count));
        let quota = governor::Quota::with_period(period / count).expect("a period");
        let quota = quota.allow_burst(NonZeroU32::new(count).expect("a burst"));
        let direct = RateLimiter::direct(quota);
        let keyed = RateLimiter::keyed(quota);
        // Consume the first token of each bucket.
        _ = direct.check();
        for key in &keys {
            _ = keyed.check_key(key);
        }
        tokio::runtime::Builder::new_current_thread().build().expect("a runtime").block_on(async {
            for key in keys.iter().map(String::as_str).chain([""]) {
                _ = seawall.acquire(key).await;
            }
        });
        compare_runners(
            &format!("rate limit {decision}"),
            build_runner(|| async |_| seawall.acquire("").await.is_ok() == should_admit),
            &[("governor", build_runner(|| async |_| direct.check().is_ok() == should_admit))],
        );
        compare_runners(
            &format!("keyed limit {decision}"),
            build_runner(|| {
                async |call_index| {
                    seawall.acquire(select_key(call_index)).await.is_ok() == should_admit
                }
            }),
            &[(
                "governor",
                build_runner(|| {
                    async |call_index| {
                        keyed.check_key(select_key(call_index)).is_ok() == should_admit
                    }
                }),
            )],
        );
    }

    let seawall = Breaker::new("bench");
    let failsafe = failsafe::Config::new().build();
    let recloser = recloser::Recloser::default();
    let operation = || std::hint::black_box(Ok::<_, ()>(()));
    let call = async |_| {
        seawall
            .admit()
            .map(|permit| if operation().is_ok() { permit.succeed() } else { permit.fail() })
            .is_ok()
    };
    compare_runners(
        "breaker admits",
        build_runner(|| call),
        &[
            ("failsafe", build_runner(|| async |_| failsafe.call(operation).is_ok())),
            ("recloser", build_runner(|| async |_| recloser.call(operation).is_ok())),
        ],
    );
}
