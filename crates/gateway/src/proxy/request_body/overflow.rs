//! Decides whether a request body that the buffer budget has no space for waits, is streamed or is
//! rejected.

use std::time::Duration;

use bytes::Bytes;
use seawall_policy::refusal::Refusal;
use tokio::time::sleep;

use super::ReplayBody;
use crate::buffer::{ByteQueue, PushError};
use crate::proxy::require;
use crate::upstream::Upstream;

/// A body that has sent this much needs no overflow permit to be streamed. To hold a worker that
/// way costs a client as much as to keep it busy.
const MIN_OVERFLOW_BYTES: u64 = 16 << 20;

/// How often a body that waits for the budget tries again.
pub(super) const BUDGET_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// A shorter wait is not checked for a deadlock, because a request that ends may free the space.
const DEADLOCK_TIMEOUT: Duration = Duration::from_secs(1);

/// Waits until `queue` has taken `data`, or until its body may be streamed. `data` then keeps the
/// rest. With `needs_length`, the body is streamed only if it can never fit.
pub(super) async fn push_or_overflow(
    queue: &mut ByteQueue,
    data: &mut Bytes,
    needs_length: bool,
    max_wait: Duration,
) -> Result<(), Refusal> {
    let mut waited = Duration::ZERO;
    while let Err(error) = queue.push_back(data) {
        let may_stream = !needs_length || queue.exceeds_client_capacity(data.len(), &error);
        // Each client may stream one body, or its partial bodies could wait for each other forever.
        if may_stream
            && (matches!(error, PushError::Disk(_))
                || queue.get_length() >= MIN_OVERFLOW_BYTES
                || queue.try_acquire_overflow_permit())
        {
            break;
        }
        queue.set_waiting(!may_stream);
        let is_deadlocked = waited >= DEADLOCK_TIMEOUT && queue.check_deadlock(&error);
        require(waited < max_wait && !is_deadlocked, Refusal::BufferFull)?;
        sleep(BUDGET_POLL_INTERVAL).await;
        waited += BUDGET_POLL_INTERVAL;
    }
    queue.set_waiting(false);
    Ok(())
}

impl ReplayBody {
    /// Rejects a body that has overflowed without a length, if `upstream` may read it as empty.
    #[inline]
    pub(in crate::proxy) fn check_length_requirement(
        &self,
        upstream: &Upstream,
    ) -> Result<(), Refusal> {
        if !self.state.borrow().has_overflowed_without_length {
            return Ok(());
        }
        let is_accepted = upstream.accepts_chunked_bodies();
        upstream.log_warning(format_args!(
            "a request body without a length exceeds `[buffers]` after {} bytes, so it {}",
            self.count_received_bytes(),
            match is_accepted {
                true => "is sent chunked; an upstream that needs Content-Length reads it as empty",
                false => {
                    "gets 411, because the upstream is a WSGI server or has not responded yet; \
                     raise `buffers.disk`, or set `buffering = \"off\"` if it reads chunked bodies"
                }
            }
        ));
        require(is_accepted, Refusal::LengthRequired)
    }
}
