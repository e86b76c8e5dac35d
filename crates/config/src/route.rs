//! Settings of routes: which requests they match, and how they handle them.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::str::FromStr;

use http::uri::Authority;
use regex::bytes::{Regex, RegexBuilder, RegexSet, RegexSetBuilder};
use schemars::JsonSchema;
use seawall_policy::admission;
use serde::Deserialize;

use super::{
    BreakerConfig, Buffering, CanaryConfig, CellsConfig, ConfigHeaderName, ConfigHeaderValue,
    CorsConfig, DedupeConfig, FallbackList, ForwardAuthConfig, HeaderRulesConfig, HostPattern,
    HttpMethod, HttpUrl, IpNetwork, NonZeroDuration, OneOrMany, ReadSplitConfig, ResourceName,
    ResponseStatus, RouteCacheConfig, ScalarOrTable, Size, SloConfig, SpannedValue,
    StaticFilesConfig, WaitingRoomConfig, display_inner, keywords, parse_literal, text_value,
};
use crate::path;

/// A route: the requests that it matches, and how they are handled.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RouteConfig {
    /// The route's name in logs and metrics. The default is derived from its methods, hosts and
    /// path.
    pub name: Option<SpannedValue<ResourceName>>,
    /// The host names to match. The default is all.
    pub host: OneOrMany<HostPattern>,
    /// The path prefix to match, by whole segments.
    pub path: PathPrefix,
    /// The whole path to match, instead of `path`.
    pub path_exact: Option<ExactPath>,
    /// A regular expression for the decoded path, instead of `path`.
    pub path_regex: Option<PathRegex>,
    /// The headers that a request must have, with these values. "*" matches any value.
    pub match_headers: BTreeMap<ConfigHeaderName, ConfigHeaderValue>,
    /// The methods to match. The default is all. GET includes HEAD.
    pub methods: OneOrMany<HttpMethod>,
    /// The upstream to forward requests to.
    pub upstream: Option<SpannedValue<ResourceName>>,
    /// A direct response, used instead of an upstream.
    pub respond: Option<SpannedValue<DirectResponseConfig>>,
    /// A redirect, used instead of an upstream.
    pub redirect: Option<SpannedValue<ScalarOrTable<ConfigHeaderValue, RedirectConfig>>>,
    /// A directory to serve, used instead of an upstream.
    pub static_files: Option<SpannedValue<ScalarOrTable<PathBuf, StaticFilesConfig>>>,
    /// The replacement for the prefix `path`, or for the whole path with `path_exact` or
    /// `path_regex`. `$1` is a group of the latter.
    pub rewrite: Option<SpannedValue<String>>,
    /// Replace the upstream's own address in `Location` with the public one.
    pub rewrite_location: bool,
    /// Whether bodies are buffered for slow clients.
    pub buffering: Buffering,
    /// Overrides `clients.max_body`.
    pub max_body: Option<Size>,
    /// Overrides the top-level `compression`.
    pub compression: Option<bool>,
    /// Responds to CORS preflights, and adds CORS headers to all other responses.
    pub cors: Option<SpannedValue<CorsConfig>>,
    /// Asks a service whether each request is allowed.
    pub forward_auth: Option<SpannedValue<ScalarOrTable<HttpUrl, ForwardAuthConfig>>>,
    /// Reject a request that has no valid token, according to `[jwt]`.
    pub require_jwt: bool,
    /// Remove the prefix `path` from the path that is sent to the upstream.
    pub strip_prefix: bool,
    /// The Host to send to the upstream: "keep", "endpoint", or a host name.
    pub send_host: HostRewrite,
    /// The priority of the route's requests under overload.
    pub priority: Priority,
    /// A bulkhead: the route's maximum number of concurrent requests, within the upstream's limit.
    pub concurrency: Option<NonZeroU32>,
    /// Overrides the upstream's `timeout`.
    pub timeout: Option<NonZeroDuration>,
    /// Changes to the headers of requests that are sent to the upstream.
    pub request_headers: HeaderRulesConfig,
    /// Changes to the headers of responses, including those that Seawall generates.
    pub response_headers: HeaderRulesConfig,
    /// Overrides the upstream's `breaker`.
    pub breaker: Option<BreakerConfig>,
    /// Selects among independent deployments of the service by a part of the request.
    pub stamps: Option<SpannedValue<CellsConfig>>,
    /// Sends reads to another upstream, so that `upstream` receives only writes.
    pub reads: Option<SpannedValue<ReadSplitConfig>>,
    /// A canary release that receives a growing percentage of the callers of `upstream`.
    pub canary: Option<SpannedValue<CanaryConfig>>,
    /// Client addresses and CIDR ranges to reject.
    pub deny: OneOrMany<IpNetwork>,
    /// A file with additional entries for `deny`.
    pub deny_file: Option<SpannedValue<PathBuf>>,
    /// Client addresses and CIDR ranges to accept. If any are listed, all others are rejected.
    pub allow: OneOrMany<IpNetwork>,
    /// A file with additional entries for `allow`.
    pub allow_file: Option<SpannedValue<PathBuf>>,
    /// The names of the rate limits that apply to this route.
    pub limits: SpannedValue<OneOrMany<ResourceName>>,
    /// The number of tokens that one request consumes from each rate limit.
    pub cost: NonZeroU32,
    /// Queues the callers that exceed a rate, and admits them in FIFO order.
    pub waiting_room: Option<WaitingRoomConfig>,
    /// Executes a write once for each Idempotency-Key. An empty table enables it.
    pub dedupe: Option<DedupeConfig>,
    /// Caches responses. An empty table enables it.
    pub cache: Option<RouteCacheConfig>,
    /// The route's service level objective (SLO).
    pub objective: Option<SpannedValue<SloConfig>>,
    /// The names of the dependencies that the upstream requires to serve this route.
    pub needs: SpannedValue<OneOrMany<ResourceName>>,
    /// The fallbacks to try, in order, when the upstream cannot serve a request.
    pub fallback: FallbackList,
    /// The upstream executes a write once for each Idempotency-Key, so a deferred write may be
    /// retried.
    pub honours_idempotency_key: bool,
    /// A 302 or 303 response to a deferred write means that it succeeded, and never a login page.
    pub redirect_means_success: bool,
}

impl Default for RouteConfig {
    fn default() -> Self {
        Self {
            name: None,
            host: OneOrMany::default(),
            path: parse_literal("/"),
            path_exact: None,
            path_regex: None,
            match_headers: BTreeMap::new(),
            methods: OneOrMany::default(),
            static_files: None,
            rewrite: None,
            rewrite_location: true,
            buffering: Buffering::Auto,
            max_body: None,
            compression: None,
            cors: None,
            forward_auth: None,
            require_jwt: false,
            upstream: None,
            respond: None,
            redirect: None,
            strip_prefix: false,
            send_host: HostRewrite::Keep,
            priority: Priority::Normal,
            concurrency: None,
            timeout: None,
            request_headers: HeaderRulesConfig::default(),
            response_headers: HeaderRulesConfig::default(),
            breaker: None,
            stamps: None,
            reads: None,
            canary: None,
            deny: OneOrMany::default(),
            deny_file: None,
            allow: OneOrMany::default(),
            allow_file: None,
            limits: SpannedValue::default(),
            cost: NonZeroU32::MIN,
            waiting_room: None,
            dedupe: None,
            cache: None,
            objective: None,
            needs: SpannedValue::default(),
            fallback: SpannedValue::default(),
            honours_idempotency_key: false,
            redirect_means_success: false,
        }
    }
}

keywords!(
    /// The priority of a route's requests under overload.
    Priority {
        /// Admitted first and shed last.
        Critical = "critical",
        /// The default.
        Normal = "normal",
        /// Admitted last and shed first.
        Low = "low",
    }
);

impl From<Priority> for admission::Priority {
    fn from(priority: Priority) -> Self {
        match priority {
            Priority::Critical => Self::Critical,
            Priority::Normal => Self::Normal,
            Priority::Low => Self::Low,
        }
    }
}

/// The path prefix that a route matches.
#[derive(Clone, Debug)]
pub struct PathPrefix(
    /// The path, with no trailing slash unless it is the root.
    pub String,
);

impl PathPrefix {
    /// Counts the path's segments. The root has none.
    pub fn count_segments(&self) -> usize {
        self.0.split('/').filter(|segment| !segment.is_empty()).count()
    }
}

impl FromStr for PathPrefix {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let prefix = text.strip_suffix('/').filter(|trimmed| !trimmed.is_empty()).unwrap_or(text);
        if !prefix.starts_with('/') {
            return Err(r#"a path starts with a slash, as in "/api""#.into());
        }
        if prefix.contains(['*', '?', '#', '{']) || prefix.contains(char::is_control) {
            return Err(
                r#"a path has no pattern or query: "/api" covers all below it, and `path_regex` takes a pattern"#.into()
            );
        }
        let strict_segments = path::decode_segments(prefix).filter(|_| prefix != "/");
        if !path::decode_segments_leniently(prefix)
            .is_some_and(|lenient| strict_segments.eq(lenient))
        {
            return Err("a path has no `.`, `..`, `//`, `;`, backslash or encoded slash".into());
        }
        Ok(Self(prefix.into()))
    }
}

/// The `Host` that a route sends to its upstream.
#[derive(Clone, Debug, PartialEq)]
pub enum HostRewrite {
    /// The client's `Host`, unchanged.
    Keep,
    /// The authority of the selected endpoint.
    Endpoint,
    /// This authority.
    Fixed(Authority),
}

impl FromStr for HostRewrite {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "keep" => Ok(Self::Keep),
            "endpoint" => Ok(Self::Endpoint),
            _ => (text.parse().map(Self::Fixed))
                .or(Err(r#"expected "keep", "endpoint", or a host name"#.into())),
        }
    }
}

impl fmt::Display for HostRewrite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Keep => "keep",
            Self::Endpoint => "endpoint",
            Self::Fixed(name) => name.as_str(),
        })
    }
}

display_inner!(PathPrefix);
text_value!(PathPrefix);
text_value!(HostRewrite);

/// The whole path that a route matches.
#[derive(Clone, Debug)]
pub struct ExactPath(
    /// The path, with its trailing slash if it has one.
    pub String,
);

impl FromStr for ExactPath {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse::<PathPrefix>().map(|_| Self(text.into()))
    }
}

/// A regular expression for decoded paths.
#[derive(Clone, Debug)]
pub struct PathRegex(
    /// It matches bytes, and `.` matches any of them.
    pub Regex,
);

impl PathRegex {
    /// Compiles `patterns` into one automaton, with the options of a single pattern.
    pub fn build_set(patterns: &[Self]) -> Result<RegexSet, regex::Error> {
        RegexSetBuilder::new(patterns.iter().map(|pattern| pattern.0.as_str()))
            .unicode(false)
            .dot_matches_new_line(true)
            .size_limit(MAX_REGEX_SET_BYTES)
            .dfa_size_limit(MAX_REGEX_CACHE_BYTES)
            .build()
    }
}

const MAX_REGEX_SET_BYTES: usize = 64 << 20;
/// For each worker.
const MAX_REGEX_CACHE_BYTES: usize = 16 << 20;

impl FromStr for PathRegex {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let result = RegexBuilder::new(text).unicode(false).dot_matches_new_line(true).build();
        result.map(Self).map_err(|error| {
            let message = error.to_string();
            let cause = message.lines().last().unwrap_or_default().trim_start_matches("error: ");
            let hint = match cause.contains("Unicode") {
                true => "; classes are ASCII, so write (?u:…) around that part",
                false => "",
            };
            format!("invalid regular expression: {cause}{hint}")
        })
    }
}

display_inner!(ExactPath, PathRegex);
text_value!(ExactPath);
text_value!(PathRegex);

/// A fixed response that Seawall sends without calling an upstream.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DirectResponseConfig {
    /// The response status.
    pub status: ResponseStatus,
    /// The response body.
    pub body: String,
    /// The Content-Type. The default is JSON if the body is a JSON object or array, and plain text
    /// otherwise.
    pub content_type: Option<ConfigHeaderValue>,
}

impl Default for DirectResponseConfig {
    fn default() -> Self {
        Self { status: parse_literal("200"), body: String::new(), content_type: None }
    }
}

/// A redirect that Seawall sends without calling an upstream.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RedirectConfig {
    /// The Location. It may have variables, such as `{host}` and `{path}`, and groups of
    /// `path_regex`, such as `$1`.
    pub to: ConfigHeaderValue,
    /// The response status: 301, 302, 303, 307 or 308.
    #[serde(default = "default_redirect_status")]
    pub status: ResponseStatus,
}

/// Browsers do not cache a 307, so a wrong redirect can be corrected. It also preserves the method.
fn default_redirect_status() -> ResponseStatus {
    parse_literal("307")
}

impl From<ConfigHeaderValue> for RedirectConfig {
    fn from(to: ConfigHeaderValue) -> Self {
        Self { to, status: default_redirect_status() }
    }
}
