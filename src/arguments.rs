//! Top-level command-line arguments.

use std::fmt::Display;
use std::path::PathBuf;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{ArgGroup, Args, Parser, Subcommand};
use http::{HeaderName, HeaderValue, Method, Uri};
use seawall_gateway::{
    DEFAULT_ADMIN, DEFAULT_CONFIG_FILE, DEFAULT_LISTEN, EndpointAddress, HostPattern, ListenAddress,
};

use crate::check::CheckArguments;
use crate::ctl::CtlArguments;
use crate::init::InitArguments;
use crate::measure::{capacity, load, plan};

/// Reverse proxy that keeps a web service available under overload and failure, without tuning.
#[derive(Parser)]
#[command(version, after_help = "Example:\n  seawall run --to http://127.0.0.1:3000")]
pub(crate) struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

impl Arguments {
    /// Exits on a usage error. An invalid URL or header is redacted: it may contain a secret.
    pub(crate) fn parse_or_exit() -> Self {
        Self::try_parse().unwrap_or_else(|mut error| {
            let argument = error.get(ContextKind::InvalidArg).map(ToString::to_string);
            if error.kind() == ErrorKind::ValueValidation
                && argument.is_some_and(|name| name.contains("URL") || name.contains("HEADER"))
            {
                error.insert(ContextKind::InvalidValue, ContextValue::String("…".into()));
            }
            error.exit()
        })
    }
}

/// Creates an error that `main` reports like clap's usage errors, with exit code 2.
pub(crate) fn create_usage_error(message: impl Display) -> anyhow::Error {
    clap::Error::raw(ErrorKind::InvalidValue, format!("{message}\n")).into()
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run the gateway. SIGHUP reloads, SIGUSR2 upgrades, SIGTERM drains
    #[command(
        after_help = "Examples:\n  seawall run --to http://127.0.0.1:3000\n  seawall run --to http://127.0.0.1:3000 --domain example.com\n  seawall run -c seawall.toml"
    )]
    Run(RunArguments),
    /// Send a traffic surge to a built-in service, without and with Seawall
    #[command(after_help = "Examples:\n  seawall demo\n  seawall demo --stay")]
    Demo {
        /// Print only the result, as one JSON object
        #[arg(long)]
        json: bool,
        /// Keep running, with a dashboard whose buttons inject faults
        #[arg(long, conflicts_with = "json")]
        stay: bool,
        /// Listen address for the dashboard [default: a free port on 127.0.0.1]
        #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:0", hide_default_value = true)]
        admin: std::net::SocketAddr,
    },
    /// Write a minimal config file for a service
    #[command(after_help = "Example:\n  seawall init http://127.0.0.1:3000")]
    Init(InitArguments),
    /// Validate and lint a config file. Exit 1 if it is invalid
    #[command(after_help = "Example:\n  seawall check -c seawall.toml --strict")]
    Check(CheckArguments),
    /// Show how each stage of the gateway would process a request
    #[command(
        after_help = "Example:\n  seawall explain -c seawall.toml GET https://example.com/api/orders"
    )]
    Explain(ExplainArguments),
    /// Inspect a running gateway, or set runtime overrides on it and its fleet
    #[command(
        after_help = "Examples:\n  seawall ctl status\n  seawall ctl degrade search --for 10m"
    )]
    Ctl(CtlArguments),
    /// Generate load: like wrk and wrk2, from a scenario, or from an access log
    Load(load::LoadArguments),
    /// Find the knee: the highest rate that a service sustains within a latency target
    Capacity(capacity::CapacityArguments),
    /// Compute machine counts, thresholds and config from a peak rate and a knee
    Plan(plan::PlanArguments),
    /// Inject faults under load and measure recovery. Exit 1 if the drill fails
    Drill(crate::drill::DrillArguments),
    #[command(flatten)]
    Lead(crate::lead::LeadCommand),
    /// Print the JSON Schema of the config, for editors
    #[command(after_help = "Example:\n  seawall schema > seawall.schema.json")]
    Schema,
    /// Print completions for a shell
    #[command(after_help = "Example:\n  source <(seawall completions bash)")]
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages to a directory
    #[command(after_help = "Example:\n  seawall man /usr/local/share/man/man1")]
    Man {
        /// Output directory
        #[arg(value_name = "DIRECTORY")]
        output_directory: PathBuf,
    },
}

#[derive(Args)]
#[command(group = ArgGroup::new("config_source").required(true))]
pub(crate) struct RunArguments {
    /// Proxy to this upstream, without a config file
    #[arg(long, value_name = "URL", group = "config_source")]
    pub to: Option<EndpointAddress>,
    /// Serve this DNS name over HTTPS on ports 80 and 443, with a certificate from Let's Encrypt,
    /// whose terms of service are accepted. May be repeated
    #[arg(long, value_name = "NAME", conflicts_with_all = ["config", "listen"])]
    pub domain: Vec<HostPattern>,
    /// Run this config file
    #[arg(short, long, value_name = "FILE", group = "config_source")]
    pub config: Option<PathBuf>,
    /// Listen address for clients
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_LISTEN, conflicts_with = "config")]
    pub listen: ListenAddress,
    /// Listen address for probes, metrics and the admin API
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_ADMIN, conflicts_with = "config")]
    pub admin: ListenAddress,
    /// Reload when the config file is replaced
    #[arg(long, conflicts_with = "to")]
    pub watch: bool,
}

#[derive(Args)]
pub(crate) struct ExplainArguments {
    /// The config file
    #[arg(short, long, value_name = "FILE", default_value = DEFAULT_CONFIG_FILE)]
    pub config: PathBuf,
    /// Request method, such as GET or POST
    #[arg(value_parser = |text: &str| text.to_ascii_uppercase().parse::<Method>())]
    pub method: Method,
    /// Absolute URL or path of the request
    #[arg(value_parser = parse_url)]
    pub url: Uri,
    /// Request header, as "Name: value"
    #[arg(short = 'H', long, value_parser = parse_header)]
    pub header: Vec<(HeaderName, HeaderValue)>,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

fn parse_url(text: &str) -> Result<Uri, http::uri::InvalidUri> {
    if text.starts_with('/') || text.contains("://") {
        text.parse()
    } else {
        format!("http://{text}").parse()
    }
}

fn parse_header(text: &str) -> Result<(HeaderName, HeaderValue), &'static str> {
    let parse = |(name, value): (&str, &str)| name.parse().ok().zip(value.trim().parse().ok());
    text.split_once(':').and_then(parse).ok_or(r#"expected "Name: value""#)
}
