//! Findings about a route whose requests fail, for any reason.

use std::time::Duration;

use super::failure_window::{FailureCounts, FailureThreshold, FailureWindow};
use super::text::format_ratio;
use super::{Cause, Finding, NextStep, RouteSample};
use crate::Time;
use crate::refusal::Refusal;
use crate::slo::RequestOutcome;

const MIN_UNSERVED_TIME: Duration = Duration::from_secs(2);
const CRITICAL_THRESHOLD: FailureThreshold =
    FailureThreshold { min_count: 2.0, min_ratio: 0.02, is_sensitive: true };
const NORMAL_THRESHOLD: FailureThreshold =
    FailureThreshold { min_count: 5.0, min_ratio: 0.02, is_sensitive: false };

#[derive(Default)]
pub(super) struct RouteHistory {
    window: FailureWindow,
    served_at: Time,
    /// The most frequent failure in the latest sample that had one.
    main_outcome: RequestOutcome,
}

/// Whether the server side failed the request. An operator's own override is not a failure.
pub fn is_failure(outcome: RequestOutcome) -> bool {
    match outcome {
        RequestOutcome::UpstreamError => true,
        RequestOutcome::Refused(Refusal::SwitchedOff | Refusal::UnderPressure) => false,
        RequestOutcome::Refused(refusal) => refusal.falls_back(),
        _ => false,
    }
}

impl RouteHistory {
    /// `is_explained` is whether the route's upstream has a finding of its own, and
    /// `has_long_polls` whether it has a class that clients always cancel.
    pub(super) fn diagnose(
        &mut self,
        now: Time,
        route: &RouteSample<'_>,
        is_explained: bool,
        has_long_polls: bool,
    ) -> Option<Finding> {
        let RouteSample { name, is_critical, .. } = *route;
        let mut counts = FailureCounts::default();
        let mut max_count = 0;
        // Long polls end with a disconnect too, so those count only while nothing is served.
        if route
            .outcome_counts
            .iter()
            .any(|&(outcome, count)| outcome == RequestOutcome::Served && count > 0)
        {
            self.served_at = now;
        }
        let client_timeouts = (is_critical
            || !has_long_polls && now - self.served_at >= MIN_UNSERVED_TIME)
            .then_some((RequestOutcome::Abandoned, route.client_timeout_count));
        let failures = route.outcome_counts.iter().filter(|(outcome, _)| {
            // A client can choose a short deadline. The upstream's own timeouts are counted by class.
            // An open breaker is a finding of its own.
            is_failure(*outcome)
                && (is_critical
                    || !matches!(
                        outcome,
                        RequestOutcome::Refused(Refusal::Timeout | Refusal::BreakerOpen)
                    ))
        });
        for (outcome, count) in failures.copied().chain(client_timeouts) {
            counts.add(FailureCounts { total: count as f64, failed: count as f64 });
            if count > max_count {
                max_count = count;
                self.main_outcome = outcome;
            }
        }
        for &(outcome, count) in &route.outcome_counts {
            if matches!(outcome, RequestOutcome::Served | RequestOutcome::Degraded) {
                counts.total += count as f64;
            }
        }
        let threshold = if is_critical { CRITICAL_THRESHOLD } else { NORMAL_THRESHOLD };
        let report = self.window.update(now, counts, threshold)?;
        if is_explained && !is_critical {
            return None;
        }
        let (cause, noun) = match is_critical {
            true => (Cause::CriticalRouteFailing, "the critical route"),
            false => (Cause::RouteFailing, "route"),
        };
        let ratio = format_ratio(report.current.get_ratio());
        let description = format!("{ratio} of the requests to {noun} {name} fail");
        let reason = match self.main_outcome {
            RequestOutcome::Refused(refusal) => format!("The reason is {}.", refusal.label()),
            RequestOutcome::Abandoned => "Their clients time out.".into(),
            _ => "The upstream responds with errors.".into(),
        };
        let next_step = NextStep::tail_log("Look at its requests", "route", name);
        let mut finding =
            Finding::new(cause, name, description, next_step).with_urgency(is_critical);
        finding.upstream_names = route.upstream_names.iter().map(|&name| name.into()).collect();
        Some(finding.with_evidence(format!("{} {reason}", report.describe())))
    }
}
