//! `seawall demo`: runs the same surge without and with a gateway, and compares the results.

use std::io::{self, Write};
use std::net::SocketAddr;

use anyhow::bail;
use seawall_gateway::{ConfigSource, Gateway, ListenAddress, RunOptions};
use seawall_lab::demo::{
    BASELINE_RATE, CHECKOUT_PATH, CLIENT_TIMEOUT, DemoUpstream, InteractiveDemo, SESSION_PATHS,
    SURGE_RATE, SurgeStats, SurgeSummary, run_surge,
};
use serde_json::json;
use tempfile::TempDir;

const RESPONSES_PER_BAR_CHARACTER: u32 = 16;
/// The report mentions skipped requests only above this ratio of the surge.
const MAX_UNREPORTED_SKIP_RATIO: f64 = 0.05;

pub(crate) async fn run(
    out: &mut impl Write,
    json: bool,
    admin_address: SocketAddr,
) -> anyhow::Result<()> {
    let direct_upstream = DemoUpstream::start()?;
    let proxied_upstream = DemoUpstream::start()?;
    let endpoint = proxied_upstream.address.to_string();
    let (gateway, gateway_address, _state_directory) = start_gateway(
        admin_address,
        toml::toml! {
            [upstream.shop]
            endpoints = [endpoint]
            [[route]]
            path = CHECKOUT_PATH
            upstream = "shop"
            priority = "critical"
            [[route]]
            upstream = "shop"
        },
    )
    .await?;

    let progress: &mut dyn Write = if json { &mut io::sink() } else { out };
    writeln!(
        progress,
        "The upstream has {} workers, and a request occupies one for about {:?}.",
        DemoUpstream::WORKER_COUNT,
        DemoUpstream::SERVICE_TIME
    )?;
    writeln!(
        progress,
        "Traffic rises from {} to {} requests per second. The client timeout is {:?}.",
        BASELINE_RATE, SURGE_RATE, CLIENT_TIMEOUT
    )?;
    writeln!(
        progress,
        "A visitor's session is {} requests, of which the last is a checkout. One failure ends it.",
        SESSION_PATHS.len()
    )?;
    writeln!(progress, "Dashboard: {}", gateway.create_dashboard_link())?;
    let direct_summary =
        run_and_print(progress, "Without Seawall", direct_upstream.address).await?;
    drop(direct_upstream);
    let title = "With Seawall, configured only with /checkout as critical";
    let proxied_summary = run_and_print(progress, title, gateway_address).await?;

    if json {
        writeln!(out, "{}", json!({ "without": direct_summary, "with": proxied_summary }))?;
    } else {
        print_comparison(out, &direct_summary, &proxied_summary)?;
    }
    Ok(())
}

/// Runs `seawall demo --stay` until Ctrl-C.
pub(crate) async fn run_interactive(
    out: &mut impl Write,
    admin_address: SocketAddr,
) -> anyhow::Result<()> {
    let demo = InteractiveDemo::start()?;
    let [first, second, third] = demo.addresses.map(|address| address.to_string());
    let (gateway, gateway_address, _state_directory) = start_gateway(admin_address, toml::toml! {
        [upstream.shop]
        endpoints = [{ address = first, zone = "a" }, { address = second, zone = "a" }, { address = third, zone = "b" }]
        health = { path = "/healthz" }
        [[route]]
        name = "checkout"
        path = CHECKOUT_PATH
        upstream = "shop"
        priority = "critical"
        objective = { outage = "30m" }
        [[route]]
        name = "feed"
        upstream = "shop"
        [[route]]
        name = "recommendations"
        path = "/recommendations"
        upstream = "shop"
        priority = "low"
        fallback = { body = "[]" }
    }).await?;
    writeln!(
        out,
        "Open the dashboard and use its buttons to inject faults. Ctrl-C ends the demo.\n{}",
        gateway.create_dashboard_link()
    )?;
    tokio::select! {
        result = demo.run(gateway_address, gateway.register_buttons(&InteractiveDemo::BUTTON_LABELS)) => Ok(result?),
        result = tokio::signal::ctrl_c() => Ok(result?),
    }
}

/// Starts a gateway on an ephemeral port. Dropping the `TempDir` deletes its state directory.
async fn start_gateway(
    admin_address: SocketAddr,
    mut config: toml::Table,
) -> anyhow::Result<(Gateway, SocketAddr, TempDir)> {
    let state_directory = tempfile::tempdir()?;
    let state_path = state_directory.path().display().to_string();
    let admin = admin_address.to_string();
    config.extend(toml::toml! {
        listen = "127.0.0.1:0"
        admin = admin
        workers = 1
        trusted_proxies = "127.0.0.1"
        state_dir = state_path
    });
    let gateway =
        Gateway::start(&ConfigSource::from_text(config.to_string()), RunOptions::default()).await?;
    let [ListenAddress::Tcp(address)] = gateway.get_listen_addresses()[..] else {
        bail!("the demo gateway has no TCP listener");
    };
    Ok((gateway, address, state_directory))
}

/// Runs the surge against `address`, and prints one row per second.
async fn run_and_print(
    out: &mut dyn Write,
    title: &str,
    address: SocketAddr,
) -> io::Result<SurgeSummary> {
    writeln!(out, "\n{title}\nsecond   sent  refused  timeouts  served")?;
    let mut second = 0;
    let print_row = |&SurgeStats { sent, refused, lost, served, .. }: &SurgeStats| {
        second += 1;
        let bar = "█".repeat(served.div_ceil(RESPONSES_PER_BAR_CHARACTER) as usize);
        writeln!(out, "{second:6} {sent:6} {refused:8} {lost:9} {served:7} {bar}")
    };
    run_surge(address, print_row).await
}

fn print_comparison(
    out: &mut impl Write,
    direct: &SurgeSummary,
    proxied: &SurgeSummary,
) -> io::Result<()> {
    type StatFormatter = fn(&SurgeSummary) -> String;
    let rows: [(_, StatFormatter); 6] = [
        ("Served per second in the surge", |run| {
            (run.during.served / run.during.seconds).to_string()
        }),
        ("  timed out", |run| format_percent(run.during.lost, run.during.sent)),
        ("  median latency when served", |run| {
            run.during
                .compute_median_latency()
                .map_or("-".into(), |latency| format!("{latency:.0?}"))
        }),
        ("Sessions completed in the surge", |run| run.during.sessions_completed.to_string()),
        ("  of those that began", |run| {
            let SurgeStats { sessions_completed, sessions_interrupted, .. } = run.during;
            format_percent(sessions_completed, sessions_completed + sessions_interrupted)
        }),
        ("Served after the surge", |run| format_percent(run.after.served, run.after.sent)),
    ];
    writeln!(out, "\n{:31} {:>8} {:>13}", "", "without", "with Seawall")?;
    for (label, format_stat) in rows {
        writeln!(out, "{label:31} {:>8} {:>13}", format_stat(direct), format_stat(proxied))?;
    }
    let skipped_count = direct.during.skipped + proxied.during.skipped;
    let scheduled_count = skipped_count + direct.during.sent + proxied.during.sent;
    if f64::from(skipped_count) > MAX_UNREPORTED_SKIP_RATIO * f64::from(scheduled_count) {
        let share = format_percent(skipped_count, scheduled_count);
        writeln!(out, "\nThis machine lacked the CPU to send {share} of the surge's requests.")?;
    }
    writeln!(out, "\nInject faults yourself:   seawall demo --stay")?;
    writeln!(out, "Protect your own service: seawall run --to http://127.0.0.1:3000")
}

fn format_percent(count: u32, total: u32) -> String {
    format!("{:.0}%", 100.0 * f64::from(count) / f64::from(total.max(1)))
}
