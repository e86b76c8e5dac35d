//! The per-thread connection pool of one endpoint.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use http::Response;
use tokio::time::Instant;

use crate::http1::{self, Http1Connection};
use crate::{
    ConnectTarget, Error, IncomingBody, Protocol, RequestBody, RequestHead, Socket, http2,
};

const MAX_IDLE_CONNECTIONS: usize = 4096;
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// A request that cannot be retried must not race with the endpoint closing an idle connection.
/// Servers have longer keep-alive timeouts than this; the shortest, gunicorn's, is 2 s.
const WRITE_IDLE_TIMEOUT: Duration = Duration::from_secs(1);

/// A graceful close keeps a local port in TIME_WAIT, and a reset makes some endpoints log an error.
/// So connections are reset only beyond one close per interval, after a burst of the tolerance.
const GRACEFUL_CLOSE_INTERVAL: Duration = Duration::from_millis(250);
const GRACEFUL_CLOSE_TOLERANCE: Duration = Duration::from_secs(30);

/// One thread's connections to one endpoint.
///
/// Invariant: on an idle connection, the complete request was written and the complete response was
/// read, and no excess bytes have arrived or may follow. Any other connection is closed.
pub struct Pool {
    target: ConnectTarget,
    /// A LIFO stack, so that as few connections as possible stay in use.
    idle: RefCell<Vec<Http1Connection>>,
    http2_pool: http2::Http2Pool,
    is_shared: bool,
    /// The theoretical time of the next graceful close, as in GCRA.
    next_close_at: Cell<Instant>,
}

impl Pool {
    /// Creates an empty pool for `target`.
    pub fn new(target: ConnectTarget) -> Rc<Self> {
        Self::with_sharing(target, true)
    }

    /// A pool for one client whose connection carries state, such as an NTLM login. Writes reuse
    /// the connection after any idle time, because a new connection would lose that state.
    pub fn dedicated(target: ConnectTarget) -> Rc<Self> {
        Self::with_sharing(target, false)
    }

    fn with_sharing(target: ConnectTarget, is_shared: bool) -> Rc<Self> {
        Rc::new(Self {
            target,
            idle: RefCell::default(),
            http2_pool: Default::default(),
            is_shared,
            next_close_at: Cell::new(Instant::now()),
        })
    }

    /// Whether its connections serve several clients.
    pub(crate) fn is_shared(&self) -> bool {
        self.is_shared
    }

    /// Sends a request and returns the final response, without its hop-by-hop headers. Only
    /// connecting has a timeout here: drop the future to cancel the request.
    pub async fn send(
        self: &Rc<Self>,
        head: &RequestHead<'_>,
        body: Option<RequestBody>,
        now: Instant,
    ) -> Result<Response<IncomingBody>, Error> {
        if head.protocol == Protocol::Http2 {
            return Box::pin(self.http2_pool.send(&self.target, head, body, now)).await;
        }
        let connection = match self.take_idle_connection(head, now) {
            Some(connection) => connection,
            None => Http1Connection::new(Box::pin(self.target.connect(Protocol::Http1)).await?),
        };
        http1::Exchange::new(connection, head, &self.target.authority, body, self).await
    }

    /// Closes the idle connections, so that the next request gets a new one.
    pub fn close_idle(&self) {
        self.idle.take();
    }

    /// Closes connections that have exceeded the idle timeout or that the endpoint has closed. Call
    /// it about once per second. Returns whether any connections remain.
    pub fn evict_idle(&self, now: Instant) -> bool {
        let mut idle = self.idle.borrow_mut();
        idle.retain_mut(|connection| {
            connection.idle_time(now) < IDLE_TIMEOUT && connection.is_probably_open()
        });
        self.http2_pool.evict_idle(now, IDLE_TIMEOUT) || !idle.is_empty()
    }

    fn take_idle_connection(
        &self,
        head: &RequestHead<'_>,
        now: Instant,
    ) -> Option<Http1Connection> {
        let mut idle = self.idle.borrow_mut();
        while let Some(mut connection) = idle.pop() {
            if !connection.is_probably_open() {
                continue;
            }
            let is_safe_to_reuse = (head.method.is_idempotent() && !head.at_most_once)
                || ((!self.is_shared || connection.idle_time(now) < WRITE_IDLE_TIMEOUT)
                    && connection.stream.with_socket(Socket::is_open_and_idle));
            return is_safe_to_reuse.then_some(connection);
        }
        None
    }

    /// Chooses how to close a connection that has completed its exchange, but may not be reused.
    pub(crate) fn prepare_close(&self, connection: &Http1Connection) {
        let now = Instant::now();
        let close_at = self.next_close_at.get().max(now);
        if close_at - now < GRACEFUL_CLOSE_TOLERANCE {
            self.next_close_at.set(close_at + GRACEFUL_CLOSE_INTERVAL);
        } else {
            connection.stream.with_socket(Socket::enable_reset_on_close);
        }
    }

    pub(crate) fn release_connection(&self, mut connection: Http1Connection) {
        let mut idle = self.idle.borrow_mut();
        if idle.len() < MAX_IDLE_CONNECTIONS {
            connection.idle_since = Some(Instant::now());
            idle.push(connection);
        }
    }
}
