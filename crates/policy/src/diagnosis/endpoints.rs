//! Findings about the ejected and the drained endpoints of an upstream.

use std::collections::BTreeSet;
use std::time::Duration;

use super::load::LoadCause;
use super::{Cause, EndpointSample, Finding, NextStep, UpstreamSample};
use crate::Time;

/// For this long, an ejection is the most likely cause of an upstream's other findings.
const RECENT_EJECTION: Duration = Duration::from_secs(15);
/// The loss of one in this many endpoints explains a lack of capacity.
const SIGNIFICANT_DIVISOR: usize = 4;

#[derive(Default)]
pub(super) struct EndpointHistory {
    /// Since when any endpoint has been ejected.
    ejected_since: Option<Time>,
}

impl EndpointHistory {
    /// Adds to the upstream's other `findings`, and removes those that an outage makes pointless.
    pub(super) fn diagnose(
        &mut self,
        now: Time,
        upstream: &UpstreamSample<'_>,
        load_cause: Option<LoadCause>,
        findings: &mut Vec<Finding>,
    ) {
        let UpstreamSample { name, endpoints, .. } = upstream;
        let is_slowdown = load_cause == Some(LoadCause::Slowdown);
        if let Some(drain) = &upstream.drain {
            let total_count = endpoints.len() + drain.endpoint_count;
            if is_slowdown && drain.endpoint_count * SIGNIFICANT_DIVISOR >= total_count {
                let description = format!(
                    "{name} cannot take its traffic with {} of {total_count} endpoints drained",
                    drain.endpoint_count
                );
                let next_step = drain.next_step.clone();
                replace_slowdown(
                    findings,
                    Finding::new(Cause::DrainOverload, name, description, next_step),
                );
            }
        }

        let ejected: Vec<_> =
            endpoints.iter().filter(|endpoint| endpoint.ejection_reason.is_some()).collect();
        let Some(first) = ejected.first() else {
            self.ejected_since = None;
            return;
        };
        let is_recent = now - *self.ejected_since.get_or_insert(now) < RECENT_EJECTION;
        let reason = first.ejection_reason.map(|reason| reason.to_string()).unwrap_or_default();
        let evidence = format!("{}: {reason}.", first.address);
        let counts = format!("{name} has {} of {} endpoints out", ejected.len(), endpoints.len());
        let next_step = NextStep::list_events("Restart or replace them");
        if ejected.len() == endpoints.len() {
            findings.retain(|finding| finding.cause == Cause::UpstreamUnresponsive);
            let finding = Finding::new(Cause::UpstreamDown, name, counts, next_step)
                .with_urgency(true)
                .with_evidence(evidence)
                .with_mitigation("No endpoint is left, so Seawall keeps trying all of them.");
            findings.push(finding);
            return;
        }
        if findings.iter().any(|finding| finding.cause == Cause::UpstreamUnresponsive) {
            let finding = Finding::new(Cause::EndpointsEjected, name, counts, next_step);
            return findings.push(finding.with_evidence(evidence));
        }
        let lacks_capacity = is_slowdown && ejected.len() * SIGNIFICANT_DIVISOR >= endpoints.len();
        let is_cause = lacks_capacity || is_recent && (load_cause.is_none() || is_slowdown);
        let cause = if is_cause { Cause::EndpointsLost } else { Cause::EndpointsEjected };
        let description = match find_failed_zone(endpoints) {
            Some(zone) => format!("zone {zone} is down: {counts}"),
            None => counts,
        };
        let finding = Finding::new(cause, name, description, next_step).with_evidence(evidence);
        findings.push(finding.with_mitigation(match lacks_capacity {
            true => "The others cannot keep up, so Seawall serves critical routes first.",
            false => "The others take the traffic, and Seawall restores these once they respond.",
        }));
    }
}

/// Gives `finding` the evidence and the mitigation of the slowdown that it explains.
fn replace_slowdown(findings: &mut [Finding], finding: Finding) {
    let is_slowdown =
        |other: &&mut Finding| matches!(other.cause, Cause::UpstreamSlow | Cause::ClassSlow);
    if let Some(slowdown) = findings.iter_mut().find(is_slowdown) {
        *slowdown = finding
            .with_urgency(true)
            .with_evidence(&slowdown.evidence)
            .with_mitigation(&slowdown.mitigation);
    }
}

/// Returns a zone whose endpoints are all ejected.
fn find_failed_zone(endpoints: &[EndpointSample]) -> Option<&str> {
    let in_rotation = endpoints.iter().filter(|endpoint| endpoint.ejection_reason.is_none());
    let healthy_zones: BTreeSet<_> = in_rotation.map(|endpoint| endpoint.zone.as_deref()).collect();
    let mut zones = endpoints.iter().filter_map(|endpoint| endpoint.zone.as_deref());
    zones.find(|&zone| !healthy_zones.contains(&Some(zone)))
}
