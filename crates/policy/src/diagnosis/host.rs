//! Findings about the gateway's own resources, and about its address filters.

use super::text::{format_count, format_ratio};
use super::{Cause, DiskSample, Finding, HostSample, NextStep};

/// A worker is saturated from this ratio of busy time, until it is below the second.
const SATURATED_RATIO: f64 = 0.9;
const RECOVERED_RATIO: f64 = 0.75;
/// The weight of a sample in each moving average.
const SAMPLE_WEIGHT: f64 = 0.6;
/// A lack of descriptors is reported for this many samples after a connection has failed.
const EXHAUSTION_SAMPLE_COUNT: u32 = 6;
/// A disk is almost full below both this many bytes and one part in this many of its size.
const MIN_AVAILABLE_BYTES: u64 = 256 << 20;
const MIN_AVAILABLE_DIVISOR: u64 = 20;
/// The request counts decay by this factor in each sample.
const COUNT_DECAY: f64 = 0.7;
const MIN_DENIED_COUNT: f64 = 2.0;
/// Denying one heavy caller can reject most requests, so a finding needs almost all of them.
const MIN_DENIED_RATIO: f64 = 0.9;
const MAX_ALLOWED_COUNT: f64 = 5.0;

#[derive(Default)]
pub(super) struct HostHistory {
    busy_ratio: f64,
    is_saturated: bool,
    /// The evidence of the latest failed connection, and the number of samples since.
    exhaustion: Option<(String, u32)>,
    request_count: f64,
    denied_count: f64,
}

impl HostHistory {
    pub(super) fn diagnose(&mut self, host: &HostSample) -> Vec<Finding> {
        let findings = [
            self.check_descriptors(host),
            self.check_cpu(host),
            self.check_denials(host),
            host.disk.and_then(check_disk),
        ];
        findings.into_iter().flatten().collect()
    }

    fn check_cpu(&mut self, host: &HostSample) -> Option<Finding> {
        self.busy_ratio += SAMPLE_WEIGHT * (host.busy_ratio.min(1.0) - self.busy_ratio);
        let threshold = if self.is_saturated { RECOVERED_RATIO } else { SATURATED_RATIO };
        self.is_saturated = self.busy_ratio >= threshold;
        let evidence = format!(
            "A worker is busy {} of the time, with workers={}.",
            format_ratio(self.busy_ratio),
            host.worker_count
        );
        let next_step = NextStep::new("Add gateways, or cores and `workers`", &["ctl", "top"]);
        let finding = Finding::new(
            Cause::GatewayCpu,
            "gateway",
            "this gateway is short of CPU".into(),
            next_step,
        );
        self.is_saturated.then(|| finding.with_evidence(evidence))
    }

    fn check_descriptors(&mut self, host: &HostSample) -> Option<Finding> {
        if let Some(resource) = host.exhausted_resource {
            self.exhaustion =
                Some((format!("To reach an upstream, it has no free {resource}."), 0));
        } else if host.refused_connection_count > 0 {
            let count = format_count(host.connection_count as f64);
            self.exhaustion = Some((format!("It has {count} open, and refuses new ones."), 0));
        }
        self.exhaustion.take_if(|(_, age)| *age >= EXHAUSTION_SAMPLE_COUNT);
        let (evidence, age) = self.exhaustion.as_mut()?;
        *age += 1;
        let description = "this gateway has run out of connections".into();
        let advice = "Raise the limit on open files and `clients.max_connections`, or add gateways";
        let next_step = NextStep::new(advice, &["ctl", "top"]);
        let finding = Finding::new(Cause::GatewayDescriptors, "gateway", description, next_step)
            .with_urgency(true)
            .with_evidence(&*evidence)
            .with_mitigation("Seawall keeps serving the connections that it has.");
        Some(finding)
    }

    fn check_denials(&mut self, host: &HostSample) -> Option<Finding> {
        self.request_count = COUNT_DECAY * self.request_count + host.request_count as f64;
        self.denied_count = COUNT_DECAY * self.denied_count + host.denied_count as f64;
        let allowed_count = self.request_count - self.denied_count;
        let is_total = host.denied_count == host.request_count
            && (allowed_count < MAX_ALLOWED_COUNT || host.denied_count as f64 >= MAX_ALLOWED_COUNT);
        let ratio = self.denied_count / self.request_count;
        let is_almost_total = ratio >= MIN_DENIED_RATIO && allowed_count < MAX_ALLOWED_COUNT;
        if self.denied_count < MIN_DENIED_COUNT || !(is_total || is_almost_total) {
            return None;
        }
        let (source, next_step) = match &host.deny_step {
            Some(step) => ("an override", step.clone()),
            None => {
                let advice = "Check `allow`, `deny` and `trusted_proxies` in the config";
                ("the config", NextStep::tail_log(advice, "outcome", "denied"))
            }
        };
        let description = format!("{source} denies almost every client");
        let finding = Finding::new(Cause::ClientsDenied, "gateway", description, next_step)
            .with_urgency(true)
            .with_evidence(format!("{} of the recent requests got 403.", format_ratio(ratio)));
        Some(finding)
    }
}

fn check_disk(DiskSample { available_bytes, total_bytes }: DiskSample) -> Option<Finding> {
    if available_bytes >= MIN_AVAILABLE_BYTES.min(total_bytes / MIN_AVAILABLE_DIVISOR) {
        return None;
    }
    let description = "the disk of the state directory is almost full".into();
    let next_step = NextStep::new("Free some space, and check the spool", &["ctl", "deferred"]);
    let finding = Finding::new(Cause::GatewayDisk, "gateway", description, next_step)
        .with_evidence(format!("{} of {} MiB are free.", available_bytes >> 20, total_bytes >> 20))
        .with_mitigation(
            "When it is full, Seawall streams bodies, and rejects writes that it would have to store.",
        );
    Some(finding)
}
