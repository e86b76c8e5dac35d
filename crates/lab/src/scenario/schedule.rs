//! Arrival time of each request. Times are computed on demand, so a backlog uses no memory.

use std::time::Duration;

use anyhow::ensure;
use serde::Deserialize;

use super::Scenario;
use crate::units::{MAX_DURATION, MAX_NUMBER};

/// Prevents floating-point error from rounding an integral count up to the next integer.
const ROUNDING_TOLERANCE: f64 = 1e-6;
/// Bounds the setup cost: each spike is compared with every stage and every other spike.
const MAX_SPIKE_COUNT: usize = 1000;

#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RateStage {
    #[serde(deserialize_with = "super::deserialize_rate_or_zero")]
    rate: f64,
    /// Rate at the end of a linear ramp.
    #[serde(default, rename = "to", deserialize_with = "super::deserialize_rate_or_zero")]
    end_rate: Option<f64>,
    #[serde(rename = "for", deserialize_with = "super::deserialize_duration")]
    pub duration: Duration,
}

/// Multiplies the rate by `multiplier` from `start` for `duration`.
#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Spike {
    #[serde(rename = "at", deserialize_with = "super::deserialize_duration_or_zero")]
    start: Duration,
    #[serde(rename = "for", deserialize_with = "super::deserialize_duration")]
    duration: Duration,
    #[serde(rename = "times", deserialize_with = "super::deserialize_number")]
    multiplier: f64,
}

/// An interval in which the rate changes linearly.
struct RateSegment {
    start_seconds: f64,
    duration_seconds: f64,
    start_rate: f64,
    slope: f64,
    /// Number of requests scheduled before this segment.
    preceding_count: f64,
}

impl RateSegment {
    /// Returns the integral of the rate from the start of the run until `time_seconds`.
    fn integrate_until(&self, time_seconds: f64) -> f64 {
        let elapsed = (time_seconds - self.start_seconds).min(self.duration_seconds);
        self.preceding_count + (self.start_rate + self.slope * elapsed / 2.0) * elapsed
    }
}

/// A piecewise linear rate function.
///
/// Invariant: request n is scheduled at the time when the integral of the rate reaches n.
pub(crate) struct Schedule {
    segments: Vec<RateSegment>,
}

impl Schedule {
    /// Returns `None` if the scenario sets no rate.
    pub(crate) fn from_scenario(scenario: &Scenario) -> anyhow::Result<Option<Self>> {
        let stages = match scenario.rate {
            Some(rate) => vec![RateStage { rate, end_rate: None, duration: MAX_DURATION }],
            None => scenario.stage.clone(),
        };
        let spikes = &scenario.spike;
        ensure!(
            spikes.is_empty() || !stages.is_empty(),
            "`[[spike]]` requires `rate` or `[[stage]]`"
        );
        ensure!(
            spikes.len() <= MAX_SPIKE_COUNT,
            "{} spikes exceed the limit of {MAX_SPIKE_COUNT}: use stages",
            spikes.len()
        );
        let mut segments = Vec::new();
        let mut stage_start = Duration::ZERO;
        let mut preceding_count = 0.0;
        for stage in stages {
            let stage_end = stage_start + stage.duration;
            let rate_change = stage.end_rate.unwrap_or(stage.rate) - stage.rate;
            let slope = rate_change / stage.duration.as_secs_f64();
            let mut boundaries: Vec<_> = spikes
                .iter()
                .flat_map(|spike| [spike.start, spike.start + spike.duration])
                .filter(|boundary| (stage_start..stage_end).contains(boundary))
                .collect();
            boundaries.extend([stage_start, stage_end]);
            boundaries.sort_unstable();
            boundaries.dedup();
            for &[start, end] in boundaries.array_windows() {
                let multiplier: f64 = spikes
                    .iter()
                    .filter(|spike| (spike.start..spike.start + spike.duration).contains(&start))
                    .map(|spike| spike.multiplier)
                    .product();
                let start_rate =
                    multiplier * (stage.rate + slope * (start - stage_start).as_secs_f64());
                ensure!(
                    start_rate <= MAX_NUMBER,
                    "the spikes at {start:?} raise the rate above the limit of 1G/s"
                );
                let segment = RateSegment {
                    start_seconds: start.as_secs_f64(),
                    duration_seconds: (end - start).as_secs_f64(),
                    start_rate,
                    slope: slope * multiplier,
                    preceding_count,
                };
                preceding_count = segment.integrate_until(f64::INFINITY);
                segments.push(segment);
            }
            stage_start = stage_end;
        }
        Ok((!segments.is_empty()).then_some(Self { segments }))
    }

    /// Returns the number of requests scheduled before `offset` from the start of the run.
    pub(crate) fn count_arrivals_before(&self, offset: Duration) -> u64 {
        let seconds = offset.as_secs_f64();
        let segment = self.segments.iter().rfind(|segment| segment.start_seconds <= seconds);
        segment.map_or(0, |segment| {
            (segment.integrate_until(seconds) - ROUNDING_TOLERANCE).ceil() as u64
        })
    }

    /// Returns the request's offset from the start of the run, or `None` after the last stage.
    pub(crate) fn get_arrival_offset(&self, request_index: u64) -> Option<Duration> {
        let request_index = request_index as f64;
        let ends_before_request = |segment: &RateSegment| {
            segment.integrate_until(f64::INFINITY) - ROUNDING_TOLERANCE <= request_index
        };
        let segment = self.segments.get(self.segments.partition_point(ends_before_request))?;
        let index_in_segment = (request_index - segment.preceding_count).max(0.0);
        let arrival_rate =
            (segment.start_rate.powi(2) + 2.0 * segment.slope * index_in_segment).max(0.0).sqrt();
        let seconds_in_segment = if index_in_segment == 0.0 {
            0.0
        } else {
            2.0 * index_in_segment / (segment.start_rate + arrival_rate)
        };
        Duration::try_from_secs_f64(segment.start_seconds + seconds_in_segment).ok()
    }
}

#[test]
fn arrival_times_follow_ramps_zero_rate_stages_and_spikes() {
    let text =
        "stage = [{ rate = 0, to = 100, for = 2 }, { rate = 0, for = 1 }, { rate = 10, for = 3 }]
                spike = [{ at = 4, for = 1, times = 5 }]";
    let schedule = Schedule::from_scenario(&toml::from_str(text).unwrap()).unwrap().unwrap();
    let mut counts_per_second = [0; 6];
    for offset in (0..).map_while(|request_index| schedule.get_arrival_offset(request_index)) {
        counts_per_second[offset.as_secs() as usize] += 1;
    }
    assert_eq!(counts_per_second, [25, 75, 0, 10, 50, 10]);
    let cumulative_counts =
        [1, 3, 9].map(|seconds| schedule.count_arrivals_before(Duration::from_secs(seconds)));
    assert_eq!(cumulative_counts, [25, 100, 170]);
}
