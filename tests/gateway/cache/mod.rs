//! Tests of the response cache, and their shared helpers.

mod coalescing;
mod l2;
mod privacy;
mod status;
mod storage;
mod streaming;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, RwLock};

use serde_json::json;

use crate::support::{
    ConfigBuilder, Gateway, HttpMessage, Latch, MockUpstream, RawConnection, build_response,
    wait_until,
};

fn build_cache_config(upstream: &MockUpstream, global_keys: &str, cache_keys: &str) -> String {
    ConfigBuilder::new(upstream)
        .global(global_keys)
        .route(&format!("cache = {{ {cache_keys} }}"))
        .build()
}

fn start_caching_gateway(upstream: &MockUpstream, cache_keys: &str) -> Gateway {
    Gateway::start(&build_cache_config(upstream, "", cache_keys))
}

/// Starts an upstream whose response body is its request count. Each response has `headers` and the
/// values of the request's `Give` headers, and the status in its `Status` header (default 200). The
/// first request blocks until `latch` opens.
fn start_counting_upstream_with_latch(headers: &'static [&str], latch: Latch) -> MockUpstream {
    let request_count = Arc::new(AtomicUsize::new(0));
    MockUpstream::new(move |request| {
        let request_number = request_count.fetch_add(1, Relaxed) + 1;
        if request_number == 1 {
            latch.wait();
        }
        let status = request.get_header("status").map_or(200, |status| status.parse().unwrap());
        build_response(
            status,
            &[headers, &request.get_header_values("give")].concat(),
            request_number.to_string(),
        )
    })
}

fn start_counting_upstream(headers: &'static [&str]) -> MockUpstream {
    let latch = Latch::default();
    latch.open();
    start_counting_upstream_with_latch(headers, latch)
}

fn is_hit(response: &HttpMessage) -> bool {
    response.get_header("cache-status").unwrap().contains("hit")
}

fn purge_cache(gateway: &Gateway, selector: &str, value: &str) {
    assert_eq!(gateway.call_api("POST /api/purge", &json!({ selector: value })).get_status(), 200);
}

/// An upstream whose responses can be blocked until a group of requests overlaps.
struct GatedUpstream {
    upstream: MockUpstream,
    gate: Arc<RwLock<()>>,
}

impl GatedUpstream {
    fn new(respond: impl Fn(&HttpMessage) -> Vec<u8> + Send + Sync + 'static) -> Self {
        let gate = Arc::new(RwLock::new(()));
        let handler_gate = gate.clone();
        let upstream = MockUpstream::new(move |request| {
            drop(handler_gate.read());
            respond(request)
        });
        Self { upstream, gate }
    }

    /// Sends one GET for each header. No response is released until every request has reached the
    /// upstream or waits for another's fetch, so none of them may be a hit.
    fn send_overlapping(
        &self,
        gateway: &Gateway,
        path: &str,
        headers: &[String],
    ) -> Vec<HttpMessage> {
        let closed_gate = self.gate.write().unwrap();
        let expected_count = self.upstream.count_requests() + headers.len();
        let send = |header: &String| {
            let mut client = gateway.connect();
            client.send_request_head(&format!("GET {path}"), &[header]);
            client
        };
        let mut clients: Vec<_> = headers.iter().map(send).collect();
        wait_until("all requests are in progress", || {
            let waiting_count = gateway.get_metric("cache_waiting_requests", "") as usize;
            self.upstream.count_requests() + waiting_count == expected_count
        });
        drop(closed_gate);
        clients.iter_mut().map(RawConnection::read_response).collect()
    }
}
