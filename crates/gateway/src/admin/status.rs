//! The `/api/status` document.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use seawall_api::{
    DeferredCounts, EndpointStatus, ErrorBudgetStatus, OverrideAction, OverrideStatus,
    PrivateHeader, RateLimitStatus, RejectedKey, RouteStatus, Status, UpstreamStatus,
};

use super::{AdminContext, AdminState, health, top};
use crate::runtime_config::{ProxyAction, Route};
use crate::state::shared_state::ConfigSnapshot;
use crate::upstream::Upstream;
use crate::util::clock;

pub(super) async fn get_status(State(admin): AdminContext) -> Json<Status> {
    Json(build_status(&admin))
}

pub(super) fn build_status(admin: &AdminState) -> Status {
    let snapshot = admin.shared.get_snapshot();
    let stores = &admin.shared.stores;
    let runtime_config = &snapshot.runtime_config;
    let hot_keys = stores.cache.list_hot_keys();
    let overrides =
        admin.override_manager.get_active_overrides().into_iter().map(|(key, entry)| {
            OverrideStatus {
                unset_action: key
                    .split_once(' ')
                    .map(|(kind, target)| OverrideAction::new(kind, target)),
                description: entry.description,
                author: entry.author,
                reason: entry.reason,
                created_at: entry.created_at,
                expires_at: entry.expires_at,
            }
        });
    let rate_limits = runtime_config.rate_limits.iter().map(|limit| {
        let top_rejected_keys = limit
            .get_limiter(stores)
            .list_top_rejected_keys()
            .into_iter()
            .map(|(key, rejection_count)| RejectedKey { key, rejection_count })
            .collect();
        RateLimitStatus {
            name: limit.name.clone(),
            rejection_ratio: limit.get_rejection_ratio(),
            top_rejected_keys,
        }
    });
    let routes = runtime_config.routes.iter().map(|route| describe_route(admin, route, &snapshot));
    let upstreams = runtime_config.upstreams.iter().map(|upstream| describe_upstream(upstream));
    let private_headers = runtime_config.iter_proxy_routes().flat_map(list_private_headers);
    let top = top::build_top_usage(admin);
    Status {
        version: env!("CARGO_PKG_VERSION").into(),
        pid: std::process::id(),
        is_ready: health::get_unready_reason(admin).is_none(),
        connection_count: admin.shared.iter_connection_counts().sum(),
        is_redis_up: stores.redis.as_ref().map(|redis| redis.get_status().is_up),
        is_cache_redis_up: stores.cache.l2.as_ref().map(|cache| cache.is_up()),
        overrides: overrides.collect(),
        routes: routes.collect(),
        upstreams: upstreams.collect(),
        dependencies: health::collect_dependency_statuses(runtime_config),
        findings: admin.list_findings(),
        summary: admin.summarize_health(),
        drill_status: admin.fault_injector.get_status(),
        alerts: admin.alerts.list_firing(),
        rate_limits: rate_limits.collect(),
        private_headers: private_headers.collect(),
        hot_keys,
        deferred: count_deferred_writes(admin),
        top,
        certificates: runtime_config.list_certificates(),
    }
}

pub(super) fn count_deferred_writes(admin: &AdminState) -> DeferredCounts {
    let spool = &admin.shared.stores.spool;
    let dead_letter_count = spool.get_totals().dead_letter_count;
    DeferredCounts { pending_count: spool.count_pending(), dead_letter_count }
}

/// The unrecognized request headers that made a route's responses uncacheable.
fn list_private_headers(
    (route, proxy_action): (&Route, &ProxyAction),
) -> impl Iterator<Item = PrivateHeader> {
    let counts =
        proxy_action.cache.iter().flat_map(|policy| policy.private_headers.lock().list_counts());
    counts.map(|(name, count)| PrivateHeader {
        route: route.name.to_string(),
        header: name,
        response_count: count,
    })
}

fn describe_route(admin: &AdminState, route: &Route, snapshot: &ConfigSnapshot) -> RouteStatus {
    let mut outcomes = BTreeMap::new();
    if route.stats.has_requests() {
        for (outcome, count) in route.stats.iter_outcome_counts().filter(|&(_, count)| count > 0) {
            outcomes.insert(outcome.label().into(), count);
        }
    }
    let recent_outcomes =
        admin.diagnosis.count_recent_outcomes(&route.name, &route.stats).into_iter();
    let proxy_action = route.as_proxy_action();
    let backends = proxy_action
        .into_iter()
        .flat_map(|action| action.backends.iter_backends().map(move |backend| (action, backend)));
    let open_breaker_classes: BTreeMap<_, _> = backends
        .map(|(action, backend)| {
            (backend.upstream.name.clone(), action.list_open_classes(backend, |_, _| true))
        })
        .filter(|(_, classes)| !classes.is_empty())
        .collect();
    let rollout = proxy_action.and_then(|action| action.backends.rollout.as_ref());
    let budget = route.error_budget.as_ref().map(|budget| {
        let status = budget.get_status(clock::now());
        ErrorBudgetStatus { remaining_ratio: status.remaining_ratio, burn_rate: status.burn_rate }
    });
    RouteStatus {
        name: route.name.to_string(),
        priority: proxy_action.map(|action| action.priority.label().into()),
        outcome_counts: outcomes,
        recent_outcome_counts: recent_outcomes
            .map(|(outcome, count)| (outcome.label().into(), count))
            .collect(),
        degraded_ratio: snapshot.get_degraded_ratio(route),
        open_breakers: open_breaker_classes.keys().cloned().collect(),
        open_breaker_classes,
        error_budget: budget,
        canary_ratio: rollout.map(|rollout| rollout.state.lock().canary.get_ratio(clock::now())),
    }
}

fn describe_upstream(upstream: &Upstream) -> UpstreamStatus {
    let to_millis =
        |latency: Option<Duration>| latency.map(|latency| latency.as_micros() as f64 / 1000.0);
    let admission = upstream.state.admission.get_status();
    let endpoints =
        upstream.state.balancer.list_statuses().into_iter().map(|status| EndpointStatus {
            address: status.endpoint.name().into(),
            zone: status.zone,
            ejection_reason: status.ejection_reason.map(|reason| reason.label().into()),
            traffic_ratio: status.traffic_ratio.into(),
            in_flight: status.in_flight,
            latency_ms: to_millis(status.latency),
        });
    let utilization = upstream.state.utilization.lock().utilization();
    UpstreamStatus {
        name: upstream.name.clone(),
        concurrency_limit: admission.limit,
        in_flight: admission.in_flight,
        queued: admission.queued,
        latency_ms: to_millis(admission.latency),
        baseline_latency_ms: to_millis(admission.baseline_latency),
        utilization: utilization.map(|utilization| utilization.ratio),
        is_observe_only: upstream.is_observe_only(),
        endpoints: endpoints.collect(),
        drained_endpoints: upstream.list_drained_endpoints(),
    }
}
