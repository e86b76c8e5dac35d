//! A waiting room that stores no queue.
//!
//! A leaky bucket assigns each new caller the next free admission time, which the caller holds in a
//! ticket. Admission times never decrease, so the order is FIFO.

use std::time::Duration;

use crate::Time;
use crate::rate_limit::Quota;

/// How long a ticket stays valid after it is due. Browsers throttle the timers of a background tab
/// to one per minute.
const TICKET_GRACE_PERIOD: Duration = Duration::from_mins(2);

/// The admission rate and the maximum wait of a waiting room.
#[derive(Clone, Copy, Debug)]
pub struct WaitingRoomPolicy {
    queue: Quota,
    /// The part of the bucket's delay that is waived, so that a burst is admitted immediately.
    burst_allowance: Duration,
}

/// The status of a ticket at one instant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TicketStatus {
    /// The ticket is not due yet.
    Queued {
        /// The estimated queue position, starting at 1.
        position: u64,
        /// The time until the ticket is due.
        wait: Duration,
    },
    /// The ticket is due and valid.
    Due,
    /// The grace period has ended.
    Expired,
}

impl WaitingRoomPolicy {
    /// Admits `count` callers per `period`, and up to `burst` at once if the queue is empty.
    /// Callers that would wait longer than `max_wait` get no ticket.
    pub fn new(count: u32, period: Duration, burst: u32, max_wait: Duration) -> Self {
        let burst_allowance = period.saturating_mul(burst.saturating_sub(1)) / count.max(1);
        let queue = Quota::leaky_bucket(count, period, max_wait.saturating_add(burst_allowance));
        Self { queue, burst_allowance }
    }

    /// The leaky bucket that new callers are charged to.
    pub fn queue_quota(&self) -> &Quota {
        &self.queue
    }

    /// The quota of one ticket: a single use, recorded for much longer than the ticket is valid.
    pub fn get_ticket_quota() -> Quota {
        Quota::fixed_window(1, 2 * TICKET_GRACE_PERIOD)
    }

    /// The admission time of a new caller, given the `delay` that the leaky bucket returned.
    pub fn get_due_time(&self, now: Time, delay: Duration) -> Time {
        now + delay.saturating_sub(self.burst_allowance)
    }

    /// The status at `now` of a ticket that is due at `due_at`.
    pub fn get_ticket_status(&self, now: Time, due_at: Time) -> TicketStatus {
        if now < due_at {
            let wait = due_at - now;
            let position = (wait.as_secs_f64() * self.queue.rate()).round().max(1.0) as u64;
            TicketStatus::Queued { position, wait }
        } else if now - due_at <= TICKET_GRACE_PERIOD {
            TicketStatus::Due
        } else {
            TicketStatus::Expired
        }
    }
}
