//! The stages that read a request body before it is sent.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, header};
use http_body::{Body, SizeHint};
use http_body_util::BodyExt;
use seawall_policy::refusal::Refusal;
use seawall_wire::{BoxError, DeadlineTimer};
use tokio::time::{Instant, sleep, timeout};

use super::overflow::{BUDGET_POLL_INTERVAL, push_or_overflow};
use super::{MAX_REPLAY_BYTES, ReplayBody};
use crate::buffer::{ByteQueue, MemoryClass, MemoryReservation};
use crate::proxy::route::ProxyRoute;
use crate::proxy::trailers::TrailerFilter;
use crate::proxy::{RequestContext, require};
use crate::util::clock;
use crate::util::request_key::mask_to_subscriber;

/// How long a small HTTP/2 body is buffered to learn whether trailers follow it. A client that
/// waits for the response before it sends the rest is delayed by this much.
const TRAILER_TIMEOUT: Duration = Duration::from_millis(250);

/// A request body that is entirely in memory.
#[derive(Default)]
pub(in crate::proxy) struct BufferedBody {
    pub data: Bytes,
    /// Already sanitized. Empty if the request has none.
    pub trailers: HeaderMap,
    _reservation: Option<MemoryReservation>,
}

impl ReplayBody {
    /// Reads the body into the buffer budget, which gives it a length. If it overflows, its
    /// rest is left to be streamed.
    pub(in crate::proxy) async fn buffer_to_end(
        context: &mut RequestContext,
        route: &ProxyRoute,
    ) -> Result<(), Refusal> {
        let request_body = context.request_body.as_ref();
        let needs_length =
            request_body.is_some_and(|body| body.state.borrow().length.exact().is_none());
        Self::buffer_within_deadline(context, route, needs_length).await
    }

    /// `needs_length` is whether the body would be sent chunked after an overflow.
    async fn buffer_within_deadline(
        context: &mut RequestContext,
        route: &ProxyRoute,
        needs_length: bool,
    ) -> Result<(), Refusal> {
        let Some(request_body) = context.request_body.clone() else { return Ok(()) };
        let buffering = request_body.fill_queue(context, route, needs_length);
        match context.info.client_timeout {
            Some(client_timeout) => {
                timeout(client_timeout, buffering).await.or(Err(Refusal::Timeout))?
            }
            None => buffering.await,
        }?;
        context.now = clock::now();
        context.head.headers.remove(header::EXPECT);
        Ok(())
    }

    async fn fill_queue(
        &self,
        context: &RequestContext,
        route: &ProxyRoute,
        needs_length: bool,
    ) -> Result<(), Refusal> {
        let stall_timeout = route.get_action().stall_timeout;
        let trailer_filter = TrailerFilter::new(route, context.info.connection_header.clone());
        let mut timer = DeadlineTimer::new(clock::to_instant(context.now) + stall_timeout);
        let mut queue = None;
        let mut total_bytes = 0;
        loop {
            let next =
                poll_fn(|cx| match self.state.borrow_mut().poll_source(cx, &trailer_filter) {
                    Poll::Ready(result) => Poll::Ready(Some(result)),
                    Poll::Pending => timer.poll_expired(cx).map(|()| None),
                });
            let frame = next.await.ok_or(Refusal::SlowClient)?;
            let frame = frame.map_err(|_| self.get_failure().unwrap_or(Refusal::BadBody))?;
            let Some(mut data) = frame.and_then(|frame| frame.into_data().ok()) else { break };
            total_bytes += data.len() as u64;
            // A small body that arrives at once is not worth the accounting.
            let is_last = self.is_source_finished() && data.len() <= MAX_REPLAY_BYTES;
            if !is_last {
                let queue = queue.get_or_insert_with(|| {
                    let client = mask_to_subscriber(context.info.client_address);
                    ByteQueue::new(context.worker_context.stores.buffers.clone(), client)
                });
                push_or_overflow(queue, &mut data, needs_length, stall_timeout).await?;
            }
            let mut state = self.state.borrow_mut();
            if !data.is_empty() {
                state.replay_buffer = Some(data[..].into());
            }
            if is_last {
                break;
            }
            if !data.is_empty() {
                state.has_overflowed_without_length = needs_length;
                state.queue = queue;
                return Ok(());
            }
            timer.set_deadline(Instant::now() + stall_timeout);
        }
        let mut state = self.state.borrow_mut();
        state.source = None;
        state.queue = queue;
        state.has_ended = true;
        if state.trailers.is_empty() {
            state.length = SizeHint::with_exact(total_bytes);
        }
        Ok(())
    }

    fn is_source_finished(&self) -> bool {
        self.state.borrow().source.as_ref().is_none_or(|source| source.incoming.is_end_stream())
    }

    /// Returns a copy of the whole body, up to `max_bytes`. `context` keeps the body for sending.
    pub(in crate::proxy) async fn read_to_end(
        context: &mut RequestContext,
        route: &ProxyRoute,
        max_bytes: usize,
    ) -> Result<BufferedBody, Refusal> {
        let Some(request_body) = context.request_body.clone() else {
            return Ok(BufferedBody::default());
        };
        require(request_body.is_replayable(), Refusal::BodyTooLarge)?;
        request_body.limit_length(max_bytes as u64)?;
        if request_body.is_unread() {
            Self::buffer_within_deadline(context, route, false).await?;
        }
        let stall_timeout = route.get_action().stall_timeout;
        let length = request_body.state.borrow().length.exact().map(|length| length as usize);
        let reservation =
            reserve_memory(context, length.unwrap_or(max_bytes), stall_timeout).await?;
        let was_buffered = request_body.is_buffered();
        let mut reader = request_body.open_reader(context, route, Instant::now());
        let mut body = Vec::with_capacity(length.unwrap_or(0));
        while let Some(frame) =
            timeout(stall_timeout, reader.frame()).await.or(Err(Refusal::SlowClient))?
        {
            let frame =
                frame.map_err(|_| request_body.get_failure().unwrap_or(Refusal::BadBody))?;
            body.extend_from_slice(&frame.into_data().unwrap_or_default());
            require(body.len() <= max_bytes, Refusal::BodyTooLarge)?;
        }
        let trailers = request_body.state.borrow().trailers.clone();
        if !was_buffered {
            context.head.headers.remove(header::EXPECT);
            context.request_body = Self::from_buffered(&body, trailers.clone());
        }
        context.now = clock::now();
        Ok(BufferedBody { data: body.into(), trailers, _reservation: Some(reservation) })
    }

    fn is_unread(&self) -> bool {
        let state = self.state.borrow();
        state.source.is_some() && state.reader_generation == 0 && state.queue.is_none()
    }

    /// Chooses the HTTP/1.1 framing of a streamed HTTP/2 body, which may have both a length and
    /// trailers.
    ///
    /// Some servers cannot read a chunked body, so the length is kept unless the `Trailer` header
    /// announces trailers, or they arrive while a small body is buffered.
    pub(in crate::proxy) async fn detect_trailers(
        context: &mut RequestContext,
        route: &ProxyRoute,
    ) -> Result<(), Refusal> {
        let Some(request_body) = &context.request_body else { return Ok(()) };
        let Some(length) = request_body.state.borrow().length.exact() else { return Ok(()) };
        let headers = &context.head.headers;
        if headers.contains_key(header::TRAILER) {
            request_body.state.borrow_mut().require_chunked_encoding();
        } else if length <= MAX_REPLAY_BYTES as u64
            && request_body.is_unread()
            && !headers.contains_key(header::EXPECT)
        {
            let mut reader = request_body.open_reader(context, route, Instant::now());
            let read_to_end = async {
                while reader.frame().await.transpose()?.is_some() {}
                Ok::<(), BoxError>(())
            };
            let result = timeout(TRAILER_TIMEOUT, read_to_end).await;
            context.now = clock::now();
            require(!matches!(result, Ok(Err(_))), Refusal::BadBody)?;
        }
        Ok(())
    }
}

async fn reserve_memory(
    context: &RequestContext,
    bytes: usize,
    max_wait: Duration,
) -> Result<MemoryReservation, Refusal> {
    let mut reservation =
        context.worker_context.stores.buffers.create_reservation(MemoryClass::Required);
    let deadline = Instant::now() + max_wait;
    while !reservation.try_grow_to(bytes) {
        require(Instant::now() < deadline, Refusal::BufferFull)?;
        sleep(BUDGET_POLL_INTERVAL).await;
    }
    Ok(reservation)
}
