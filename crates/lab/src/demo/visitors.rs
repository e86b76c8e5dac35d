//! The demo's callers: visitors who each have an address and send one session of requests.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use http::Method;
use http_body_util::BodyExt;
use seawall_wire::{ConnectTarget, Error, Pool, RequestHead};
use tokio::time::{Instant, timeout_at};

/// Client timeout. A later response does not count as served.
pub const CLIENT_TIMEOUT: Duration = Duration::from_millis(500);
/// Path of the critical requests.
pub const CHECKOUT_PATH: &str = "/checkout";
/// The requests of one session, in order. A visitor abandons the session at the first failure.
pub const SESSION_PATHS: [&str; 5] =
    ["/feed", "/products/1", "/recommendations", "/cart", CHECKOUT_PATH];

/// The minimum time from a response to the same visitor's next request.
const THINK_TIME: Duration = Duration::from_millis(50);
/// Visitors have consecutive addresses in this /8 range.
const VISITOR_NETWORK: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 0);

pub(super) struct RequestSample {
    /// The index into [`SESSION_PATHS`].
    pub(super) step_index: usize,
    pub(super) outcome: RequestOutcome,
}

pub(super) enum RequestOutcome {
    /// `latency` is measured from the scheduled time.
    Served {
        latency: Duration,
    },
    Refused,
    NoResponse,
}

struct Session {
    address: Ipv4Addr,
    step_index: usize,
    next_request_at: Instant,
}

/// Assigns each scheduled request to a visitor, so that the request rate is independent of how many
/// sessions continue. A visitor's address is sent in `X-Forwarded-For`.
pub(super) struct Visitors {
    pool: Rc<Pool>,
    /// The sessions that have no request in flight, in ascending order of `next_request_at`.
    idle_sessions: RefCell<VecDeque<Session>>,
    visitor_count: Cell<u32>,
}

impl Visitors {
    pub(super) fn new(server_address: SocketAddr) -> Rc<Self> {
        Rc::new(Self {
            pool: Pool::new(ConnectTarget::plaintext(server_address)),
            idle_sessions: RefCell::default(),
            visitor_count: Cell::new(0),
        })
    }

    /// Sends the next request of a session that is due, or else the first of a new session.
    pub(super) async fn send_next_request(self: Rc<Self>, scheduled_at: Instant) -> RequestSample {
        let due_session = self
            .idle_sessions
            .borrow_mut()
            .pop_front_if(|session| session.next_request_at <= scheduled_at);
        let Session { address, step_index, .. } =
            due_session.unwrap_or_else(|| self.create_session(scheduled_at));
        let outcome = self.send_request(address, SESSION_PATHS[step_index], scheduled_at).await;
        if matches!(outcome, RequestOutcome::Served { .. }) && step_index + 1 < SESSION_PATHS.len()
        {
            self.idle_sessions.borrow_mut().push_back(Session {
                address,
                step_index: step_index + 1,
                next_request_at: Instant::now() + THINK_TIME,
            });
        }
        RequestSample { step_index, outcome }
    }

    fn create_session(&self, next_request_at: Instant) -> Session {
        self.visitor_count.update(|count| (count + 1) % (1 << 24));
        let address = VISITOR_NETWORK | Ipv4Addr::from_bits(self.visitor_count.get());
        Session { address, step_index: 0, next_request_at }
    }

    /// Sends one GET request on behalf of `client_address`.
    pub(super) async fn send_request(
        &self,
        client_address: Ipv4Addr,
        path: &str,
        scheduled_at: Instant,
    ) -> RequestOutcome {
        let address_text = client_address.to_string();
        let extra_headers = [("x-forwarded-for", address_text.as_bytes())];
        let head =
            RequestHead { extra_headers: &extra_headers, ..RequestHead::new(&Method::GET, path) };
        let request = async {
            let response = self.pool.send_buffered(&head, None).await?;
            let is_success = response.status().is_success();
            response.collect().await?;
            Ok::<_, Error>(is_success)
        };
        match timeout_at(scheduled_at + CLIENT_TIMEOUT, request).await {
            Ok(Ok(true)) => RequestOutcome::Served { latency: scheduled_at.elapsed() },
            Ok(Ok(false)) => RequestOutcome::Refused,
            Ok(Err(_)) | Err(_) => RequestOutcome::NoResponse,
        }
    }
}
