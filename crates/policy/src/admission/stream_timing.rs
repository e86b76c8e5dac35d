//! The latency of a streamed response, independent of its length.
//!
//! The duration of a token stream depends on the prompt, and says little about congestion. A queue
//! delays the first chunk, and contention widens the gaps between chunks. So a stream's latency is
//! its duration if it had the class's mean length, scaled down to [`SAMPLE_GAP_COUNT`] gaps:
//!
//! ```text
//! latency = (time_to_first_chunk / mean_gap_count + mean_gap) × SAMPLE_GAP_COUNT
//! ```
//!
//! Its inflation equals that of the time for which permits are held, as Little's law requires.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Time;

/// A stream's latency is sampled after this many gaps, so that a long stream gives early evidence.
const SAMPLE_GAP_COUNT: u32 = 8;
/// Chunks that are closer together than this are one write of the upstream.
const MIN_GAP: Duration = Duration::from_millis(2);
/// A response with this many gaps is a stream.
const MIN_STREAM_GAP_COUNT: u32 = 4;
/// A class begins to be timed as streams above this ratio of streams, and ends at half of it.
const STREAM_RATIO: f64 = 0.3;
/// The means are taken over about this many responses.
const MEMORY: f64 = 256.0;

/// The arrival times of one response's chunks.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct StreamTiming {
    first_chunk_at: Option<Time>,
    last_chunk_at: Time,
    gap_count: u32,
}

impl StreamTiming {
    pub(super) fn has_chunk(&self) -> bool {
        self.first_chunk_at.is_some()
    }

    pub(super) fn get_idle_time(&self, now: Time) -> Duration {
        now - self.last_chunk_at
    }

    /// Returns whether this chunk completes the stream's latency sample.
    pub(super) fn record_chunk(&mut self, now: Time) -> bool {
        let is_after_gap = self.first_chunk_at.is_some() && now - self.last_chunk_at >= MIN_GAP;
        self.first_chunk_at.get_or_insert(now);
        self.last_chunk_at = now;
        self.gap_count = self.gap_count.saturating_add(is_after_gap.into());
        is_after_gap && self.gap_count == SAMPLE_GAP_COUNT
    }
}

/// The shape of a request class's completed responses.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct StreamProfile {
    response_count: f64,
    stream_count: f64,
    stream_ratio: f64,
    mean_gap_count: f64,
    is_streaming: bool,
}

impl StreamProfile {
    /// Returns whether the class's latency is defined differently from now on.
    pub(super) fn record_response(&mut self, timing: &StreamTiming) -> bool {
        let is_stream = timing.gap_count >= MIN_STREAM_GAP_COUNT;
        self.response_count = MEMORY.min(self.response_count + 1.0);
        if !is_stream && self.stream_count == 0.0 {
            return false;
        }
        self.stream_ratio += (f64::from(is_stream) - self.stream_ratio) / self.response_count;
        if is_stream {
            self.stream_count = MEMORY.min(self.stream_count + 1.0);
            self.mean_gap_count +=
                (f64::from(timing.gap_count) - self.mean_gap_count) / self.stream_count;
        }
        let threshold = if self.is_streaming { STREAM_RATIO / 2.0 } else { STREAM_RATIO };
        let was_streaming =
            std::mem::replace(&mut self.is_streaming, self.stream_ratio > threshold);
        was_streaming != self.is_streaming
    }

    pub(super) fn is_streaming(&self) -> bool {
        self.is_streaming
    }

    /// The factor that converts a request's age into a lower bound on its latency.
    pub(super) fn get_age_scale(&self) -> f64 {
        if self.is_streaming {
            (f64::from(SAMPLE_GAP_COUNT) / self.mean_gap_count).min(1.0)
        } else {
            1.0
        }
    }

    /// The latency in seconds. `None` for a response with no gap in a class of streams.
    pub(super) fn compute_latency(
        &self,
        started_at: Time,
        now: Time,
        timing: &StreamTiming,
    ) -> Option<f64> {
        if !self.is_streaming {
            return Some((now - started_at).as_secs_f64());
        }
        let first_chunk_at = timing.first_chunk_at.filter(|_| timing.gap_count > 0)?;
        let mean_gap =
            (timing.last_chunk_at - first_chunk_at).as_secs_f64() / f64::from(timing.gap_count);
        let duration = (first_chunk_at - started_at).as_secs_f64() + mean_gap * self.mean_gap_count;
        Some(duration * self.get_age_scale())
    }
}
