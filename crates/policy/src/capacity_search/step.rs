//! One constant-rate step of a capacity search, and its evaluation.

use std::time::Duration;

/// The target is a 99th percentile, so this ratio of requests may miss it.
const MAX_MISS_RATIO: f64 = 0.01;

/// The maximum latency growth, in seconds per second. Above capacity the growth equals the excess
/// ratio of traffic, so this corresponds to a 3% overload.
pub(super) const MAX_LATENCY_GROWTH: f64 = 0.03;
/// The bound for short steps, which are too noisy for the one above.
const MAX_COARSE_LATENCY_GROWTH: f64 = 0.15;
/// With fewer requests, one slow response looks like a trend.
const MIN_TREND_REQUESTS: u64 = 24;

/// The phases of a search, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SearchPhase {
    /// Measures latency at a very low rate.
    Idle,
    /// Doubles the rate.
    Ramp,
    /// Narrows the bounds.
    Bisect,
    /// Repeats the lowest failed rate.
    Repeat,
    /// Runs the highest passed rate for longer.
    Confirm,
}

/// A period of evenly spaced requests.
#[derive(Clone, Copy, Debug)]
pub struct LoadStep {
    /// The phase that the step belongs to.
    pub phase: SearchPhase,
    /// Requests per second.
    pub rate: f64,
    /// How long requests are sent.
    pub duration: Duration,
}

/// The measurements of one step.
#[derive(Default)]
pub struct StepMeasurement {
    /// The requests that were scheduled.
    pub scheduled_count: u64,
    /// The requests that were not served within the latency target, for any reason.
    pub missed_count: u64,
    /// The median latency over the step.
    pub median_latency: Duration,
    /// Offsets into the step, each with the median latency of the responses just before it.
    pub latency_trend: Vec<(Duration, Duration)>,
}

/// The outcome of one step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StepOutcome {
    /// The service sustained the rate.
    Passed,
    /// Too many requests were slow or failed.
    MissedTarget,
    /// The target was met, but latency was growing, so the rate is not sustainable.
    QueueGrew,
}

impl LoadStep {
    /// Whether `missed_count` already fails the step, so that continuing would only load the
    /// service.
    pub fn exceeds_miss_limit(&self, missed_count: u64) -> bool {
        missed_count as f64 > (self.rate * self.duration.as_secs_f64()).ceil() * MAX_MISS_RATIO
    }

    /// Evaluates the `measurement` of this step.
    pub fn evaluate(&self, measurement: &StepMeasurement) -> StepOutcome {
        let is_coarse = self.phase <= SearchPhase::Ramp;
        let max_growth = if is_coarse { MAX_COARSE_LATENCY_GROWTH } else { MAX_LATENCY_GROWTH };
        if measurement.missed_count as f64 > measurement.scheduled_count as f64 * MAX_MISS_RATIO {
            StepOutcome::MissedTarget
        } else if self.get_latency_growth(measurement) > Some(max_growth) {
            StepOutcome::QueueGrew
        } else {
            StepOutcome::Passed
        }
    }

    /// Latency growth in seconds per second, from the second quarter to the last. The first quarter
    /// is excluded because fast responses arrive first. Medians filter out a brief stall.
    fn get_latency_growth(&self, measurement: &StepMeasurement) -> Option<f64> {
        if measurement.scheduled_count < MIN_TREND_REQUESTS {
            return None;
        }
        let get_quarter_median = |index: u32| {
            let interval = self.duration * index / 4..=self.duration * (index + 1) / 4;
            let samples =
                measurement.latency_trend.iter().filter(|(offset, _)| interval.contains(offset));
            let mut latencies: Vec<_> = samples.map(|(_, latency)| *latency).collect();
            latencies.sort_unstable();
            latencies.get(latencies.len() / 2).map(Duration::as_secs_f64)
        };
        Some((get_quarter_median(3)? - get_quarter_median(1)?) / (self.duration / 2).as_secs_f64())
    }
}
