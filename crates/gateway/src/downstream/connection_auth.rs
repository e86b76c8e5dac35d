//! Connection-bound authentication: NTLM, Negotiate and Kerberos (RFC 4559, section 6).
//!
//! After such a login the endpoint treats every request on that TCP connection as the user's,
//! with or without an `Authorization` header.
//!
//! Invariant: an upstream connection that has carried one of these schemes is used by one
//! downstream connection only, and closes with it.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use http::request::Parts;
use http::{HeaderValue, Version, header};
use seawall_wire::Pool;

use crate::upstream::{Endpoint, Upstream};

const SCHEMES: [&[u8]; 3] = [b"ntlm", b"negotiate", b"kerberos"];

/// The connection-bound logins of one downstream connection.
#[derive(Default)]
pub(crate) struct ConnectionAuth {
    /// Set by the first request that uses one of the schemes.
    session_id: Cell<Option<u64>>,
    /// At most one for each upstream.
    pools: RefCell<Vec<DedicatedPool>>,
}

struct DedicatedPool {
    upstream_name: String,
    endpoint: Endpoint,
    pool: Rc<Pool>,
}

impl ConnectionAuth {
    /// Records a request, and returns whether it must use this connection's dedicated pools.
    ///
    /// An HTTP/2 connection may multiplex the users of a CDN, so there a login does not extend to
    /// requests without the header.
    pub(crate) fn observe_request(&self, head: &Parts, has_authorization: bool) -> bool {
        if has_authorization && has_connection_bound_scheme(head) {
            self.session_id.update(|id| id.or_else(|| Some(generate_session_id())));
            return true;
        }
        self.session_id.get().is_some() && head.version != Version::HTTP_2
    }

    /// Identifies the logged-in user, whose requests may carry no credentials.
    pub(crate) fn session_id(&self) -> Option<u64> {
        self.session_id.get()
    }

    /// The endpoint of `upstream` that holds the login.
    pub(crate) fn get_endpoint(&self, upstream: &Upstream) -> Option<Endpoint> {
        let pools = self.pools.borrow();
        let dedicated = pools.iter().find(|dedicated| dedicated.upstream_name == upstream.name)?;
        Some(dedicated.endpoint.clone())
    }

    /// Returns the dedicated pool for `endpoint`, and drops one for another endpoint of `upstream`.
    pub(crate) fn pin_to_endpoint(&self, upstream: &Upstream, endpoint: &Endpoint) -> Rc<Pool> {
        let mut pools = self.pools.borrow_mut();
        if let Some(dedicated) = pools.iter().find(|dedicated| dedicated.endpoint == *endpoint) {
            return dedicated.pool.clone();
        }
        pools.retain(|dedicated| dedicated.upstream_name != upstream.name);
        let pool = Pool::dedicated(endpoint.target().clone());
        pools.push(DedicatedPool {
            upstream_name: upstream.name.clone(),
            endpoint: endpoint.clone(),
            pool: pool.clone(),
        });
        pool
    }
}

pub(crate) fn has_connection_bound_scheme(head: &Parts) -> bool {
    head.headers.get_all(header::AUTHORIZATION).iter().any(is_connection_bound)
}

pub(crate) fn is_connection_bound(authorization: &HeaderValue) -> bool {
    let scheme = authorization.as_bytes().split(u8::is_ascii_whitespace).next().unwrap_or_default();
    SCHEMES.iter().any(|known| scheme.eq_ignore_ascii_case(known))
}

/// `RandomState` is seeded by the operating system, so ids differ across a fleet.
fn generate_session_id() -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ())
}
