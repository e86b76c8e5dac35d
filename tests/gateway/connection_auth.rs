//! Connection-based authentication (NTLM, Negotiate), which an upstream binds to the TCP
//! connection.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::support::{
    ConfigBuilder, Gateway, MockUpstream, RawConnection, build_response, wait_until,
};

/// The state of the upstream connection that the current thread serves.
#[derive(Default)]
struct Session {
    is_challenged: bool,
    user: Option<LoggedInUser>,
}

/// Counts as a login until its connection closes.
struct LoggedInUser {
    name: String,
    login_count: Arc<AtomicUsize>,
}

impl Drop for LoggedInUser {
    fn drop(&mut self) {
        self.login_count.fetch_sub(1, Relaxed);
    }
}

thread_local!(static SESSION: RefCell<Session> = RefCell::default());

/// Authenticates a connection after a two-step handshake, and responds with its user name.
fn start_ntlm_upstream(login_count: Arc<AtomicUsize>, anonymous_status: u16) -> MockUpstream {
    MockUpstream::new(move |request| {
        SESSION.with_borrow_mut(|session| {
            match request.get_header("authorization").and_then(|value| value.split_once(' ')) {
                Some((_, "negotiate")) => {
                    session.is_challenged = true;
                    return build_response(401, &["WWW-Authenticate: NTLM challenge"], "");
                }
                Some((_, name)) if session.is_challenged => {
                    login_count.fetch_add(1, Relaxed);
                    let login_count = login_count.clone();
                    session.user = Some(LoggedInUser { name: name.into(), login_count });
                }
                _ => {}
            }
            match &session.user {
                Some(user) => build_response(200, &[], &user.name),
                None => build_response(anonymous_status, &[], "anonymous"),
            }
        })
    })
}

fn log_in(gateway: &Gateway, scheme: &str, name: &str) -> RawConnection {
    let mut client = gateway.connect();
    let mut send_token =
        |token| client.send_request("GET /", &[&format!("Authorization: {scheme} {token}")]);
    assert_eq!(send_token("negotiate").get_status(), 401);
    assert_eq!(send_token(name).get_body_text(), name);
    client
}

#[test]
fn authenticated_connection_is_pinned_to_its_client_and_closes_with_it() {
    let login_count = Arc::new(AtomicUsize::new(0));
    let upstreams = [(); 3].map(|()| start_ntlm_upstream(login_count.clone(), 200));
    let endpoints: [&dyn std::fmt::Display; 3] = [&upstreams[0], &upstreams[1], &upstreams[2]];
    for route_keys in ["", "cache = { ttl = '1h' }"] {
        let gateway = ConfigBuilder::with_endpoints(&endpoints)
            .global("workers = 1")
            .route(route_keys)
            .start();
        let mut alice = log_in(&gateway, "NTLM", "alice");
        let mut bob = log_in(&gateway, "negotiate", "bob");
        for _ in 0..20 {
            assert_eq!(alice.send_request("GET /me", &[]).get_body_text(), "alice");
            assert_eq!(gateway.get("/me").get_body_text(), "anonymous");
            assert_eq!(bob.send_request("GET /me", &[]).get_body_text(), "bob");
        }
        drop((alice, bob));
        wait_until("both upstream connections close", || login_count.load(Relaxed) == 0);
        assert!(
            (0..20).all(|_| gateway.send_request("POST /", &[]).get_body_text() == "anonymous")
        );
    }
}

#[test]
fn write_reuses_the_authenticated_connection_after_an_idle_period() {
    let upstream = start_ntlm_upstream(Arc::default(), 200);
    let gateway = Gateway::start_with_upstream(&upstream);
    let mut client = log_in(&gateway, "NTLM", "alice");
    // The idle time after which a write does not reuse a shared connection.
    std::thread::sleep(Duration::from_secs(1));
    assert_eq!(client.send_request("POST /", &[]).get_body_text(), "alice");
}

#[test]
fn other_schemes_share_connections() {
    let upstream = MockUpstream::with_name("ok");
    let gateway = ConfigBuilder::new(&upstream).global("workers = 1").start();
    for authorization in ["Authorization: Bearer a", "Authorization: Basic b"] {
        assert_eq!(gateway.send_request("GET /", &[authorization]).get_status(), 200);
    }
    assert_eq!(upstream.count_connections(), 1);
}

#[test]
fn a_deferred_write_does_not_log_in_the_connection_of_later_writes() {
    let address = crate::support::allocate_address();
    let gateway = ConfigBuilder::new(&address).route("fallback = 'defer'").start();
    for headers in [&["Authorization: Negotiate alice"][..], &[]] {
        assert_eq!(gateway.send_request("POST /", headers).get_status(), 202);
    }
    let upstream = MockUpstream::with_name_at(address, "ok");
    wait_until("both writes are delivered", || upstream.count_requests() == 2);
    assert_eq!(upstream.count_connections(), 2);
}

#[test]
fn a_login_at_an_authentication_service_admits_no_other_client() {
    let auth = start_ntlm_upstream(Arc::default(), 403);
    let upstream = MockUpstream::with_name("alice");
    let gateway = ConfigBuilder::new(&upstream)
        .global("workers = 1")
        .route(&format!("forward_auth.url = 'http://{auth}/'"))
        .start();
    let mut alice = log_in(&gateway, "Negotiate", "alice");
    assert_eq!(gateway.get("/").get_status(), 403);
    assert_eq!(alice.send_request("GET /", &[]).get_status(), 200);
}

#[test]
fn a_connection_with_a_login_that_the_gateway_has_added_is_not_reused() {
    let auth = MockUpstream::new(|_| build_response(200, &["Authorization: Negotiate alice"], ""));
    for route_keys in [
        format!("forward_auth = {{ url = 'http://{auth}/', copy_headers = 'authorization' }}"),
        "request_headers.set.authorization = 'Negotiate {header:x-ticket}'".into(),
    ] {
        let upstream = MockUpstream::new(|_| build_response(200, &[], "a".repeat(1 << 20)));
        let gateway = ConfigBuilder::new(&upstream).route(&route_keys).start();
        let mut client = gateway.connect();
        for _ in 0..3 {
            let response = client.send_request("GET /", &["X-Ticket: alice"]);
            assert_eq!(response.get_body_text().len(), 1 << 20);
        }
        assert_eq!(upstream.count_connections(), 3, "{route_keys}");
    }
}
