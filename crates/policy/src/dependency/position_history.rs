//! Measures replication lag from the history of the primary's log position.

use std::time::Duration;

use crate::Time;

/// Several minutes of probes. At this size, the older half is downsampled.
const MAX_SAMPLES: usize = 512;

/// When the primary was first observed at each position of its log.
///
/// A replica's lag is the age of the oldest write that it lacks. Its own estimate omits the writes
/// that it has not received, and counts an idle primary as lag.
#[derive(Debug, Default)]
pub(super) struct PositionHistory {
    samples: Vec<PositionSample>,
}

#[derive(Clone, Copy, Debug)]
struct PositionSample {
    position: u64,
    observed_at: Time,
}

impl PositionHistory {
    pub(super) fn record_position(&mut self, now: Time, position: u64) {
        match self.samples.last() {
            Some(last) if position == last.position => return,
            // The primary has started a new log.
            Some(last) if position < last.position => self.samples.clear(),
            _ => {}
        }
        if self.samples.len() == MAX_SAMPLES {
            let (older, recent) = self.samples.split_at(MAX_SAMPLES / 2);
            self.samples = older.iter().step_by(2).chain(recent).copied().collect();
        }
        self.samples.push(PositionSample { position, observed_at: now });
    }

    /// The lag of a replica at `replica_position`. Its `reported_lag` is used only if the history
    /// does not reach back to that position.
    pub(super) fn estimate_lag(
        &self,
        now: Time,
        replica_position: u64,
        reported_lag: Option<Duration>,
    ) -> Option<Duration> {
        let first_missing =
            self.samples.partition_point(|sample| sample.position <= replica_position);
        let age = self.samples.get(first_missing).map(|sample| now - sample.observed_at);
        if first_missing == 0 { age.max(reported_lag) } else { age.or(Some(Duration::ZERO)) }
    }
}
