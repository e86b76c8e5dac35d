//! Collects the gateway's measurements, and passes them to the diagnosis.

use std::collections::HashMap;
use std::time::Duration;

use seawall_policy::Time;
use seawall_policy::admission::Priority;
use seawall_policy::diagnosis::{
    CallerSample, DrainSample, EndpointSample, Finding, HostSample, Measurements, MemberSample,
    RouteSample, UpstreamSample,
};
use seawall_policy::refusal::Refusal;
use seawall_policy::usage::Usage;

use super::operator;
use crate::admin::{AdminState, top};
use crate::runtime_config::{RequestOutcome, RuntimeConfig};
use crate::upstream::Upstream;
use crate::util::clock;

/// No more callers than this can each have a large part of one measure.
const MAX_CALLER_COUNT: usize = 3;

/// A worker that has missed its ticks for this long is busy with one task.
const MAX_HEARTBEAT_AGE: Duration = Duration::from_secs(1);

/// The cumulative values at the previous sample.
pub(super) struct Sampler {
    sampled_at: Time,
    busy_times: Vec<Duration>,
}

impl Sampler {
    pub(super) fn new(admin: &AdminState) -> Self {
        Self { sampled_at: clock::now(), busy_times: admin.shared.list_busy_times() }
    }

    /// Takes a sample, and returns the findings.
    pub(super) fn diagnose(&mut self, admin: &AdminState) -> Vec<Finding> {
        let previous = std::mem::replace(self, Self::new(admin));
        let now = self.sampled_at;
        let elapsed = now - previous.sampled_at;
        let runtime_config = admin.shared.get_runtime_config();
        let busy_times = self.busy_times.iter().zip(previous.busy_times);
        let max_busy_time = busy_times.map(|(time, previous)| time.saturating_sub(previous)).max();
        let upstreams = runtime_config.upstreams.iter();
        let mut host = HostSample {
            // A worker updates its busy time only between tasks.
            busy_ratio: match admin.shared.get_max_heartbeat_age() > MAX_HEARTBEAT_AGE {
                true => 1.0,
                false => max_busy_time.unwrap_or_default().div_duration_f64(elapsed),
            },
            worker_count: runtime_config.worker_count,
            connection_count: admin.shared.iter_connection_counts().sum(),
            exhausted_resource: upstreams.clone().fold(None, |found, upstream| {
                upstream.state.exhausted_resource.lock().take().or(found)
            }),
            disk: *admin.diagnosis.disk.lock(),
            deny_step: operator::find_deny_step(admin),
            ..HostSample::default()
        };
        let routes = sample_routes(now, admin, &runtime_config, &mut host);
        let format_class = |class| {
            let found = runtime_config.find_class(class);
            found.map_or("the remaining requests".into(), |(_, text)| text)
        };
        let mut measurements = Measurements {
            elapsed,
            upstreams: upstreams.map(|upstream| sample_upstream(admin, upstream)).collect(),
            routes,
            callers: sample_callers(now, admin),
            host,
            fleet: sample_fleet(admin),
            format_class: &format_class,
        };
        add_route_states(now, admin, &mut measurements.upstreams, &runtime_config);
        let mut diagnoser = admin.diagnosis.diagnoser.lock();
        let findings = diagnoser.update(now, &measurements);
        for upstream in &runtime_config.upstreams {
            let is_traffic_bound = diagnoser.is_traffic_bound(&upstream.name);
            upstream.state.utilization.lock().set_traffic_bound(is_traffic_bound);
        }
        findings
    }
}

/// Also adds the counts that concern the whole gateway to `host`.
fn sample_routes<'a>(
    now: Time,
    admin: &AdminState,
    runtime_config: &'a RuntimeConfig,
    host: &mut HostSample,
) -> Vec<RouteSample<'a>> {
    let mut route_counts = admin.diagnosis.route_counts.lock();
    route_counts.retain_routes(runtime_config);
    let mut samples = Vec::new();
    for (name, stats) in runtime_config.iter_route_stats().filter(|(_, stats)| stats.has_requests())
    {
        let counts = route_counts.take_sample(now, name, stats);
        let count_refusals = |refusal| counts.get_count(RequestOutcome::Refused(refusal));
        host.request_count += counts.by_outcome.iter().map(|&(_, count)| count).sum::<u64>();
        host.denied_count += count_refusals(Refusal::Denied);
        host.refused_connection_count += count_refusals(Refusal::TooManyConnections);
        let Some(&index) = runtime_config.route_index_by_name.get(name) else { continue };
        let action = runtime_config.routes[index].as_proxy_action();
        let backends = action.into_iter().flat_map(|action| action.backends.iter_backends());
        samples.push(RouteSample {
            name,
            is_critical: action.is_some_and(|action| action.priority == Priority::Critical),
            upstream_names: backends.map(|backend| &*backend.upstream.name).collect(),
            outcome_counts: counts.by_outcome,
            client_timeout_count: counts.client_timeout_count,
        });
    }
    samples
}

fn sample_upstream<'a>(admin: &AdminState, upstream: &'a Upstream) -> UpstreamSample<'a> {
    let endpoints =
        upstream.state.balancer.list_statuses().into_iter().map(|status| EndpointSample {
            address: status.endpoint.name().into(),
            zone: status.zone,
            ejection_reason: status.ejection_reason,
            unanswered_since: status.unanswered_since,
        });
    let drained = upstream.list_drained_endpoints();
    UpstreamSample {
        name: &upstream.name,
        classes: upstream.state.admission.take_class_samples(),
        open_classes: Vec::new(),
        coalesced_count: 0,
        endpoints: endpoints.collect(),
        drain: drained.first().map(|first| DrainSample {
            endpoint_count: drained.len(),
            next_step: operator::build_undrain_step(admin, first),
        }),
        concurrency_limit: upstream.state.admission.get_status().limit,
        is_observe_only: upstream.is_observe_only(),
    }
}

/// Adds the requests that an upstream's routes keep from its admission controller.
fn add_route_states(
    now: Time,
    admin: &AdminState,
    samples: &mut [UpstreamSample<'_>],
    runtime_config: &RuntimeConfig,
) {
    let route_counts = admin.diagnosis.route_counts.lock();
    let coalesced_count = admin.shared.stores.cache.count_waiting_requests();
    let mut samples_by_name: HashMap<_, _> =
        samples.iter_mut().map(|sample| (sample.name, sample)).collect();
    for (route, action) in
        runtime_config.iter_proxy_routes().filter(|(route, _)| route.stats.has_requests())
    {
        for backend in action.backends.iter_backends() {
            let Some(sample) = samples_by_name.get_mut(&*backend.upstream.name) else { continue };
            if action.cache.is_some() {
                sample.coalesced_count = coalesced_count;
            }
            if let Some(breaker) = &backend.breaker
                && route_counts.has_recent_failure(now, &route.name)
            {
                sample
                    .open_classes
                    .extend(breaker.state.lock().iter_open_circuits().map(|(class, _)| class));
            }
        }
    }
}

/// An address precedes a key, because it can be denied.
fn sample_callers(now: Time, admin: &AdminState) -> Vec<CallerSample> {
    let summary = admin.shared.usage_history.lock().summarize_latest(now);
    let total = summary.total;
    let build_sample = |name, is_address, usage: Usage| CallerSample {
        name,
        is_address,
        request_count: usage.request_count,
        request_ratio: usage.request_count as f64 / total.request_count.max(1) as f64,
        service_time_ratio: usage.service_micros as f64 / total.service_micros.max(1) as f64,
    };
    let proxies = summary.list_untrusted_proxies();
    let addresses = summary.addresses.list_top(MAX_CALLER_COUNT).into_iter();
    let keys = summary.keys.list_top(MAX_CALLER_COUNT).into_iter();
    addresses
        .filter(|(address, _)| !proxies.contains(address))
        .map(|(address, usage)| build_sample(top::format_subscriber(address), true, usage))
        .chain(keys.map(|(hash, usage)| build_sample(top::format_key_hash(hash), false, usage)))
        .collect()
}

fn sample_fleet(admin: &AdminState) -> Option<Vec<MemberSample>> {
    let heartbeats = admin.traffic_history.fleet_heartbeats.lock();
    let members = heartbeats.iter().map(|heartbeat| MemberSample {
        name: heartbeat.name.clone(),
        sent_at_seconds: heartbeat.latest_sample.time,
        is_leaving: heartbeat.is_leaving,
    });
    // The list has this gateway's own heartbeat unless Redis is unavailable.
    (!heartbeats.is_empty()).then(|| members.collect())
}
