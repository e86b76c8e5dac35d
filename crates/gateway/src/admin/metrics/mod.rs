//! `/metrics`, in the Prometheus text exposition format. There is no registry: each scrape reads
//! the values from the components that own them.

mod dependencies;
mod process;
mod requests;

use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::sync::atomic::Ordering::Relaxed;

use aws_lc_rs::hmac;
use axum::extract::State;
use axum::response::IntoResponse;
use http::{HeaderMap, header};
use seawall_policy::admission::{Standing, Status};
use seawall_policy::utilization::Utilization;
use seawall_store::cache::CacheUsage;
use seawall_store::dedupe::IdempotencyStore;
use seawall_store::redis::Redis;
use seawall_store::spool::SpoolTotals;

use super::{AdminContext, AdminState, access_control};
use crate::runtime_config::RuntimeConfig;
use crate::stores::Stores;
use crate::util::clock;

pub(super) async fn get_metrics(
    State(admin): AdminContext,
    headers: HeaderMap,
) -> impl IntoResponse {
    // Rate limit keys identify clients, so a scraper without a token gets pseudonyms.
    let pseudonym_key = (!access_control::has_any_token(&headers, &admin.tokens))
        .then(|| hmac::Key::new(hmac::HMAC_SHA256, admin.tokens.admin.as_bytes()));
    let runtime_config = admin.shared.get_runtime_config();
    let stores = &admin.shared.stores;
    let mut encoder = MetricsEncoder::default();
    encoder.write_request_metrics(&runtime_config);
    encoder.write_admission_metrics(&runtime_config);
    encoder.write_capacity_metrics(&runtime_config);
    encoder.write_endpoint_metrics(&runtime_config);
    encoder.write_dependency_metrics(&runtime_config);
    encoder.write_route_metrics(&runtime_config);
    encoder.write_rate_limit_metrics(&runtime_config, stores, pseudonym_key.as_ref());
    encoder.write_cache_metrics(&runtime_config, stores);
    encoder.write_dedupe_metrics(&stores.dedupe);
    encoder.write_degradation_metrics(&admin);
    encoder.write_error_budget_metrics(&runtime_config);
    encoder.write_process_metrics(&admin);
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], encoder.output)
}

/// Uses an HMAC, because an unkeyed hash of an IPv4 address can be reversed by brute force.
fn derive_pseudonym(secret: &hmac::Key, key: &str) -> String {
    format!("hmac:{}", const_hex::encode(&hmac::sign(secret, key.as_bytes()).as_ref()[..6]))
}

/// A gauge family whose samples are each read from a `T`.
struct Gauge<T> {
    name: &'static str,
    help: &'static str,
    /// Returns `None` to omit the sample.
    get_value: fn(&T) -> Option<f64>,
}

const ADMISSION_GAUGES: [Gauge<Status>; 5] = [
    Gauge {
        name: "limit",
        help: "Concurrency limit of the congested request classes, or else the sum of the standby limits.",
        get_value: |status| Some(status.limit.map_or(f64::INFINITY, f64::from)),
    },
    Gauge {
        name: "in_flight",
        help: "Requests that hold an admission permit.",
        get_value: |status| Some(status.in_flight.into()),
    },
    Gauge {
        name: "queued",
        help: "Requests that are queued for an admission permit.",
        get_value: |status| Some(status.queued.into()),
    },
    Gauge {
        name: "latency_seconds",
        help: "Mean latency of recent responses.",
        get_value: |status| Some(status.latency?.as_secs_f64()),
    },
    Gauge {
        name: "base_latency_seconds",
        help: "Baseline latency, without queueing.",
        get_value: |status| Some(status.baseline_latency?.as_secs_f64()),
    },
];

const CAPACITY_GAUGES: [Gauge<Utilization>; 3] = [
    Gauge {
        name: "capacity_per_second",
        help: "Request rate that the active instances can sustain.",
        get_value: |utilization| Some(utilization.capacity),
    },
    Gauge {
        name: "capacity_used_ratio",
        help: "Demand, including refused requests, divided by capacity.",
        get_value: |utilization| Some(utilization.ratio),
    },
    Gauge {
        name: "instances_needed",
        help: "Instance count at which utilization would be 70%.",
        get_value: |utilization| Some(utilization.instances_needed.into()),
    },
];

const ENDPOINT_GAUGES: [Gauge<crate::upstream::EndpointStatus>; 3] = [
    Gauge {
        name: "endpoint_up",
        help: "Whether an endpoint receives regular traffic.",
        get_value: |status| Some(status.ejection_reason.is_none().into()),
    },
    Gauge {
        name: "endpoint_share",
        help: "Planned ratio of traffic for an endpoint.",
        get_value: |status| Some(status.traffic_ratio.into()),
    },
    Gauge {
        name: "endpoint_in_flight",
        help: "Requests in flight to an endpoint.",
        get_value: |status| Some(status.in_flight.into()),
    },
];

#[derive(Default)]
struct MetricsEncoder {
    output: String,
    /// The metric family of subsequent samples, without the `seawall_` prefix.
    family_name: &'static str,
}

impl MetricsEncoder {
    fn start_family(&mut self, name: &'static str, metric_type: &str, help: &str) {
        self.family_name = name;
        let _ = writeln!(self.output, "# HELP seawall_{name} {help}");
        let _ = writeln!(self.output, "# TYPE seawall_{name} {metric_type}");
    }

    fn write_sample(&mut self, labels: &[(&str, &str)], value: impl Display) {
        self.write_suffixed_sample("", labels, value);
    }

    fn write_suffixed_sample(
        &mut self,
        suffix: &str,
        labels: &[(&str, &str)],
        value: impl Display,
    ) {
        self.output.extend(["seawall_", self.family_name, suffix]);
        for (index, (label_name, label_value)) in labels.iter().enumerate() {
            self.output.extend([if index == 0 { "{" } else { "," }, label_name, "=\""]);
            for character in label_value.chars() {
                if matches!(character, '"' | '\\' | '\n') {
                    self.output.push('\\');
                }
                self.output.push(if character == '\n' { 'n' } else { character });
            }
            self.output.push('"');
        }
        let _ = writeln!(self.output, "{} {value}", if labels.is_empty() { "" } else { "}" });
    }

    fn write_admission_metrics(&mut self, runtime_config: &RuntimeConfig) {
        let upstreams = runtime_config
            .upstreams
            .iter()
            .map(|upstream| (("upstream", &*upstream.name), &upstream.state.admission));
        let bulkheads = runtime_config.iter_proxy_routes().filter_map(|(route, proxy_action)| {
            let controller = &proxy_action.bulkhead.as_ref()?.controller;
            Some((("route", &*route.name), controller))
        });
        let controllers: Vec<_> = upstreams
            .chain(bulkheads)
            .map(|(label, controller)| (label, controller, controller.get_status()))
            .collect();
        for Gauge { name, help, get_value } in ADMISSION_GAUGES {
            self.start_family(name, "gauge", help);
            for (label, _, status) in &controllers {
                match get_value(status) {
                    Some(f64::INFINITY) => self.write_sample(&[*label], "+Inf"),
                    Some(value) => self.write_sample(&[*label], value),
                    None => {}
                }
            }
        }
        let help = "Requests that were shed, by their caller's standing.";
        self.start_family("shed_total", "counter", help);
        for (label, controller, _) in &controllers {
            for standing in Standing::ALL {
                let labels = [*label, ("standing", standing.label())];
                self.write_sample(&labels, controller.get_shed_count(standing));
            }
        }
        let help = "Requests that were admitted only because of `observe`.";
        self.start_family("would_shed_total", "counter", help);
        for (label, controller, _) in &controllers {
            self.write_sample(&[*label], controller.would_shed_count.load(Relaxed));
        }
    }

    fn write_capacity_metrics(&mut self, runtime_config: &RuntimeConfig) {
        for Gauge { name, help, get_value } in CAPACITY_GAUGES {
            self.start_family(name, "gauge", help);
            for upstream in &runtime_config.upstreams {
                let utilization = upstream.state.utilization.lock().utilization();
                if let Some(value) = utilization.as_ref().and_then(get_value) {
                    self.write_sample(&[("upstream", &upstream.name)], value);
                }
            }
        }
    }

    fn write_endpoint_metrics(&mut self, runtime_config: &RuntimeConfig) {
        let statuses_by_upstream: Vec<_> = runtime_config
            .upstreams
            .iter()
            .map(|upstream| (&*upstream.name, upstream.state.balancer.list_statuses()))
            .collect();
        for Gauge { name, help, get_value } in ENDPOINT_GAUGES {
            self.start_family(name, "gauge", help);
            for (upstream, statuses) in &statuses_by_upstream {
                for status in statuses {
                    let Some(value) = get_value(status) else { continue };
                    self.write_sample(
                        &[("upstream", upstream), ("endpoint", status.endpoint.name())],
                        value,
                    );
                }
            }
        }
        self.start_family("retries_total", "counter", "Failed attempts, by retry decision.");
        for upstream in &runtime_config.upstreams {
            for (decision, count) in upstream.state.retry_decision_counts.lock().clone() {
                self.write_sample(&[("upstream", &upstream.name), ("decision", decision)], count);
            }
        }
    }

    fn write_route_metrics(&mut self, runtime_config: &RuntimeConfig) {
        let help = "Ratio of requests that a circuit breaker admits: 1 closed, 0 open.";
        self.start_family("breaker_share", "gauge", help);
        for (route, proxy_action) in runtime_config.iter_proxy_routes() {
            for backend in proxy_action.backends.iter_backends() {
                let Some(breaker) = &backend.breaker else { continue };
                let ratio = breaker.state.lock().get_state().get_admitted_ratio();
                self.write_sample(
                    &[("route", &route.name), ("upstream", &backend.upstream.name)],
                    ratio,
                );
            }
        }
        self.start_family(
            "canary_share",
            "gauge",
            "Ratio of callers on a canary: 0 after a rollback.",
        );
        for (route, proxy_action) in runtime_config.iter_proxy_routes() {
            if let Some(rollout) = &proxy_action.backends.rollout {
                let ratio = rollout.state.lock().canary.get_ratio(clock::now());
                self.write_sample(&[("route", &route.name)], ratio);
            }
        }
    }

    fn write_rate_limit_metrics(
        &mut self,
        runtime_config: &RuntimeConfig,
        stores: &Stores,
        pseudonym_key: Option<&hmac::Key>,
    ) {
        let iter_limiters =
            || runtime_config.rate_limits.iter().map(|limit| (limit, limit.get_limiter(stores)));
        self.start_family("rate_limit_requests_total", "counter", "Decisions of a rate limit.");
        for (limit, limiter) in iter_limiters() {
            let stats = limiter.get_stats();
            let refused_label = if limit.settings.shadow { "would_refuse" } else { "refused" };
            for (decision, count) in
                [("allowed", stats.allowed_count), (refused_label, stats.rejected_count)]
            {
                self.write_sample(&[("limit", &limit.name), ("decision", decision)], count);
            }
        }
        let help = "Ratio of requests refused in approximately the last minute.";
        self.start_family("rate_limit_refused_ratio", "gauge", help);
        for (limit, _) in iter_limiters() {
            self.write_sample(&[("limit", &limit.name)], limit.get_rejection_ratio());
        }
        self.start_family("rate_limit_keys", "gauge", "Keys that a rate limit holds in memory.");
        for (limit, limiter) in iter_limiters() {
            self.write_sample(&[("limit", &limit.name)], limiter.get_stats().key_count);
        }
        self.start_family(
            "rate_limit_top_refused",
            "gauge",
            "Refusal counts of the most refused keys.",
        );
        for (limit, limiter) in iter_limiters() {
            // Keys are truncated, so the map deduplicates them: label sets must be unique.
            for (key, count) in
                limiter.list_top_rejected_keys().into_iter().collect::<BTreeMap<_, _>>()
            {
                let key = match pseudonym_key {
                    Some(secret) => derive_pseudonym(secret, &key),
                    None => key,
                };
                self.write_sample(&[("limit", &limit.name), ("key", &key)], count);
            }
        }
        let redis_status = stores.redis.as_ref().map(Redis::get_status);
        self.start_family("redis_up", "gauge", "Whether Redis is available.");
        self.write_optional_sample(redis_status.as_ref().map(|status| u8::from(status.is_up)));
        self.start_family("redis_errors_total", "counter", "Failed Redis calls.");
        self.write_optional_sample(redis_status.as_ref().map(|status| status.error_count));
        self.start_family(
            "redis_fallbacks_total",
            "counter",
            "Rate limit decisions made without Redis.",
        );
        self.write_optional_sample(redis_status.as_ref().map(|status| status.fallback_count));
    }

    /// Writes a sample without labels, unless `value` is `None`.
    fn write_optional_sample(&mut self, value: Option<impl Display>) {
        if let Some(value) = value {
            self.write_sample(&[], value);
        }
    }

    fn write_cache_metrics(&mut self, runtime_config: &RuntimeConfig, stores: &Stores) {
        self.start_family("cache_requests_total", "counter", "Requests, by cache status.");
        for (route, proxy_action) in runtime_config.iter_proxy_routes() {
            if proxy_action.cache.is_none() {
                continue;
            }
            for (result, count) in route.stats.iter_cache_status_counts() {
                self.write_sample(&[("route", &route.name), ("result", result)], count);
            }
        }
        let CacheUsage { entry_count, used_bytes } = runtime_config.l1_cache.get_usage();
        self.start_family("cache_entries", "gauge", "Entries in the L1 cache.");
        self.write_sample(&[], entry_count);
        self.start_family(
            "cache_bytes",
            "gauge",
            "Bytes counted against the L1 cache's size limit.",
        );
        self.write_sample(&[], used_bytes);
        let help = "Coalesced requests that wait for another request's cache fill.";
        self.start_family("cache_waiting_requests", "gauge", help);
        self.write_sample(&[], stores.cache.count_waiting_requests());
        self.start_family("cache_redis_up", "gauge", "Whether the L2 cache's Redis is available.");
        if let Some(l2_cache) = &stores.cache.l2 {
            self.write_sample(&[], u8::from(l2_cache.is_up()));
        }
    }

    fn write_dedupe_metrics(&mut self, store: &IdempotencyStore) {
        let space = store.get_space();
        self.start_family("dedupe_bytes", "gauge", "Bytes in use in the idempotency store.");
        self.write_optional_sample(space.as_ref().map(|space| space.used));
        self.start_family("dedupe_max_bytes", "gauge", "Size limit of the idempotency store.");
        self.write_optional_sample(space.as_ref().map(|space| space.max));
        let help = "Responses not stored because of their caller's quota in the idempotency store.";
        self.start_family("dedupe_responses_dropped_total", "counter", help);
        self.write_sample(&[], store.get_dropped_response_count());
    }

    fn write_degradation_metrics(&mut self, admin: &AdminState) {
        let snapshot = admin.shared.get_snapshot();
        let spool = &admin.shared.stores.spool;
        self.start_family(
            "degraded_share",
            "gauge",
            "Ratio of callers for whom a route is degraded.",
        );
        for (route, _) in snapshot.runtime_config.iter_proxy_routes() {
            self.write_sample(&[("route", &route.name)], snapshot.get_degraded_ratio(route));
        }
        let waiting_count = spool.count_pending();
        let SpoolTotals { dead_letter_count, used_bytes } = spool.get_totals();
        self.start_family("deferred_writes", "gauge", "Deferred writes in the spool.");
        self.write_sample(&[("state", "waiting")], waiting_count);
        self.write_sample(&[("state", "set_aside")], dead_letter_count);
        self.start_family(
            "deferred_bytes",
            "gauge",
            "Bytes counted against the spool's size limit.",
        );
        self.write_sample(&[], used_bytes);
    }

    fn write_error_budget_metrics(&mut self, runtime_config: &RuntimeConfig) {
        let statuses: Vec<_> = runtime_config
            .iter_error_budgets()
            .map(|(route, budget)| (&*route.name, budget.get_status(clock::now())))
            .collect();
        self.start_family(
            "budget_left_ratio",
            "gauge",
            "Remaining ratio of a route's error budget.",
        );
        for (route, status) in &statuses {
            self.write_sample(&[("route", route)], status.remaining_ratio);
        }
        let help = "Error budget burn rate over the last hour: at 1 the budget lasts its window.";
        self.start_family("budget_burn_rate", "gauge", help);
        for (route, status) in &statuses {
            self.write_sample(&[("route", route)], status.burn_rate);
        }
    }
}
