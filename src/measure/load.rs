//! `seawall load`: generates load and prints its summary.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use anyhow::bail;
use clap::Args;
use seawall_lab::load::{LoadConfig, LoadRun, LoadSummary, OPEN_LOOP_CONNECTIONS};
use seawall_lab::replay::{LogReader, ReplayStats};
use seawall_lab::report::{Table, format_number};
use seawall_lab::units;

use super::{TrafficArguments, create_usage_error, listen_for_interrupt};

/// Same as wrk's default.
const DEFAULT_DURATION: Duration = Duration::from_secs(10);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);
/// Lets a healthy service respond to the requests that are in flight at Ctrl-C.
const STOP_GRACE_PERIOD: Duration = Duration::from_millis(300);
const CLEAR_LINE: &str = "\r\x1b[K";

#[derive(Args)]
#[command(
    args_override_self = true,
    after_help = "Examples:
  seawall load -t2 -c100 -d30s http://127.0.0.1:8080/
  seawall load -c100 -R2k --latency http://127.0.0.1:8080/
  seawall load --scenario sale.toml http://127.0.0.1:8080
  seawall load --replay access.log.gz --speed 10 http://127.0.0.1:8080"
)]
pub(crate) struct LoadArguments {
    #[command(flatten)]
    traffic: TrafficArguments,
    /// Duration of the run [default: 10s, or until the stages or the log end]
    #[arg(short, long, value_name = "TIME", value_parser = units::parse_duration)]
    duration: Option<Duration>,
    /// Total requests per second, open-loop [default: closed loop, as fast as responses arrive]
    #[arg(short = 'R', long, value_parser = units::parse_rate)]
    rate: Option<f64>,
    /// Request timeout [default: 2s]
    #[arg(short = 'T', long, value_name = "TIME", value_parser = units::parse_duration)]
    timeout: Option<Duration>,
    /// Print more percentiles
    #[arg(short = 'L', long)]
    latency: bool,
    /// Replay an access log: common, combined, HAProxy, AWS ALB, Caddy or Seawall's JSON; plain or gzip
    #[arg(long, value_name = "LOG", conflicts_with_all = ["rate", "scenario"])]
    replay: Option<PathBuf>,
    /// Replay speed multiplier, or "max" [default: 1]
    #[arg(long, value_name = "N", requires = "replay", value_parser = parse_speed)]
    speed: Option<f64>,
    /// Also replay write requests, with empty bodies
    #[arg(long, requires = "replay")]
    writes: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[arg(short, long, hide = true)]
    script: Option<PathBuf>,
}

fn parse_speed(text: &str) -> Result<f64, &'static str> {
    if text == "max" { Ok(f64::INFINITY) } else { units::parse_number(text.trim_end_matches('x')) }
}

pub(crate) async fn run(out: &mut impl Write, arguments: LoadArguments) -> anyhow::Result<()> {
    let config = arguments.build_config().await?;
    let url = config.target.url.clone();
    let interrupt = listen_for_interrupt()?;
    let mut load_run = config.start()?;
    report_progress(&mut load_run, interrupt).await;
    let summary = load_run.finish().await?;
    if arguments.json {
        writeln!(out, "{}", serde_json::to_string(&summary)?)?;
    } else {
        let suffix = if summary.interrupted { ", interrupted" } else { "" };
        writeln!(out, "{url} for {} s{suffix}\n", format_number(summary.seconds))?;
        print_summary(out, &summary, arguments.latency)?;
    }
    match summary.first_error {
        Some(error) if summary.sent == 0 => bail!("no request reached {url}: {error}"),
        _ => Ok(()),
    }
}

impl LoadArguments {
    async fn build_config(&self) -> anyhow::Result<LoadConfig> {
        if self.script.is_some() {
            return Err(create_usage_error(
                "Lua scripts are not supported. For methods, bodies and a request mix use \
                 --scenario FILE; for recorded traffic use --replay LOG",
            ));
        }
        let (target, mut scenario) = self.traffic.load_scenario().await?;
        let open_log = |path| LogReader::open(path, self.speed.unwrap_or(1.0), self.writes);
        let replay = self.replay.as_deref().map(open_log).transpose()?;
        scenario.rate = self.rate.or(scenario.rate);
        scenario.timeout = self.timeout.or(scenario.timeout);
        let stages_duration = scenario.sum_stage_durations();
        let default_duration = stages_duration.or(replay.is_none().then_some(DEFAULT_DURATION));
        scenario.duration = self.duration.or(scenario.duration).or(default_duration);
        let has_scenario_rate = self.traffic.scenario.is_some() && scenario.rate.is_some();
        let is_timed_replay = replay.is_some() && self.speed.is_none_or(f64::is_finite);
        if has_scenario_rate || stages_duration.is_some() || is_timed_replay {
            scenario.connections.get_or_insert(OPEN_LOOP_CONNECTIONS);
        }
        Ok(LoadConfig {
            target,
            scenario,
            replay,
            thread_count: self.traffic.threads,
            report_interval: PROGRESS_INTERVAL,
        })
    }
}

/// Updates a progress line, if stderr is a terminal, until the run finishes. Stops the run if
/// `interrupt` resolves first.
async fn report_progress(load_run: &mut LoadRun, interrupt: impl Future<Output = ()>) {
    let mut interrupt = pin!(interrupt);
    let mut elapsed = Duration::ZERO;
    let is_terminal = io::stderr().is_terminal() && std::env::var("TERM").as_deref() != Ok("dumb");
    let print_progress = |line: &str| {
        if is_terminal {
            let _ = write!(io::stderr(), "{CLEAR_LINE}{line}");
        }
    };
    loop {
        let interval = tokio::select! {
            interval = load_run.next_interval() => interval,
            () = &mut interrupt => None,
        };
        let Some(interval) = interval else { break };
        let rate =
            interval.stats.count_finished() as f64 / (interval.end_offset - elapsed).as_secs_f64();
        elapsed = interval.end_offset;
        print_progress(&format!(
            "{} s  {} requests/s  p99 {} ms  {} unsuccessful",
            elapsed.as_secs(),
            format_number(rate),
            format_number(interval.stats.summarize_latency().p99),
            load_run.total_stats().count_finished() - load_run.total_stats().count_successes(),
        ));
    }
    if !load_run.is_finished() {
        load_run.stop_handle().stop(STOP_GRACE_PERIOD);
    }
    print_progress("");
}

fn print_summary(
    out: &mut impl Write,
    summary: &LoadSummary,
    all_percentiles: bool,
) -> io::Result<()> {
    let mut print_line = |label: &str, text: String| writeln!(out, "{label:14}{text}");
    let [planned, completed, failed, never_sent, sent] =
        [summary.planned, summary.requests, summary.failed, summary.never_sent, summary.sent]
            .map(|count| format_number(count as f64));
    let breakdown = format!("{completed} completed + {failed} failed + {never_sent} never sent");
    print_line("Requests:", format!("{planned} planned = {breakdown}"))?;
    print_line("Requests/sec:", format!("{:.2}", summary.rate))?;
    if !summary.status.is_empty() {
        print_line("Statuses:", format_counts(&summary.status))?;
    }
    if summary.failed > 0 {
        let timeouts = (summary.timeouts > 0).then_some((&"timeout", &summary.timeouts));
        print_line("Failures:", format_counts(timeouts.into_iter().chain(&summary.error_kinds)))?;
    }
    if let Some(error) = &summary.first_error {
        print_line("First error:", error.clone())?;
    }
    if summary.retries > 0 {
        let amplification = summary.amplification;
        print_line("Retries:", format!("{sent} sent in total, amplification {amplification:.2}×"))?;
    }
    if let Some(replay_stats) = &summary.log {
        print_line("Log:", format_replay_stats(replay_stats))?;
    }
    let latency = &summary.latency_ms;
    let mut columns = vec![("p50", latency.p50)];
    if all_percentiles {
        columns.extend([("p75", latency.p75), ("p90", latency.p90)]);
    }
    columns.extend([("p95", latency.p95), ("p99", latency.p99), ("p99.9", latency.p999)]);
    columns.extend([("max", latency.max), ("mean", latency.mean)]);
    let mut table =
        Table::new(["Latency"].into_iter().chain(columns.iter().map(|(header, _)| *header)));
    table.add_numeric_row("ms", columns.iter().map(|(_, value)| Some(*value)));
    write!(out, "\n{table}")?;
    for warning in &summary.warnings {
        writeln!(out, "\n{warning}")?;
    }
    Ok(())
}

fn format_counts<'a>(counts: impl IntoIterator<Item = (impl Display, &'a u64)>) -> String {
    let items = counts
        .into_iter()
        .map(|(label, count)| format!("{label} ×{}", format_number(*count as f64)));
    items.collect::<Vec<_>>().join(", ")
}

fn format_replay_stats(stats: &ReplayStats) -> String {
    let unreadable_label =
        format!("unreadable (first at line {})", stats.first_unreadable_line.unwrap_or(0));
    let counts = [
        ("lines", &stats.lines),
        (&unreadable_label, &stats.unreadable),
        ("writes skipped", &stats.writes_skipped),
        ("out of order", &stats.out_of_order),
        ("long gaps skipped", &stats.gaps_skipped),
    ];
    format_counts(counts.into_iter().filter(|(_, count)| **count > 0))
}
