//! High-resolution timer for request pacing, based on Linux's timerfd.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::Instant;

/// At high rates, all arrivals within this interval share one wakeup.
const MIN_SLEEP: Duration = Duration::from_micros(50);

/// A kernel timer. tokio's timer has millisecond resolution, which would inflate measured latency.
pub(super) struct Pacer {
    timer: AsyncFd<OwnedFd>,
}

impl Pacer {
    #[expect(unsafe_code, reason = "tokio has no safe way to wait for a timer's descriptor")]
    pub(super) fn new() -> io::Result<Self> {
        let flags = TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC;
        let descriptor = timerfd_create(TimerfdClockId::Monotonic, flags)?;
        // SAFETY: the `AsyncFd` owns the descriptor, and nothing closes or replaces it.
        let timer = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?;
        Ok(Self { timer })
    }

    /// Never returns before `deadline`. Returns the wakeup delay, or zero if it did not sleep.
    pub(super) async fn wait_until(&self, deadline: Instant) -> io::Result<Duration> {
        let mut wakeup_delay = Duration::ZERO;
        while let Some(remaining) = deadline.checked_duration_since(Instant::now()) {
            let it_value = remaining.max(MIN_SLEEP).try_into().map_err(io::Error::other)?;
            let one_shot = Itimerspec { it_interval: Timespec::default(), it_value };
            // Setting the timer also clears its previous expiration, so no read is needed.
            timerfd_settime(self.timer.get_ref(), TimerfdTimerFlags::empty(), &one_shot)?;
            self.timer.readable().await?.clear_ready();
            wakeup_delay = deadline.elapsed();
        }
        Ok(wakeup_delay)
    }
}
