//! The schedule of baseline probes, which halve the limit to measure latency without a queue.
//!
//! A gateway that probes alone leaves the other gateways' queue in place, and would take it for
//! the baseline. So probes begin on multiples of a period of wall-clock time, and a fleet probes
//! together without coordination. Periods are powers of two, so different ones still coincide.

use std::time::Duration;

use crate::Time;

/// Regular probes are at least this many latencies apart, which keeps their cost below 1%.
const PERIOD_LATENCIES: f64 = 96.0;
/// The minimum period, which is well above a fleet's clock skew.
const MIN_PERIOD_SECONDS: f64 = 0.5;
const MAX_PERIOD_SECONDS: f64 = 1000.0;
/// While the baseline is uncertain, there are this many probes in each period.
const EXTRA_PROBE_RATE: u64 = 8;
/// The period divided by the maximum duration of a probe, which first drains and then samples.
const PERIOD_TO_DURATION: u64 = 64;

#[derive(Clone, Copy, Debug)]
pub(super) struct Probe {
    starts_at: Time,
    pub(super) ends_at: Time,
    /// Whether gateways that are certain of their baseline also take part.
    pub(super) is_regular: bool,
}

impl Probe {
    pub(super) const NEVER: Self =
        Self { starts_at: Time::NEVER, ends_at: Time::NEVER, is_regular: false };

    /// The first probe after `now`, for requests that hold a permit for `hold_seconds`.
    pub(super) fn schedule_next(now: Time, hold_seconds: f64, includes_extra: bool) -> Self {
        let seconds =
            (PERIOD_LATENCIES * hold_seconds).clamp(MIN_PERIOD_SECONDS, MAX_PERIOD_SECONDS);
        let period = ((seconds * 1e9) as u64).max(1 << 29).next_power_of_two();
        let step = if includes_extra { period / EXTRA_PROBE_RATE } else { period };
        let starts_at = Time::from_nanos((now.as_nanos() / step + 1).saturating_mul(step));
        let ends_at = starts_at + Duration::from_nanos(period / PERIOD_TO_DURATION);
        Self { starts_at, ends_at, is_regular: starts_at.as_nanos().is_multiple_of(period) }
    }

    pub(super) fn start_now(now: Time, hold_seconds: f64) -> Self {
        let next = Self::schedule_next(now, hold_seconds, false);
        Self { starts_at: now, ends_at: now + (next.ends_at - next.starts_at), is_regular: false }
    }

    pub(super) fn is_active(&self, now: Time) -> bool {
        (self.starts_at..self.ends_at).contains(&now)
    }
}
