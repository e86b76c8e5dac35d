//! The findings that report the state of a policy, such as an open breaker or a failed probe.

use std::time::Duration;

use seawall_api::{DependencyStatus, NodeRole};
use seawall_policy::Time;
use seawall_policy::alert::{MAX_REJECTED_RATIO, is_rpo_at_risk};
use seawall_policy::diagnosis::{Cause, Diagnoser, Finding, NextStep};

use crate::admin::AdminState;
use crate::config::ConfigDuration;
use crate::runtime_config::{ErrorBudget, ProxyAction, Route, RuntimeConfig};
use crate::stores::Stores;

/// The maximum number of request classes that a finding names.
const MAX_LISTED_CLASSES: usize = 3;

/// A certificate that expires within this time is urgent.
const URGENT_EXPIRY_MARGIN: Duration = Duration::from_hours(48);

#[derive(Default)]
struct Conditions {
    findings: Vec<Finding>,
}

pub(super) fn evaluate_conditions(now: Time, admin: &AdminState) -> Vec<Finding> {
    let runtime_config = admin.shared.get_runtime_config();
    let mut conditions = Conditions::default();
    for (route, budget) in runtime_config.iter_error_budgets() {
        conditions.check_slo(now, route, budget);
    }
    for (route, proxy_action) in runtime_config.iter_proxy_routes() {
        if admin.diagnosis.route_counts.lock().has_recent_failure(now, &route.name) {
            conditions.check_breakers(&route.name, proxy_action, &admin.diagnosis.diagnoser.lock());
        }
        conditions.check_canary(&route.name, proxy_action);
    }
    for dependency in &runtime_config.dependencies {
        conditions.check_dependency(&dependency.name, &dependency.get_status());
    }
    conditions.check_limits(&runtime_config);
    conditions.check_stores(&runtime_config, &admin.shared.stores);
    conditions.check_certificates(&runtime_config);
    if let Some(error) = &*admin.diagnosis.reload_error.lock() {
        let next_step = NextStep::new("Correct the config, and reload it", &["ctl", "reload"]);
        conditions
            .add(Cause::ReloadRejected, "config", "the last reload was rejected".into(), next_step)
            .explain(
                error.lines().next().unwrap_or_default(),
                "Seawall keeps the previous config.",
            );
    }
    conditions.findings
}

/// A finding that has just been added.
struct Entry<'a>(&'a mut Finding);

impl Entry<'_> {
    fn set_urgent(self, is_urgent: bool) -> Self {
        self.0.is_urgent = is_urgent;
        self
    }

    fn set_dependency(self, name: &str) -> Self {
        self.0.dependency_name = Some(name.into());
        self
    }

    fn explain(self, evidence: &str, mitigation: &str) {
        let evidence = evidence.trim_end_matches('.');
        self.0.evidence = if evidence.is_empty() { String::new() } else { format!("{evidence}.") };
        self.0.mitigation = mitigation.into();
    }
}

impl Conditions {
    fn add(
        &mut self,
        cause: Cause,
        subject: &str,
        description: String,
        next_step: NextStep,
    ) -> Entry<'_> {
        Entry(self.findings.push_mut(Finding::new(cause, subject, description, next_step)))
    }

    fn check_limits(&mut self, runtime_config: &RuntimeConfig) {
        for upstream in &runtime_config.upstreams {
            let name = &upstream.name;
            if let Some(utilization) = upstream.state.utilization.lock().get_high_utilization() {
                let next_step = NextStep::new("Add instances", &["ctl", "top"]);
                self.add(Cause::CapacityHigh, name, format!("{name} is {utilization}"), next_step)
                    .explain("", "Seawall sheds only what the service cannot take.");
            }
        }
        for limit in &runtime_config.rate_limits {
            let ratio = limit.get_rejection_ratio();
            if !limit.settings.shadow && ratio > MAX_REJECTED_RATIO {
                let text =
                    format!("limit {} refuses {:.1}% of requests", limit.name, 100.0 * ratio);
                let next_step = NextStep::tail_log("Check who is limited", "status", "429");
                self.add(Cause::LimitRejecting, &limit.name, text, next_step)
                    .explain("", "Callers over it get 429.");
            }
        }
    }

    fn check_stores(&mut self, runtime_config: &RuntimeConfig, stores: &Stores) {
        let check_redis = || NextStep::list_events("Check Redis");
        if stores.redis.as_ref().is_some_and(|redis| !redis.get_status().is_up) {
            let text = "Redis does not respond or refuses writes, so this gateway decides alone";
            self.add(Cause::RedisDown, "redis", text.into(), check_redis())
                .explain("", "It keeps to its share of each limit, and refuses keyed writes.");
        }
        if runtime_config.config.cache.redis.is_some()
            && stores.cache.l2.as_ref().is_some_and(|cache| !cache.is_up())
        {
            let text = "the Redis at `cache.redis` does not respond or refuses writes";
            self.add(Cause::CacheRedisDown, "cache", text.into(), check_redis())
                .explain("", "Each gateway serves from its own L1 cache.");
        }
        let dead_letter_count = stores.spool.get_totals().dead_letter_count;
        if dead_letter_count > 0 {
            let text = format!("{dead_letter_count} deferred writes wait for a person");
            let next_step = NextStep::new("Retry or drop them", &["ctl", "deferred"]);
            self.add(Cause::WritesDeadLettered, "spool", text, next_step);
        }
    }

    fn check_certificates(&mut self, runtime_config: &RuntimeConfig) {
        for certificate in runtime_config.list_certificates() {
            let name = &certificate.name;
            let urgent_from = jiff::Timestamp::now() + URGENT_EXPIRY_MARGIN;
            let is_urgent = certificate.expires_at.is_none_or(|time| time < urgent_from);
            if certificate.is_expiring {
                let next_step = NextStep::new("Renew it, and check the new one", &["check"]);
                self.add(
                    Cause::CertificateExpiring,
                    name,
                    certificate.describe_expiry(),
                    next_step,
                )
                .set_urgent(is_urgent)
                .explain("", "Seawall loads a changed file by itself.");
            }
            if let Some(problem) = &certificate.problem {
                let next_step = NextStep::new("Correct the cause", &["check"]);
                self.add(Cause::CertificateNotRenewed, name, problem.clone(), next_step)
                    .set_urgent(is_urgent)
                    .explain("", "Seawall keeps the certificate that it has, if any.");
            }
        }
    }

    fn check_slo(&mut self, now: Time, route: &Route, budget: &ErrorBudget) {
        let name = &*route.name;
        let status = budget.get_status(now);
        let tail_route = || NextStep::tail_log("Look at its requests", "route", name);
        if status.is_fast_burn || status.is_slow_burn {
            let burn_rate = status.burn_rate;
            let remaining_percent = 100.0 * status.remaining_ratio.max(0.0);
            let text = format!(
                "{name} burns its budget at {burn_rate:.0} times the allowed rate, \
                 with {remaining_percent:.0}% left"
            );
            let cause = if status.is_fast_burn { Cause::FastBurn } else { Cause::SlowBurn };
            self.add(cause, name, text, tail_route()).set_urgent(status.is_fast_burn);
        }
        if let Some(rto) = budget.settings.rto.filter(|rto| status.outage_duration > rto.0) {
            let text = format!("{name} has been down for more than {rto}");
            self.add(Cause::RtoMissed, name, text, tail_route()).set_urgent(true);
        }
        let Some(ConfigDuration(rpo)) = budget.settings.rpo else { return };
        let Some(proxy_action) = route.as_proxy_action() else { return };
        for dependency in &proxy_action.required_dependencies {
            let dependency_status = dependency.get_status();
            let lags = dependency_status
                .nodes
                .iter()
                .filter(|node| node.replicating == Some(true))
                .filter_map(|node| node.lag_seconds);
            let is_synchronous = dependency_status.is_synchronous == Some(true);
            if dependency_status.primary.is_some() && is_rpo_at_risk(rpo, is_synchronous, lags) {
                let text = format!(
                    "a failover of {} could lose more than {} of {name}'s writes",
                    dependency.name,
                    ConfigDuration(rpo)
                );
                let subject = format!("{name} on {}", dependency.name);
                self.add(
                    Cause::RpoAtRisk,
                    &subject,
                    text,
                    NextStep::list_events("Check its replication"),
                );
            }
        }
    }

    fn check_breakers(&mut self, name: &str, proxy_action: &ProxyAction, diagnoser: &Diagnoser) {
        for backend in proxy_action.backends.iter_backends() {
            let classes = proxy_action.list_open_classes(backend, |class, state| {
                diagnoser.is_circuit_impaired(&backend.upstream.name, class, state)
            });
            let Some(first_class) = classes.first() else { continue };
            let subject = format!("{name} to {}", backend.upstream.name);
            let listed_count = classes.len().min(MAX_LISTED_CLASSES);
            let listed_classes = classes[..listed_count].join(", ");
            let mut text = format!("the breaker from {subject} is open for {listed_classes}");
            if classes.len() > listed_count {
                text += &format!(" and {} more", classes.len() - listed_count);
            }
            let next_step = NextStep::tail_log("Look at those requests", "class", first_class);
            self.add(Cause::BreakerOpen, &subject, text, next_step)
                .set_urgent(true)
                .explain("", "Seawall rejects them at once, and restores the traffic in steps.");
        }
    }

    fn check_canary(&mut self, name: &str, proxy_action: &ProxyAction) {
        let rollout = proxy_action.backends.rollout.as_ref();
        if rollout.is_some_and(|rollout| rollout.state.lock().canary.is_rolled_back()) {
            let text = format!("the canary of {name} was rolled back");
            let next_step = NextStep::list_events("See why, and change its `release` to try again");
            self.add(Cause::CanaryRolledBack, name, text, next_step)
                .explain("", "All callers are on the old version.");
        }
    }

    fn check_dependency(&mut self, name: &str, status: &DependencyStatus) {
        let check_nodes = || NextStep::list_events(format_args!("Check {name}"));
        if !status.up {
            let error = status
                .nodes
                .iter()
                .find_map(|node| Some(format!("{}: {}", node.address, node.error.as_ref()?)));
            return self
                .add(Cause::DependencyDown, name, format!("{name} is down"), check_nodes())
                .set_urgent(true)
                .explain(&error.unwrap_or_default(), "Routes that need it use their fallbacks.");
        }
        if status.is_split_brain {
            let text = format!("two nodes of {name} claim to be the primary");
            self.add(Cause::SplitBrain, name, text, NextStep::list_events("Demote one of them"))
                .set_urgent(true)
                .explain("", "Seawall never sends writes to both.");
        }
        for node in &status.nodes {
            let subject = format!("{} of {name}", node.address);
            let mitigation = "Seawall uses the other nodes.";
            if !node.up {
                self.add(Cause::NodeDown, &subject, format!("{subject} is down"), check_nodes())
                    .set_dependency(name)
                    .explain(node.error.as_deref().unwrap_or_default(), mitigation);
            } else if node.role == Some(NodeRole::Replica) && !node.fresh {
                let text = format!("{subject} is behind, and gets no reads");
                let lag = node.lag_seconds.map(|seconds| format!("Its lag is {seconds:.1} s"));
                self.add(Cause::ReplicaLagging, &subject, text, check_nodes())
                    .explain(&lag.unwrap_or_default(), mitigation);
            }
        }
    }
}
