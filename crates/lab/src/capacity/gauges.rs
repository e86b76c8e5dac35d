//! Resource usage and metrics of the service under test, from /proc or a Prometheus endpoint.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, ensure};
use http::Method;
use seawall_text::Selector;
use seawall_wire::{Pool, RequestHead};
use tokio::time::{Instant, timeout};

use crate::LoadTarget;

const SCRAPE_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_SCRAPE_BYTES: usize = 16 * 1024 * 1024;
const BYTES_PER_MIB: f64 = 1024.0 * 1024.0;
const CPU_LABEL: &str = "CPU %";
const MEMORY_LABEL: &str = "memory MiB";

/// Sources of the metrics that are sampled in each step.
pub struct GaugeSources {
    /// Process whose CPU and memory usage is read, including its descendants.
    pub pid: Option<i32>,
    /// Prometheus endpoint to scrape.
    pub metrics_endpoint: Option<LoadTarget>,
    /// Metrics to report for each step.
    pub selectors: Vec<Selector>,
    /// Selector of each dependency's call counter, by dependency name.
    pub call_counters: BTreeMap<String, Selector>,
}

/// Metric values at one instant. Values from a source that failed are absent.
pub(super) struct GaugeSample {
    sampled_at: Instant,
    gauges: BTreeMap<String, f64>,
    counters: BTreeMap<String, f64>,
    call_counts: BTreeMap<String, f64>,
}

/// Totals of a process and its descendants.
#[derive(Clone, Copy)]
#[cfg_attr(not(target_os = "linux"), allow(dead_code, reason = "only constructed on Linux"))]
struct ProcessUsage {
    cpu_seconds: f64,
    resident_bytes: f64,
}

impl GaugeSources {
    /// Fails early on an invalid source, which would otherwise only cause an empty report column.
    pub(super) async fn validate(&self) -> anyhow::Result<()> {
        if let Some(pid) = self.pid {
            read_process_usage(pid).with_context(|| format!("cannot read process {pid}"))?;
        }
        let Some(endpoint) = &self.metrics_endpoint else { return Ok(()) };
        let exposition = scrape_metrics(endpoint)
            .await
            .with_context(|| format!("cannot scrape {}", endpoint.url))?;
        for selector in self.selectors.iter().chain(self.call_counters.values()) {
            let is_present = sum_series(&exposition, selector).is_some();
            ensure!(is_present, "{} has no metric {selector}", endpoint.url);
        }
        Ok(())
    }

    pub(super) async fn take_sample(&self) -> GaugeSample {
        let exposition = match &self.metrics_endpoint {
            Some(endpoint) => scrape_metrics(endpoint).await.unwrap_or_default(),
            None => String::new(),
        };
        let cpu_seconds;
        let resident_bytes;
        if let Some(pid) = self.pid {
            let usage = read_process_usage(pid);
            cpu_seconds = usage.map(|usage| usage.cpu_seconds);
            resident_bytes = usage.map(|usage| usage.resident_bytes);
        } else {
            let read_metric = |name: &str| sum_series(&exposition, &name.parse().ok()?);
            cpu_seconds = read_metric("process_cpu_seconds_total");
            resident_bytes = read_metric("process_resident_memory_bytes");
        }
        let call_counts = self.call_counters.iter().filter_map(|(name, selector)| {
            Some((name.clone(), sum_series(&exposition, selector)?))
        });
        let mut sample = GaugeSample {
            sampled_at: Instant::now(),
            gauges: BTreeMap::new(),
            counters: BTreeMap::new(),
            call_counts: call_counts.collect(),
        };
        if let Some(resident_bytes) = resident_bytes {
            sample.gauges.insert(MEMORY_LABEL.into(), resident_bytes / BYTES_PER_MIB);
        }
        if let Some(cpu_seconds) = cpu_seconds {
            sample.counters.insert(CPU_LABEL.into(), cpu_seconds * 100.0);
        }
        for selector in &self.selectors {
            let Some(value) = sum_series(&exposition, selector) else { continue };
            if selector.is_counter(&exposition) {
                sample.counters.insert(format!("{selector} /s"), value);
            } else {
                sample.gauges.insert(selector.to_string(), value);
            }
        }
        sample
    }
}

impl GaugeSample {
    /// Returns each counter's rate per second since `start`, and each gauge's value under load.
    pub(super) fn compute_gauges(
        &self,
        start: &Self,
        midpoint: Option<&Self>,
    ) -> BTreeMap<String, f64> {
        let elapsed_seconds = (self.sampled_at - start.sampled_at).as_secs_f64();
        let mut values = compute_rates(&start.counters, &self.counters, elapsed_seconds);
        values.extend(midpoint.unwrap_or(self).gauges.clone());
        values
    }

    pub(super) fn compute_calls_per_request(
        &self,
        start: &Self,
        request_count: u64,
    ) -> BTreeMap<String, f64> {
        compute_rates(&start.call_counts, &self.call_counts, request_count as f64)
    }
}

/// Divides each counter's increase by `divisor`. Omits a counter that decreased: it was reset.
fn compute_rates(
    start: &BTreeMap<String, f64>,
    end: &BTreeMap<String, f64>,
    divisor: f64,
) -> BTreeMap<String, f64> {
    end.iter()
        .filter_map(|(name, value)| Some((name.clone(), (value - start.get(name)?) / divisor)))
        .filter(|(_, rate)| rate.is_finite() && *rate >= 0.0)
        .collect()
}

#[cfg(not(target_os = "linux"))]
fn read_process_usage(_pid: i32) -> Option<ProcessUsage> {
    None
}

#[cfg(target_os = "linux")]
fn read_process_usage(pid: i32) -> Option<ProcessUsage> {
    use procfs::process::{Stat, all_processes};

    let stats = all_processes().ok()?.filter_map(|process| process.ok()?.stat().ok());
    let (mut stack, mut unvisited): (Vec<Stat>, Vec<_>) = stats.partition(|stat| stat.pid == pid);
    let mut cpu_ticks = None;
    let mut resident_pages = 0;
    while let Some(parent) = stack.pop() {
        stack.extend(unvisited.extract_if(.., |stat| stat.ppid == parent.pid));
        let reaped_children_ticks = (parent.cutime + parent.cstime).unsigned_abs();
        *cpu_ticks.get_or_insert(0) += parent.utime + parent.stime + reaped_children_ticks;
        resident_pages += parent.rss;
    }
    Some(ProcessUsage {
        cpu_seconds: cpu_ticks? as f64 / procfs::ticks_per_second() as f64,
        resident_bytes: (resident_pages * procfs::page_size()) as f64,
    })
}

async fn scrape_metrics(endpoint: &LoadTarget) -> anyhow::Result<String> {
    let url = &endpoint.url;
    let head =
        RequestHead { query: url.query.as_deref(), ..RequestHead::new(&Method::GET, &url.path) };
    let fetch = async {
        let response =
            Pool::new(endpoint.connect_target.clone()).send_buffered(&head, None).await?;
        ensure!(response.status().is_success(), "response status {}", response.status());
        Ok(String::from_utf8_lossy(&response.into_body().read_to_bytes(MAX_SCRAPE_BYTES).await?)
            .into())
    };
    timeout(SCRAPE_TIMEOUT, fetch)
        .await
        .with_context(|| format!("no response within timeout={SCRAPE_TIMEOUT:?}"))?
}

fn sum_series(exposition: &str, selector: &Selector) -> Option<f64> {
    selector.select_values(exposition).reduce(|sum, value| sum + value)
}
