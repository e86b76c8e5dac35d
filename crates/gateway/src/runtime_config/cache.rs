//! A route's cache policy, and its Bloom filter of known ids.

use std::num::NonZeroU8;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use fastbloom::AtomicBloomFilter;
use parking_lot::{Mutex, RwLock};
use seawall_policy::Time;
use seawall_policy::cache::FreshnessOptions;
use seawall_policy::identity::matches_pattern;
use seawall_policy::rate_limit::{HeavyHitters, Quota};
use seawall_store::rate_limit::{AcquireResult, RateLimiter};

use super::{HeaderRules, RuntimeConfigBuilder};
use crate::config::{self, Diagnostic, ListSource, Rate, RequestKey};
use crate::util::blocking::{CONFIG_TIMEOUT, run_blocking};
use crate::util::http_client::HttpClient;

/// The cache settings of one route, in the form that the request path uses.
pub(crate) struct CachePolicy {
    pub settings: config::RouteCacheConfig,
    pub options: FreshnessOptions,
    /// False on a route that stores responses only for its stale fallback.
    pub serves_hits: bool,
    /// The maximum time after expiry for which a fallback may serve a response.
    pub max_stale: Duration,
    /// A hash of the route's settings that rewrite the upstream request. It is part of the cache
    /// key, so that a reload that changes that request also stops serving the old responses.
    pub route_fingerprint: u64,
    /// What the gateway tells the upstream about the caller. Their values are part of the cache key.
    pub identity_keys: Vec<RequestKey>,
    pub known_ids: Option<Arc<KnownIds>>,
    /// The unrecognized request headers that most often prevented storing a response.
    pub private_headers: Mutex<HeavyHitters>,
}

impl CachePolicy {
    pub(super) fn build(
        route: &config::RouteConfig,
        builder: &RuntimeConfigBuilder<'_>,
        previous: Option<&Self>,
    ) -> Result<Self, Diagnostic> {
        let settings = &route.cache.clone().unwrap_or_default();
        let stale_limits = route.fallback.iter().filter_map(|fallback| fallback.stale);
        let max_stale = stale_limits.map(|limit| limit.0).max();
        let config::RouteConfig { path, strip_prefix, send_host, request_headers, .. } = route;
        let header_rules = request_headers.inherit_from(&builder.config.request_headers);
        let mut fingerprint_input = format!("{path} {strip_prefix} {send_host} {header_rules}");
        fingerprint_input.extend(describe_optional_settings(route));
        let upstream_keys =
            HeaderRules::from(&header_rules).iter_keys().cloned().collect::<Vec<_>>();
        let copied_headers = route.forward_auth.iter().flat_map(|auth| auth.copy_headers.iter());
        let identity_keys = (upstream_keys.into_iter().filter(|key| *key != RequestKey::Ip))
            .chain(copied_headers.map(|name| RequestKey::Header(name.to_header_name())));
        let previous_ids = previous.and_then(|previous| previous.known_ids.as_ref());
        let known_ids = settings
            .known
            .as_ref()
            .map(|known| KnownIds::build(known, route, builder, previous_ids));
        Ok(Self {
            options: FreshnessOptions {
                ttl: settings.ttl.map(|ttl| ttl.0),
                negative_ttl: settings.missing_ttl.0,
                jitter: settings.spread.0,
                keep_last_good: max_stale.is_some(),
            },
            route_fingerprint: seawall_policy::hash::hash_key(fingerprint_input.as_bytes()),
            identity_keys: identity_keys.collect(),
            serves_hits: route.cache.is_some(),
            max_stale: max_stale.unwrap_or_default(),
            known_ids: known_ids.transpose()?,
            private_headers: Mutex::default(),
            settings: settings.clone(),
        })
    }

    /// Returns the `name=value` pairs of `query` that are part of the cache key.
    pub(crate) fn filter_query<'a>(&self, query: &'a str) -> impl Iterator<Item = &'a str> {
        query.split('&').filter(|pair| {
            let name = pair.split('=').next().unwrap_or_default();
            let mut patterns = self.settings.ignore_query.iter();
            !patterns.any(|pattern| matches_pattern(name.as_bytes(), pattern))
        })
    }
}

/// A line for each of the other settings that decide who gets which response, if it is in use.
fn describe_optional_settings(route: &config::RouteConfig) -> impl Iterator<Item = String> {
    let regex = route.path_regex.iter().map(|regex| format!("regex {regex}\n"));
    let rewrite = route.rewrite.iter().map(|rewrite| format!("rewrite {}\n", **rewrite));
    let headers = route.match_headers.iter().map(|(name, value)| format!("match {name}:{value}\n"));
    let auth = route
        .forward_auth
        .iter()
        .map(|auth| format!("auth {}{}\n", auth.url.origin(), auth.url.target));
    regex.chain(rewrite).chain(headers).chain(auth).chain(route.require_jwt.then(|| "jwt\n".into()))
}

/// Enough for a hundred million ids of typical length.
const MAX_LIST_BYTES: usize = 1 << 30;
const FALSE_POSITIVE_RATE: f64 = 0.001;
const LOAD_TIMEOUT: Duration = Duration::from_secs(120);
const LOAD_RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// A Bloom filter of the ids that exist. Until the first load, every id may exist.
pub(crate) struct KnownIds {
    /// The part of a request that contains its id.
    pub id_key: RequestKey,
    settings: config::KnownIdsConfig,
    filter: RwLock<Option<AtomicBloomFilter>>,
    miss_limiter: RateLimiter,
}

impl KnownIds {
    fn build(
        known: &config::SpannedValue<config::KnownIdsConfig>,
        route: &config::RouteConfig,
        builder: &RuntimeConfigBuilder<'_>,
        previous: Option<&Arc<Self>>,
    ) -> Result<Arc<Self>, Diagnostic> {
        let mut settings = config::KnownIdsConfig::clone(known);
        if let ListSource::File(path) = &mut settings.from {
            *path = builder.resolve_path(path);
            let help = "`from` must be a file or a URL with one id on each line";
            path.metadata().map_err(|error| {
                known.to_diagnostic(format!("cannot read {}: {error}", path.display()), help)
            })?;
        }
        let prefix_segment_count = route.path.count_segments().try_into().unwrap_or(u8::MAX);
        let next_segment = NonZeroU8::MIN.saturating_add(prefix_segment_count);
        let id_key = settings.id.clone().unwrap_or(RequestKey::Segment(next_segment));
        if let Some(previous) = previous
            && previous.settings == settings
            && previous.id_key == id_key
        {
            return Ok(previous.clone());
        }
        Ok(Arc::new(Self {
            id_key,
            settings,
            filter: RwLock::default(),
            miss_limiter: RateLimiter::new("", 1, None),
        }))
    }

    pub(crate) fn may_exist(&self, id: &[u8]) -> bool {
        self.filter.read().as_ref().is_none_or(|filter| filter.contains(id))
    }

    /// Admits a request for an unlisted id at a limited rate, since the list is never fully
    /// current.
    pub(crate) fn try_admit_miss(&self, now: Time) -> bool {
        let Rate { count, period } = self.settings.misses;
        let quota = Quota::token_bucket(count.get(), period, count.get());
        matches!(
            self.miss_limiter.acquire(now, b"", &quota, 1, String::new),
            AcquireResult::Ready(Ok(_))
        )
    }

    pub(crate) fn insert_id(&self, id: &[u8]) {
        if let Some(filter) = self.filter.read().as_ref() {
            filter.insert(id);
        }
    }

    /// Reloads the list at its interval. After a failure, the previous filter stays in use.
    pub(crate) async fn reload_periodically(self: Arc<Self>, route_name: Arc<str>) {
        let config::KnownIdsConfig { from, every: interval, .. } = &self.settings;
        let mut is_failing = false;
        loop {
            let result = self.load_filter().await;
            match &result {
                Ok(count) => tracing::info!("route {route_name}: knows {count} ids from {from}"),
                Err(error) if !is_failing => {
                    tracing::warn!("route {route_name}: cannot read {from}: {error:#}")
                }
                Err(_) => {}
            }
            is_failing = result.is_err();
            tokio::time::sleep(if is_failing {
                LOAD_RETRY_INTERVAL.min(interval.0)
            } else {
                interval.0
            })
            .await;
        }
    }

    async fn load_filter(&self) -> anyhow::Result<usize> {
        let text = match self.settings.from.clone() {
            ListSource::Url(url) => {
                let bytes = HttpClient::new(&url).get(MAX_LIST_BYTES, LOAD_TIMEOUT).await?;
                tokio::task::spawn_blocking(move || {
                    seawall_text::read_text(&*bytes, MAX_LIST_BYTES)
                })
                .await??
            }
            ListSource::File(path) => {
                let read = move || Ok(seawall_text::read_file(&path, MAX_LIST_BYTES)?);
                run_blocking("reading the known ids", CONFIG_TIMEOUT, read).await?
            }
        };
        let build_filter = move || {
            seawall_text::list::check_single_column(&text).map_err(anyhow::Error::msg)?;
            let ids = || seawall_text::list::parse_items(&text).map(|(_, id)| id.as_bytes());
            let count = ids().count();
            // The spare capacity is for ids that are inserted before the next reload.
            let filter = AtomicBloomFilter::with_false_pos(FALSE_POSITIVE_RATE)
                .expected_items(count + count / 4 + 10_000);
            for id in ids() {
                filter.insert(id);
            }
            (count > 0).then_some((filter, count)).context("the list is empty")
        };
        let (filter, count) = tokio::task::spawn_blocking(build_filter).await??;
        *self.filter.write() = Some(filter);
        Ok(count)
    }
}
