//! The `RateLimit` and `RateLimit-Policy` headers (draft-ietf-httpapi-ratelimit-headers-12).
//!
//! `policy_name` must be visible ASCII without quotes or backslashes.

use core::fmt::NumBuffer;
use std::time::Duration;

use http::{HeaderName, HeaderValue};

use crate::http_semantics::round_up_seconds;

/// The name of the header that reports the available quota.
pub const RATE_LIMIT: HeaderName = HeaderName::from_static("ratelimit");
/// The name of the header that describes the quota.
pub const RATE_LIMIT_POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");

/// A `RateLimit-Policy` value: `quota` requests in each window of `window_seconds`.
pub fn format_policy(policy_name: &str, quota: u32, window_seconds: u32) -> HeaderValue {
    to_header_value(format!("\"{policy_name}\";q={quota};w={window_seconds}"))
}

/// A `RateLimit` value: at most `available` more requests within `window`.
pub fn format_service_limit(policy_name: &str, available: u32, window: Duration) -> HeaderValue {
    // This runs for each request under a keyed limit, where `format!` is measurably slower.
    let mut available_digits = NumBuffer::new();
    let mut window_digits = NumBuffer::new();
    let available = available.format_into(&mut available_digits);
    let window_seconds = round_up_seconds(window).format_into(&mut window_digits);
    to_header_value(["\"", policy_name, "\";a=", available, ";w=", window_seconds].concat())
}

fn to_header_value(text: String) -> HeaderValue {
    text.try_into().expect("policy_name is visible ASCII")
}
