//! Advances the policies' timers, and converts their state changes to events.

use crate::util::events::Event;

use seawall_policy::admission::SheddingEvent;
use seawall_policy::{Time, balance, breaker, canary};

use crate::jobs;
use crate::runtime_config::RuntimeConfig;
use crate::upstream::AdmissionController;
use crate::util::clock;

/// Ticks every policy, and drains the events since the previous tick.
pub(crate) fn tick_policies(runtime_config: &RuntimeConfig) -> Vec<Event> {
    let now = clock::now();
    let mut events = Vec::new();
    for upstream in &runtime_config.upstreams {
        let name = &upstream.name;
        let state = &upstream.state;
        let is_observing = upstream.is_observe_only();
        events.extend(poll_shedding_event("upstream", name, &state.admission, is_observing, now));
        upstream.update_replica_lag();
        events.extend(upstream.update_utilization(now).map(|event| Event {
            is_warning: event.is_high,
            ..Event::info("upstream", name, event.label(), event.utilization)
        }));
        let mut balancer = state.balancer.lock();
        balancer.tick(now);
        events.extend(balancer.drain_events().map(|event| convert_balancer_event(name, &event)));
    }
    for dependency in &runtime_config.dependencies {
        events.extend(dependency.drain_events().into_iter().map(|event| Event {
            is_warning: event.is_fault(),
            ..Event::info("dependency", &dependency.name, event.label(), event)
        }));
    }
    for job in &runtime_config.jobs {
        events.extend(job.take_finished_runs().into_iter().map(|run| Event {
            is_warning: run.outcome != jobs::RunOutcome::Succeeded,
            ..Event::info("job", &job.name, run.outcome.label(), run)
        }));
    }
    for (route, proxy_action) in runtime_config.iter_proxy_routes() {
        if let Some(bulkhead) = &proxy_action.bulkhead {
            events.extend(poll_shedding_event(
                "route",
                &route.name,
                &bulkhead.controller,
                proxy_action.is_observe_only(),
                now,
            ));
        }
        for backend in proxy_action.backends.iter_backends() {
            let Some(breaker) = &backend.breaker else { continue };
            let breaker_events: Vec<_> = {
                let mut breaker = breaker.state.lock();
                breaker.remove_idle_circuits(now);
                breaker.drain_events().collect()
            };
            events.extend(breaker_events.into_iter().map(
                |breaker::Event { class, transition }| {
                    let subject = format!("{} to {}", route.name, backend.upstream.name);
                    let text =
                        format!("{transition} ({})", proxy_action.classifier.format_class(class));
                    Event {
                        is_warning: transition.is_opening(),
                        ..Event::info("breaker", &subject, transition.label(), text)
                    }
                },
            ));
        }
    }
    events
}

pub(crate) fn collect_canary_events(runtime_config: &RuntimeConfig) -> Vec<Event> {
    let mut events = Vec::new();
    for (route, proxy_action) in runtime_config.iter_proxy_routes() {
        if let Some(rollout) = &proxy_action.backends.rollout {
            events.extend(rollout.state.lock().canary.drain_events().map(|event| {
                let is_warning = !matches!(event, canary::CanaryEvent::Stepped { .. });
                Event { is_warning, ..Event::info("canary", &route.name, event.label(), event) }
            }));
        }
    }
    events
}

fn poll_shedding_event(
    kind: &'static str,
    name: &str,
    controller: &AdmissionController,
    is_observing: bool,
    now: Time,
) -> Option<Event> {
    let suffix = if is_observing { " (observed only: nothing is refused)" } else { "" };
    Some(match controller.tick(now)? {
        SheddingEvent::Started { reason, status } => {
            let mut text =
                format!("shedding started{suffix}: {reason}; {} in flight", status.in_flight);
            text.extend(status.limit.map(|limit| format!(", limit {limit}")));
            text.extend(status.latency.map(|latency| format!(", latency {latency:.1?}")));
            text.extend(
                status.baseline_latency.map(|base| format!(" against {base:.1?} without a queue")),
            );
            Event::warning(kind, name, "shedding_started", text)
        }
        SheddingEvent::Ended { rejected_count, duration } => {
            let text = format!(
                "shedding ended{suffix}: the load fits again, after {rejected_count} rejections in {:.1} s",
                duration.as_secs_f64()
            );
            Event::info(kind, name, "shedding_ended", text)
        }
    })
}

fn convert_balancer_event(
    upstream: &str,
    event: &balance::BalancerEvent<crate::upstream::Endpoint>,
) -> Event {
    let text = match event.endpoint() {
        Some(endpoint) => format!("{} {event}", endpoint.name()),
        None => event.to_string(),
    };
    let is_warning = match event {
        balance::BalancerEvent::Ejected(..) => true,
        balance::BalancerEvent::ModeChanged(mode) => *mode != balance::RoutingMode::Normal,
        _ => false,
    };
    Event { is_warning, ..Event::info("upstream", upstream, event.label(), text) }
}
