//! Reads a request body for one attempt: first what is buffered, and then what the client sends.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};
use seawall_wire::BoxError;
use tokio::time::Instant;

use super::{MAX_REPLAY_BYTES, ReplayBody, ReplayState};
use crate::buffer::ByteQueue;
use crate::proxy::RequestContext;
use crate::proxy::route::ProxyRoute;
use crate::proxy::trailers::TrailerFilter;

struct ReplayReader {
    body: ReplayBody,
    generation: u32,
    /// The next segment of the queue, and the number of those that are left.
    segment_index: usize,
    unread_segment_count: usize,
    replayed_data: Bytes,
    replayed_trailers: Option<HeaderMap>,
    trailer_filter: TrailerFilter,
}

impl ReplayBody {
    /// Returns a reader from the first byte, and invalidates all previous readers.
    pub(in crate::proxy) fn open_reader(
        &self,
        context: &RequestContext,
        route: &ProxyRoute,
        now: Instant,
    ) -> seawall_wire::RequestBody {
        let mut state = self.state.borrow_mut();
        debug_assert!(state.replay_buffer.is_some());
        let unread_segment_count = state.queue.as_ref().map_or(0, ByteQueue::count_segments);
        state.reader_generation += 1;
        state.last_progress = now;
        state.is_awaiting_client = false;
        state.has_started = false;
        state.has_ended &= unread_segment_count == 0;
        Box::pin(ReplayReader {
            body: self.clone(),
            generation: state.reader_generation,
            segment_index: 0,
            unread_segment_count,
            replayed_data: Bytes::copy_from_slice(
                state.replay_buffer.as_deref().unwrap_or_default(),
            ),
            replayed_trailers: Some(state.trailers.clone()).filter(|map| !map.is_empty()),
            trailer_filter: TrailerFilter::new(route, context.info.connection_header.clone()),
        })
    }
}

impl ReplayReader {
    /// The queue of an incomplete body is freed as it is read, because other bodies wait for space.
    fn read_segment(&mut self, state: &mut ReplayState) -> Result<Bytes, BoxError> {
        let queue = state.queue.as_mut().ok_or("the request body has no queue")?;
        let data = match &state.source {
            None => queue.read_segment(self.segment_index)?,
            Some(_) => {
                state.replay_buffer = None;
                queue.pop_front()?
            }
        };
        self.segment_index += 1;
        self.unread_segment_count -= 1;
        state.last_progress = Instant::now();
        let has_all_data = |length: SizeHint| length.exact() == Some(0);
        state.has_ended = self.unread_segment_count == 0
            && state.source.as_ref().is_none_or(|source| has_all_data(source.incoming.size_hint()));
        Ok(data.unwrap_or_default())
    }

    fn poll_next(
        &mut self,
        state: &mut ReplayState,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<Frame<Bytes>>, BoxError>> {
        if self.unread_segment_count > 0 {
            return Poll::Ready(self.read_segment(state).map(|data| Some(Frame::data(data))));
        }
        if !self.replayed_data.is_empty() {
            return Poll::Ready(Ok(Some(Frame::data(std::mem::take(&mut self.replayed_data)))));
        }
        if let Some(trailers) = self.replayed_trailers.take() {
            return Poll::Ready(Ok(Some(Frame::trailers(trailers))));
        }
        let frame = ready!(state.poll_source(cx, &self.trailer_filter))?;
        match (frame.as_ref().and_then(Frame::data_ref), &mut state.replay_buffer) {
            (Some(data), Some(buffer)) if buffer.len() + data.len() <= MAX_REPLAY_BYTES => {
                buffer.extend_from_slice(data);
            }
            (None, Some(_)) => state.source = None,
            _ => state.replay_buffer = None,
        }
        Poll::Ready(Ok(frame))
    }
}

impl Body for ReplayReader {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let body = self.body.clone();
        let state = &mut *body.state.borrow_mut();
        if state.reader_generation != self.generation {
            return Poll::Ready(Some(Err("a later attempt took over the request body".into())));
        }
        let poll = self.poll_next(state, cx);
        if !std::mem::replace(&mut state.has_started, true) || state.has_ended {
            state.wake_waiter();
        }
        poll.map(Result::transpose)
    }

    fn is_end_stream(&self) -> bool {
        let state = self.body.state.borrow();
        self.unread_segment_count == 0
            && self.replayed_data.is_empty()
            && self.replayed_trailers.is_none()
            && state.source.as_ref().is_none_or(|source| source.incoming.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        self.body.state.borrow().length
    }
}
