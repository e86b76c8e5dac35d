//! Capacity search: finds the knee, the highest rate that a service sustains within its latency
//! target.
//!
//! The search doubles the rate until a step fails, bisects, repeats the lowest failed rate in case
//! the failure was transient, and confirms the highest passed rate with a longer step.

mod regression;
mod step;

use std::time::Duration;

pub use regression::BaselineComparison;
pub use step::{LoadStep, SearchPhase, StepMeasurement, StepOutcome};

/// Low enough to count as idle for nearly any service.
const IDLE_RATE: f64 = 4.0;
/// A service that fails at this rate has no measurable capacity.
const MIN_RATE: f64 = 0.5;
/// Bisection ends when the failed rate is at most this multiple of the passed rate.
const RESOLUTION: f64 = 1.04;

/// A ramp step only needs to detect severe overload. It lasts this long, or [`RAMP_LATENCY_FACTOR`]
/// idle latencies if that is longer.
const MIN_RAMP_DURATION: Duration = Duration::from_secs(1);
const RAMP_LATENCY_FACTOR: u32 = 6;
/// Other steps must detect a queue that grows by a few percent, and include enough requests for a
/// 99th percentile.
const MIN_FULL_STEP_DURATION: Duration = Duration::from_secs(2);
const STEP_LATENCY_FACTOR: u32 = 20;
const MIN_STEP_REQUESTS: f64 = 150.0;
/// The duration of the confirmation step, as a multiple of a full step.
const CONFIRMATION_FACTOR: u32 = 2;

/// A step takes at most the remaining time divided by this, so that a short search still completes.
const REMAINING_TIME_DIVISOR: u32 = 5;
/// A shorter step gives no usable measurement.
const MIN_STEP_DURATION: Duration = Duration::from_millis(500);

/// The rates that bracket the knee, in requests per second.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CapacityBounds {
    /// The highest rate that passed, or zero.
    pub passed_rate: f64,
    /// The lowest rate that failed, if any.
    pub failed_rate: Option<f64>,
}

impl CapacityBounds {
    /// A lower bound on the knee. It is below `passed_rate`, because a step can pass slightly above
    /// capacity.
    pub fn get_lower_bound(&self) -> f64 {
        self.passed_rate * (1.0 - step::MAX_LATENCY_GROWTH)
    }
}

/// The state of a capacity search.
///
/// Invariant: only the latest step at each rate counts, so a repetition can reverse its result.
pub struct CapacitySearch {
    max_rate: f64,
    idle_latency: Duration,
    records: Vec<StepRecord>,
}

struct StepRecord {
    step: LoadStep,
    has_passed: bool,
}

impl CapacitySearch {
    /// Starts a search that offers at most `max_rate` requests per second.
    pub fn new(max_rate: f64) -> Self {
        Self { max_rate, idle_latency: Duration::ZERO, records: Vec::new() }
    }

    /// The step to run next, or `None` if the search is complete or `remaining_time` is too short.
    pub fn plan_next_step(&self, remaining_time: Duration) -> Option<LoadStep> {
        let (phase, rate) = self.select_next_rate()?;
        let full_duration = MIN_FULL_STEP_DURATION
            .max(self.idle_latency * STEP_LATENCY_FACTOR)
            .max(Duration::from_secs_f64(MIN_STEP_REQUESTS / rate));
        let duration = match phase {
            SearchPhase::Idle => MIN_FULL_STEP_DURATION,
            SearchPhase::Ramp => MIN_RAMP_DURATION.max(self.idle_latency * RAMP_LATENCY_FACTOR),
            SearchPhase::Bisect | SearchPhase::Repeat => full_duration,
            SearchPhase::Confirm => full_duration * CONFIRMATION_FACTOR,
        };
        let duration = duration.min(remaining_time / REMAINING_TIME_DIVISOR).max(MIN_STEP_DURATION);
        let step = LoadStep { phase, rate, duration };
        (duration + self.idle_latency < remaining_time).then_some(step)
    }

    /// Evaluates `measurement`, records the outcome of `step` and returns it.
    pub fn record_step(&mut self, step: LoadStep, measurement: &StepMeasurement) -> StepOutcome {
        let outcome = step.evaluate(measurement);
        if step.phase == SearchPhase::Idle {
            self.idle_latency = measurement.median_latency;
        }
        self.records.retain(|record| record.step.rate != step.rate);
        self.records.push(StepRecord { step, has_passed: outcome == StepOutcome::Passed });
        outcome
    }

    /// The bounds on the knee from the steps so far.
    pub fn get_bounds(&self) -> CapacityBounds {
        let iter_rates = |has_passed: bool| {
            let records = self.records.iter().filter(move |record| record.has_passed == has_passed);
            records.map(|record| record.step.rate)
        };
        let failed_rate = iter_rates(false).reduce(f64::min);
        let is_below_failure = |rate: &f64| failed_rate.is_none_or(|failed| *rate < failed);
        let passed_rate = iter_rates(true).filter(is_below_failure).fold(0.0, f64::max);
        CapacityBounds { passed_rate, failed_rate }
    }

    /// Whether the search needs no more steps.
    pub fn is_complete(&self) -> bool {
        self.select_next_rate().is_none()
    }

    fn select_next_rate(&self) -> Option<(SearchPhase, f64)> {
        let bounds = self.get_bounds();
        let passed = bounds.passed_rate;
        let get_last_phase = |rate: f64| {
            let record = self.records.iter().find(|record| record.step.rate == rate);
            record.map(|record| record.step.phase)
        };
        match bounds.failed_rate {
            None if passed == 0.0 => Some((SearchPhase::Idle, IDLE_RATE.min(self.max_rate))),
            None if passed < self.max_rate => {
                Some((SearchPhase::Ramp, self.max_rate.min(passed * 2.0)))
            }
            Some(failed) if passed == 0.0 => {
                (failed > MIN_RATE).then_some((SearchPhase::Idle, failed / 2.0))
            }
            Some(failed) if failed > passed * RESOLUTION => {
                Some((SearchPhase::Bisect, (passed * failed).sqrt()))
            }
            Some(failed) if get_last_phase(failed) < Some(SearchPhase::Repeat) => {
                Some((SearchPhase::Repeat, failed))
            }
            _ if get_last_phase(passed) == Some(SearchPhase::Confirm) => None,
            _ => Some((SearchPhase::Confirm, passed)),
        }
    }
}
