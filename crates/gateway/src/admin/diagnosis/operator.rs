//! The findings that an operator's overrides or setup cause. They raise no alert.

use seawall_api::DrainedEndpoint;
use seawall_policy::Time;
use seawall_policy::diagnosis::{Cause, Finding, NextStep};

use crate::admin::{AdminState, health};
use crate::config::{ActionKind, Ratio};
use crate::state::overrides::Override;
use crate::util::clock;

/// Smaller degraded ratios would be displayed as 0%.
const MIN_DEGRADED_RATIO: f64 = 0.005;

/// The override that contains an action. It may be a plan.
struct Origin {
    next_step: NextStep,
    entry: Override,
}

fn find_origin(admin: &AdminState, matches: impl Fn(ActionKind, &str) -> bool) -> Option<Origin> {
    let overrides = admin.override_manager.get_active_overrides().into_iter();
    let (key, entry) = overrides
        .filter(|(_, entry)| {
            entry.parts.iter().any(|part| matches(part.action.action, &part.action.target))
        })
        .max_by_key(|(_, entry)| entry.created_at)?;
    let (action, target) = key.split_once(' ')?;
    Some(Origin { next_step: NextStep::unset_override(action, target), entry })
}

fn find_drain_origin(admin: &AdminState, endpoint: &DrainedEndpoint) -> Option<Origin> {
    let action = &endpoint.unset_action;
    find_origin(admin, |kind, target| kind.to_string() == action.kind && target == action.target)
}

pub(super) fn find_deny_step(admin: &AdminState) -> Option<NextStep> {
    Some(find_origin(admin, |kind, _| kind == ActionKind::Deny)?.next_step)
}

pub(super) fn build_undrain_step(admin: &AdminState, endpoint: &DrainedEndpoint) -> NextStep {
    let action = &endpoint.unset_action;
    find_drain_origin(admin, endpoint).map_or_else(
        || NextStep::unset_override(&action.kind, &action.target),
        |origin| origin.next_step,
    )
}

impl Origin {
    fn build_finding(
        self,
        cause: Cause,
        subject: &str,
        description: String,
    ) -> (Finding, Option<Time>) {
        let Override { author, reason, created_at, .. } = self.entry;
        let evidence = format!("Set by {author}: {reason}");
        let finding = Finding::new(cause, subject, description, self.next_step)
            .with_evidence(format!("{}.", evidence.trim_end_matches([':', ' ', '.'])));
        let wall_time = Time::from_nanos(created_at.as_nanosecond().try_into().unwrap_or(0));
        (finding, Some(clock::from_wall(wall_time)))
    }
}

/// Returns each finding with the time of the override that causes it, if one does.
pub(super) fn list_findings(admin: &AdminState) -> Vec<(Finding, Option<Time>)> {
    let snapshot = admin.shared.get_snapshot();
    let runtime_config = &snapshot.runtime_config;
    let mut findings = Vec::new();
    for (route, proxy_action) in runtime_config.iter_proxy_routes() {
        let name = &*route.name;
        let degraded_ratio = snapshot.get_degraded_ratio(route);
        if degraded_ratio < MIN_DEGRADED_RATIO {
            continue;
        }
        let rounded_ratio = Ratio((degraded_ratio * 100.0).round() / 100.0);
        let description = format!("{name} is off for {rounded_ratio} of callers");
        let origin =
            find_origin(admin, |kind, target| kind == ActionKind::Degrade && target == name);
        let (finding, created_at) = match origin {
            Some(origin) => origin.build_finding(Cause::RouteDegraded, name, description),
            None => {
                let next_step =
                    NextStep::list_events("Relieve the resource that is under pressure");
                let finding = Finding::new(Cause::RouteDegraded, name, description, next_step);
                (finding.with_evidence("A signal in `[pressure]` is above its threshold."), None)
            }
        };
        let mitigation = match proxy_action.fallbacks.is_empty() {
            true => "They get 503.",
            false => "Its fallbacks respond.",
        };
        findings.push((finding.with_mitigation(mitigation), created_at));
    }
    for upstream in &runtime_config.upstreams {
        let drained = upstream.list_drained_endpoints();
        if let Some(origin) = drained.first().and_then(|first| find_drain_origin(admin, first)) {
            let total_count = drained.len() + upstream.state.balancer.list_statuses().len();
            let name = &upstream.name;
            let description =
                format!("{name} has {} of {total_count} endpoints drained", drained.len());
            findings.push(origin.build_finding(Cause::EndpointsDrained, name, description));
        }
    }
    let usage = admin.shared.usage_history.lock().summarize_window(clock::now());
    let proxies = crate::admin::top::list_untrusted_proxies(&usage, runtime_config);
    if !proxies.is_empty() {
        let description = format!(
            "most requests are forwarded by {}, so their clients count as one caller",
            proxies.join(", ")
        );
        let advice = "If that is your load balancer, add it to `trusted_proxies`";
        let next_step = NextStep::new(advice, &["ctl", "reload"]);
        findings
            .push((Finding::new(Cause::UntrustedProxy, "gateway", description, next_step), None));
    }
    if let Some(reason) = health::get_unready_reason(admin) {
        let description = format!("this gateway is not ready: {reason}");
        let finding =
            Finding::new(Cause::NotReady, "gateway", description, NextStep::list_events("See why"))
                .with_mitigation("It tells balancers to send traffic elsewhere.");
        findings.push((finding, None));
    }
    findings
}
