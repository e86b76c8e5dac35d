//! The recent activity of one request class, its baseline, and its symptoms.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use super::activity::{Activity, ClassSample, LogLatency, Period};
use super::failure_window::{FailureCounts, FailureReport, FailureThreshold, FailureWindow};
use crate::Time;
use crate::request_class::MIN_LONG_POLL_TIME;

const MAX_SAMPLE_COUNT: usize = 16;
/// A sample enters the baseline after this many more without impact, so that the onset of an incident
/// does not.
const BASELINE_DELAY_SAMPLE_COUNT: usize = 4;
const BASELINE_MEMORY: Duration = Duration::from_mins(10);
const PRIOR_MEMORY: Duration = Duration::from_secs(20);
const MIN_BASELINE_LATENCY_COUNT: f64 = 3.0;
/// A shorter time without a response may be a pause for garbage collection.
const MIN_SILENCE: Duration = Duration::from_secs(2);
/// Silence without a baseline is abnormal from this many timeouts.
const MIN_TIMEOUT_COUNT: f64 = 2.0;
/// Cancellations are normal for a class whose baseline has this many, and this ratio.
const MIN_CANCELLED_COUNT: f64 = 3.0;
const MIN_CANCELLED_RATIO: f64 = 0.02;
/// One success may be that of an intermittent fault.
const RECOVERY_SUCCESS_COUNT: f64 = 2.0;
/// A client that waits this long expects an ordinary response. A shorter timeout may be below the
/// normal latency, and a longer one is that of a long poll.
const ORDINARY_CLIENT_TIMEOUTS: Range<Duration> = MIN_SILENCE..MIN_LONG_POLL_TIME;
/// Silence ends without a response once the class has had no requests for this long.
const SILENCE_EXPIRY: Duration = Duration::from_secs(8);
/// A class is slow from this multiple of its baseline latency, until it is below the second.
const SLOW_FACTOR: f64 = 3.0;
const RECOVERED_FACTOR: f64 = 2.0;
/// Latency is taken over at least this many samples, so that a pause of a second is no slowdown.
const LATENCY_SAMPLE_COUNT: usize = 6;
/// A smaller rise in latency has no impact.
const MIN_SLOWDOWN_SECONDS: f64 = 0.1;
/// A standing queue of this many seconds of work is an impact, even if nothing is shed.
const MIN_QUEUE_SECONDS: f64 = 0.25;
const MIN_QUEUED_SAMPLE_COUNT: u32 = 4;
pub(super) const FAILURE_THRESHOLD: FailureThreshold =
    FailureThreshold { min_count: 4.0, min_ratio: 0.1, is_sensitive: false };

/// The requests since a class's last response.
#[derive(Clone, Copy)]
pub(super) struct Silence {
    pub started_at: Time,
    pub request_count: f64,
    /// The number of those that timed out, or whose client did.
    pub timeout_count: f64,
    /// The number of those that exceeded the upstream's timeout.
    pub upstream_timeout_count: f64,
    /// The time from `started_at` to the first timeout of either kind.
    first_timeout: Option<Duration>,
}

impl Silence {
    pub(super) fn new(started_at: Time) -> Self {
        Self {
            started_at,
            request_count: 0.0,
            timeout_count: 0.0,
            upstream_timeout_count: 0.0,
            first_timeout: None,
        }
    }
}

#[derive(Default)]
pub(super) struct ClassHistory {
    /// Newest first.
    samples: VecDeque<Period>,
    /// The activity without impact in about the last `BASELINE_MEMORY`.
    pub baseline: Period,
    /// The same in about the last `PRIOR_MEMORY`, which follows the daily curve.
    pub prior: Period,
    healthy_sample_count: usize,
    queued_sample_count: u32,
    pub in_flight: u32,
    pub queued: u32,
    pub last_arrival_at: Time,
    pub last_response_at: Option<Time>,
    pub has_succeeded: bool,
    consecutive_success_count: f64,
    pub silence: Option<Silence>,
    /// Whether it is taken for long polls, which their clients cancel.
    pub is_long_poll: bool,
    pub is_slow: bool,
    pub failures: Option<FailureReport>,
    /// Those of the newest sample.
    pub latest_failures: FailureCounts,
    failure_window: FailureWindow,
}

impl ClassHistory {
    pub(super) fn update(
        &mut self,
        now: Time,
        elapsed: Duration,
        sample: &ClassSample,
        is_breaker_open: bool,
    ) {
        let activity = sample.activity;
        self.samples.truncate(MAX_SAMPLE_COUNT - 1);
        self.samples.push_front(Period { activity, seconds: elapsed.as_secs_f64() });
        self.in_flight = sample.in_flight;
        self.queued = sample.queued;
        self.queued_sample_count = if sample.queued > 0 { self.queued_sample_count + 1 } else { 0 };
        if activity.arrived > 0.0 || is_breaker_open {
            self.last_arrival_at = now;
        }
        self.has_succeeded |= activity.succeeded > 0.0;
        self.update_silence(now, &activity);
        self.is_slow = self.check_slowdown();

        // A 429 is a failure only if nothing succeeds. Otherwise it is a limit on one caller.
        let has_success = self.sum_samples(MAX_SAMPLE_COUNT / 4, |_| true).activity.succeeded > 0.0;
        let failed = activity.failed
            + activity.timed_out
            + if has_success { 0.0 } else { activity.throttled };
        let counts = FailureCounts { total: failed + activity.succeeded, failed };
        self.latest_failures = counts;
        self.consecutive_success_count = match failed + activity.abandoned > 0.0 {
            true => 0.0,
            false => self.consecutive_success_count + activity.succeeded,
        };
        let failures = self.failure_window.update(now, counts, FAILURE_THRESHOLD);
        // An open breaker hides the failures that opened it.
        let is_hidden = is_breaker_open && activity.succeeded == 0.0;
        self.failures = failures.or(self.failures.filter(|_| is_hidden));
    }

    /// A class that has never succeeded has not changed by being silent, so only cancellations
    /// after an ordinary timeout are evidence against it. Unless `has_upstream_succeeded`, any may
    /// show a frozen upstream.
    pub(super) fn detect_long_polls(&mut self, has_upstream_succeeded: bool) {
        self.is_long_poll = has_upstream_succeeded
            && !self.has_succeeded
            && self.silence.is_some_and(|silence| {
                silence.upstream_timeout_count < MIN_TIMEOUT_COUNT
                    && !silence
                        .first_timeout
                        .is_some_and(|timeout| ORDINARY_CLIENT_TIMEOUTS.contains(&timeout))
            });
    }

    fn update_silence(&mut self, now: Time, activity: &Activity) {
        if activity.has_response() {
            self.last_response_at = Some(now);
            self.silence = None;
            return;
        }
        let timeout_count = activity.timed_out + activity.abandoned;
        if activity.arrived > 0.0 || timeout_count > 0.0 || self.in_flight > 0 {
            let silence = self.silence.get_or_insert(Silence::new(now));
            let pending_count = f64::from(self.in_flight + self.queued);
            silence.request_count = pending_count.max(silence.request_count + activity.arrived);
            silence.timeout_count += timeout_count;
            silence.upstream_timeout_count += activity.timed_out;
            if timeout_count > 0.0 {
                silence.first_timeout.get_or_insert(now - silence.started_at);
            }
        }
        // Requests that were all shed say nothing about the upstream.
        let is_starved = activity.rejected >= activity.arrived.max(1.0)
            && self.silence.is_some_and(|silence| silence.timeout_count == 0.0);
        if self.in_flight == 0 && (is_starved || now - self.last_arrival_at >= SILENCE_EXPIRY) {
            self.silence = None;
        }
    }

    /// Adds a past sample to the baseline, if there has been no impact since.
    pub(super) fn update_baseline(&mut self, is_impacted: bool) {
        self.healthy_sample_count = if is_impacted { 0 } else { self.healthy_sample_count + 1 };
        if self.healthy_sample_count > BASELINE_DELAY_SAMPLE_COUNT
            && let Some(sample) = self.samples.get(BASELINE_DELAY_SAMPLE_COUNT)
        {
            self.baseline.add_with_decay(sample, BASELINE_MEMORY);
            self.prior.add_with_decay(sample, PRIOR_MEMORY);
        }
    }

    pub(super) fn reset_baseline(&mut self) {
        self.baseline = Period::default();
        self.prior = Period::default();
    }

    /// Sums at least `min_sample_count` of the newest samples, and more until `is_enough`.
    pub(super) fn sum_samples(
        &self,
        min_sample_count: usize,
        is_enough: impl Fn(&Activity) -> bool,
    ) -> Period {
        let mut period = Period::default();
        for (index, sample) in self.samples.iter().enumerate() {
            if index >= min_sample_count && is_enough(&period.activity) {
                break;
            }
            period.add(sample);
        }
        period
    }

    pub(super) fn get_baseline_latency(&self) -> Option<LogLatency> {
        self.baseline.activity.get_latency(MIN_BASELINE_LATENCY_COUNT)
    }

    pub(super) fn get_latency(&self) -> Option<LogLatency> {
        self.sum_samples(LATENCY_SAMPLE_COUNT, |activity| activity.succeeded >= 5.0)
            .activity
            .get_latency(4.0)
    }

    /// Whether its latest responses are slow, although they may be too few to confirm that.
    pub(super) fn may_be_slow(&self) -> bool {
        let latest =
            self.sum_samples(1, |activity| activity.succeeded > 0.0).activity.get_latency(1.0);
        latest
            .zip(self.get_baseline_latency())
            .is_some_and(|(latest, baseline)| is_slower(latest, baseline, SLOW_FACTOR.log2()))
    }

    fn check_slowdown(&self) -> bool {
        let Some((current, baseline)) = self.get_latency().zip(self.get_baseline_latency()) else {
            return false;
        };
        let factor = if self.is_slow { RECOVERED_FACTOR } else { SLOW_FACTOR };
        let standard_error =
            baseline.deviation * (current.count.recip() + baseline.count.recip()).sqrt();
        is_slower(current, baseline, factor.log2().max(4.0 * standard_error))
    }

    /// Whether requests have waited for `MIN_SILENCE`, and for longer than almost every response of
    /// the baseline took.
    pub(super) fn is_awaiting_response(&self, now: Time) -> bool {
        let max_seconds = self.get_baseline_latency().map_or(0.0, LogLatency::get_max_seconds);
        self.silence.is_some_and(|silence| {
            let duration = now - silence.started_at;
            duration >= MIN_SILENCE && duration.as_secs_f64() > max_seconds
        })
    }

    /// Returns the silence if it is abnormal. Without a baseline it may be that of long polls, so
    /// it needs timeouts as evidence.
    pub(super) fn get_overdue_silence(&self, now: Time) -> Option<Silence> {
        let has_baseline = self.get_baseline_latency().is_some();
        self.silence.filter(|silence| {
            self.is_awaiting_response(now)
                && !self.is_long_poll
                && (has_baseline || silence.timeout_count >= MIN_TIMEOUT_COUNT)
        })
    }

    pub(super) fn has_recent_requests(&self, now: Time) -> bool {
        self.in_flight > 0 || now - self.last_arrival_at < SILENCE_EXPIRY
    }

    /// The longest wait for a response that this class explains. `None` if it explains any: several
    /// of its requests wait, or its clients normally cancel some.
    pub(super) fn get_max_expected_seconds(&self, now: Time) -> Option<f64> {
        let baseline = &self.baseline.activity;
        let is_waiting = self.is_awaiting_response(now)
            && self.silence.is_some_and(|silence| silence.request_count > 1.0);
        let is_often_cancelled =
            baseline.abandoned >= MIN_CANCELLED_COUNT.max(MIN_CANCELLED_RATIO * baseline.arrived);
        (!is_waiting && !is_often_cancelled)
            .then(|| baseline.get_latency(1.0).map_or(0.0, LogLatency::get_max_seconds))
    }

    /// Whether the latest responses have all succeeded.
    pub(super) fn has_recovered(&self) -> bool {
        self.consecutive_success_count >= RECOVERY_SUCCESS_COUNT
    }

    pub(super) fn has_standing_queue(&self) -> bool {
        let throughput = self.sum_samples(4, |_| true).get_rates().succeeded;
        self.queued_sample_count >= MIN_QUEUED_SAMPLE_COUNT
            && f64::from(self.queued) >= (MIN_QUEUE_SECONDS * throughput).max(2.0)
    }
}

/// Whether `current` exceeds `baseline` by `min_log_ratio`, in `log2` units, and by
/// `MIN_SLOWDOWN_SECONDS`.
fn is_slower(current: LogLatency, baseline: LogLatency, min_log_ratio: f64) -> bool {
    current.mean - baseline.mean >= min_log_ratio
        && current.get_typical_seconds() - baseline.get_typical_seconds() >= MIN_SLOWDOWN_SECONDS
}
