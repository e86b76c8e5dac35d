//! Arguments of `seawall ctl`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use seawall_gateway::ListenAddress;

#[derive(Args)]
pub(crate) struct CtlArguments {
    #[command(subcommand)]
    pub(super) command: CtlCommand,
    /// The gateway's config file, which locates its admin address and token [default:
    /// seawall.toml, if it exists and --admin is not given]
    #[arg(short, long, value_name = "FILE", global = true)]
    pub(super) config: Option<PathBuf>,
    /// The gateway's admin address [default: 127.0.0.1:9090]
    #[arg(long, value_name = "ADDR", global = true)]
    pub(super) admin: Option<ListenAddress>,
    /// Reason for the change, recorded in the history
    #[arg(long, visible_alias = "reason", value_name = "TEXT", global = true)]
    pub(super) why: Option<String>,
    /// Author of the change [default: your user name]
    #[arg(long, value_name = "NAME", global = true)]
    pub(super) who: Option<String>,
    /// Remove the override automatically after this duration, such as 30m
    #[arg(long = "for", value_name = "TIME", global = true)]
    pub(super) ttl: Option<String>,
    /// Print one JSON object
    #[arg(long, global = true)]
    pub(super) json: bool,
}

macro_rules! example {
    ($arguments:literal) => {
        concat!("Example:\n  seawall ctl ", $arguments)
    };
}

#[derive(Subcommand)]
pub(super) enum CtlCommand {
    /// Show what is wrong and what to do, then overrides, routes, upstreams and limits
    #[command(after_help = example!("status"))]
    Status,
    /// Reload the config file. Exit 1 with the diagnostic if it is rejected
    #[command(after_help = example!("reload"))]
    Reload,
    /// Show the top callers and request classes of the last minute
    #[command(after_help = example!("top"))]
    Top,
    /// Print an authenticated link to the dashboard
    #[command(after_help = example!("open"))]
    Open,
    /// Disable a route, so that its fallbacks respond
    #[command(after_help = example!("degrade comments 25% --for 30m --why 'database is slow'"))]
    Degrade {
        route: String,
        /// Percentage of callers, selected deterministically [default: 100%]
        share: Option<String>,
    },
    /// Re-enable a degraded route
    #[command(after_help = example!("restore comments"))]
    Restore { route: String },
    /// Disable a feature flag that applications query
    #[command(after_help = example!("switch recommendations 50%"))]
    Switch {
        name: String,
        /// Percentage of callers [default: 100%]
        share: Option<String>,
        /// Re-enable the feature
        #[arg(long, conflicts_with = "share")]
        reset: bool,
    },
    /// Apply or revert a plan defined in the config
    #[command(subcommand, after_help = example!("plan apply big-sale"))]
    Plan(PlanCommand),
    /// Remove responses from the cache
    #[command(after_help = example!("purge --prefix https://example.com/products"))]
    Purge {
        /// A URL, or a path on every host
        #[arg(value_name = "TARGET")]
        what: String,
        /// Treat the target as a path prefix
        #[arg(long)]
        prefix: bool,
        /// Treat the target as a cache tag
        #[arg(long, conflicts_with = "prefix")]
        tag: bool,
    },
    /// Override a rate limit
    #[command(after_help = example!("limit per-user 2/s --burst 10"))]
    Limit {
        name: String,
        #[arg(required_unless_present = "reset")]
        rate: Option<String>,
        /// Burst size [default: the rate's count]
        #[arg(long)]
        burst: Option<u32>,
        /// Restore the configured limit
        #[arg(long, conflicts_with_all = ["rate", "burst"])]
        reset: bool,
    },
    /// Make an upstream's admission control count rejections without enforcing them
    #[command(after_help = example!("observe app --for 1h"))]
    Observe {
        upstream: String,
        /// Enforce admission control again
        #[arg(long)]
        reset: bool,
    },
    /// Deny requests from an IP address or a CIDR range
    #[command(after_help = example!("deny 203.0.113.0/24 --for 24h"))]
    Deny {
        address: String,
        /// Allow the address again
        #[arg(long)]
        reset: bool,
    },
    /// Send no new requests to an endpoint or a zone
    #[command(after_help = example!("drain 10.0.0.2:3000"))]
    Drain {
        name: String,
        /// Treat the name as a zone
        #[arg(long)]
        zone: bool,
    },
    /// Return an endpoint or a zone to rotation, with slow start
    #[command(after_help = example!("undrain --zone b"))]
    Undrain {
        name: String,
        /// Treat the name as a zone
        #[arg(long)]
        zone: bool,
    },
    /// Pin a route's canary to a percentage of callers
    #[command(after_help = example!("canary web 0%"))]
    Canary {
        route: String,
        #[arg(required_unless_present = "reset")]
        share: Option<String>,
        /// Resume the configured rollout steps
        #[arg(long, conflicts_with = "share")]
        reset: bool,
    },
    /// Stream the access log as requests finish
    #[command(after_help = example!("tail route=checkout status=5xx"))]
    Tail {
        /// Access log field and the prefix that its value must have
        #[arg(value_name = "FIELD=PREFIX", value_parser = parse_filter)]
        filter: Vec<(String, String)>,
    },
    /// List, retry or drop dead-lettered deferred writes
    #[command(after_help = example!("deferred retry 17 18"))]
    Deferred {
        #[command(subcommand)]
        command: Option<DeferredCommand>,
    },
    /// Show each job's next scheduled time and recent runs
    #[command(after_help = example!("jobs"))]
    Jobs,
    /// Show recent state changes
    #[command(after_help = example!("events"))]
    Events,
    /// Show the audit log: each change with its author, time and reason
    #[command(after_help = example!("history"))]
    History,
    /// Revert a change
    #[command(after_help = example!("undo"))]
    Undo {
        /// Change ID from the history [default: the latest change that is not reverted]
        id: Option<String>,
    },
}

#[derive(Subcommand)]
pub(super) enum PlanCommand {
    /// Activate all of the plan's overrides
    #[command(after_help = example!("plan apply big-sale --for 2h"))]
    Apply { name: String },
    /// Remove all of the plan's overrides
    #[command(after_help = example!("plan revert big-sale"))]
    Revert { name: String },
}

#[derive(Subcommand)]
pub(super) enum DeferredCommand {
    /// Resend the writes, even though the upstream may have processed them
    #[command(after_help = example!("deferred retry --all"))]
    Retry(WriteSelector),
    /// Discard the writes permanently
    #[command(after_help = example!("deferred drop 17"))]
    Drop(WriteSelector),
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub(super) struct WriteSelector {
    pub(super) numbers: Vec<u64>,
    /// Select all dead-lettered writes
    #[arg(long)]
    all: bool,
}

fn parse_filter(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(field, prefix)| (field.into(), prefix.into()))
        .ok_or("expected FIELD=PREFIX")
}
