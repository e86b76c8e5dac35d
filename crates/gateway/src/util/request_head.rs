//! Reads the host, the target and the forwarding headers of a request head.

use crate::config::host::normalize_host;
use http::header;
use http::header::HeaderName;
use http::request::Parts;
use std::borrow::Cow;

pub(crate) const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

pub(crate) const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");

pub(crate) const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");

/// A prefix test that treats `_` and `-` as equal, as CGI and WSGI do.
pub(crate) fn starts_with_cgi_prefix(name: &str, prefix: &str) -> bool {
    let is_same =
        |(left, right)| left == right || matches!((left, right), (b'_', b'-') | (b'-', b'_'));
    name.len() >= prefix.len() && name.bytes().zip(prefix.bytes()).all(is_same)
}

/// Whether the header `name` describes the original client to the upstream.
pub(crate) fn is_forwarding_header(name: &str) -> bool {
    name == "forwarded"
        || starts_with_cgi_prefix(name, "x-forwarded-")
        || starts_with_cgi_prefix(name, "x-real-ip")
}

/// The request's authority. An absolute-form target takes precedence over `Host` (RFC 9112, 3.2.2).
pub(crate) fn get_authority(head: &Parts) -> Option<&str> {
    match head.uri.authority() {
        Some(authority) => Some(authority.as_str()),
        None => head.headers.get(header::HOST)?.to_str().ok(),
    }
}

/// The normalized host. It is empty for an HTTP/1.0 request that has none.
pub(crate) fn get_host(head: &Parts) -> Cow<'_, str> {
    normalize_host(get_authority(head).unwrap_or_default())
}

pub(crate) fn get_target(head: &Parts) -> &str {
    head.uri.path_and_query().map_or("/", |target| target.as_str())
}
