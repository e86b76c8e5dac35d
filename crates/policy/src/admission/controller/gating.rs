//! Holds new callers back at the cohort threshold, and feeds that threshold the state of the queues.

use super::Controller;
use crate::Time;
use crate::admission::backlog::QueueKey;
use crate::admission::callers::{MIN_HOLD_SECONDS, Pressure};
use crate::admission::class_state::to_duration;
use crate::admission::limits::Congestion;
use crate::admission::{Concurrency, Priority, Standing};

/// A class stays gated for this many hold times after a new caller has waited in it.
const GATE_HOLD_TIMES: f64 = 40.0;

impl<W> Controller<W> {
    /// The highest rank that may leave the queue, if the threshold applies to it.
    pub(super) fn get_cohort_ceiling(&self, key: &QueueKey) -> Option<f64> {
        self.callers.threshold.get_ceiling().filter(|_| {
            key.flow.get_overall_standing() == Standing::New
                && key.priority != Priority::Critical
                && !self.options.observe
                && (!self.is_adaptive()
                    || self.limits.get_congestion(key.class_index) != Congestion::Unproven)
        })
    }

    pub(super) fn update_cohort_threshold(&mut self, now: Time) {
        let mut pressure = Pressure {
            established_wait: 0.0,
            is_shedding_established: false,
            occupancy: 0.0,
            hold_seconds: f64::INFINITY,
        };
        for (key, queue) in self.backlog.iter_queues() {
            if self.limits.get_class(key.class_index).isolation.is_some() {
                continue;
            }
            let hold_seconds = self.limits.get_hold_seconds(key.class_index).max(MIN_HOLD_SECONDS);
            let occupancy = match self.options.concurrency {
                Concurrency::Fixed(limit) => f64::from(self.permit_count) / f64::from(limit.get()),
                Concurrency::Adaptive => self.limits.get_occupancy(key.class_index),
            };
            pressure.hold_seconds = pressure.hold_seconds.min(hold_seconds);
            pressure.occupancy = pressure.occupancy.max(occupancy.min(1.0));
            let is_established = key.flow.get_overall_standing() == Standing::Established;
            let is_gated = self.get_cohort_ceiling(key).is_some();
            let class = self.limits.get_class_mut(key.class_index);
            let expires_at = now + to_duration(GATE_HOLD_TIMES * hold_seconds);
            if is_established {
                let wait = queue.get_oldest_age(now).as_secs_f64() / hold_seconds;
                pressure.established_wait = pressure.established_wait.max(wait);
                pressure.is_shedding_established |= queue.is_shedding(now);
            }
            if is_gated {
                class.gated_until = expires_at;
            }
            if (is_established || is_gated) && self.callers.threshold.has_fitting_sessions() {
                class.has_sessions_until = expires_at;
            }
        }
        if pressure.hold_seconds.is_finite() {
            self.callers.threshold.update(now, &pressure);
        }
    }
}
