//! Tells a burst from a surge by its arrival times, before any latency is known.
//!
//! A standby limit bounds the backlog of a surge. Once arrivals have stopped, the backlog is bounded
//! anyway, so a slow class need not wait a round trip for evidence.

use std::time::Duration;

use super::Limits;
use crate::Time;

/// A class with a shorter hold time, in seconds, gets evidence soon enough to wait for it.
const MIN_HOLD_SECONDS: f64 = 0.1;
/// Arrivals are observed for at least this long.
const MIN_OBSERVATION_TIME: Duration = Duration::from_millis(50);
/// A burst has ended if its mean arrival time is within this ratio of the observation,
const MAX_MEAN_POSITION: f64 = 0.25;
/// and this many standard errors before the middle, where steady arrivals have theirs.
const MIN_Z_SCORE: f64 = 3.8;
/// The standard deviation of a uniform distribution from 0 to 1.
const UNIFORM_DEVIATION: f64 = 0.289;
/// The standby limit becomes this multiple of the burst, for the requests that still arrive.
const HEADROOM_FACTOR: f64 = 1.25;

impl Limits {
    /// Records the arrival of a request that found no permit.
    pub(in crate::admission) fn record_blocked_request(&mut self, now: Time, index: usize) {
        if let Some(ramp) = &mut self.get_class_mut(index).ramp {
            ramp.blocked_count += 1.0;
            ramp.blocked_offset_sum += (now - ramp.closed_at).as_secs_f64();
        }
    }

    /// Raises the standby limits of the slow `waiting_classes`, if their arrivals have stopped.
    pub(in crate::admission) fn admit_ended_burst(&mut self, now: Time, waiting_classes: &[usize]) {
        let find_ramp = |&index: &usize| {
            let class = self.get_class(index);
            let is_slow = class.group_id.is_none() && class.hold_seconds >= MIN_HOLD_SECONDS;
            Some((index, class.ramp.filter(|_| is_slow)?))
        };
        let ramps: Vec<_> = waiting_classes.iter().filter_map(find_ramp).collect();
        let Some(started_at) = ramps.iter().map(|(_, ramp)| ramp.closed_at).min() else { return };
        let mut count = 0.0;
        let mut offset_sum = 0.0;
        for (_, ramp) in &ramps {
            let ramp_offset = (ramp.closed_at - started_at).as_secs_f64();
            count += ramp.blocked_count;
            offset_sum += ramp.blocked_offset_sum + ramp.blocked_count * ramp_offset;
        }
        let mean_position = offset_sum / count / (now - started_at).as_secs_f64();
        let z_score = (0.5 - mean_position) * count.sqrt() / UNIFORM_DEVIATION;
        let has_ended = mean_position < MAX_MEAN_POSITION && z_score > MIN_Z_SCORE;
        if has_ended && now - started_at >= MIN_OBSERVATION_TIME {
            for (index, _) in ramps {
                let class = self.get_class_mut(index);
                let demand = class.in_flight.get() + class.waiter_count;
                class.standby.raise_to(HEADROOM_FACTOR * f64::from(demand));
            }
        }
    }
}
