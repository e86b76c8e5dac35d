//! The permit of one admitted request.

use std::time::Duration;

use super::backpressure::Position;
use super::callers::MeterId;
use super::samples::SampleId;
use super::stream_timing::StreamTiming;
use super::{Backpressure, Standing};
use crate::Time;

/// The permit of one request. It is held until it is passed to
/// [`Controller::release`](super::Controller::release).
#[derive(Debug)]
#[must_use]
pub struct Permit {
    pub(super) class_index: usize,
    /// `None` once the permit has been paused.
    pub(super) meter_id: Option<MeterId>,
    /// `None` while the permit is paused.
    pub(super) started_at: Option<Time>,
    /// `None` if the request is not sampled, or once its latency is recorded.
    pub(super) sample_id: Option<SampleId>,
    pub(super) timing: StreamTiming,
    /// Set if the request's class has recently received backpressure.
    pub(super) position: Option<Position>,
    pub(super) backpressure: Option<Backpressure>,
    /// Set if the request waited: its standing, and for how long.
    pub(super) wait: Option<(Standing, Duration)>,
    /// Whether it was admitted beyond the limit, past the requests of dominant callers.
    pub(super) has_bypassed: bool,
    pub(super) would_shed: bool,
    pub(super) is_body_pending: bool,
}

impl Permit {
    /// Whether the request was admitted only because the controller is in observe mode.
    pub fn would_shed(&self) -> bool {
        self.would_shed
    }

    /// Records the arrival of response data. If it returns true, pass the permit to
    /// [`Controller::sample_stream`](super::Controller::sample_stream).
    #[must_use]
    pub fn record_chunk(&mut self, now: Time) -> bool {
        self.timing.record_chunk(now) && self.sample_id.is_some()
    }

    /// Records that the client has disconnected while waiting for the rest of a finite body.
    pub fn mark_pending_body(&mut self) {
        self.is_body_pending = true;
    }

    /// Records that the upstream rejected the request, possibly because it is at capacity.
    pub fn mark_backpressure(&mut self, backpressure: Backpressure) {
        self.backpressure = Some(backpressure);
    }
}
