//! The single timer that enforces all timeouts of a downstream connection.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use seawall_wire::{DeadlineTimer, Socket};
use tokio::time::Instant;

use crate::downstream::connection_state::ConnectionState;

/// The time that a client has to react to a GOAWAY, or to finish a request head, during shutdown.
const CLOSING_GRACE_PERIOD: Duration = Duration::from_secs(1);

/// The timeout that currently applies. A variant's value is a progress counter: a change restarts
/// the timer.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum TimeoutPhase {
    /// Waiting for the next request.
    Idle(u64),
    /// Waiting for the rest of a request head.
    ReadingHead(u64),
    /// Waiting for the client to read.
    WriteStalled(u64),
    /// A request is in progress, and has its own timeouts.
    Processing,
}

/// The inputs from which the timer's deadline was computed.
#[derive(Clone, Copy, PartialEq)]
struct TimerInputs {
    phase: TimeoutPhase,
    is_closing: bool,
}

pub(super) struct ConnectionTimer {
    timer: DeadlineTimer,
    /// `None` after the timer has expired.
    armed_for: Option<TimerInputs>,
    /// The size of the kernel's send queue at the last check, and since when it has had that size.
    undelivered: Option<(u32, Instant)>,
}

impl ConnectionTimer {
    /// `timer` is set for the head of the connection's first request.
    pub(super) fn new(timer: DeadlineTimer) -> Self {
        let inputs = TimerInputs { phase: TimeoutPhase::ReadingHead(0), is_closing: false };
        Self { timer, armed_for: Some(inputs), undelivered: None }
    }

    /// Ready with the phase whose timeout has expired.
    pub(super) fn poll_timeout(
        &mut self,
        cx: &mut Context<'_>,
        connection: &ConnectionState,
        is_closing: bool,
    ) -> Poll<TimeoutPhase> {
        let phase = get_timeout_phase(connection);
        let inputs = TimerInputs { phase, is_closing };
        loop {
            if self.armed_for.replace(inputs) != Some(inputs) {
                self.arm(phase, connection, is_closing);
            }
            ready!(self.timer.poll_expired(cx));
            self.armed_for = None;
            match phase {
                // An HTTP/2 stream may end without waking this task.
                TimeoutPhase::Processing => {}
                TimeoutPhase::Idle(_) if self.is_client_still_reading(connection) => {}
                _ => return Poll::Ready(phase),
            }
        }
    }

    /// Whether the kernel still has data for the client, which has read some within the stall
    /// timeout. After a close, any input from the client would make the kernel discard that data.
    pub(super) fn is_client_still_reading(&mut self, connection: &ConnectionState) -> bool {
        let byte_count = connection.stream.with_socket(Socket::count_undelivered_bytes);
        self.undelivered.take_if(|(previous_count, _)| *previous_count != byte_count);
        let (_, since) = self.undelivered.get_or_insert_with(|| (byte_count, Instant::now()));
        let stall_timeout =
            connection.worker.get_context().runtime_config.config.clients.stall_timeout;
        byte_count > 0 && since.elapsed() < stall_timeout.0
    }

    fn arm(&mut self, phase: TimeoutPhase, connection: &ConnectionState, is_closing: bool) {
        let worker_context = connection.worker.get_context();
        let timeouts = &worker_context.runtime_config.config.clients;
        self.timer.set_deadline(match phase {
            TimeoutPhase::WriteStalled(_) => Instant::now() + timeouts.stall_timeout.0,
            _ if is_closing => Instant::now() + CLOSING_GRACE_PERIOD,
            TimeoutPhase::ReadingHead(_) => Instant::now() + timeouts.head_timeout.0,
            _ => connection.worker.get_next_tick_time() + timeouts.idle_timeout.0,
        });
    }
}

fn get_timeout_phase(connection: &ConnectionState) -> TimeoutPhase {
    let progress = connection.stream.progress();
    let request_count = connection.request_count.get();
    // One stalled HTTP/2 stream among others has a timeout of its own.
    let is_all_backpressured =
        connection.backpressured_count.get() >= connection.active_count.get().max(1);
    if progress.is_blocked || is_all_backpressured {
        TimeoutPhase::WriteStalled(progress.completed_sends)
    } else if connection.active_count.get() > 0 {
        TimeoutPhase::Processing
    } else if request_count == 0 && progress.accepted_writes == 0
        || connection.has_partial_head.get()
    {
        TimeoutPhase::ReadingHead(request_count)
    } else {
        TimeoutPhase::Idle(progress.accepted_writes)
    }
}
