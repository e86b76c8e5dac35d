//! The subordinate class, which holds the requests of expensive callers.
//!
//! They use the same workers as the others and hold them much longer. So the subordinate is limited
//! to what leaves its parent on time, which is the class that its latest request would have had.

use std::time::Duration;

use super::Limits;
use crate::Time;
use crate::admission::class_state::to_duration;
use crate::admission::isolation::Isolation;
use crate::admission::subordinate_limit::{Observation, SubordinateLimit};
use crate::request_class::RequestClass;

const SUBORDINATE_CLASS: RequestClass = RequestClass::from_hash(u64::MAX - 1);
/// A class is contended for this long after a request has waited for it.
const CONTENTION_TTL: Duration = Duration::from_millis(250);
/// A parent has an expensive caller for this long after such a request.
const SUBORDINATE_TTL: Duration = Duration::from_secs(2);
/// A parent is late at this multiple of its baseline.
const LATE_FACTOR: f64 = 2.2;
/// It is also late with more waiters than this, and than requests in flight.
const MAX_WAITER_COUNT: u32 = 4;

impl Limits {
    pub(in crate::admission) fn find_subordinate_class(
        &mut self,
        now: Time,
        parent_index: usize,
    ) -> usize {
        // A hang or a slowdown makes every caller seem expensive. Their requests must stay isolated.
        if self.get_class(parent_index).isolation.is_some() {
            return parent_index;
        }
        let index = self.table.find_or_insert(now, SUBORDINATE_CLASS);
        if self.table.is_overflow(index) {
            return parent_index;
        }
        let parent = self.get_class_mut(parent_index);
        parent.has_subordinate_until = now + SUBORDINATE_TTL;
        let is_parent_contended = now - parent.contended_at < CONTENTION_TTL;
        let initial_limit = (parent.standby.get_baseline_concurrency() / 2.0) as u32;
        let class = self.get_class_mut(index);
        class.parent_index = Some(parent_index);
        if is_parent_contended && class.isolation.is_none() {
            let limit = SubordinateLimit::new(now, initial_limit.max(class.in_flight.get()));
            class.isolation = Some(Isolation::Subordinate(limit));
            self.leave_group(now, index);
        }
        index
    }

    /// The class's parent or, if it has none, the class itself.
    #[inline]
    pub(in crate::admission) fn get_parent_index(&self, index: usize) -> usize {
        self.get_class(index).parent_index.unwrap_or(index)
    }

    /// The hold time that costs a caller 1, if requests wait for the class's permits.
    pub(in crate::admission) fn get_cost_unit(&self, now: Time, index: usize) -> Option<Duration> {
        let class = self.get_class(index);
        let seconds = match self.get_group(class) {
            Some(group) => group.hold_seconds,
            None if now - class.contended_at > CONTENTION_TTL => return None,
            None => class.get_unqueued_hold_seconds(1.0),
        };
        Some(to_duration(seconds))
    }

    pub(super) fn review_subordinate(&mut self, now: Time, index: usize) {
        let class = self.get_class(index);
        let parent = self.get_class(self.get_parent_index(index));
        let late_latency = LATE_FACTOR * parent.history.get_typical_latency();
        // The parent's samples include the expensive requests from before their caller was detected.
        // Those are no evidence of a queue once a newer request has been on time.
        let has_late_requests = now - parent.last_admitted_at < CONTENTION_TTL
            && parent.history.measure_late_run(now) > 0.0
            && parent
                .history
                .get_recent_stats(now)
                .is_some_and(|stats| stats.estimate.log_latency.exp() > late_latency);
        let observation = Observation {
            in_flight: class.in_flight.get(),
            has_waiter: class.waiter_count > 0,
            hold_time: to_duration(class.hold_seconds).max(now - class.last_success_at),
            parent_hold_time: to_duration(parent.get_unqueued_hold_seconds(1.0)),
            is_parent_late: has_late_requests
                || parent.waiter_count > parent.in_flight.get().max(MAX_WAITER_COUNT),
        };
        let class = self.get_class_mut(index);
        if let Some(Isolation::Subordinate(limit)) = &mut class.isolation
            && !limit.review(now, &observation)
        {
            class.isolation = None;
        }
    }
}
