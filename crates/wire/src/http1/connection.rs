//! An HTTP/1.1 connection to an endpoint.

use std::pin::Pin;
use std::task::{Context, Waker};
use std::time::Duration;

use tokio::io::{AsyncRead, ReadBuf};
use tokio::time::Instant;

use crate::{BufferedStream, Stream};

/// A poolable connection. It holds no read buffer, because each exchange has its own.
pub(crate) struct Http1Connection {
    pub(crate) stream: BufferedStream,
    /// When it was last returned to the pool. `None` until its first exchange has completed.
    pub(crate) idle_since: Option<Instant>,
}

impl Http1Connection {
    pub(crate) fn new(stream: Stream) -> Self {
        Self { stream: BufferedStream::new(stream), idle_since: None }
    }

    pub(crate) fn idle_time(&self, now: Instant) -> Duration {
        now - self.idle_since.unwrap_or(now)
    }

    /// Whether the runtime has observed neither EOF nor unexpected bytes. This normally makes no
    /// system call.
    pub(crate) fn is_probably_open(&mut self) -> bool {
        if !self.stream.may_have_input() {
            return true;
        }
        let mut cx = Context::from_waker(Waker::noop());
        Pin::new(&mut self.stream).poll_read(&mut cx, &mut ReadBuf::new(&mut [0])).is_pending()
    }
}
