//! Fuzzes the parsers of the headers that the cache reads.

#![no_main]

use std::time::Duration;

use http::{HeaderMap, HeaderValue, StatusCode};
use seawall_policy::Time;
use seawall_policy::cache::{
    self, ConditionalResult, Credentials, Freshness, FreshnessOptions, ResponseMetadata,
};

const NOW: Time = Time::from_nanos(1_800_000_000_000_000_000);

libfuzzer_sys::fuzz_target!(|lines: &[u8]| parse_cache_headers(lines));

/// The first byte of each line selects the header name, and the remainder is the value.
fn parse_cache_headers(lines: &[u8]) {
    const HEADER_NAMES: &str = "cache-control cdn-cache-control age date expires last-modified etag vary \
        range if-range if-none-match if-modified-since accept-language accept-encoding";
    let names: Vec<_> = HEADER_NAMES.split(' ').collect();
    let mut headers = HeaderMap::new();
    for (name_index, value) in lines.split(|&byte| byte == b'\n').filter_map(<[u8]>::split_first) {
        if let Ok(value) = HeaderValue::from_bytes(value) {
            headers.append(names[usize::from(*name_index) % names.len()], value);
        }
    }
    let request = &headers;
    let headers = &headers;
    let status = StatusCode::OK;
    let metadata = ResponseMetadata {
        request_headers: request,
        credentials: Credentials::None,
        sent_at: NOW,
        received_at: NOW,
        received_at_wall: NOW,
        status,
        headers,
    };
    if let Some(freshness) = Freshness::from_response(
        &metadata,
        &FreshnessOptions::default(),
        &mut fastrand::Rng::with_seed(0),
    ) {
        let _ = freshness.get_state(NOW);
        let _ = freshness.allows_stale(NOW, Duration::MAX);
    }
    cache::write_variant_key(
        &cache::parse_vary(headers).unwrap_or_default(),
        request,
        &mut Vec::new(),
    );
    if let ConditionalResult::Partial(range) =
        cache::evaluate_preconditions(request, status, headers, 10)
    {
        assert!(range.start < range.end && range.end <= 10);
    }
}
