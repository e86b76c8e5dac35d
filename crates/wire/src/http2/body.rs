//! A body that is received on an HTTP/2 stream.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, Waker, ready};

use bytes::{Bytes, BytesMut};
use h2::RecvStream;
use http::{HeaderMap, header};
use http_body::Frame;

use super::pool::StreamGuard;
use crate::headers;

/// A smaller frame is copied when frames are merged.
const MIN_RETAINED_BYTES: usize = 8 * 1024;

pub(crate) struct Http2Body {
    state: Rc<RefCell<BodyState>>,
    /// From `Content-Length`, which h2 enforces.
    pub(crate) remaining_bytes: Option<u64>,
    /// Set for the response of an endpoint.
    pub(super) stream_guard: Option<Box<StreamGuard>>,
}

/// Invariant: the data in `chunks` and `tail` has not been released to flow control, so the stream's
/// window bounds it.
pub(super) struct BodyState {
    stream: RecvStream,
    /// Data that was taken from h2 and has not been read. `tail` follows it.
    chunks: VecDeque<Bytes>,
    tail: BytesMut,
    /// Set while the reader waits for data.
    waker: Option<Waker>,
}

impl Http2Body {
    pub(super) fn new(stream: RecvStream, headers: &HeaderMap) -> Self {
        let state =
            BodyState { stream, chunks: VecDeque::new(), tail: BytesMut::new(), waker: None };
        let content_length = headers.get(header::CONTENT_LENGTH);
        Self {
            state: Rc::new(RefCell::new(state)),
            remaining_bytes: content_length
                .and_then(|value| headers::parse_decimal(value.as_bytes())),
            stream_guard: None,
        }
    }

    pub(crate) fn get_upload_handle(&self) -> UploadHandle {
        UploadHandle(self.state.clone())
    }

    pub(super) fn downgrade(&self) -> Weak<RefCell<BodyState>> {
        Rc::downgrade(&self.state)
    }

    /// Puts back the first data of the stream, which has not been released to flow control.
    pub(super) fn unread(&self, data: Bytes) {
        self.state.borrow_mut().chunks.push_front(data);
    }

    /// A body of known length may still be followed by trailers.
    pub(crate) fn is_end_stream(&self) -> bool {
        let state = self.state.borrow();
        state.chunks.is_empty() && state.tail.is_empty() && state.stream.is_end_stream()
    }

    pub(crate) fn poll_frame(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Frame<Bytes>>, h2::Error>> {
        let state = &mut *self.state.borrow_mut();
        let Some(data) = ready!(state.poll_data(cx)).transpose()? else {
            let trailers = ready!(state.stream.poll_trailers(cx))?;
            return Poll::Ready(Ok(trailers.map(Frame::trailers)));
        };
        // This fails only for a stream that has been reset.
        let _ = state.stream.flow_control().release_capacity(data.len());
        if let Some(remaining_bytes) = &mut self.remaining_bytes {
            *remaining_bytes = remaining_bytes.saturating_sub(data.len() as u64);
        }
        Poll::Ready(Ok(Some(Frame::data(data))))
    }
}

impl Drop for Http2Body {
    fn drop(&mut self) {
        // An endpoint that has sent its whole response may still expect the rest of the request.
        if self.is_end_stream()
            && let Some(stream_guard) = &mut self.stream_guard
        {
            stream_guard.detach_upload();
        }
    }
}

/// Keeps the stream of a request open after its body has been dropped.
pub struct UploadHandle(Rc<RefCell<BodyState>>);

impl UploadHandle {
    /// Discards the rest of an abandoned body, and never finishes if that exceeds `max_bytes`. The
    /// stream is reset once this is dropped, and some clients lose a response that a reset follows
    /// at once.
    pub async fn discard_body(self, max_bytes: usize) {
        if Rc::strong_count(&self.0) > 1 {
            return;
        }
        let mut discarded_bytes = 0;
        while let Some(Ok(data)) = poll_fn(|cx| self.0.borrow_mut().poll_data(cx)).await {
            discarded_bytes += data.len();
            let _ = self.0.borrow_mut().stream.flow_control().release_capacity(data.len());
            if discarded_bytes > max_bytes {
                return std::future::pending().await;
            }
        }
    }
}

impl BodyState {
    fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, h2::Error>>> {
        if let Some(data) = self.chunks.pop_front().or_else(|| self.take_tail()) {
            return Poll::Ready(Some(Ok(data)));
        }
        let poll = self.stream.poll_data(cx);
        self.waker = poll.is_pending().then(|| cx.waker().clone());
        poll
    }

    fn take_tail(&mut self) -> Option<Bytes> {
        (!self.tail.is_empty()).then(|| std::mem::take(&mut self.tail).freeze())
    }

    /// Takes all DATA frames from h2. It has already woken the reader for them, and repeats an
    /// error or the end of the data at the next poll.
    pub(super) fn merge_frames(&mut self) {
        let waker = self.waker.clone();
        let mut cx = Context::from_waker(waker.as_ref().unwrap_or(Waker::noop()));
        while let Poll::Ready(Some(Ok(data))) = self.stream.poll_data(&mut cx) {
            if data.len() < MIN_RETAINED_BYTES {
                self.tail.extend_from_slice(&data);
            } else {
                let tail = self.take_tail();
                self.chunks.extend(tail.into_iter().chain([data]));
            }
        }
    }
}

impl Drop for BodyState {
    /// The connection's window must not wait for the stream's other direction to end.
    fn drop(&mut self) {
        let unread_bytes = self.chunks.iter().map(Bytes::len).sum::<usize>() + self.tail.len();
        if unread_bytes > 0 {
            let _ = self.stream.flow_control().release_capacity(unread_bytes);
        }
    }
}
