//! Balancing, retries, request classes, circuit breakers and canaries, on a fake clock.
//! `--nocapture` prints the measurements.

mod balance;
mod breaker;
mod canary;
mod hashing;
mod long_lived;
mod outlier_detection;
mod request_class;
mod response_progress;
mod retry;
mod simulation;
mod zones;

use std::time::Duration;

use seawall_policy::Time;

fn duration_ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// The time `millis` after the start of a test.
fn at_millis(millis: u64) -> Time {
    Time::from_nanos(1_800_000_000_000_000_000) + duration_ms(millis)
}

/// The seeds that each simulation runs: 30, or as many as the environment variable `SEEDS` says.
fn get_seeds() -> std::ops::Range<u64> {
    0..std::env::var("SEEDS").map_or(30, |count| count.parse().expect("SEEDS is a number"))
}
