//! The process's monotonic and wall clocks.

use seawall_policy::Time;
pub(crate) use seawall_store::clock::{
    from_instant, from_wall, now, read_wall_clock, to_instant, to_wall,
};

/// Converts `time`, which must be a wall clock time.
pub(crate) fn to_timestamp(time: Time) -> jiff::Timestamp {
    jiff::Timestamp::from_nanosecond(time.as_nanos().into()).unwrap_or(jiff::Timestamp::MAX)
}
