//! Sanitizes request trailers.
//!
//! Some servers merge trailers into the headers, after every stage has evaluated the head. Trailers
//! must therefore not carry a header that the head could not, nor change the caller's identity.

use http::{HeaderMap, HeaderName, HeaderValue};
use seawall_policy::identity::HeaderClass;
use seawall_wire::headers;

use super::route::ProxyRoute;
use super::{deadline, header_sanitizer};

/// The data needed to sanitize trailers, which may arrive after the request context is dropped.
pub(super) struct TrailerFilter {
    route: ProxyRoute,
    connection_header: Option<HeaderValue>,
}

impl TrailerFilter {
    pub(super) fn new(route: &ProxyRoute, connection_header: Option<HeaderValue>) -> Self {
        Self { route: route.clone(), connection_header }
    }

    pub(super) fn sanitize(&self, trailers: &mut HeaderMap) {
        let Self { route, connection_header } = self;
        if let Some(value) = connection_header {
            headers::remove_connection_headers(trailers, value.as_bytes());
        }
        let runtime_config = route.get_runtime_config();
        header_sanitizer::remove_headers_where(trailers, |name| {
            let rule_names = route.get_action().request_headers.iter_names();
            let protected_names = runtime_config
                .credential_headers
                .iter()
                .chain(&runtime_config.tier_headers)
                .chain(&runtime_config.auth_headers)
                .chain(rule_names);
            is_forbidden_in_trailers(name)
                || header_sanitizer::is_alias_of_any(name, protected_names)
                || runtime_config.header_classifier.classify(name) == HeaderClass::Credential
        });
    }
}

/// The headers of RFC 9110, 6.5.1, and those that Seawall sets itself.
fn is_forbidden_in_trailers(name: &HeaderName) -> bool {
    let text = name.as_str();
    headers::is_hop_by_hop(name)
        || crate::util::request_head::is_forwarding_header(text)
        || matches!(text, "content-length" | "content-type" | "content-encoding" | "content-range")
        || matches!(text, "host" | "expect" | "trailer" | "via" | "x-request-id")
        || matches!(text, deadline::HTTP | deadline::GRPC)
}
