//! The runtime config: a config with every name resolved and every file read.
//!
//! Building one has no effect on the running gateway, so a reload is atomic. State is keyed by
//! name: a new runtime config shares the statistics, rate limiters and health of the previous one.

pub(crate) mod action_validation;
mod auth;
mod backends;
mod builder;
mod cache;
pub(crate) mod cache_warmer;
mod cors;
mod direct_response;
mod error_budget;
mod error_pages;
mod header_rules;
mod ip_filter;
mod path_rewrite;
mod process_settings;
mod request_classes;
mod route;
mod route_stats;
mod router;
mod static_files;
pub(crate) mod tls;
pub(crate) mod upstream;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderName, header};
use rustls::ServerConfig;
use seawall_policy::identity::HeaderClassifier;

use crate::rate_limit::RateLimit;
pub(crate) use auth::ForwardAuth;
pub(crate) use backends::{Backend, BackendBreaker, Rollout, RolloutState, RouteBackends};
pub(crate) use builder::RuntimeConfigBuilder;
pub(crate) use cache::CachePolicy;
pub(crate) use cors::CorsPolicy;
pub(crate) use direct_response::{DirectResponse, Redirect, build_redirect, is_html};
pub(crate) use error_budget::ErrorBudget;
use error_pages::ErrorPages;
pub(crate) use header_rules::{HeaderRules, RuleValue, append_unless_listed};
pub(crate) use ip_filter::IpRangeSet;
use ip_filter::{IpFilter, IpListSource};
pub(crate) use path_rewrite::PathRewrite;
pub(crate) use process_settings::HttpsRedirect;
pub(crate) use route::{DeferLimits, Fallback, ProxyAction, Route, RouteAction};
pub(crate) use route_stats::{
    LATENCY_BOUNDS_MICROS, LatencyHistogram, LatencyKind, RequestOutcome, RequestRecord,
    RouteStats, UpstreamTiming,
};
use router::Router;
pub(crate) use static_files::StaticFiles;

use crate::alerts::AlertReceivers;
use crate::cache::state::L1Cache;
use crate::certificates::{AcmeOptions, AcmeState, CertificateFile};
use crate::config::{
    self, Config, ConfigError, ConfigSource, Diagnostic, ListenAddress, ListenerConfig,
    SpannedValue,
};
use crate::dependency::Dependency;
use crate::jobs::Job;
use crate::jwt::JwtVerifier;
use crate::runtime_config::cache_warmer::CacheWarmer;
use crate::stores::Stores;
use crate::upstream::Upstream;
use crate::util::clock;
use crate::util::request_key;

/// How often idle rate limit keys and waiting room tickets are evicted.
const EVICTION_INTERVAL: Duration = Duration::from_secs(1);

/// A validated config, with the state of its routes, upstreams, dependencies and jobs.
pub(crate) struct RuntimeConfig {
    pub source: ConfigSource,
    pub config: Config,
    pub worker_count: usize,
    pub admin_address: ListenAddress,
    pub listeners: Vec<ListenerConfig>,
    pub tls: Option<Arc<ServerConfig>>,
    pub https_redirect: Option<HttpsRedirect>,
    /// The certificates in files, of listeners and of upstreams.
    pub certificates: Vec<CertificateFile>,
    /// Shared with the previous runtime config.
    pub acme: Arc<AcmeState>,
    pub jwt_verifier: Option<Arc<JwtVerifier>>,
    pub error_pages: ErrorPages,
    /// For a request that matches no route.
    pub response_headers: HeaderRules,
    pub has_cors: bool,
    pub ip_filter: IpFilter,
    /// Headers that are removed from every request, because forward authentication sets them.
    pub auth_headers: Vec<HeaderName>,
    /// Headers that are removed unless a trusted proxy sent them.
    pub tier_headers: Vec<HeaderName>,
    /// The forwarding headers that are kept if a trusted proxy sent them.
    pub trusted_forwarding_headers: Vec<HeaderName>,
    /// Headers that identify the caller.
    pub credential_headers: Vec<HeaderName>,
    pub header_classifier: HeaderClassifier,
    pub rate_limits: Vec<Arc<RateLimit>>,
    pub l1_cache: Arc<L1Cache>,
    pub has_cache: bool,
    pub cache_warmer: Option<Arc<CacheWarmer>>,
    pub upstreams: Vec<Arc<Upstream>>,
    pub dependencies: Vec<Arc<Dependency>>,
    pub alert_receivers: AlertReceivers,
    pub jobs: Vec<Arc<Job>>,
    pub routes: Vec<Route>,
    pub router: Router,
    pub route_index_by_name: HashMap<Arc<str>, usize>,
    /// The statistics of requests that match no route.
    pub unrouted_stats: Arc<RouteStats>,
    /// The files other than the config whose change triggers a reload.
    pub watched_files: Vec<PathBuf>,
}

impl RuntimeConfig {
    /// Parses and validates `source`. State is shared with `previous` where names match.
    pub(crate) fn build(
        source: &ConfigSource,
        previous: Option<&Self>,
    ) -> Result<Self, ConfigError> {
        Self::try_build(source, previous).map_err(|diagnostic| source.render_diagnostic(diagnostic))
    }

    fn try_build(source: &ConfigSource, previous: Option<&Self>) -> Result<Self, Diagnostic> {
        let config = source.parse()?;
        if config.route.is_empty() && config.dependency.is_empty() && config.job.is_empty() {
            let help = "add an [upstream.app] with `endpoints = [\"127.0.0.1:3000\"]`, \
                        and a [[route]] with `upstream = \"app\"`";
            return Err(SpannedValue::without_span(())
                .to_diagnostic("it has no route, dependency or job", help));
        }
        let worker_count = process_settings::resolve_worker_count(&config, previous)?;
        if let Some(previous) = previous {
            process_settings::check_startup_settings(&config, &previous.config)?;
        }
        let mut builder = RuntimeConfigBuilder {
            config: &config,
            worker_count,
            upstreams: HashMap::new(),
            rate_limits: build_rate_limits(&config, previous)?,
            dependencies: build_dependencies(&config, previous)?,
            source,
            ip_lists_by_path: Default::default(),
            watched_files: Vec::new(),
            auth_upstreams: Vec::new(),
            certificates: Vec::new(),
            previous_certificates: previous.map_or(&[], |previous| &previous.certificates),
        };
        if let Some(pressure) = &config.pressure {
            builder.resolve_dependencies(&pressure.dependencies)?;
        }
        let listeners = process_settings::resolve_listeners(&config, source)?;
        let acme = previous.map(|previous| previous.acme.clone()).unwrap_or_default();
        let tls = tls::build_server_config(&mut builder, &acme)?;

        let previous_upstreams: HashMap<_, _> = previous
            .iter()
            .flat_map(|previous| &previous.upstreams)
            .map(|upstream| (upstream.name.as_str(), &**upstream))
            .collect();
        let mut upstreams = Vec::new();
        for (config::ResourceName(name), settings) in &config.upstream {
            let previous_upstream = previous_upstreams.get(name.as_str()).copied();
            let upstream =
                Arc::new(Upstream::build(name, settings, &mut builder, previous_upstream)?);
            builder.upstreams.insert(name, upstream.clone());
            upstreams.push(upstream);
        }
        auth::build_auth_upstreams(&mut builder, previous)?;
        upstreams.extend_from_slice(&builder.auth_upstreams);
        let (routes, router) = build_routes(&mut builder, previous)?;

        let deny = IpListSource { networks: &config.deny, file: config.deny_file.as_ref() };
        let allow = IpListSource { networks: &config.allow, file: config.allow_file.as_ref() };
        let runtime_config = Self {
            route_index_by_name: routes
                .iter()
                .enumerate()
                .map(|(index, route)| (route.name.clone(), index))
                .collect(),
            ip_filter: IpFilter::build(deny, allow, &mut builder)?,
            jwt_verifier: auth::build_jwt_verifier(&mut builder, previous)?,
            error_pages: ErrorPages::read(&mut builder)?,
            https_redirect: HttpsRedirect::build(&config, &listeners)?,
            response_headers: HeaderRules::from(&*config.response_headers),
            has_cors: routes.iter().any(|route| route.cors.is_some()),
            auth_headers: auth::list_auth_headers(&config),
            acme,
            tier_headers: builder
                .rate_limits
                .values()
                .filter_map(|limit| limit.tier_header.clone())
                .collect(),
            trusted_forwarding_headers: list_trusted_forwarding_headers(&config),
            credential_headers: list_credential_headers(&config),
            header_classifier: build_header_classifier(&config)?,
            l1_cache: build_l1_cache(&config.cache, previous),
            has_cache: routes
                .iter()
                .filter_map(Route::as_proxy_action)
                .any(|proxy| proxy.cache.is_some()),
            cache_warmer: CacheWarmer::build(&mut builder)?,
            rate_limits: builder.rate_limits.into_values().collect(),
            dependencies: builder.dependencies.into_values().collect(),
            jobs: build_jobs(&config, source, previous)?,
            alert_receivers: AlertReceivers::build(
                &config.alerts,
                previous.map(|previous| &previous.alert_receivers),
            ),
            watched_files: builder.watched_files,
            certificates: builder.certificates,
            source: source.clone(),
            worker_count,
            admin_address: source.resolve_address(&config.admin),
            listeners,
            tls,
            upstreams,
            routes,
            router,
            unrouted_stats: previous.map_or_else(
                || RouteStats::new(worker_count),
                |previous| previous.unrouted_stats.clone(),
            ),
            config,
        };
        for action in runtime_config.config.plan.values().flat_map(|plan| &plan.actions) {
            if action.action == config::ActionKind::Plan {
                let message = "a plan cannot apply another plan";
                return Err(action.to_diagnostic(message, "list that plan's actions here"));
            }
            crate::runtime_config::action_validation::validate_action(action, &runtime_config)
                .map_err(|error| action.to_diagnostic(error.message, error.help))?;
        }
        Ok(runtime_config)
    }

    /// Applies these settings to the state that is shared with the previous runtime config.
    pub(crate) fn activate(&self, stores: &Stores) {
        stores.dedupe.set_max_bytes(self.config.dedupe.max_size.to_bytes() as u64);
        let config::BufferConfig { memory, disk } = self.config.buffers;
        stores.buffers.set_limits(memory.to_bytes(), disk.to_bytes());
        for problem in self.certificates.iter().flat_map(|certificate| &certificate.problem) {
            tracing::warn!("{problem}");
        }
        // Create each limiter before its first request: it tracks the fleet only from then on.
        for limit in &self.rate_limits {
            limit.get_limiter(stores);
        }
        for upstream in &self.upstreams {
            upstream.activate();
        }
        for (_, proxy) in self.iter_proxy_routes() {
            proxy.activate();
        }
        for route in &self.routes {
            let threshold = route.error_budget.as_ref().and_then(|budget| budget.settings.latency);
            route.stats.set_latency_threshold(threshold.map(|threshold| threshold.0));
        }
    }

    /// Periodically frees rate limit keys and waiting room tickets that are no longer in use.
    pub(crate) async fn evict_idle_keys(self: Arc<Self>, stores: Arc<Stores>) {
        loop {
            tokio::time::sleep(EVICTION_INTERVAL).await;
            let now = clock::now();
            for limit in &self.rate_limits {
                limit.tick(now, &stores);
            }
            for room in self.routes.iter().flat_map(|route| &route.waiting_room) {
                room.get_state(&stores).evict_expired_tickets(now);
            }
        }
    }

    pub(crate) fn get_acme_options(&self) -> Option<AcmeOptions> {
        let mut settings = config::AcmeConfig::clone(self.config.acme.as_ref()?);
        settings.ca = settings.ca.map(|ca| self.source.resolve_path(&ca));
        let has_plain_listener = self.listeners.iter().any(|listener| !listener.tls);
        Some(AcmeOptions { settings, has_plain_listener })
    }

    /// The state directory of a gateway with this config, whose admin port is `admin_address`.
    pub(crate) fn get_state_path(&self, admin_address: &ListenAddress) -> Option<PathBuf> {
        match &self.config.state_dir {
            Some(path) => Some(self.source.resolve_path(path)),
            None => crate::util::system::get_default_state_path(admin_address),
        }
    }

    /// Describes the certificates in files, and the one from ACME.
    pub(crate) fn list_certificates(&self) -> Vec<seawall_api::CertificateStatus> {
        let from_files = self.certificates.iter().map(CertificateFile::get_status);
        from_files.chain(self.config.acme.as_ref().map(|_| self.acme.get_status())).collect()
    }

    pub(crate) fn iter_proxy_routes(&self) -> impl Iterator<Item = (&Route, &ProxyAction)> {
        self.routes.iter().filter_map(|route| Some((route, route.as_proxy_action()?)))
    }

    /// Requests that match no route have the empty name.
    pub(crate) fn iter_route_stats(&self) -> impl Iterator<Item = (&str, &RouteStats)> + Clone {
        let routes = self.routes.iter().map(|route| (&*route.name, &*route.stats));
        routes.chain([("", &*self.unrouted_stats)])
    }

    pub(crate) fn iter_error_budgets(&self) -> impl Iterator<Item = (&Route, &ErrorBudget)> {
        self.routes.iter().filter_map(|route| Some((route, route.error_budget.as_ref()?)))
    }

    pub(crate) fn is_trusted_proxy(&self, address: IpAddr) -> bool {
        self.config.trusted_proxies.iter().any(|network| network.0.contains(&address))
    }
}

fn build_rate_limits<'a>(
    config: &'a Config,
    previous: Option<&RuntimeConfig>,
) -> Result<BTreeMap<&'a str, Arc<RateLimit>>, Diagnostic> {
    let previous_limits: HashMap<_, _> = previous
        .iter()
        .flat_map(|previous| &previous.rate_limits)
        .map(|limit| (&limit.name, &**limit))
        .collect();
    let mut limits = BTreeMap::new();
    for (config::ResourceName(name), settings) in &config.limit {
        let limit = RateLimit::build(name, settings, previous_limits.get(name).copied())?;
        limits.insert(name.as_str(), Arc::new(limit));
    }
    Ok(limits)
}

fn build_dependencies<'a>(
    config: &'a Config,
    previous: Option<&RuntimeConfig>,
) -> Result<BTreeMap<&'a str, Arc<Dependency>>, Diagnostic> {
    let mut dependencies = BTreeMap::new();
    for (config::ResourceName(name), settings) in &config.dependency {
        let previous_dependency = previous.and_then(|previous| {
            previous.dependencies.iter().find(|dependency| dependency.name == *name)
        });
        let dependency = Dependency::build(name, settings, previous_dependency.map(Arc::as_ref))?;
        dependencies.insert(name.as_str(), Arc::new(dependency));
    }
    Ok(dependencies)
}

fn build_jobs(
    config: &Config,
    source: &ConfigSource,
    previous: Option<&RuntimeConfig>,
) -> Result<Vec<Arc<Job>>, Diagnostic> {
    let config_directory = source.resolve_path(Path::new(""));
    let mut jobs = Vec::new();
    for (config::ResourceName(name), settings) in &config.job {
        let previous_job =
            previous.and_then(|previous| previous.jobs.iter().find(|job| job.name == *name));
        let job = Job::build(name, settings, &config_directory, previous_job.map(Arc::as_ref))?;
        jobs.push(Arc::new(job));
    }
    Ok(jobs)
}

/// Reuses the previous L1 cache with its entries, unless `memory` or `entries` has changed.
fn build_l1_cache(
    settings: &config::CacheConfig,
    previous: Option<&RuntimeConfig>,
) -> Arc<L1Cache> {
    if let Some(previous) = previous
        && previous.config.cache.memory.to_bytes() == settings.memory.to_bytes()
        && previous.config.cache.entries == settings.entries
    {
        return previous.l1_cache.clone();
    }
    let max_entries = settings.entries.map(|entries| entries.get().into());
    Arc::new(L1Cache::new(settings.memory.to_bytes() as u64, max_entries))
}

/// The three standard credential headers, and every header by which the config identifies callers.
fn list_credential_headers(config: &Config) -> Vec<HeaderName> {
    let keys = config.limit.values().flat_map(|limit| limit.key.iter()).chain(&config.caller);
    let mut names = vec![header::AUTHORIZATION, header::COOKIE, request_key::API_KEY];
    for name in keys.filter_map(config::RequestKey::to_header_name) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    names
}

/// A forwarding header that the config uses to identify callers or tiers is trusted implicitly.
fn list_trusted_forwarding_headers(config: &Config) -> Vec<HeaderName> {
    let tier_headers = config.limit.values().filter_map(|limit| limit.tier_header.as_ref());
    let listed = config
        .trusted_headers
        .iter()
        .chain(tier_headers)
        .map(config::ConfigHeaderName::to_header_name);
    let cache_keys =
        config.route.iter().flat_map(|route| &route.cache).flat_map(|cache| &*cache.key);
    let cell_keys = config.route.iter().flat_map(|route| &route.stamps).map(|cells| &cells.key);
    let shards = config.upstream.values().flat_map(|upstream| &upstream.shard);
    let keys = cache_keys.chain(cell_keys).chain(shards.map(|shard| &shard.key));
    let names = listed
        .chain(keys.filter_map(config::RequestKey::to_header_name))
        .chain(list_credential_headers(config))
        .chain([crate::util::request_head::FORWARDED_FOR]);
    names.filter(|name| crate::util::request_head::is_forwarding_header(name.as_str())).collect()
}

fn build_header_classifier(config: &Config) -> Result<HeaderClassifier, Diagnostic> {
    let credentials = list_credential_headers(config);
    let ignore_headers = &config.cache.ignore_headers;
    let patterns: Vec<_> = ignore_headers.iter().map(ToString::to_string).collect();
    if let Some(name) = credentials.iter().find(|name| patterns.contains(&name.to_string())) {
        let message = format!("`{name}` identifies callers, so the cache cannot ignore it");
        let help = "remove it, and send `Cache-Control: public` with responses that anyone may see";
        return Err(ignore_headers.to_diagnostic(message, help));
    }
    Ok(HeaderClassifier::new(credentials, patterns))
}

fn build_routes(
    builder: &mut RuntimeConfigBuilder<'_>,
    previous: Option<&RuntimeConfig>,
) -> Result<(Vec<Route>, Router), Diagnostic> {
    let previous_routes: HashMap<_, _> = previous
        .iter()
        .flat_map(|previous| &previous.routes)
        .map(|route| (&*route.name, route))
        .collect();
    let mut routes = Vec::<Route>::new();
    let mut router = Router::default();
    let mut names = HashSet::new();
    for settings in &builder.config.route {
        if let Err(conflicting_index) = router.insert_route(settings, routes.len()) {
            let conflicting_name = &routes[conflicting_index].name;
            let message = format!("route `{conflicting_name}` already takes these requests");
            return Err(settings.to_diagnostic(
                message,
                "give it a different host, path, methods or `match_headers`",
            ));
        }
        let name = route::get_route_name(settings);
        if !names.insert(name.clone()) {
            let message = format!("another route is named `{name}`");
            return Err(settings.to_diagnostic(message, "give each route a unique name"));
        }
        let previous_route = previous_routes.get(&*name).copied();
        routes.push(Route::build(name, settings, builder, previous_route)?);
    }
    router.compile_regexes().map_err(|error| {
        let help = "use `path` or `path_exact` for some of the routes";
        SpannedValue::without_span(()).to_diagnostic(format!("`path_regex`: {error}"), help)
    })?;
    Ok((routes, router))
}
