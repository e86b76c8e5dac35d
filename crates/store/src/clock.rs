//! The process's monotonic clock. It reads tokio's clock, so a test can pause it.
//!
//! It starts at the wall clock's time and ignores later steps, so its values mean nothing outside
//! the process. Convert with [`to_wall`] whatever is stored, sent or displayed.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use seawall_policy::Time;
use tokio::time::Instant;

/// One point in time in both representations.
struct ClockOrigin {
    instant: Instant,
    time: Time,
}

/// Read once, so that later steps of the wall clock do not affect [`now`].
static ORIGIN: LazyLock<ClockOrigin> = LazyLock::new(|| {
    let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or(Duration::ZERO);
    // Taken from the unpaused clock and backdated, because a paused runtime may be ahead of other
    // runtimes or behind them.
    let now = Instant::from_std(std::time::Instant::now());
    let origin = now.checked_sub(Duration::from_hours(1).min(since_epoch)).unwrap_or(now);
    ClockOrigin { instant: origin, time: Time::default() + (since_epoch - (now - origin)) }
});

/// Smaller changes of the offset between the clocks are treated as measurement noise.
const MIN_STEP: Duration = Duration::from_millis(10);

/// Returns the current monotonic time.
#[inline]
pub fn now() -> Time {
    from_instant(Instant::now())
}

/// Returns the wall clock time, which can step. Use it for schedules and persistent timestamps.
pub fn read_wall_clock() -> Time {
    Time::default() + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Converts a monotonic time to wall clock time, using the current offset between the clocks.
pub fn to_wall(monotonic_time: Time) -> Time {
    Time::from_nanos(monotonic_time.as_nanos().saturating_add_signed(measure_offset_nanos()))
}

/// The inverse of [`to_wall`].
pub fn from_wall(wall_time: Time) -> Time {
    Time::from_nanos(wall_time.as_nanos().saturating_sub_signed(measure_offset_nanos()))
}

/// The wall clock minus this clock. It is constant between steps, so conversions are repeatable.
fn measure_offset_nanos() -> i64 {
    static OFFSET_NANOS: AtomicI64 = AtomicI64::new(0);
    let read_unpaused = || from_instant(Instant::from_std(std::time::Instant::now()));
    let before = read_unpaused();
    let measured = read_wall_clock().as_nanos().wrapping_sub(before.as_nanos()).cast_signed();
    // The thread may have been preempted between the two reads.
    let uncertainty = read_unpaused() - before;
    let previous = OFFSET_NANOS.load(Relaxed);
    if Duration::from_nanos(measured.abs_diff(previous)) <= MIN_STEP + uncertainty {
        return previous;
    }
    OFFSET_NANOS.store(measured, Relaxed);
    measured
}

/// Converts a tokio `Instant` to a monotonic time.
#[inline]
pub fn from_instant(instant: Instant) -> Time {
    ORIGIN.time + (instant - ORIGIN.instant)
}

/// The inverse of [`from_instant`].
#[inline]
pub fn to_instant(monotonic_time: Time) -> Instant {
    ORIGIN.instant + (monotonic_time - ORIGIN.time)
}
