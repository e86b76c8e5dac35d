//! A request body that each attempt can read from its start.
//!
//! It is normally buffered before the request takes a permit. One that is streamed instead can be
//! replayed while it fits in `MAX_REPLAY_BYTES`.

mod buffering;
mod overflow;
mod reader;

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http::{HeaderMap, StatusCode, header};
use http_body::{Body, Frame, SizeHint};
use seawall_policy::refusal::Refusal;
use seawall_wire::{BoxError, DeadlineTimer, IncomingBody};
use tokio::time::Instant;

use super::trailers::TrailerFilter;
use super::{RequestContext, require};
use crate::buffer::ByteQueue;
use crate::downstream::connection_state::{ActiveRequestGuard, ConnectionState};
use crate::downstream::interim::InterimSender;

const MAX_REPLAY_BYTES: usize = 64 * 1024;

#[derive(Clone)]
pub(super) struct ReplayBody {
    state: Rc<RefCell<ReplayState>>,
}

/// The part of a request body that the client has yet to send.
struct BodySource {
    incoming: IncomingBody,
    /// Set while the client waits for `100 Continue`.
    continue_sender: Option<InterimSender>,
    /// An upload may outlast its response, so it keeps the connection active by itself.
    _request_guard: ActiveRequestGuard,
}

struct ReplayState {
    /// `None` once the whole body is in `queue` and `replay_buffer`.
    source: Option<BodySource>,
    length: SizeHint,
    /// How many more bytes the client may send.
    allowed_bytes: u64,
    received_bytes: u64,
    /// The start of the body, as far as it was buffered.
    queue: Option<ByteQueue>,
    /// Whether it has no length because it can never fit in the buffer budget.
    has_overflowed_without_length: bool,
    /// All bytes read from the client after those of `queue`. `None` once the body cannot be
    /// replayed.
    replay_buffer: Option<BytesMut>,
    /// Set once `source` has yielded them.
    trailers: HeaderMap,
    /// Only the reader with this generation may read from `source`.
    reader_generation: u32,
    /// Whether the current reader has polled the client.
    has_started: bool,
    /// Whether the current reader has nothing more to wait for.
    has_ended: bool,
    failure: Option<Refusal>,
    last_progress: Instant,
    /// Whether progress depends on the client rather than on the upstream.
    is_awaiting_client: bool,
    /// The task that waits for the start or end of the body. With an HTTP/2 upstream, another task
    /// reads the body.
    waiter: Option<Waker>,
}

impl ReplayState {
    /// HTTP/1.1 can carry trailers only after a chunked body.
    fn require_chunked_encoding(&mut self) {
        let min_length = self.length.lower();
        self.length = SizeHint::new();
        self.length.set_lower(min_length);
    }

    fn set_trailers(&mut self, trailers: HeaderMap) {
        if !trailers.is_empty() {
            self.require_chunked_encoding();
        }
        self.trailers = trailers;
    }

    /// Reads the next frame from the client. The caller stores its data.
    fn poll_source(
        &mut self,
        cx: &mut Context<'_>,
        trailer_filter: &TrailerFilter,
    ) -> Poll<Result<Option<Frame<Bytes>>, BoxError>> {
        let Some(BodySource { incoming, continue_sender, .. }) = &mut self.source else {
            return Poll::Ready(Ok(None));
        };
        if let Some(sender) = continue_sender.take() {
            sender.send(StatusCode::CONTINUE, HeaderMap::new());
        }
        self.is_awaiting_client = true;
        let result = ready!(Pin::new(&mut *incoming).poll_frame(cx)).transpose();
        let has_all_data = incoming.size_hint().exact() == Some(0);
        self.last_progress = Instant::now();
        self.is_awaiting_client = false;
        let mut frame = result.inspect_err(|_| self.record_failure(Refusal::BadBody))?;
        let data_bytes = frame.as_ref().and_then(Frame::data_ref).map_or(0, Bytes::len);
        let Some(allowed_bytes) = self.allowed_bytes.checked_sub(data_bytes as u64) else {
            self.record_failure(Refusal::BodyTooLarge);
            return Poll::Ready(Err("the request body exceeds `max_body`".into()));
        };
        self.allowed_bytes = allowed_bytes;
        self.received_bytes += data_bytes as u64;
        if let Some(trailers) = frame.as_mut().and_then(Frame::trailers_mut) {
            trailer_filter.sanitize(trailers);
            self.set_trailers(trailers.clone());
        }
        self.has_ended = has_all_data || frame.as_ref().is_none_or(Frame::is_trailers);
        Poll::Ready(Ok(frame))
    }

    fn record_failure(&mut self, refusal: Refusal) {
        self.replay_buffer = None;
        self.failure = Some(refusal);
    }

    fn wake_waiter(&mut self) {
        if let Some(waiter) = self.waiter.take() {
            waiter.wake();
        }
    }
}

impl ReplayBody {
    #[inline]
    pub(super) fn new(
        incoming: IncomingBody,
        context: &RequestContext,
        connection: &Rc<ConnectionState>,
    ) -> Option<Self> {
        if incoming.is_end_stream() {
            return None;
        }
        let length = incoming.size_hint();
        let expects_continue =
            seawall_wire::headers::iter_list_items(&context.head.headers, header::EXPECT)
                .any(|expectation| expectation.eq_ignore_ascii_case(b"100-continue"));
        let source = BodySource {
            incoming,
            continue_sender: expects_continue.then(|| context.interim_sender.clone()),
            _request_guard: ActiveRequestGuard::new(connection),
        };
        Some(Self::from_parts(length, Some(source), BytesMut::new(), context.started_at))
    }

    pub(super) fn from_buffered(data: &[u8], trailers: HeaderMap) -> Option<Self> {
        if data.is_empty() && trailers.is_empty() {
            return None;
        }
        let length = SizeHint::with_exact(data.len() as u64);
        let request_body = Self::from_parts(length, None, data.into(), Instant::now());
        request_body.state.borrow_mut().set_trailers(trailers);
        Some(request_body)
    }

    fn from_parts(
        length: SizeHint,
        source: Option<BodySource>,
        replay_buffer: BytesMut,
        now: Instant,
    ) -> Self {
        let state = ReplayState {
            has_ended: source.is_none(),
            received_bytes: replay_buffer.len() as u64,
            length,
            source,
            replay_buffer: Some(replay_buffer),
            trailers: HeaderMap::new(),
            reader_generation: 0,
            has_started: false,
            failure: None,
            allowed_bytes: u64::MAX,
            queue: None,
            has_overflowed_without_length: false,
            last_progress: now,
            is_awaiting_client: false,
            waiter: None,
        };
        Self { state: Rc::new(RefCell::new(state)) }
    }

    /// Fails if the declared length exceeds `max_bytes`. Otherwise reading fails beyond it.
    pub(super) fn limit_length(&self, max_bytes: u64) -> Result<(), Refusal> {
        let mut state = self.state.borrow_mut();
        state.allowed_bytes = state.allowed_bytes.min(max_bytes);
        require(state.length.lower() <= max_bytes, Refusal::BodyTooLarge)
    }

    /// Whether the client has sent all of it, and it can be read again.
    pub(super) fn is_buffered(&self) -> bool {
        self.state.borrow().source.is_none()
    }

    pub(super) fn count_received_bytes(&self) -> u64 {
        self.state.borrow().received_bytes
    }

    pub(super) fn has_ended(&self) -> bool {
        self.state.borrow().has_ended
    }

    pub(super) fn is_replayable(&self) -> bool {
        self.state.borrow().replay_buffer.is_some()
    }

    /// The reason why the client's body has failed, if it has.
    pub(super) fn get_failure(&self) -> Option<Refusal> {
        self.state.borrow().failure
    }

    /// Whether the upstream is ready for more of the body than the client has sent.
    pub(super) fn is_blocked_on_client(&self) -> bool {
        let state = self.state.borrow();
        state.is_awaiting_client && !state.has_ended
    }

    pub(super) fn last_progress(&self) -> Instant {
        self.state.borrow().last_progress
    }

    /// Waits until the current reader has the whole body.
    pub(super) async fn wait_for_end(&self) {
        self.wait_until(|state| state.has_ended).await;
    }

    /// Waits for `grace_period` from the first poll of the body, which excludes the time to
    /// connect.
    pub(super) async fn wait_for_grace_period(&self, grace_period: Duration) {
        self.wait_until(|state| state.has_started).await;
        DeadlineTimer::new(Instant::now() + grace_period).await;
    }

    async fn wait_until(&self, condition: impl Fn(&ReplayState) -> bool) {
        poll_fn(|cx| {
            let mut state = self.state.borrow_mut();
            if condition(&state) {
                return Poll::Ready(());
            }
            state.waiter = Some(cx.waker().clone());
            Poll::Pending
        })
        .await;
    }

    /// Waits until the body has made no progress for the timeout of the side that blocks it.
    pub(super) async fn wait_for_stall(
        &self,
        client_timeout: Duration,
        upstream_timeout: Duration,
    ) -> Refusal {
        loop {
            let now = Instant::now();
            let last_progress = self.last_progress();
            let (stall_timeout, refusal) = match self.state.borrow().is_awaiting_client {
                true => (client_timeout, Refusal::SlowClient),
                false => (upstream_timeout, Refusal::Timeout),
            };
            if now >= last_progress + stall_timeout {
                return refusal;
            }
            // The blocking side may change during the wait, so the shorter timeout bounds it.
            DeadlineTimer::new(
                (last_progress + stall_timeout).min(now + client_timeout.min(upstream_timeout)),
            )
            .await;
        }
    }
}
