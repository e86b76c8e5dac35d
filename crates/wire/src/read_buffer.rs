//! The read buffer of an HTTP/1 message or of a tunnel.

use std::cell::Cell;
use std::io;
use std::pin::pin;
use std::task::{Context, Poll};

use bytes::BytesMut;
use tokio::io::AsyncReadExt;

use crate::BufferedStream;

/// Reads start at this size, because most messages are small, and grow while they fill the buffer.
const MIN_READ_BYTES: usize = 8 * 1024;
/// The size of the largest read from an HTTP/1 connection.
pub const MAX_READ_BYTES: usize = 256 * 1024;
/// A remainder below this size, such as a part of a chunk header, is copied out of a large buffer.
const MAX_COPIED_BYTES: usize = 1024;

thread_local! {
    /// Small messages share one buffer, which therefore stays in the CPU cache.
    static RECYCLED_BUFFER: Cell<Option<BytesMut>> = const { Cell::new(None) };
    /// Large messages share another while they wait for input, so that a stalled one holds none.
    static RECYCLED_LARGE_BUFFER: Cell<Option<BytesMut>> = const { Cell::new(None) };
}

pub(crate) struct ReadBuffer {
    pub(crate) bytes: BytesMut,
    read_size: usize,
}

impl ReadBuffer {
    pub(crate) fn new() -> Self {
        Self { bytes: BytesMut::new(), read_size: MIN_READ_BYTES }
    }

    /// Whether a read has filled the buffer, so that larger reads are worthwhile.
    pub(crate) fn has_grown(&self) -> bool {
        self.read_size > MIN_READ_BYTES
    }

    /// Reads from `stream` and returns the byte count. Zero means that the peer closed.
    #[inline]
    pub(crate) fn poll_fill(
        &mut self,
        stream: &mut BufferedStream,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<usize>> {
        if stream.poll_input(cx).is_pending() {
            self.release_while_waiting();
            return Poll::Pending;
        }
        self.poll_read(stream, cx)
    }

    fn poll_read(
        &mut self,
        stream: &mut BufferedStream,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<usize>> {
        if self.bytes.is_empty() && self.read_size == MIN_READ_BYTES {
            self.recycle_if_empty();
            self.bytes = RECYCLED_BUFFER.take().unwrap_or_default();
        } else if self.bytes.is_empty() && self.bytes.capacity() == 0 {
            self.bytes =
                RECYCLED_LARGE_BUFFER.take().unwrap_or_else(|| std::mem::take(&mut self.bytes));
        }
        self.bytes.reserve(self.read_size);
        let read_result = pin!(stream.read_buf(&mut self.bytes)).poll(cx);
        match read_result {
            Poll::Ready(Ok(byte_count)) if byte_count >= self.read_size => {
                self.read_size = (self.read_size * 8).min(MAX_READ_BYTES);
            }
            Poll::Pending => self.release_while_waiting(),
            Poll::Ready(_) => {}
        }
        read_result
    }

    #[inline]
    fn release_while_waiting(&mut self) {
        if self.read_size == MIN_READ_BYTES {
            self.recycle_if_empty();
        } else if self.bytes.len() < MAX_COPIED_BYTES {
            let remainder = BytesMut::from(&self.bytes[..]);
            let mut buffer = std::mem::replace(&mut self.bytes, remainder);
            buffer.clear();
            if buffer.try_reclaim(self.read_size) {
                RECYCLED_LARGE_BUFFER.set(Some(buffer));
            }
        }
    }

    /// Returns to the state of a new buffer, unless bytes remain.
    pub(crate) fn release_if_empty(&mut self) {
        if self.bytes.is_empty() {
            self.recycle_if_empty();
            *self = Self::new();
        }
    }

    /// Releases the buffer for reuse by another message, if it is empty and has not grown.
    #[inline]
    pub(crate) fn recycle_if_empty(&mut self) {
        if self.bytes.capacity() > 0 && self.bytes.is_empty() && self.read_size == MIN_READ_BYTES {
            RECYCLED_BUFFER.set(Some(std::mem::take(&mut self.bytes)));
        }
    }
}
