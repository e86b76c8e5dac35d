//! The reasons for which a request is not served, each with its status, label and response.

use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode, header};

const PROXY_STATUS: HeaderName = HeaderName::from_static("proxy-status");

/// The gRPC status codes that refusals use.
mod grpc {
    pub(super) const UNKNOWN: u16 = 2;
    pub(super) const INVALID_ARGUMENT: u16 = 3;
    pub(super) const DEADLINE_EXCEEDED: u16 = 4;
    pub(super) const NOT_FOUND: u16 = 5;
    pub(super) const ALREADY_EXISTS: u16 = 6;
    pub(super) const PERMISSION_DENIED: u16 = 7;
    pub(super) const RESOURCE_EXHAUSTED: u16 = 8;
    pub(super) const ABORTED: u16 = 10;
    pub(super) const UNIMPLEMENTED: u16 = 12;
    pub(super) const INTERNAL: u16 = 13;
    pub(super) const UNAVAILABLE: u16 = 14;
    pub(super) const UNAUTHENTICATED: u16 = 16;
}

struct RefusalMetadata {
    label: &'static str,
    status: u16,
    grpc_status: u16,
    detail: &'static str,
    /// The `Proxy-Status` header value (RFC 9209).
    proxy_status: HeaderValue,
    /// The problem details body (RFC 9457).
    problem: &'static str,
}

/// Builds every part of each response at compile time, so that rejection stays cheap under
/// overload.
macro_rules! refusals {
    ($($name:ident: $label:literal, $status:literal $title:literal, $grpc:ident, $error:literal, $detail:literal;)+) => {
        /// Why a request was not served.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Refusal { $(#[doc = $detail] $name),+ }

        impl Refusal {
            /// Every variant, in declaration order.
            pub const ALL: &[Self] = &[$(Self::$name),+];
        }

        static METADATA: [RefusalMetadata; Refusal::ALL.len()] = [$(RefusalMetadata {
            label: $label,
            status: $status,
            grpc_status: grpc::$grpc,
            detail: $detail,
            proxy_status: HeaderValue::from_static(
                concat!("seawall; error=", $error, "; details=\"", $label, "\""),
            ),
            problem: concat!(
                r#"{"type":"about:blank","title":""#, $title, r#"","status":"#, $status,
                r#","reason":""#, $label, r#"","detail":""#, $detail, "\"}\n",
            ),
        }),+];
    };
}

refusals! {
    BadHost: "bad_host", 400 "Bad Request", INVALID_ARGUMENT, "http_request_error",
        "The request needs one valid Host, and a target that is a path or an http URL.";
    AmbiguousFraming: "ambiguous_framing", 400 "Bad Request", INVALID_ARGUMENT, "http_request_error",
        "Send either Content-Length or Transfer-Encoding: chunked, and no other transfer coding.";
    AmbiguousPath: "ambiguous_path", 400 "Bad Request", INVALID_ARGUMENT, "http_request_error",
        "Servers interpret this path differently. Send it without dot segments, doubled slashes or encoded slashes.";
    BadBody: "bad_body", 400 "Bad Request", INTERNAL, "http_request_error",
        "The request body is truncated or invalid.";
    MissingKey: "missing_key", 400 "Bad Request", INVALID_ARGUMENT, "http_request_error",
        "The request lacks the key that selects its shard or stamp, or names an unknown stamp.";
    BadKey: "bad_idempotency_key", 400 "Bad Request", INVALID_ARGUMENT, "http_request_error",
        "This write needs one Idempotency-Key of 1 to 255 characters.";
    InvalidToken: "invalid_token", 401 "Unauthorized", UNAUTHENTICATED, "http_request_denied",
        "This request needs a valid bearer token in its Authorization header.";
    AuthDenied: "auth_denied", 403 "Forbidden", PERMISSION_DENIED, "http_request_denied",
        "The authentication service did not allow this request.";
    Denied: "denied", 403 "Forbidden", PERMISSION_DENIED, "http_request_denied",
        "Requests from this address are not accepted.";
    NoRoute: "no_route", 404 "Not Found", UNIMPLEMENTED, "destination_not_found",
        "No route matches this host, path and method.";
    UnknownId: "unknown_id", 404 "Not Found", NOT_FOUND, "http_request_denied",
        "No resource has this id.";
    NoFile: "no_file", 404 "Not Found", NOT_FOUND, "destination_not_found",
        "No readable file has this path.";
    MethodNotAllowed: "method_not_allowed", 405 "Method Not Allowed", UNIMPLEMENTED, "http_request_denied",
        "A file can be requested only with GET or HEAD.";
    SlowClient: "slow_client", 408 "Request Timeout", DEADLINE_EXCEEDED, "http_request_error",
        "The request was not received within the timeout.";
    KeyInUse: "key_in_use", 409 "Conflict", ABORTED, "http_request_denied",
        "A request with this Idempotency-Key is still in progress. Retry shortly to get its response.";
    AnswerNotKept: "answer_not_kept", 410 "Gone", ALREADY_EXISTS, "http_request_denied",
        "A request with this Idempotency-Key has executed, but its response was too large or incomplete to store.";
    LengthRequired: "length_required", 411 "Length Required", INVALID_ARGUMENT, "http_request_error",
        "The request body has no length and is too large for the gateway to buffer. The upstream is a WSGI server, or has not responded yet and may be one, and would read a chunked body as empty. The request was not sent. Send Content-Length, or have the operator raise buffers.disk or set buffering = 'off' on the route.";
    BodyTooLarge: "body_too_large", 413 "Content Too Large", RESOURCE_EXHAUSTED, "http_request_error",
        "The request body exceeds this route's size limit. Send a smaller one.";
    KeyReused: "key_reused", 422 "Unprocessable Content", INVALID_ARGUMENT, "http_request_denied",
        "This Idempotency-Key was used for a different request. Use a new key.";
    KeyCredentialsChanged: "key_credentials_changed", 422 "Unprocessable Content", ALREADY_EXISTS, "http_request_denied",
        "This request was already sent with this Idempotency-Key, with other credentials or from another address. It is not executed again, and its response is not returned. Check whether it took effect before using a new key.";
    RateLimited: "rate_limited", 429 "Too Many Requests", RESOURCE_EXHAUSTED, "http_request_denied",
        "The rate limit in the RateLimit header is exceeded. Retry after Retry-After.";
    UpstreamLimited: "upstream_limited", 429 "Too Many Requests", RESOURCE_EXHAUSTED, "http_request_denied",
        "The upstream's rate limit is exceeded. Retry after Retry-After.";
    Waiting: "waiting", 429 "Too Many Requests", RESOURCE_EXHAUSTED, "http_request_denied",
        "You are in the waiting room queue. Retry after Retry-After, with the cookie or the Seawall-Ticket header.";
    RoomFull: "room_full", 429 "Too Many Requests", RESOURCE_EXHAUSTED, "http_request_denied",
        "The waiting room queue is full. Retry after Retry-After.";
    MalformedRequest: "malformed_request", 400 "Bad Request", INVALID_ARGUMENT, "http_request_error",
        "The request line or a header is not valid HTTP. If this port expects plain HTTP, do not use TLS.";
    HeadTooLarge: "head_too_large", 431 "Request Header Fields Too Large", RESOURCE_EXHAUSTED, "http_request_error",
        "The request line and headers exceed the limit of 64 KiB or 256 headers.";
    Connect: "connect", 501 "Not Implemented", UNIMPLEMENTED, "http_request_denied",
        "This gateway does not support CONNECT tunnels.";
    Loop: "loop", 502 "Bad Gateway", INTERNAL, "proxy_loop_detected",
        "The request is in a forwarding loop. An endpoint must not point to this gateway's own listener.";
    Unreachable: "unreachable", 502 "Bad Gateway", UNAVAILABLE, "connection_refused",
        "The upstream could not be reached. The request was not sent.";
    Tls: "tls", 502 "Bad Gateway", UNAVAILABLE, "tls_protocol_error",
        "The TLS connection to the upstream could not be established. The request was not sent.";
    Broken: "broken", 502 "Bad Gateway", UNAVAILABLE, "connection_terminated",
        "The upstream connection was terminated. The request may have executed.";
    BadAnswer: "bad_answer", 502 "Bad Gateway", INTERNAL, "http_protocol_error",
        "The upstream response is not valid HTTP.";
    AnswerTooLarge: "answer_too_large", 502 "Bad Gateway", INTERNAL, "http_response_header_section_size",
        "The upstream response headers exceed the limit of 64 KiB or 256 headers.";
    OutcomeUnknown: "outcome_unknown", 502 "Bad Gateway", UNKNOWN, "connection_terminated",
        "A request with this Idempotency-Key was sent and received no response. It may have executed, so it is not sent again.";
    StoreUnavailable: "store_unavailable", 503 "Service Unavailable", UNAVAILABLE, "proxy_internal_error",
        "The write could not be recorded, so it was not sent. Retry shortly.";
    AuthUnavailable: "auth_unavailable", 503 "Service Unavailable", UNAVAILABLE, "destination_unavailable",
        "The request could not be authenticated, so it was not sent. Retry shortly.";
    BufferFull: "buffer_full", 503 "Service Unavailable", UNAVAILABLE, "proxy_internal_error",
        "The gateway has no space to buffer the request body. The request was not sent; retry shortly.";
    FileUnavailable: "file_unavailable", 503 "Service Unavailable", UNAVAILABLE, "proxy_internal_error",
        "The file could not be read. Retry shortly.";
    Overloaded: "overloaded", 503 "Service Unavailable", UNAVAILABLE, "connection_limit_reached",
        "The upstream is overloaded. The request was not sent; retry shortly.";
    SwitchedOff: "switched_off", 503 "Service Unavailable", UNAVAILABLE, "destination_unavailable",
        "This feature is temporarily disabled. The request was not sent.";
    UnderPressure: "under_pressure", 503 "Service Unavailable", UNAVAILABLE, "destination_unavailable",
        "This feature is disabled while the upstream is under high load. The request was not sent.";
    DependencyDown: "dependency_down", 503 "Service Unavailable", UNAVAILABLE, "destination_unavailable",
        "A dependency of this feature is down. The request was not sent.";
    SpoolFull: "spool_full", 503 "Service Unavailable", UNAVAILABLE, "proxy_internal_error",
        "The upstream cannot accept this write now, and the spool is full. It was not sent.";
    NotDeferred: "not_deferred", 503 "Service Unavailable", UNAVAILABLE, "proxy_internal_error",
        "The upstream cannot accept this write now, and it could not be spooled. It was not sent.";
    RouteFull: "route_full", 503 "Service Unavailable", UNAVAILABLE, "connection_limit_reached",
        "This route is at its concurrency limit. The request was not sent; retry shortly.";
    BreakerOpen: "breaker_open", 503 "Service Unavailable", UNAVAILABLE, "destination_unavailable",
        "The circuit breaker is open because the upstream has been failing. The request was not sent.";
    TooManyConnections: "too_many_connections", 503 "Service Unavailable", UNAVAILABLE, "connection_limit_reached",
        "The gateway is at its connection limit. Retry shortly.";
    NoEndpoint: "no_endpoint", 503 "Service Unavailable", UNAVAILABLE, "destination_unavailable",
        "The upstream has no endpoint for this request.";
    ConnectTimeout: "connect_timeout", 504 "Gateway Timeout", UNAVAILABLE, "connection_timeout",
        "The upstream did not accept a connection within the connect timeout. The request was not sent.";
    Timeout: "timeout", 504 "Gateway Timeout", DEADLINE_EXCEEDED, "http_response_timeout",
        "The upstream did not respond within the timeout. The request may have executed.";
}

impl Refusal {
    fn metadata(self) -> &'static RefusalMetadata {
        &METADATA[self as usize]
    }

    /// The name in metrics and logs.
    pub fn label(self) -> &'static str {
        self.metadata().label
    }

    /// The explanation that is sent to the client.
    pub fn detail(self) -> &'static str {
        self.metadata().detail
    }

    /// The HTTP status of the response.
    pub fn status(self) -> StatusCode {
        StatusCode::from_u16(self.metadata().status).expect("a valid status")
    }

    /// Whether a fallback applies: the cause is on the server side and not the caller's.
    pub fn falls_back(self) -> bool {
        self.metadata().status >= 500 || self == Self::UpstreamLimited
    }

    /// Whether a limit, a filter or an override rejected the request, as opposed to an invalid
    /// request or a failure of the upstream.
    pub fn is_rejection(self) -> bool {
        matches!(self.metadata().status, 403 | 429 | 503)
    }

    /// Whether the connection must close, because its next bytes may not be the start of a request.
    pub fn ends_connection(self) -> bool {
        matches!(self, Self::BadBody | Self::SlowClient | Self::Connect)
    }

    /// The response body, as problem details (RFC 9457).
    pub fn problem(self) -> &'static str {
        self.metadata().problem
    }

    /// Builds the gRPC or HTTP response. `headers` must be empty; its allocation is reused.
    #[inline]
    pub fn response(self, is_grpc: bool, mut headers: HeaderMap) -> Response<&'static str> {
        let metadata = self.metadata();
        let mut response = Response::new(if is_grpc { "" } else { metadata.problem });
        headers.insert(PROXY_STATUS, metadata.proxy_status.clone());
        if is_grpc {
            headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
            headers.insert("grpc-status", metadata.grpc_status.into());
            headers.insert("grpc-message", HeaderValue::from_static(metadata.detail));
        } else {
            *response.status_mut() = self.status();
            headers.insert(
                header::CONTENT_TYPE,
                const { HeaderValue::from_static(PROBLEM_CONTENT_TYPE) },
            );
            headers.insert(header::CACHE_CONTROL, const { HeaderValue::from_static("no-store") });
            if metadata.status == 503 {
                headers.insert(header::RETRY_AFTER, const { HeaderValue::from_static("1") });
            }
        }
        *response.headers_mut() = headers;
        response
    }
}

const PROBLEM_CONTENT_TYPE: &str = "application/problem+json";
