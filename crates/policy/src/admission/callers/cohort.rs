//! Admits new callers by cohort, as DAGOR and Cinnamon do, so that a fleet agrees on who is in.
//!
//! A caller's cohort is a number from 0 to 1 that depends only on its hash and the wall clock. A
//! gateway that has never seen a caller treats it as established if its cohort is below a threshold.
//!
//! Admitting a caller commits the upstream to the rest of its session, which arrives later. Feedback
//! alone would oscillate with that delay, so the threshold is computed from measured rates:
//!
//! ```text
//! threshold = (capacity − other demand) / (new callers per second × requests per session)
//! ```
//!
//! The wait of the established callers only corrects it, in proportion.

use std::num::NonZeroU16;
use std::time::Duration;

use super::demand::{Arrival, CONTROL_COHORT, Demand, RATE_HOLD_TIMES};
use super::table::Tenure;
use crate::Time;
use crate::admission::class_state::to_duration;

/// A caller's cohort rises from 0 to 1 in this period, so each is among the first once in it.
const ROTATION_PERIOD: Duration = Duration::from_mins(1);
/// The threshold settles where established callers wait for this many hold times.
const TARGET_WAIT: f64 = 2.5;
/// With no wait, it is this ratio higher.
const WAIT_GAIN: f64 = 0.3;
/// A long wait multiplies it by no less than this.
const MIN_WAIT_FACTOR: f64 = 0.1;
/// A shorter hold time counts as this, in seconds, because clients need time to follow up.
pub(in crate::admission) const MIN_HOLD_SECONDS: f64 = 0.02;
/// An overload has ended when no request has waited for this many hold times.
const CALM_HOLD_TIMES: f64 = 50.0;
/// The threshold until there are measurements.
const INITIAL_THRESHOLD: f64 = 0.1;
/// The threshold is at most this, and then holds nobody back.
const MAX_THRESHOLD: f64 = 0.9;
/// A burst must not bind it. So it first binds once the rates alone put it this many standard
/// errors below that maximum,
const BINDING_Z_SCORE: f64 = 4.0;
/// or, since few callers make that error large, once this many more have arrived than fit,
const BINDING_EXCESS_COUNT: f64 = 6.0;
/// or once established callers wait for this many seconds.
const BINDING_WAIT_SECONDS: f64 = 0.5;
/// The thresholds of a fleet differ by up to about this factor.
const FLEET_TOLERANCE: f64 = 1.75;
/// A gateway with a larger limit than this one's may have this multiple of its uncorrected threshold.
const WIDE_FLEET_TOLERANCE: f64 = 3.0;
/// New callers get at least this ratio of the capacity, however busy the established ones are.
const MIN_NEW_RATIO: f64 = 0.1;
/// Callers have sessions if they send this many requests on average.
const MIN_SESSION_LENGTH: f64 = 1.5;
/// Otherwise the threshold is multiplied by this. Single requests gain nothing from a long queue.
const SINGLE_REQUEST_FACTOR: f64 = 0.5;
/// Sessions are measured in this lowest part of the admitted cohorts, which every gateway admits.
const SAMPLE_RATIO: f64 = 0.6;
/// Committed demand above this multiple of the capacity is an overload by itself.
const MAX_CONTROLLED_LOAD: f64 = 1.2;
/// Below this occupancy, a binding threshold is too low: the sessions may have become shorter.
const IDLE_OCCUPANCY: f64 = 0.8;
/// With the upstream idle, it then rises by a factor of e in this many hold times, and in at most
/// this many seconds.
const CORRECTION_HOLD_TIMES: f64 = 5.0;
const MAX_CORRECTION_SECONDS: f64 = 1.0;
/// A rise takes effect as its sessions proceed, so it takes a session's duration, up to this.
const MAX_SESSION_SECONDS: f64 = 1.5;

pub(super) fn compute_cohort(now: Time, hash: u64) -> f64 {
    let period = ROTATION_PERIOD.as_nanos() as u64;
    let phase = (now.as_nanos() % period) as f64 / period as f64;
    // The low bits of the hash select the caller's set in the table.
    ((hash >> 32) as f64 / (1u64 << 32) as f64 + phase).fract()
}

/// The state of the queues that wait for a limit.
pub(in crate::admission) struct Pressure {
    /// The age of the oldest established waiter, in hold times.
    pub(in crate::admission) established_wait: f64,
    /// Whether established callers are being shed.
    pub(in crate::admission) is_shedding_established: bool,
    /// The ratio of the limit that is in use.
    pub(in crate::admission) occupancy: f64,
    /// At least [`MIN_HOLD_SECONDS`].
    pub(in crate::admission) hold_seconds: f64,
}

#[derive(Default)]
pub(in crate::admission) struct CohortThreshold {
    /// `None` until there are measurements.
    value: Option<f64>,
    /// Its mean over the time in which the rates are taken.
    mean_value: Option<f64>,
    /// Its value from the rates alone.
    uncorrected_value: f64,
    /// The cumulative sum (CUSUM) of the new callers beyond those that fit.
    excess_count: f64,
    /// Whether callers have sessions, and more arrive than can be carried.
    is_binding: bool,
    has_fitting_sessions: bool,
    is_at_minimum: bool,
    /// The logarithm of a factor on the threshold, which rises while it leaves the upstream idle.
    log_correction: f64,
    updated_at: Time,
    active_until: Time,
    demand: Demand,
    epoch: Option<NonZeroU16>,
}

impl CohortThreshold {
    pub(super) fn get(&self) -> f64 {
        self.value.unwrap_or(INITIAL_THRESHOLD)
    }

    /// The highest threshold that another gateway is assumed to have. A caller below it is admitted
    /// if it sends several requests, so the wide tolerance needs that to be a sign of a page load.
    pub(super) fn get_upper_bound(&self) -> f64 {
        let bound = FLEET_TOLERANCE * self.get();
        if !self.has_fitting_sessions {
            self.get()
        } else if !self.is_binding {
            1.0
        } else if self.demand.has_common_repeats() {
            bound
        } else {
            (WIDE_FLEET_TOLERANCE * self.uncorrected_value).min(CONTROL_COHORT).max(bound)
        }
    }

    /// Whether requests have waited recently.
    #[inline]
    pub(super) fn is_active(&self, now: Time) -> bool {
        now < self.active_until
    }

    /// Whether callers have sessions, and those that have begun fit the capacity. A backlog of
    /// theirs is then temporary: it is a burst, or the threshold will end it.
    pub(in crate::admission) fn has_fitting_sessions(&self) -> bool {
        self.has_fitting_sessions
    }

    /// Whether new callers get only the part of the capacity that is reserved for them.
    pub(super) fn is_at_minimum(&self) -> bool {
        self.is_at_minimum
    }

    pub(in crate::admission) fn is_overloaded_by_established(&self) -> bool {
        self.is_at_minimum && !self.has_fitting_sessions
    }

    /// A new caller with a higher rank waits even if a permit is free.
    pub(in crate::admission) fn get_ceiling(&self) -> Option<f64> {
        self.value.filter(|_| self.is_binding)
    }

    pub(super) fn record_arrival(&mut self, arrival: &Arrival) {
        let threshold = self.get();
        // Follow-up requests arrive later, so the sample must not move with each correction.
        let sample_threshold = SAMPLE_RATIO * self.mean_value.unwrap_or(threshold);
        self.demand.record_arrival(arrival, threshold, sample_threshold);
    }

    /// Identifies the current overload.
    #[inline]
    pub(super) fn get_epoch(&self, now: Time) -> Option<NonZeroU16> {
        self.epoch.filter(|_| self.is_active(now))
    }

    pub(super) fn record_admission(&mut self, arrival: &Arrival) {
        self.demand.record_admission();
        if arrival.tenure == Tenure::New {
            self.demand.record_first_admission(arrival.cohort >= self.get());
        }
    }

    pub(in crate::admission) fn update(&mut self, now: Time, pressure: &Pressure) {
        let hold_seconds = pressure.hold_seconds;
        if !self.is_active(now) {
            let epoch = self.epoch.and_then(|epoch| epoch.checked_add(1)).or(Some(NonZeroU16::MIN));
            *self = Self { updated_at: now, epoch, ..Self::default() };
        }
        let elapsed = (now - std::mem::replace(&mut self.updated_at, now)).as_secs_f64();
        self.active_until = now + to_duration(CALM_HOLD_TIMES * hold_seconds);
        self.update_correction(elapsed, hold_seconds, pressure);
        self.demand.advance(elapsed, pressure.occupancy, hold_seconds);
        if self.demand.has_rates(hold_seconds) {
            self.compute_value(pressure);
            let excess_rate = self.demand.get_new_caller_rate() * (1.0 - self.uncorrected_value);
            // With no new caller the rate is NaN, which `max` replaces.
            let excess_count = (self.excess_count + elapsed * excess_rate).max(0.0);
            self.excess_count = excess_count.min(2.0 * BINDING_EXCESS_COUNT);
            let mean = self.mean_value.unwrap_or(INITIAL_THRESHOLD);
            let weight = -(-elapsed / hold_seconds / RATE_HOLD_TIMES).exp_m1();
            self.mean_value = Some(mean + (self.get() - mean) * weight);
        }
    }

    fn update_correction(&mut self, elapsed: f64, hold_seconds: f64, pressure: &Pressure) {
        let occupancy = pressure.occupancy.max(self.demand.get_mean_occupancy());
        let idle_ratio = 1.0 - occupancy / IDLE_OCCUPANCY;
        let seconds = (CORRECTION_HOLD_TIMES * hold_seconds).min(MAX_CORRECTION_SECONDS);
        if self.is_binding && idle_ratio > 0.0 {
            let seconds = seconds.max(self.demand.get_session_seconds().min(MAX_SESSION_SECONDS));
            self.log_correction += idle_ratio * (elapsed / seconds).min(1.0);
        } else if pressure.established_wait > 1.0 {
            self.log_correction = (self.log_correction - elapsed / seconds).max(0.0);
        }
    }

    fn has_overload_evidence(&self, value: f64, pressure: &Pressure) -> bool {
        let margin = 1.0 + BINDING_Z_SCORE * self.demand.get_new_caller_error();
        margin * value.max(self.uncorrected_value) < MAX_THRESHOLD
            || self.excess_count > BINDING_EXCESS_COUNT
            || pressure.established_wait * pressure.hold_seconds > BINDING_WAIT_SECONDS
    }

    fn compute_value(&mut self, pressure: &Pressure) {
        let capacity = self.demand.get_capacity();
        let spare_rate = capacity - self.demand.get_other_rate();
        let budget = spare_rate.max(MIN_NEW_RATIO * capacity);
        self.is_at_minimum = budget > spare_rate;
        let session_length = self.demand.get_session_length();
        let has_sessions = session_length > MIN_SESSION_LENGTH;
        let wait_factor = (1.0 + WAIT_GAIN * (1.0 - pressure.established_wait / TARGET_WAIT))
            .max(MIN_WAIT_FACTOR);
        let factor = match has_sessions {
            true => wait_factor,
            false if self.is_at_minimum => 1.0,
            false => SINGLE_REQUEST_FACTOR,
        };
        self.uncorrected_value = budget / (session_length * self.demand.get_new_caller_rate());
        let value = self.log_correction.exp() * factor * self.uncorrected_value;
        self.is_binding = has_sessions
            && value < MAX_THRESHOLD
            && (self.is_binding || self.has_overload_evidence(value, pressure));
        self.has_fitting_sessions = if self.is_binding {
            self.demand.get_committed_rate() < MAX_CONTROLLED_LOAD * capacity
        } else {
            has_sessions && !self.is_at_minimum && !pressure.is_shedding_established
        };
        self.value = Some(value.min(MAX_THRESHOLD));
    }
}
