//! A stream that coalesces small writes.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::{Socket, Stream, flush_queue};

/// A larger write is not copied into the buffer. It is sent at once, together with the buffered data.
const MAX_COPIED_BYTES: usize = 20 * 1024;
const MAX_BUFFERED_BYTES: usize = 64 * 1024;

/// Enough buffers for two batches of flushes.
const MAX_RECYCLED_COUNT: usize = 256;
/// A larger buffer is not recycled, which bounds the memory of all.
const MAX_RECYCLED_BYTES: usize = 4096;

thread_local! {
    static RECYCLED_BUFFERS: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// A stream with a write buffer. The data written between two flushes takes one system call and one
/// TLS record. Clones share the stream and the buffer.
#[derive(Clone)]
pub struct BufferedStream(Rc<RefCell<BufferedStreamState>>);

/// The write progress of a stream. The counters are monotonic.
#[derive(Clone, Copy, Default)]
pub struct WriteProgress {
    /// The number of writes that the buffered stream has accepted.
    pub accepted_writes: u64,
    /// The number of successful writes to the underlying stream.
    pub completed_sends: u64,
    /// Whether data is pending because the peer is not reading.
    pub is_blocked: bool,
}

pub(crate) struct BufferedStreamState {
    stream: Stream,
    /// Released after each flush, so that an idle connection holds no memory.
    buffer: Vec<u8>,
    sent_bytes: usize,
    progress: WriteProgress,
    /// Whether the last unbuffered write returned `Pending`.
    is_direct_write_pending: bool,
    /// Set while the stream is in the flush queue: the task to wake if the flush is incomplete.
    owner_waker: Option<Waker>,
}

impl BufferedStream {
    /// Wraps `stream` with an empty write buffer.
    pub fn new(stream: Stream) -> Self {
        Self(Rc::new(RefCell::new(BufferedStreamState {
            stream,
            buffer: Vec::new(),
            sent_bytes: 0,
            progress: WriteProgress::default(),
            is_direct_write_pending: false,
            owner_waker: None,
        })))
    }

    /// Returns the current write counters.
    pub fn progress(&self) -> WriteProgress {
        self.0.borrow().progress
    }

    /// Calls `inspect` with the underlying socket.
    pub fn with_socket<T>(&self, inspect: impl FnOnce(&Socket) -> T) -> T {
        inspect(self.0.borrow().stream.socket())
    }

    #[inline]
    pub(crate) fn poll_input(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.0.borrow_mut().stream.poll_input(cx)
    }

    #[inline]
    pub(crate) fn may_have_input(&self) -> bool {
        self.0.borrow().stream.may_have_input()
    }

    /// Defers the flush until all ready tasks have run, to batch it with their flushes.
    ///
    /// Unlike `poll_flush`, it does not wake the task on success, so the task must next wait for
    /// data from its peer.
    pub fn poll_flush_deferred(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut state = self.0.borrow_mut();
        if state.buffer.is_empty() || state.progress.is_blocked {
            if state.buffer.capacity() > 0 && state.buffer.is_empty() {
                state.release_buffer();
            }
            return state.poll_flush(cx);
        }
        if state.owner_waker.replace(cx.waker().clone()).is_none() {
            drop(state);
            flush_queue::enqueue_flush(Rc::downgrade(&self.0));
        }
        Poll::Pending
    }

    /// Lets `write` append to the buffer, whatever its length is. To bound that, a caller must
    /// regularly use `poll_write` or [`Self::poll_capacity`].
    #[inline]
    pub fn append<T>(&self, write: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        let mut state = self.0.borrow_mut();
        state.progress.accepted_writes += 1;
        write(state.acquire_buffer())
    }

    /// Ready unless the buffer is full and the peer is not reading.
    pub fn poll_capacity(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut state = self.0.borrow_mut();
        match state.buffer.len() < MAX_BUFFERED_BYTES {
            true => Poll::Ready(Ok(())),
            false => state.poll_send_buffer(cx),
        }
    }

    /// Whether [`Self::poll_send_file`] may be used.
    pub fn can_send_files(&self) -> bool {
        cfg!(target_os = "linux") && matches!(self.0.borrow().stream, Stream::Plain(_))
    }

    /// Sends the buffered data, and then a part of `range` of `file`. Returns the size of that part.
    pub fn poll_send_file(
        &self,
        cx: &mut Context<'_>,
        file: &File,
        range: Range<u64>,
    ) -> Poll<io::Result<usize>> {
        let state = &mut *self.0.borrow_mut();
        ready!(state.poll_send_buffer(cx))?;
        let poll = state.stream.socket().poll_send_file(cx, file, range);
        state.is_direct_write_pending = poll.is_pending();
        state.progress.is_blocked = poll.is_pending();
        state.progress.completed_sends += u64::from(poll.is_ready());
        poll
    }

    /// Queues all of `bytes` and starts sending them. They are discarded if the peer is not reading
    /// or if they exceed the buffer.
    pub fn try_send(&self, bytes: &[u8]) {
        let mut state = self.0.borrow_mut();
        if !state.progress.is_blocked && state.buffer.len() + bytes.len() <= MAX_BUFFERED_BYTES {
            state.buffer.extend_from_slice(bytes);
            // Bytes that the socket does not accept now are sent by the owner's next flush.
            _ = state.poll_flush(&mut Context::from_waker(Waker::noop()));
        }
    }

    /// Sends the buffered data without blocking, in the same packet as the FIN. Returns whether all
    /// of it was sent, and always `false` for TLS.
    pub fn try_flush_and_shutdown(&self) -> bool {
        let state = &mut *self.0.borrow_mut();
        let Stream::Plain(socket) = &state.stream else { return false };
        if let unsent @ [_, ..] = &state.buffer[state.sent_bytes..] {
            state.sent_bytes += socket.send_and_shutdown(unsent);
        }
        state.sent_bytes == state.buffer.len()
    }
}

impl BufferedStreamState {
    #[inline]
    fn acquire_buffer(&mut self) -> &mut Vec<u8> {
        if self.buffer.capacity() == 0 {
            self.buffer = RECYCLED_BUFFERS.with_borrow_mut(Vec::pop).unwrap_or_default();
        }
        &mut self.buffer
    }

    fn release_buffer(&mut self) {
        self.sent_bytes = 0;
        let mut buffer = std::mem::take(&mut self.buffer);
        buffer.clear();
        RECYCLED_BUFFERS.with_borrow_mut(|buffers| {
            if buffers.len() < MAX_RECYCLED_COUNT
                && (1..=MAX_RECYCLED_BYTES).contains(&buffer.capacity())
            {
                buffers.push(buffer);
            }
        });
    }

    /// Performs the deferred flush. The flush queue calls it.
    pub(crate) fn flush_deferred(&mut self) {
        let Some(owner_waker) = self.owner_waker.take() else { return };
        if !matches!(self.poll_flush(&mut Context::from_waker(&owner_waker)), Poll::Ready(Ok(()))) {
            self.progress.is_blocked = true;
            owner_waker.wake();
        }
    }

    /// Writes the buffered data followed by `direct`. Returns the byte count of the latter.
    fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        direct: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let stream = Pin::new(&mut self.stream);
        let unsent = &self.buffer[self.sent_bytes..];
        let send_result = match direct {
            [] => stream.poll_write(cx, unsent),
            _ if unsent.is_empty() => stream.poll_write_vectored(cx, direct),
            _ => stream.poll_write_vectored(cx, &[&[IoSlice::new(unsent)], direct].concat()),
        };
        self.progress.is_blocked = send_result.is_pending();
        let byte_count @ 1.. = ready!(send_result)? else {
            return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
        };
        self.progress.completed_sends += 1;
        let buffered_count = byte_count.min(unsent.len());
        self.sent_bytes += buffered_count;
        if self.sent_bytes == self.buffer.len() {
            self.release_buffer();
        }
        Poll::Ready(Ok(byte_count - buffered_count))
    }

    fn poll_send_buffer(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.sent_bytes < self.buffer.len() {
            ready!(self.poll_send(cx, &[]))?;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send_buffer(cx))?;
        let flush_result = Pin::new(&mut self.stream).poll_flush(cx);
        // TLS buffers data too. A pending unbuffered write is retried by its caller.
        self.progress.is_blocked = flush_result.is_pending() || self.is_direct_write_pending;
        flush_result
    }

    fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut length = slices.iter().map(|slice| slice.len()).sum();
        if length > MAX_COPIED_BYTES {
            length = 0;
            while length == 0 {
                let send_result = self.poll_send(cx, slices);
                self.is_direct_write_pending = send_result.is_pending();
                length = ready!(send_result)?;
            }
        } else {
            if self.buffer.len() + length > MAX_BUFFERED_BYTES {
                ready!(self.poll_send_buffer(cx))?;
            }
            self.acquire_buffer().reserve(length);
            for slice in slices {
                self.buffer.extend_from_slice(slice);
            }
        }
        self.progress.accepted_writes += 1;
        Poll::Ready(Ok(length))
    }
}

impl AsyncRead for BufferedStream {
    #[inline]
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.borrow_mut().stream).poll_read(cx, buf)
    }
}

impl AsyncWrite for BufferedStream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.0.borrow_mut().poll_write(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.borrow_mut().poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut state = self.0.borrow_mut();
        ready!(state.poll_flush(cx))?;
        Pin::new(&mut state.stream).poll_shutdown(cx)
    }
}
