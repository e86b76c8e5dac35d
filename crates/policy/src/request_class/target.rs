//! Splits a request into the method label and path segments of a template, and hashes them.

use http::Method;
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Segments beyond this depth do not affect the class.
pub(super) const MAX_DEPTH: usize = 10;
/// A longer segment is always a wildcard.
const MAX_SEGMENT_BYTES: usize = 64;
/// The minimum length of a hexadecimal id, which excludes words such as `2fa` and `ec2`.
const MIN_HEX_ID_BYTES: usize = 7;
/// A segment with this many digits is an id, whatever its alphabet. `v1beta2` has fewer.
const MIN_ID_DIGITS: usize = 5;

/// The parts of a request that determine its class within a route.
#[derive(Clone, Copy, Debug)]
pub struct RequestTarget<'a> {
    /// The HTTP method.
    pub method: &'a Method,
    /// The path, without the query.
    pub path: &'a str,
    /// Whether the path is a gRPC service and method.
    pub is_grpc: bool,
}

impl<'a> RequestTarget<'a> {
    /// The first word of the template. Unusual methods share one label.
    #[inline]
    pub(super) fn get_method_label(&self) -> &'static str {
        match *self.method {
            _ if self.is_grpc => "gRPC",
            Method::GET => "GET",
            Method::POST => "POST",
            Method::PUT => "PUT",
            Method::PATCH => "PATCH",
            Method::DELETE => "DELETE",
            Method::HEAD => "HEAD",
            Method::OPTIONS => "OPTIONS",
            _ => "OTHER",
        }
    }

    /// The first `MAX_DEPTH` non-empty segments.
    #[inline]
    pub(super) fn iter_segments(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let segments = self.path.as_bytes().split(|&byte| byte == b'/');
        segments.filter(|segment| !segment.is_empty()).take(MAX_DEPTH)
    }

    /// Whether `segment` is a wildcard by its syntax: a number, a UUID, a hash or a long token.
    pub(super) fn is_identifier(&self, segment: &[u8]) -> bool {
        if segment.len() > MAX_SEGMENT_BYTES {
            return true;
        }
        let digit_count = segment.iter().filter(|byte| byte.is_ascii_digit()).count();
        let is_number = !segment.iter().any(u8::is_ascii_alphabetic);
        let is_hex = segment.len() >= MIN_HEX_ID_BYTES
            && segment.iter().all(|&byte| byte.is_ascii_hexdigit() || byte == b'-');
        !self.is_grpc && (digit_count >= MIN_ID_DIGITS || digit_count > 0 && (is_number || is_hex))
    }
}

/// The key of the template `parent_key` followed by the literal `segment`.
#[inline]
pub(super) fn derive_literal_key(parent_key: u64, segment: &[u8]) -> u64 {
    xxh3_64_with_seed(segment, parent_key)
}

/// The key of the template `parent_key` followed by a wildcard. No literal contains a slash.
#[inline]
pub(super) fn derive_wildcard_key(parent_key: u64) -> u64 {
    derive_literal_key(parent_key, b"/")
}
