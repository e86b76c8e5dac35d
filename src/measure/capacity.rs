//! `seawall capacity`: searches for the knee, and compares it with a baseline.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{bail, ensure};
use clap::Args;
use seawall_lab::capacity::{CapacityResult, CapacityTest, GaugeSources, StepResult};
use seawall_lab::load::OPEN_LOOP_CONNECTIONS;
use seawall_lab::report::format_number;
use seawall_lab::{Protocol, Url, units};
use seawall_policy::capacity_search::BaselineComparison;
use seawall_text::Selector;
use serde_json::json;

use super::{
    DependencyCapacity, TrafficArguments, create_usage_error, listen_for_interrupt,
    split_name_value,
};
use crate::output_files::{check_writable, write_output_file};

#[derive(Args)]
#[command(after_help = "Examples:
  seawall capacity http://127.0.0.1:3000/ --p99 100ms --save knee.json --report knee.html
  seawall capacity http://127.0.0.1:3000/ --p99 100ms --baseline knee.json")]
pub(crate) struct CapacityArguments {
    #[command(flatten)]
    traffic: TrafficArguments,
    /// Latency target for the 99th percentile, such as 100ms
    #[arg(long, value_name = "TIME", value_parser = parse_duration_with_unit)]
    p99: Duration,
    /// Time limit of the search. Steps are shortened to fit
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = units::parse_duration)]
    max_time: Duration,
    /// Maximum number of requests per second
    #[arg(long, value_name = "RATE", value_parser = units::parse_rate)]
    max_rate: Option<f64>,
    /// Read CPU and memory usage from this process and its descendants
    #[arg(long)]
    pid: Option<i32>,
    /// Read CPU usage, memory usage and gauges from this Prometheus endpoint
    #[arg(long, value_name = "URL")]
    metrics: Option<Url>,
    /// Metric to report at each load level, such as 'go_gc_duration_seconds{quantile="1"}'
    #[arg(long, value_name = "METRIC", requires = "metrics")]
    gauge: Vec<Selector>,
    /// Counter of the calls to a dependency, such as db=queries_total
    #[arg(long, value_name = "NAME=METRIC", requires = "metrics", value_parser = CallCounter::parse)]
    calls: Vec<CallCounter>,
    /// A dependency's connection count and calls per second per connection, such as db=100x10
    #[arg(long, value_name = "NAME=NxRATE", value_parser = DependencyCapacity::parse)]
    dependency: Vec<DependencyCapacity>,
    /// Save the result, for --baseline and for `seawall plan`
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Compare with a saved result, and exit 1 on a regression beyond measurement noise
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// Write a self-contained HTML report
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// Value of `--calls`.
#[derive(Clone)]
struct CallCounter {
    dependency_name: String,
    selector: Selector,
}

impl CallCounter {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let (dependency_name, selector) = split_name_value(text)?;
        Ok(Self { dependency_name, selector: selector.parse()? })
    }
}

/// Rejects a number without a unit, because `--p99 100` is unlikely to mean seconds.
fn parse_duration_with_unit(text: &str) -> Result<Duration, &'static str> {
    if text.parse::<f64>().is_ok() {
        return Err("expected a duration with a unit, such as 100ms");
    }
    units::parse_duration(text)
}

pub(crate) async fn run(out: &mut impl Write, arguments: CapacityArguments) -> anyhow::Result<()> {
    let baseline = arguments.read_baseline()?;
    for path in arguments.save.iter().chain(&arguments.report) {
        check_writable(path)?;
    }
    let result = arguments.build_test().await?.run(listen_for_interrupt()?, print_step).await?;
    let comparison =
        baseline.as_ref().map(|baseline| result.to_bounds().compare_with(&baseline.to_bounds()));
    let comparison_text = baseline
        .as_ref()
        .zip(comparison)
        .map(|(baseline, comparison)| format_comparison(&result, baseline, comparison));

    let mut document = serde_json::to_value(&result)?;
    if let Some(baseline) = &baseline {
        document["baseline"] = json!({ "knee": baseline.knee, "regressed": comparison == Some(BaselineComparison::Worse) });
    }
    let print_result = if arguments.json {
        writeln!(out, "{document}")
    } else {
        print_report(out, &result, comparison_text.as_deref())
    };
    write_output_file(arguments.save.as_deref(), || format!("{document:#}\n"))?;
    write_output_file(arguments.report.as_deref(), || {
        result.render_html(comparison_text.as_deref())
    })?;
    // A failure takes precedence over a broken pipe, which would exit 0.
    match comparison {
        Some(BaselineComparison::Worse) => {
            bail!("the knee, {}/s, is below the baseline's", format_number(result.knee))
        }
        Some(BaselineComparison::Inconclusive) => {
            bail!("the search ended before it reached the baseline's knee")
        }
        _ if result.knee == 0.0 => bail!("no rate met the target p99={:?}", arguments.p99),
        _ => Ok(print_result?),
    }
}

impl CapacityArguments {
    fn read_baseline(&self) -> anyhow::Result<Option<CapacityResult>> {
        let Some(path) = &self.baseline else { return Ok(None) };
        let baseline = CapacityResult::from_file(path)?;
        ensure!(
            baseline.p99_target_ms == units::to_millis(self.p99),
            "{} was measured with --p99 {}ms: use the same target",
            path.display(),
            baseline.p99_target_ms
        );
        Ok(Some(baseline))
    }

    async fn build_test(&self) -> anyhow::Result<CapacityTest> {
        for DependencyCapacity { name, .. } in &self.dependency {
            if !self.calls.iter().any(|counter| counter.dependency_name == *name) {
                return Err(create_usage_error(format!(
                    "--dependency {name} requires --calls {name}=METRIC"
                )));
            }
        }
        let (target, mut scenario) = self.traffic.load_scenario().await?;
        scenario.connections.get_or_insert(OPEN_LOOP_CONNECTIONS);
        let metrics_endpoint = match &self.metrics {
            Some(url) => Some(self.traffic.resolve_target(url.clone(), Protocol::Http1).await?),
            None => None,
        };
        let call_counters = self
            .calls
            .iter()
            .map(|counter| (counter.dependency_name.clone(), counter.selector.clone()));
        let capacities = self
            .dependency
            .iter()
            .map(|dependency| (dependency.name.clone(), dependency.compute_total_rate()));
        Ok(CapacityTest {
            target,
            scenario,
            thread_count: self.traffic.threads,
            p99_target: self.p99,
            max_duration: self.max_time,
            max_rate: self.max_rate.unwrap_or(f64::INFINITY),
            gauge_sources: GaugeSources {
                pid: self.pid,
                metrics_endpoint,
                selectors: self.gauge.clone(),
                call_counters: call_counters.collect(),
            },
            dependency_capacities: capacities.collect(),
        })
    }
}

fn print_step(step: &StepResult) {
    if io::stderr().is_terminal() {
        let rate = format_number(step.rate);
        let p99 = format_number(step.latency_ms.p99);
        let _ = writeln!(
            io::stderr(),
            "{rate:>9} requests/s  p99 {p99:>6} ms  {}",
            step.describe_outcome()
        );
    }
}

fn format_comparison(
    result: &CapacityResult,
    baseline: &CapacityResult,
    comparison: BaselineComparison,
) -> String {
    let conclusion = match comparison {
        BaselineComparison::Worse => "a regression",
        BaselineComparison::WithinNoise => "within noise",
        BaselineComparison::Better => "an improvement",
        BaselineComparison::Inconclusive => "inconclusive because the search ended early",
    };
    let change_percent = (result.knee / baseline.knee - 1.0) * 100.0;
    let baseline_knee = format_number(baseline.knee);
    format!("Compared with the baseline's {baseline_knee}: {change_percent:+.1}%, {conclusion}.")
}

fn print_report(
    out: &mut impl Write,
    result: &CapacityResult,
    comparison: Option<&str>,
) -> io::Result<()> {
    writeln!(out, "{}", result.format_summary())?;
    for note in result.format_notes().iter().map(String::as_str).chain(comparison) {
        writeln!(out, "{note}")?;
    }
    for table in result.build_tables() {
        write!(out, "\n{table}")?;
    }
    Ok(())
}
