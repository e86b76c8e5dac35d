//! The metrics of the gateway as a whole, and Prometheus's standard process metrics.

use std::collections::BTreeSet;
use std::fmt::Write;

use super::MetricsEncoder;
use crate::admin::AdminState;

impl MetricsEncoder {
    pub(super) fn write_process_metrics(&mut self, admin: &AdminState) {
        self.start_family("info", "gauge", "Always 1. Its label is the gateway's version.");
        self.write_sample(&[("version", env!("CARGO_PKG_VERSION"))], 1);
        self.start_family("finding", "gauge", "1 for each current finding of the status.");
        let findings = admin.list_findings().into_iter();
        let labels: BTreeSet<_> =
            findings.map(|finding| (finding.cause, finding.subject)).collect();
        for (cause, subject) in &labels {
            self.write_sample(&[("cause", cause), ("subject", subject)], 1);
        }
        self.start_family("events_total", "counter", "State changes.");
        for (key, count) in &*admin.events.counts.lock() {
            self.write_sample(
                &[("kind", key.kind), ("subject", key.subject.as_str()), ("event", key.event)],
                count,
            );
        }
        self.start_family("connections", "gauge", "Open client connections.");
        for (worker_index, count) in admin.shared.iter_connection_counts().enumerate() {
            self.write_sample(&[("worker", &worker_index.to_string())], count);
        }
        self.start_family(
            "worker_busy_seconds_total",
            "counter",
            "Time that a worker was not idle.",
        );
        for (worker_index, time) in admin.shared.list_busy_times().into_iter().enumerate() {
            self.write_sample(&[("worker", &worker_index.to_string())], time.as_secs_f64());
        }
        let help = "When a certificate expires, in seconds since the Unix epoch.";
        self.start_family("certificate_expiry_timestamp_seconds", "gauge", help);
        for certificate in admin.shared.get_runtime_config().list_certificates() {
            if let Some(expires_at) = certificate.expires_at {
                self.write_sample(&[("certificate", &certificate.name)], expires_at.as_second());
            }
        }
        let buffers = &admin.shared.stores.buffers;
        self.start_family("buffered_bytes", "gauge", "Bytes that count against the buffer budget.");
        self.write_sample(&[("medium", "memory")], buffers.get_memory_bytes());
        self.write_sample(&[("medium", "disk")], buffers.get_disk_bytes());
        let help = "Access log lines that could not be written in time.";
        self.start_family("access_log_dropped_total", "counter", help);
        self.write_sample(&[], admin.shared.access_sink.get_dropped_line_count());
        let help = "Spans that did not reach the collector.";
        self.start_family("spans_dropped_total", "counter", help);
        self.write_sample(&[], admin.shared.stores.spans.get_dropped_count());
        self.write_standard_metrics();
    }

    /// These have no `seawall_` prefix, so that existing dashboards find them.
    fn write_standard_metrics(&mut self) {
        let metrics = metrics_process::collector::collect();
        let to_float = |value: Option<u64>| value.map(|value| value as f64);
        for (name, help, value) in [
            ("cpu_seconds_total", "User and system CPU time.", metrics.cpu_seconds_total),
            ("open_fds", "Open file descriptors.", to_float(metrics.open_fds)),
            ("max_fds", "The limit on open file descriptors.", to_float(metrics.max_fds)),
            ("resident_memory_bytes", "Resident memory.", to_float(metrics.resident_memory_bytes)),
            ("virtual_memory_bytes", "Virtual memory.", to_float(metrics.virtual_memory_bytes)),
            (
                "start_time_seconds",
                "Start time, since the Unix epoch.",
                to_float(metrics.start_time_seconds),
            ),
            ("threads", "Operating system threads.", to_float(metrics.threads)),
        ] {
            let Some(value) = value else { continue };
            let metric_type = if name.ends_with("_total") { "counter" } else { "gauge" };
            let _ = writeln!(self.output, "# HELP process_{name} {help}");
            let _ = writeln!(self.output, "# TYPE process_{name} {metric_type}");
            let _ = writeln!(self.output, "process_{name} {value}");
        }
    }
}
