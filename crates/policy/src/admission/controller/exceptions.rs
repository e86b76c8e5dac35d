//! Admits a request beyond its limit, if the requests that fill the limit may not compete with it.

use super::Controller;
use crate::Time;
use crate::admission::{Caller, Permit};

/// A class's top callers are dominant with over this multiple of the other callers' requests.
const DOMINANCE_FACTOR: u32 = 2;

impl<W> Controller<W> {
    /// Admits a request that found no permit, as an overtaking probe or past dominant callers.
    pub(super) fn try_admit_beyond_limit(
        &mut self,
        now: Time,
        class_index: usize,
        caller: Caller,
    ) -> Option<Permit> {
        if !self.is_adaptive() {
            return None;
        }
        let is_probe = self.limits.try_start_overtaking_probe(now, class_index);
        if !is_probe && !self.can_bypass(now, class_index, caller) {
            return None;
        }
        self.callers.record_immediate_admission(now, caller);
        Some(Permit { has_bypassed: !is_probe, ..self.issue_permit(now, class_index, caller) })
    }

    /// The other callers keep the concurrency that the class would have without the dominant ones.
    /// A caller that already has a waiter does not, or flooding callers would bypass each other.
    fn can_bypass(&mut self, now: Time, class_index: usize, caller: Caller) -> bool {
        let Some(allowance) = self.limits.get_bypass_allowance(now, class_index) else {
            return false;
        };
        let class = self.limits.get_class_mut(class_index);
        let top = &mut class.bypass.top_callers;
        self.callers.update_top_callers(now, class_index, class.waiter_count, caller, top);
        if self.callers.has_waiter(caller) {
            return false;
        }
        let top_count = self.callers.count_top_requests(top, class.waiter_count, caller);
        let request_count = class.permit_count - class.paused_count + class.waiter_count;
        request_count.saturating_sub(top_count) < allowance.min(top_count / DOMINANCE_FACTOR)
    }
}
