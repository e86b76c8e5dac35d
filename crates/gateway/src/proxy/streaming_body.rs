//! A response body that is still arriving. Its end is the end of its request.

use std::cell::RefCell;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use http_body::{Body, SizeHint};
use seawall_policy::response_progress::{BodyEnd, ResponseKind, ResponseProgress};
use seawall_policy::{Outcome, Time};
use seawall_wire::Upgraded;

use super::backend_selection::PendingCanarySample;
use super::body_monitor;
use super::read_ahead::ReadAhead;
use super::request_stats::RequestStats;
use super::response_permits::ResponsePermits;
use super::upstream_body::UpstreamBody;
use crate::buffer::ByteQueue;
use crate::cache::shared_body::{FrameResult, SharedBodyReader};
use crate::runtime_config::RequestOutcome;
use crate::util::clock;

#[expect(
    clippy::large_enum_variant,
    reason = "a box would add an allocation to the common variant"
)]
enum BodySource {
    Upstream(UpstreamBody),
    /// Another task reads the body from the upstream in order to store a copy, and holds its
    /// permits.
    Shared(SharedBodyReader),
    /// A shared body that has been read to its end, and that this must not keep in memory.
    Released,
}

impl BodySource {
    fn get_permits(&mut self) -> Option<&mut ResponsePermits> {
        match self {
            Self::Upstream(upstream_body) => Some(&mut upstream_body.permits),
            Self::Shared(_) | Self::Released => None,
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Upstream(upstream_body) => upstream_body.body.size_hint(),
            Self::Shared(reader) => reader.size_hint(),
            Self::Released => SizeHint::with_exact(0),
        }
    }

    fn classify_error(&self) -> BodyEnd<'static> {
        match self {
            Self::Upstream(body) if body.is_client_error() => BodyEnd::Disconnect,
            Self::Upstream(body) if body.has_timed_out => BodyEnd::IdleTimeout,
            Self::Shared(reader) if reader.is_evicted() => BodyEnd::Disconnect,
            _ => BodyEnd::Error,
        }
    }
}

/// Invariant: the permits, the canary sample and the statistics receive exactly one result: at the
/// last frame, at an error, or on drop.
pub(crate) struct StreamingBody {
    source: BodySource,
    progress: ResponseProgress,
    caller_hash: u64,
    /// Cleared at the first wait. Until then the data counts as having arrived with the head, and
    /// needs no clock read.
    is_with_head: bool,
    monitor_key: Option<usize>,
    /// An empty queue, if the body is to be read ahead once it is blocked on its client.
    spare_queue: Option<ByteQueue>,
    read_ahead: Option<Box<ReadAhead>>,
    /// Set at the end.
    outcome: Option<Outcome>,
    pub(super) canary_sample: Option<PendingCanarySample>,
    pub(super) stats: Option<RequestStats>,
}

impl StreamingBody {
    fn new(source: BodySource, head_at: Time, kind: ResponseKind, caller_hash: u64) -> Self {
        Self {
            progress: ResponseProgress::new(head_at, kind, source.size_hint().exact()),
            source,
            caller_hash,
            is_with_head: true,
            monitor_key: None,
            spare_queue: None,
            read_ahead: None,
            outcome: None,
            canary_sample: None,
            stats: None,
        }
    }

    pub(super) fn from_upstream(
        mut upstream_body: UpstreamBody,
        head_at: Time,
        kind: ResponseKind,
        caller_hash: u64,
    ) -> Rc<RefCell<Self>> {
        if kind == ResponseKind::EventStream {
            upstream_body.permits.mark_long_lived();
        }
        let mut body = Self::new(BodySource::Upstream(upstream_body), head_at, kind, caller_hash);
        Rc::new_cyclic(|weak_body| {
            if kind == ResponseKind::Tunnel {
                body.pause_if_due(head_at);
            } else if body.is_end_stream() {
                body.finish_at(head_at, BodyEnd::Complete(None));
            } else {
                body.monitor_key = Some(body_monitor::register_body(weak_body.clone()));
            }
            RefCell::new(body)
        })
    }

    pub(super) fn from_shared(reader: SharedBodyReader, kind: ResponseKind) -> Rc<RefCell<Self>> {
        Rc::new(RefCell::new(Self::new(BodySource::Shared(reader), clock::now(), kind, 0)))
    }

    pub(super) fn get_kind(&self) -> ResponseKind {
        self.progress.get_kind()
    }

    pub(super) fn has_ended(&self) -> bool {
        self.outcome.is_some()
    }

    /// Takes the upstream connection of a 101 response, with its idle timeout.
    pub(super) fn take_upgraded(&mut self) -> Option<(Box<Upgraded>, Duration)> {
        let BodySource::Upstream(UpstreamBody { body, permits, .. }) = &mut self.source else {
            return None;
        };
        Some((body.take_upgraded()?, permits.upstream.settings.idle_timeout.0))
    }

    /// Lets `queue` take what a slow client cannot, so that the upstream can finish its response.
    pub(super) fn enable_read_ahead(body: &Rc<RefCell<Self>>, queue: ByteQueue) {
        let mut this = body.borrow_mut();
        if this.get_kind() == ResponseKind::Finite && !this.has_ended() {
            this.spare_queue = Some(queue);
            this.monitor_key
                .get_or_insert_with(|| body_monitor::register_body(Rc::downgrade(body)));
        }
    }

    /// Called when the body has been paused.
    pub(super) fn start_read_ahead(body: &Rc<RefCell<Self>>) {
        let mut this = body.borrow_mut();
        let Some(queue) = this.spare_queue.take() else { return };
        let weak_body = Rc::downgrade(body);
        let task = tokio::task::spawn_local(std::future::poll_fn(move |cx| {
            weak_body
                .upgrade()
                .map_or(Poll::Ready(()), |body| body.borrow_mut().poll_read_ahead(cx))
        }));
        this.read_ahead = Some(Box::new(ReadAhead::new(queue, task)));
    }

    fn poll_read_ahead(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Some(mut read_ahead) = self.read_ahead.take() else { return Poll::Ready(()) };
        let poll = read_ahead.poll_fill(cx, |cx| self.poll_source(cx));
        self.read_ahead = Some(read_ahead);
        if poll.is_ready() && matches!(self.source, BodySource::Shared(_)) {
            self.source = BodySource::Released;
        }
        poll
    }

    pub(super) fn is_end_stream(&self) -> bool {
        self.read_ahead.is_none() && self.has_source_ended()
    }

    fn has_source_ended(&self) -> bool {
        matches!(&self.source, BodySource::Upstream(source) if source.body.is_end_stream())
    }

    pub(super) fn size_hint(&self) -> SizeHint {
        let unread_bytes = self.read_ahead.as_ref().map_or(0, |ahead| ahead.count_unread_bytes());
        let length = self.source.size_hint().exact();
        length.map(|length| SizeHint::with_exact(length + unread_bytes)).unwrap_or_default()
    }

    pub(super) fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<FrameResult> {
        match &mut self.read_ahead {
            Some(read_ahead) => read_ahead.poll_frame(cx),
            None => self.poll_source(cx),
        }
    }

    fn poll_source(&mut self, cx: &mut Context<'_>) -> Poll<FrameResult> {
        let poll = match &mut self.source {
            BodySource::Upstream(upstream_body) => upstream_body.poll_frame(cx),
            BodySource::Shared(reader) => reader.poll_frame(cx),
            BodySource::Released => Poll::Ready(None),
        };
        let Poll::Ready(next) = poll else {
            self.record_wait();
            self.progress.record_pending(clock::now());
            return Poll::Pending;
        };
        match &next {
            Some(Ok(frame)) if let Some(data) = frame.data_ref() => self.record_chunk(data.len()),
            Some(Ok(frame)) => _ = self.finish(BodyEnd::Complete(frame.trailers_ref())),
            Some(Err(_)) => _ = self.finish(self.source.classify_error()),
            None => _ = self.finish(BodyEnd::Complete(None)),
        }
        Poll::Ready(next)
    }

    fn read_clock(&self) -> Time {
        if self.is_with_head { self.progress.get_head_time() } else { clock::now() }
    }

    /// Records that the response does not end together with its head.
    fn record_wait(&mut self) {
        if std::mem::take(&mut self.is_with_head)
            && let Some(permits) = self.source.get_permits()
        {
            permits.record_head(self.progress.get_head_time());
        }
    }

    fn record_chunk(&mut self, byte_count: usize) {
        let now = self.read_clock();
        self.progress.record_chunk(now, byte_count);
        if let Some(permits) = self.source.get_permits() {
            permits.record_chunk(now);
        }
        if self.has_source_ended() && !self.has_ended() {
            self.finish_at(now, BodyEnd::Complete(None));
        }
    }

    /// Pauses the permits if the request uses none of the upstream's capacity. Returns `true` if it
    /// has done so, after which the monitor must remove the body.
    pub(super) fn pause_if_due(&mut self, now: Time) -> bool {
        if matches!(&self.source, BodySource::Upstream(body) if body.is_upload_blocked_on_client())
        {
            self.progress.record_upload_wait();
        }
        let should_pause = self.progress.check_pause(now);
        let is_stream = self.progress.get_kind() != ResponseKind::Finite;
        if let Some(permits) = self.source.get_permits() {
            if self.progress.is_established_stream() || is_stream && should_pause {
                permits.finish_recovery_probe(now);
            }
            if should_pause {
                permits.pause(now);
            }
            if self.progress.is_long_lived(now) {
                permits.mark_long_lived();
            }
        }
        self.record_wait();
        self.monitor_key.take_if(|_| should_pause);
        should_pause
    }

    /// Ends the request unless it has ended, and returns its outcome.
    pub(super) fn finish(&mut self, end: BodyEnd<'_>) -> RequestOutcome {
        let outcome = self.outcome.unwrap_or_else(|| self.finish_at(self.read_clock(), end));
        RequestOutcome::from_body_outcome(outcome)
    }

    fn finish_at(&mut self, now: Time, end: BodyEnd<'_>) -> Outcome {
        if let Some(key) = self.monitor_key.take() {
            body_monitor::unregister_body(key);
        }
        if matches!(end, BodyEnd::Disconnect)
            && self.progress.is_body_pending()
            && let Some(permits) = self.source.get_permits()
        {
            permits.mark_pending_body();
        }
        let result = self.progress.finish(now, end, self.caller_hash);
        let upstream_delay = self.progress.get_upstream_delay();
        if let Some(permits) = self.source.get_permits() {
            permits.finish(now, result, upstream_delay);
        }
        if let Some(sample) = self.canary_sample.take() {
            sample.record(now, result.outcome, self.progress.get_head_time() + upstream_delay);
        }
        if let Some(mut stats) = self.stats.take() {
            // A client that got only the head has waited for its response until now.
            if result.outcome == Outcome::Abandoned && !self.progress.has_chunk() {
                stats.record.latency += upstream_delay;
            }
            stats.add_service_time(self.progress.get_upstream_wait());
            stats.record(RequestOutcome::from_body_outcome(result.outcome));
        }
        *self.outcome.insert(result.outcome)
    }
}

impl Drop for StreamingBody {
    fn drop(&mut self) {
        self.finish(BodyEnd::Disconnect);
    }
}
