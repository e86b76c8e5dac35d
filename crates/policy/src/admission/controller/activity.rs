//! Counts each class's activity for the diagnosis. Admission itself does not read it.

use std::time::Duration;

use super::Controller;
use crate::admission::Permit;
use crate::diagnosis::{Activity, ClassSample};
use crate::{Outcome, Time};

/// An earlier disconnect is an ordinary cancellation. It is just below a common client timeout.
const MIN_ABANDONED_TIME: Duration = Duration::from_millis(900);

impl<W> Controller<W> {
    /// Returns the classes that have requests, with their activity since the previous call.
    pub fn take_class_samples(&mut self) -> Vec<ClassSample> {
        let mut samples = Vec::new();
        for index in 0..self.limits.table.classes.len() {
            let id = self.limits.get_class(self.limits.get_parent_index(index)).id;
            let class = self.limits.get_class_mut(index);
            let sample = ClassSample {
                class: id,
                activity: std::mem::take(&mut class.activity),
                in_flight: class.permit_count - class.paused_count,
                queued: class.waiter_count,
            };
            if sample.activity != Activity::default() || sample.in_flight + sample.queued > 0 {
                samples.push(sample);
            }
        }
        samples
    }

    #[inline]
    pub(super) fn get_activity(&mut self, class_index: usize) -> &mut Activity {
        &mut self.limits.get_class_mut(class_index).activity
    }

    #[inline]
    pub(super) fn record_release(&mut self, now: Time, permit: &Permit, outcome: Outcome) {
        let class = self.limits.get_class_mut(permit.class_index);
        class.paused_count -= u32::from(permit.started_at.is_none());
        let activity = &mut class.activity;
        let hold_time = permit.started_at.map(|started_at| now - started_at);
        match outcome {
            Outcome::Success if permit.backpressure.is_some() => activity.throttled += 1.0,
            Outcome::Success => {
                activity.succeeded += 1.0;
                if let Some(latency) = hold_time {
                    activity.record_latency(latency);
                }
            }
            Outcome::Failure => activity.failed += 1.0,
            Outcome::Timeout => activity.timed_out += 1.0,
            Outcome::Abandoned if permit.is_body_pending => {
                activity.stalled +=
                    f64::from(permit.timing.get_idle_time(now) >= MIN_ABANDONED_TIME)
            }
            Outcome::Abandoned if permit.timing.has_chunk() => activity.streamed += 1.0,
            Outcome::Abandoned if hold_time >= Some(MIN_ABANDONED_TIME) => {
                activity.abandoned += 1.0
            }
            Outcome::Abandoned | Outcome::Ignored => {}
        }
    }
}
