//! Weighted random selection of the next request.

use std::borrow::Cow;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use http::uri::PathAndQuery;
use http::{HeaderValue, Method, header};
use serde::Deserialize;

use super::Scenario;
use super::zipf::Zipf;
use crate::{Headers, Url};

/// Replaced with a sampled key. All occurrences in one request get the same key.
const KEY_PLACEHOLDER: &str = "{key}";
/// Replaced with a sequence number that is unique within the run.
const SEQUENCE_PLACEHOLDER: &str = "{n}";

/// One `[[request]]` table of a scenario file.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct RequestSpec {
    #[serde(deserialize_with = "super::deserialize_number")]
    weight: Option<f64>,
    method: Option<HttpMethod>,
    path: Option<RequestPath>,
    headers: Headers,
    body: Option<String>,
}

#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct HttpMethod(pub Method);

impl TryFrom<String> for HttpMethod {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.to_ascii_uppercase().parse().map(Self).or(Err(r#"expected a method such as "POST""#))
    }
}

#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
struct RequestPath(String);

impl TryFrom<String> for RequestPath {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        // The parser drops a fragment without validating it, so only its output may be sent.
        let path = text.parse::<PathAndQuery>().ok().filter(|_| text.starts_with('/'));
        path.map(|path| Self(path.as_str().into()))
            .ok_or(r#"expected a path such as "/items/{key}?q=a%20b""#)
    }
}

#[derive(Clone)]
pub(crate) struct Request {
    pub method: Method,
    /// Path and query. Contains no space or control character.
    pub target: String,
    pub headers: Headers,
    pub body: Option<Bytes>,
}

impl Request {
    fn has_placeholders(&self) -> bool {
        let header_values = self.headers.0.values().map(HeaderValue::as_bytes);
        let parts = header_values.chain([self.target.as_bytes()]).chain(self.body.as_deref());
        parts
            .map(String::from_utf8_lossy)
            .any(|part| part.contains(KEY_PLACEHOLDER) || part.contains(SEQUENCE_PLACEHOLDER))
    }

    fn expand_placeholders(mut self, key: u32, sequence_number: u64) -> Self {
        let key = key.to_string();
        let sequence_number = sequence_number.to_string();
        let expand = |template: &[u8]| {
            String::from_utf8_lossy(template)
                .replace(KEY_PLACEHOLDER, &key)
                .replace(SEQUENCE_PLACEHOLDER, &sequence_number)
        };
        self.target = expand(self.target.as_bytes());
        self.body = self.body.map(|body| expand(&body).into());
        for value in self.headers.0.values_mut() {
            if let Ok(expanded) = expand(value.as_bytes()).try_into() {
                *value = expanded;
            }
        }
        self
    }
}

struct WeightedRequest {
    /// Sum of this request's weight and the weights of all preceding requests.
    cumulative_weight: f64,
    request: Request,
    has_placeholders: bool,
}

/// Invariant: `requests` is not empty.
pub(crate) struct RequestMix {
    requests: Vec<WeightedRequest>,
    key_distribution: Zipf,
    next_sequence_number: AtomicU64,
    headers: Headers,
    /// Path of the target URL, which is the prefix of every request path.
    base_path: String,
}

impl RequestMix {
    pub(crate) fn new(scenario: &Scenario, url: &Url) -> Self {
        let mut headers = scenario.headers.clone();
        let user_agent = HeaderValue::from_static(concat!("seawall/", env!("CARGO_PKG_VERSION")));
        headers.0.entry(header::USER_AGENT).or_insert(user_agent);
        let base_path = url.path.trim_end_matches('/').to_owned();
        let default_specs = [RequestSpec::default()];
        let specs: &[RequestSpec] =
            if scenario.request.is_empty() { &default_specs } else { &scenario.request };
        let mut requests = Vec::new();
        let mut cumulative_weight = 0.0;
        for spec in specs {
            let default_method = if spec.body.is_some() { Method::POST } else { Method::GET };
            let method = spec.method.clone().map_or(default_method, |method| method.0);
            let request = Request {
                target: match (&spec.path, &url.query) {
                    (Some(RequestPath(path)), _) => format!("{base_path}{path}"),
                    (None, Some(query)) => format!("{}?{query}", url.path),
                    (None, None) => url.path.clone(),
                },
                headers: headers.with_overrides(&spec.headers),
                body: spec.body.clone().map(Bytes::from).or(get_default_body(&method)),
                method,
            };
            cumulative_weight += spec.weight.unwrap_or(1.0);
            let has_placeholders = request.has_placeholders();
            requests.push(WeightedRequest { cumulative_weight, request, has_placeholders });
        }
        Self {
            requests,
            key_distribution: scenario.keys,
            next_sequence_number: AtomicU64::new(1),
            headers,
            base_path,
        }
    }

    /// Selects a request by binary search over the cumulative weights.
    pub(crate) fn sample_request(&self) -> Cow<'_, Request> {
        let last_index = self.requests.len() - 1;
        let random_weight = fastrand::f64() * self.requests[last_index].cumulative_weight;
        let index = self.requests[..last_index]
            .partition_point(|request| request.cumulative_weight <= random_weight);
        let selected = &self.requests[index];
        if !selected.has_placeholders {
            return Cow::Borrowed(&selected.request);
        }
        let key = self.key_distribution.sample_key(&mut fastrand::Rng::new());
        let sequence_number = self.next_sequence_number.fetch_add(1, Ordering::Relaxed);
        Cow::Owned(selected.request.clone().expand_placeholders(key, sequence_number))
    }

    /// Builds a request from an access log record, which has no headers or body.
    pub(crate) fn build_replay_request(&self, method: Method, target: &str) -> Request {
        let target = format!("{}{target}", self.base_path);
        let body = get_default_body(&method);
        Request { method, target, headers: self.headers.clone(), body }
    }
}

/// Returns an empty body for a write, because many servers reject one without `Content-Length`.
fn get_default_body(method: &Method) -> Option<Bytes> {
    matches!(*method, Method::POST | Method::PUT | Method::PATCH).then(Bytes::new)
}
