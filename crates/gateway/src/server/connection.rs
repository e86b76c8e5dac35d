//! Drives a downstream connection from accept to close: its timeouts, flushes and lingering close.

use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use seawall_wire::{DeadlineTimer, Protocol};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::time::Instant;

use super::connection_timer::{ConnectionTimer, TimeoutPhase};
use super::handshake::{self, Handshake};
use crate::downstream::connection_state::ConnectionState;
use crate::sockets::{AcceptedSocket, HandshakeOptions};
use crate::state::worker::Worker;
use crate::util::future::pin_in_place;

/// Lingering close (RFC 9112, 9.6): closing a socket with unread input sends a reset, which can
/// discard the response in transit. Input is therefore drained first, for at most this long.
const LINGER_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) async fn serve_connection(
    worker: &Rc<Worker>,
    accepted: AcceptedSocket,
    handshake_options: HandshakeOptions,
) {
    // Boxed, so that an idle connection does not keep the memory of its handshake.
    let opening = pin_in_place(|| open_connection(worker, accepted, handshake_options));
    let Some((mut driver, protocol)) = opening.await else { return };
    match protocol {
        Protocol::Http1 => driver.serve_http1().await,
        Protocol::Http2 => Box::pin(driver.serve_http2()).await,
    }
}

async fn open_connection(
    worker: &Rc<Worker>,
    accepted: AcceptedSocket,
    handshake_options: HandshakeOptions,
) -> Option<(ConnectionDriver, Protocol)> {
    let worker_context = worker.get_context();
    let runtime_config = &worker_context.runtime_config;
    let first_head_deadline = Instant::now() + runtime_config.config.clients.head_timeout.0;
    let mut timer = DeadlineTimer::new(first_head_deadline);
    let closing = poll_fn(|_| if worker.is_closing() { Poll::Ready(()) } else { Poll::Pending });
    let Handshake { stream, peer, protocol } = tokio::select! {
        biased;
        result = handshake::perform_handshake(accepted, handshake_options, runtime_config) => result.ok()?,
        () = &mut timer => return None,
        // The worker wakes every connection when the phase changes.
        () = closing => return None,
    };
    let connection = ConnectionState::new(worker.clone(), peer, stream);
    let timer = ConnectionTimer::new(timer);
    Some((ConnectionDriver { connection, timer, is_closing: false }, protocol))
}

/// The reason why a connection stopped serving requests.
pub(super) enum CloseReason {
    Finished,
    TimedOut(TimeoutPhase),
    /// The client has disconnected, or a response is incomplete.
    Broken,
}

pub(super) struct ConnectionDriver {
    pub(super) connection: Rc<ConnectionState>,
    timer: ConnectionTimer,
    /// Whether the graceful shutdown has been started.
    pub(super) is_closing: bool,
}

impl ConnectionDriver {
    /// Polls `step` until it completes or a client timeout expires. Its second argument is `true`
    /// once, when graceful shutdown must start.
    pub(super) fn drive<T>(
        &mut self,
        mut step: impl FnMut(&mut Context<'_>, bool) -> Poll<T>,
    ) -> impl Future<Output = Result<T, CloseReason>> {
        poll_fn(move |cx| {
            let should_close = self.connection.worker.is_closing()
                && !std::mem::replace(&mut self.is_closing, true);
            if let Poll::Ready(output) = step(cx, should_close) {
                return Poll::Ready(Ok(output));
            }
            if let Poll::Ready(Err(_)) = self.connection.stream.poll_flush_deferred(cx) {
                return Poll::Ready(Err(CloseReason::Broken));
            }
            let timeout = self.timer.poll_timeout(cx, &self.connection, self.is_closing);
            timeout.map(|phase| Err(CloseReason::TimedOut(phase)))
        })
    }

    /// Returns whether all buffered output was written before a timeout.
    pub(super) async fn flush(&mut self) -> bool {
        let mut stream = self.connection.stream.clone();
        poll_fn(|cx| match Pin::new(&mut stream).poll_flush(cx) {
            Poll::Ready(result) => Poll::Ready(result.is_ok()),
            Poll::Pending => self.timer.poll_timeout(cx, &self.connection, false).map(|_| false),
        })
        .await
    }

    pub(super) async fn close(&mut self) {
        if !self.flush().await {
            return;
        }
        self.connection.finish_close_delimited_response();
        let mut stream = self.connection.stream.clone();
        let linger = async {
            stream.shutdown().await?;
            tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
        };
        // An idle client has no data in transit, and must not delay the shutdown.
        let linger_timeout = if self.is_closing { LINGER_TIMEOUT / 10 } else { LINGER_TIMEOUT };
        let mut linger = std::pin::pin!(linger);
        while tokio::time::timeout(linger_timeout, &mut linger).await.is_err()
            && self.timer.is_client_still_reading(&self.connection)
        {}
    }
}
