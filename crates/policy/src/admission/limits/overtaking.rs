//! Tells a burst of slow requests from a stalled upstream, within one class.
//!
//! Both fill the class's permits with requests that do not finish. But only a stall also delays the
//! next request. So a new arrival is admitted as a probe, and if it overtakes the others without
//! being late, there is no queue.

use super::Limits;
use crate::Time;
use crate::admission::adaptive_limit::MAX_GROWTH;
use crate::admission::isolation::Isolation;

/// A burst is this multiple of the requests that the class's baseline rate explains, plus a margin.
/// A class that hangs at its ordinary rate gets no such probes, since each may occupy a worker.
const BURST_FACTOR: f64 = 3.0;
const BURST_MARGIN: f64 = 8.0;

/// The latest probe of any class.
#[derive(Default)]
pub(super) struct OvertakingProbe {
    class_index: usize,
    started_at: Time,
}

impl Limits {
    /// Whether a request that found no permit is admitted as a probe. The interval between probes
    /// doubles while nothing succeeds, and all classes share it.
    pub(in crate::admission) fn try_start_overtaking_probe(
        &mut self,
        now: Time,
        class_index: usize,
    ) -> bool {
        let class = self.get_class(class_index);
        let stalled_at = class.last_unqueued_at.max(class.last_success_at);
        let admitted_at = class.last_admitted_at.max(self.overtaking_probe.started_at);
        let idle_time = now - admitted_at.max(stalled_at);
        let is_due = class.history.is_established
            && matches!(class.isolation, None | Some(Isolation::Hanging { .. }))
            && idle_time >= admitted_at - stalled_at
            && idle_time.as_secs_f64() >= class.history.get_stall_seconds()
            && f64::from(class.permit_count - class.paused_count + class.waiter_count)
                > BURST_FACTOR
                    * class.standby.get_baseline_rate()
                    * (now - stalled_at).as_secs_f64()
                    + BURST_MARGIN;
        if is_due {
            self.overtaking_probe = OvertakingProbe { class_index, started_at: now };
        }
        is_due
    }

    /// Ends the class's congestion, if the request that has just succeeded is an overtaking probe.
    #[inline]
    pub(super) fn evaluate_overtaking_probe(&mut self, now: Time, index: usize, started_at: Time) {
        let probe = &self.overtaking_probe;
        if started_at != probe.started_at || index != probe.class_index {
            return;
        }
        let class = self.get_class(index);
        let age_scale = class.history.stream_profile.get_age_scale();
        if class.last_success_at > started_at
            || class.history.is_late((now - started_at).as_secs_f64() * age_scale)
        {
            return;
        }
        self.leave_group(now, index);
        let class = self.get_class_mut(index);
        class.isolation = None;
        class.standby.raise_to(MAX_GROWTH * f64::from(class.in_flight.get()));
        class.history.discard_evidence();
        class.open_window(now);
    }
}
