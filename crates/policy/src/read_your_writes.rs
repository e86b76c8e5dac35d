//! Read-your-writes consistency without shared state: the caller sends the time of its last write.

use std::time::Duration;

use crate::Time;

/// How far the clock of the gateway that timestamped the write may be ahead of the local clock.
const MAX_CLOCK_SKEW: Duration = Duration::from_secs(5);

/// Whether a read must go to the write backend, because the caller-supplied `written_at` is within
/// `window`.
///
/// A future timestamp is rejected, so no single value pins a caller for much longer than `window`.
pub fn is_recent_write(now: Time, written_at: Time, window: Duration) -> bool {
    written_at - now <= MAX_CLOCK_SKEW && now - written_at < window
}
