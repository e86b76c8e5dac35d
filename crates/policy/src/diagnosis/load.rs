//! Attributes queueing, shedding and latency to more traffic or to a slower upstream.
//!
//! An upstream that is saturated by traffic still serves at least what it served before. One that
//! has slowed serves less, or the same with a higher latency.

use std::time::Duration;

use super::activity::Activity;
use super::callers::CallerHistory;
use super::class_history::ClassHistory;
use super::text::{format_count, format_ratio, format_seconds};
use super::{CallerSample, Cause, Finding, NextStep, UpstreamSample};
use crate::Time;

/// Traffic has risen if it is this multiple of its prior rate.
const SURGE_FACTOR: f64 = 1.5;
/// Another cause replaces the current one after this many consecutive samples, which is longer
/// than the windows. A younger cause is replaced sooner.
const MAX_SWITCH_SAMPLE_COUNT: u32 = 8;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum LoadCause {
    Traffic,
    Caller,
    Slowdown,
}

/// The rates per second of the classes that are shed, queued or slow.
#[derive(Default)]
pub(super) struct Load {
    current: Activity,
    prior: Activity,
    baseline: Activity,
    is_slow: bool,
    pub is_shedding: bool,
    /// Whether any class of the upstream has a baseline.
    pub has_baseline: bool,
}

impl Load {
    pub(super) fn add_class(&mut self, class: &ClassHistory) {
        let current = class.sum_samples(2, |activity| activity.arrived >= 20.0).get_rates();
        self.current.add_weighted(&current, 1.0);
        self.prior.add_weighted(&class.prior.get_rates(), 1.0);
        self.baseline.add_weighted(&class.baseline.get_rates(), 1.0);
        self.is_slow |= class.is_slow;
    }

    fn is_slowdown(&self, previous_cause: Option<LoadCause>) -> bool {
        let has_throughput_below = |ratio| self.current.succeeded < ratio * self.prior.succeeded;
        if self.current.arrived >= SURGE_FACTOR * self.prior.arrived {
            // Retries multiply the traffic of a slowdown, and a surge may cost some throughput.
            return match previous_cause {
                Some(LoadCause::Slowdown) => has_throughput_below(0.7),
                Some(_) => has_throughput_below(0.5),
                None => false,
            };
        }
        let has_grown_gradually =
            self.is_shedding && self.current.arrived >= SURGE_FACTOR * self.baseline.arrived;
        has_throughput_below(0.85)
            || (self.is_slow || previous_cause == Some(LoadCause::Slowdown)) && !has_grown_gradually
    }

    fn describe_traffic(&self) -> String {
        let mut text = format!("{} requests a second arrive", format_count(self.current.arrived));
        if self.baseline.arrived > 0.0 {
            text += &format!(", against {} before", format_count(self.baseline.arrived));
        }
        text + &format!(", and {} are served.", format_count(self.current.succeeded))
    }

    fn describe_latency(&self) -> String {
        let format_latency = |rates: &Activity| {
            Some(format_seconds(rates.get_latency(f64::MIN_POSITIVE)?.get_typical_seconds()))
        };
        match format_latency(&self.current).zip(format_latency(&self.baseline)) {
            Some((current, baseline)) => {
                format!("A response takes {current}, against {baseline} before. ")
            }
            None => String::new(),
        }
    }
}

/// A period in which an upstream's requests are shed, queued or slow.
pub(super) struct LoadEpisode {
    pub cause: LoadCause,
    /// Whether the upstream's healthy traffic was known when the episode began.
    pub has_baseline: bool,
    started_at: Time,
    last_shed_at: Time,
    /// The number of samples that have supported `cause`.
    support_count: u32,
    /// The number of consecutive samples that have supported another cause.
    dissent_count: u32,
    caller: Option<CallerSample>,
}

impl LoadEpisode {
    /// Continues `previous`, or starts an episode.
    pub(super) fn update(
        previous: Option<Self>,
        now: Time,
        load: &Load,
        callers: &CallerHistory,
    ) -> Self {
        let previous_cause = previous.as_ref().map(|episode| episode.cause);
        let started_at = previous.as_ref().map_or(now, |episode| episode.started_at);
        let caller =
            callers.find_heavy_caller(started_at, previous_cause == Some(LoadCause::Caller));
        let cause = match caller {
            Some(_) => LoadCause::Caller,
            None if load.is_slowdown(previous_cause) => LoadCause::Slowdown,
            None => LoadCause::Traffic,
        };
        let mut episode = previous.unwrap_or(Self {
            cause,
            has_baseline: load.has_baseline,
            started_at,
            last_shed_at: now,
            support_count: 0,
            dissent_count: 0,
            caller: None,
        });
        if load.is_shedding {
            episode.last_shed_at = now;
        }
        if cause == episode.cause {
            episode.support_count = episode.support_count.saturating_add(1);
            episode.dissent_count = 0;
        } else {
            episode.dissent_count += 1;
            let required_count = episode.support_count.min(MAX_SWITCH_SAMPLE_COUNT);
            if episode.dissent_count >= required_count || cause == LoadCause::Caller {
                episode = Self { cause, support_count: 1, dissent_count: 0, ..episode };
            }
        }
        episode.caller = caller.cloned().or(episode.caller);
        episode
    }

    pub(super) fn get_time_without_shedding(&self, now: Time) -> Duration {
        now - self.last_shed_at
    }

    /// `class_text` names the affected classes, if the upstream has others that are healthy.
    pub(super) fn build_finding(
        &self,
        load: &Load,
        upstream: &UpstreamSample<'_>,
        class_text: Option<&str>,
    ) -> Finding {
        let name = upstream.name;
        let finding = match (self.cause, &self.caller) {
            (LoadCause::Caller, Some(caller)) => return describe_caller(caller, load, upstream),
            (LoadCause::Slowdown, _) => {
                let advice = "Check its database, its other dependencies and its last deploy";
                let (cause, description, next_step) = match class_text {
                    Some(class) => (
                        Cause::ClassSlow,
                        format!("{name} is slower than its baseline for {class}"),
                        NextStep::new(advice, &["ctl", "top"]),
                    ),
                    None => (
                        Cause::UpstreamSlow,
                        format!("{name} is slower than its baseline"),
                        NextStep::new(advice, &["ctl", "top"]),
                    ),
                };
                Finding::new(cause, name, description, next_step)
                    .with_urgency(cause == Cause::UpstreamSlow)
                    .with_evidence(load.describe_latency() + &load.describe_traffic())
            }
            _ => {
                let scope = class_text.map(|class| format!("For {class}, ")).unwrap_or_default();
                let description = format!("{name} has more requests than it can take");
                let advice = match self.has_baseline {
                    true => "Add instances, or degrade a route that uses much service time",
                    false => {
                        "If this traffic is normal, check its database; otherwise add instances"
                    }
                };
                let next_step = NextStep::new(advice, &["ctl", "top"]);
                Finding::new(Cause::UpstreamOverloaded, name, description, next_step)
                    .with_urgency(true)
                    .with_evidence(scope + &load.describe_traffic())
            }
        };
        finding.with_mitigation(describe_admission(load, upstream))
    }
}

fn describe_caller(caller: &CallerSample, load: &Load, upstream: &UpstreamSample<'_>) -> Finding {
    let CallerSample { name, is_address, request_ratio, service_time_ratio, .. } = caller;
    let (who, next_step) = match is_address {
        true => {
            let arguments = ["ctl", "deny", name, "--for", "1h"];
            let step = NextStep::new("If it is not yours, deny it", &arguments);
            (name.clone(), step.with_change(true, "deny", name))
        }
        false => {
            let step = NextStep::new("Give that key a rate limit", &["ctl", "top"]);
            (format!("the key with hash {name}"), step)
        }
    };
    let description = format!("one caller, {who}, overloads {}", upstream.name);
    let evidence = format!(
        "It sends {} of all requests, and uses {} of the service time. {}",
        format_ratio(*request_ratio),
        format_ratio(*service_time_ratio),
        load.describe_traffic()
    );
    let mitigation = match upstream.is_observe_only {
        true => describe_admission(load, upstream),
        false => "Seawall sheds its requests before those of other callers.".into(),
    };
    Finding::new(Cause::HeavyCaller, upstream.name, description, next_step)
        .with_evidence(evidence)
        .with_mitigation(mitigation)
}

fn describe_admission(load: &Load, upstream: &UpstreamSample<'_>) -> String {
    match upstream.concurrency_limit {
        _ if upstream.is_observe_only => "Admission only observes, so nothing is shed.".into(),
        _ if !load.is_shedding => "Seawall sheds nothing so far.".into(),
        Some(limit) => {
            format!("Seawall admits {limit} at a time, critical routes first, and sheds the rest.")
        }
        None => "Seawall admits critical routes first, and sheds the rest.".into(),
    }
}
