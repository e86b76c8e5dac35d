//! Reads the requests of one HTTP/1 client connection.
//!
//! The connection's task reads heads, and watches for a disconnect while a request is processed.
//! Any task may read the current body. A socket wakes only one reader, so every read registers the
//! connection's waker, and that task passes the wake-up on.

use std::cell::RefCell;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};

use bytes::{Buf, Bytes};
use http::Request;
use http_body::Frame;

use super::ResponseOptions;
use super::framing::{DecodedFrame, Framing};
use super::request_head::{InvalidRequest, ParsedRequestHead, parse_request_head};
use crate::incoming_body::BodyKind;
use crate::read_buffer::ReadBuffer;
use crate::{BufferedStream, Error, IncomingBody, MAX_HEAD_BYTES};

/// A disconnect is detected behind at most this much unprocessed input.
const MAX_READ_AHEAD_BYTES: usize = 16 * 1024;

/// Up to this much of an unread body is discarded, so that its connection can be used again.
const MAX_DISCARDED_BYTES: u64 = 256 * 1024;

/// A request, and what it permits for its response.
pub struct ReceivedRequest {
    /// The headers lack `Transfer-Encoding`, and a `Connection` that only controls persistence.
    pub request: Request<IncomingBody>,
    /// The input of [`ResponseWriter::new`](crate::ResponseWriter::new).
    pub options: ResponseOptions,
}

/// The receiving side of a client connection. Dropping it ends the input of the current body.
pub struct RequestReader(Rc<RefCell<ReaderState>>);

struct ReaderState {
    stream: BufferedStream,
    buffer: ReadBuffer,
    /// The length of the buffer when it was last found to hold an incomplete head.
    scanned_bytes: usize,
    /// Whether no more input is read.
    is_closed: bool,
    /// Whether the position of the next request is unknown.
    has_failed: bool,
    /// Set until the current request's body has been decoded.
    upload: Option<Box<Upload>>,
}

struct Upload {
    framing: Framing,
    /// Whether the client waits for `100 Continue`, and nothing has asked for the body.
    is_withheld: bool,
    /// Whether the [`BodyHandle`] has been dropped.
    is_abandoned: bool,
    discarded_bytes: u64,
    connection_waker: Waker,
    /// Set while the handle waits for input.
    handle_waker: Option<Waker>,
}

impl RequestReader {
    /// Creates a reader that holds no buffer.
    pub fn new(stream: BufferedStream) -> Self {
        Self(Rc::new(RefCell::new(ReaderState {
            stream,
            buffer: ReadBuffer::new(),
            scanned_bytes: 0,
            is_closed: false,
            has_failed: false,
            upload: None,
        })))
    }

    /// Reads the next request head. Returns `None` at the end of the input.
    ///
    /// [`Self::poll_body_end`] must have returned `true` for the previous request.
    #[inline]
    pub fn poll_request(
        &self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<ReceivedRequest>, Box<InvalidRequest>>> {
        let state = &mut *self.0.borrow_mut();
        debug_assert!(state.upload.is_none());
        loop {
            if state.may_have_complete_head() {
                let parsed = parse_request_head(&mut state.buffer.bytes);
                if let Some(head) = parsed.inspect_err(|_| state.has_failed = true)? {
                    state.scanned_bytes = 0;
                    state.buffer.release_if_empty();
                    return Poll::Ready(Ok(Some(self.begin_request(state, head, cx))));
                }
            }
            state.scanned_bytes = state.buffer.bytes.len();
            if !ready!(state.poll_fill(cx)) {
                return Poll::Ready(Ok(None));
            }
        }
    }

    #[inline]
    fn begin_request(
        &self,
        state: &mut ReaderState,
        head: ParsedRequestHead,
        cx: &Context<'_>,
    ) -> ReceivedRequest {
        let mut body = IncomingBody::default();
        if head.framing != Framing::Length(0) {
            state.upload = Some(Box::new(Upload {
                framing: head.framing,
                is_withheld: head.expects_continue,
                is_abandoned: false,
                discarded_bytes: 0,
                connection_waker: cx.waker().clone(),
                handle_waker: None,
            }));
            let remaining_bytes = head.framing.get_remaining_bytes();
            let handle = BodyHandle { state: Some(self.0.clone()), remaining_bytes };
            body = IncomingBody(BodyKind::Http1Request(handle));
        }
        ReceivedRequest { request: Request::from_parts(head.parts, body), options: head.options }
    }

    /// Whether a part of the next request head has arrived.
    pub fn has_partial_head(&self) -> bool {
        self.0.borrow().scanned_bytes > 0
    }

    /// Ready once the client has closed its side of the connection. Poll it before the request's
    /// future, because that must see the input that this reads.
    pub fn poll_disconnect(&self, cx: &mut Context<'_>) -> Poll<()> {
        let state = &mut *self.0.borrow_mut();
        // Trailers may be longer than the read-ahead, and their reader then waits for more.
        while state.buffer.bytes.len() < MAX_READ_AHEAD_BYTES
            || state.upload.as_ref().is_some_and(|upload| upload.handle_waker.is_some())
        {
            let is_open = ready!(state.poll_fill(cx));
            let handle_waker = state.upload.as_mut().and_then(|upload| upload.handle_waker.take());
            if let Some(waker) = handle_waker.filter(|waker| !waker.will_wake(cx.waker())) {
                waker.wake();
            }
            if !is_open {
                return Poll::Ready(());
            }
        }
        Poll::Pending
    }

    /// Whether the rest of the current body is expected to be read, so that a request can follow.
    pub fn can_be_reused(&self) -> bool {
        let state = self.0.borrow();
        !state.has_failed && state.upload.as_ref().is_none_or(|upload| upload.can_be_finished())
    }

    /// Waits until the current body has been read or dropped. If it was dropped and `keep_alive` is
    /// set, discards its rest. Returns whether the input is at the start of the next request.
    pub fn poll_body_end(&self, cx: &mut Context<'_>, keep_alive: bool) -> Poll<bool> {
        let state = self.0.borrow();
        let is_abandoned = match &state.upload {
            Some(upload) if !state.has_failed => upload.is_abandoned,
            _ => return Poll::Ready(!state.has_failed),
        };
        drop(state);
        match is_abandoned {
            true if keep_alive => self.0.borrow_mut().poll_discard_body(cx),
            true => Poll::Ready(false),
            false => self.poll_disconnect(cx).map(|()| false),
        }
    }

    /// Whether the client may have sent, or may still send, bytes that were not processed.
    pub fn has_unread_input(&self) -> bool {
        let state = self.0.borrow();
        state.has_failed || state.upload.is_some() || !state.buffer.bytes.is_empty()
    }

    /// Takes the bytes that follow the current request, which belong to an upgraded protocol.
    pub fn take_read_ahead(&self) -> Bytes {
        std::mem::take(&mut self.0.borrow_mut().buffer.bytes).freeze()
    }
}

impl Drop for RequestReader {
    fn drop(&mut self) {
        let mut state = self.0.borrow_mut();
        state.is_closed = true;
        if let Some(waker) = state.upload.as_mut().and_then(|upload| upload.handle_waker.take()) {
            waker.wake();
        }
    }
}

impl Upload {
    fn can_be_finished(&self) -> bool {
        let remaining_bytes = self.framing.get_remaining_bytes().unwrap_or(0);
        !self.is_withheld
            && (!self.is_abandoned || self.discarded_bytes + remaining_bytes <= MAX_DISCARDED_BYTES)
    }
}

impl ReaderState {
    /// Returns `false` at the end of the input, and after an error.
    fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<bool> {
        if !self.is_closed {
            let read_result = ready!(self.buffer.poll_fill(&mut self.stream, cx));
            self.is_closed = !matches!(read_result, Ok(1..));
        }
        Poll::Ready(!self.is_closed)
    }

    /// An incomplete head is parsed again only once its end has arrived, so that a client that sends
    /// it byte by byte causes no quadratic work.
    fn may_have_complete_head(&mut self) -> bool {
        let input = &mut self.buffer.bytes;
        // RFC 9112, 2.2: empty lines before a request are ignored.
        while let [b'\n', rest @ ..] | [b'\r', b'\n', rest @ ..] = &input[..] {
            input.advance(input.len() - rest.len());
            self.scanned_bytes = 0;
        }
        if self.scanned_bytes == 0 {
            return !input.is_empty();
        }
        let new_bytes = &input[self.scanned_bytes.saturating_sub(2)..];
        input.len() >= MAX_HEAD_BYTES
            || new_bytes
                .array_windows()
                .any(|window| matches!(window, b"\n\r\n" | [_, b'\n', b'\n']))
    }

    /// Decodes the next frame from the buffer, and ends the upload after its last one.
    fn decode_frame(&mut self) -> Result<DecodedFrame, Error> {
        let Some(upload) = &mut self.upload else { return Ok(DecodedFrame::End(None)) };
        let frame = upload.framing.decode_frame(&mut self.buffer.bytes).map_err(|error| {
            self.has_failed = true;
            Error::RequestBody(error.into())
        })?;
        if upload.framing == Framing::Length(0) {
            self.upload = None;
            self.buffer.release_if_empty();
        }
        Ok(frame)
    }

    fn poll_discard_body(&mut self, cx: &mut Context<'_>) -> Poll<bool> {
        loop {
            let buffered_bytes = self.buffer.bytes.len();
            let Ok(frame) = self.decode_frame() else { return Poll::Ready(false) };
            let Some(upload) = &mut self.upload else { return Poll::Ready(true) };
            upload.discarded_bytes += (buffered_bytes - self.buffer.bytes.len()) as u64;
            if !upload.can_be_finished()
                || matches!(frame, DecodedFrame::Incomplete) && !ready!(self.poll_fill(cx))
            {
                return Poll::Ready(false);
            }
        }
    }

    /// Reads more of the body for the task of `cx`.
    fn poll_fill_for_handle(&mut self, cx: &Context<'_>, connection_waker: &Waker) -> Poll<bool> {
        let poll = self.poll_fill(&mut Context::from_waker(connection_waker));
        if let Some(upload) = self.upload.as_mut().filter(|_| poll.is_pending()) {
            upload.handle_waker = Some(cx.waker().clone());
        }
        poll
    }
}

/// The body of the current request.
pub(crate) struct BodyHandle {
    /// `None` after the end of the body, when the state may belong to the next request.
    state: Option<Rc<RefCell<ReaderState>>>,
    pub(crate) remaining_bytes: Option<u64>,
}

impl BodyHandle {
    pub(crate) fn poll_frame(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Frame<Bytes>>, Error>> {
        let Some(shared_state) = &self.state else { return Poll::Ready(Ok(None)) };
        let mut state = shared_state.borrow_mut();
        let Some(upload) = &mut state.upload else { return Poll::Ready(Ok(None)) };
        upload.is_withheld = false;
        let connection_waker = upload.connection_waker.clone();
        let result = loop {
            match state.decode_frame() {
                Ok(DecodedFrame::Data(data)) => break Ok(Some(Frame::data(data))),
                Ok(DecodedFrame::End(trailers)) => break Ok(trailers.map(Frame::trailers)),
                Ok(DecodedFrame::Incomplete) => {}
                Err(error) => break Err(error),
            }
            if !ready!(state.poll_fill_for_handle(cx, &connection_waker)) {
                state.has_failed = true;
                break Err(Error::RequestBody("the client closed before its end".into()));
            }
        };
        self.remaining_bytes =
            state.upload.as_ref().map_or(Some(0), |upload| upload.framing.get_remaining_bytes());
        let has_ended = state.upload.is_none();
        drop(state);
        if has_ended || result.is_err() {
            // That task may wait for this, or have stopped reading at `MAX_READ_AHEAD_BYTES`.
            connection_waker.wake();
        }
        self.state.take_if(|_| has_ended);
        Poll::Ready(result)
    }
}

impl Drop for BodyHandle {
    fn drop(&mut self) {
        if let Some(state) = &self.state
            && let Some(upload) = &mut state.borrow_mut().upload
        {
            upload.is_abandoned = true;
            upload.connection_waker.wake_by_ref();
        }
    }
}
