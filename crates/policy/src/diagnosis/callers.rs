//! Tracks since when each caller has had a large part of the usage.

use std::collections::HashMap;
use std::time::Duration;

use super::CallerSample;
use crate::Time;

/// A caller is heavy from this ratio of the usage, until it is below the second.
const HEAVY_RATIO: f64 = 0.5;
const TRACKED_RATIO: f64 = 0.3;
/// While few requests finish, any caller with one of them has a large ratio.
const MIN_REQUEST_COUNT: u64 = 5;
/// A caller that was tracked for longer before the impact began is part of the normal traffic.
const MAX_LEAD_TIME: Duration = Duration::from_secs(3);
/// A queue in the upstream adds to every caller's service time, which dilutes an expensive one's
/// ratio. So a caller that appeared with the impact is heavy once it has been tracked for this long.
const NEW_CALLER_TRACKED_TIME: Duration = Duration::from_secs(2);
/// A caller that was in no sample for this long counts as new again.
const APPEARANCE_TTL: Duration = Duration::from_mins(1);

struct Appearance {
    first_seen_at: Time,
    last_seen_at: Time,
}

#[derive(Default)]
pub(super) struct CallerHistory {
    /// Each caller above `TRACKED_RATIO`, and since when it has been.
    callers: Vec<(CallerSample, Time)>,
    /// By name. Each update has only the few largest callers, which bounds it.
    appearances: HashMap<String, Appearance>,
}

fn get_usage_ratio(caller: &CallerSample) -> f64 {
    caller.request_ratio.max(caller.service_time_ratio)
}

impl CallerHistory {
    pub(super) fn update(&mut self, now: Time, samples: &[CallerSample]) {
        self.appearances.retain(|_, appearance| now - appearance.last_seen_at < APPEARANCE_TTL);
        for sample in samples {
            let appearance = Appearance { first_seen_at: now, last_seen_at: now };
            self.appearances.entry(sample.name.clone()).or_insert(appearance).last_seen_at = now;
        }
        let tracked = samples.iter().filter(|sample| get_usage_ratio(sample) >= TRACKED_RATIO);
        let find_start = |sample: &CallerSample| {
            let previous = self.callers.iter().find(|(caller, _)| caller.name == sample.name);
            previous.map_or(now, |&(_, started_at)| started_at)
        };
        self.callers = tracked.map(|sample| (sample.clone(), find_start(sample))).collect();
    }

    /// Returns the caller that became heavy when the impact began. The only caller is not one.
    pub(super) fn find_heavy_caller(
        &self,
        impact_started_at: Time,
        was_heavy: bool,
    ) -> Option<&CallerSample> {
        let mut callers = self.callers.iter();
        let (caller, _) = callers.find(|(caller, started_at)| {
            let is_new = self.appearances.get(&caller.name).is_some_and(|appearance| {
                impact_started_at - appearance.first_seen_at <= MAX_LEAD_TIME
                    && appearance.last_seen_at - *started_at >= NEW_CALLER_TRACKED_TIME
            });
            (was_heavy || is_new || get_usage_ratio(caller) >= HEAVY_RATIO)
                && (was_heavy || caller.request_count >= MIN_REQUEST_COUNT)
                && caller.request_ratio < 1.0
                && impact_started_at - *started_at <= MAX_LEAD_TIME
        })?;
        Some(caller)
    }
}
