//! Timer for request pacing on systems without timerfd.

use std::io;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

/// Uses tokio's timer, and reports its wakeup delay of up to one millisecond.
pub(super) struct Pacer;

impl Pacer {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self)
    }

    /// Never returns before `deadline`. Returns the wakeup delay, or zero if it did not sleep.
    pub(super) async fn wait_until(&self, deadline: Instant) -> io::Result<Duration> {
        if deadline <= Instant::now() {
            return Ok(Duration::ZERO);
        }
        sleep_until(deadline).await;
        Ok(deadline.elapsed())
    }
}
