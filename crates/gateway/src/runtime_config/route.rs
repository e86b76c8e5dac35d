//! The runtime form of a route: its filters, its action and its fallbacks.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use seawall_policy::admission::{Concurrency, Options, Priority};
use seawall_policy::fallback::FallbackKind;
use seawall_store::request_class::RequestClassifier;

use super::ip_filter::IpListSource;
use super::{
    Backend, CachePolicy, CorsPolicy, DirectResponse, ErrorBudget, ForwardAuth, HeaderRules,
    IpFilter, PathRewrite, Redirect, RouteBackends, RouteStats, RuntimeConfigBuilder, StaticFiles,
};
use crate::cache::tags::TAG_HEADERS;
use crate::config::path;
use crate::config::{self, Diagnostic, HostRewrite, SpannedValue};
use crate::dependency::Dependency;
use crate::rate_limit::{RateLimit, RouteWaitingRoom};
use crate::upstream::AdmissionController;
use crate::util::proxy_headers::ProxyHeaderSet;

pub(crate) struct Route {
    pub name: Arc<str>,
    pub ip_filter: IpFilter,
    pub cors: Option<CorsPolicy>,
    pub requires_jwt: bool,
    pub forward_auth: Option<ForwardAuth>,
    pub compresses_responses: bool,
    pub max_body_bytes: Option<u64>,
    /// The global rate limits, followed by the route's own, except those of `forward_auth`.
    pub rate_limits: Vec<Arc<RateLimit>>,
    pub cost: u32,
    pub waiting_room: Option<RouteWaitingRoom>,
    pub action: RouteAction,
    pub response_headers: HeaderRules,
    pub stats: Arc<RouteStats>,
    pub error_budget: Option<ErrorBudget>,
}

pub(crate) enum RouteAction {
    Proxy(Box<ProxyAction>),
    Respond(DirectResponse),
    Redirect(Redirect),
    StaticFiles(StaticFiles),
}

/// The settings and state of a route that forwards requests to upstreams.
pub(crate) struct ProxyAction {
    pub backends: RouteBackends,
    /// Shared with the previous runtime config.
    pub classifier: Arc<RequestClassifier>,
    /// The number of segments in the route's path prefix.
    pub prefix_segment_count: usize,
    pub strip_prefix: bool,
    pub path_rewrite: Option<PathRewrite>,
    pub rewrites_location: bool,
    pub buffers_bodies: bool,
    pub host_rewrite: HostRewrite,
    pub priority: Priority,
    pub timeout: Option<Duration>,
    /// `clients.stall_timeout`: the maximum wait for the next part of a request body.
    pub stall_timeout: Duration,
    pub bulkhead: Option<Bulkhead>,
    pub cost: u32,
    pub dedupe: Option<config::DedupeConfig>,
    pub cache: Option<CachePolicy>,
    pub required_dependencies: Vec<Arc<Dependency>>,
    pub fallbacks: Vec<Fallback>,
    pub defer_limits: DeferLimits,
    pub honours_idempotency_key: bool,
    pub redirect_means_success: bool,
    pub request_headers: HeaderRules,
    /// The headers that Seawall would add, but that `request_headers` sets or removes.
    pub overridden_headers: ProxyHeaderSet,
}

/// A fixed limit on one route's concurrent requests.
pub(crate) struct Bulkhead {
    /// Shared with the previous runtime config.
    pub controller: Arc<AdmissionController>,
    pub limit: NonZeroU32,
}

/// The size limits of deferred writes.
#[derive(Clone, Copy)]
pub(crate) struct DeferLimits {
    /// `defer.max_body`, for one request body.
    pub max_body_bytes: usize,
    /// `defer.max_size`, for all spooled requests.
    pub max_spool_bytes: u64,
}

pub(crate) enum Fallback {
    /// Serves the last successful response, up to this long after it expired.
    Stale(Duration),
    Upstream(Arc<Backend>),
    Respond(DirectResponse),
    Defer,
}

impl Fallback {
    pub(crate) fn get_kind(&self) -> FallbackKind {
        match self {
            Self::Stale(_) => FallbackKind::Stale,
            Self::Upstream(_) => FallbackKind::Upstream,
            Self::Respond(response) => FallbackKind::Respond(response.status),
            Self::Defer => FallbackKind::Defer,
        }
    }

    fn build(
        fallback: &SpannedValue<&config::FallbackConfig>,
        backends: &RouteBackends,
    ) -> Result<Self, Diagnostic> {
        let config::FallbackConfig { stale, upstream, status, body, content_type, defer } =
            **fallback;
        let is_direct_response = status.is_some() || body.is_some() || content_type.is_some();
        match (stale, upstream, is_direct_response) {
            _ if *defer => Ok(Self::Defer),
            (Some(max_stale), None, false) => Ok(Self::Stale(max_stale.0)),
            (None, Some(name), false) => {
                Ok(Self::Upstream(backends.fallback_backends[&name.0].clone()))
            }
            (None, None, true) => {
                let respond = config::DirectResponseConfig {
                    status: status.unwrap_or(config::DirectResponseConfig::default().status),
                    body: body.clone().unwrap_or_default(),
                    content_type: content_type.clone(),
                };
                DirectResponse::build(&fallback.with_value(respond)).map(Self::Respond)
            }
            _ => {
                let help = r#"each is "stale", "defer", { stale = "1h" }, { upstream = "NAME" } or { status = 200, body = "…" }"#;
                Err(fallback.to_diagnostic("a fallback is of exactly one kind", help))
            }
        }
    }
}

/// Returns the configured name, or one derived from the route's methods, hosts and path.
pub(super) fn get_route_name(route: &config::RouteConfig) -> Arc<str> {
    fn join_items(items: &[impl ToString]) -> String {
        items.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
    }
    if let Some(name) = &route.name {
        return name.0.as_str().into();
    }
    let path = match (&route.path_exact, &route.path_regex) {
        (Some(path), _) => format!("={path}"),
        (_, Some(regex)) => format!("~{regex}"),
        _ => route.path.to_string(),
    };
    // The values may be secrets.
    let header_names = join_items(&route.match_headers.keys().collect::<Vec<_>>());
    let name =
        format!("{} {}{path} {header_names}", join_items(&route.methods), join_items(&route.host));
    name.trim().into()
}

fn check_path_settings(route: &SpannedValue<config::RouteConfig>) -> Result<(), Diagnostic> {
    let whole_path_count =
        usize::from(route.path_exact.is_some()) + usize::from(route.path_regex.is_some());
    if whole_path_count + usize::from(route.path.count_segments() > 0) > 1 {
        let help = "keep one of `path`, `path_exact` and `path_regex`";
        return Err(route.to_diagnostic("this route has more than one path", help));
    }
    if whole_path_count > 0 && route.strip_prefix {
        return Err(route.to_diagnostic("this route has no prefix to strip", "use `rewrite`"));
    }
    Ok(())
}

impl RouteAction {
    fn build(
        name: &str,
        route: &SpannedValue<config::RouteConfig>,
        builder: &RuntimeConfigBuilder<'_>,
        previous: Option<&ProxyAction>,
    ) -> Result<Self, Diagnostic> {
        let is_proxy = route.upstream.is_some() || route.stamps.is_some();
        match (is_proxy, &route.respond, &route.redirect, &route.static_files) {
            (true, None, None, None) => {
                Ok(Self::Proxy(Box::new(ProxyAction::build(name, route, builder, previous)?)))
            }
            (false, Some(respond), None, None) => DirectResponse::build(respond).map(Self::Respond),
            (false, None, Some(redirect), None) => {
                Redirect::build(redirect, route).map(Self::Redirect)
            }
            (false, None, None, Some(files)) => {
                StaticFiles::build(files, route, builder).map(Self::StaticFiles)
            }
            _ => {
                let help =
                    "give it exactly one of `upstream`, `respond`, `redirect` and `static_files`";
                Err(route.to_diagnostic("this route has no action, or more than one", help))
            }
        }
    }
}

impl Route {
    pub(super) fn build(
        name: Arc<str>,
        route: &SpannedValue<config::RouteConfig>,
        builder: &mut RuntimeConfigBuilder<'_>,
        previous: Option<&Self>,
    ) -> Result<Self, Diagnostic> {
        check_path_settings(route)?;
        let action =
            RouteAction::build(&name, route, builder, previous.and_then(Self::as_proxy_action))?;
        let mut limits = [
            builder.resolve_rate_limits(&builder.config.limits)?,
            builder.resolve_rate_limits(&route.limits)?,
        ]
        .concat();
        let upstreams = match &action {
            RouteAction::Proxy(proxy) => {
                proxy.backends.iter_backends().map(|backend| &backend.upstream).collect()
            }
            _ => Vec::new(),
        };
        let mut all_limits =
            limits.iter().chain(upstreams.iter().flat_map(|upstream| &upstream.rate_limits));
        if let Some(limit) = all_limits.find(|limit| !limit.can_admit_cost(route.cost.get())) {
            let message = format!(
                "limit `{}` could never admit a request of cost {}",
                limit.name, route.cost
            );
            return Err(
                route.to_diagnostic(message, "lower `cost`, or raise the limit's burst or rate")
            );
        }
        let stats = previous.map_or_else(
            || RouteStats::new(builder.worker_count),
            |previous| previous.stats.clone(),
        );
        let previous_budget = previous.and_then(|previous| previous.error_budget.as_ref());
        let budget =
            route.objective.as_ref().map(|slo| ErrorBudget::build(slo, &stats, previous_budget));
        let mut response_headers = HeaderRules::from(
            &route.response_headers.inherit_from(&builder.config.response_headers),
        );
        let has_cache = matches!(&action, RouteAction::Proxy(proxy) if proxy.cache.is_some());
        if has_cache && !builder.config.cache.forward_tags {
            // Cache tags are internal ids that only the cache should see.
            response_headers.remove.extend(TAG_HEADERS);
        }
        let previous_room = previous.and_then(|previous| previous.waiting_room.as_ref());
        Ok(Self {
            ip_filter: IpFilter::build(
                IpListSource { networks: &route.deny, file: route.deny_file.as_ref() },
                IpListSource { networks: &route.allow, file: route.allow_file.as_ref() },
                builder,
            )?,
            cors: route.cors.as_ref().map(CorsPolicy::build).transpose()?,
            requires_jwt: route.require_jwt,
            forward_auth: (route.forward_auth.as_ref())
                .map(|auth| ForwardAuth::build(auth, &mut limits, builder)),
            compresses_responses: route.compression.unwrap_or(builder.config.compression),
            max_body_bytes: (route.max_body.or(builder.config.clients.max_body))
                .map(|size| size.to_bytes() as u64),
            rate_limits: limits,
            cost: route.cost.get(),
            waiting_room: route
                .waiting_room
                .as_ref()
                .map(|room| RouteWaitingRoom::build(&name, room, previous_room)),
            name,
            action,
            response_headers,
            error_budget: budget.transpose()?,
            stats,
        })
    }

    /// All of the route's rate limits, in the order in which they apply.
    pub(crate) fn iter_rate_limits(&self) -> impl Iterator<Item = &Arc<RateLimit>> {
        self.rate_limits.iter().chain(self.forward_auth.iter().flat_map(|auth| &auth.rate_limits))
    }

    pub(crate) fn as_proxy_action(&self) -> Option<&ProxyAction> {
        match &self.action {
            RouteAction::Proxy(proxy) => Some(proxy),
            _ => None,
        }
    }
}

impl ProxyAction {
    fn build(
        name: &str,
        route: &config::RouteConfig,
        builder: &RuntimeConfigBuilder<'_>,
        previous: Option<&Self>,
    ) -> Result<Self, Diagnostic> {
        let previous_bulkhead = previous
            .and_then(|previous| previous.bulkhead.as_ref())
            .map(|bulkhead| bulkhead.controller.clone());
        let previous_cache = previous.and_then(|previous| previous.cache.as_ref());
        let stores_responses =
            route.cache.is_some() || route.fallback.iter().any(|fallback| fallback.stale.is_some());
        let cache = stores_responses.then(|| CachePolicy::build(route, builder, previous_cache));
        let backends =
            RouteBackends::build(route, builder, previous.map(|previous| &previous.backends))?;
        let fallbacks = route
            .fallback
            .iter()
            .map(|fallback| Fallback::build(&route.fallback.with_value(&**fallback), &backends));
        let request_headers =
            HeaderRules::from(&route.request_headers.inherit_from(&builder.config.request_headers));
        Ok(Self {
            stall_timeout: builder.config.clients.stall_timeout.0,
            defer_limits: DeferLimits {
                max_body_bytes: builder.config.defer.max_body.to_bytes(),
                max_spool_bytes: builder.config.defer.max_size.to_bytes() as u64,
            },
            fallbacks: fallbacks.collect::<Result<_, _>>()?,
            required_dependencies: builder.resolve_dependencies(&route.needs)?,
            honours_idempotency_key: route.honours_idempotency_key,
            redirect_means_success: route.redirect_means_success,
            backends,
            classifier: previous.map_or_else(
                || Arc::new(RequestClassifier::new(name)),
                |previous| previous.classifier.clone(),
            ),
            prefix_segment_count: route.path.count_segments(),
            strip_prefix: route.strip_prefix,
            path_rewrite: PathRewrite::build(route, false)?,
            rewrites_location: route.rewrite_location,
            buffers_bodies: route.buffering == config::Buffering::Auto,
            host_rewrite: route.send_host.clone(),
            priority: route.priority.into(),
            timeout: route.timeout.map(|timeout| timeout.0),
            bulkhead: route
                .concurrency
                .map(|limit| Bulkhead { controller: previous_bulkhead.unwrap_or_default(), limit }),
            overridden_headers: ProxyHeaderSet::from_names(request_headers.iter_replaced_names()),
            request_headers,
            cost: route.cost.get(),
            dedupe: route.dedupe.clone(),
            cache: cache.transpose()?,
        })
    }

    /// Splits `path` into the stripped prefix and the path that is sent to the upstream.
    pub(crate) fn split_path<'a>(&self, path: &'a str) -> (&'a str, &'a str) {
        if self.strip_prefix && self.prefix_segment_count > 0 {
            path::split_after_segments(path, self.prefix_segment_count)
        } else {
            ("", path)
        }
    }

    /// Whether the bulkhead only counts the requests that it would reject.
    pub(crate) fn is_observe_only(&self) -> bool {
        self.backends.iter_backends().all(|backend| backend.upstream.is_observe_only())
    }

    /// Whether a dependency that `backend` requires is down. Fallback backends require none.
    pub(crate) fn is_dependency_down(&self, backend: &Backend) -> bool {
        self.required_dependencies.iter().any(|dependency| !dependency.is_up())
            && !self
                .backends
                .fallback_backends
                .values()
                .any(|other| std::ptr::eq(&**other, backend))
    }

    pub(crate) fn has_defer_fallback(&self) -> bool {
        self.fallbacks.iter().any(|fallback| matches!(fallback, Fallback::Defer))
    }

    pub(crate) fn activate(&self) {
        self.backends.activate();
        if let Some(Bulkhead { controller, limit }) = &self.bulkhead {
            let observe = self.is_observe_only();
            controller.configure(Options { concurrency: Concurrency::Fixed(*limit), observe });
        }
    }
}
