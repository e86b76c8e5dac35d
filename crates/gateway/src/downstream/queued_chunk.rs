//! Response data that h2 has queued for a client.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use seawall_wire::DeadlineTimer;
use tokio::time::Instant;

use super::connection_state::{ActiveRequestGuard, ConnectionState};

/// h2 holds the data until the client opens its flow-control window, also after the response body
/// has been dropped. For that long, the connection counts as waiting for its client.
pub(crate) struct QueuedChunk {
    bytes: Bytes,
    progress: Option<StreamProgress>,
    _backpressure_guard: ActiveRequestGuard,
}

impl QueuedChunk {
    pub(crate) fn new(
        bytes: Bytes,
        connection: &Rc<ConnectionState>,
        progress: Option<StreamProgress>,
    ) -> Self {
        let mut guard = ActiveRequestGuard::new(connection);
        guard.set_backpressured(true);
        Self { bytes, progress, _backpressure_guard: guard }
    }
}

impl Buf for QueuedChunk {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
        if let Some(StreamProgress(sent_bytes)) = &self.progress {
            sent_bytes.update(|total| total + count as u64);
        }
    }
}

/// The bytes that one stream has sent. Each of its queued chunks holds a clone.
#[derive(Clone, Default)]
pub(crate) struct StreamProgress(Rc<Cell<u64>>);

impl StreamProgress {
    /// Waits until data has been queued, and none of it sent, for `stall_timeout`.
    pub(crate) async fn wait_for_stall(&self, stall_timeout: Duration) {
        const CHECK_COUNT: u32 = 4;
        let mut previous_bytes = None;
        let mut stalled_count = 0;
        while stalled_count < CHECK_COUNT {
            DeadlineTimer::new(Instant::now() + stall_timeout / CHECK_COUNT).await;
            let sent_bytes = (Rc::strong_count(&self.0) > 1).then(|| self.0.get());
            let is_stalled = sent_bytes.is_some() && sent_bytes == previous_bytes;
            stalled_count = if is_stalled { stalled_count + 1 } else { 0 };
            previous_bytes = sent_bytes;
        }
    }
}
