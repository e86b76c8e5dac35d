//! Samples CPU, pool and dependency signals, and degrades routes by priority under pressure.

use std::fs::read_to_string;
use std::hash::BuildHasher;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use seawall_policy::admission::Priority;
use seawall_policy::pressure::{
    CounterRate, DegradationLevel, PressureOptions, PressureSample, PressureSignal,
};

use crate::config::{CpuSource, GaugeConfig};
use crate::state::shared_state::SharedState;
use crate::util::clock;
use crate::util::events::{Event, EventLog};
use crate::util::http_client::HttpClient;
use crate::util::log::LogThrottle;

const SAMPLE_INTERVAL: Duration = Duration::from_millis(500);
const MAX_SCRAPE_BYTES: usize = 32 << 20;
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(2);

/// Runs while one runtime config is current. The degradation level is preserved across reloads.
pub(crate) async fn monitor_pressure(shared: Arc<SharedState>, events: Arc<EventLog>) {
    let runtime_config = shared.get_runtime_config();
    let Some(settings) = &runtime_config.config.pressure else {
        return shared.publish(|snapshot| snapshot.pressure = DegradationLevel::default());
    };
    let options = PressureOptions {
        low_cpu_threshold: settings.low_above_cpu.0,
        normal_cpu_threshold: settings.normal_above_cpu.0,
        normal_pool_threshold: settings.normal_above_pool.0,
    };
    let mut level = shared.get_snapshot().pressure;
    let mut previous_cpu_time = None;
    let warning_throttle = LogThrottle::default();
    let mut cpu_signal = PressureSignal::default();
    let mut pool_signal = PressureSignal::default();
    let mut cpu_rate = CounterRate::default();
    let mut pool_rate = CounterRate::default();
    loop {
        let cpu = async {
            match (&settings.cpu_gauge, &settings.cpu) {
                (Some(gauge), _) => read_gauge(gauge, &mut cpu_rate).await,
                (None, Some(source)) => {
                    measure_cpu_utilization(source, &mut previous_cpu_time).map(Some)
                }
                (None, None) => Ok(Some(0.0)),
            }
        };
        let pool = async {
            match &settings.pool_gauge {
                Some(gauge) => read_gauge(gauge, &mut pool_rate).await,
                None => Ok(Some(0.0)),
            }
        };
        let (cpu, pool, ()) = tokio::join!(cpu, pool, tokio::time::sleep(SAMPLE_INTERVAL));
        let now = clock::now();
        let update_signal = |signal: &mut PressureSignal, result: anyhow::Result<Option<f64>>| {
            if let Err(error) = &result {
                warning_throttle.warn(format_args!("pressure: cannot read a signal: {error:#}"));
            }
            signal.update(now, result.ok().flatten())
        };
        let cpu = update_signal(&mut cpu_signal, cpu);
        let pool = update_signal(&mut pool_signal, pool);
        let down_dependency = runtime_config.dependencies.iter().find(|dependency| {
            !dependency.is_up()
                && settings.dependencies.iter().any(|name| name.0 == dependency.name)
        });
        let previous_level = level;
        let sample = PressureSample { cpu, pool, is_dependency_down: down_dependency.is_some() };
        level.update(now, sample, &options);
        let has_changed = |priority: Priority| {
            level.get_degraded_ratio(priority) != previous_level.get_degraded_ratio(priority)
        };
        if has_changed(Priority::Low) || has_changed(Priority::Normal) {
            shared.publish(|snapshot| snapshot.pressure = level);
        }
        for priority in [Priority::Low, Priority::Normal] {
            let name = priority.label();
            let is_degraded = level.get_degraded_ratio(priority) > 0.0;
            if is_degraded == (previous_level.get_degraded_ratio(priority) > 0.0) {
                continue;
            }
            let mut reason =
                format!("CPU is at {:.0}% and the pool at {:.0}%", cpu * 100.0, pool * 100.0);
            if let Some(dependency) = down_dependency {
                reason += &format!(", and {} is down", dependency.name);
            }
            let event = if is_degraded {
                Event::warning("pressure", name, "degrading", format!("routes degrade: {reason}"))
            } else {
                Event::info("pressure", name, "restored", format!("routes are back: {reason}"))
            };
            events.publish([event]);
        }
    }
}

/// Cumulative CPU time. Both fields have the same unit, which depends on the source.
#[derive(Clone, Copy)]
struct CpuTime {
    used: f64,
    available: f64,
}

/// Returns the CPU utilization since `previous`, and replaces `previous` with the new reading.
fn measure_cpu_utilization(
    source: &CpuSource,
    previous: &mut Option<CpuTime>,
) -> anyhow::Result<f64> {
    let current = match source {
        CpuSource::Host => read_host_cpu_time().context("/proc/stat")?,
        CpuSource::Cgroup(Some(directory)) => {
            read_cgroup_cpu_time(directory).with_context(|| directory.display().to_string())?
        }
        CpuSource::Cgroup(None) => find_own_cgroup()
            .and_then(|directory| read_cgroup_cpu_time(&directory))
            .context("this process's cgroup")?,
    };
    Ok(match previous.replace(current) {
        Some(previous) if previous.available < current.available => {
            (current.used - previous.used) / (current.available - previous.available)
        }
        _ => 0.0,
    })
}

/// Reads the host's CPU time in clock ticks. Idle and I/O wait ticks count as unused.
fn read_host_cpu_time() -> Option<CpuTime> {
    let stat = read_to_string("/proc/stat").ok()?;
    let ticks: Vec<f64> =
        stat.split_whitespace().skip(1).take(8).map_while(|field| field.parse().ok()).collect();
    let total_ticks: f64 = ticks.iter().sum();
    let idle_ticks = *ticks.get(3)?;
    let iowait_ticks = *ticks.get(4)?;
    Some(CpuTime { used: total_ticks - idle_ticks - iowait_ticks, available: total_ticks })
}

fn find_own_cgroup() -> Option<PathBuf> {
    let cgroups = read_to_string("/proc/self/cgroup").ok()?;
    let relative_path = cgroups.lines().find_map(|line| line.strip_prefix("0::/"))?;
    Some(Path::new("/sys/fs/cgroup").join(relative_path))
}

/// Reads a version 2 cgroup's CPU time in microseconds. The available time is determined by its
/// quota, or by the number of cores if it has none.
fn read_cgroup_cpu_time(directory: &Path) -> Option<CpuTime> {
    let stat = read_to_string(directory.join("cpu.stat")).ok()?;
    let used = stat.lines().find_map(|line| line.strip_prefix("usage_usec "))?.parse().ok()?;
    let quota_cores = read_to_string(directory.join("cpu.max")).ok().and_then(|cpu_max| {
        let (quota, period) = cpu_max.trim().split_once(' ')?;
        Some(quota.parse::<f64>().ok()? / period.parse::<f64>().ok()?)
    });
    let cores =
        quota_cores.or_else(|| Some(std::thread::available_parallelism().ok()?.get() as f64))?;
    Some(CpuTime { used, available: cores * (clock::now().as_nanos() / 1000) as f64 })
}

/// The utilization, where 1 is `gauge.full`. A counter of seconds gives its rate, which is `None`
/// until there are two scrapes to compare.
async fn read_gauge(gauge: &GaugeConfig, rate: &mut CounterRate) -> anyhow::Result<Option<f64>> {
    let GaugeConfig { url, metric, full } = gauge;
    let body = HttpClient::new(url)
        .get(MAX_SCRAPE_BYTES, SCRAPE_TIMEOUT)
        .await
        .with_context(|| url.to_string())?;
    let exposition = String::from_utf8_lossy(&body);
    let selector = &metric.0;
    ensure!(selector.select_values(&exposition).next().is_some(), "{url} has no {metric}");
    let value = if selector.is_counter(&exposition) {
        ensure!(
            selector.is_in_seconds(),
            "{metric} at {url} is a counter that does not measure seconds, so it gives no \
             utilization; name a gauge, or a counter such as process_cpu_seconds_total"
        );
        let samples = selector.select_samples(&exposition);
        let values =
            samples.map(|sample| (rustc_hash::FxBuildHasher.hash_one(sample.labels), sample.value));
        rate.record_scrape(clock::now(), values.collect())
    } else {
        selector.select_values(&exposition).reduce(f64::max)
    };
    Ok(value.map(|value| value / f64::from(full.get())))
}
