//! A route's CORS policy (the Fetch standard, section 3.3).

use http::{HeaderMap, HeaderValue, header};

use super::header_rules::append_unless_listed;
use crate::config::{CorsConfig, Diagnostic, OriginPattern, SpannedValue};

/// The headers that a script needs in order to handle a rejection.
const REJECTION_HEADERS: &str =
    "retry-after, ratelimit, ratelimit-policy, proxy-status, x-request-id";

pub(crate) struct CorsPolicy {
    pub origins: Vec<OriginPattern>,
    allows_any_origin: bool,
    allows_credentials: bool,
    /// `None` allows what a preflight asks for.
    methods: Option<HeaderValue>,
    headers: Option<HeaderValue>,
    exposed_headers: HeaderValue,
    max_age: HeaderValue,
}

fn join_tokens(tokens: impl Iterator<Item: ToString>) -> Option<HeaderValue> {
    let text = tokens.map(|token| token.to_string()).collect::<Vec<_>>().join(", ");
    HeaderValue::try_from(text).ok().filter(|value| !value.is_empty())
}

/// A browser takes `*` literally in a request with credentials, so what it asks for is sent instead.
fn has_no_wildcard(list: &HeaderValue) -> bool {
    seawall_wire::headers::split_list(list.as_bytes()).all(|item| item != b"*")
}

impl CorsPolicy {
    pub(super) fn build(cors: &SpannedValue<CorsConfig>) -> Result<Self, Diagnostic> {
        let allows_any_origin = cors.origins.iter().any(OriginPattern::is_any);
        if allows_any_origin && cors.credentials {
            let message = "`credentials` with the origin `*` would let any site act as the user";
            return Err(cors.to_diagnostic(message, "list the origins"));
        }
        let exposed = cors.expose_headers.iter().map(ToString::to_string);
        Ok(Self {
            origins: cors.origins.to_vec(),
            allows_any_origin,
            allows_credentials: cors.credentials,
            methods: join_tokens(cors.methods.iter()).filter(has_no_wildcard),
            headers: join_tokens(cors.headers.iter()).filter(has_no_wildcard),
            exposed_headers: join_tokens(exposed.chain([REJECTION_HEADERS.into()]))
                .expect("header names are valid in a header value"),
            max_age: cors.max_age.0.as_secs().into(),
        })
    }

    /// The value of `Access-Control-Allow-Origin`, if the request's origin is allowed.
    fn get_allowed_origin(&self, request: &HeaderMap) -> Option<HeaderValue> {
        if self.allows_any_origin {
            return Some(const { HeaderValue::from_static("*") });
        }
        let origin = request.get(header::ORIGIN)?;
        let text = origin.to_str().ok()?;
        self.origins.iter().any(|pattern| pattern.matches_origin(text)).then(|| origin.clone())
    }

    /// Adds the headers that only the response to a preflight has.
    pub(crate) fn add_preflight_headers(&self, request: &HeaderMap, response: &mut HeaderMap) {
        if self.get_allowed_origin(request).is_none() {
            return;
        }
        let methods = self.methods.as_ref().or(request.get(header::ACCESS_CONTROL_REQUEST_METHOD));
        let headers = self.headers.as_ref().or(request.get(header::ACCESS_CONTROL_REQUEST_HEADERS));
        for (name, value) in [
            (header::ACCESS_CONTROL_ALLOW_METHODS, methods),
            (header::ACCESS_CONTROL_ALLOW_HEADERS, headers),
            (header::ACCESS_CONTROL_MAX_AGE, Some(&self.max_age)),
        ] {
            response.extend(value.map(|value| (name, value.clone())));
        }
    }

    /// Replaces the upstream's decision on the request's origin with this policy's.
    pub(crate) fn add_response_headers(&self, request: &HeaderMap, response: &mut HeaderMap) {
        response.remove(header::ACCESS_CONTROL_ALLOW_ORIGIN);
        response.remove(header::ACCESS_CONTROL_ALLOW_CREDENTIALS);
        if !self.allows_any_origin {
            append_unless_listed(
                response,
                &header::VARY,
                const { HeaderValue::from_static("Origin") },
            );
        }
        let Some(origin) = self.get_allowed_origin(request) else { return };
        response.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        response.append(header::ACCESS_CONTROL_EXPOSE_HEADERS, self.exposed_headers.clone());
        if self.allows_credentials {
            response
                .insert(header::ACCESS_CONTROL_ALLOW_CREDENTIALS, HeaderValue::from_static("true"));
        }
    }
}
