//! A response body that is streamed from an upstream, subject to its `idle_timeout`.

use std::task::{Context, Poll, ready};

use seawall_wire::{DeadlineTimer, Error, IncomingBody};
use tokio::time::Instant;

use super::request_body::ReplayBody;
use super::response_permits::ResponsePermits;
use crate::cache::shared_body::FrameResult;

pub(super) struct UpstreamBody {
    pub(super) body: IncomingBody,
    pub(super) permits: ResponsePermits,
    /// Progress of the request body also resets the idle timeout.
    request_body: Option<ReplayBody>,
    idle_timer: Option<DeadlineTimer>,
    pub(super) has_timed_out: bool,
}

impl UpstreamBody {
    pub(super) fn new(
        body: IncomingBody,
        permits: ResponsePermits,
        request_body: Option<ReplayBody>,
    ) -> Self {
        Self { body, permits, request_body, idle_timer: None, has_timed_out: false }
    }

    pub(super) fn is_upload_blocked_on_client(&self) -> bool {
        self.request_body.as_ref().is_some_and(ReplayBody::is_blocked_on_client)
    }

    /// Whether an error of this body was caused by the client's request body.
    pub(super) fn is_client_error(&self) -> bool {
        self.request_body.as_ref().and_then(ReplayBody::get_failure).is_some()
            || self.has_timed_out && self.is_upload_blocked_on_client()
    }

    pub(super) fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<FrameResult> {
        let reserve = |bytes| self.permits.route.get_buffer_budget().try_reserve_read(bytes);
        let frame = match self.body.poll_metered_frame(cx, &reserve) {
            Poll::Ready(frame) => frame,
            Poll::Pending => Some(Err(ready!(self.poll_idle_timeout(cx)))),
        };
        self.idle_timer = None;
        if let Some(Err(error)) = &frame {
            let upstream = &self.permits.upstream;
            upstream.log_warning(format_args!("a response body was cut short: {error}"));
        }
        Poll::Ready(frame)
    }

    fn poll_idle_timeout(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        let idle_timeout = self.permits.upstream.settings.idle_timeout.0;
        let timer = self
            .idle_timer
            .get_or_insert_with(|| DeadlineTimer::new(Instant::now() + idle_timeout));
        loop {
            ready!(timer.poll_expired(cx));
            match self
                .request_body
                .as_ref()
                .map(|request_body| request_body.last_progress() + idle_timeout)
            {
                Some(deadline) if deadline > Instant::now() => timer.set_deadline(deadline),
                _ => {
                    self.has_timed_out = true;
                    let message = format!("no data received within idle_timeout={idle_timeout:?}");
                    return Poll::Ready(Error::ConnectionLost(message.into()));
                }
            }
        }
    }
}
