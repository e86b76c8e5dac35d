//! A deadline timer that reuses tokio timers from a thread-local pool.

use std::cell::RefCell;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use tokio::task::coop::unconstrained;
use tokio::time::{Instant, Sleep, sleep_until};

/// The pool's capacity: enough for every request that one worker has in flight.
const MAX_POOLED_TIMERS: usize = 4096;

thread_local! {
    static TIMER_POOL: RefCell<Vec<Pin<Box<Sleep>>>> = const { RefCell::new(Vec::new()) };
}

/// A future that completes at a deadline. It is optimized for deadlines that are often set or
/// extended and rarely reached.
///
/// Invariant: while it is pending, its timer is armed at or before the deadline. A timer that fires
/// early is re-armed, so extending the deadline does not touch the timer wheel. On drop, the timer
/// goes to a thread-local pool while still armed, so a thread must run only one runtime.
pub struct DeadlineTimer {
    deadline: Instant,
    timer: Option<Pin<Box<Sleep>>>,
    /// The data address of the waker that `timer` holds, or 0. While it is held, no other task can
    /// have that address.
    waker_address: usize,
}

impl DeadlineTimer {
    /// Creates a timer that expires at `deadline`. It is armed at the first poll.
    pub fn new(deadline: Instant) -> Self {
        Self { deadline, timer: None, waker_address: 0 }
    }

    /// Changes the deadline. The change takes effect at the next poll.
    pub fn set_deadline(&mut self, deadline: Instant) {
        self.deadline = deadline;
    }

    /// Returns `Ready` if the deadline has passed, and otherwise schedules a wake-up.
    pub fn poll_expired(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let deadline = self.deadline;
        let timer = self.timer.get_or_insert_with(|| {
            TIMER_POOL.with_borrow_mut(Vec::pop).unwrap_or_else(|| Box::pin(sleep_until(deadline)))
        });
        let waker_address = cx.waker().data().addr();
        if timer.deadline() > deadline {
            timer.as_mut().reset(deadline);
        } else if self.waker_address == waker_address && waker_address != 0 && !timer.is_elapsed() {
            return Poll::Pending;
        }
        self.waker_address = 0;
        // Without a budget, the timer returns `Pending` before it takes the waker.
        while pin!(unconstrained(timer.as_mut())).poll(cx).is_ready() {
            if timer.deadline() == deadline {
                return Poll::Ready(());
            }
            timer.as_mut().reset(deadline);
        }
        self.waker_address = waker_address;
        Poll::Pending
    }
}

impl Future for DeadlineTimer {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.poll_expired(cx)
    }
}

impl Drop for DeadlineTimer {
    fn drop(&mut self) {
        let Some(timer) = self.timer.take() else { return };
        // The pool is already destroyed if the thread is exiting.
        let _ = TIMER_POOL.try_with(|pool| {
            let mut pool = pool.borrow_mut();
            if pool.len() < MAX_POOLED_TIMERS {
                pool.push(timer);
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn reused_timer_fires_exactly_at_the_new_deadline() {
        for (dropped_seconds, expected_seconds) in [(5, 20), (20, 5)] {
            let start = Instant::now();
            let instant_after = |seconds| start + Duration::from_secs(seconds);
            let dropped_timer = tokio::time::timeout_at(
                instant_after(1),
                DeadlineTimer::new(instant_after(dropped_seconds)),
            );
            assert!(dropped_timer.await.is_err());
            DeadlineTimer::new(instant_after(expected_seconds)).await;
            assert_eq!(start.elapsed().as_secs(), expected_seconds);
        }
    }
}
