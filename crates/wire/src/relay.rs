//! One direction of a tunnel.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Buf;
use tokio::io::AsyncWrite;

use crate::BufferedStream;
use crate::read_buffer::ReadBuffer;

/// Copies bytes from one stream to another. It holds no buffer while it is idle.
pub struct Relay {
    reader: BufferedStream,
    writer: BufferedStream,
    buffer: ReadBuffer,
    state: RelayState,
    copied_bytes: u64,
    has_failed: bool,
}

#[derive(PartialEq)]
enum RelayState {
    Copying,
    ShuttingDown,
    Finished,
}

impl Relay {
    /// `read_ahead` has already been read from `reader`, and is written first.
    pub fn new(reader: BufferedStream, read_ahead: &[u8], writer: BufferedStream) -> Self {
        let mut buffer = ReadBuffer::new();
        buffer.bytes.extend_from_slice(read_ahead);
        Self {
            reader,
            writer,
            buffer,
            state: RelayState::Copying,
            copied_bytes: 0,
            has_failed: false,
        }
    }

    /// The number of bytes that the writer has accepted.
    pub fn get_copied_bytes(&self) -> u64 {
        self.copied_bytes
    }

    /// Whether a read or a write has failed.
    pub fn has_failed(&self) -> bool {
        self.has_failed
    }

    /// Ready once the reader has ended and the writer has been shut down, or a write has failed.
    /// What was read before a failed read is still delivered.
    pub fn poll_copy(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.has_failed |= ready!(self.poll_until_end(cx)).is_err();
        self.state = RelayState::Finished;
        Poll::Ready(())
    }

    fn poll_until_end(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.state == RelayState::Copying {
            while !self.buffer.bytes.is_empty() {
                let written =
                    ready!(Pin::new(&mut self.writer).poll_write(cx, &self.buffer.bytes))?;
                self.buffer.bytes.advance(written);
                self.copied_bytes += written as u64;
            }
            match self.buffer.poll_fill(&mut self.reader, cx) {
                Poll::Ready(Ok(1..)) => {}
                Poll::Ready(end) => {
                    self.has_failed = end.is_err();
                    self.state = RelayState::ShuttingDown;
                }
                Poll::Pending => {
                    self.buffer.release_if_empty();
                    ready!(self.writer.poll_flush_deferred(cx))?;
                    return Poll::Pending;
                }
            }
        }
        if self.state == RelayState::ShuttingDown {
            ready!(Pin::new(&mut self.writer).poll_shutdown(cx))?;
        }
        Poll::Ready(Ok(()))
    }
}
