//! Detects an endpoint that has stopped responding, before outlier detection ejects it.
//!
//! An ejection needs a backlog, which takes long at a low request rate, because the balancer avoids
//! the endpoint. Where every class responds promptly, two overdue requests in a row suffice.

use std::collections::BTreeMap;
use std::time::Duration;

use super::class_history::ClassHistory;
use super::text::format_seconds;
use super::{Cause, Finding, NextStep, UpstreamSample};
use crate::Time;

/// A shorter time without a response may be a pause for garbage collection.
const MIN_ENDPOINT_SILENCE: Duration = Duration::from_secs(3);
/// The second request must wait for this long, and for longer than any baseline explains.
const MIN_SECOND_WAIT: Duration = Duration::from_millis(500);
/// Another endpoint must have responded within this time.
const RESPONSE_VALIDITY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct HangingEndpoints {
    /// By address and start of the silence: when it was first seen to have several requests.
    detection_times: BTreeMap<(String, Time), Time>,
}

impl HangingEndpoints {
    pub(super) fn diagnose<'a>(
        &mut self,
        now: Time,
        upstream: &UpstreamSample<'_>,
        classes: impl Iterator<Item = &'a ClassHistory> + Clone,
    ) -> Option<Finding> {
        let UpstreamSample { name, endpoints, .. } = upstream;
        let previous_times = std::mem::take(&mut self.detection_times);
        for endpoint in endpoints {
            let Some(started_at) = endpoint.unanswered_since else { continue };
            let key = (endpoint.address.clone(), started_at);
            let detected_at = previous_times.get(&key).copied().unwrap_or(now);
            self.detection_times.insert(key, detected_at);
        }
        let mut silences = self.detection_times.iter();
        silences.find(|((_, started_at), _)| now - *started_at >= MIN_ENDPOINT_SILENCE)?;

        let last_response_at = classes.clone().filter_map(|class| class.last_response_at).max()?;
        let mut min_wait_seconds = MIN_SECOND_WAIT.as_secs_f64();
        for class in classes.filter(|class| class.has_recent_requests(now)) {
            min_wait_seconds = min_wait_seconds.max(class.get_max_expected_seconds(now)?);
        }
        let mut overdue =
            self.detection_times.iter().filter(|&(&(_, started_at), &detected_at)| {
                now - started_at >= MIN_ENDPOINT_SILENCE
                    && (now - detected_at).as_secs_f64() >= min_wait_seconds
                    && last_response_at > detected_at
                    && now - last_response_at < RESPONSE_VALIDITY
            });
        let ((address, started_at), _) = overdue.next()?;
        let description = format!(
            "{name} gets no response from {} of {} endpoints",
            1 + overdue.count(),
            endpoints.len()
        );
        let duration = format_seconds((now - *started_at).as_secs_f64());
        let next_step = NextStep::list_events("Restart or replace them");
        let finding = Finding::new(Cause::EndpointsLost, name, description, next_step)
            .with_evidence(format!("{address}: no response in {duration}, while others respond."))
            .with_mitigation(
                "Seawall ejects an endpoint once more requests to it get no response.",
            );
        Some(finding)
    }
}
