//! `seawall explain`: describes how a config would handle a request, without running the gateway.

use std::net::Ipv4Addr;
use std::sync::Arc;

use http::request::Parts;
use http::{HeaderName, Request};
use seawall_policy::admission::Concurrency;
use seawall_policy::fallback::FallbackRequest;

use crate::config::template::TemplatePart;
use crate::config::{
    ConfigDuration, ConfigError, ConfigSource, HostRewrite, Ratio, is_secret_name,
};
use crate::proxy::{backend_selection, routing, static_files};
use crate::rate_limit::RateLimit;
use crate::runtime_config::{
    Backend, BackendBreaker, Fallback, HeaderRules, ProxyAction, RouteAction, RuleValue,
    RuntimeConfig,
};
use crate::util::clock;
use crate::util::template::RequestValues;
use seawall_policy::refusal::Refusal;

const MAX_LISTED_ENDPOINTS: usize = 8;

/// One stage of the request path, as `seawall explain` prints it.
pub struct StageDescription {
    /// The stage's name.
    pub name: &'static str,
    /// What the stage would do with the request.
    pub text: String,
}

/// Describes each stage that `request` would pass through, in order.
pub fn explain_request(
    source: &ConfigSource,
    request: Request<()>,
) -> Result<Vec<StageDescription>, ConfigError> {
    let runtime_config = RuntimeConfig::build(source, None)?;
    let (head, ()) = request.into_parts();
    let mut explanation = Explanation { source, stages: Vec::new() };
    if let Err(refusal) = explanation.describe_request(&runtime_config, &head) {
        let status = refusal.status().as_u16();
        let text = format!("{status} {}: {}", refusal.label(), refusal.detail());
        explanation.add_stage("refused", text);
    }
    Ok(explanation.stages)
}

struct Explanation<'s> {
    source: &'s ConfigSource,
    stages: Vec<StageDescription>,
}

impl Explanation<'_> {
    fn add_stage(&mut self, stage: &'static str, text: impl Into<String>) {
        self.stages.push(StageDescription { name: stage, text: text.into() });
    }

    fn describe_request(
        &mut self,
        runtime_config: &RuntimeConfig,
        head: &Parts,
    ) -> Result<(), Refusal> {
        if head.method == http::Method::CONNECT {
            return Err(Refusal::Connect);
        }
        let values = RequestValues::from_head(head);
        if let Some(redirect) = routing::redirect_to_https(runtime_config, values) {
            self.describe_redirect(redirect.status(), &redirect.headers()[http::header::LOCATION]);
            return Ok(());
        }
        let route_match = routing::match_route(runtime_config, head)?;
        let route_index = route_match.index;
        let route = &runtime_config.routes[route_index];
        self.add_stage("route", &*route.name);
        if !runtime_config.ip_filter.allows_all() || !route.ip_filter.allows_all() {
            let text = "the client's address is checked against the deny and allow lists";
            self.add_stage("access", text);
        }
        if route_match.preflight_policy.is_some() {
            self.add_stage(
                "cors",
                "the gateway responds to this preflight, and no limit counts it",
            );
            return Ok(());
        }
        let settings = &runtime_config.config.route[route_index];
        if let Some(max_body) = settings.max_body.or(runtime_config.config.clients.max_body) {
            self.add_stage("max body", format!("a body over {max_body} gets 413"));
        }
        if runtime_config.jwt_verifier.is_some() {
            let otherwise = if route.requires_jwt { "gets 401" } else { "has no claims" };
            self.add_stage(
                "jwt",
                format!(
                    "the bearer token is verified; without a valid one, the request {otherwise}"
                ),
            );
        }
        self.describe_rate_limits(runtime_config, &route.rate_limits, route.cost);
        if let Some(auth) = &route.forward_auth {
            let names: Vec<_> = auth.copied_headers.iter().map(HeaderName::as_str).collect();
            let copied = if names.is_empty() { "no header".into() } else { names.join(", ") };
            self.add_stage(
                "forward auth",
                format!("{} must respond with 2xx; copies {copied}", auth.url),
            );
            self.describe_rate_limits(runtime_config, &auth.rate_limits, route.cost);
        }
        if let Some(room) = &runtime_config.config.route[route_index].waiting_room {
            let text = format!("admits {}, with a wait of up to {}", room.rate, room.max_wait);
            self.add_stage("waiting room", text);
        }
        match &route.action {
            RouteAction::Respond(response) => {
                self.add_stage("respond", format!("{}, from the config", response.status))
            }
            RouteAction::Redirect(redirect) => {
                self.describe_redirect(redirect.status, &redirect.build_location(values)?);
            }
            RouteAction::StaticFiles(files) => {
                let target = files.path_rewrite.apply(head)?;
                let path = target.split('?').next().unwrap_or_default();
                if static_files::has_hidden_segment(path) {
                    let text =
                        format!("{path} is hidden: no name that starts with a dot is served");
                    self.add_stage("static file", text);
                    return Err(Refusal::NoFile);
                }
                let fallback =
                    files.fallback.as_ref().map(|name| format!(", or else {}", name.display()));
                let text =
                    format!("{path} in {}{}", files.root.display(), fallback.unwrap_or_default());
                self.add_stage("static file", text);
            }
            RouteAction::Proxy(proxy) => {
                let is_read = head.method.is_safe();
                let buffering = match proxy.buffers_bodies {
                    true => {
                        "a request body is read first, and a response is held for a slow client"
                    }
                    false => "off",
                };
                self.add_stage("buffering", buffering);
                let backend = self.describe_backend_selection(proxy, head)?;
                if !is_read && let Some(dedupe) = &proxy.dedupe {
                    let usage = if dedupe.required { "required" } else { "optional" };
                    let text = format!("Idempotency-Key is {usage}, and stored for {}", dedupe.ttl);
                    self.add_stage("dedupe", text);
                }
                if is_read
                    && let Some(policy) = proxy.cache.as_ref().filter(|cache| cache.serves_hits)
                {
                    let mut text = String::from("for the lifetime in the response's headers");
                    if let Some(ttl) = policy.settings.ttl {
                        text += &format!(", or else for up to {ttl} without credentials");
                    }
                    self.add_stage("cache", text);
                }
                self.describe_rate_limits(
                    runtime_config,
                    &backend.upstream.rate_limits,
                    route.cost,
                );
                self.describe_admission(proxy, backend);
                self.describe_upstream_request(proxy, backend, head)?;
                self.describe_fallbacks(proxy, is_read);
            }
        }
        self.describe_header_rules("response headers", &route.response_headers, head);
        if let Some(cors) = &route.cors {
            let origins: Vec<_> = cors.origins.iter().map(ToString::to_string).collect();
            self.add_stage("cors", format!("readable from {}", origins.join(", ")));
        }
        if route.compresses_responses {
            self.add_stage(
                "compression",
                "zstd, brotli or gzip, for text that the client accepts so",
            );
        }
        Ok(())
    }

    fn describe_redirect(&mut self, status: http::StatusCode, location: &http::HeaderValue) {
        let location = String::from_utf8_lossy(location.as_bytes());
        self.add_stage("redirect", format!("{status} to {location}"));
    }

    fn describe_rate_limits(
        &mut self,
        runtime_config: &RuntimeConfig,
        limits: &[Arc<RateLimit>],
        cost: u32,
    ) {
        let is_distributed = runtime_config.config.redis.is_some();
        let scope = if is_distributed { "across the fleet" } else { "on this gateway" };
        for limit in limits {
            let settings = &limit.settings;
            let keys: Vec<_> = settings.key.iter().map(ToString::to_string).collect();
            let buckets =
                if keys.is_empty() { "all".into() } else { format!("each {}", keys.join(" and ")) };
            let capacity = limit.default_tier.quota.capacity(0.0);
            let mode = if settings.shadow { ", only counting" } else { "" };
            let text = format!(
                "{}: {} for {buckets} {scope}, {} of {capacity:.0}, cost {cost}{mode}",
                limit.name, settings.rate, settings.algorithm
            );
            self.add_stage("rate limit", text);
        }
    }

    /// Returns the backend that the request would use, without a canary's selection.
    fn describe_backend_selection<'a>(
        &mut self,
        proxy: &'a ProxyAction,
        head: &Parts,
    ) -> Result<&'a Backend, Refusal> {
        let backends = &proxy.backends;
        let selected = backend_selection::select_backend_by_request(
            head,
            Ipv4Addr::LOCALHOST.into(),
            backends,
            clock::now(),
        );
        let backend = selected.or(backends.primary.as_ref()).ok_or(Refusal::MissingKey)?;
        let reason = match (&backends.cells, &backends.read_split, selected) {
            (Some(cells), _, Some(_)) => format!(", the stamp for this {}", cells.key),
            (Some(cells), _, None) => format!(", since {} names no stamp", cells.key),
            (_, Some(read_split), Some(_)) => {
                let window = ConfigDuration(read_split.read_your_writes_window);
                format!(", for reads, except for {window} after the caller's write")
            }
            _ => String::new(),
        };
        self.add_stage("upstream", format!("{}{reason}", backend.upstream.name));
        if let Some(rollout) = backends.rollout.as_ref().filter(|_| selected.is_none()) {
            let steps = format_ratios(&rollout.options.steps);
            let interval = ConfigDuration(rollout.options.step_interval);
            let name = &rollout.backend.upstream.name;
            let text =
                format!("{name} takes {steps} of callers, {interval} a step, unless rolled back");
            self.add_stage("canary", text);
        }
        Ok(backend)
    }

    /// Describes the dependency check, the circuit breaker, the bulkhead and admission control.
    fn describe_admission(&mut self, proxy: &ProxyAction, backend: &Backend) {
        let settings = &backend.upstream.settings;
        for dependency in &proxy.required_dependencies {
            let text = format!("{}, and is not sent while that is down", dependency.name);
            self.add_stage("needs", text);
        }
        let breaker_text = match &backend.breaker {
            Some(BackendBreaker { options, .. }) => format!(
                "opens for a request class {} of at least {} requests in {}, for up to {}; \
                 recovers through {}",
                options.failure_ratio.map_or_else(
                    || "that stops succeeding and fails over 50%".into(),
                    |ratio| format!("that fails over {}", Ratio(ratio))
                ),
                options.min_requests,
                ConfigDuration(options.window),
                ConfigDuration(options.max_open),
                format_ratios(&options.steps),
            ),
            None => "off".into(),
        };
        self.add_stage("breaker", breaker_text);
        if let Some(bulkhead) = &proxy.bulkhead {
            let limit = bulkhead.limit;
            let text = format!("{limit} concurrent requests on this route, streams included");
            self.add_stage("bulkhead", text);
        }
        let priority = proxy.priority.label();
        let mode = if settings.observe { ", observing only" } else { "" };
        let limit = match settings.concurrency.0 {
            Concurrency::Adaptive => "adaptive, by request class".into(),
            Concurrency::Fixed(limit) => format!("{limit}, streams included"),
        };
        let text = format!("concurrency {limit}; priority {priority}{mode}");
        self.add_stage("admission", text);
    }

    fn describe_upstream_request(
        &mut self,
        proxy: &ProxyAction,
        backend: &Backend,
        head: &Parts,
    ) -> Result<(), Refusal> {
        let settings = &backend.upstream.settings;
        backend_selection::compute_shard_hash(head, Ipv4Addr::LOCALHOST.into(), &backend.upstream)?;
        let listed = settings.endpoints.iter().take(MAX_LISTED_ENDPOINTS);
        let mut addresses: Vec<_> = listed.map(|endpoint| endpoint.address.to_string()).collect();
        let omitted_count = settings.endpoints.len() - addresses.len();
        if omitted_count > 0 {
            addresses.push(format!("{omitted_count} more"));
        }
        let strategy = match &settings.shard {
            Some(shard) => {
                format!("{}shard by {}", if shard.strict { "strict " } else { "" }, shard.key)
            }
            None => settings.balance.to_string(),
        };
        self.add_stage("endpoint", format!("{strategy} among {}", addresses.join(", ")));

        let (_, path) = proxy.split_path(head.uri.path());
        let query = head.uri.query().map(|query| format!("?{query}")).unwrap_or_default();
        let target = match &proxy.path_rewrite {
            Some(rewrite) => rewrite.apply(head)?,
            None => format!("{path}{query}"),
        };
        let host = match &proxy.host_rewrite {
            HostRewrite::Keep => crate::util::request_head::get_authority(head)
                .map_or("the client's Host".into(), |authority| format!("Host {authority}")),
            HostRewrite::Endpoint => "the endpoint's Host".into(),
            HostRewrite::Fixed(authority) => format!("Host {}", authority.as_str()),
        };
        self.add_stage("sends", format!("{} {target} with {host}", head.method));
        self.describe_header_rules("request headers", &proxy.request_headers, head);

        let timeout = ConfigDuration(proxy.timeout.unwrap_or(settings.get_timeout()));
        let timeouts_text = format!(
            "{timeout} for the response, {} to connect, {} of inactivity in a body",
            settings.connect_timeout, settings.idle_timeout
        );
        self.add_stage("timeouts", timeouts_text);
        let retry = &settings.retry;
        let retries_text = match retry.attempts.get() {
            1 => "off".into(),
            attempts if head.method.is_idempotent() => {
                format!("up to {attempts} attempts, within {} extra load", retry.budget)
            }
            _ => format!("only if the {} was not sent", head.method),
        };
        self.add_stage("retries", retries_text);
        Ok(())
    }

    fn describe_fallbacks(&mut self, proxy: &ProxyAction, is_read: bool) {
        let request = FallbackRequest {
            is_write: !is_read,
            may_have_side_effect: false,
            is_replayable: true,
        };
        for fallback in
            proxy.fallbacks.iter().filter(|fallback| fallback.get_kind().is_eligible(request))
        {
            let text = match fallback {
                Fallback::Stale(max_stale) => {
                    format!(
                        "to the last successful response, up to {} stale",
                        ConfigDuration(*max_stale)
                    )
                }
                Fallback::Upstream(backend) => format!("to {}", backend.upstream.name),
                Fallback::Respond(response) => {
                    format!("to a fixed {}", response.status)
                }
                Fallback::Defer => "to deferring the write until the upstream recovers".into(),
            };
            self.add_stage("falls back", text);
        }
    }

    fn describe_header_rules(&mut self, stage: &'static str, rules: &HeaderRules, head: &Parts) {
        let format_rule = |(name, value): &(HeaderName, RuleValue)| {
            format!("{name}: {}", self.format_header_value(name, value, head))
        };
        let removed = rules.remove.iter().map(|name| format!("remove {name}"));
        let set = rules.set.iter().map(|rule| format!("set {}", format_rule(rule)));
        let appended = rules.append.iter().map(|rule| format!("append to {}", format_rule(rule)));
        let changes: Vec<_> = removed.chain(set).chain(appended).collect();
        if !changes.is_empty() {
            self.add_stage(stage, changes.join(", "));
        }
    }

    /// Expands `value` for the request `head`, unless it may be a secret.
    fn format_header_value(&self, name: &HeaderName, value: &RuleValue, head: &Parts) -> String {
        let is_from_environment = match value {
            RuleValue::Fixed(value) => {
                self.source.may_be_from_environment(&String::from_utf8_lossy(value.as_bytes()))
            }
            RuleValue::Template(parts) => parts.iter().any(|part| {
                matches!(part, TemplatePart::Text(text) if self.source.may_be_from_environment(text))
            }),
        };
        if is_from_environment || is_secret_name(name.as_ref()) || name.as_str().contains("cookie")
        {
            return "(redacted)".into();
        }
        let values =
            RequestValues { request_id: b"{request_id}", ..RequestValues::from_head(head) };
        match value.expand_value(values) {
            Some(value) => format!("\"{}\"", String::from_utf8_lossy(value.as_bytes())),
            None => "(empty, so omitted)".into(),
        }
    }
}

fn format_ratios(ratios: &[f64]) -> String {
    ratios.iter().map(|&ratio| Ratio(ratio).to_string()).collect::<Vec<_>>().join(", ")
}
