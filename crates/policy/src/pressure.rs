//! Degrades routes in priority order while an upstream's CPU or pool utilization is high.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use crate::Time;
use crate::admission::Priority;

/// The time to go from degrading no callers of one priority to degrading all of them.
const RAMP_UP_TIME: Duration = Duration::from_secs(3);
/// The time for the reverse. It is longer, because the restored traffic is what caused the
/// pressure.
const RAMP_DOWN_TIME: Duration = Duration::from_secs(8);

/// How far below its threshold a signal must fall before any traffic is restored.
const HYSTERESIS: f64 = 0.1;

/// Caps the elapsed time of one update, so that a late sample causes no step change.
const MAX_UPDATE_INTERVAL: Duration = Duration::from_secs(1);

/// How long the last sample stays valid, since an overloaded upstream may be slow to report.
const SAMPLE_TTL: Duration = Duration::from_secs(10);

/// Utilization thresholds, as ratios from 0 to 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PressureOptions {
    /// The CPU utilization above which low-priority routes are degraded.
    pub low_cpu_threshold: f64,
    /// The CPU utilization above which normal-priority routes are degraded.
    pub normal_cpu_threshold: f64,
    /// The pool utilization above which normal-priority routes are degraded.
    pub normal_pool_threshold: f64,
}

impl Default for PressureOptions {
    fn default() -> Self {
        Self { low_cpu_threshold: 0.7, normal_cpu_threshold: 0.85, normal_pool_threshold: 0.9 }
    }
}

/// The last sample of one utilization metric.
#[derive(Clone, Copy, Debug, Default)]
pub struct PressureSignal {
    value: f64,
    sampled_at: Time,
}

impl PressureSignal {
    /// Records `sample`, if any, and returns the effective value. It is zero once the last sample
    /// has expired, because an unreadable metric must not cause rejections.
    pub fn update(&mut self, now: Time, sample: Option<f64>) -> f64 {
        if let Some(value) = sample {
            *self = Self { value, sampled_at: now };
        }
        if now - self.sampled_at < SAMPLE_TTL { self.value } else { 0.0 }
    }
}

/// A rate is averaged over about this time, since exporters may update only once a second.
const RATE_WINDOW: Duration = Duration::from_secs(3);

/// A shorter interval between two scrapes gives no rate.
const MIN_RATE_INTERVAL: Duration = Duration::from_secs(1);

/// Converts scrapes of a counter to its rate per second.
#[derive(Debug, Default)]
pub struct CounterRate {
    /// Oldest first. At most one is older than `RATE_WINDOW`.
    scrapes: VecDeque<Scrape>,
}

#[derive(Debug)]
struct Scrape {
    time: Time,
    values: HashMap<u64, f64>,
}

impl CounterRate {
    /// Records the value of each series by its id, and returns the highest rate among them. A
    /// series that is new or was reset within the window has no rate.
    pub fn record_scrape(&mut self, now: Time, values: HashMap<u64, f64>) -> Option<f64> {
        while self.scrapes.get(1).is_some_and(|scrape| now - scrape.time >= RATE_WINDOW) {
            self.scrapes.pop_front();
        }
        let baseline = self.scrapes.front().filter(|scrape| now - scrape.time >= MIN_RATE_INTERVAL);
        let rate = baseline.and_then(|baseline| {
            let increases =
                values.iter().filter_map(|(id, value)| Some(value - baseline.values.get(id)?));
            let max_increase = increases.filter(|increase| *increase >= 0.0).reduce(f64::max)?;
            Some(max_increase / (now - baseline.time).as_secs_f64())
        });
        self.scrapes.push_back(Scrape { time: now, values });
        rate
    }
}

/// The values of all signals at one instant.
#[derive(Clone, Copy, Debug, Default)]
pub struct PressureSample {
    /// CPU utilization, from 0 to 1.
    pub cpu: f64,
    /// Connection pool utilization, from 0 to 1.
    pub pool: f64,
    /// A dependency of the upstream is down, which degrades low-priority routes.
    pub is_dependency_down: bool,
}

/// The current extent of degradation.
///
/// Invariant: no normal-priority caller is degraded unless every low-priority one is, and critical
/// routes are never degraded.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DegradationLevel {
    /// From 0 to 1, the degraded ratio of low-priority callers. The excess over 1 is that of
    /// normal-priority callers.
    level: f64,
    updated_at: Time,
}

impl DegradationLevel {
    /// Moves the level towards the target for `sample`, with a rate limit and hysteresis.
    pub fn update(&mut self, now: Time, sample: PressureSample, options: &PressureOptions) {
        let elapsed = (now - std::mem::replace(&mut self.updated_at, now)).min(MAX_UPDATE_INTERVAL);
        let get_target_level = |margin: f64| {
            let is_above =
                |signal: f64, threshold: f64| signal > threshold - margin.min(threshold / 2.0);
            if is_above(sample.cpu, options.normal_cpu_threshold)
                || is_above(sample.pool, options.normal_pool_threshold)
            {
                2.0
            } else {
                f64::from(
                    is_above(sample.cpu, options.low_cpu_threshold) || sample.is_dependency_down,
                )
            }
        };
        let min_level = get_target_level(0.0);
        let max_level = get_target_level(HYSTERESIS);
        if self.level < min_level {
            self.level = min_level.min(self.level + elapsed.div_duration_f64(RAMP_UP_TIME));
        } else if self.level > max_level {
            self.level = max_level.max(self.level - elapsed.div_duration_f64(RAMP_DOWN_TIME));
        }
    }

    /// The ratio of callers that is degraded on routes with `priority`.
    pub fn get_degraded_ratio(&self, priority: Priority) -> f64 {
        match priority {
            Priority::Low => self.level.min(1.0),
            Priority::Normal => (self.level - 1.0).max(0.0),
            Priority::Critical => 0.0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The degraded ratio of each priority.
    #[derive(Clone, Copy, Debug, PartialEq)]
    struct Ratios {
        low: f64,
        normal: f64,
    }

    /// Updates `level` every 500 ms, and returns the ratios after each update.
    fn simulate(
        level: &mut DegradationLevel,
        step_count: usize,
        get_sample: impl Fn(&DegradationLevel, usize) -> PressureSample,
    ) -> Vec<Ratios> {
        let mut history = Vec::new();
        for step in 0..step_count {
            let now = level.updated_at + Duration::from_millis(500);
            let sample = get_sample(level, step);
            level.update(now, sample, &PressureOptions::default());
            assert_eq!(level.get_degraded_ratio(Priority::Critical), 0.0);
            let low = level.get_degraded_ratio(Priority::Low);
            let normal = level.get_degraded_ratio(Priority::Normal);
            history.push(Ratios { low, normal });
        }
        history
    }

    fn create_cpu_sample(cpu: f64) -> PressureSample {
        PressureSample { cpu, ..PressureSample::default() }
    }

    #[test]
    fn low_priority_is_degraded_first_and_restored_last_and_gradually() {
        let mut level = DegradationLevel::default();
        let high_cpu = simulate(&mut level, 20, |_, _| create_cpu_sample(0.8));
        assert_eq!(high_cpu.last(), Some(&Ratios { low: 1.0, normal: 0.0 }));
        let full_pool = simulate(&mut level, 20, |_, _| PressureSample {
            pool: 0.95,
            ..PressureSample::default()
        });
        assert_eq!(full_pool.last(), Some(&Ratios { low: 1.0, normal: 1.0 }));
        let recovery = simulate(&mut level, 40, |_, _| create_cpu_sample(0.1));
        assert!(recovery.iter().all(|ratios| ratios.normal == 0.0 || ratios.low == 1.0));
        assert_eq!(recovery[39], Ratios { low: 0.0, normal: 0.0 });
        assert!(recovery.windows(2).all(|pair| pair[0].low - pair[1].low < 0.1));
    }

    #[test]
    fn unreadable_signal_keeps_its_value_until_the_ttl_and_is_then_zero() {
        let mut signal = PressureSignal::default();
        let values = [(0, Some(0.9)), (9, None), (10, None)].map(|(second, sample)| {
            signal.update(Time::default() + Duration::from_secs(second), sample)
        });
        assert_eq!(values, [0.9, 0.9, 0.0]);
    }

    #[test]
    fn counter_rate_is_the_maximum_over_all_series_and_absent_across_a_reset() {
        let mut counter = CounterRate::default();
        let mut scrape = |second, idle_series, busy_series| {
            let values = HashMap::from([(1, idle_series), (2, busy_series)]);
            counter.record_scrape(Time::default() + Duration::from_secs(second), values)
        };
        assert_eq!(scrape(0, 900.0, 10.0), None);
        assert_eq!(scrape(2, 900.0, 11.0), Some(0.5));
        assert_eq!(scrape(6, 900.0, 15.0), Some(1.0));
        assert_eq!(scrape(10, 0.0, 1.0), None);
        assert_eq!(scrape(14, 0.0, 2.0), Some(0.25));
    }

    #[test]
    fn level_converges_with_the_signal_just_below_its_threshold() {
        let get_noisy_sample = |level: &DegradationLevel, step: usize| {
            create_cpu_sample(
                0.9 - 0.4 * level.get_degraded_ratio(Priority::Low) + 0.02 * (step % 2) as f64,
            )
        };
        let history = simulate(&mut DegradationLevel::default(), 200, get_noisy_sample);
        assert!(history[20..].iter().all(|ratios| *ratios == history[20]), "{history:?}");
        assert!(history[20].low < 0.8, "{history:?}");
    }
}
