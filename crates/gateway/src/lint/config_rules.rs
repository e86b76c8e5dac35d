//! Lint rules for the settings of upstreams, routes, rate limits and dependencies.

use std::collections::{BTreeMap, BTreeSet};

use super::{Findings, LintRule};
use crate::config::{self, Algorithm, HostAddress, Priority, SpannedValue};
use crate::runtime_config::{Route, RuntimeConfig};

const SINGLE_ENDPOINT: LintRule = LintRule {
    id: "single-endpoint",
    rationale: "when the endpoint fails or restarts, no other can take its requests",
    help: "add a second endpoint, or a standby",
};
const ZONE_LACKS_DEPENDENCY: LintRule = LintRule {
    id: "zone-lacks-dependency",
    rationale: "its instances are useless once the zones that have the dependency are lost",
    help: "add a node in this zone, and name it in the dependency's `zones`",
};
const ZONES_TOO_SMALL: LintRule = LintRule {
    id: "zones-too-small",
    rationale: "losing one zone would overload the others",
    help: "add instances to the other zones; `seawall plan` says how many",
};
const LIMIT_ABOVE_CAPACITY: LintRule = LintRule {
    id: "limit-above-capacity",
    rationale: "the service is overloaded before the limit refuses anything",
    help: "set the rate to 80% of the capacity",
};
const RETRIES_OUTLAST_DEADLINE: LintRule = LintRule {
    id: "retries-outlast-deadline",
    rationale: "when an endpoint does not respond, the timeout expires before the last attempt starts",
    help: "shorten `connect_timeout` or `retry.backoff`, or allow fewer attempts",
};
const NO_SPREAD: LintRule = LintRule {
    id: "no-spread",
    rationale: "responses that were stored together expire together, and all their misses arrive at once",
    help: "remove `spread`",
};
const FIXED_WINDOW: LintRule = LintRule {
    id: "fixed-window",
    rationale: "bursts on both sides of a window boundary admit twice the limit",
    help: "remove `algorithm`, or use \"sliding-window\"",
};
const DEPENDENCY_IN_READINESS: LintRule = LintRule {
    id: "dependency-in-readiness",
    rationale: "when it fails, every gateway becomes unready at once, even for routes that do not need it",
    help: "remove `readiness`, and give its routes `needs` and a `fallback`",
};
const LOW_WITHOUT_FALLBACK: LintRule = LintRule {
    id: "low-without-fallback",
    rationale: "it is the first to be shed, and its callers then get errors",
    help: "add a `fallback`, such as \"stale\" or an empty list",
};

pub(super) const RULES: &[LintRule] = &[
    SINGLE_ENDPOINT,
    ZONE_LACKS_DEPENDENCY,
    ZONES_TOO_SMALL,
    LIMIT_ABOVE_CAPACITY,
    RETRIES_OUTLAST_DEADLINE,
    NO_SPREAD,
    FIXED_WINDOW,
    DEPENDENCY_IN_READINESS,
    LOW_WITHOUT_FALLBACK,
];

/// The properties of an upstream that its routes are checked against, computed once.
struct UpstreamCapacity<'a> {
    settings: &'a SpannedValue<config::UpstreamConfig>,
    /// The total of all endpoints, in requests per second.
    capacity: Option<f64>,
    zones: BTreeSet<&'a config::ResourceName>,
}

pub(super) fn lint_settings(runtime_config: &RuntimeConfig, findings: &mut Findings) {
    let config = &runtime_config.config;
    let mut capacities = BTreeMap::new();
    for (name, upstream) in &config.upstream {
        let zones =
            upstream.endpoints.iter().filter_map(|endpoint| endpoint.zone.as_ref()).collect();
        let upstream_capacity = UpstreamCapacity {
            settings: upstream,
            capacity: sum_capacity(upstream, |_| true),
            zones,
        };
        capacities.insert(name.0.as_str(), upstream_capacity);
        // A DNS name may resolve to several addresses.
        let is_single_address = |address: &HostAddress| !matches!(address, HostAddress::Dns(host, _) if host != "localhost");
        if matches!(&upstream.endpoints[..], [only] if is_single_address(&only.address.host_address))
        {
            findings.add_finding(
                &SINGLE_ENDPOINT,
                upstream,
                name,
                format!("upstream {name} has one endpoint"),
            );
        }
        if let Some(message) = find_zone_shortfall(upstream) {
            findings.add_finding(
                &ZONES_TOO_SMALL,
                upstream,
                name,
                format!("upstream {name} {message}"),
            );
        }
    }
    for (name, dependency) in
        config.dependency.iter().filter(|(_, dependency)| dependency.readiness)
    {
        findings.add_finding(
            &DEPENDENCY_IN_READINESS,
            dependency,
            name,
            format!("{name} counts for readiness"),
        );
    }
    for (route, settings) in runtime_config.routes.iter().zip(&config.route) {
        lint_route(runtime_config, &capacities, route, settings, findings);
    }
    // Routes that share a limit or an upstream produce duplicate findings.
    let items = &mut findings.items;
    items.sort_by(|left, right| (left.id, &left.subject).cmp(&(right.id, &right.subject)));
    items.dedup_by(|left, right| left.id == right.id && left.subject == right.subject);
}

fn lint_route(
    runtime_config: &RuntimeConfig,
    capacities: &BTreeMap<&str, UpstreamCapacity<'_>>,
    route: &Route,
    settings: &SpannedValue<config::RouteConfig>,
    findings: &mut Findings,
) {
    let config = &runtime_config.config;
    let name = &route.name;
    let get_limit_settings = |name: &str| &config.limit[&config::ResourceName(name.into())];
    for limit in
        route.iter_rate_limits().filter(|limit| limit.settings.algorithm == Algorithm::FixedWindow)
    {
        findings.add_finding(
            &FIXED_WINDOW,
            get_limit_settings(&limit.name),
            &limit.name,
            format!("limit {} has a fixed window, and is used by a route", limit.name),
        );
    }
    let Some(proxy) = route.as_proxy_action() else { return };
    if settings.priority == Priority::Low && proxy.fallbacks.is_empty() {
        findings.add_finding(
            &LOW_WITHOUT_FALLBACK,
            settings,
            name,
            format!("route {name} is low, and has no fallback"),
        );
    }
    if settings.cache.as_ref().is_some_and(|cache| cache.ttl.is_some() && cache.spread.0 == 0.0) {
        findings.add_finding(
            &NO_SPREAD,
            settings,
            name,
            format!("the cache lifetimes of route {name} have no spread"),
        );
    }
    for upstream in proxy.backends.iter_backends().map(|backend| &backend.upstream) {
        let UpstreamCapacity { settings: upstream_settings, capacity, zones } =
            &capacities[upstream.name.as_str()];
        let timeout = proxy.timeout.unwrap_or(upstream_settings.get_timeout());
        if retries_exceed_timeout(upstream_settings, timeout) {
            let message = format!(
                "{} attempts at {} do not fit in {timeout:?}",
                upstream_settings.retry.attempts, upstream.name
            );
            findings.add_finding(
                &RETRIES_OUTLAST_DEADLINE,
                upstream_settings,
                &upstream.name,
                message,
            );
        }
        // A cached route's limits also count hits, which do not reach the upstream.
        let applicable_limits = upstream
            .rate_limits
            .iter()
            .chain(route.iter_rate_limits().filter(|_| settings.cache.is_none()));
        for limit in applicable_limits.filter(|limit| limit.settings.key.is_empty()) {
            let rate = limit.settings.rate.per_second() / f64::from(route.cost);
            if let Some(capacity) = capacity.filter(|&capacity| rate > capacity) {
                let message = format!(
                    "limit {} allows {rate:.0}/s, and {} can take {capacity:.0}/s",
                    limit.name, upstream.name
                );
                findings.add_finding(
                    &LIMIT_ABOVE_CAPACITY,
                    get_limit_settings(&limit.name),
                    &limit.name,
                    message,
                );
            }
        }
        for dependency_name in settings.needs.iter() {
            let dependency = &config.dependency[dependency_name];
            let lacks_node = |zone: &&config::ResourceName| {
                !dependency.zones.is_empty() && !dependency.zones.contains_key(zone)
            };
            for zone in zones.iter().copied().filter(lacks_node) {
                let message = format!(
                    "zone {zone} serves route {name}, and has no node of {dependency_name}"
                );
                findings.add_finding(
                    &ZONE_LACKS_DEPENDENCY,
                    dependency,
                    format!("{dependency_name}/{zone}"),
                    message,
                );
            }
        }
    }
}

/// Whether `timeout` can expire before the last attempt starts. Default settings are exempt: with a
/// short timeout, they suit endpoints that refuse connections immediately.
fn retries_exceed_timeout(upstream: &config::UpstreamConfig, timeout: std::time::Duration) -> bool {
    let defaults = config::UpstreamConfig::default();
    let attempts = u32::from(upstream.retry.attempts.get());
    let is_customized =
        upstream.connect_timeout != defaults.connect_timeout || upstream.retry != defaults.retry;
    is_customized
        && attempts > 1
        && (upstream.connect_timeout.0 + upstream.retry.backoff.0) * (attempts - 1) >= timeout
}

/// Sums the configured `capacity` of the included endpoints, in requests per second. Returns `None`
/// if there is none, or if a DNS name makes the number of instances unknown.
fn sum_capacity(
    upstream: &config::UpstreamConfig,
    is_included: impl Fn(&config::EndpointConfig) -> bool,
) -> Option<f64> {
    let is_countable = upstream
        .endpoints
        .iter()
        .all(|endpoint| !matches!(endpoint.address.host_address, HostAddress::Dns(..)));
    let instance_capacity = upstream.capacity.filter(|_| is_countable)?.per_second();
    Some(
        instance_capacity
            * upstream.endpoints.iter().filter(|endpoint| is_included(endpoint)).count() as f64,
    )
}

/// Describes the shortfall, if the upstream could not handle the loss of its largest zone.
fn find_zone_shortfall(upstream: &config::UpstreamConfig) -> Option<String> {
    let mut zone_weights = BTreeMap::<_, u32>::new();
    for endpoint in upstream.endpoints.iter() {
        *zone_weights.entry(&endpoint.zone).or_default() += u32::from(endpoint.weight.get());
    }
    let (&largest_zone, &largest_weight) = zone_weights
        .iter()
        .max_by_key(|(_, weight)| **weight)
        .filter(|_| zone_weights.len() > 1)?;
    let zone = largest_zone.as_ref()?;
    let remaining_weight = zone_weights.values().sum::<u32>() - largest_weight;
    match upstream.peak.zip(sum_capacity(upstream, |endpoint| endpoint.zone != *largest_zone)) {
        Some((peak, remaining)) => (remaining < peak.per_second()).then(|| {
            format!("can take {remaining:.0}/s without zone {zone}, and its peak is {peak}")
        }),
        None => (remaining_weight < largest_weight)
            .then(|| format!("has more weight in zone {zone} than in all the others")),
    }
}
