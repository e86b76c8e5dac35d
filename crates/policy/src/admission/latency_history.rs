//! One request class's samples and baseline, and the evidence of congestion that they give.

use std::ops::Range;
use std::time::Duration;

use super::baseline::{Baseline, Estimate};
use super::latency_stats::{ClassStats, LatencyStats, ON_TIME_FACTOR};
use super::samples::{Sample, SampleId, SampleRing, SampleState};
use super::stream_timing::StreamProfile;
use crate::Time;

/// A request is late above this multiple of the typical latency, plus [`LATE_MARGIN`] seconds.
const LATE_FACTOR: f64 = 1.5;
const LATE_MARGIN: f64 = 0.005;
/// In a class with uneven latencies, it is late only this many standard deviations above typical.
const LATE_DEVIATIONS: f64 = 1.2;
/// This many consecutive late requests are evidence of congestion. A very late one counts twice.
pub(super) const LATE_RUN_LENGTH: f64 = 12.0;
/// A finished request is evidence for this many seconds.
const EVIDENCE_TTL: f64 = 3.0;
/// A request hangs after this many times the late threshold, and at least [`MIN_HANG_SECONDS`].
const HANG_FACTOR: f64 = 3.0;
const MIN_HANG_SECONDS: f64 = 0.1;
/// This many consecutive hanging requests are evidence that their class hangs.
const HANG_RUN_LENGTH: usize = 3;
/// A class has stalled if this many consecutive requests exceed this multiple of the late threshold.
const STALL_RUN_LENGTH: usize = 2;
const STALL_FACTOR: f64 = 2.0;
/// Bounds the cost of the search for a run.
const MAX_RUN_SEARCH: usize = 512;
/// A ramp covers this ratio of the requests in flight. Older ones may precede the change.
const RAMP_RATIO: f64 = 0.85;
/// It extends further back over late requests, to at most this multiple of its length.
const MAX_RAMP_EXTENSION: u64 = 3;
/// The start and the end of a ramp are each one of this many parts.
const RAMP_PART_COUNT: u64 = 3;
/// The number of samples in [`LatencyHistory::get_recent_stats`].
const RECENT_SAMPLE_COUNT: usize = 32;

/// The requests that raised a class's concurrency to its current level.
#[derive(Clone, Copy)]
pub(super) struct Ramp {
    pub(super) started_at: Time,
    pub(super) closed_at: Time,
    /// The requests that were admitted between those two times.
    pub(super) request_count: f64,
    /// The requests that found no permit since `closed_at`, and the sum of their seconds after it.
    pub(super) blocked_count: f64,
    pub(super) blocked_offset_sum: f64,
}

/// A part of the current window.
#[derive(Clone, Copy)]
pub(super) enum WindowPart {
    All,
    RampStart,
    RampEnd,
    /// The requests that were admitted since the window closed.
    After,
}

#[derive(Default)]
pub(super) struct LatencyHistory {
    pub(super) samples: SampleRing,
    pub(super) stream_profile: StreamProfile,
    baseline: Option<Baseline>,
    /// Whether the baseline has enough samples to limit the class on its own evidence.
    pub(super) is_established: bool,
    /// Derived from `baseline`, in seconds.
    typical_latency: f64,
    late_threshold: f64,
    window_start: SampleId,
    /// `None` while the window is open.
    window_end: Option<SampleId>,
    /// Earlier samples have been acted on, and are no longer evidence.
    evidence_start: SampleId,
}

impl LatencyHistory {
    pub(super) fn get_baseline(&self) -> Option<Baseline> {
        self.baseline
    }

    pub(super) fn has_baseline(&self) -> bool {
        self.baseline.is_some()
    }

    pub(super) fn set_baseline(&mut self, baseline: Option<Baseline>) {
        self.baseline = baseline;
        let Some(baseline) = baseline else {
            self.typical_latency = 0.0;
            return;
        };
        self.typical_latency = baseline.get_typical_latency();
        let factor =
            (LATE_DEVIATIONS * baseline.get_likely_variance().sqrt()).exp().max(LATE_FACTOR);
        self.late_threshold = factor * self.typical_latency + LATE_MARGIN;
    }

    /// Multiplies the baseline by `exp(log_factor)`.
    pub(super) fn scale_baseline(&mut self, log_factor: f64) {
        if let Some(mut baseline) = self.baseline {
            baseline.estimate.log_latency += log_factor;
            self.set_baseline(Some(baseline));
        }
    }

    /// In seconds. Zero without a baseline.
    pub(super) fn get_typical_latency(&self) -> f64 {
        self.typical_latency
    }

    pub(super) fn is_on_time(&self, latency: f64) -> bool {
        latency <= ON_TIME_FACTOR * self.typical_latency
    }

    pub(super) fn is_late(&self, latency: f64) -> bool {
        self.has_baseline() && latency > self.late_threshold
    }

    /// Lowers the baseline, if `stats` is significantly below `exp(log_scale)` times it.
    pub(super) fn correct_baseline(&mut self, stats: &LatencyStats, log_scale: f64) {
        let Some(mut baseline) = self.baseline else { return };
        let observed =
            Estimate { log_latency: stats.estimate.log_latency - log_scale, ..stats.estimate };
        if stats.is_complete() && baseline.is_significant(baseline.estimate, observed) {
            baseline.update_estimate(observed, observed.sample_count);
            self.set_baseline(Some(baseline));
        }
    }

    pub(super) fn discard_evidence(&mut self) {
        self.evidence_start = self.samples.get_next_id();
    }

    /// The number of consecutive late requests, up to [`LATE_RUN_LENGTH`]. A queue delays every
    /// request, so one that is not late ends the run, as in CoDel.
    pub(super) fn measure_late_run(&self, now: Time) -> f64 {
        let mut length = 0.0;
        for sample in self.iter_evidence() {
            let latency = self.get_latency(sample, now);
            let is_expired =
                || (now - sample.started_at).as_secs_f64() > 4.0 * latency + EVIDENCE_TTL;
            match sample.state {
                SampleState::Ignored => {}
                SampleState::InFlight | SampleState::Failed | SampleState::Abandoned
                    if !self.is_late(latency) => {}
                SampleState::InFlight => length += (latency / self.late_threshold).min(2.0),
                _ if !self.is_late(latency) || is_expired() => break,
                _ => length += (latency / self.late_threshold).min(2.0),
            }
            if length >= LATE_RUN_LENGTH {
                return LATE_RUN_LENGTH;
            }
        }
        length
    }

    /// If the latest requests all hang, returns when enough of them had started to show that.
    pub(super) fn find_hang(
        &self,
        now: Time,
        last_success_at: Time,
        recent_latency: f64,
    ) -> Option<Time> {
        let timeout = (HANG_FACTOR * self.late_threshold.max(recent_latency)).max(MIN_HANG_SECONDS);
        self.find_unfinished_run(now, last_success_at, timeout, HANG_RUN_LENGTH)
    }

    /// The age from which a request counts as stalled.
    pub(super) fn get_stall_seconds(&self) -> f64 {
        self.get_stall_latency() / self.stream_profile.get_age_scale()
    }

    fn get_stall_latency(&self) -> f64 {
        STALL_FACTOR * self.late_threshold
    }

    /// Like [`Self::find_hang`], for weaker evidence that is available sooner.
    pub(super) fn find_stall(&self, now: Time, last_success_at: Time) -> Option<Time> {
        self.find_unfinished_run(now, last_success_at, self.get_stall_latency(), STALL_RUN_LENGTH)
    }

    /// If `length` requests have been unfinished for `timeout` seconds, and none has finished
    /// meanwhile, returns when the newest of them started.
    fn find_unfinished_run(
        &self,
        now: Time,
        last_success_at: Time,
        timeout: f64,
        length: usize,
    ) -> Option<Time> {
        let age_scale = self.stream_profile.get_age_scale();
        if !self.is_established || (now - last_success_at).as_secs_f64() * age_scale < timeout {
            return None;
        }
        let mut unfinished = self
            .iter_evidence()
            .take_while(|sample| {
                !matches!(sample.state, SampleState::Succeeded | SampleState::Failed)
            })
            .filter(|sample| {
                sample.state != SampleState::Ignored && self.get_latency(sample, now) > timeout
            });
        let newest = unfinished.next()?;
        unfinished.nth(length - 2).map(|_| newest.started_at)
    }

    pub(super) fn open_window(&mut self) {
        self.window_start = self.samples.get_next_id();
        self.window_end = None;
    }

    pub(super) fn close_window(&mut self) {
        self.window_end = Some(self.samples.get_next_id());
    }

    /// Replaces the window by a closed one of the requests that raised concurrency to `in_flight`.
    pub(super) fn close_window_on_ramp(&mut self, now: Time, in_flight: u32) -> Ramp {
        let mut ramp = Ramp {
            started_at: now,
            closed_at: now,
            request_count: 0.0,
            blocked_count: 0.0,
            blocked_offset_sum: 0.0,
        };
        let mut samples = self.samples.iter_newest_first().peekable();
        let mut length = 0;
        while ramp.request_count < RAMP_RATIO * f64::from(in_flight)
            && let Some(sample) = samples.next()
        {
            length += 1;
            ramp.request_count += f64::from(sample.get_weight());
            ramp.started_at = sample.started_at;
        }
        let max_extension = ((MAX_RAMP_EXTENSION - 1) * length).max(LATE_RUN_LENGTH as u64);
        let late_samples = samples.take_while(|sample| self.is_late(self.get_latency(sample, now)));
        length += late_samples.take(max_extension as usize).count() as u64;
        self.window_start = self.samples.get_next_id() - length;
        self.evidence_start = self.evidence_start.max(self.window_start);
        self.close_window();
        ramp
    }

    pub(super) fn get_window_length(&self) -> f64 {
        (self.get_window_ids().end - self.window_start) as f64
    }

    pub(super) fn get_window_stats(&self, now: Time, part: WindowPart) -> Option<LatencyStats> {
        let Range { start, end } = self.get_window_ids();
        let part_length = (end - start).div_ceil(RAMP_PART_COUNT);
        let ids = match part {
            WindowPart::All => start..end,
            WindowPart::RampStart => start..start + part_length,
            WindowPart::RampEnd => end - part_length..end,
            WindowPart::After => end..self.samples.get_next_id(),
        };
        self.compute_stats(self.samples.iter_range(ids), now)
    }

    /// Like [`Self::get_window_stats`], in the form that [`LatencyStats::pool`] takes.
    pub(super) fn get_class_stats(&self, now: Time, part: WindowPart) -> Option<ClassStats> {
        Some(ClassStats { stats: self.get_window_stats(now, part)?, baseline: self.baseline? })
    }

    /// The latest requests that are old enough to have either finished or become late.
    pub(super) fn get_recent_stats(&self, now: Time) -> Option<LatencyStats> {
        let min_age =
            Duration::try_from_secs_f64(self.late_threshold / self.stream_profile.get_age_scale())
                .ok()?;
        let old_samples =
            self.iter_evidence().skip_while(|sample| now - sample.started_at < min_age);
        self.compute_stats(old_samples.take(RECENT_SAMPLE_COUNT), now)
    }

    fn compute_stats<'a>(
        &self,
        samples: impl Iterator<Item = &'a Sample>,
        now: Time,
    ) -> Option<LatencyStats> {
        let typical_latency = self.baseline.map(|_| self.typical_latency);
        let age_scale = self.stream_profile.get_age_scale();
        LatencyStats::from_samples(samples, now, age_scale, typical_latency)
    }

    fn get_latency(&self, sample: &Sample, now: Time) -> f64 {
        sample.get_latency(now, self.stream_profile.get_age_scale())
    }

    fn iter_evidence(&self) -> impl Iterator<Item = &Sample> {
        let ids = self.evidence_start..self.samples.get_next_id();
        self.samples.iter_range(ids).rev().take(MAX_RUN_SEARCH)
    }

    fn get_window_ids(&self) -> Range<SampleId> {
        self.window_start..self.window_end.unwrap_or(self.samples.get_next_id())
    }
}
