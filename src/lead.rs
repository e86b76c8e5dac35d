//! `seawall lead`: leader election with a Redis lease.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use clap::error::ErrorKind;
use clap::{Args, Subcommand};
use seawall_gateway::jobs;
use seawall_store::redis::{Options, Redis};

#[derive(Subcommand)]
pub(crate) enum LeadCommand {
    /// Run a command on the elected leader of several hosts, while it holds the lease
    #[command(
        after_help = "Example:\n  seawall lead mailer --redis redis://127.0.0.1:6379 -- ./send-mail"
    )]
    Lead(LeadArguments),
    /// Supervise a command on behalf of the lease holder
    #[command(hide = true)]
    Keep,
}

#[derive(Args)]
pub(crate) struct LeadArguments {
    /// Election name. Processes with the same name compete for one lease
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    name: String,
    /// URL of the Redis server that stores the lease
    #[arg(long, value_name = "URL", env = "SEAWALL_REDIS", hide_env_values = true)]
    redis: String,
    /// Lease TTL: the time until an unresponsive leader is replaced
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = jobs::parse_lease_duration)]
    lease: Duration,
    /// Prefix of all Redis keys
    #[arg(long, default_value = "seawall")]
    prefix: String,
    /// PEM file with the trusted CA certificates, for a rediss URL
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// Program and arguments. The environment variable SEAWALL_FENCE holds its fencing token
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

pub(crate) async fn run(command: LeadCommand) -> anyhow::Result<()> {
    let LeadCommand::Lead(LeadArguments { name, redis, lease, prefix, ca, command }) = command
    else {
        return jobs::run_supervisor().await;
    };
    // Parsed here, because clap would print an invalid URL including its password.
    let url = redis.parse().unwrap_or_else(|error| {
        clap::Error::raw(ErrorKind::ValueValidation, format!("--redis: {error}\n")).exit()
    });
    let redis = Redis::start(Options { prefix, ca_file: ca, ..Options::new(url) })?;
    std::process::exit(jobs::run_as_leader(&redis, &name, lease, command).await?)
}
