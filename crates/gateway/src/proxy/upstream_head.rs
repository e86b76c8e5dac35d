//! Builds the request head that is sent upstream.

use crate::util::proxy_headers::PROXY_HEADERS;
use crate::util::proxy_headers::ProxyHeaderSet;
use arrayvec::ArrayVec;
use http::{HeaderMap, HeaderName, Method, Version, header};
use seawall_wire::{Protocol, RawTarget, RequestHead, headers};

use super::attempt_span::AttemptSpan;
use super::deadline::TimeoutHeader;
use super::{RequestContext, header_sanitizer};
use crate::config::{self, HostRewrite};
use crate::runtime_config::ProxyAction;
use crate::upstream::Upstream;

type AddedHeaders<'a> = ArrayVec<(&'static str, &'a [u8]), { PROXY_HEADERS.len() }>;

pub(super) struct UpstreamHead<'a> {
    head: RequestHead<'a>,
    /// The headers after the route's rules. A copy, because other stages read the client's headers.
    rewritten_headers: Option<HeaderMap>,
    added: AddedHeaders<'a>,
}

impl<'a> UpstreamHead<'a> {
    #[inline]
    pub(super) fn new(
        context: &'a RequestContext,
        proxy_action: &'a ProxyAction,
        upstream: &Upstream,
        rewritten_target: Option<&'a str>,
        timeout_header: Option<&'a TimeoutHeader>,
        attempt_span: Option<&AttemptSpan>,
    ) -> Self {
        let request = &context.head;
        let protocol = select_protocol(context, upstream);
        // h2 can send only the escaped form of a raw target.
        let raw_target = request.extensions.get().filter(|_| protocol == Protocol::Http1);
        let (path, query) = match rewritten_target.or(raw_target.map(|RawTarget(target)| &**target))
        {
            Some(target) => {
                target.split_once('?').map_or((target, None), |(path, query)| (path, Some(query)))
            }
            None => (request.uri.path(), request.uri.query()),
        };
        let (prefix, path) = proxy_action.split_path(path);
        let authority = crate::util::request_head::get_authority(request);
        let head = RequestHead {
            protocol,
            method: &request.method,
            at_most_once: context.info.at_most_once,
            path,
            query,
            host: match &proxy_action.host_rewrite {
                HostRewrite::Keep => authority,
                HostRewrite::Endpoint => None,
                HostRewrite::Fixed(name) => Some(name.as_str()),
            },
            headers: &request.headers,
            extra_headers: &[],
            on_interim_response: Some(context),
            decoded_response_headers: context.accepts_encoded_headers.then_some(context),
        };
        let mut added =
            Self::build_added_headers(context, proxy_action, authority.unwrap_or_default(), prefix);
        if let Some(timeout_header) = timeout_header
            && proxy_action.overridden_headers.bits & ProxyHeaderSet::TIMEOUT == 0
        {
            added.push(timeout_header.as_pair());
        }
        let mut rewritten_headers = (!proxy_action.request_headers.is_empty()).then(|| {
            let mut headers = request.headers.clone();
            let rules = &proxy_action.request_headers;
            let is_alias = |name: &HeaderName| {
                !rules.has_name(name.as_ref())
                    && header_sanitizer::is_alias_of_any(name, rules.iter_names())
            };
            header_sanitizer::remove_headers_where(&mut headers, is_alias);
            rules.apply(&mut headers, context.get_values());
            headers
        });
        if let Some(span) = attempt_span {
            span.inject_context(rewritten_headers.get_or_insert_with(|| request.headers.clone()));
        }
        Self { head, rewritten_headers, added }
    }

    fn build_added_headers(
        context: &'a RequestContext,
        proxy_action: &ProxyAction,
        authority: &'a str,
        prefix: &'a str,
    ) -> AddedHeaders<'a> {
        let via: &[u8] = match context.head.version {
            Version::HTTP_10 => b"1.0 seawall",
            Version::HTTP_2 => b"2 seawall",
            _ => b"1.1 seawall",
        };
        let values = [
            context.peer.address_text.as_bytes(),
            if context.peer.is_tls { b"https" } else { b"http" },
            authority.as_bytes(),
            prefix.as_bytes(),
            context.info.request_id.as_bytes(),
            via,
        ];
        let omitted_bits = (context.info.present_headers.bits & !ProxyHeaderSet::VIA)
            | proxy_action.overridden_headers.bits;
        let mut added = AddedHeaders::new();
        for (index, value) in values.into_iter().enumerate() {
            if omitted_bits & 1 << index == 0 && !value.is_empty() {
                added.push((PROXY_HEADERS[index], value));
            }
        }
        added
    }

    pub(super) fn as_head(&self) -> RequestHead<'_> {
        RequestHead {
            extra_headers: &self.added,
            headers: self.rewritten_headers.as_ref().unwrap_or(self.head.headers),
            ..self.head
        }
    }
}

pub(super) fn select_protocol(context: &RequestContext, upstream: &Upstream) -> Protocol {
    let prefers_http2 = match upstream.settings.protocol {
        config::Protocol::Auto => context.info.is_grpc,
        config::Protocol::Http1 => false,
        config::Protocol::Http2 => true,
    };
    match prefers_http2 && !context.head.headers.contains_key(header::UPGRADE) {
        true => Protocol::Http2,
        false => Protocol::Http1,
    }
}

/// Decrements `Max-Forwards`, and returns whether the request may be forwarded (RFC 9110, 7.6.2).
pub(super) fn decrement_max_forwards(head: &mut http::request::Parts) -> bool {
    if !matches!(head.method, Method::OPTIONS | Method::TRACE) {
        return true;
    }
    let Some(value) = head.headers.get_mut(header::MAX_FORWARDS) else { return true };
    match headers::parse_decimal(value.as_bytes()) {
        Some(0) => return false,
        Some(hops) => *value = (hops - 1).into(),
        None => {}
    }
    true
}
