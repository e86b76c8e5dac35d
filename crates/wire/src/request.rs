//! The head and body of an upstream request.

use std::pin::Pin;

use bytes::Bytes;
use http::{HeaderMap, Method, StatusCode};
use http_body::Body;

use crate::BoxError;

/// A request body. An exact size hint is sent as `Content-Length`.
pub type RequestBody = Pin<Box<dyn Body<Data = Bytes, Error = BoxError>>>;

/// The HTTP version of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// HTTP/1.1.
    Http1,
    /// HTTP/2.
    Http2,
}

/// A request head. It is borrowed, so that it can be reused for a retry.
///
/// `path`, `query`, `host` and `extra_headers` are written without validation. They must come from
/// types that cannot contain a line break, such as `Uri` and `HeaderValue`.
#[derive(Clone, Copy)]
pub struct RequestHead<'a> {
    /// The HTTP version used towards the endpoint.
    pub protocol: Protocol,
    /// The request method.
    pub method: &'a Method,
    /// The caller does not resend this request after a stale connection, whatever its method.
    pub at_most_once: bool,
    /// The request path, percent-encoded.
    pub path: &'a str,
    /// The query string, without the leading `?`.
    pub query: Option<&'a str>,
    /// The value of the `Host` header. The default is the target's `authority`.
    pub host: Option<&'a str>,
    /// The request headers. `Host` and the framing headers are ignored, because the exchange
    /// generates them.
    pub headers: &'a HeaderMap,
    /// Additional headers, with lowercase names. They avoid insertions into `headers`.
    pub extra_headers: &'a [(&'static str, &'a [u8])],
    /// Called with each 1xx response of the exchange, except 100 and 101.
    pub on_interim_response: Option<&'a dyn InterimSink>,
    /// If set, the response's map need only have the headers that this accepts, and the others may
    /// be [`EncodedHeaders`](crate::EncodedHeaders).
    pub decoded_response_headers: Option<&'a dyn HeaderFilter>,
}

/// Selects the response headers that a caller reads or changes.
pub trait HeaderFilter {
    /// `name` is in lower case.
    fn should_decode(&self, name: &[u8], value: &[u8]) -> bool;
}

/// Receives interim responses, such as 103 Early Hints. Hop-by-hop headers are already removed.
pub trait InterimSink {
    /// Handles one interim response.
    fn send_interim(&self, status: StatusCode, headers: &HeaderMap);
}
