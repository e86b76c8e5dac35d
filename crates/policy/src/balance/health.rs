//! The health state machine of one endpoint.
//!
//! ```text
//! healthy → ejected → recovery probes with exponential backoff → slow start → healthy
//! ```
//!
//! A recovery probe is a real request, as in the half-open state of a circuit breaker.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{BalancerOptions, EjectionReason};
use crate::Time;

/// The delay before the first probe. It doubles with each ejection and each failed probe.
const INITIAL_PROBE_BACKOFF: Duration = Duration::from_secs(2);
/// A refused probe is retried on another endpoint at no cost, so its backoff can stay short.
const MAX_UNREACHABLE_BACKOFF: Duration = Duration::from_secs(1);
/// After an endpoint has been healthy for this long, its backoff is reset.
const BACKOFF_RESET_PERIOD: Duration = Duration::from_secs(60);
/// Consecutive successful probes that restore an endpoint whose fault may be intermittent.
const REQUIRED_PROBE_SUCCESSES: u8 = 3;
/// How long a due probe waits for a read, which can be retried, before it uses a write.
const READ_PROBE_WAIT: Duration = Duration::from_secs(2);
/// How long a due probe waits for a write if the endpoint failed writes, since a read shows little
/// about that fault.
const WRITE_PROBE_WAIT: Duration = Duration::from_secs(60);
/// Consecutive health checks that change the state, so that one lost check does not.
const HEALTH_CHECK_THRESHOLD: u8 = 2;
/// The ratio of its weight at which an endpoint begins slow start.
const MIN_SLOW_START_FACTOR: f32 = 0.1;

/// The results of outlier detection and of active health checks for one endpoint. The endpoint is
/// healthy if neither excludes it.
#[derive(Debug, Default)]
pub(super) struct Health {
    ejection: Option<Ejection>,
    /// How many times the probe backoff has doubled.
    backoff_exponent: u32,
    /// The state according to active health checks. `None` before the first check.
    passes_health_checks: Option<bool>,
    /// Consecutive checks that disagree with `passes_health_checks`.
    contrary_check_count: u8,
    /// When it was added or restored. `None` if it has been healthy from the start.
    started_at: Option<Time>,
    was_restored: bool,
}

#[derive(Debug)]
struct Ejection {
    reason: EjectionReason,
    next_probe_at: Time,
    probe_successes: u8,
}

/// A [`Health`] with durations in place of timestamps, because each process has its own clock.
#[derive(Serialize, Deserialize)]
pub(super) struct HealthSnapshot {
    ejection: Option<EjectionSnapshot>,
    backoff_exponent: u8,
    passes_health_checks: Option<bool>,
    age: Option<Duration>,
    was_restored: bool,
}

#[derive(Serialize, Deserialize)]
struct EjectionSnapshot {
    reason: EjectionReason,
    probe_delay: Duration,
}

impl HealthSnapshot {
    pub(super) fn to_health(&self, now: Time, options: &BalancerOptions) -> Health {
        Health {
            ejection: self.ejection.as_ref().map(|ejection| Ejection {
                reason: ejection.reason,
                next_probe_at: now + ejection.probe_delay.min(options.max_probe_backoff),
                probe_successes: 0,
            }),
            backoff_exponent: self.backoff_exponent.into(),
            passes_health_checks: self.passes_health_checks.filter(|_| options.uses_health_checks),
            contrary_check_count: 0,
            started_at: self.age.map(|age| Time::default() + (now - (Time::default() + age))),
            was_restored: self.was_restored,
        }
    }
}

impl Health {
    pub(super) fn capture_snapshot(&self, now: Time) -> HealthSnapshot {
        HealthSnapshot {
            ejection: self.ejection.as_ref().map(|ejection| EjectionSnapshot {
                reason: ejection.reason,
                probe_delay: ejection.next_probe_at - now,
            }),
            backoff_exponent: self.backoff_exponent.try_into().unwrap_or(u8::MAX),
            passes_health_checks: self.passes_health_checks,
            age: self.started_at.map(|started_at| now - started_at),
            was_restored: self.was_restored,
        }
    }

    pub(super) fn with_slow_start(now: Time) -> Self {
        Self { started_at: Some(now), ..Self::default() }
    }

    /// Why it receives no regular traffic, or `None` if it is healthy.
    pub(super) fn get_ejection_reason(&self) -> Option<EjectionReason> {
        match self.passes_health_checks {
            Some(false) => Some(EjectionReason::FailedHealthChecks),
            _ => self.ejection.as_ref().map(|ejection| ejection.reason),
        }
    }

    pub(super) fn is_healthy(&self) -> bool {
        self.get_ejection_reason().is_none()
    }

    /// The ratio of its weight that is in effect, from 0 to 1.
    pub(super) fn get_weight_factor(&self, now: Time, options: &BalancerOptions) -> f32 {
        match self.started_at.map(|started_at| now - started_at) {
            _ if !self.is_healthy() => 0.0,
            Some(age) if age < options.slow_start => {
                age.div_duration_f32(options.slow_start).max(MIN_SLOW_START_FACTOR)
            }
            _ => 1.0,
        }
    }

    /// Its health, from 0 to 1. A new endpoint scores 1, so that its slow start moves no traffic
    /// between zones.
    pub(super) fn get_health_score(&self, now: Time, options: &BalancerOptions) -> f32 {
        if self.is_healthy() && !self.was_restored {
            1.0
        } else {
            self.get_weight_factor(now, options)
        }
    }

    pub(super) fn eject(&mut self, now: Time, reason: EjectionReason, options: &BalancerOptions) {
        if self.started_at.is_none_or(|started_at| now - started_at >= BACKOFF_RESET_PERIOD) {
            self.backoff_exponent = 0;
        }
        self.ejection = Some(Ejection { reason, next_probe_at: now, probe_successes: 0 });
        self.schedule_next_probe(now, options);
    }

    pub(super) fn begin_slow_start(&mut self, now: Time) {
        self.started_at = Some(now);
        self.was_restored = true;
    }

    /// Whether a read, or a write if `is_write`, may be its next recovery probe.
    pub(super) fn is_probe_due(&self, now: Time, is_write: bool) -> bool {
        let Some(ejection) = &self.ejection else { return false };
        let delay = match (ejection.reason == EjectionReason::FailedWrites, is_write) {
            (true, false) => WRITE_PROBE_WAIT,
            (false, true) if ejection.probe_successes == 0 => READ_PROBE_WAIT,
            _ => Duration::ZERO,
        };
        self.passes_health_checks != Some(false) && now >= ejection.next_probe_at + delay
    }

    /// Sets the time of the next probe. It is called when a probe starts, so that a lost probe
    /// blocks nothing.
    pub(super) fn schedule_next_probe(&mut self, now: Time, options: &BalancerOptions) {
        let Some(ejection) = &mut self.ejection else { return };
        let backoff = INITIAL_PROBE_BACKOFF * 2u32.saturating_pow(self.backoff_exponent);
        let max_backoff = match ejection.reason {
            EjectionReason::Unreachable => options.max_probe_backoff.min(MAX_UNREACHABLE_BACKOFF),
            _ => options.max_probe_backoff,
        };
        ejection.next_probe_at = now + backoff.min(max_backoff);
        self.backoff_exponent += u32::from(ejection.probe_successes == 0 && backoff < max_backoff);
    }

    /// Records the result of a request to an ejected endpoint, and ends the ejection if the result
    /// is sufficient.
    pub(super) fn record_ejected_result(
        &mut self,
        now: Time,
        is_probe: bool,
        succeeded: bool,
        is_slow: bool,
    ) {
        let Some(ejection) = &mut self.ejection else { return };
        if succeeded && !ejection.reason.is_responsive() {
            self.ejection = None;
        } else if is_probe && succeeded && !(is_slow && ejection.reason == EjectionReason::Slow) {
            ejection.probe_successes += 1;
            ejection.next_probe_at = now;
            self.ejection.take_if(|ejection| ejection.probe_successes >= REQUIRED_PROBE_SUCCESSES);
        } else if is_probe {
            ejection.probe_successes = 0;
        }
    }

    /// Records the result of a health check. The first check sets the state on its own.
    pub(super) fn record_health_check(&mut self, is_healthy: bool) {
        self.contrary_check_count = if self.passes_health_checks == Some(is_healthy) {
            0
        } else {
            self.contrary_check_count + 1
        };
        if self.passes_health_checks.is_none()
            || self.contrary_check_count >= HEALTH_CHECK_THRESHOLD
        {
            self.passes_health_checks = Some(is_healthy);
            self.contrary_check_count = 0;
        }
        // A successful check shows that connections work, but nothing about real requests.
        self.ejection
            .take_if(|ejection| is_healthy && ejection.reason == EjectionReason::Unreachable);
    }

    pub(super) fn reset_health_checks(&mut self) {
        self.passes_health_checks = None;
        self.contrary_check_count = 0;
    }
}
