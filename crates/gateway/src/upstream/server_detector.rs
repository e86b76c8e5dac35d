//! Detects from the `Server` header whether an endpoint is a WSGI server.
//!
//! A WSGI application reads `CONTENT_LENGTH` bytes (PEP 3333), so Django takes a chunked request
//! body for an empty one.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use http::{Response, header};
use seawall_policy::Time;
use seawall_wire::EncodedHeaders;

use super::Upstream;

/// In lower case.
const WSGI_PRODUCT_NAMES: [&str; 4] = ["gunicorn", "wsgiserver", "uwsgi", "mod_wsgi"];

/// Only one response in this time is read, which still detects a new server at the same address.
const SAMPLE_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct ServerDetector {
    /// In nanoseconds. Zero until a response has identified the server.
    next_sample_at: AtomicU64,
    is_wsgi: AtomicBool,
}

impl ServerDetector {
    #[inline]
    pub(crate) fn record_response<B>(&self, now: Time, response: &Response<B>) {
        if now.as_nanos() >= self.next_sample_at.load(Ordering::Relaxed) {
            self.sample_response(now, response);
        }
    }

    #[cold]
    fn sample_response<B>(&self, now: Time, response: &Response<B>) {
        let server = match response.headers().get(header::SERVER) {
            Some(value) => Some(value.as_bytes()),
            None => (response.extensions().get::<EncodedHeaders>())
                .and_then(|encoded| encoded.find_value(&header::SERVER)),
        };
        // gunicorn's own error responses have no `Server`, and neither have injected faults.
        if server.is_none() && response.status().as_u16() >= 400 {
            return;
        }
        let server = String::from_utf8_lossy(server.unwrap_or_default()).to_ascii_lowercase();
        let is_wsgi = WSGI_PRODUCT_NAMES.iter().any(|name| server.contains(name));
        self.is_wsgi.store(is_wsgi, Ordering::Relaxed);
        self.next_sample_at.store((now + SAMPLE_INTERVAL).as_nanos(), Ordering::Release);
    }

    /// `None` until a response has identified the server.
    fn is_wsgi(&self) -> Option<bool> {
        (self.next_sample_at.load(Ordering::Acquire) > 0)
            .then(|| self.is_wsgi.load(Ordering::Relaxed))
    }

    /// Copies the result of `previous`, and samples the next response.
    pub(super) fn inherit_result(&self, previous: &Self) {
        if let Some(is_wsgi) = previous.is_wsgi() {
            self.is_wsgi.store(is_wsgi, Ordering::Relaxed);
            self.next_sample_at.store(1, Ordering::Release);
        }
    }
}

impl Upstream {
    /// Whether an endpoint has responded, and none is a WSGI server.
    pub(crate) fn accepts_chunked_bodies(&self) -> bool {
        let balancer = self.state.balancer.lock();
        let results = balancer
            .iter_snapshots()
            .filter_map(|status| status.endpoint.get_server_detector().is_wsgi());
        results.max() == Some(false)
    }
}

#[test]
fn server_is_sampled_once_per_interval_and_not_from_an_anonymous_error() {
    let detector = ServerDetector::default();
    for (second, status, server, expected) in [
        (0, 400, None, None),
        (1, 200, Some("Apache/2.4.62 (Debian) mod_wsgi/5.0.2 Python/3.13"), Some(true)),
        (10, 200, Some("uvicorn"), Some(true)),
        (11, 503, None, Some(true)),
        (12, 200, None, Some(false)),
        (22, 404, Some("WSGIServer/0.2 CPython/3.13.1"), Some(true)),
        (32, 200, Some("uvicorn"), Some(false)),
        (42, 200, Some("uWSGI"), Some(true)),
    ] {
        let mut response = Response::builder().status(status).body(()).unwrap();
        if let Some(server) = server {
            response.headers_mut().insert(header::SERVER, server.parse().unwrap());
        }
        detector.record_response(Time::default() + Duration::from_secs(second), &response);
        assert_eq!(detector.is_wsgi(), expected, "{second}");
    }
}
