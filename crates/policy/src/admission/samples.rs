//! The latest requests of one class, in the order of their admission.
//!
//! Latency is evaluated in that order and not in the order of completion. Fast requests complete
//! first, so the latest responses understate the latency of an upstream that is slowing down.

use std::ops::Range;

use crate::Time;

/// Holds several latencies of samples, because the sampling rate falls as concurrency rises.
const CAPACITY: u64 = 1024;
/// The approximate maximum number of samples in one latency. More would add cost and no accuracy.
const SAMPLES_PER_LATENCY: u32 = 96;

/// A sample's index in the order of admission.
pub(super) type SampleId = u64;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum SampleState {
    InFlight,
    Succeeded,
    /// This state and the next two give only a lower bound on the latency.
    Failed,
    Abandoned,
    TimedOut,
    Ignored,
}

#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub(super) started_at: Time,
    /// The class's requests in flight at admission, this one included.
    pub(super) concurrency: u32,
    pub(super) state: SampleState,
    /// In seconds. Unset while the state is `InFlight`.
    latency: f32,
}

impl Sample {
    /// The latency in seconds or, for a request in flight, its age times `age_scale`.
    pub(super) fn get_latency(&self, now: Time, age_scale: f64) -> f64 {
        match self.state {
            SampleState::InFlight => (now - self.started_at).as_secs_f64() * age_scale,
            _ => self.latency.into(),
        }
    }

    /// The number of admissions that this sample represents.
    pub(super) fn get_weight(&self) -> u32 {
        get_stride(self.concurrency)
    }
}

fn get_stride(concurrency: u32) -> u32 {
    1 + concurrency / SAMPLES_PER_LATENCY
}

/// A ring buffer of the last [`CAPACITY`] samples.
#[derive(Default)]
pub(super) struct SampleRing {
    samples: Vec<Sample>,
    next_id: SampleId,
    skipped_count: u32,
}

impl SampleRing {
    pub(super) fn get_next_id(&self) -> SampleId {
        self.next_id
    }

    /// Records an admission, and returns its id if it is sampled.
    pub(super) fn start_sample(&mut self, now: Time, concurrency: u32) -> Option<SampleId> {
        self.skipped_count += 1;
        if self.skipped_count < get_stride(concurrency) {
            return None;
        }
        self.skipped_count = 0;
        let sample =
            Sample { started_at: now, concurrency, state: SampleState::InFlight, latency: 0.0 };
        match self.samples.get_mut((self.next_id % CAPACITY) as usize) {
            Some(oldest) => *oldest = sample,
            None => self.samples.push(sample),
        }
        self.next_id += 1;
        Some(self.next_id - 1)
    }

    pub(super) fn finish_sample(&mut self, id: SampleId, state: SampleState, latency: f64) {
        if self.get_retained_ids().contains(&id) {
            let sample = &mut self.samples[(id % CAPACITY) as usize];
            sample.state = state;
            sample.latency = latency as f32;
        }
    }

    /// The samples in `ids` that have not been overwritten.
    pub(super) fn iter_range(
        &self,
        ids: Range<SampleId>,
    ) -> impl DoubleEndedIterator<Item = &Sample> {
        let retained = self.get_retained_ids();
        (ids.start.max(retained.start)..ids.end.min(retained.end))
            .map(|id| &self.samples[(id % CAPACITY) as usize])
    }

    pub(super) fn iter_newest_first(&self) -> impl Iterator<Item = &Sample> {
        self.iter_range(self.get_retained_ids()).rev()
    }

    fn get_retained_ids(&self) -> Range<SampleId> {
        self.next_id.saturating_sub(CAPACITY)..self.next_id
    }
}
