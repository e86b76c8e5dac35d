//! Result of a drill.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use seawall_policy::drill::Timeline;
use serde::Serialize;

use super::DrillSpec;
use super::context::DrillState;
use super::metric::DrillMetric;
use crate::report::Table;

/// Longer timelines are downsampled to this many samples.
const MAX_SAMPLE_COUNT: usize = 120;
const MAX_SUMMARY_CHARS: usize = 250;

/// An event in a drill's timeline.
#[derive(Clone, Serialize)]
pub struct TimelineEvent {
    /// Time since the start of the drill.
    pub seconds: f64,
    /// Description of the event.
    pub text: String,
}

/// Result of a drill. The field names are the keys of `seawall drill --json`.
#[derive(Serialize)]
pub struct DrillResult {
    /// Name of the drill.
    pub name: String,
    /// Whether the drill completed, recovered, and met all requirements and predictions.
    pub passed: bool,
    /// End time, in RFC 3339 format.
    pub finished: String,
    /// One line with the measured values, or with the failure reasons.
    pub summary: String,
    pub(super) seed: Option<u32>,
    /// Failure reasons.
    pub(super) problems: Vec<String>,
    /// A metric is absent if its event did not occur.
    pub(super) measured: BTreeMap<DrillMetric, f64>,
    required: BTreeMap<DrillMetric, f64>,
    predicted: BTreeMap<DrillMetric, f64>,
    pub(super) timeline: Vec<TimelineEvent>,
    pub(super) traffic: Vec<TrafficSample>,
    /// The periods in which any fault was active, in order.
    #[serde(skip)]
    pub(super) fault_periods: Vec<Range<f64>>,
    #[serde(skip)]
    failed_metrics: Vec<DrillMetric>,
}

/// Counts of the requests that finished since the previous sample.
#[derive(Serialize)]
pub(super) struct TrafficSample {
    pub seconds: f64,
    pub served: u64,
    pub failed: u64,
}

impl DrillResult {
    pub(super) fn new(
        drill: &DrillSpec,
        seed: Option<u32>,
        measured: BTreeMap<DrillMetric, f64>,
        timeline: &Timeline,
        state: &DrillState,
    ) -> Self {
        let mut problems = state.errors.clone();
        let mut failed_metrics = Vec::new();
        let format_measured = |metric: DrillMetric| {
            measured.get(&metric).map_or("not observed".into(), |value| metric.format_value(*value))
        };
        for (&metric, &bound) in &drill.require {
            if !measured.get(&metric).is_some_and(|value| metric.satisfies_bound(*value, bound)) {
                let actual = format_measured(metric);
                problems
                    .push(format!("{metric}: {actual}, required {}", metric.format_bound(bound)));
                failed_metrics.push(metric);
            }
        }
        for (&metric, &predicted) in &drill.predict {
            if !measured
                .get(&metric)
                .is_some_and(|value| metric.matches_prediction(*value, predicted))
            {
                let actual = format_measured(metric);
                problems.push(format!(
                    "{metric}: {actual}, predicted {}",
                    metric.format_value(predicted)
                ));
                failed_metrics.push(metric);
            }
        }
        if problems.is_empty() && !measured.contains_key(&DrillMetric::Recovery) {
            problems.push("traffic did not return to its steady state".into());
        }
        let summary = if problems.is_empty() {
            let values =
                measured.keys().map(|metric| format!("{metric} {}", format_measured(*metric)));
            values.collect::<Vec<_>>().join(", ")
        } else {
            problems.join("; ")
        };
        let buckets = timeline.buckets();
        let buckets_per_sample = buckets.len().div_ceil(MAX_SAMPLE_COUNT).max(5);
        let samples = buckets.chunks(buckets_per_sample).map(|chunk| TrafficSample {
            seconds: chunk.last().map_or(0.0, |bucket| bucket.end_offset.as_secs_f64()),
            served: chunk.iter().map(|bucket| bucket.success_count).sum(),
            failed: chunk.iter().map(|bucket| bucket.failure_count).sum(),
        });
        let fault_periods = state.faults.iter().filter_map(|progress| {
            Some(progress.start_offset?.as_secs_f64()..progress.end_offset?.as_secs_f64())
        });
        Self {
            name: drill.name.clone(),
            passed: problems.is_empty(),
            finished: format!("{:.0}", jiff::Timestamp::now()),
            summary: summary.chars().take(MAX_SUMMARY_CHARS).collect(),
            required: drill.require.clone(),
            predicted: drill.predict.clone(),
            timeline: state.events.clone(),
            traffic: samples.collect(),
            fault_periods: merge_periods(fault_periods.collect()),
            seed,
            problems,
            measured,
            failed_metrics,
        }
    }

    /// Returns a table of the measured, required and predicted value of each metric.
    pub fn build_metric_table(&self) -> Table {
        let mut table = Table::new(["", "measured", "required", "predicted", "result"]);
        for metric in DrillMetric::ALL {
            let measured = self.measured.get(&metric).map(|value| metric.format_value(*value));
            let required = self.required.get(&metric).map(|bound| metric.format_bound(*bound));
            let predicted = self.predicted.get(&metric).map(|value| metric.format_value(*value));
            let status = if self.failed_metrics.contains(&metric) { "FAIL" } else { "pass" };
            let result = (required.is_some() || predicted.is_some()).then(|| status.to_owned());
            let cells = [measured, required, predicted, result];
            if cells.iter().any(Option::is_some) {
                table.add_row(&metric.to_string(), cells.map(|cell| cell.unwrap_or("-".into())));
            }
        }
        table
    }
}

/// Sorts `periods`, and joins those that overlap.
fn merge_periods(mut periods: Vec<Range<f64>>) -> Vec<Range<f64>> {
    periods.sort_by(|left, right| left.start.total_cmp(&right.start));
    periods.dedup_by(|later, earlier| {
        let overlaps = later.start <= earlier.end;
        if overlaps {
            earlier.end = earlier.end.max(later.end);
        }
        overlaps
    });
    periods
}

#[test]
fn only_overlapping_faults_share_a_period() {
    assert_eq!(merge_periods(vec![5.0..6.0, 1.0..3.0, 2.0..2.5]), [1.0..3.0, 5.0..6.0]);
}

impl fmt::Display for TimelineEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:6.1} s  {}", self.seconds, self.text)
    }
}
