//! Aggregates single rejections into a start event and an end event, for the log.

use std::time::Duration;

use super::{ShedReason, Status};
use crate::Time;

/// Rejections that are closer together than this are one episode. It exceeds the queue timeout of
/// a new overload, so load that stays near capacity does not flap.
const QUIET_PERIOD: Duration = Duration::from_secs(5);

/// Start and end events alternate, beginning with a start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SheddingEvent {
    /// Load shedding started.
    Started {
        /// The reason for the first rejection.
        reason: ShedReason,
        /// The state of the controller at the first rejection.
        status: Status,
    },
    /// Load shedding ended.
    Ended {
        /// The number of rejected requests.
        rejected_count: u64,
        /// The time from the first rejection to the last.
        duration: Duration,
    },
}

pub(super) struct SheddingEpisode {
    start_event: Option<SheddingEvent>,
    first_rejection_at: Time,
    last_rejection_at: Time,
    rejected_count: u64,
}

impl SheddingEpisode {
    pub(super) fn new(now: Time, reason: ShedReason, status: Status) -> Self {
        Self {
            start_event: Some(SheddingEvent::Started { reason, status }),
            first_rejection_at: now,
            last_rejection_at: now,
            rejected_count: 1,
        }
    }

    pub(super) fn record_rejection(&mut self, now: Time) {
        self.rejected_count += 1;
        self.last_rejection_at = self.last_rejection_at.max(now);
    }

    pub(super) fn take_event(&mut self, now: Time) -> Option<SheddingEvent> {
        let end_event = SheddingEvent::Ended {
            rejected_count: self.rejected_count,
            duration: self.last_rejection_at - self.first_rejection_at,
        };
        let has_ended = now - self.last_rejection_at >= QUIET_PERIOD;
        self.start_event.take().or(has_ended.then_some(end_event))
    }
}
