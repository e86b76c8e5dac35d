//! All requests that wait for a permit of one upstream.

mod progress;
mod timeouts;
mod wait_queue;

use std::cmp::Reverse;
use std::time::Duration;

use rustc_hash::FxHashMap;

use progress::{Progress, Trend};
pub(super) use timeouts::{FIXED_TIMEOUT, SATURATED_TIMEOUT, compute_queue_limits};
pub(super) use wait_queue::{Entry, QueueLimits, WaitQueue};

use super::callers::Flow;
use super::{Priority, ShedReason, Standing};
use crate::Time;

/// Bounds the memory of all queues, and is the largest burst that is certain to be served. Beyond
/// it, each queue still takes as many waiters as it would while shedding.
const MAX_WAITER_COUNT: usize = 16_384;
/// No queue takes a waiter beyond this total.
const HARD_MAX_WAITER_COUNT: usize = 2 * MAX_WAITER_COUNT;
const MAX_SEPARATE_QUEUE_COUNT: usize = 128;
/// A rank that is worse by 1 counts as an arrival this many hold times earlier.
const RANK_HOLD_TIMES: f64 = 10.0;
const MIN_RANK_SECONDS: f64 = 0.2;
const MAX_RANK_SECONDS: f64 = 2.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct QueueKey {
    pub(super) class_index: usize,
    pub(super) priority: Priority,
    pub(super) flow: Flow,
}

impl QueueKey {
    /// The queue of the new callers that have the same class and priority.
    pub(super) fn for_new_callers(self) -> Self {
        Self { flow: Flow::within_share(Standing::New), ..self }
    }
}

/// Identifies a queued request.
#[derive(Debug)]
pub struct Ticket {
    pub(super) key: QueueKey,
    id: u64,
}

/// The position of a queue's next waiter among those of equal queues. A lower one is served first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Turn {
    Fifo { age: Reverse<Duration> },
    Ranked { precedence: Reverse<Time> },
}

/// Invariant: a queue exists while it has a waiter or is shedding, and until the next sweep.
pub(super) struct Backlog<W> {
    queues: FxHashMap<QueueKey, WaitQueue<W>>,
    /// Indexed by overall standing.
    waiter_counts: [usize; Standing::ALL.len()],
    trends: [Trend; Standing::ALL.len()],
    progress: Progress,
    next_id: u64,
    /// The penalty for a rank of 1, in seconds.
    rank_seconds: f64,
}

impl<W> Default for Backlog<W> {
    fn default() -> Self {
        Self {
            queues: FxHashMap::default(),
            waiter_counts: Default::default(),
            trends: Default::default(),
            progress: Progress::default(),
            next_id: 0,
            rank_seconds: 0.0,
        }
    }
}

impl<W> Backlog<W> {
    #[inline]
    pub(super) fn get_waiter_count(&self) -> usize {
        self.waiter_counts.iter().sum()
    }

    /// The waiter's queue, which is not the ticket's after [`Self::demote`], and when it was
    /// enqueued. `None` once it has been admitted or shed.
    pub(super) fn find_waiter(&self, ticket: &Ticket) -> Option<(QueueKey, &WaitQueue<W>, Time)> {
        [ticket.key, ticket.key.for_new_callers()].into_iter().find_map(|key| {
            let queue = self.queues.get(&key)?;
            Some((key, queue, queue.get_enqueue_time(ticket.id)?))
        })
    }

    /// The queues that have a waiter.
    pub(super) fn iter_queues(&self) -> impl Iterator<Item = (&QueueKey, &WaitQueue<W>)> {
        self.queues.iter().filter(|(_, queue)| queue.get_waiter_count() > 0)
    }

    /// The arrival time minus a penalty for `rank`. The scale of the penalty rarely changes while
    /// requests wait, because a change reorders them.
    pub(super) fn compute_precedence(&mut self, now: Time, rank: f64, hold_seconds: f64) -> Time {
        let rank_seconds =
            (RANK_HOLD_TIMES * hold_seconds).clamp(MIN_RANK_SECONDS, MAX_RANK_SECONDS);
        if self.get_waiter_count() == 0 || 8.0 * rank_seconds < self.rank_seconds {
            self.rank_seconds = rank_seconds;
        }
        self.subtract_penalty(now, rank)
    }

    fn subtract_penalty(&self, time: Time, rank: f64) -> Time {
        Time::from_nanos(time.as_nanos().saturating_sub((rank * self.rank_seconds * 1e9) as u64))
    }

    /// Bounds the number of queues, all of which are compared for each free permit. Beyond it, the
    /// further addresses that are over their share wait together.
    pub(super) fn resolve_key(&self, key: QueueKey) -> QueueKey {
        if self.queues.len() < MAX_SEPARATE_QUEUE_COUNT || self.queues.contains_key(&key) {
            return key;
        }
        QueueKey { flow: key.flow.merge_heavy_callers(), ..key }
    }

    /// Unless the queue is full, enqueues the entry that `create_entry` returns for an id and a
    /// dequeue count.
    pub(super) fn push(
        &mut self,
        now: Time,
        key: QueueKey,
        limits: &QueueLimits,
        precedence: Time,
        create_entry: impl FnOnce(u64, u64) -> Entry<W>,
    ) -> Result<Ticket, ShedReason> {
        let total_count = self.get_waiter_count();
        if total_count >= HARD_MAX_WAITER_COUNT {
            return Err(ShedReason::QueueFull);
        }
        let queue = self.queues.entry(key).or_default();
        queue
            .check_capacity(now, limits, precedence, total_count < MAX_WAITER_COUNT)
            .inspect_err(|_| self.progress.trend.record_loss(now))?;
        self.next_id += 1;
        queue.push(create_entry(self.next_id, self.progress.dequeue_count));
        let index = get_standing_index(&key);
        self.waiter_counts[index] += 1;
        self.trends[index].record_length(now, self.waiter_counts[index]);
        self.progress.trend.record_length(now, total_count + 1);
        Ok(Ticket { key, id: self.next_id })
    }

    /// Puts a waiter that has left the queue of `key` among the new callers, at its fallback rank.
    pub(super) fn demote(&mut self, key: &QueueKey, mut entry: Entry<W>) {
        entry.rank = entry.fallback_rank.take().unwrap_or(entry.rank);
        entry.precedence = self.subtract_penalty(entry.enqueued_at, entry.rank);
        self.queues.entry(key.for_new_callers()).or_default().push(entry);
        self.waiter_counts[Standing::New as usize] += 1;
    }

    pub(super) fn cancel(&mut self, now: Time, ticket: &Ticket) -> Option<Entry<W>> {
        let (key, ..) = self.find_waiter(ticket)?;
        let index = get_standing_index(&key);
        let (entry, was_oldest) = self.queues.get_mut(&key)?.cancel(now, ticket.id)?;
        self.waiter_counts[index] -= 1;
        if was_oldest {
            self.record_loss(now, index);
        }
        Some(entry)
    }

    pub(super) fn pop_rejected(
        &mut self,
        now: Time,
        key: &QueueKey,
        limits: &QueueLimits,
    ) -> Option<(Entry<W>, ShedReason)> {
        let rejected = self.queues.get_mut(key)?.pop_rejected(now, limits)?;
        self.waiter_counts[get_standing_index(key)] -= 1;
        self.record_loss(now, get_standing_index(key));
        Some(rejected)
    }

    fn record_loss(&mut self, now: Time, standing_index: usize) {
        self.trends[standing_index].record_loss(now);
        self.progress.trend.record_loss(now);
    }

    pub(super) fn update_progress(&mut self, now: Time) {
        let length = self.get_waiter_count();
        let oldest_entries = self.queues.values().filter_map(WaitQueue::get_oldest);
        if let Some(oldest) = oldest_entries.min_by_key(|entry| entry.id) {
            self.progress.update(now, oldest, length);
        }
    }

    /// Whether the backlog is too long to be a burst, as of the latest [`Self::update_progress`].
    pub(super) fn is_overload(&self) -> bool {
        self.progress.is_overload
    }

    /// Whether the oldest waiter of `queue` has been overtaken for long enough.
    pub(super) fn is_starved(&self, now: Time, queue: &WaitQueue<W>, limits: &QueueLimits) -> bool {
        self.progress.is_starved(now, queue.get_oldest_age(now), limits)
    }

    pub(super) fn get_turn(
        &self,
        now: Time,
        key: &QueueKey,
        queue: &WaitQueue<W>,
        limits: &QueueLimits,
    ) -> Turn {
        if queue.is_fifo(now, limits, &self.trends[get_standing_index(key)]) {
            Turn::Fifo { age: Reverse(queue.get_oldest_age(now)) }
        } else {
            Turn::Ranked { precedence: Reverse(queue.get_top_precedence()) }
        }
    }

    pub(super) fn pop_next(&mut self, key: &QueueKey, turn: Turn) -> Option<Entry<W>> {
        let entry = self.queues.get_mut(key)?.pop_next(matches!(turn, Turn::Fifo { .. }))?;
        self.progress.dequeue_count += 1;
        self.waiter_counts[get_standing_index(key)] -= 1;
        Some(entry)
    }

    /// Records that a client gave up on a request that had waited with this standing.
    pub(super) fn record_late_admission(&mut self, now: Time, standing: Standing) {
        self.trends[standing as usize].abandoned_at = Some(now);
        self.progress.trend.record_loss(now);
    }

    pub(super) fn remove_idle_queues(&mut self, now: Time) {
        self.queues.retain(|_, queue| queue.get_waiter_count() > 0 || queue.is_shedding(now));
    }
}

fn get_standing_index(key: &QueueKey) -> usize {
    key.flow.get_overall_standing() as usize
}
