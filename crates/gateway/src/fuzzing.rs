//! Entry points for the fuzz targets, into parsers that are otherwise private.

use std::time::Duration;

use http::{HeaderValue, Request, header};

use crate::dependency::Node;
use crate::dependency::probe::Probe;
use crate::spans::TraceContext;
use crate::util::request_head::TRACEPARENT;
use crate::util::request_key::parse_cookies;

/// Probes the dependency node at `url` once.
pub async fn probe_node(url: &str) {
    let url = url.parse().expect("`url` is that of a node");
    Probe::new(&url, Node::new(&url).into()).run(Duration::from_secs(5)).await;
}

/// Parses `bytes` as an address list, a gRPC health response, cookies and a trace context.
pub fn parse_value(bytes: &[u8]) {
    _ = crate::runtime_config::IpRangeSet::parse_list(&String::from_utf8_lossy(bytes));
    crate::upstream::health::grpc::decode_serving_status(bytes);
    let Ok(value) = HeaderValue::from_bytes(bytes) else { return };
    let (mut head, ()) = Request::new(()).into_parts();
    head.headers.extend([(header::COOKIE, value.clone()), (TRACEPARENT, value)]);
    parse_cookies(&head).for_each(drop);
    TraceContext::sample(&head.headers, 1.0, &mut fastrand::Rng::with_seed(0));
}
