//! The progress of a response after its head: when its permits pause, and how it ended.

use std::time::Duration;

use http::{HeaderMap, Response, StatusCode};

use crate::admission::Backpressure;
use crate::{Outcome, Time, http_semantics};

/// How often to call [`ResponseProgress::check_pause`].
pub const PAUSE_CHECK_INTERVAL: Duration = Duration::from_millis(20);
/// A response that waits this long for its client uses none of the upstream's capacity.
const MAX_CLIENT_WAIT: Duration = Duration::from_millis(30);
/// A stream is idle after this much silence. Silence before its first chunk may be a queue.
const MAX_STREAM_SILENCE: Duration = Duration::from_secs(2);
/// A body that lasts this long is balanced as a stream, whatever its media type.
const MIN_LONG_LIVED_AGE: Duration = Duration::from_secs(2);

/// What a response head says about the lifetime of its body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResponseKind {
    /// A body that the client is expected to read to its end.
    Finite,
    /// Server-sent events.
    EventStream,
    /// A gRPC call, which may be a stream, and whose status is in its trailers.
    Grpc,
    /// A 101 response.
    Tunnel,
}

impl ResponseKind {
    /// Classifies `response`. `is_grpc` describes its request.
    pub fn from_response<B>(response: &Response<B>, is_grpc: bool) -> Self {
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            Self::Tunnel
        } else if is_grpc {
            Self::Grpc
        } else if http_semantics::is_event_stream(response.headers()) {
            Self::EventStream
        } else {
            Self::Finite
        }
    }
}

/// The event that ends a response body.
#[derive(Clone, Copy, Debug)]
pub enum BodyEnd<'a> {
    /// The body is complete, with these trailers.
    Complete(Option<&'a HeaderMap>),
    /// The upstream's body failed.
    Error,
    /// The upstream sent nothing within the idle timeout.
    IdleTimeout,
    /// The client disconnected, or its request body failed.
    Disconnect,
}

/// How a response ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BodyResult {
    /// For endpoint health, circuit breakers, canaries and metrics. A client ends a stream by
    /// disconnecting, so that is a success.
    pub outcome: Outcome,
    /// For admission, to which a stream that its client ended is not a completion.
    pub admission_outcome: Outcome,
    /// The backpressure in the trailers.
    pub backpressure: Option<Backpressure>,
}

impl BodyResult {
    /// A complete response.
    pub const SUCCESS: Self =
        Self { outcome: Outcome::Success, admission_outcome: Outcome::Success, backpressure: None };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum BlockedOn {
    Client,
    Upstream,
}

/// Divides the time after a response head between the upstream and the client.
///
/// A response is blocked on the upstream from a poll that finds no data until the next chunk, and
/// on the client at all other times.
#[derive(Debug)]
pub struct ResponseProgress {
    kind: ResponseKind,
    head_at: Time,
    /// `None` if the length is unknown.
    remaining_bytes: Option<u64>,
    has_chunk: bool,
    blocked_on: BlockedOn,
    blocked_since: Time,
    client_wait: Duration,
    upstream_wait: Duration,
    upstream_delay: Duration,
    is_paused: bool,
}

impl ResponseProgress {
    /// Starts at the arrival of the head. `length` is the body's size in bytes, if it is known.
    pub fn new(now: Time, kind: ResponseKind, length: Option<u64>) -> Self {
        Self {
            kind,
            head_at: now,
            remaining_bytes: length,
            has_chunk: false,
            blocked_on: BlockedOn::Client,
            blocked_since: now,
            client_wait: Duration::ZERO,
            upstream_wait: Duration::ZERO,
            upstream_delay: Duration::ZERO,
            is_paused: false,
        }
    }

    /// The kind that was passed to [`Self::new`].
    pub fn get_kind(&self) -> ResponseKind {
        self.kind
    }

    /// When the head arrived.
    pub fn get_head_time(&self) -> Time {
        self.head_at
    }

    /// Whether it is a tunnel, or an event stream or gRPC call that has sent data.
    pub fn is_established_stream(&self) -> bool {
        self.kind == ResponseKind::Tunnel || self.kind != ResponseKind::Finite && self.has_chunk
    }

    /// Whether load balancing must count it apart from short requests.
    pub fn is_long_lived(&self, now: Time) -> bool {
        self.is_paused || now - self.head_at >= MIN_LONG_LIVED_AGE
    }

    /// Whether any data has arrived.
    pub fn has_chunk(&self) -> bool {
        self.has_chunk
    }

    /// Whether a finite body has begun, and waits for the upstream to continue it.
    pub fn is_body_pending(&self) -> bool {
        self.kind == ResponseKind::Finite
            && self.has_chunk
            && self.blocked_on == BlockedOn::Upstream
    }

    /// Records that the client is ready for data, and that the upstream has none.
    pub fn record_pending(&mut self, now: Time) {
        if self.blocked_on == BlockedOn::Client {
            self.end_wait(now, BlockedOn::Upstream);
        }
    }

    /// Records that `byte_count` bytes were passed to the client.
    pub fn record_chunk(&mut self, now: Time, byte_count: usize) {
        self.end_wait(now, BlockedOn::Client);
        self.has_chunk = true;
        if let Some(remaining_bytes) = &mut self.remaining_bytes {
            *remaining_bytes = remaining_bytes.saturating_sub(byte_count as u64);
        }
    }

    /// Records that the upstream is silent because it waits for the rest of the request body.
    pub fn record_upload_wait(&mut self) {
        self.blocked_on = BlockedOn::Client;
    }

    fn end_wait(&mut self, now: Time, next: BlockedOn) {
        let wait = now - std::mem::replace(&mut self.blocked_since, now);
        match std::mem::replace(&mut self.blocked_on, next) {
            BlockedOn::Client => self.client_wait += wait,
            BlockedOn::Upstream if self.kind != ResponseKind::Finite => {}
            BlockedOn::Upstream => {
                self.upstream_wait += wait;
                self.upstream_delay = match self.remaining_bytes {
                    Some(_) => self.upstream_wait,
                    None => self.upstream_delay.max(wait),
                };
            }
        }
    }

    /// The total wait for the upstream after the head. It is zero for a stream or a tunnel.
    pub fn get_upstream_wait(&self) -> Duration {
        self.upstream_wait
    }

    /// The latency that the body adds to that of the head. It is the total wait for the upstream if
    /// the length is known, and otherwise the longest wait. Silence in a stream is not latency.
    pub fn get_upstream_delay(&self) -> Duration {
        self.upstream_delay
    }

    /// Returns `true`, once, when the request uses none of the upstream's capacity: it is blocked on
    /// its client, or is a tunnel or an idle stream.
    pub fn check_pause(&mut self, now: Time) -> bool {
        if self.is_paused {
            return false;
        }
        let wait = now - self.blocked_since;
        // A client that reads steadily but slowly causes many short waits.
        let is_client_bound = self.client_wait >= MAX_CLIENT_WAIT.max((now - self.head_at) / 2);
        let is_blocked = match self.blocked_on {
            BlockedOn::Client => wait >= MAX_CLIENT_WAIT,
            BlockedOn::Upstream => self.is_established_stream() && wait >= MAX_STREAM_SILENCE,
        };
        self.is_paused = self.kind == ResponseKind::Tunnel || is_client_bound || is_blocked;
        self.is_paused
    }

    /// Classifies the `end` of the response to the caller with `caller_hash`.
    pub fn finish(&mut self, now: Time, end: BodyEnd<'_>, caller_hash: u64) -> BodyResult {
        self.end_wait(now, BlockedOn::Client);
        let is_established_stream = self.is_established_stream();
        let mut backpressure = None;
        let admission_outcome = match end {
            BodyEnd::Complete(Some(trailers)) if self.kind == ResponseKind::Grpc => {
                backpressure = http_semantics::classify_grpc_backpressure(trailers, caller_hash);
                let is_failure = http_semantics::has_grpc_failure(trailers);
                if is_failure { Outcome::Failure } else { Outcome::Success }
            }
            BodyEnd::Complete(_) => Outcome::Success,
            BodyEnd::Error => Outcome::Failure,
            // A healthy stream may have no events to send.
            BodyEnd::IdleTimeout if is_established_stream && self.is_paused => Outcome::Abandoned,
            BodyEnd::IdleTimeout => Outcome::Timeout,
            // A server drops a body of known length after its last byte, without polling it again.
            BodyEnd::Disconnect if self.remaining_bytes == Some(0) => Outcome::Success,
            BodyEnd::Disconnect => Outcome::Abandoned,
        };
        let outcome = match admission_outcome {
            Outcome::Abandoned if is_established_stream => Outcome::Success,
            outcome => outcome,
        };
        BodyResult { outcome, admission_outcome, backpressure }
    }
}
