//! What callers ask of the upstream during an overload, as exponentially decayed sums.

use std::time::Duration;

use super::table::Tenure;

/// The rates are taken over this many hold times, and the length of a session over the next.
pub(super) const RATE_HOLD_TIMES: f64 = 40.0;
const SESSION_HOLD_TIMES: f64 = 250.0;
/// The earlier callers' rate falls quickly as their sessions end. So it is at most
/// [`MAX_RATE_LAG`] times its value over this many hold times.
const SHORT_HOLD_TIMES: f64 = 5.0;
const MAX_RATE_LAG: f64 = 1.5;
/// When a surge ends, the new callers' rate falls at once. So it is at most its upper confidence
/// bound over [`SHORT_HOLD_TIMES`]: the square root of their count, plus this, squared.
const NEW_CALLER_MARGIN: f64 = 2.0;
/// So many sessions of one request are assumed, which keeps the first few from deciding.
const PRIOR_SESSION_COUNT: f64 = 2.0;
/// The length of sessions with many steps is too low until they end. So up to this ratio of their
/// requests above the threshold is also subtracted from the capacity.
const OUTSIDE_WEIGHT: f64 = 0.5;
/// The rates count once they have this many hold times and admissions to go by.
const MIN_MEASURED_HOLD_TIMES: f64 = 4.0;
const MIN_ADMISSION_COUNT: f64 = 8.0;
/// The capacity is extrapolated from at least this ratio of the limit.
const MIN_OCCUPANCY: f64 = 0.1;
/// The cohorts above this are a control group: no gateway is assumed to admit them.
pub(super) const CONTROL_COHORT: f64 = 0.8;
/// Repeated requests are common if the control group sends this many for each caller.
const COMMON_REPEAT_RATIO: f64 = 0.1;
/// New callers above this cohort are always counted, because fewer would be too noisy a sample.
const MAX_UNCOUNTED_COHORT: f64 = 0.5;
const COUNTED_CALLER_COUNT: usize = 32;

/// A request of a caller that is within its share.
pub(super) struct Arrival {
    pub(super) hash: u64,
    pub(super) cohort: f64,
    pub(super) tenure: Tenure,
    /// The time since the caller's latest admission, unless it is new.
    pub(super) idle_time: Duration,
}

/// Estimates the mean number of requests in a session.
#[derive(Default)]
struct SessionLength {
    request_count: f64,
    session_count: f64,
    /// Sessions that have begun, and whose requests are not due yet.
    pending_count: f64,
}

impl SessionLength {
    fn get(&self) -> f64 {
        (self.request_count + PRIOR_SESSION_COUNT) / (self.session_count + PRIOR_SESSION_COUNT)
    }

    /// Counts `due_ratio` of the pending sessions, and multiplies the sums by `factor`.
    fn advance(&mut self, due_ratio: f64, factor: f64) {
        let due_count = due_ratio * self.pending_count;
        self.pending_count -= due_count;
        self.session_count = factor * (self.session_count + due_count);
        self.request_count *= factor;
    }
}

#[derive(Default)]
pub(super) struct Demand {
    seconds: f64,
    /// The integral of the occupancy.
    busy_seconds: f64,
    admission_count: f64,
    /// Requests of the callers that were admitted before the overload.
    earlier_count: f64,
    short_earlier_count: f64,
    short_seconds: f64,
    /// Requests of the callers that were admitted during it, and are above the threshold now.
    outside_count: f64,
    new_caller_count: f64,
    short_new_caller_count: f64,
    control_caller_count: f64,
    control_repeat_count: f64,
    /// Of all admitted callers, and of those in the sampled cohorts, which every gateway admits.
    admitted_length: SessionLength,
    sampled_length: SessionLength,
    /// The callers that this gateway has admitted, and the time between their requests.
    first_count: f64,
    idle_seconds: f64,
    squared_idle_seconds: f64,
    /// The latest new callers, so that parallel requests and retries count once.
    counted_hashes: [u64; COUNTED_CALLER_COUNT],
}

impl Demand {
    /// The cohorts below `threshold` are admitted, and those below `sample_threshold` are sampled.
    pub(super) fn record_arrival(
        &mut self,
        arrival: &Arrival,
        threshold: f64,
        sample_threshold: f64,
    ) {
        let &Arrival { cohort, tenure, idle_time, .. } = arrival;
        match tenure {
            Tenure::Earlier => {
                self.earlier_count += 1.0;
                self.short_earlier_count += 1.0;
                return;
            }
            Tenure::Recent => {
                self.admitted_length.request_count += 1.0;
                self.idle_seconds += idle_time.as_secs_f64();
                self.squared_idle_seconds += idle_time.as_secs_f64().powi(2);
                self.outside_count += f64::from(cohort >= threshold);
            }
            Tenure::New => {
                self.admitted_length.request_count += f64::from(cohort < threshold);
                self.count_new_caller(arrival, threshold, sample_threshold);
            }
        }
        self.sampled_length.request_count += f64::from(cohort < sample_threshold);
    }

    /// Below the threshold, an unknown caller may be one that another gateway has admitted. So new
    /// callers are counted in the higher cohorts, and extrapolated to all.
    fn count_new_caller(&mut self, arrival: &Arrival, threshold: f64, sample_threshold: f64) {
        let &Arrival { hash, cohort, .. } = arrival;
        let min_cohort = threshold.min(MAX_UNCOUNTED_COHORT);
        if cohort < min_cohort {
            return;
        }
        let slot = &mut self.counted_hashes[hash as usize % COUNTED_CALLER_COUNT];
        let is_first = std::mem::replace(slot, hash) != hash;
        if cohort > CONTROL_COHORT {
            self.control_caller_count += f64::from(is_first);
            self.control_repeat_count += f64::from(!is_first);
        }
        let caller_count = f64::from(is_first) / (1.0 - min_cohort);
        self.new_caller_count += caller_count;
        self.short_new_caller_count += caller_count;
        self.admitted_length.pending_count += caller_count * threshold;
        self.sampled_length.pending_count += caller_count * sample_threshold.min(threshold);
    }

    pub(super) fn record_admission(&mut self) {
        self.admission_count += 1.0;
    }

    /// Records the admission of a new caller. Those below the threshold were counted on arrival.
    pub(super) fn record_first_admission(&mut self, is_above_threshold: bool) {
        self.first_count += 1.0;
        self.admitted_length.request_count += f64::from(is_above_threshold);
        self.admitted_length.pending_count += f64::from(is_above_threshold);
    }

    /// Adds `elapsed` seconds in which `occupancy` of the limit was in use.
    pub(super) fn advance(&mut self, elapsed: f64, occupancy: f64, hold_seconds: f64) {
        let get_factor = |hold_times: f64| (-elapsed / hold_seconds / hold_times).exp();
        self.seconds += elapsed;
        self.short_seconds += elapsed;
        self.busy_seconds += elapsed * occupancy;
        let factor = get_factor(RATE_HOLD_TIMES);
        for sum in [
            &mut self.seconds,
            &mut self.busy_seconds,
            &mut self.admission_count,
            &mut self.earlier_count,
            &mut self.outside_count,
            &mut self.new_caller_count,
            &mut self.control_caller_count,
            &mut self.control_repeat_count,
        ] {
            *sum *= factor;
        }
        let factor = get_factor(SHORT_HOLD_TIMES);
        self.short_seconds *= factor;
        self.short_earlier_count *= factor;
        self.short_new_caller_count *= factor;
        let max_short_count = (self.short_new_caller_count.sqrt() + NEW_CALLER_MARGIN).powi(2);
        self.new_caller_count =
            self.new_caller_count.min(max_short_count * self.seconds / self.short_seconds);
        let lag = self.get_session_seconds();
        let due_ratio = if lag > 0.0 { -(-elapsed / lag).exp_m1() } else { 1.0 };
        let factor = get_factor(SESSION_HOLD_TIMES);
        self.admitted_length.advance(due_ratio, factor);
        self.sampled_length.advance(due_ratio, factor);
        self.first_count *= factor;
        self.idle_seconds *= factor;
        self.squared_idle_seconds *= factor;
    }

    pub(super) fn has_rates(&self, hold_seconds: f64) -> bool {
        self.seconds >= MIN_MEASURED_HOLD_TIMES * hold_seconds
            && self.admission_count >= MIN_ADMISSION_COUNT
    }

    pub(super) fn get_mean_occupancy(&self) -> f64 {
        self.busy_seconds / self.seconds
    }

    /// In requests per second, as all rates.
    pub(super) fn get_capacity(&self) -> f64 {
        self.admission_count / self.busy_seconds.max(MIN_OCCUPANCY * self.seconds)
    }

    /// The demand that leaves less capacity for new callers. Sessions of one pause are left out,
    /// because their whole effect would come at once, a pause too late, and cause an oscillation.
    pub(super) fn get_other_rate(&self) -> f64 {
        let pause_seconds = self.squared_idle_seconds / self.idle_seconds;
        let weight = OUTSIDE_WEIGHT * (1.0 - pause_seconds / self.get_session_seconds()).max(0.0);
        self.get_earlier_rate() + weight * self.outside_count / self.seconds
    }

    fn get_earlier_rate(&self) -> f64 {
        let short_rate = self.short_earlier_count / self.short_seconds;
        (self.earlier_count / self.seconds).min(MAX_RATE_LAG * short_rate)
    }

    /// The demand that a lower threshold would not remove.
    pub(super) fn get_committed_rate(&self) -> f64 {
        self.get_earlier_rate() + self.outside_count / self.seconds
    }

    pub(super) fn get_new_caller_rate(&self) -> f64 {
        self.new_caller_count / self.seconds
    }

    /// The relative standard error of that rate.
    pub(super) fn get_new_caller_error(&self) -> f64 {
        ((1.0 - MAX_UNCOUNTED_COHORT) * self.new_caller_count).max(1.0).sqrt().recip()
    }

    /// The higher of two estimates. The first is too low while other gateways reject some of this
    /// one's callers, and the second when sessions outlast their cohort's turn.
    pub(super) fn get_session_length(&self) -> f64 {
        self.admitted_length.get().max(self.sampled_length.get())
    }

    /// The mean time from a session's first request to its latest.
    pub(super) fn get_session_seconds(&self) -> f64 {
        self.idle_seconds / (self.first_count + PRIOR_SESSION_COUNT)
    }

    /// Whether callers send parallel requests or retries even without having been admitted.
    pub(super) fn has_common_repeats(&self) -> bool {
        self.control_repeat_count >= COMMON_REPEAT_RATIO * self.control_caller_count
    }
}
