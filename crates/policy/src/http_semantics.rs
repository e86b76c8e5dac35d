//! The HTTP and gRPC semantics that the policies depend on.

use std::io::ErrorKind;
use std::time::Duration;

use http::{HeaderMap, HeaderValue, Response, StatusCode, Version, header};

use crate::admission::Backpressure;
use crate::cache::parse_digits;

/// The header in which an HTTP client sends its timeout, in milliseconds.
pub const HTTP_TIMEOUT_HEADER: &str = "x-request-timeout-ms";
/// The header in which a gRPC client sends its timeout, as digits and a unit.
pub const GRPC_TIMEOUT_HEADER: &str = "grpc-timeout";

/// Whether a request is gRPC. gRPC-Web counts as plain HTTP.
#[inline]
pub fn is_grpc(version: Version, headers: &HeaderMap) -> bool {
    let get_subtype_suffix =
        || headers.get(header::CONTENT_TYPE)?.as_bytes().strip_prefix(b"application/grpc");
    version == Version::HTTP_2
        && get_subtype_suffix().is_some_and(|suffix| !suffix.starts_with(b"-"))
}

/// Converts `duration` to whole seconds. Rounds up, so that no client retries too early.
pub fn round_up_seconds(duration: Duration) -> u64 {
    duration.as_secs().saturating_add((duration.subsec_nanos() > 0).into())
}

/// Parses a [`GRPC_TIMEOUT_HEADER`] value if `is_grpc`, or else an [`HTTP_TIMEOUT_HEADER`] value.
pub fn parse_timeout(value: &HeaderValue, is_grpc: bool) -> Option<Duration> {
    if !is_grpc {
        return parse_digits(value.as_bytes()).map(Duration::from_millis);
    }
    let (unit, digits) = value.as_bytes().split_last()?;
    let unit = match unit {
        b'H' => Duration::from_secs(3600),
        b'M' => Duration::from_secs(60),
        b'S' => Duration::from_secs(1),
        b'm' => Duration::from_millis(1),
        b'u' => Duration::from_micros(1),
        b'n' => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(parse_digits(digits)?.try_into().ok()?)
}

/// Whether `response` reports a server-side failure.
pub fn is_upstream_error<B>(response: &Response<B>, is_grpc: bool) -> bool {
    response.status().is_server_error() || is_grpc && has_grpc_failure(response.headers())
}

/// Whether `fields`, which are headers or trailers, have the gRPC status of a server-side failure.
pub fn has_grpc_failure(fields: &HeaderMap) -> bool {
    // UNKNOWN, INTERNAL, UNAVAILABLE and DATA_LOSS. DEADLINE_EXCEEDED is excluded because the
    // caller chooses the deadline.
    matches!(get_grpc_status(fields), Some(b"2" | b"13" | b"14" | b"15"))
}

fn get_grpc_status(fields: &HeaderMap) -> Option<&[u8]> {
    fields.get("grpc-status").map(HeaderValue::as_bytes)
}

/// The backpressure that a response head signals to the caller with `caller_hash`.
#[inline]
pub fn classify_backpressure<B>(
    response: &Response<B>,
    is_grpc: bool,
    caller_hash: u64,
) -> Option<Backpressure> {
    match response.status() {
        StatusCode::SERVICE_UNAVAILABLE => Some(Backpressure::Unavailable),
        StatusCode::TOO_MANY_REQUESTS => Some(Backpressure::TooManyRequests { caller_hash }),
        _ if is_grpc => classify_grpc_backpressure(response.headers(), caller_hash),
        _ => None,
    }
}

/// The backpressure that gRPC headers or trailers signal, with `RESOURCE_EXHAUSTED`.
pub fn classify_grpc_backpressure(fields: &HeaderMap, caller_hash: u64) -> Option<Backpressure> {
    matches!(get_grpc_status(fields), Some(b"8"))
        .then_some(Backpressure::TooManyRequests { caller_hash })
}

/// The backpressure that an error signals on a new connection, before any response. A server at its
/// connection limit resets a connection when it accepts it.
pub fn classify_connection_backpressure(error_kind: ErrorKind) -> Option<Backpressure> {
    (error_kind == ErrorKind::ConnectionReset).then_some(Backpressure::Unavailable)
}

/// Whether a response has the media type of server-sent events.
pub fn is_event_stream(headers: &HeaderMap) -> bool {
    headers
        .get(header::CONTENT_TYPE)
        .is_some_and(|value| starts_with_event_stream(value.as_bytes()))
}

/// Whether a request asks for a tunnel or for server-sent events.
pub fn expects_stream(headers: &HeaderMap) -> bool {
    headers.contains_key(header::UPGRADE)
        || headers
            .get(header::ACCEPT)
            .is_some_and(|value| starts_with_event_stream(value.as_bytes()))
}

/// Whether a header value begins with the media type of server-sent events.
#[inline]
pub fn starts_with_event_stream(value: &[u8]) -> bool {
    const MEDIA_TYPE: &[u8] = b"text/event-stream";
    let prefix = value.get(..MEDIA_TYPE.len());
    prefix.is_some_and(|prefix| prefix.eq_ignore_ascii_case(MEDIA_TYPE))
}
