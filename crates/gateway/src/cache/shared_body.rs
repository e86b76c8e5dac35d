//! A response body that is read from the upstream once, copied, and streamed to many readers.
//!
//! The copy advances at the upstream's pace, whatever the readers do. If it is abandoned, because
//! the body exceeds its size limit or deadline, the readers still get the whole body: the buffer
//! becomes a sliding window that advances at the pace of the slowest reader.

use std::ops::Range;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::{Buf, Bytes, BytesMut};
use http::HeaderMap;
use http_body::{Frame, SizeHint};
use parking_lot::Mutex;
use seawall_wire::Error;
use slab::Slab;

pub(crate) type FrameResult = Option<Result<Frame<Bytes>, Error>>;

/// The largest chunk that a reader copies out of the buffer.
const MAX_CHUNK_BYTES: usize = 64 * 1024;

/// The size of the sliding window after the copy has been abandoned.
const WINDOW_BYTES: usize = 256 * 1024;

/// A body that is being copied. Readers on any thread can subscribe to it.
#[derive(Clone)]
pub(crate) struct SharedBody {
    pub state: Arc<Mutex<BufferState>>,
    /// In bytes, if the upstream declared it.
    pub length: Option<usize>,
}

impl SharedBody {
    /// A reader from the first byte. Returns `None` once the copy has been abandoned.
    pub(crate) fn subscribe(&self) -> Option<SharedBodyReader> {
        let mut state = self.state.lock();
        let id = (!state.is_abandoned).then(|| state.cursors.insert(Cursor::default()))?;
        Some(SharedBodyReader {
            state: self.state.clone(),
            id,
            range_end: None,
            length: self.length,
        })
    }
}

/// Invariant: `buffer` holds every received byte from the lowest cursor on.
#[derive(Default)]
pub(crate) struct BufferState {
    pub buffer: BytesMut,
    /// The offset in the body of the first byte of `buffer`. Zero until the copy is abandoned.
    pub buffer_offset: usize,
    pub end: Option<BodyEnd>,
    pub is_abandoned: bool,
    pub cursors: Slab<Cursor>,
    /// Set only after the copy is abandoned, when the writer waits for the readers.
    pub writer_waker: Option<Waker>,
}

#[derive(Default)]
pub(crate) struct Cursor {
    offset: usize,
    /// Set while the reader waits for data.
    waker: Option<Waker>,
    /// The reader stalled while others waited, and its data has been discarded.
    is_evicted: bool,
}

pub(crate) enum BodyEnd {
    /// The finished copy, which replaces the buffer.
    Copied(Bytes),
    Complete(Option<HeaderMap>),
    Failed(String),
}

impl BufferState {
    pub(crate) fn append(&mut self, next: FrameResult) {
        match next.map(|frame| frame.map(Frame::into_data)) {
            Some(Ok(Ok(data))) => self.buffer.extend_from_slice(&data),
            Some(Ok(Err(frame))) => self.end = Some(BodyEnd::Complete(frame.into_trailers().ok())),
            Some(Err(error)) => self.end = Some(BodyEnd::Failed(error.to_string())),
            None => self.end = Some(BodyEnd::Complete(None)),
        }
        self.wake_readers();
    }

    pub(crate) fn wake_readers(&mut self) {
        for (_, cursor) in &mut self.cursors {
            if let Some(waker) = cursor.waker.take() {
                waker.wake();
            }
        }
    }

    fn wake_writer(&mut self) {
        if let Some(waker) = self.writer_waker.take() {
            waker.wake();
        }
    }

    /// Moves the buffer into an allocation of exactly its size, which the caller may store. `guard`
    /// is dropped with that allocation.
    pub(crate) fn freeze(&mut self, guard: impl Send + 'static) -> Bytes {
        let buffer = std::mem::take(&mut self.buffer);
        let is_exact = buffer.len() == buffer.capacity();
        let body = if is_exact { buffer.freeze() } else { Bytes::copy_from_slice(&buffer) };
        let body = seawall_wire::attach_guard(body, guard);
        self.end = Some(BodyEnd::Copied(body.clone()));
        body
    }

    /// Discards what every reader has read. Ready with `true` when the window has space, and with
    /// `false` when no reader is left. A reader's progress wakes the task in either case.
    pub(crate) fn poll_space(&mut self, cx: &Context<'_>) -> Poll<bool> {
        let cursors = self.cursors.iter().filter(|(_, cursor)| !cursor.is_evicted);
        let offsets = cursors.map(|(_, cursor)| cursor.offset);
        let Some(min_offset) = offsets.min() else { return Poll::Ready(false) };
        let consumed = (min_offset - self.buffer_offset).min(self.buffer.len());
        self.buffer.advance(consumed);
        self.buffer_offset += consumed;
        self.writer_waker = Some(cx.waker().clone());
        if self.buffer.len() < WINDOW_BYTES { Poll::Ready(true) } else { Poll::Pending }
    }

    /// Evicts the readers at the start of the buffer, if another reader waits at its end.
    pub(crate) fn evict_slowest_readers(&mut self) {
        if self.cursors.iter().any(|(_, cursor)| cursor.waker.is_some()) {
            for (_, cursor) in &mut self.cursors {
                cursor.is_evicted |= cursor.offset <= self.buffer_offset;
            }
        }
    }
}

/// One client's position in a [`SharedBody`].
pub(crate) struct SharedBodyReader {
    state: Arc<Mutex<BufferState>>,
    id: usize,
    /// The offset at which this reader stops without waiting for the end of the body.
    range_end: Option<usize>,
    /// The bytes that it has yet to yield, if that is known.
    length: Option<usize>,
}

impl SharedBodyReader {
    /// Restricts an unread reader to `range`.
    pub(crate) fn select_range(&mut self, range: Range<usize>) {
        self.state.lock().cursors[self.id].offset = range.start;
        self.range_end = Some(range.end);
        self.length = Some(range.len());
    }

    pub(crate) fn size_hint(&self) -> SizeHint {
        self.length.map(|length| SizeHint::with_exact(length as u64)).unwrap_or_default()
    }

    /// Whether it was disconnected because it stalled.
    pub(crate) fn is_evicted(&self) -> bool {
        self.state.lock().cursors[self.id].is_evicted
    }

    pub(crate) fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<FrameResult> {
        let state = &mut *self.state.lock();
        let cursor = &mut state.cursors[self.id];
        if cursor.is_evicted {
            let reason = "the client stalled while other clients waited for the same response";
            return Poll::Ready(Some(Err(Error::ConnectionLost(reason.into()))));
        }
        let max_bytes = self.range_end.map_or(usize::MAX, |range_end| range_end - cursor.offset);
        let chunk = if let Some(BodyEnd::Copied(body)) = &state.end {
            let unread = body.slice(cursor.offset.min(body.len())..);
            unread.slice(..unread.len().min(max_bytes).min(WINDOW_BYTES))
        } else {
            let unread =
                state.buffer.get(cursor.offset - state.buffer_offset..).unwrap_or_default();
            Bytes::copy_from_slice(&unread[..unread.len().min(max_bytes).min(MAX_CHUNK_BYTES)])
        };
        if !chunk.is_empty() {
            cursor.offset += chunk.len();
            self.length = self.length.map(|length| length.saturating_sub(chunk.len()));
            state.wake_writer();
            return Poll::Ready(Some(Ok(Frame::data(chunk))));
        }
        match &state.end {
            _ if self.range_end == Some(cursor.offset) => Poll::Ready(None),
            Some(BodyEnd::Complete(Some(trailers))) => {
                self.range_end = Some(cursor.offset);
                Poll::Ready(Some(Ok(Frame::trailers(trailers.clone()))))
            }
            Some(BodyEnd::Copied(_) | BodyEnd::Complete(_)) => Poll::Ready(None),
            Some(BodyEnd::Failed(reason)) => {
                Poll::Ready(Some(Err(Error::ConnectionLost((&**reason).into()))))
            }
            None => {
                cursor.waker = Some(cx.waker().clone());
                Poll::Pending
            }
        }
    }
}

impl Drop for SharedBodyReader {
    fn drop(&mut self) {
        let mut state = self.state.lock();
        state.cursors.remove(self.id);
        state.wake_writer();
    }
}
