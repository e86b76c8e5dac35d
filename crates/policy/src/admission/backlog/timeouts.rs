//! How long a request may wait, and how many may, in each state of the upstream.

use std::time::Duration;

use super::wait_queue::QueueLimits;
use crate::admission::class_state::to_duration;
use crate::admission::limits::{Congestion, Limits};
use crate::admission::{Concurrency, Standing};
use crate::request_class::MIN_LONG_POLL_TIME;

/// The timeout at a saturated upstream whose backlog is too long to be a burst.
pub(in crate::admission) const SATURATED_TIMEOUT: Duration = Duration::from_millis(2500);
/// The timeout while the backlog may be a burst, or may be caused by the limit alone.
pub(super) const BURST_TIMEOUT: Duration = Duration::from_secs(10);
/// Both are at least this many hold times, which is enough for a limit to grow a hundredfold.
const TIMEOUT_HOLD_TIMES: u32 = 16;
/// The timeout under a fixed limit, which cannot grow.
pub(in crate::admission) const FIXED_TIMEOUT: Duration = Duration::from_millis(250);
/// The short timeout is this many hold times, in which every permit is released.
const SHEDDING_HOLD_TIMES: u32 = 2;
/// A lower timeout would turn a scheduling delay into rejections.
const MIN_TIMEOUT: Duration = Duration::from_millis(40);
/// While shedding, a queue holds half a waiter per permit plus this many, for gaps in arrivals.
const SPARE_WAITER_COUNT: usize = 4;
/// The short timeout divided by the wait from which a growing queue is no longer FIFO.
const TIMEOUT_TO_FIFO_TIME: u32 = 8;
/// At a saturated upstream, cancellations start the shedding after this many short timeouts.
const CANCELLATION_FACTOR: u32 = 2;
/// A waiter can count as starved after this many short timeouts.
const STARVATION_FACTOR: u32 = 4;
/// Established callers send in bursts, such as a page's sub-requests. While shedding, their queue
/// has these multiples of the timeout and of the length.
const ESTABLISHED_TIMEOUT_FACTOR: u32 = 4;
const ESTABLISHED_LENGTH_FACTOR: usize = 16;
/// A backlog of sessions that fit the capacity is temporary, so they wait for this many short timeouts.
const SESSION_TIMEOUT_FACTOR: u32 = 8;
/// A session needs all of its requests, so their queue stays FIFO up to this wait, even as it grows.
const SESSION_FIFO_TIME: Duration = Duration::from_secs(2);

pub(in crate::admission) fn compute_queue_limits(
    limits: &Limits,
    concurrency: Concurrency,
    class_index: usize,
    standing: Standing,
    has_sessions: bool,
    is_overload: bool,
) -> QueueLimits {
    let hold_time = to_duration(limits.get_hold_seconds(class_index));
    let is_recovering = limits.get_class(class_index).recovery.is_active();
    let may_be_burst = concurrency == Concurrency::Adaptive
        && limits.get_class(class_index).isolation.is_none()
        && !is_overload;
    let (burst_timeout, limit) = match concurrency {
        Concurrency::Fixed(limit) => (FIXED_TIMEOUT, limit.get()),
        Concurrency::Adaptive => {
            // A group's hold time derives from baselines, which a cold start can underestimate.
            let measured_time = to_duration(limits.get_class(class_index).hold_seconds / 2.0);
            let growth_time = hold_time.max(measured_time).saturating_mul(TIMEOUT_HOLD_TIMES);
            let timeout = match limits.get_congestion(class_index) {
                Congestion::Unproven => BURST_TIMEOUT.max(growth_time),
                Congestion::Saturated if is_recovering => MIN_LONG_POLL_TIME,
                Congestion::Saturated if may_be_burst => BURST_TIMEOUT.max(growth_time),
                Congestion::Saturated => SATURATED_TIMEOUT.max(growth_time),
                Congestion::TimingOut => MIN_TIMEOUT,
            };
            (timeout, limits.get_limit(class_index))
        }
    };
    let short_timeout =
        hold_time.saturating_mul(SHEDDING_HOLD_TIMES).clamp(MIN_TIMEOUT, burst_timeout);
    let scale_timeout = |factor| {
        let factor = if has_sessions { SESSION_TIMEOUT_FACTOR } else { factor };
        short_timeout.saturating_mul(factor).min(burst_timeout)
    };
    let is_unproven = limits.get_congestion(class_index) == Congestion::Unproven;
    let mut queue_limits = QueueLimits {
        burst_timeout,
        ignores_cancellations: is_recovering && concurrency == Concurrency::Adaptive,
        cancellation_timeout: if is_unproven {
            burst_timeout
        } else {
            scale_timeout(CANCELLATION_FACTOR)
        },
        short_timeout,
        shedding_timeout: short_timeout,
        shedding_length: limit as usize / 2 + SPARE_WAITER_COUNT,
        fifo_time: short_timeout / TIMEOUT_TO_FIFO_TIME,
        min_starvation_time: if may_be_burst {
            short_timeout.saturating_mul(STARVATION_FACTOR)
        } else {
            Duration::MAX
        },
    };
    if standing == Standing::Established {
        queue_limits.shedding_timeout = scale_timeout(ESTABLISHED_TIMEOUT_FACTOR);
        queue_limits.shedding_length =
            queue_limits.shedding_length.saturating_mul(ESTABLISHED_LENGTH_FACTOR);
        if has_sessions {
            queue_limits.fifo_time = SESSION_FIFO_TIME;
        }
    }
    queue_limits
}
