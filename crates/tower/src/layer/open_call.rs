//! A call that lasts until its response body ends.

use std::sync::{Arc, Weak};
use std::task::Poll;

use bytes::Bytes;
use http::Response;
use http_body::Frame;
use parking_lot::Mutex;
use seawall_policy::response_progress::{
    BodyEnd, BodyResult, PAUSE_CHECK_INTERVAL, ResponseKind, ResponseProgress,
};
use seawall_store::clock;

use super::protocol::Protocol;
use super::{Client, Plain, ResponseBody, Server, StreamingClient};
use crate::Guard;
use crate::guard::CallState;

/// How a protocol's responses end. A sealed trait: it cannot be named outside this crate.
pub trait ResponseLifetime<Req, Res, E>: Protocol<Req, Res, E> {
    /// Whether a successful call lasts until its response body ends.
    const WRAPS_BODY: bool = false;

    /// Passes `call` to the body of `response`.
    fn attach_call(_response: &mut Self::Response, _call: DetachedCall, _is_grpc: bool) {}
}

impl<Req, Res, E> ResponseLifetime<Req, Res, E> for Plain {}

impl<B, R, E> ResponseLifetime<http::Request<B>, Response<R>, E> for Client {}

impl<B, R, E> ResponseLifetime<http::Request<B>, Response<R>, E> for Server {
    const WRAPS_BODY: bool = true;

    fn attach_call(response: &mut Self::Response, call: DetachedCall, is_grpc: bool) {
        call.attach_to_body(response, is_grpc);
    }
}

impl<B, R, E> ResponseLifetime<http::Request<B>, Response<R>, E> for StreamingClient {
    const WRAPS_BODY: bool = true;

    fn attach_call(response: &mut Self::Response, call: DetachedCall, is_grpc: bool) {
        call.attach_to_body(response, is_grpc);
    }
}

/// The permits of a call whose response head was successful.
#[expect(missing_debug_implementations, reason = "it cannot be named outside this crate")]
pub struct DetachedCall(pub(super) CallState<Guard>);

impl DetachedCall {
    fn attach_to_body<R>(self, response: &mut Response<ResponseBody<R>>, is_grpc: bool) {
        let kind = ResponseKind::from_response(response, is_grpc);
        response.body_mut().set_call(OpenCall(CallPhase::Unpolled { call_state: self.0, kind }));
    }
}

/// The call that a response body holds.
#[derive(Default)]
pub(super) struct OpenCall(CallPhase);

#[derive(Default)]
#[expect(clippy::large_enum_variant, reason = "a body of one frame must not allocate")]
enum CallPhase {
    /// A server does not poll an empty body, so a drop in this phase is a success.
    Unpolled { call_state: CallState<Guard>, kind: ResponseKind },
    /// Shared with the task that pauses its permits.
    Streaming(Arc<Mutex<StreamingCall>>),
    #[default]
    Finished,
}

struct StreamingCall {
    call_state: CallState<Guard>,
    progress: ResponseProgress,
}

impl OpenCall {
    /// Records the result of polling the body. `is_end_stream` and `remaining_bytes` describe the
    /// body after that poll.
    pub(super) fn record_poll<E>(
        &mut self,
        poll: &Poll<Option<Result<Frame<Bytes>, E>>>,
        is_end_stream: bool,
        remaining_bytes: Option<u64>,
    ) {
        let (data, end) = match poll {
            Poll::Pending => (None, None),
            Poll::Ready(None) => (None, Some(BodyEnd::Complete(None))),
            Poll::Ready(Some(Err(_))) => (None, Some(BodyEnd::Error)),
            Poll::Ready(Some(Ok(frame))) => {
                let is_last = is_end_stream || frame.is_trailers();
                (frame.data_ref(), is_last.then(|| BodyEnd::Complete(frame.trailers_ref())))
            }
        };
        if end.is_none() && matches!(self.0, CallPhase::Unpolled { .. }) {
            let byte_count = data.map_or(0, Bytes::len) as u64;
            self.start_streaming(remaining_bytes.map(|bytes| bytes.saturating_add(byte_count)));
        }
        if let CallPhase::Streaming(streaming) = &self.0 {
            let StreamingCall { call_state, progress } = &mut *streaming.lock();
            let now = clock::now();
            if let Some(data) = data {
                progress.record_chunk(now, data.len());
                call_state.update_permits(|permit| permit.record_chunk(now));
            } else if poll.is_pending() {
                progress.record_pending(now);
            }
        }
        if let Some(end) = end {
            self.finish(end);
        }
    }

    fn start_streaming(&mut self, length: Option<u64>) {
        let CallPhase::Unpolled { call_state, kind } = std::mem::take(&mut self.0) else { return };
        let progress = ResponseProgress::new(clock::now(), kind, length);
        let streaming = Arc::new(Mutex::new(StreamingCall { call_state, progress }));
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(pause_when_due(Arc::downgrade(&streaming)));
        }
        self.0 = CallPhase::Streaming(streaming);
    }

    fn finish(&mut self, end: BodyEnd<'_>) {
        match &mut self.0 {
            CallPhase::Unpolled { call_state, kind } => {
                let result = match end {
                    BodyEnd::Complete(None) | BodyEnd::Disconnect => BodyResult::SUCCESS,
                    _ => {
                        let now = clock::now();
                        let mut progress = ResponseProgress::new(now, *kind, None);
                        progress.finish(now, end, call_state.get_caller_hash())
                    }
                };
                call_state.finish_response(result);
            }
            CallPhase::Streaming(streaming) => {
                let StreamingCall { call_state, progress } = &mut *streaming.lock();
                let result = progress.finish(clock::now(), end, call_state.get_caller_hash());
                call_state.finish_response(result);
            }
            CallPhase::Finished => return,
        }
        self.0 = CallPhase::Finished;
    }
}

impl Drop for OpenCall {
    fn drop(&mut self) {
        self.finish(BodyEnd::Disconnect);
    }
}

impl std::fmt::Debug for OpenCall {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("OpenCall").finish_non_exhaustive()
    }
}

// The released `ResponseBody` is unwind safe. A panic leaves only permits, which `Drop` releases.
impl std::panic::UnwindSafe for OpenCall {}
impl std::panic::RefUnwindSafe for OpenCall {}

/// A body that is blocked on its client is not polled, so it cannot run a timer of its own.
async fn pause_when_due(streaming: Weak<Mutex<StreamingCall>>) {
    loop {
        tokio::time::sleep(PAUSE_CHECK_INTERVAL).await;
        let Some(streaming) = streaming.upgrade() else { return };
        let StreamingCall { call_state, progress } = &mut *streaming.lock();
        if progress.is_established_stream() {
            call_state.finish_recovery_probe();
        }
        let now = clock::now();
        if progress.check_pause(now) {
            return call_state.update_permits(|permit| permit.pause(now));
        }
    }
}
