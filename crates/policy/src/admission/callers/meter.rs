//! The requests in flight, so that a caller pays for a long request while it runs.
//!
//! By the time that one caller's expensive requests end, they could have taken every worker.

use std::time::Duration;

use super::Caller;
use crate::Time;

/// Bounds the cost of one request.
const MAX_COST: f32 = 100.0;
/// The requests in flight are scanned at this interval, or less often if there are many.
const MIN_SCAN_INTERVAL: Duration = Duration::from_millis(10);
const SCAN_INTERVAL_PER_REQUEST: Duration = Duration::from_micros(20);

/// Identifies a request in a [`Meter`].
#[derive(Debug)]
pub(in crate::admission) struct MeterId(usize);

#[derive(Clone, Copy)]
pub(in crate::admission) struct Reading {
    pub(in crate::admission) caller: Caller,
    class_index: usize,
    /// The class whose hold time is the unit of the request's cost.
    pub(in crate::admission) parent_index: usize,
    started_at: Time,
    /// In mean requests. The first is charged on arrival.
    charged_cost: f32,
}

impl Reading {
    /// Returns the part of the cost until `now` that has not been charged. It may be negative.
    pub(super) fn get_balance(&self, now: Time, unit: Duration) -> f32 {
        (now - self.started_at).div_duration_f32(unit).min(MAX_COST) - self.charged_cost
    }

    pub(super) fn add_charge(&mut self, cost: f32) {
        self.charged_cost += cost;
    }
}

/// A slab. Its size is the highest number of requests that have been in flight together.
#[derive(Default)]
pub(super) struct Meter {
    readings: Vec<Option<Reading>>,
    free_indexes: Vec<usize>,
}

impl Meter {
    #[inline]
    pub(super) fn start(
        &mut self,
        now: Time,
        caller: Caller,
        class_index: usize,
        parent_index: usize,
    ) -> MeterId {
        let index = self.free_indexes.pop().unwrap_or_else(|| {
            self.readings.push(None);
            self.readings.len() - 1
        });
        self.readings[index] =
            Some(Reading { caller, class_index, parent_index, started_at: now, charged_cost: 1.0 });
        MeterId(index)
    }

    #[inline]
    pub(super) fn stop(&mut self, id: MeterId) -> Option<Reading> {
        let reading = self.readings.get_mut(id.0)?.take()?;
        self.free_indexes.push(id.0);
        Some(reading)
    }

    pub(super) fn get_scan_interval(&self) -> Duration {
        SCAN_INTERVAL_PER_REQUEST.saturating_mul(self.readings.len() as u32).max(MIN_SCAN_INTERVAL)
    }

    /// The caller of each request in flight in a class.
    pub(super) fn iter_callers(&self, class_index: usize) -> impl Iterator<Item = Caller> {
        let readings = self.readings.iter().flatten();
        readings
            .filter(move |reading| reading.class_index == class_index)
            .map(|reading| reading.caller)
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Reading> {
        self.readings.iter_mut().flatten()
    }
}
