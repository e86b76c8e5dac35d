//! A trigger for periodic maintenance that needs no background task.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use seawall_policy::Time;

const INTERVAL_NANOS: u64 = 1_000_000_000;

/// Selects at most one caller per second to run a maintenance step.
#[derive(Default)]
pub(crate) struct IntervalTrigger {
    next_due_nanos: AtomicU64,
}

impl IntervalTrigger {
    #[inline]
    pub(crate) fn try_fire(&self, now: Time) -> bool {
        let now_nanos = now.as_nanos();
        let due_nanos = self.next_due_nanos.load(Relaxed);
        if now_nanos < due_nanos {
            return false;
        }
        let next_due_nanos = now_nanos.saturating_add(INTERVAL_NANOS);
        self.next_due_nanos.compare_exchange(due_nanos, next_due_nanos, Relaxed, Relaxed).is_ok()
    }
}
