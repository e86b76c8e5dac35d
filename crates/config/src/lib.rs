//! The config file: its keys, their defaults, and diagnostics with source spans.
//!
//! Each value is validated as it is parsed. Constraints that involve several values, or other
//! files, are validated when the runtime config is built. The doc comments on the config structs
//! become the JSON Schema's descriptions.

#![warn(missing_docs)]

mod acme;
mod address;
mod auth;
mod cache;
mod content;
mod degrade;
pub mod dependency;
mod header_rules;
pub mod host;
mod http_url;
pub mod job;
pub mod path;
mod rate_limit;
mod redaction;
mod request_key;
mod resilience;
mod route;
mod scalars;
mod serde_wrappers;
mod slo;
mod source;
pub mod template;
mod tracing;
mod upstream;

use std::collections::BTreeMap;
use std::num::{NonZeroU16, NonZeroU32};
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use acme::*;
pub use address::{EndpointAddress, ListenAddress};
pub use address::{HostAddress, HostPattern, IpNetwork};
pub use auth::*;
pub use cache::*;
pub use content::*;
pub use degrade::*;
pub use header_rules::*;
pub use http_url::HttpUrl;
pub use rate_limit::*;
pub use redaction::is_secret_name;
pub use request_key::RequestKey;
pub use resilience::*;
pub use route::*;
pub use scalars::*;
pub use serde_wrappers::{OneOrMany, ScalarOrTable, SpannedValue};
pub use slo::*;
pub use source::{AdminSettings, ConfigError, ConfigSource};
pub use source::{Diagnostic, suggest_name};
pub use tracing::TracingConfig;
pub use upstream::*;

/// A Seawall config file.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The listeners that clients connect to: one, or a list.
    #[serde(default = "default_listen")]
    #[schemars(extend("default" = DEFAULT_LISTEN))]
    pub listen: SpannedValue<OneOrMany<ScalarOrTable<ListenAddress, ListenerConfig>>>,
    /// The address that serves health probes, metrics and the admin API.
    #[serde(default = "default_admin")]
    pub admin: SpannedValue<ListenAddress>,
    /// Public DNS names by which the admin port may be reached.
    #[serde(default)]
    pub admin_hosts: OneOrMany<HostPattern>,
    /// The number of worker threads. The default is the number of available cores.
    pub workers: Option<SpannedValue<NonZeroU16>>,
    /// The zone of this gateway, which prefers endpoints in the same zone.
    pub zone: Option<ResourceName>,
    /// The part of a request that identifies its caller. The default is Authorization, then
    /// X-Api-Key, then the client's address.
    pub caller: Option<RequestKey>,
    /// The directory for the admin token and all persistent state.
    pub state_dir: Option<SpannedValue<PathBuf>>,
    /// The addresses and CIDR ranges of proxies that are trusted to report the client's address.
    #[serde(default)]
    pub trusted_proxies: OneOrMany<IpNetwork>,
    /// The forwarding headers that trusted proxies set or overwrite, besides X-Forwarded-For.
    #[serde(default = "default_trusted_headers")]
    #[schemars(extend("default" = "x-forwarded-proto"))]
    pub trusted_headers: OneOrMany<ConfigHeaderName>,
    /// Client addresses and CIDR ranges to reject.
    #[serde(default)]
    pub deny: OneOrMany<IpNetwork>,
    /// A file with additional entries for `deny`.
    pub deny_file: Option<SpannedValue<PathBuf>>,
    /// Client addresses and CIDR ranges to accept. If any are listed, all others are rejected.
    #[serde(default)]
    pub allow: OneOrMany<IpNetwork>,
    /// A file with additional entries for `allow`.
    pub allow_file: Option<SpannedValue<PathBuf>>,
    /// Allow `seawall drill` to inject faults.
    #[serde(default)]
    pub drills: bool,
    /// The names of the rate limits that apply to every route.
    #[serde(default)]
    pub limits: SpannedValue<OneOrMany<ResourceName>>,
    /// Redirect plain HTTP requests to HTTPS. The default is to do so if `[acme]` is set.
    pub https_redirect: Option<SpannedValue<bool>>,
    /// Compress responses with zstd, brotli or gzip, on each route that does not override it.
    #[serde(default)]
    pub compression: bool,
    /// A directory with pages such as 503.html, which replace the built-in error pages.
    pub error_pages: Option<SpannedValue<PathBuf>>,
    /// Changes to the headers of requests, which every route inherits.
    #[serde(default)]
    pub request_headers: SpannedValue<HeaderRulesConfig>,
    /// Changes to the headers of responses, which every route inherits.
    #[serde(default)]
    pub response_headers: SpannedValue<HeaderRulesConfig>,
    /// The limits on all buffered request and response bodies.
    #[serde(default)]
    pub buffers: BufferConfig,
    /// Obtains and renews a certificate through ACME.
    pub acme: Option<SpannedValue<AcmeConfig>>,
    /// Verifies bearer tokens, so that their claims can be keys.
    pub jwt: Option<SpannedValue<JwtConfig>>,
    /// The Redis for state that the fleet shares. Without it, all state is local.
    pub redis: Option<SpannedValue<RedisConfig>>,
    /// Settings of the response cache, which all routes share.
    #[serde(default)]
    pub cache: CacheConfig,
    /// Size limits for deferred writes.
    #[serde(default)]
    pub defer: DeferConfig,
    /// Storage of idempotency records.
    #[serde(default)]
    pub dedupe: DedupeStoreConfig,
    /// Resource signals that degrade routes in order of priority.
    pub pressure: Option<PressureConfig>,
    /// The receivers of alerts.
    #[serde(default)]
    pub alerts: AlertsConfig,
    /// Settings of the lint rules of `seawall check`.
    #[serde(default)]
    pub review: LintConfig,
    /// The catalogue of failure modes.
    #[serde(default)]
    pub failure: Vec<SpannedValue<FailureModeConfig>>,
    /// Plans for `seawall ctl plan`, by name.
    #[serde(default)]
    pub plan: BTreeMap<ResourceName, PlanConfig>,
    /// The rate limits, by name.
    #[serde(default)]
    pub limit: BTreeMap<ResourceName, SpannedValue<RateLimitConfig>>,
    /// Certificates for TLS listeners, selected by the client's server name (SNI).
    #[serde(default)]
    pub certificate: Vec<SpannedValue<CertificateConfig>>,
    /// Limits and timeouts for client connections.
    #[serde(default)]
    pub clients: DownstreamConfig,
    /// The timing of graceful shutdown.
    #[serde(default)]
    pub drain: DrainConfig,
    /// The access log. Without this table, none is written.
    pub access_log: Option<SpannedValue<AccessLogConfig>>,
    /// The export of OpenTelemetry spans. Without this table, none are created.
    pub tracing: Option<TracingConfig>,
    /// The upstream services, by name.
    #[serde(default)]
    pub upstream: BTreeMap<ResourceName, SpannedValue<UpstreamConfig>>,
    /// The databases, brokers and other services that upstreams depend on, by name.
    #[serde(default)]
    pub dependency: BTreeMap<ResourceName, SpannedValue<dependency::DependencyConfig>>,
    /// Scheduled jobs, by name. One gateway of the fleet runs each tick.
    #[serde(default)]
    pub job: BTreeMap<ResourceName, SpannedValue<job::JobConfig>>,
    /// The routes, which match requests and determine how they are handled.
    #[serde(default)]
    pub route: Vec<SpannedValue<RouteConfig>>,
}

/// The config file that commands read unless they are given one.
pub const DEFAULT_CONFIG_FILE: &str = "seawall.toml";
/// The default address for client connections.
pub const DEFAULT_LISTEN: &str = "127.0.0.1:8080";
/// The default address of the admin port.
pub const DEFAULT_ADMIN: &str = "127.0.0.1:9090";

fn default_trusted_headers() -> OneOrMany<ConfigHeaderName> {
    OneOrMany(vec![parse_literal("x-forwarded-proto")])
}

fn default_listen() -> SpannedValue<OneOrMany<ScalarOrTable<ListenAddress, ListenerConfig>>> {
    SpannedValue::without_span(OneOrMany(vec![ScalarOrTable::new(
        parse_literal::<ListenAddress>(DEFAULT_LISTEN).into(),
    )]))
}

fn default_admin() -> SpannedValue<ListenAddress> {
    SpannedValue::without_span(parse_literal(DEFAULT_ADMIN))
}

/// Generates the JSON Schema of the config file, for editors.
pub fn generate_schema() -> serde_json::Value {
    schemars::schema_for!(Config).to_value()
}

/// A listener for client connections.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListenerConfig {
    /// The address to listen on: "IP:PORT" or "unix:PATH".
    pub address: ListenAddress,
    /// Serve TLS, with the certificates in `[[certificate]]`.
    #[serde(default)]
    pub tls: bool,
    /// Require a PROXY protocol header, and accept connections only from `trusted_proxies`.
    #[serde(default)]
    pub proxy_protocol: bool,
}

impl From<ListenAddress> for ListenerConfig {
    fn from(address: ListenAddress) -> Self {
        Self { address, tls: false, proxy_protocol: false }
    }
}

/// A server certificate for TLS listeners.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CertificateConfig {
    /// A PEM file with the certificate and its chain.
    pub cert: PathBuf,
    /// A PEM file with the private key.
    pub key: PathBuf,
}

/// Limits and timeouts for client connections.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DownstreamConfig {
    /// The maximum number of concurrent connections. The default is half of the process's limit on
    /// open files.
    pub max_connections: Option<NonZeroU32>,
    /// The timeout for a handshake, and for receiving the complete head of a request.
    pub head_timeout: NonZeroDuration,
    /// The timeout for a connection with no request in flight.
    pub idle_timeout: NonZeroDuration,
    /// The timeout for a client that stops sending its request body or reading its response.
    pub stall_timeout: NonZeroDuration,
    /// Whether to forward interim responses, such as 103. The default is to forward them unless the
    /// request came through another proxy.
    pub interim_responses: Option<bool>,
    /// The largest request body. The default is no limit.
    pub max_body: Option<Size>,
}

impl Default for DownstreamConfig {
    fn default() -> Self {
        Self {
            max_connections: None,
            head_timeout: parse_literal("15s"),
            // Exceeds the 60 s idle timeout of cloud load balancers, so that they close first.
            idle_timeout: parse_literal("75s"),
            stall_timeout: parse_literal("60s"),
            interim_responses: None,
            max_body: None,
        }
    }
}

/// The limits on all buffered request and response bodies of the process.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct BufferConfig {
    /// The limit on memory. Slow clients may take half of it.
    pub memory: Size,
    /// The limit on the temporary file.
    pub disk: Size,
}

impl Default for BufferConfig {
    fn default() -> Self {
        Self { memory: parse_literal("256MiB"), disk: parse_literal("4GiB") }
    }
}

/// The timing of graceful shutdown after SIGTERM.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DrainConfig {
    /// How long new requests are still served after the readiness probe starts to fail.
    pub delay: ConfigDuration,
    /// The time from the signal until the process exits, even with requests in flight.
    pub deadline: NonZeroDuration,
}

impl Default for DrainConfig {
    fn default() -> Self {
        Self { delay: parse_literal("5s"), deadline: parse_literal("30s") }
    }
}

/// The access log, with one line for each request.
#[derive(Debug, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AccessLogConfig {
    /// The file to append to, or "-" for standard output.
    pub path: PathBuf,
    /// The format of each line.
    pub format: LogFormat,
}

impl Default for AccessLogConfig {
    fn default() -> Self {
        Self { path: "-".into(), format: LogFormat::Json }
    }
}

keywords!(
    /// The format of the access log.
    LogFormat {
        /// One JSON object on each line.
        Json = "json",
        /// The Combined Log Format of Apache and nginx.
        Combined = "combined",
    }
);
