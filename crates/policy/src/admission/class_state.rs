//! The state of one request class, and what it learns while it is not congested.

use std::time::Duration;

use super::adaptive_limit::{FLAT_RISE, MAX_GROWTH, TARGET_LOAD};
use super::baseline::{Baseline, Estimate};
use super::bypass::Bypass;
use super::in_flight::InFlightCount;
use super::isolation::Isolation;
use super::latency_history::{LatencyHistory, Ramp, WindowPart};
use super::latency_stats::LatencyStats;
use super::limits::CollapseRecovery;
use super::standby::StandbyLimit;
use super::window::Window;
use crate::Time;
use crate::diagnosis::Activity;
use crate::request_class::RequestClass;

/// The number of samples that the first baseline is taken from.
const FIRST_SAMPLE_COUNT: f64 = 5.0;
/// A class gets no baseline while clients cancel more than this ratio of its requests late, taken
/// over about the next number of requests. Its responses would be only the fastest of its long polls.
const MAX_CANCELLATION_RATIO: f64 = 0.25;
const CANCELLATION_MEMORY: f64 = 12.0;
/// The baseline is taken over this many windows, which is too slow to follow a growing queue.
pub(super) const BASELINE_WINDOWS: f64 = 16.0;
/// Without a queue, about half of all requests are on time. This ratio of them rules one out.
pub(super) const UNQUEUED_ON_TIME_RATIO: f64 = 0.25;
/// The mean hold time is taken over about this many responses.
const HOLD_TIME_MEMORY: f64 = 32.0;
/// A request becomes a straggler after this many mean hold times, and at least a second.
const STRAGGLER_HOLD_TIMES: f64 = 16.0;
/// A class is reviewed this many times in one hold time, within the following bounds in seconds.
const REVIEWS_PER_HOLD_TIME: f64 = 8.0;
const MIN_REVIEW_INTERVAL: f64 = 0.002;
const MAX_REVIEW_INTERVAL: f64 = 0.05;
/// The arrivals of this many seconds give a baseline rate to a class that has had no whole window.
const MIN_BASELINE_SECONDS: f64 = 1.0;
/// A class that holds a permit for this many seconds takes long to correct its first standby limit,
/// so that limit allows for this many more requests.
const MIN_SLOW_SECONDS: f64 = 1.5;
const SLOW_CLASS_MARGIN: f64 = 8.0;
/// Concurrency is in excess this many standard deviations above the expected value.
const EXCESS_DEVIATIONS: f64 = 3.0;
/// A class is new until its next review is this long after its creation, plus this many
/// times the delay of a queue that it may be in.
const NEW_CLASS_AGE: Duration = Duration::from_millis(550);
const NEW_CLASS_QUEUE_DELAYS: f64 = 4.0;

/// The requests that were offered since `started_at`, whether or not they were admitted.
pub(super) struct Arrivals {
    started_at: Time,
    pub(super) count: f64,
}

impl Arrivals {
    /// Scales the count down to that of the last `memory`, so that the rate follows a change.
    pub(super) fn limit_memory(&mut self, now: Time, memory: Duration) {
        let elapsed = now - self.started_at;
        if elapsed > memory {
            self.count *= memory.div_duration_f64(elapsed);
            self.started_at = self.started_at + (elapsed - memory);
        }
    }

    /// In requests per second.
    pub(super) fn get_rate(&self, now: Time) -> f64 {
        self.count / (now - self.started_at).as_secs_f64().max(1e-6)
    }
}

pub(super) struct ClassState {
    pub(super) id: RequestClass,
    pub(super) history: LatencyHistory,
    pub(super) standby: StandbyLimit,
    pub(super) in_flight: InFlightCount,
    /// All of the class's permits, including stragglers and paused ones.
    pub(super) permit_count: u32,
    pub(super) waiter_count: u32,
    pub(super) bypass: Bypass,
    /// The id of the class's congestion group.
    pub(super) group_id: Option<usize>,
    /// The baseline at which the class joined its group.
    pub(super) ungrouped_baseline: Option<Baseline>,
    pub(super) isolation: Option<Isolation>,
    pub(super) recovery: CollapseRecovery,
    pub(super) has_backpressure: bool,
    /// Whether its requests stopped finishing while another class was on time. It then gets no spare
    /// permits until one finishes.
    pub(super) is_stalled: bool,
    /// Whether its traffic has risen much less than that of its group.
    pub(super) is_bystander: bool,
    /// Until then, a new caller's cohort is checked even if a permit is free.
    pub(super) gated_until: Time,
    /// Until then, its load consists of sessions that fit the capacity.
    pub(super) has_sessions_until: Time,
    /// When a request last waited for a permit, in this class or in its subordinate.
    pub(super) contended_at: Time,
    /// Set if the class holds the requests of expensive callers: the index of their own class.
    pub(super) parent_index: Option<usize>,
    /// Until then, the class has an expensive caller.
    pub(super) has_subordinate_until: Time,
    /// When it was last delayed as its group is.
    pub(super) delayed_at: Time,
    /// Set while the window is a ramp.
    pub(super) ramp: Option<Ramp>,
    /// The EWMA of the time for which a successful request holds its permit, in seconds.
    pub(super) hold_seconds: f64,
    /// The EWMA of the ratio of requests that were cancelled after that time.
    cancellation_ratio: f64,
    /// The arithmetic mean of the baseline latency divided by its geometric mean.
    pub(super) baseline_skew: f64,
    /// Of the latest sampled success, in seconds.
    pub(super) latest_latency: f64,
    /// The lowest typical latency that it has had outside a group, in seconds.
    pub(super) min_latency: f64,
    created_at: Time,
    pub(super) arrivals: Arrivals,
    pub(super) last_admitted_at: Time,
    pub(super) last_success_at: Time,
    /// When a request last found a free permit.
    pub(super) last_unqueued_at: Time,
    pub(super) review_at: Time,
    /// What its requests have done since the diagnosis last sampled it.
    pub(super) activity: Activity,
    pub(super) paused_count: u32,
    window: Window,
}

impl ClassState {
    pub(super) fn new(now: Time, id: RequestClass) -> Self {
        Self {
            id,
            history: LatencyHistory::default(),
            standby: StandbyLimit::default(),
            in_flight: InFlightCount::default(),
            permit_count: 0,
            waiter_count: 0,
            bypass: Bypass::default(),
            group_id: None,
            ungrouped_baseline: None,
            isolation: None,
            recovery: CollapseRecovery::default(),
            has_backpressure: false,
            is_stalled: false,
            is_bystander: false,
            gated_until: Time::default(),
            contended_at: Time::default(),
            parent_index: None,
            has_subordinate_until: Time::default(),
            has_sessions_until: Time::default(),
            delayed_at: now,
            ramp: None,
            hold_seconds: 0.0,
            cancellation_ratio: 0.0,
            baseline_skew: 1.0,
            latest_latency: 0.0,
            min_latency: f64::INFINITY,
            created_at: now,
            arrivals: Arrivals { started_at: now, count: 0.0 },
            last_admitted_at: now,
            last_success_at: now,
            last_unqueued_at: now,
            review_at: now,
            activity: Activity::default(),
            paused_count: 0,
            window: Window::open(now),
        }
    }

    /// Whether it is too young to have responded, if its requests wait for `queue_seconds`.
    pub(super) fn is_new(&self, queue_seconds: f64) -> bool {
        self.review_at - self.created_at
            < NEW_CLASS_AGE.saturating_add(to_duration(NEW_CLASS_QUEUE_DELAYS * queue_seconds))
    }

    /// Restarts the count of arrivals at the beginning of the ramp.
    pub(super) fn count_arrivals_from_ramp(&mut self) {
        if let Some(ramp) = self.ramp {
            // The first request only marks the start. It would double the rate of a quiet class.
            let count = (ramp.request_count - 1.0).max(0.0) + ramp.blocked_count;
            self.arrivals = Arrivals { started_at: ramp.started_at, count };
        }
    }

    pub(super) fn record_admission(&mut self, now: Time) {
        self.last_admitted_at = now;
        self.window.record_admission(self.in_flight.get());
    }

    pub(super) fn record_response(&mut self, seconds: f64) {
        let weight = if self.hold_seconds == 0.0 { 1.0 } else { 1.0 / HOLD_TIME_MEMORY };
        self.hold_seconds += (seconds - self.hold_seconds) * weight;
        self.cancellation_ratio -= self.cancellation_ratio / CANCELLATION_MEMORY;
    }

    pub(super) fn record_cancellation(&mut self, seconds: f64) {
        if seconds > self.hold_seconds {
            self.cancellation_ratio += (1.0 - self.cancellation_ratio) / CANCELLATION_MEMORY;
        }
    }

    /// Whether its concurrency is far above the baseline. That is taken both as measured and by
    /// Little's law, because the measured one is too low while a slow class starts up.
    pub(super) fn has_excess_concurrency(&self) -> bool {
        let in_flight = self.in_flight.get();
        let expected = self.standby.get_baseline_rate() * self.min_latency * self.baseline_skew
            / self.history.stream_profile.get_age_scale();
        self.standby.is_far_above_baseline(in_flight)
            && f64::from(in_flight) > expected + EXCESS_DEVIATIONS * expected.sqrt()
    }

    /// The mean hold time at the baseline latency, in seconds.
    pub(super) fn get_baseline_hold_seconds(&self) -> f64 {
        self.history.get_typical_latency() * self.baseline_skew
            / self.history.stream_profile.get_age_scale()
    }

    /// The mean hold time in seconds, without a long queue. `scale` is its group's baseline.
    pub(super) fn get_unqueued_hold_seconds(&self, scale: f64) -> f64 {
        let hold_seconds = 2.0 * scale * self.get_baseline_hold_seconds();
        if self.history.has_baseline() {
            self.hold_seconds.min(hold_seconds)
        } else {
            self.hold_seconds
        }
    }

    /// Ages the requests in flight, and sets the time of the next review.
    pub(super) fn begin_review(&mut self, now: Time) {
        if self.history.is_established {
            let max_age =
                to_duration(STRAGGLER_HOLD_TIMES * self.hold_seconds).max(Duration::from_secs(1));
            self.in_flight.expire_stragglers(now, max_age);
        }
        self.review_at = now + get_review_interval(self.hold_seconds);
    }

    /// Makes the window a ramp, unless it is one already.
    pub(super) fn close_window_on_ramp(&mut self, now: Time) {
        if self.ramp.is_some() {
            return;
        }
        let ramp = self.history.close_window_on_ramp(now, self.in_flight.get());
        self.ramp = Some(ramp);
        self.window.close();
        let earlier_seconds = (ramp.started_at - self.arrivals.started_at).as_secs_f64();
        if earlier_seconds > MIN_BASELINE_SECONDS {
            let rate = (self.arrivals.count - ramp.request_count).max(0.0) / earlier_seconds;
            // Retries of rejected requests can make the arrivals far exceed what was in flight.
            let latency = self.history.get_typical_latency();
            let rate = rate.min(f64::from(self.in_flight.get()) / latency);
            self.standby.assume_baseline_load(rate, rate * latency);
        }
    }

    pub(super) fn open_window(&mut self, now: Time) {
        self.history.open_window();
        self.window = Window::open(now);
        self.ramp = None;
    }

    pub(super) fn close_window(&mut self) {
        self.history.close_window();
        self.window.close();
    }

    /// Reviews a class that is in no group. Returns whether it reached its standby limit late.
    pub(super) fn review_uncongested(&mut self, now: Time) -> bool {
        let Some(baseline) = self.history.get_baseline().filter(|_| self.history.is_established)
        else {
            self.learn_first_baseline(now);
            return false;
        };
        self.min_latency = self.min_latency.min(self.history.get_typical_latency());
        if self.ramp.is_some() {
            return self.evaluate_ramp(now);
        }
        let sample_count = self.history.get_window_length();
        if !self.window.is_closed() {
            if !self.window.can_close(now, sample_count, &baseline, self.hold_seconds) {
                return false;
            }
            self.close_window();
        }
        match self.history.get_window_stats(now, WindowPart::All) {
            Some(stats) if !self.can_evaluate(&stats) => return false,
            Some(stats) => self.learn_from_window(now, baseline, &stats),
            None => {}
        }
        self.open_window(now);
        false
    }

    fn can_evaluate(&self, stats: &LatencyStats) -> bool {
        stats.is_complete() || (self.window.is_overdue(self.in_flight.get()) && stats.has_results())
    }

    /// Until the first window is complete, its first successes give a provisional baseline.
    fn learn_first_baseline(&mut self, now: Time) {
        if !self.window.is_closed() && self.history.get_window_length() >= FIRST_SAMPLE_COUNT {
            self.close_window();
        }
        let Some(stats) = self.history.get_window_stats(now, WindowPart::All) else {
            if self.window.is_closed() {
                self.open_window(now);
            }
            return;
        };
        if !self.can_evaluate(&stats) {
            // The responses alone are the fastest requests, so unfinished ones count at their age.
            // That age is no reason to go below every response.
            if stats.success_ratio > 0.0 {
                let log_latency = stats.estimate.log_latency.max(stats.min_latency.ln());
                let estimate = Estimate { log_latency, sample_count: 1.0 };
                self.history.set_baseline(Some(Baseline::new(estimate)));
            }
            return;
        }
        let mut baseline = Baseline::new(stats.estimate);
        if self.window.is_closed() {
            self.open_window(now);
            if stats.success_ratio < 0.5 || self.cancellation_ratio > MAX_CANCELLATION_RATIO {
                return;
            }
            baseline.update_variance(&stats);
            self.history.is_established = true;
            let margin = if self.hold_seconds > MIN_SLOW_SECONDS { SLOW_CLASS_MARGIN } else { 0.0 };
            self.standby.record_first_concurrency(f64::from(self.in_flight.get()) + margin);
        } else if stats.success_ratio < 1.0 {
            return;
        }
        self.history.set_baseline(Some(baseline));
        self.baseline_skew = stats.mean_latency / baseline.get_typical_latency();
    }

    fn learn_from_window(&mut self, now: Time, mut baseline: Baseline, stats: &LatencyStats) {
        baseline.update_variance(stats);
        let is_unqueued = !baseline.is_exceeded(stats.estimate, 1.0);
        if is_unqueued {
            let memory = BASELINE_WINDOWS * stats.estimate.sample_count;
            baseline.update_estimate(stats.estimate, memory);
            let skew = stats.mean_latency / stats.estimate.log_latency.exp();
            self.baseline_skew += (skew - self.baseline_skew) / 4.0;
        }
        self.history.set_baseline(Some(baseline));
        let load = baseline.compute_load(stats).max(1.0);
        if self.isolation.is_some() {
            return;
        }
        if load < TARGET_LOAD {
            let rate = self.window.get_rate(now);
            self.standby.record_window(now, rate, (stats.concurrency - 1.0) / load);
        }
        if is_unqueued {
            self.standby.record_harmless_peak(stats.peak_concurrency / load);
        }
    }

    /// The standby limit was reached. Raises it if the requests that reached it were on time.
    fn evaluate_ramp(&mut self, now: Time) -> bool {
        if let Some(stats) = self.history.get_window_stats(now, WindowPart::RampEnd) {
            if stats.on_time_ratio < UNQUEUED_ON_TIME_RATIO {
                if !self.can_evaluate(&stats) {
                    return false;
                }
                if stats.estimate.log_latency.exp() > FLAT_RISE * self.history.get_typical_latency()
                {
                    return true;
                }
            }
            self.standby.raise_to(MAX_GROWTH * stats.peak_concurrency);
        }
        self.open_window(now);
        false
    }
}

pub(super) fn get_review_interval(hold_seconds: f64) -> Duration {
    let seconds = hold_seconds / REVIEWS_PER_HOLD_TIME;
    Duration::from_secs_f64(seconds.clamp(MIN_REVIEW_INTERVAL, MAX_REVIEW_INTERVAL))
}

pub(super) fn to_duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
}
