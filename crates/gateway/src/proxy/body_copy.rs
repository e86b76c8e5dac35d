//! Copies a response body from the upstream into a [`SharedBody`].

use crate::cache::shared_body::BodyEnd;
use crate::cache::shared_body::BufferState;
use crate::cache::shared_body::SharedBody;
use crate::proxy::response_body::ResponseBody;
use crate::proxy::streaming_body::StreamingBody;
use bytes::Bytes;
use bytes::BytesMut;
use http_body::Body;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;
use tokio::time::Instant;
use tokio::time::timeout;
use tokio::time::timeout_at;

/// A reader that holds the window still for this long, while another waits, is disconnected.
const STALLED_READER_TIMEOUT: Duration = Duration::from_secs(3);

/// Accounts for the memory of a copy.
pub(super) trait CopyBudget: 'static {
    /// Called with the total size before the buffer grows.
    fn try_reserve(&mut self, total_bytes: usize) -> bool;
    /// Returns what accounts for the finished copy, for as long as anything refers to it.
    fn into_guard(self) -> impl Send + 'static;
}

/// Splits `source` into a body for the client and the work of copying it.
///
/// There is no copy of a body that fails, has trailers, is refused by `budget`, or is incomplete at
/// `deadline`.
pub(super) fn tee(
    source: ResponseBody,
    mut budget: impl CopyBudget,
    deadline: Option<Instant>,
) -> (ResponseBody, BodyCopy) {
    let fits = budget.try_reserve(get_min_remaining(&source));
    let finished = |body| BodyCopy { shared: None, progress: CopyProgress::Finished(body) };
    match &source {
        _ if !fits => (source, finished(None)),
        ResponseBody::File(_) => (source, finished(None)),
        ResponseBody::Buffered(bytes) => {
            // `bytes` may be a slice of a larger read buffer, which a stored copy would keep alive.
            let copy = Bytes::copy_from_slice(bytes);
            (source, finished(Some(copy)))
        }
        ResponseBody::Streaming(streaming) => {
            let kind = streaming.borrow().get_kind();
            let length = source.size_hint().exact().and_then(|length| length.try_into().ok());
            let shared = SharedBody { state: Arc::default(), length };
            let reader = shared.subscribe().expect("the copy has not been abandoned yet");
            let writer = SharedBodyWriter { source, state: shared.state.clone() };
            let progress = CopyProgress::Running(Box::pin(writer.copy(budget, deadline)));
            let body = ResponseBody::Streaming(StreamingBody::from_shared(reader, kind));
            (body, BodyCopy { shared: Some(shared), progress })
        }
    }
}

fn get_min_remaining(body: &ResponseBody) -> usize {
    body.size_hint().lower().try_into().unwrap_or(usize::MAX)
}

/// The work of copying a body. The readers advance only while it is awaited.
pub(crate) struct BodyCopy {
    shared: Option<SharedBody>,
    progress: CopyProgress,
}

enum CopyProgress {
    Running(Pin<Box<dyn Future<Output = Option<Bytes>>>>),
    Finished(Option<Bytes>),
}

impl BodyCopy {
    /// Copies for at most `duration`. Returns the body if it is still arriving after that.
    pub(crate) async fn run_for(&mut self, duration: Duration) -> Option<SharedBody> {
        let CopyProgress::Running(copying) = &mut self.progress else { return None };
        let Ok(body) = timeout(duration, copying).await else { return self.shared.clone() };
        self.progress = CopyProgress::Finished(body);
        None
    }

    /// The whole body, or `None` as soon as the copy is abandoned.
    pub(crate) async fn finish(self) -> Option<Bytes> {
        match self.progress {
            CopyProgress::Running(copying) => copying.await,
            CopyProgress::Finished(body) => body,
        }
    }
}

struct SharedBodyWriter {
    source: ResponseBody,
    state: Arc<Mutex<BufferState>>,
}

impl SharedBodyWriter {
    async fn copy(
        mut self,
        mut budget: impl CopyBudget,
        deadline: Option<Instant>,
    ) -> Option<Bytes> {
        self.state.lock().buffer.reserve(get_min_remaining(&self.source));
        loop {
            let frame = self.source.frame();
            let Ok(next) = (match deadline {
                Some(deadline) => timeout_at(deadline, frame).await,
                None => Ok(frame.await),
            }) else {
                break;
            };
            let mut state = self.state.lock();
            state.append(next);
            match state.end {
                Some(BodyEnd::Complete(None)) => return Some(state.freeze(budget.into_guard())),
                Some(_) => return None,
                None if budget
                    .try_reserve(state.buffer.len() + get_min_remaining(&self.source)) => {}
                None => break,
            }
        }
        self.state.lock().is_abandoned = true;
        tokio::task::spawn_local(self.relay(budget));
        None
    }

    /// Feeds the readers through the sliding window. `reservation` covers the abandoned copy until
    /// they have read it.
    async fn relay(mut self, reservation: impl Sized) {
        self.wait_for_space().await;
        {
            let mut state = self.state.lock();
            state.buffer = BytesMut::from(&state.buffer[..]);
        }
        drop(reservation);
        while self.wait_for_space().await {
            // The last reader may leave while the upstream is silent.
            let next = poll_fn(|cx| match self.state.lock().poll_space(cx) {
                Poll::Ready(false) => Poll::Ready(None),
                _ => Pin::new(&mut self.source).poll_frame(cx).map(Some),
            });
            let Some(next) = next.await else { return };
            let mut state = self.state.lock();
            state.append(next);
            if state.end.is_some() {
                return;
            }
        }
    }

    /// Returns `false` if no reader is left.
    async fn wait_for_space(&self) -> bool {
        loop {
            let previous_offset = self.state.lock().buffer_offset;
            let space = poll_fn(|cx| self.state.lock().poll_space(cx));
            if let Ok(has_readers) = timeout(STALLED_READER_TIMEOUT, space).await {
                return has_readers;
            }
            let mut state = self.state.lock();
            if state.buffer_offset == previous_offset {
                state.evict_slowest_readers();
            }
        }
    }
}

impl Drop for SharedBodyWriter {
    fn drop(&mut self) {
        let mut state = self.state.lock();
        state
            .end
            .get_or_insert_with(|| BodyEnd::Failed("the upstream request was cancelled".into()));
        state.wake_readers();
    }
}
