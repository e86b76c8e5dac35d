//! The timestamp that callers pass to every policy.

use std::ops::{Add, Sub};
use std::time::Duration;

/// A timestamp, in nanoseconds since the Unix epoch.
///
/// Its clock is initialized from the wall clock and then runs monotonically, so it differs from the
/// wall clock after a clock step. Callers convert timestamps that leave the process. Threads read
/// the clock before they take a lock, so a policy may see timestamps slightly out of order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(u64);

impl Time {
    /// Later than any real timestamp.
    pub const NEVER: Self = Self(u64::MAX);

    /// Creates a timestamp from nanoseconds since the Unix epoch.
    pub const fn from_nanos(nanos: u64) -> Self {
        Self(nanos)
    }

    /// Nanoseconds since the Unix epoch.
    pub const fn as_nanos(self) -> u64 {
        self.0
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    /// Saturates at [`Time::NEVER`].
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)))
    }
}

impl Sub for Time {
    type Output = Duration;

    /// Saturates at zero if `earlier` is later than `self`.
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}
