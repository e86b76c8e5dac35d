//! Limits the classes that have no usable baseline, once the whole upstream has collapsed.
//!
//! A gateway that starts in front of a long backlog sees every client time out. It learns no
//! baseline, or one that includes the backlog, so no class is late and the backlog never drains.
//! Like TCP after a retransmission timeout, such classes then share a limit of 1. They are given
//! a baseline that makes them late, which their first responses correct.
//!
//! Long polls that their clients always cancel look the same. So until requests succeed, the
//! others wait and are not rejected: their clients then see the timeout that they would have anyway.

use std::ops::Range;
use std::time::Duration;

use super::Limits;
use crate::Time;
use crate::admission::baseline::{Baseline, Estimate};
use crate::admission::class_state::to_duration;
use crate::admission::standby::StandbyLimit;
use crate::request_class::MIN_LONG_POLL_TIME;

/// A client that disconnects sooner did not wait for a response, and a later one held a long poll.
const CLIENT_TIMEOUTS: Range<Duration> = Duration::from_millis(20)..MIN_LONG_POLL_TIME;
/// The upstream has collapsed after this many lost requests in a row, in any class,
const MIN_LOST_COUNT: u32 = 12;
/// over at least this long, one client timeout, and [`MIN_LATENCIES`] baselines of the class
/// that last had a success.
const MIN_DURATION: Duration = Duration::from_millis(500);
const MIN_LATENCIES: f64 = 4.0;
/// A baseline above this ratio of the clients' timeout was learned in the backlog.
const MAX_BASELINE_RATIO: f64 = 0.5;
/// The assumed baseline is this ratio of the clients' timeout.
const ASSUMED_BASELINE_RATIO: f64 = 0.125;
/// A class that has not recovered after this many client timeouts, and at least
/// [`MIN_RECOVERY_TIME`], is slower than its clients' timeout at any load.
const RECOVERY_TIMEOUTS: u32 = 16;
const MIN_RECOVERY_TIME: Duration = Duration::from_secs(10);
/// This many successes in a row show that the backlog has drained. One may be an answered poll.
const MIN_SUCCESS_COUNT: u32 = 4;
/// The interval without a recovery, after a lost request of the class was overtaken.
const OVERTAKEN_BACKOFF: Duration = Duration::from_mins(1);

/// The requests that were lost since the upstream's latest success.
#[derive(Default)]
pub(super) struct Collapse {
    lost_count: u32,
    started_at: Time,
    /// The baseline of the class that had that success, in seconds.
    success_latency: f64,
    /// When the upstream first lost a request.
    first_lost_at: Option<Time>,
    /// The successes since the latest lost request, and when there last were enough of them.
    success_count: u32,
    drained_at: Time,
    /// The group of the classes that are in recovery.
    group_id: Option<usize>,
}

impl Collapse {
    #[inline]
    pub(super) fn record_success(&mut self, now: Time, typical_latency: f64) {
        self.success_count = self.success_count.saturating_add(1);
        if self.success_count >= MIN_SUCCESS_COUNT {
            self.drained_at = now;
        }
        self.lost_count = 0;
        self.success_latency = typical_latency;
    }

    /// Records a request that was lost after `timeout`. Returns whether the upstream has collapsed.
    fn record_loss(&mut self, now: Time, timeout: Duration) -> bool {
        self.success_count = 0;
        if self.lost_count == 0 {
            self.started_at = now;
        }
        self.lost_count = self.lost_count.saturating_add(1);
        let success_gap = to_duration(MIN_LATENCIES * self.success_latency);
        self.lost_count >= MIN_LOST_COUNT
            && now - self.started_at >= MIN_DURATION.max(timeout).max(success_gap)
    }
}

/// The period in which a class is limited on an assumed baseline.
#[derive(Clone, Copy)]
pub(in crate::admission) enum CollapseRecovery {
    Inactive { allowed_at: Time },
    Active { started_at: Time, ends_at: Time },
}

impl CollapseRecovery {
    pub(in crate::admission) fn is_active(&self) -> bool {
        matches!(self, Self::Active { .. })
    }
}

impl Default for CollapseRecovery {
    fn default() -> Self {
        Self::Inactive { allowed_at: Time::default() }
    }
}

impl Limits {
    /// Takes a request that was admitted at `admitted_at`, and was cancelled or has timed out.
    pub(super) fn detect_collapse(&mut self, now: Time, index: usize, admitted_at: Time) {
        let timeout = now - admitted_at;
        if !CLIENT_TIMEOUTS.contains(&timeout) {
            return;
        }
        let has_collapsed = self.collapse.record_loss(now, timeout);
        let first_lost_at = *self.collapse.first_lost_at.get_or_insert(now);
        let class = self.get_class(index);
        let has_usable_baseline = class.history.is_established
            && class.get_baseline_hold_seconds() < MAX_BASELINE_RATIO * timeout.as_secs_f64();
        if has_usable_baseline || class.last_success_at > admitted_at {
            return;
        }
        // A growing backlog lets nothing succeed once its requests are lost, but polls are answered.
        let has_answered_polls = class.last_success_at > first_lost_at + timeout;
        if self.on_time_started_at >= admitted_at {
            // A later request was on time, so no backlog explains this loss.
            self.suspend_recovery(now, index, now + OVERTAKEN_BACKOFF);
        } else if has_collapsed
            && !has_answered_polls
            && class.isolation.is_none()
            && matches!(class.recovery, CollapseRecovery::Inactive { allowed_at } if now >= allowed_at)
        {
            self.start_recovery(now, index, timeout);
        }
    }

    /// Ends the recovery of a class once it succeeds again. One that has failed is not repeated.
    pub(super) fn review_recovery(&mut self, now: Time, index: usize) {
        let drained_at = self.collapse.drained_at;
        let class = self.get_class_mut(index);
        let CollapseRecovery::Active { started_at, ends_at } = class.recovery else { return };
        if class.last_success_at.min(drained_at) > started_at {
            class.recovery = CollapseRecovery::default();
        } else if now > ends_at {
            self.suspend_recovery(now, index, Time::NEVER);
        }
    }

    fn start_recovery(&mut self, now: Time, index: usize, timeout: Duration) {
        self.leave_group(now, index);
        let class = self.get_class_mut(index);
        class.hold_seconds = ASSUMED_BASELINE_RATIO * timeout.as_secs_f64();
        let latency = class.hold_seconds * class.history.stream_profile.get_age_scale();
        let estimate = Estimate { log_latency: latency.ln(), sample_count: 1.0 };
        class.history.set_baseline(Some(Baseline::new(estimate)));
        class.standby = StandbyLimit::default();
        let ends_at = now + (RECOVERY_TIMEOUTS * timeout).max(MIN_RECOVERY_TIME);
        class.recovery = CollapseRecovery::Active { started_at: now, ends_at };
        let group_id = self.collapse.group_id.filter(|id| self.groups.contains_key(id));
        let group_id = group_id.unwrap_or_else(|| self.create_group(now, index));
        self.collapse.group_id = Some(group_id);
        self.add_member(now, group_id, index);
        if let Some(group) = self.groups.get_mut(&group_id) {
            group.start_limiting(now, &mut self.table.classes, 1);
        }
    }

    /// Allows no recovery before `allowed_at`, and reverts the current one.
    fn suspend_recovery(&mut self, now: Time, index: usize, allowed_at: Time) {
        match &mut self.get_class_mut(index).recovery {
            CollapseRecovery::Inactive { allowed_at: at } => *at = allowed_at.max(*at),
            recovery @ CollapseRecovery::Active { .. } => {
                *recovery = CollapseRecovery::Inactive { allowed_at };
                self.reset_baseline(now, index);
            }
        }
    }
}
