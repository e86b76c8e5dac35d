//! Fault effects and the scoring of a drill. Times are offsets from the start of the drill.

use std::time::Duration;

/// The tolerated error of a prediction, relative to the predicted value.
const MAX_RELATIVE_ERROR: f64 = 0.3;

/// The minimum steady-state availability, unless the drill requires a lower one.
const STEADY_AVAILABILITY: f64 = 0.99;

/// How long traffic must stay healthy to count as recovered.
const STABILIZATION_PERIOD: Duration = Duration::from_secs(1);

/// A failure count within this many standard deviations of the steady state is noise.
const MAX_STANDARD_DEVIATIONS: f64 = 4.0;

/// The effect of an injected fault on traffic to its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultEffect {
    /// The connection or request is refused immediately.
    Refuse,
    /// No response is ever sent.
    BlackHole,
    /// Traffic is delayed by this duration.
    Delay(Duration),
    /// Every response has this status.
    ErrorStatus(u16),
}

/// Counts of the requests that completed between the end of the previous bucket and its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TimeBucket {
    /// The end of the bucket.
    pub end_offset: Duration,
    /// Requests that succeeded.
    pub success_count: u64,
    /// Requests that failed.
    pub failure_count: u64,
}

/// The traffic of a drill, oldest bucket first.
#[derive(Default)]
pub struct Timeline {
    buckets: Vec<TimeBucket>,
    /// The ratio of requests that failed in the steady state.
    baseline_failure_ratio: f64,
}

impl Timeline {
    /// Appends `bucket`, which must be newer than all others.
    pub fn push(&mut self, bucket: TimeBucket) {
        self.buckets.push(bucket);
    }

    /// All buckets, oldest first.
    pub fn buckets(&self) -> &[TimeBucket] {
        &self.buckets
    }

    /// The end of the newest bucket, or zero if there is none.
    pub fn get_end_offset(&self) -> Duration {
        self.buckets.last().map_or(Duration::ZERO, |bucket| bucket.end_offset)
    }

    /// Uses all traffic so far as the steady state, and returns its availability.
    pub fn record_steady_state(&mut self) -> Option<f64> {
        let availability = self.get_availability(Duration::ZERO)?;
        self.baseline_failure_ratio = 1.0 - availability;
        Some(availability)
    }

    fn get_buckets_after(&self, offset: Duration) -> &[TimeBucket] {
        &self.buckets[self.buckets.partition_point(|bucket| bucket.end_offset <= offset)..]
    }

    /// The success ratio of the requests that completed after `offset`. `None` if there were none.
    pub fn get_availability(&self, offset: Duration) -> Option<f64> {
        let mut success_count = 0_u64;
        let mut total_count = 0_u64;
        for bucket in self.get_buckets_after(offset) {
            success_count += bucket.success_count;
            total_count += bucket.success_count + bucket.failure_count;
        }
        (total_count > 0).then(|| success_count as f64 / total_count as f64)
    }

    /// Models steady-state failures as a Poisson process, whose variance equals its mean.
    fn is_degraded(&self, bucket: &TimeBucket) -> bool {
        let expected =
            self.baseline_failure_ratio * (bucket.success_count + bucket.failure_count) as f64;
        bucket.failure_count as f64 > (expected + MAX_STANDARD_DEVIATIONS * expected.sqrt()).ceil()
    }

    /// Whether the last `window` matched the steady state. False if no request succeeded in it.
    pub fn is_healthy_for(&self, window: Duration) -> bool {
        let recent = self.get_buckets_after(self.get_end_offset().saturating_sub(window));
        recent.iter().any(|bucket| bucket.success_count > 0)
            && !recent.iter().any(|bucket| self.is_degraded(bucket))
    }

    /// The longest time from one of `fault_starts` to the last degraded bucket before the next, or
    /// `None` if traffic has not recovered. A fault that starts while traffic is degraded does not
    /// restart the measurement.
    pub fn get_recovery_time(&self, fault_starts: &[Duration]) -> Option<Duration> {
        let mut max_recovery_time = Duration::ZERO;
        let mut last_degraded_at: Option<Duration> = None;
        let mut measured_from = *fault_starts.iter().min()?;
        let buckets = self.get_buckets_after(measured_from);
        for bucket in buckets.iter().filter(|bucket| self.is_degraded(bucket)) {
            let is_new_incident = |start: &Duration| {
                *start < bucket.end_offset
                    && last_degraded_at.is_none_or(|last| last + STABILIZATION_PERIOD <= *start)
            };
            let incident_start = fault_starts.iter().copied().filter(is_new_incident).max();
            measured_from = incident_start.unwrap_or(measured_from);
            max_recovery_time = max_recovery_time.max(bucket.end_offset - measured_from);
            last_degraded_at = Some(bucket.end_offset);
        }
        self.is_healthy_for(STABILIZATION_PERIOD).then_some(max_recovery_time)
    }
}

/// Whether `availability` is high enough to inject a fault, given the drill's `required` one.
pub fn is_steady(availability: f64, required: Option<f64>) -> bool {
    availability > 0.0 && availability >= required.unwrap_or(1.0).min(STEADY_AVAILABILITY)
}

/// Whether `measured` is within 30% of `predicted`, or within the measurement's `resolution`.
pub fn is_prediction_accurate(predicted: f64, measured: f64, resolution: f64) -> bool {
    (measured - predicted).abs() <= (MAX_RELATIVE_ERROR * predicted).max(resolution)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One bucket of 100 requests per second. The first bucket is the steady state.
    fn create_timeline(failure_counts: &[u64]) -> Timeline {
        let mut timeline = Timeline::default();
        for (second, &failed) in (1..).zip(failure_counts) {
            let until = Duration::from_secs(second);
            timeline.push(TimeBucket {
                end_offset: until,
                success_count: 100 - failed,
                failure_count: failed,
            });
            if second == 1 {
                timeline.record_steady_state();
            }
        }
        timeline
    }

    fn get_recovery_seconds(failure_counts: &[u64], starts: &[u64]) -> Option<u64> {
        let starts: Vec<_> = starts.iter().copied().map(Duration::from_secs).collect();
        create_timeline(failure_counts)
            .get_recovery_time(&starts)
            .map(|duration| duration.as_secs())
    }

    #[test]
    fn recovery_ends_when_traffic_stays_healthy() {
        assert_eq!(get_recovery_seconds(&[0, 0, 0], &[1]), Some(0));
        assert_eq!(get_recovery_seconds(&[0, 50, 50, 0], &[1]), Some(2));
        let with_late_failure = get_recovery_seconds(&[0, 50, 0, 0, 1, 0], &[1]);
        assert_eq!(with_late_failure, Some(4), "a later failure extends the recovery time");
        assert_eq!(get_recovery_seconds(&[0, 50, 0, 50], &[1]), None);
    }

    #[test]
    fn failures_at_the_steady_state_rate_are_not_degradation() {
        assert_eq!(get_recovery_seconds(&[1, 30, 2, 0, 3], &[1]), Some(1));
    }

    #[test]
    fn only_a_fault_during_healthy_traffic_restarts_the_measurement() {
        assert_eq!(get_recovery_seconds(&[0, 9, 0, 0, 9, 9, 0], &[1, 4]), Some(2));
        assert_eq!(get_recovery_seconds(&[0, 9, 9, 9, 9, 9, 0], &[1, 4]), Some(5));
    }

    #[test]
    fn bucket_without_requests_is_not_healthy() {
        let mut timeline = create_timeline(&[0, 20]);
        assert_eq!(timeline.get_availability(Duration::from_secs(1)), Some(0.8));
        timeline.push(TimeBucket { end_offset: Duration::from_secs(3), ..TimeBucket::default() });
        assert_eq!(timeline.get_recovery_time(&[Duration::from_secs(1)]), None);
    }

    #[test]
    fn prediction_tolerance_is_30_percent_in_both_directions() {
        let results =
            [6.9, 7.1, 12.9, 13.1].map(|measured| is_prediction_accurate(10.0, measured, 0.0));
        assert_eq!(results, [false, true, true, false]);
        assert!(is_prediction_accurate(0.0, 0.1, 0.2));
    }
}
