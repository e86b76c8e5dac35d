//! Lets the other callers of a class pass a few callers that fill its limit.
//!
//! Those few may each wait for a resource of their own, such as a row lock. If they use the same
//! workers as the rest after all, the requests that pass them are late, and the bypass is suspended.

use std::time::Duration;

use super::callers::TopCallers;
use crate::Time;

/// This many consecutive late requests suspend the bypass,
const LATE_RUN_LENGTH: u32 = 3;
/// for this multiple of the last one's latency.
const SUSPENSION_LATENCIES: u32 = 4;

#[derive(Default)]
pub(super) struct Bypass {
    pub(super) top_callers: TopCallers,
    late_count: u32,
    suspended_until: Time,
}

impl Bypass {
    pub(super) fn is_suspended(&self, now: Time) -> bool {
        now < self.suspended_until
    }

    /// Records the end of a request that was admitted beyond the limit.
    pub(super) fn record_result(&mut self, now: Time, latency: Duration, is_late: bool) {
        self.late_count = if is_late { self.late_count.saturating_add(1) } else { 0 };
        self.suspended_until = match self.late_count {
            LATE_RUN_LENGTH.. => now + latency.saturating_mul(SUSPENSION_LATENCIES),
            _ => now,
        };
    }
}
