//! The error budget of a service level objective (SLO): the remaining ratio and the burn rate.
//!
//! Buckets are stored, so every `now` in this module is on the wall clock.

use std::collections::VecDeque;
use std::time::Duration;

use crate::Time;

const MINUTE: Duration = Duration::from_mins(1);
const DAY: Duration = Duration::from_hours(24);
const QUARTER: Duration = Duration::from_hours(90 * 24);

/// The longest burn rate window, and the longest SLO window. The current, partial bucket is extra.
const RETAINED_MINUTES: u64 = 6 * 60;
const RETAINED_DAYS: u64 = 366;

/// Multiwindow, multi-burn-rate alerting: a rule fires while both of its windows exceed its rate.
/// The long window shows that the burn is significant, and the short one that it is ongoing.
/// These two rates consume 2% and 5% of a 30-day budget in the long window.
const FAST_BURN: BurnRateRule = BurnRateRule {
    rate: 14.4,
    long_window: Duration::from_hours(1),
    short_window: Duration::from_mins(5),
};
const SLOW_BURN: BurnRateRule = BurnRateRule {
    rate: 6.0,
    long_window: Duration::from_hours(6),
    short_window: Duration::from_mins(30),
};

/// The minimum number of bad requests, or outage seconds, for a burn rate to be significant.
const MIN_CONSUMED: f64 = 10.0;

/// After this long without requests, it is unknown whether an outage continues.
const MAX_IDLE_TIME: Duration = MINUTE;

struct BurnRateRule {
    rate: f64,
    long_window: Duration,
    short_window: Duration,
}

/// Budget use over one window, in bad requests or outage seconds.
struct Consumption {
    consumed: f64,
    allowed: f64,
}

impl Consumption {
    fn get_burn_rate(&self) -> f64 {
        if self.consumed > 0.0 { self.consumed / self.allowed } else { 0.0 }
    }
}

/// A service level objective.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Objective {
    /// A minimum ratio of good requests in a sliding window.
    Requests {
        /// The required ratio of good requests, from 0 to 1.
        success_ratio: f64,
        /// The length of the sliding window.
        window: Duration,
    },
    /// The maximum outage per quarter. Each interval is weighted by its ratio of bad requests.
    Outage(Duration),
}

/// The service level indicator (SLI) counts of one minute or one day. Part of the stored format.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SliBucket {
    /// Minutes or days since the Unix epoch.
    pub index: u64,
    /// All requests in the bucket.
    pub request_count: f64,
    /// The requests that count against the objective.
    pub bad_count: f64,
    /// Elapsed seconds, weighted by the ratio of bad requests.
    pub outage_seconds: f64,
}

/// The SLI buckets of one objective.
///
/// Invariant: each list is in ascending order, and holds only buckets that had requests.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SliHistory {
    /// One-minute buckets for the last 6 hours.
    pub minutes: VecDeque<SliBucket>,
    /// One-day buckets for the last 366 days.
    pub days: VecDeque<SliBucket>,
    last_request_at: Time,
    outage_started_at: Option<Time>,
}

/// The state of an error budget at one instant.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BudgetStatus {
    /// The unused ratio of the budget. Negative once the objective has been missed.
    pub remaining_ratio: f64,
    /// The burn rate over the last hour. At 1, the budget lasts exactly its window.
    pub burn_rate: f64,
    /// The burn rate exceeds 14.4 over both 1 hour and 5 minutes.
    pub is_fast_burn: bool,
    /// The burn rate exceeds 6 over both 6 hours and 30 minutes.
    pub is_slow_burn: bool,
    /// How long more than half of the requests have been bad.
    pub outage_duration: Duration,
}

impl SliHistory {
    /// Restores a history from stored buckets.
    pub fn from_buckets(minutes: VecDeque<SliBucket>, days: VecDeque<SliBucket>) -> Self {
        Self { minutes, days, ..Self::default() }
    }

    /// Adds the requests since the last call, of which `bad_count` count against the objective.
    pub fn record_requests(&mut self, now: Time, request_count: u64, bad_count: u64) {
        if request_count == 0 {
            return;
        }
        let request_count = request_count as f64;
        let bad_count = bad_count as f64;
        let elapsed = now - std::mem::replace(&mut self.last_request_at, now);
        // The first failure after an idle interval gives no information about that interval.
        let ongoing_outage = self.outage_started_at.filter(|_| elapsed <= MAX_IDLE_TIME);
        let interval =
            if ongoing_outage.is_some() { elapsed } else { elapsed.min(Duration::from_secs(1)) };
        self.outage_started_at =
            (bad_count > request_count / 2.0).then(|| ongoing_outage.unwrap_or(now));
        for (buckets, bucket_width, retained_count) in
            [(&mut self.minutes, MINUTE, RETAINED_MINUTES), (&mut self.days, DAY, RETAINED_DAYS)]
        {
            let index = get_bucket_index(now, bucket_width);
            if buckets.back().is_none_or(|last| last.index < index) {
                buckets.retain(|bucket| bucket.index + retained_count >= index);
                buckets.push_back(SliBucket { index, ..SliBucket::default() });
            }
            if let Some(last) = buckets.back_mut() {
                last.request_count += request_count;
                last.bad_count += bad_count;
                last.outage_seconds += interval.as_secs_f64() * bad_count / request_count;
            }
        }
    }

    /// The state of the error budget of `objective` at `now`.
    pub fn get_status(&self, now: Time, objective: Objective) -> BudgetStatus {
        let measure = |buckets: &VecDeque<SliBucket>, bucket_width: Duration, window: Duration| {
            let bucket_count = window.as_secs() / bucket_width.as_secs();
            let first_index = get_bucket_index(now, bucket_width).saturating_sub(bucket_count);
            let sum = |get_value: fn(&SliBucket) -> f64| {
                let recent = buckets.iter().rev().take_while(|bucket| bucket.index >= first_index);
                recent.map(get_value).sum::<f64>()
            };
            match objective {
                Objective::Requests { success_ratio, .. } => Consumption {
                    consumed: sum(|bucket| bucket.bad_count),
                    allowed: sum(|bucket| bucket.request_count) * (1.0 - success_ratio),
                },
                Objective::Outage(max_outage) => Consumption {
                    consumed: sum(|bucket| bucket.outage_seconds),
                    allowed: max_outage.as_secs_f64() * window.div_duration_f64(QUARTER),
                },
            }
        };
        let measure_recent = |window: Duration| measure(&self.minutes, MINUTE, window);
        let is_firing = |rule: BurnRateRule| {
            let long_term = measure_recent(rule.long_window);
            long_term.consumed >= MIN_CONSUMED
                && long_term.get_burn_rate() > rule.rate
                && measure_recent(rule.short_window).get_burn_rate() > rule.rate
        };
        let budget_window = match objective {
            Objective::Requests { window, .. } => window,
            Objective::Outage(_) => QUARTER,
        };
        let outage_started_at =
            self.outage_started_at.filter(|_| now - self.last_request_at <= MAX_IDLE_TIME);
        BudgetStatus {
            remaining_ratio: 1.0 - measure(&self.days, DAY, budget_window).get_burn_rate(),
            burn_rate: measure_recent(FAST_BURN.long_window).get_burn_rate(),
            is_fast_burn: is_firing(FAST_BURN),
            is_slow_burn: is_firing(SLOW_BURN),
            outage_duration: outage_started_at
                .map_or(Duration::ZERO, |started_at| self.last_request_at - started_at),
        }
    }
}

fn get_bucket_index(now: Time, bucket_width: Duration) -> u64 {
    (now - Time::default()).as_secs() / bucket_width.as_secs()
}

#[cfg(test)]
mod tests {
    use super::*;

    const THREE_NINES: Objective =
        Objective::Requests { success_ratio: 0.999, window: Duration::from_hours(30 * 24) };

    /// Records 1,000 requests per second for `seconds`, of which `bad_count` per second are bad.
    fn simulate(
        history: &mut SliHistory,
        now: &mut Time,
        seconds: u32,
        bad_count: u64,
    ) -> BudgetStatus {
        for _ in 0..seconds {
            *now = *now + Duration::from_secs(1);
            history.record_requests(*now, 1000, bad_count);
        }
        history.get_status(*now, THREE_NINES)
    }

    #[test]
    fn fast_burn_fires_within_a_minute_of_an_outage_and_resolves_soon_after() {
        let history = &mut SliHistory::default();
        let now = &mut Time::default();
        assert_eq!(simulate(history, now, 86_400, 0).remaining_ratio, 1.0);
        assert!(!simulate(history, now, 30, 1000).is_fast_burn);
        let during_outage = simulate(history, now, 30, 1000);
        assert!(
            during_outage.is_fast_burn && (0.30..0.31).contains(&during_outage.remaining_ratio),
            "{during_outage:?}"
        );
        assert_eq!(during_outage.outage_duration, Duration::from_secs(59));
        let after_outage = simulate(history, now, 400, 0);
        assert!(
            !after_outage.is_fast_burn
                && after_outage.outage_duration.is_zero()
                && after_outage.burn_rate > 14.4
        );
        assert_eq!(history.get_status(*now + 31 * DAY, THREE_NINES).remaining_ratio, 1.0);
    }

    #[test]
    fn low_constant_error_rate_fires_only_the_slow_burn_rule() {
        let history = &mut SliHistory::default();
        let now = &mut Time::default();
        let status = simulate(history, now, 30_000, 8);
        assert!(status.is_slow_burn && !status.is_fast_burn && history.minutes.len() <= 361);
    }

    #[test]
    fn outage_is_measured_by_time_at_a_low_request_rate() {
        let mut history = SliHistory::default();
        let at_minute = |minute: u32| Time::default() + DAY + minute * MINUTE;
        for minute in 0..=15 {
            history.record_requests(at_minute(minute), 1, 1);
        }
        let remaining_ratio =
            history.get_status(at_minute(15), Objective::Outage(30 * MINUTE)).remaining_ratio;
        assert!((0.49..0.5).contains(&remaining_ratio), "{remaining_ratio}");
    }
}
