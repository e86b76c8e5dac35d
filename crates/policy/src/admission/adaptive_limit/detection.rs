//! The test for a queue: whether latency followed concurrency up.

use super::{
    AdaptiveLimit, CAUTIOUS_GROWTH, FLAT_RISE, LOSSY_RATIO, MAX_GROWTH, Resolution, State,
    TARGET_LOAD, WindowReport,
};
use crate::admission::baseline::Estimate;
use crate::admission::class_state::{BASELINE_WINDOWS, UNQUEUED_ON_TIME_RATIO};
use crate::admission::latency_stats::LatencyStats;

/// Concurrency must rise by this factor before latency can be said to follow it or not.
const MIN_CONCURRENCY_RISE: f64 = 1.4;
/// Concurrency that is below this ratio of an earlier value has fallen, which a growing queue
/// does not allow.
const FALLEN_CONCURRENCY_RATIO: f64 = 0.9;
/// Latency follows concurrency if it rises by this power of it. A single queue gives 1.
const FOLLOWING_EXPONENT: f64 = 0.45;
/// Latency that rose by this factor is evidence by itself. In a fleet, a queue can grow while one
/// gateway's concurrency does not.
const LARGE_RISE: f64 = 2.0;
/// Latency that rose by this factor causes the largest decrease, however much further it rises.
const DECISIVE_RISE: f64 = 2.5;
/// The z-score that a rise needs: a large one, one at the onset, and any other. The onset was
/// selected for being late, so chance alone gives it a high score.
const LARGE_RISE_Z: f64 = 1.8;
const ONSET_Z: f64 = 3.5;
const CLIMBING_Z: f64 = 2.5;
/// After this many raises, the reference stays, so that a slowly growing queue is detected.
const MAX_UNTESTED_RAISE_COUNT: u32 = 2;
/// The limit's growth in a surge, while the cause of high latency is not known.
const SURGE_GROWTH: f64 = 1.2;
/// In a surge, this multiple of the baseline is high without a significance test.
const SURGE_RISE: f64 = 1.6;
/// A surge alone proves no queue at a latency within this many standard deviations of the baseline.
/// Requests that are admitted together can all be in its tail, as when they wait for a full batch.
const SPREAD_DEVIATIONS: f64 = 1.2;
/// A long queue would delay every request, so this ratio of on-time ones rules it out.
const MIXED_ON_TIME_RATIO: f64 = 0.1;
/// So does this variance of the logarithm of latency.
const MIXED_VARIANCE: f64 = 2.0;
/// A queue that multiplies latency by this cannot have drained by the next requests.
const LONG_QUEUE_RISE: f64 = 6.0;
/// There is no queue up to this multiple of the baseline concurrency, plus 2.
const UNQUEUED_CONCURRENCY_FACTOR: f64 = 1.5;

impl AdaptiveLimit {
    /// Whether the unfinished requests of a ramp can no longer change the result.
    pub(in crate::admission) fn is_decisive(&self, report: &WindowReport) -> bool {
        let Some(start) = report.ramp_start else { return false };
        let end = &report.stats;
        end.on_time_ratio >= UNQUEUED_ON_TIME_RATIO
            || (report.is_surge
                && start.has_results()
                && self.baseline.is_exceeded(end.estimate, DECISIVE_RISE))
            || (start.is_complete()
                && end.get_ratio_to(&start) > DECISIVE_RISE
                && self.baseline.is_significant(end.estimate, start.estimate))
    }

    /// Starts limiting if latency followed concurrency up from `reference`.
    pub(super) fn test_for_queue(
        &mut self,
        reference: LatencyStats,
        report: &WindowReport,
    ) -> Option<Resolution> {
        let stats = report.stats;
        let is_lossy = stats.lost_ratio > LOSSY_RATIO;
        // A slow class takes many seconds to make its baseline certain, and a surge cannot wait.
        let is_surge_late = report.is_surge
            && report.was_saturated
            && stats.is_complete()
            && stats.estimate.log_latency - self.baseline.estimate.log_latency > SURGE_RISE.ln();
        let is_high = (is_surge_late || self.baseline.is_exceeded(stats.estimate, TARGET_LOAD))
            && self.baseline.compute_load(&stats) > TARGET_LOAD
            && (is_lossy || stats.on_time_ratio < MIXED_ON_TIME_RATIO);
        if self.is_onset() {
            self.slowdown = estimate_slowdown(&reference, report.baseline_concurrency);
        }
        if is_high && (is_lossy || self.shows_queue(&reference, report)) {
            self.accept_queue(report);
            return None;
        }
        // At the limit, latency may be high even if there are too few samples to be certain.
        let max_on_time_ratio =
            if report.is_surge { UNQUEUED_ON_TIME_RATIO } else { MIXED_ON_TIME_RATIO };
        let may_be_high = is_high
            || (report.was_saturated
                && stats.on_time_ratio < max_on_time_ratio
                && stats.estimate.log_latency - self.baseline.estimate.log_latency
                    > TARGET_LOAD.ln());
        let concurrency_rise = stats.concurrency / reference.concurrency;
        // One ramp is too noisy to show that a surge coincides with slower work. Below the limit,
        // concurrency also rises by chance, behind a queue of other classes.
        let has_tested_concurrency = report.was_saturated
            && !(report.is_surge && self.is_onset())
            && concurrency_rise > MIN_CONCURRENCY_RISE;
        let is_flat = stats.get_ratio_to(&reference) < FLAT_RISE
            && (has_tested_concurrency || report.is_stale);
        if is_flat || !may_be_high {
            let is_unqueued = is_flat || !self.baseline.is_exceeded(stats.estimate, 1.0);
            if is_unqueued && stats.estimate.log_latency > 0.0 {
                let memory = BASELINE_WINDOWS * stats.estimate.sample_count;
                self.baseline.update_estimate(stats.estimate, memory);
            }
            let growth = if report.was_saturated { MAX_GROWTH } else { 1.0 };
            return Some(Resolution::NoQueue { growth });
        }
        let keeps_reference = self.was_raised && concurrency_rise >= 1.0;
        self.state = State::Climbing { reference: if keeps_reference { reference } else { stats } };
        if report.was_saturated {
            self.raise_count += 1;
            self.set_limit(
                if report.is_surge { SURGE_GROWTH } else { CAUTIOUS_GROWTH } * self.limit,
            );
        }
        self.was_raised = report.was_saturated || self.raise_count >= MAX_UNTESTED_RAISE_COUNT;
        None
    }

    /// Whether the high latency of `report` is caused by its concurrency.
    fn shows_queue(&self, reference: &LatencyStats, report: &WindowReport) -> bool {
        let concurrency_rise = report.stats.concurrency / reference.concurrency;
        let latency_rise = report.stats.get_ratio_to(reference);
        let is_large = latency_rise > LARGE_RISE;
        let min_z_score = match self.state {
            _ if is_large => LARGE_RISE_Z,
            State::Onset => ONSET_Z,
            _ => CLIMBING_Z,
        };
        let min_concurrency_rise =
            if is_large { FALLEN_CONCURRENCY_RATIO } else { MIN_CONCURRENCY_RISE };
        let has_followed = concurrency_rise > min_concurrency_rise
            && latency_rise > concurrency_rise.powf(FOLLOWING_EXPONENT)
            && self.baseline.compute_z_score(report.stats.estimate, reference.estimate)
                > min_z_score;
        if report.was_saturated {
            let rise = report.stats.estimate.log_latency - self.baseline.estimate.log_latency;
            let is_beyond_spread = rise > SPREAD_DEVIATIONS * self.baseline.variance.sqrt();
            has_followed || (report.is_surge && is_beyond_spread) || report.has_expensive_caller
        } else {
            has_followed && (is_large || self.raise_count >= MAX_UNTESTED_RAISE_COUNT)
        }
    }

    fn accept_queue(&mut self, report: &WindowReport) {
        self.start_limiting(report.stats.is_complete().then_some(report.stats));
        if report.is_surge {
            self.extra_probe_count = 0;
        } else if let Some(slowdown) = self.slowdown.take()
            && self.baseline.is_exceeded(slowdown, 1.0)
        {
            // No additional arrivals explain the queue, so the work itself may be slower.
            self.baseline.update_estimate(slowdown, 0.0);
        }
        self.steer(report);
    }
}

/// Whether high latency is a mix of fast and slow requests, as after a cache flush.
pub(super) fn is_mixed(report: &WindowReport) -> bool {
    let stats = &report.stats;
    let has_on_time_requests = |stats: &LatencyStats| {
        stats.on_time_ratio >= MIXED_ON_TIME_RATIO
            && stats.on_time_ratio * stats.estimate.sample_count >= 2.0
    };
    let is_bimodal = stats.variance > MIXED_VARIANCE && stats.on_time_ratio >= MIXED_ON_TIME_RATIO;
    let rise = stats.estimate.log_latency.exp();
    let is_bypassed = has_on_time_requests(stats)
        || (rise > LONG_QUEUE_RISE && report.after.as_ref().is_some_and(has_on_time_requests));
    rise > DECISIVE_RISE
        && stats.lost_ratio < LOSSY_RATIO
        && (is_bimodal || (is_bypassed && !report.is_surge))
}

/// At about the baseline concurrency there was no queue, so a higher latency there is slower work.
/// Above it, a queue may explain latency in proportion to the excess.
fn estimate_slowdown(ramp_start: &LatencyStats, baseline_concurrency: f64) -> Option<Estimate> {
    let unqueued_concurrency = UNQUEUED_CONCURRENCY_FACTOR * baseline_concurrency + 2.0;
    let excess = (ramp_start.concurrency / unqueued_concurrency).max(1.0);
    let log_latency = ramp_start.estimate.log_latency - excess.ln();
    ramp_start.is_complete().then_some(Estimate { log_latency, ..ramp_start.estimate })
}
