//! The headers that the gateway adds to a response, whichever stage has produced it.

use http::header;
use http::response::Parts;
use http::{HeaderName, HeaderValue};
use seawall_policy::http_semantics;
use seawall_wire::{EncodedHeaders, HeaderFilter};

use super::{RequestContext, forbid_storing};
use crate::cache::status::{CacheStatus, format_cache_status};
use crate::runtime_config::RequestOutcome;
use crate::util::request_head::REQUEST_ID;

/// The headers that are read or changed in every response.
impl HeaderFilter for RequestContext {
    fn should_decode(&self, name: &[u8], value: &[u8]) -> bool {
        name == b"x-request-id"
            || name == b"retry-after"
            || name == b"location"
            || name == b"refresh"
            || name == b"content-type" && http_semantics::starts_with_event_stream(value)
            || self.get_response_rules().is_some_and(|rules| rules.has_name(name))
    }
}

pub(super) fn add_response_headers(
    head: &mut Parts,
    context: &RequestContext,
    outcome: RequestOutcome,
) {
    let RequestContext { state, info, .. } = context;
    let rules = context.get_response_rules();
    let headers = &mut head.headers;
    let has_request_id = !headers.is_empty() && headers.contains_key(REQUEST_ID);
    if state.has_retry_after() {
        headers.remove(header::RETRY_AFTER);
    }
    let mut encoded = head.extensions.get_mut::<EncodedHeaders>();
    let mut append_header = |name: &HeaderName, value: &HeaderValue| match &mut encoded {
        Some(encoded) if !rules.is_some_and(|rules| rules.has_name(name.as_ref())) => {
            encoded.append_header(name.as_str(), value.as_bytes());
        }
        _ => drop(headers.append(name, value.clone())),
    };
    if !has_request_id {
        append_header(&REQUEST_ID, &info.request_id);
    }
    // A locally generated response has no `Cache-Status`, unless it is a stored one (RFC 9211,
    // section 2).
    let is_local = matches!(outcome, RequestOutcome::Refused(_) | RequestOutcome::Degraded);
    if let Some(cache_status) = state.cache_status.get()
        && (!is_local || cache_status == CacheStatus::Stale)
    {
        let details = state.cache_details.take();
        let value = format_cache_status(cache_status, details.as_deref(), head.status);
        append_header(&header::CACHE_STATUS, &value);
    }
    for (name, value) in &state.response_headers {
        append_header(name, value);
    }
    if let Some(rules) = rules {
        rules.apply(headers, context.get_values());
    }
    if is_local && rules.is_some() || state.has_session_cookie {
        forbid_storing(headers);
    }
    if let Some(cors) = context.get_route().and_then(|route| route.cors.as_ref()) {
        cors.add_response_headers(&context.head.headers, headers);
    }
}
