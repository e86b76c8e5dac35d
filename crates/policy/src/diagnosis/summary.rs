//! The first line of the status when there is no finding. Health needs evidence, as a problem does.

use std::time::Duration;

use super::routes::is_failure;
use super::text::format_count;
use super::{Diagnoser, RouteSample};
use crate::Time;
use crate::slo::RequestOutcome;

const EVIDENCE_VALIDITY: Duration = Duration::from_mins(1);

/// Whether there is evidence that requests succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// Requests have succeeded recently.
    Healthy,
    /// There are no requests.
    Idle,
    /// There are requests, and none of the latest has succeeded.
    Unconfirmed,
}

/// The state of a gateway that has no findings, as text for operators.
#[derive(Clone, Debug)]
pub struct Summary {
    /// The state.
    pub health: Health,
    /// The state, as a sentence without its period.
    pub description: &'static str,
    /// The measurements.
    pub evidence: String,
}

/// The requests of the last minute.
#[derive(Clone, Copy, Default)]
pub struct RecentRequests {
    /// The number that have ended.
    pub ended_count: u64,
    /// The number of those that were served.
    pub served_count: u64,
    /// The number that are queued or in flight now.
    pub pending_count: u64,
}

impl Diagnoser {
    pub(super) fn record_outcomes(&mut self, routes: &[RouteSample<'_>]) {
        let has_outcome = |predicate: fn(RequestOutcome) -> bool| {
            let mut counts = routes.iter().flat_map(|route| &route.outcome_counts);
            counts.any(|&(outcome, count)| count > 0 && predicate(outcome))
        };
        self.has_only_failures = !has_outcome(|outcome| outcome == RequestOutcome::Served)
            && (self.has_only_failures
                || has_outcome(is_failure)
                || routes.iter().any(|route| route.client_timeout_count > 0));
    }

    /// Summarizes the state at `now`.
    pub fn summarize(&self, now: Time, requests: RecentRequests) -> Summary {
        let RecentRequests { ended_count, served_count, pending_count } = requests;
        let upstreams = self.upstreams.values();
        let is_waiting = upstreams.clone().any(|upstream| upstream.is_awaiting_response(now));
        // A stream is counted when it ends, but its start is evidence too.
        let has_streams = ended_count == 0
            && upstreams
                .filter_map(|upstream| upstream.get_last_response_time())
                .any(|time| now - time < EVIDENCE_VALIDITY);
        let (health, description) = if is_waiting && pending_count > 0 {
            (Health::Unconfirmed, "Requests are waiting for a response")
        } else if served_count > 0 && !self.has_only_failures || has_streams {
            (Health::Healthy, "All is well")
        } else if ended_count > 0 {
            (Health::Unconfirmed, "The latest requests were not served")
        } else if pending_count > 0 {
            (Health::Idle, "No request has ended in the last minute")
        } else {
            (Health::Idle, "No requests in the last minute")
        };
        let mut sentences = Vec::new();
        if ended_count > 0 {
            let [served, ended] =
                [served_count, ended_count].map(|count| format_count(count as f64));
            sentences.push(format!("{served} of {ended} requests were served in the last minute."));
        }
        if pending_count > 0 && health != Health::Healthy {
            sentences.push(format!("In progress: {pending_count}."));
        }
        Summary { health, description, evidence: sentences.join(" ") }
    }
}
