//! Bounds what h2 buffers for one connection.
//!
//! Flow control limits the bytes that a peer sends, but h2 stores each DATA frame with about 256
//! bytes of overhead. Its own defense is to close a connection with many small frames, which a
//! stream of short messages to a slow reader also has. Instead, input is read in batches here, and
//! after each batch the unread frames are merged into plain buffers.

use std::cell::{Cell, RefCell};
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, ready};

use h2::RecvStream;
use http::HeaderMap;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::body::{BodyState, Http2Body};
use crate::incoming_body::BodyKind;
use crate::{BufferedStream, IncomingBody};

/// The value for h2's `data_frame_budget`, which a connection with an [`Http2Receiver`] never needs.
pub const DATA_FRAME_BUDGET: usize = usize::MAX / 2;

/// A batch has at most about 6,500 frames, and so under 2 MiB of overhead.
const BATCH_BYTES: usize = 64 * 1024;

/// The state of one connection's input.
#[derive(Default)]
pub struct Http2Receiver {
    batch_bytes: Cell<usize>,
    has_received: Cell<bool>,
    bodies: RefCell<Vec<Weak<RefCell<BodyState>>>>,
}

impl Http2Receiver {
    /// Returns the transport to give to h2.
    pub fn wrap_stream(self: &Rc<Self>, stream: BufferedStream) -> Http2Io {
        Http2Io { stream, receiver: self.clone() }
    }

    /// Returns the body of a request that has `headers`.
    pub fn wrap_body(&self, stream: RecvStream, headers: &HeaderMap) -> IncomingBody {
        match stream.is_end_stream() {
            true => IncomingBody::default(),
            false => IncomingBody(BodyKind::Http2(self.register_body(stream, headers))),
        }
    }

    pub(super) fn register_body(&self, stream: RecvStream, headers: &HeaderMap) -> Http2Body {
        let body = Http2Body::new(stream, headers);
        let mut bodies = self.bodies.borrow_mut();
        if bodies.len() == bodies.capacity() {
            bodies.retain(|body| body.strong_count() > 0);
            let live_count = bodies.len();
            bodies.reserve(live_count);
        }
        bodies.push(body.downgrade());
        body
    }

    /// Must be called each time that the connection has been polled. It begins the next batch.
    pub fn finish_poll(&self, cx: &Context<'_>) {
        if self.batch_bytes.get() >= BATCH_BYTES {
            self.batch_bytes.set(0);
            for body in self.bodies.borrow().iter().filter_map(Weak::upgrade) {
                body.borrow_mut().merge_frames();
            }
            cx.waker().wake_by_ref();
        }
    }

    /// Whether any byte has arrived since the previous call.
    pub(super) fn take_has_received(&self) -> bool {
        self.has_received.take()
    }
}

/// The transport of an HTTP/2 connection.
///
/// h2 flushes after every frame. To batch writes, its flushes and its shutdown have no effect here,
/// and the connection's task flushes the stream once per poll.
pub struct Http2Io {
    stream: BufferedStream,
    receiver: Rc<Http2Receiver>,
}

impl AsyncRead for Http2Io {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { stream, receiver } = &mut *self;
        if receiver.batch_bytes.get() >= BATCH_BYTES {
            return Poll::Pending;
        }
        let previous_length = buf.filled().len();
        ready!(Pin::new(stream).poll_read(cx, buf))?;
        receiver.batch_bytes.update(|count| count + buf.filled().len() - previous_length);
        receiver.has_received.set(true);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Http2Io {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
