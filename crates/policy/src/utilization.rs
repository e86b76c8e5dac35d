//! Estimates the utilization of an upstream's capacity, as a signal for an autoscaler.

use std::fmt;
use std::time::Duration;

use crate::Time;
use crate::capacity_plan::SCALE_OUT_PERCENT;

/// Utilization becomes high above this ratio.
const HIGH_THRESHOLD: f64 = SCALE_OUT_PERCENT / 100.0;
/// It returns to normal at this lower ratio, which provides hysteresis.
const NORMAL_THRESHOLD: f64 = 0.6;

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);

/// The weight of the latest sample in each exponentially weighted moving average (EWMA).
const EWMA_WEIGHT: f64 = 0.3;

/// Fewer rejections also occur below the capacity, while an overload ends.
const MIN_REJECTED_RATIO: f64 = 0.1;

/// An estimate is discarded after this many samples above it, because the upstream has changed.
const MAX_EXCESS_SAMPLE_COUNT: u32 = 5;

/// Cumulative request counts of an admission controller.
#[derive(Clone, Copy, Debug, Default)]
pub struct AdmissionCounts {
    /// Requests that arrived.
    pub offered: u64,
    /// Requests that were shed.
    pub rejected: u64,
    /// Requests that completed without an error.
    pub succeeded: u64,
}

/// The capacity of an upstream and the demand on it.
#[derive(Clone, Copy, Debug)]
pub struct Utilization {
    /// Requests per second, over all active instances.
    pub capacity: f64,
    /// Demand divided by capacity. Above 1 under overload.
    pub ratio: f64,
    /// The instance count at which utilization would not exceed [`SCALE_OUT_PERCENT`].
    pub instances_needed: u32,
}

/// A transition between normal and high utilization.
#[derive(Clone, Copy, Debug)]
pub struct UtilizationEvent {
    /// Whether utilization is now high.
    pub is_high: bool,
    /// The utilization at the transition.
    pub utilization: Utilization,
}

/// Estimates demand and per-instance capacity from admission counts.
#[derive(Default)]
pub struct UtilizationEstimator {
    last_sample: Option<CountsSample>,
    /// EWMA of the offered requests per second.
    demand: f64,
    /// The throughput of one saturated instance, in requests per second.
    estimated_capacity: Option<f64>,
    was_rejecting: bool,
    /// The number of consecutive samples in which more than the estimate was served unshed.
    excess_sample_count: u32,
    /// Whether the diagnosis attributes the shedding to the amount of traffic.
    is_traffic_bound: bool,
    utilization: Option<Utilization>,
    is_high: bool,
}

#[derive(Clone, Copy)]
struct CountsSample {
    time: Time,
    counts: AdmissionCounts,
}

impl UtilizationEstimator {
    /// Samples `counts` at most once per second, and returns an event if a threshold was crossed.
    ///
    /// `configured_capacity` is per instance, in requests per second, and overrides the estimate.
    pub fn update(
        &mut self,
        now: Time,
        counts: AdmissionCounts,
        configured_capacity: Option<f64>,
        count_instances: impl FnOnce() -> usize,
    ) -> Option<UtilizationEvent> {
        let sample = CountsSample { time: now, counts };
        let previous = *self.last_sample.get_or_insert(sample);
        let elapsed = now - previous.time;
        if elapsed < SAMPLE_INTERVAL {
            return None;
        }
        self.last_sample = Some(sample);
        let seconds = elapsed.as_secs_f64();
        let instance_count = count_instances().max(1) as f64;
        let update_ewma = |mean: f64, value: f64| mean + EWMA_WEIGHT * (value - mean);
        let offered_rate = (counts.offered - previous.counts.offered) as f64 / seconds;
        self.demand = update_ewma(self.demand, offered_rate);

        let throughput =
            (counts.succeeded - previous.counts.succeeded) as f64 / seconds / instance_count;
        let rejected_rate = (counts.rejected - previous.counts.rejected) as f64 / seconds;
        let is_rejecting = rejected_rate > MIN_REJECTED_RATIO * offered_rate;
        let was_rejecting = std::mem::replace(&mut self.was_rejecting, is_rejecting);
        // The interval in which rejections begin was only partly saturated, so it is skipped.
        if was_rejecting && is_rejecting && throughput > 0.0 && self.is_traffic_bound {
            let estimate = self.estimated_capacity.map(|mean| update_ewma(mean, throughput));
            self.estimated_capacity = Some(estimate.unwrap_or(throughput));
        }
        let is_excess = self.estimated_capacity.is_some_and(|estimate| throughput > estimate);
        self.excess_sample_count =
            if is_excess && !is_rejecting { self.excess_sample_count + 1 } else { 0 };
        if self.excess_sample_count >= MAX_EXCESS_SAMPLE_COUNT {
            self.estimated_capacity = None;
        }

        let instance_capacity = configured_capacity.or(self.estimated_capacity);
        self.utilization = instance_capacity.map(|capacity| Utilization {
            capacity: capacity * instance_count,
            ratio: self.demand / (capacity * instance_count),
            instances_needed: ((self.demand / (capacity * HIGH_THRESHOLD)).ceil() as u32).max(1),
        });
        self.is_high &= self.utilization.is_some();
        let utilization = self.utilization?;
        let threshold = if self.is_high { NORMAL_THRESHOLD } else { HIGH_THRESHOLD };
        let is_high = utilization.ratio > threshold;
        let was_high = std::mem::replace(&mut self.is_high, is_high);
        (was_high != is_high).then_some(UtilizationEvent { is_high, utilization })
    }

    /// Capacity is estimated only while `is_traffic_bound`. The throughput of a slowdown is not it.
    pub fn set_traffic_bound(&mut self, is_traffic_bound: bool) {
        self.is_traffic_bound = is_traffic_bound;
    }

    /// The utilization, if it is high enough to scale out.
    pub fn get_high_utilization(&self) -> Option<Utilization> {
        self.utilization.filter(|_| self.is_high)
    }

    /// The utilization, or `None` until a capacity is configured or estimated.
    pub fn utilization(&self) -> Option<Utilization> {
        self.utilization
    }
}

impl UtilizationEvent {
    /// The event name in metrics and logs.
    pub fn label(self) -> &'static str {
        if self.is_high { "capacity_high" } else { "capacity_normal" }
    }
}

impl fmt::Display for Utilization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "at {:.0}% of {:.0} requests per second, and needs {} instance{}",
            self.ratio * 100.0,
            self.capacity,
            self.instances_needed,
            if self.instances_needed == 1 { "" } else { "s" }
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overload_reveals_the_capacity_and_scaling_out_restores_normal_utilization() {
        let mut estimator = UtilizationEstimator::default();
        estimator.set_traffic_bound(true);
        let mut counts = AdmissionCounts::default();
        let mut now = Time::default();
        let mut events = Vec::new();
        let mut simulate = |offered: u64, instance_count: u64| {
            for _ in 0..30 {
                let succeeded = offered.min(100 * instance_count);
                counts.offered += offered;
                counts.succeeded += succeeded;
                counts.rejected += offered - succeeded;
                now = now + SAMPLE_INTERVAL;
                let event = estimator.update(now, counts, None, || instance_count as usize);
                events.extend(event.map(UtilizationEvent::label));
            }
            estimator.utilization().map(|utilization| {
                let percent = (utilization.ratio * 100.0).round();
                (utilization.capacity, percent, utilization.instances_needed)
            })
        };
        assert_eq!(simulate(150, 2), None);
        assert_eq!(simulate(600, 2), Some((200.0, 300.0, 9)));
        assert_eq!(simulate(600, 9), Some((900.0, 67.0, 9)));
        assert_eq!(simulate(100, 9), Some((900.0, 11.0, 2)));
        assert_eq!(events, ["capacity_high", "capacity_normal"]);
    }

    #[test]
    fn throughput_of_a_slowdown_is_not_kept_as_capacity() {
        for is_misdiagnosed in [false, true] {
            let mut estimator = UtilizationEstimator::default();
            estimator.set_traffic_bound(is_misdiagnosed);
            let mut counts = AdmissionCounts::default();
            for second in 0..40 {
                let succeeded = if second < 30 { 20 } else { 100 };
                counts.offered += 100;
                counts.succeeded += succeeded;
                counts.rejected += 100 - succeeded;
                estimator.update(Time::default() + second * SAMPLE_INTERVAL, counts, None, || 1);
                if second == 29 {
                    assert_eq!(estimator.utilization().is_some(), is_misdiagnosed);
                }
            }
            assert!(estimator.utilization().is_none() && !estimator.is_high);
        }
    }
}
