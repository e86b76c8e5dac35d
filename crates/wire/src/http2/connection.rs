//! One HTTP/2 connection to an endpoint, and the task that drives it and checks that it is alive.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::Bytes;
use h2::client::{Builder, Connection, SendRequest};
use tokio::io::AsyncWriteExt;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::Instant;

use super::{DATA_FRAME_BUDGET, Http2Io, Http2Receiver};
use crate::{BufferedStream, DeadlineTimer, Error, MAX_HEAD_BYTES, Stream};

/// The flow-control window of a stream, which bounds the data buffered for a slow client.
const STREAM_WINDOW_BYTES: u32 = 512 * 1024;

/// The maximum number of streams per connection. The connection window covers all of their windows,
/// so that slow clients cannot stall the other streams.
const MAX_STREAMS: usize = 250;

/// The bound on the data that h2 queues for one request body.
const MAX_SEND_BUFFER_BYTES: usize = 256 * 1024;

/// If nothing arrives for this long after a request, the endpoint is sent a probe.
const PROBE_DELAY: Duration = Duration::from_secs(1);
/// After this long, the connection is silent, and new requests prefer another one.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(3);
/// A connection is also probed at this interval, and closed once it has been silent for as long.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_mins(3);
/// The timeout for sending the final GOAWAY.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// The state that a connection shares with its task and its streams.
#[derive(Default)]
pub(super) struct SharedState {
    pub(super) receiver: Rc<Http2Receiver>,
    pub(super) stream_count: Cell<usize>,
    /// When a request was first sent after the latest input.
    pub(super) unanswered_since: Cell<Option<Instant>>,
}

/// Once it is dropped, the connection closes after its last stream.
pub(super) struct Http2Connection {
    pub(super) sender: SendRequest<Bytes>,
    pub(super) state: Rc<SharedState>,
    pub(super) last_used: Instant,
    task: JoinHandle<()>,
}

impl Http2Connection {
    /// Returns once the endpoint's SETTINGS have arrived. They prove that it speaks HTTP/2, and
    /// tell how many streams it accepts.
    pub(super) async fn open(stream: Stream) -> Result<Self, Error> {
        let stream = BufferedStream::new(stream);
        let state = Rc::<SharedState>::default();
        let (sender, connection) = Builder::new()
            .initial_max_send_streams(0)
            .initial_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(STREAM_WINDOW_BYTES * MAX_STREAMS as u32)
            .max_header_list_size(MAX_HEAD_BYTES as u32)
            .max_send_buffer_size(MAX_SEND_BUFFER_BYTES)
            .data_frame_budget(DATA_FRAME_BUDGET)
            .enable_push(false)
            .handshake(state.receiver.wrap_stream(stream.clone()))
            .await
            .or(Err(Error::Unsent))?;
        let mut driver = Driver {
            connection,
            stream,
            state: state.clone(),
            timer: DeadlineTimer::new(Instant::now()),
            keep_alive_at: Instant::now() + KEEP_ALIVE_INTERVAL,
            is_probing: false,
        };
        poll_fn(|cx| match driver.poll_connection(cx) {
            Poll::Ready(()) => Poll::Ready(Err(Error::Unsent)),
            Poll::Pending if sender.current_max_send_streams() > 0 => Poll::Ready(Ok(())),
            Poll::Pending => Poll::Pending,
        })
        .await?;
        // The handshake is no response to the first request.
        state.receiver.take_has_received();
        Ok(Self { sender, state, last_used: Instant::now(), task: spawn_local(driver.run()) })
    }

    /// Whether it has neither closed nor received a GOAWAY.
    pub(super) fn is_open(&mut self) -> bool {
        let readiness = self.sender.poll_ready(&mut Context::from_waker(Waker::noop()));
        !self.task.is_finished() && !matches!(readiness, Poll::Ready(Err(_)))
    }

    pub(super) fn has_free_stream(&self) -> bool {
        self.state.stream_count.get() < self.sender.current_max_send_streams().min(MAX_STREAMS)
    }

    pub(super) fn is_silent(&self, now: Instant) -> bool {
        self.state.unanswered_since.get().is_some_and(|since| now - since > SILENCE_TIMEOUT)
    }

    /// Closes the connection at once, which fails its streams.
    pub(super) fn abort(self) {
        self.task.abort();
    }
}

struct Driver {
    connection: Connection<Http2Io, Bytes>,
    stream: BufferedStream,
    state: Rc<SharedState>,
    timer: DeadlineTimer,
    keep_alive_at: Instant,
    is_probing: bool,
}

impl Driver {
    async fn run(mut self) {
        poll_fn(|cx| match self.poll_connection(cx) {
            Poll::Ready(()) => Poll::Ready(()),
            Poll::Pending => self.poll_dead(cx),
        })
        .await;
        drop(self.connection);
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, self.stream.shutdown()).await;
    }

    /// Ready once the connection has ended. Its streams report any error.
    fn poll_connection(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if Pin::new(&mut self.connection).poll(cx).is_ready() {
            return Poll::Ready(());
        }
        self.state.receiver.finish_poll(cx);
        match self.stream.poll_flush_deferred(cx) {
            Poll::Ready(Err(_)) => Poll::Ready(()),
            _ => Poll::Pending,
        }
    }

    /// Probes a connection that receives nothing. Ready once it has been silent for too long.
    fn poll_dead(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let unanswered_since = &self.state.unanswered_since;
        if self.state.receiver.take_has_received() {
            unanswered_since.set(None);
            self.is_probing = false;
        }
        self.timer.set_deadline(match unanswered_since.get() {
            None => self.keep_alive_at,
            Some(since) if self.is_probing => since + KEEP_ALIVE_INTERVAL,
            Some(since) => since + PROBE_DELAY,
        });
        ready!(self.timer.poll_expired(cx));
        if std::mem::replace(&mut self.is_probing, true) {
            return Poll::Ready(());
        }
        let now = Instant::now();
        unanswered_since.update(|since| since.or(Some(now)));
        self.keep_alive_at = now + KEEP_ALIVE_INTERVAL;
        // The probe is a SETTINGS frame, which must be acknowledged. gRPC servers close a
        // connection that sends PING more often than every five minutes. This fails only if earlier
        // SETTINGS are unacknowledged, and those then serve as the probe.
        let _ = self.connection.set_initial_window_size(STREAM_WINDOW_BYTES);
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}
