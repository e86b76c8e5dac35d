//! Diagnoses one upstream from the symptoms of its request classes.

use std::collections::BTreeMap;
use std::time::Duration;

use super::activity::{Activity, ClassSample};
use super::callers::CallerHistory;
use super::class_history::{ClassHistory, FAILURE_THRESHOLD, Silence};
use super::endpoints::EndpointHistory;
use super::failure_window::{FailureCounts, FailureReport, FailureWindow};
use super::hanging_endpoints::HangingEndpoints;
use super::load::{Load, LoadCause, LoadEpisode};
use super::text::{format_count, format_ratio, format_seconds};
use super::{Cause, Finding, Measurements, NextStep, UpstreamSample};
use crate::Time;
use crate::refusal::Refusal;
use crate::request_class::RequestClass;
use crate::slo::RequestOutcome;

/// The admission controller reports no more classes than this at a time.
const MAX_CLASS_COUNT: usize = 512;
const CLASS_RETENTION: Duration = Duration::from_mins(10);
/// A problem in more classes than this is one of the whole upstream.
const MAX_NAMED_CLASS_COUNT: usize = 2;
/// A class is evidence of health for this long after a response.
const RESPONSE_VALIDITY: Duration = Duration::from_mins(1);
/// Fewer requests without a response are evidence only after this long.
const MIN_UNANSWERED_COUNT: f64 = 3.0;
const LONG_SILENCE: Duration = Duration::from_secs(10);
/// After a stall or a drain has ended, its backlog is not a new problem for this long.
const BACKLOG_TIME: Duration = Duration::from_secs(8);
/// Classes explain an upstream's failures if they have this ratio of them.
const MIN_EXPLAINED_RATIO: f64 = 0.75;
const MIN_REJECTED_COUNT: f64 = 3.0;
const MIN_REJECTED_RATIO: f64 = 0.01;
const REJECTION_SAMPLE_COUNT: usize = 6;
/// A slowdown that has shed nothing for this long becomes the baseline.
const BASELINE_RESET_DELAY: Duration = Duration::from_mins(30);
/// An upstream explains its routes' failures until those have left their window.
const EXPLANATION_VALIDITY: Duration = Duration::from_secs(9);

#[derive(Default)]
pub(super) struct UpstreamHistory {
    classes: BTreeMap<RequestClass, ClassHistory>,
    endpoints: EndpointHistory,
    hanging_endpoints: HangingEndpoints,
    episode: Option<LoadEpisode>,
    failure_window: FailureWindow,
    impaired_at: Option<Time>,
    /// When a request last failed because no endpoint accepted a connection.
    unreachable_at: Option<Time>,
    /// When it was last unresponsive, or overloaded because of a drain.
    stalled_at: Option<Time>,
}

/// The state of one diagnosis.
struct Examination<'a> {
    now: Time,
    upstream: &'a UpstreamSample<'a>,
    classes: &'a BTreeMap<RequestClass, ClassHistory>,
    format_class: &'a dyn Fn(RequestClass) -> String,
}

impl UpstreamHistory {
    pub(super) fn diagnose(
        &mut self,
        now: Time,
        upstream: &UpstreamSample<'_>,
        callers: &CallerHistory,
        measurements: &Measurements<'_>,
    ) -> Vec<Finding> {
        self.update_classes(now, measurements.elapsed, upstream);
        let unreachable = RequestOutcome::Refused(Refusal::Unreachable);
        if measurements.routes.iter().any(|route| {
            route.outcome_counts.iter().any(|&(outcome, count)| outcome == unreachable && count > 0)
                && route.upstream_names == [upstream.name]
        }) {
            self.unreachable_at = Some(now);
        }
        let Measurements { format_class, .. } = *measurements;
        let examination = Examination { now, upstream, classes: &self.classes, format_class };
        let mut findings = examination.check_silence();
        let is_unresponsive =
            findings.iter().any(|finding| finding.cause == Cause::UpstreamUnresponsive);

        let (loaded_classes, load) = examination.measure_load();
        let previous_episode = self.episode.take();
        let mut failure_counts = FailureCounts::default();
        self.classes.values().for_each(|class| failure_counts.add(class.latest_failures));
        let failures = self.failure_window.update(now, failure_counts, FAILURE_THRESHOLD);
        let has_backlog = upstream.drain.is_none()
            && self.stalled_at.is_some_and(|time| now - time < BACKLOG_TIME);
        if !is_unresponsive {
            let is_unreachable =
                self.unreachable_at.is_some_and(|time| now - time < EXPLANATION_VALIDITY);
            findings.extend(examination.check_failures(failures, is_unreachable));
            if !loaded_classes.is_empty() && !has_backlog {
                let episode = LoadEpisode::update(previous_episode, now, &load, callers);
                let class_text = examination.name_classes(&loaded_classes);
                findings.push(episode.build_finding(&load, upstream, class_text.as_deref()));
                self.episode = Some(episode);
            }
        }
        let has_symptoms = !findings.is_empty();
        let load_cause = self.episode.as_ref().map(|episode| episode.cause);
        self.endpoints.diagnose(now, upstream, load_cause, &mut findings);
        let hanging_endpoints =
            self.hanging_endpoints.diagnose(now, upstream, self.classes.values());
        if findings.is_empty() {
            findings.extend(hanging_endpoints);
        }
        if is_unresponsive || findings.iter().any(|finding| finding.cause == Cause::DrainOverload) {
            self.stalled_at = Some(now);
        }
        if has_symptoms || findings.iter().any(|finding| finding.cause <= Cause::EndpointsLost) {
            self.impaired_at = Some(now);
        }

        let is_new_baseline = self
            .episode
            .take_if(|episode| episode.get_time_without_shedding(now) >= BASELINE_RESET_DELAY)
            .is_some();
        for (id, class) in &mut self.classes {
            let is_overdue = class.get_overdue_silence(now).is_some();
            class.update_baseline(is_overdue || loaded_classes.contains(id));
            if is_new_baseline {
                class.reset_baseline();
            }
        }
        findings
    }

    fn update_classes(&mut self, now: Time, elapsed: Duration, upstream: &UpstreamSample<'_>) {
        let mut samples = BTreeMap::<RequestClass, ClassSample>::new();
        for sample in &upstream.classes {
            let sum = samples.entry(sample.class).or_default();
            sum.activity.add_weighted(&sample.activity, 1.0);
            sum.in_flight += sample.in_flight;
            sum.queued += sample.queued;
            self.classes.entry(sample.class).or_default();
        }
        for (id, class) in &mut self.classes {
            let mut sample = samples.remove(id).unwrap_or_default();
            // Without a baseline, the class may be an idle stream of any media type.
            match class.get_baseline_latency() {
                Some(_) => sample.activity.abandoned += sample.activity.stalled,
                None => sample.activity.streamed += sample.activity.stalled,
            }
            class.update(now, elapsed, &sample, upstream.open_classes.contains(id));
        }
        let has_succeeded = self.classes.values().any(|class| class.has_succeeded);
        self.classes.values_mut().for_each(|class| class.detect_long_polls(has_succeeded));
        let retention =
            if self.classes.len() > MAX_CLASS_COUNT { Duration::ZERO } else { CLASS_RETENTION };
        self.classes
            .retain(|_, class| class.in_flight > 0 || now - class.last_arrival_at <= retention);
    }

    pub(super) fn is_impaired(&self, now: Time) -> bool {
        self.impaired_at.is_some_and(|time| now - time < EXPLANATION_VALIDITY)
    }

    pub(super) fn has_class_recovered(&self, class: RequestClass) -> bool {
        self.classes.get(&class).is_some_and(ClassHistory::has_recovered)
    }

    pub(super) fn has_long_polls(&self) -> bool {
        self.classes.values().any(|class| class.is_long_poll)
    }

    pub(super) fn is_traffic_bound(&self) -> bool {
        self.episode
            .as_ref()
            .is_some_and(|episode| episode.cause == LoadCause::Traffic && episode.has_baseline)
    }

    pub(super) fn get_last_response_time(&self) -> Option<Time> {
        self.classes.values().filter_map(|class| class.last_response_at).max()
    }

    /// Whether requests wait, and there has been no response to any since they began to.
    pub(super) fn is_awaiting_response(&self, now: Time) -> bool {
        let last_response_at = self.get_last_response_time();
        self.classes.values().any(|class| {
            class.is_awaiting_response(now)
                && class.silence.is_some_and(|silence| last_response_at < Some(silence.started_at))
        })
    }
}

impl Examination<'_> {
    /// Returns the text of the `affected` classes, if they are few and another one is healthy.
    fn name_classes(&self, affected: &[RequestClass]) -> Option<String> {
        let has_healthy_class = self.classes.iter().any(|(id, class)| {
            !affected.contains(id)
                && class.failures.is_none()
                && !class.may_be_slow()
                && !class.is_awaiting_response(self.now)
                && class.last_response_at.is_some_and(|time| self.now - time < RESPONSE_VALIDITY)
        });
        (has_healthy_class && affected.len() <= MAX_NAMED_CLASS_COUNT).then(|| {
            let texts: Vec<_> = affected.iter().map(|&id| (self.format_class)(id)).collect();
            texts.join(" and ")
        })
    }

    fn check_silence(&self) -> Vec<Finding> {
        let Self { now, upstream: UpstreamSample { name, .. }, .. } = *self;
        let mut total = Silence::new(now);
        let mut baseline = Activity::default();
        let mut overdue_classes = Vec::new();
        for (&id, class) in self.classes {
            let Some(silence) = class.get_overdue_silence(now) else { continue };
            total.started_at = total.started_at.min(silence.started_at);
            total.request_count += silence.request_count;
            total.timeout_count += silence.timeout_count;
            baseline.add_weighted(&class.baseline.activity, 1.0);
            overdue_classes.push((id, silence));
        }
        total.request_count += self.upstream.coalesced_count as f64;
        if overdue_classes.is_empty()
            || total.request_count < MIN_UNANSWERED_COUNT && now - total.started_at < LONG_SILENCE
        {
            return Vec::new();
        }
        let is_responding = self.classes.values().any(|class| {
            class.get_overdue_silence(now).is_none()
                && class
                    .last_response_at
                    .is_some_and(|time| time > total.started_at && now - time < RESPONSE_VALIDITY)
        });
        let evidence = describe_silence(now, total, &baseline);
        if !is_responding {
            let description = format!("{name} has stopped responding");
            let advice = "Check whether it is paused, or waits for a lock or a dependency";
            let next_step = NextStep::new(advice, &["ctl", "tail"]);
            let mitigation =
                "Seawall limits the requests that wait for it, and tries it until it responds.";
            let finding = Finding::new(Cause::UpstreamUnresponsive, name, description, next_step);
            return vec![
                finding.with_urgency(true).with_evidence(evidence).with_mitigation(mitigation),
            ];
        }
        overdue_classes.retain(|(_, silence)| silence.request_count >= MIN_UNANSWERED_COUNT);
        let Some(&(first_id, _)) = overdue_classes.first() else { return Vec::new() };
        let class_text = (self.format_class)(first_id);
        let description = match overdue_classes.len() - 1 {
            0 => format!("{class_text} hangs at {name}"),
            count => format!("{} request classes hang at {name}, such as {class_text}", count + 1),
        };
        let next_step = NextStep::tail_log("Check what it waits for", "class", &class_text);
        let finding = Finding::new(Cause::ClassHanging, name, description, next_step)
            .with_evidence(evidence)
            .with_mitigation("Seawall limits those requests, so that the others keep a worker.");
        vec![finding]
    }

    /// `overall` is set if the failure ratio of all classes together is high.
    fn check_failures(
        &self,
        overall: Option<FailureReport>,
        is_unreachable: bool,
    ) -> Option<Finding> {
        let name = self.upstream.name;
        let mut total = FailureReport::default();
        let mut failing_classes = Vec::new();
        let mut failure_counts = FailureCounts::default();
        for (&id, class) in self.classes {
            if class.get_overdue_silence(self.now).is_some() {
                continue;
            }
            let failed = class.sum_samples(usize::MAX, |_| true).activity.failed;
            failure_counts.total += failed;
            if let Some(report) = class.failures {
                failure_counts.failed += failed;
                total.current.add(report.current);
                total.baseline.add(report.baseline);
                failing_classes.push(id);
            }
        }
        if failure_counts.failed < MIN_EXPLAINED_RATIO * failure_counts.total {
            total = overall?;
            failing_classes = self.classes.keys().copied().collect();
        }
        let first_id = *failing_classes.first()?;
        let class_text = self.name_classes(&failing_classes);
        let total = overall.filter(|_| class_text.is_none()).unwrap_or(total);
        let ratio = format_ratio(total.current.get_ratio());
        let advice = "Check its errors and its last deploy";
        let finding = match class_text {
            _ if is_unreachable => {
                let description = format!("{name} does not accept connections");
                let next_step = NextStep::new(
                    "Check that it runs at its endpoints' addresses",
                    &["ctl", "tail"],
                );
                Finding::new(Cause::UpstreamFailing, name, description, next_step)
                    .with_urgency(true)
            }
            Some(text) => {
                let description = format!("{ratio} of the requests for {text} fail at {name}");
                let next_step = NextStep::tail_log(advice, "class", &(self.format_class)(first_id));
                Finding::new(Cause::ClassFailing, name, description, next_step)
            }
            None => {
                let description = format!("{ratio} of requests fail at {name}");
                let next_step = NextStep::new(advice, &["ctl", "tail"]);
                Finding::new(Cause::UpstreamFailing, name, description, next_step)
                    .with_urgency(true)
            }
        };
        let mitigation =
            match failing_classes.iter().any(|id| self.upstream.open_classes.contains(id)) {
                true => "The circuit breaker is open, and closes in steps as requests succeed.",
                false => "Seawall retries where that is safe.",
            };
        Some(finding.with_evidence(total.describe()).with_mitigation(mitigation))
    }

    /// Returns the classes that are shed, queued or slow, and their load. A class that hangs or
    /// mostly fails is shed for that reason, so it is excluded.
    fn measure_load(&self) -> (Vec<RequestClass>, Load) {
        let candidates = self.classes.iter().filter(|(_, class)| {
            class.get_overdue_silence(self.now).is_none()
                && class.failures.is_none_or(|report| report.current.get_ratio() < 0.5)
        });
        let sum_window =
            |class: &ClassHistory| class.sum_samples(REJECTION_SAMPLE_COUNT, |_| true).activity;
        let mut shed = Activity::default();
        for (_, class) in candidates.clone() {
            let activity = sum_window(class);
            if activity.rejected > 0.0 {
                shed.add_weighted(&activity, 1.0);
            }
        }
        let mut load = Load::default();
        load.is_shedding =
            shed.rejected >= MIN_REJECTED_COUNT.max(MIN_REJECTED_RATIO * shed.arrived);
        load.has_baseline =
            self.classes.values().any(|class| class.get_baseline_latency().is_some());
        let mut loaded_classes = Vec::new();
        for (&id, class) in candidates {
            let is_shed = load.is_shedding && sum_window(class).rejected > 0.0;
            if is_shed || class.is_slow || class.has_standing_queue() {
                load.add_class(class);
                loaded_classes.push(id);
            }
        }
        (loaded_classes, load)
    }
}

fn describe_silence(now: Time, silence: Silence, baseline: &Activity) -> String {
    let mut text = format!(
        "None of {} requests has had a response in {}",
        format_count(silence.request_count),
        format_seconds((now - silence.started_at).as_secs_f64())
    );
    if let Some(latency) = baseline.get_latency(1.0) {
        text += &format!(", against {} before", format_seconds(latency.get_typical_seconds()));
    }
    if silence.timeout_count > 0.0 {
        text += &format!(". {} have timed out", format_count(silence.timeout_count));
    }
    text + "."
}
