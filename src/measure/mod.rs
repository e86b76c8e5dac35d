//! The `load`, `capacity` and `plan` commands, and their shared arguments.

pub(crate) mod capacity;
pub(crate) mod load;
pub(crate) mod plan;

use std::path::PathBuf;

use clap::Args;
use seawall_lab::scenario::Scenario;
use seawall_lab::{Headers, LoadTarget, Protocol, Roots, Url, units};
use tokio::signal::unix::{SignalKind, signal};

use crate::arguments::create_usage_error;

#[derive(Args)]
pub(crate) struct TrafficArguments {
    /// Target URL of all requests
    #[arg(required_unless_present = "scenario")]
    url: Option<Url>,
    /// Number of worker threads
    #[arg(short, long, value_name = "N", default_value = "2", value_parser = units::parse_count)]
    threads: usize,
    /// Maximum number of requests in flight [default: 10 for plain load, else 4096]
    #[arg(short, long, value_name = "N", value_parser = units::parse_count)]
    connections: Option<usize>,
    /// Header for every request, as "Name: value"
    #[arg(short = 'H', long)]
    header: Vec<String>,
    /// TOML file that describes the traffic
    #[arg(long, value_name = "FILE")]
    scenario: Option<PathBuf>,
    /// Use HTTP/2, with or without TLS
    #[arg(long)]
    http2: bool,
    /// Trust this certificate authority instead of the system's
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// Skip certificate verification, as wrk does
    #[arg(short = 'k', long, conflicts_with = "ca")]
    insecure: bool,
}

impl TrafficArguments {
    /// Returns the resolved target and the scenario. Flags take precedence over the scenario file.
    async fn load_scenario(&self) -> anyhow::Result<(LoadTarget, Scenario)> {
        let mut scenario = match &self.scenario {
            Some(path) => Scenario::from_file(path)?,
            None => Scenario::default(),
        };
        let headers = Headers::parse(&self.header)
            .map_err(|error| create_usage_error(format!("-H: {error}")))?;
        scenario.headers = scenario.headers.with_overrides(&headers);
        scenario.connections = self.connections.or(scenario.connections);
        let url = self.url.clone().or(scenario.url.take());
        let url = url.ok_or_else(|| {
            create_usage_error("a URL is required, as an argument or as the scenario's `url`")
        })?;
        let protocol = if self.http2 { Protocol::Http2 } else { Protocol::Http1 };
        Ok((self.resolve_target(url, protocol).await?, scenario))
    }

    async fn resolve_target(&self, url: Url, protocol: Protocol) -> anyhow::Result<LoadTarget> {
        let default_roots = if self.insecure { Roots::NoVerification } else { Roots::System };
        LoadTarget::resolve(url, protocol, self.ca.as_deref().map_or(default_roots, Roots::File))
            .await
    }
}

/// Returns a future that resolves on SIGINT or SIGTERM. The handlers are registered by this call,
/// not by the first poll.
pub(crate) fn listen_for_interrupt() -> std::io::Result<impl Future<Output = ()>> {
    let mut sigint = signal(SignalKind::interrupt())?;
    let mut sigterm = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = sigint.recv() => {}
            _ = sigterm.recv() => {}
        }
    })
}

/// Splits `NAME=VALUE`. The name must be valid as a bare TOML key.
fn split_name_value(text: &str) -> Result<(String, String), &'static str> {
    let is_key_character =
        |character: char| character.is_ascii_alphanumeric() || matches!(character, '-' | '_');
    match text.split_once('=') {
        Some((name, value)) if !name.is_empty() && name.chars().all(is_key_character) => {
            Ok((name.into(), value.into()))
        }
        _ => Err("expected NAME=…, with a name of letters, digits, - and _"),
    }
}

/// A dependency's capacity, parsed from `db=100x10` or `db=1000`.
#[derive(Clone)]
struct DependencyCapacity {
    name: String,
    connection_count: Option<f64>,
    /// Calls per second: per connection if `connection_count` is set, otherwise in total.
    rate: f64,
}

impl DependencyCapacity {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let (name, value) = split_name_value(text)?;
        let Some((connection_count, rate)) = value.split_once(['x', '×', '*']) else {
            return Ok(Self { name, connection_count: None, rate: units::parse_rate(&value)? });
        };
        let connection_count = units::parse_number(connection_count)?;
        Ok(Self { name, connection_count: Some(connection_count), rate: units::parse_rate(rate)? })
    }

    fn compute_total_rate(&self) -> f64 {
        self.connection_count.unwrap_or(1.0) * self.rate
    }
}
