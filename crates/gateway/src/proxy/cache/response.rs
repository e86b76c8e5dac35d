//! Builds the response to a request from a cache entry.

use crate::cache::entry::CacheEntry;
use crate::cache::shared_body::SharedBody;
use crate::cache::status::CacheStatus;
use crate::cache::stored_response::StoredResponse;
use crate::proxy::RequestContext;
use crate::proxy::ResponseBody;
use crate::proxy::compression::ContentId;
use crate::proxy::conditional::apply_selection;
use crate::runtime_config::{HeaderRules, RequestOutcome};
use bytes::Bytes;
use http::HeaderName;
use http::Response;
use http::header;
use seawall_policy::cache;
use seawall_policy::cache::ConditionalResult;
use seawall_policy::http_semantics::round_up_seconds;
use seawall_wire::EncodedHeaders;
use std::fmt::NumBuffer;
use std::ops::Range;

/// Whether the request header `name` can select a 304 or a partial response.
pub(crate) fn is_conditional_or_range(name: &HeaderName) -> bool {
    matches!(
        *name,
        header::IF_NONE_MATCH | header::IF_MODIFIED_SINCE | header::RANGE | header::IF_RANGE
    )
}

impl CacheEntry {
    pub(crate) fn is_valid(&self, context: &RequestContext) -> bool {
        context
            .worker_context
            .stores
            .cache
            .purge_index
            .is_valid(&self.purge_buckets, self.fetch_started_at)
    }

    /// Builds the response to `context`, applying its conditional and range headers.
    pub(crate) fn to_response(
        &self,
        context: &RequestContext,
        cache_status: CacheStatus,
    ) -> Response<ResponseBody> {
        let body = &self.response.body;
        let mut response =
            self.build_response(context, cache_status, Some(body.len()), |range| match range {
                Some(range) => body.slice(range).into(),
                None => body.clone().into(),
            });
        if context.get_route().is_some_and(|route| route.compresses_responses) {
            response.extensions_mut().insert(ContentId(self.id.to_le_bytes().into()));
        }
        response
    }

    /// Like [`Self::to_response`], for an entry whose `body` is still arriving. Returns `None` if
    /// the fill has been abandoned.
    pub(crate) fn to_streaming_response(
        &self,
        context: &RequestContext,
        cache_status: CacheStatus,
        body: &SharedBody,
    ) -> Option<Response<ResponseBody>> {
        let mut reader = body.subscribe()?;
        Some(self.build_response(context, cache_status, body.length, |range| {
            if let Some(range) = range {
                reader.select_range(range);
            }
            reader.into()
        }))
    }

    /// `get_body` is given the selected range, or `None` for the whole body.
    fn build_response(
        &self,
        context: &RequestContext,
        cache_status: CacheStatus,
        body_length: Option<usize>,
        get_body: impl FnOnce(Option<Range<usize>>) -> ResponseBody,
    ) -> Response<ResponseBody> {
        context.state.cache_status.set(Some(cache_status));
        context.state.outcome.set(RequestOutcome::Served);
        if cache_status == CacheStatus::Stale {
            let stale_seconds = round_up_seconds(context.now - self.freshness.get_expiry());
            context
                .state
                .update_cache_details(|details| details.stale_seconds = Some(stale_seconds));
        }
        let StoredResponse { status, headers, .. } = &self.response;
        let total_length = body_length.unwrap_or_default();
        let selection = match context.head.headers.keys().any(is_conditional_or_range) {
            true => {
                cache::evaluate_preconditions(&context.head.headers, *status, headers, total_length)
            }
            false => ConditionalResult::Full,
        };
        let age_seconds = self.freshness.get_age(context.now).as_secs();
        let mut rule_names =
            context.get_response_rules().into_iter().flat_map(HeaderRules::iter_names);
        if context.accepts_encoded_headers
            && matches!(selection, ConditionalResult::Full)
            && !rule_names.any(|name| name == header::AGE || headers.contains_key(name))
        {
            let mut response = Response::new(get_body(None));
            *response.status_mut() = *status;
            let encoded = self.encoded_headers.get_or_init(|| EncodedHeaders::from_map(headers));
            let encoded = encoded.attach_copy(response.extensions_mut());
            encoded.append_header("age", age_seconds.format_into(&mut NumBuffer::new()).as_bytes());
            return response;
        }
        let mut response_headers = seawall_wire::take_recycled_headers();
        for (name, value) in headers {
            response_headers.append(name, value.clone());
        }
        response_headers.insert(header::AGE, age_seconds.into());
        // A range cannot be resolved without the length, and a server may ignore it.
        let selection = match selection {
            ConditionalResult::Partial(_) | ConditionalResult::Unsatisfiable
                if body_length.is_none() =>
            {
                ConditionalResult::Full
            }
            selection => selection,
        };
        let is_full = matches!(selection, ConditionalResult::Full);
        let (status, range) =
            apply_selection(selection, *status, &mut response_headers, total_length);
        let body = match range {
            _ if is_full => get_body(None),
            Some(range) => get_body(Some(range)),
            None => Bytes::new().into(),
        };
        let mut response = Response::new(body);
        *response.status_mut() = status;
        *response.headers_mut() = response_headers;
        response
    }
}
