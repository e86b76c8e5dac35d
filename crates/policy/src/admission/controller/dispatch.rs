//! Decides which waiter gets a free permit, and which ones are shed.

use std::cmp::Reverse;
use std::time::Duration;

use super::{Controller, CostUnits, SWEEP_INTERVAL};
use crate::Time;
use crate::admission::backlog::{QueueKey, QueueLimits, Turn, WaitQueue, compute_queue_limits};
use crate::admission::limits::Entitlement;
use crate::admission::{Permit, Priority, Rejection, Standing};

/// A critical request may exceed its limit after this ratio of the short timeout, and an
/// established caller's after the whole of it.
const CRITICAL_RESERVE_WAIT: f64 = 0.25;

/// It then exceeds the limit by this many permits. A critical request that has waited for
/// twice the short timeout may take twice as many.
const RESERVE_PERMIT_COUNT: u32 = 2;

/// A session needs every gateway of a fleet, also one whose limit is lower than the others'. So the
/// reserve for sessions grows with the square of their wait, and equals the limit after this many
/// short timeouts. The longer queue in the upstream then makes all gateways admit fewer new callers.
const SESSION_RESERVE_TIMEOUTS: f64 = 3.0;
/// It grows to this multiple of the limit. A critical request has all of it, in addition to its own.
const MAX_SESSION_RESERVE: f64 = 2.0;
/// Above this load sessions have no such reserve, because the whole fleet may be using it.
const MAX_SESSION_RESERVE_LOAD: f64 = 3.5;

/// The order in which queues are served. Fields are compared in turn, and the lowest wins.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Order {
    claim: Claim,
    /// Among keys that are over their share, the lightest is first.
    key_usage: f32,
    /// A class that holds most of the permits yields to the others.
    is_dominant: bool,
    turn: Turn,
}

impl Order {
    /// A starved waiter yields only to a higher priority, and to older waiters.
    fn for_starved_waiter(claim: Claim, age: Duration) -> Self {
        let standing = Standing::Established;
        Self {
            claim: Claim { address_usage: 0.0, is_in_surge: false, standing, ..claim },
            key_usage: 0.0,
            is_dominant: false,
            turn: Turn::Fifo { age: Reverse(age) },
        }
    }
}

/// The part of [`Order`] that a class cannot bypass by borrowing a permit.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Claim {
    /// A critical request from an address that is over its share counts as normal here.
    effective_priority: Priority,
    /// Among addresses that are over their share, the lightest is first.
    address_usage: f32,
    priority: Priority,
    /// A class whose traffic has risen much less than its group's is not part of the surge, unless
    /// callers have sessions: it may then be their first request.
    is_in_surge: bool,
    standing: Standing,
}

impl<W> Controller<W> {
    /// Sheds a waiter that has expired or was displaced, or admits the next.
    pub(super) fn dispatch(&mut self, now: Time) -> Option<(W, Result<Permit, Rejection>)> {
        if now >= self.next_sweep_at {
            self.sweep_queues(now);
        }
        loop {
            if let Some((waiter, rejection)) = self.shed_next(now) {
                return Some((waiter, Err(rejection)));
            }
            if !self.may_have_free_permit {
                return None;
            }
            let next = self.select_queue(now);
            self.may_have_free_permit = next.is_some();
            let (key, turn) = next?;
            let entry = self.backlog.pop_next(&key, turn)?;
            if entry.fallback_rank.is_some() && !self.callers.is_confirmed(entry.caller) {
                self.backlog.demote(&key, entry);
                self.unchecked_queues.push(key.for_new_callers());
                continue;
            }
            self.limits.get_class_mut(key.class_index).waiter_count -= 1;
            self.callers.record_dequeue(now, entry.caller);
            let wait = Some((key.flow.get_overall_standing(), now - entry.enqueued_at));
            let permit = self.issue_permit(now, key.class_index, entry.caller);
            return Some((entry.waiter, Ok(Permit { wait, ..permit })));
        }
    }

    fn shed_next(&mut self, now: Time) -> Option<(W, Rejection)> {
        while let Some(&key) = self.unchecked_queues.last() {
            let limits = self.get_queue_limits(&key);
            if let Some((entry, reason)) = self.backlog.pop_rejected(now, &key, &limits) {
                self.limits.get_class_mut(key.class_index).waiter_count -= 1;
                self.callers.record_removal(entry.caller);
                return Some((entry.waiter, self.reject(now, &key, reason)));
            }
            self.unchecked_queues.pop();
        }
        None
    }

    /// Reviews the classes that wait, and schedules a check of their timeouts.
    fn sweep_queues(&mut self, now: Time) {
        self.next_sweep_at = now + SWEEP_INTERVAL;
        self.may_have_free_permit = true;
        self.backlog.remove_idle_queues(now);
        self.backlog.update_progress(now);
        self.unchecked_queues.clear();
        self.unchecked_queues.extend(self.backlog.iter_queues().map(|(&key, _)| key));
        let mut classes: Vec<_> = self.unchecked_queues.iter().map(|key| key.class_index).collect();
        classes.sort_unstable();
        classes.dedup();
        self.limits.admit_ended_burst(now, &classes);
        for class_index in classes {
            self.review_class(now, class_index);
            self.record_saturation(now, class_index);
        }
        let units = CostUnits { limits: &self.limits, fixed_unit: self.get_fixed_cost_unit() };
        self.callers.charge_running_requests(now, |index| units.get(now, index));
        self.update_cohort_threshold(now);
    }

    fn select_queue(&self, now: Time) -> Option<(QueueKey, Turn)> {
        let mut best: Option<(QueueKey, Order)> = None;
        for (key, queue) in self.backlog.iter_queues() {
            let ceiling = self.get_cohort_ceiling(key);
            if ceiling.is_some_and(|ceiling| queue.get_top_rank() > ceiling) {
                continue;
            }
            let claim = self.get_claim(key);
            if best
                .is_some_and(|(_, best)| best.claim.effective_priority < claim.effective_priority)
            {
                continue;
            }
            let limits = self.get_queue_limits(key);
            let order = if ceiling.is_none() && self.backlog.is_starved(now, queue, &limits) {
                Order::for_starved_waiter(claim, queue.get_oldest_age(now))
            } else {
                Order {
                    claim,
                    key_usage: self.callers.get_flow_usage(&key.flow, key.priority).of_key,
                    is_dominant: self.limits.is_dominant(key.class_index, self.permit_count),
                    turn: match ceiling {
                        Some(_) => Turn::Ranked { precedence: Reverse(queue.get_top_precedence()) },
                        None => self.backlog.get_turn(now, key, queue, &limits),
                    },
                }
            };
            if best.is_none_or(|(_, best)| order < best)
                && self.can_dequeue(now, key, queue, &limits)
            {
                best = Some((*key, order));
            }
        }
        best.map(|(key, order)| (key, order.turn))
    }

    fn can_dequeue(
        &self,
        now: Time,
        key: &QueueKey,
        queue: &WaitQueue<W>,
        limits: &QueueLimits,
    ) -> bool {
        if self.options.observe || self.has_free_permit(now, key.class_index) {
            return true;
        }
        if !self.is_adaptive() {
            return false;
        }
        let is_outranked = || {
            let claim = self.get_claim(key);
            self.backlog.iter_queues().any(|(other, _)| {
                // A bystander that has become slow must not keep the others below their share.
                let other_claim = self.get_claim(other);
                self.limits.are_competitors(key.class_index, other.class_index)
                    && other_claim < claim
                    && Claim { is_in_surge: claim.is_in_surge, ..other_claim } < claim
            })
        };
        let may_borrow = self.limits.is_within_share(key.class_index) && !is_outranked();
        let wait = queue.get_oldest_age(now).div_duration_f64(limits.short_timeout);
        let reserve_count = self.count_reserve_permits(key, wait, is_outranked);
        self.limits.can_admit(now, key.class_index, Entitlement { may_borrow, reserve_count })
    }

    /// In a fleet, this gateway's limit may be too small for its part of the important requests.
    /// `wait` is the age of the oldest waiter, in short timeouts.
    fn count_reserve_permits(
        &self,
        key: &QueueKey,
        wait: f64,
        is_outranked: impl Fn() -> bool,
    ) -> u32 {
        let threshold = &self.callers.threshold;
        let is_critical = key.priority == Priority::Critical;
        let may_use_reserve = (key.flow.get_overall_standing() == Standing::Established
            && !threshold.is_overloaded_by_established()
            && wait > 1.0)
            || (is_critical && wait > CRITICAL_RESERVE_WAIT && !is_outranked());
        if !may_use_reserve {
            return 0;
        }
        let count = RESERVE_PERMIT_COUNT * (1 + u32::from(is_critical && wait > 2.0));
        if !threshold.has_fitting_sessions() {
            return count;
        }
        let limit = f64::from(self.limits.get_limit(key.class_index));
        if is_critical {
            return count.saturating_add((MAX_SESSION_RESERVE * limit) as u32);
        }
        if self.limits.get_load(key.class_index) > MAX_SESSION_RESERVE_LOAD {
            return count;
        }
        let ratio = (wait / SESSION_RESERVE_TIMEOUTS).powi(2).min(MAX_SESSION_RESERVE);
        count.max((ratio * limit) as u32)
    }

    fn get_claim(&self, key: &QueueKey) -> Claim {
        let is_over_share = key.flow.get_overall_standing() == Standing::OverShare;
        Claim {
            effective_priority: if is_over_share {
                key.priority.max(Priority::Normal)
            } else {
                key.priority
            },
            address_usage: self.callers.get_flow_usage(&key.flow, key.priority).of_address,
            priority: key.priority,
            is_in_surge: !self.limits.get_class(key.class_index).is_bystander
                || self.callers.threshold.get_ceiling().is_some(),
            standing: key.flow.standing,
        }
    }

    pub(super) fn get_queue_limits(&self, key: &QueueKey) -> QueueLimits {
        compute_queue_limits(
            &self.limits,
            self.options.concurrency,
            key.class_index,
            key.flow.standing,
            self.callers.threshold.has_fitting_sessions(),
            self.backlog.is_overload(),
        )
    }
}
