//! Settings of upstreams and their endpoints.

use std::num::NonZeroU16;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    BreakerConfig, ConcurrencyLimit, ConfigDuration, EndpointAddress, HealthCheckConfig,
    NonZeroDuration, OneOrMany, Rate, Ratio, RequestKey, ResourceName, RetryConfig, ScalarOrTable,
    ShardConfig, SpannedValue, keywords, parse_literal,
};

/// An upstream service and its endpoints.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct UpstreamConfig {
    /// The instances of the service. A DNS name expands to all of its addresses.
    pub endpoints: OneOrMany<ScalarOrTable<EndpointAddress, EndpointConfig>>,
    /// The timeout from the request's last byte to the response headers, including queueing and
    /// retries. If it is not set, a gRPC call with a longer deadline waits until that deadline.
    #[schemars(with = "NonZeroDuration", extend("default" = "60s"))]
    pub timeout: Option<NonZeroDuration>,
    /// The timeout for establishing one connection, including its TLS handshake.
    pub connect_timeout: NonZeroDuration,
    /// The timeout for inactivity in a response body, an event stream or a WebSocket.
    pub idle_timeout: NonZeroDuration,
    /// The limit on concurrent requests: "adaptive", or a fixed number that includes open streams
    /// and tunnels.
    pub concurrency: ConcurrencyLimit,
    /// Count the requests that admission control would reject, but do not reject them.
    pub observe: bool,
    /// The HTTP version. "auto" is HTTP/2 for gRPC and HTTP/1.1 for all other requests.
    pub protocol: Protocol,
    /// Enables and configures TLS to the endpoints.
    pub tls: Option<SpannedValue<UpstreamTlsConfig>>,
    /// The interval between DNS lookups of each name.
    pub dns_refresh: NonZeroDuration,
    /// The load balancing algorithm.
    pub balance: Balance,
    /// Select the endpoint by a consistent hash of a request key, instead of by `balance`.
    pub shard: Option<ScalarOrTable<RequestKey, ShardConfig>>,
    /// The time that a new or recovered endpoint takes to reach its full weight.
    pub slow_start: ConfigDuration,
    /// The maximum percentage of endpoints that outlier detection may eject for errors or latency.
    pub max_ejected: Ratio,
    /// Enables and configures active health checks.
    pub health: Option<HealthCheckConfig>,
    /// The names of the rate limits on the requests that reach this upstream.
    pub limits: SpannedValue<OneOrMany<ResourceName>>,
    /// The request rate that one instance can serve from this gateway. By default it is measured
    /// during an overload.
    pub capacity: Option<Rate>,
    /// The highest expected request rate, for `seawall check`.
    pub peak: Option<Rate>,
    /// The dependency node that the endpoints read from, as `host:port`.
    pub replica: Option<SpannedValue<String>>,
    /// Retries of failed requests.
    pub retry: RetryConfig,
    /// The circuit breaker settings of the routes to this upstream.
    pub breaker: BreakerConfig,
}

impl UpstreamConfig {
    /// Returns `timeout`, or its default.
    pub fn get_timeout(&self) -> std::time::Duration {
        self.timeout.as_ref().map_or(std::time::Duration::from_mins(1), |timeout| timeout.0)
    }
}

impl Default for UpstreamConfig {
    fn default() -> Self {
        let balancer_defaults = seawall_policy::balance::BalancerOptions::default();
        Self {
            endpoints: OneOrMany::default(),
            timeout: None,
            connect_timeout: parse_literal("5s"),
            idle_timeout: parse_literal("5m"),
            concurrency: parse_literal("adaptive"),
            observe: false,
            protocol: Protocol::Auto,
            tls: None,
            dns_refresh: parse_literal("1s"),
            balance: Balance::LeastLoad,
            shard: None,
            slow_start: ConfigDuration(balancer_defaults.slow_start),
            max_ejected: Ratio(balancer_defaults.max_ejected_ratio),
            health: None,
            limits: SpannedValue::default(),
            capacity: None,
            peak: None,
            replica: None,
            retry: RetryConfig::default(),
            breaker: BreakerConfig::default(),
        }
    }
}

keywords!(
    /// The HTTP version of connections to an upstream.
    Protocol {
        /// HTTP/2 for gRPC requests, and HTTP/1.1 for all others.
        Auto = "auto",
        /// HTTP/1.1 for all requests.
        Http1 = "http1",
        /// HTTP/2 for all requests.
        Http2 = "http2",
    }
);

keywords!(
    /// A load balancing algorithm.
    Balance {
        /// Power of two choices: a second random endpoint is used if it is clearly less loaded.
        LeastLoad = "least-load",
        /// Weighted round robin.
        RoundRobin = "round-robin",
    }
);

/// One instance of an upstream, or a DNS name for several.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EndpointConfig {
    /// "HOST:PORT", "http://HOST", "https://HOST" or "unix:PATH".
    pub address: EndpointAddress,
    /// The zone of the endpoint, for zone-aware load balancing.
    pub zone: Option<ResourceName>,
    /// The load balancing weight, relative to the other endpoints.
    #[serde(default = "default_weight")]
    pub weight: NonZeroU16,
    /// Use this endpoint only when the others cannot take the traffic.
    #[serde(default)]
    pub standby: bool,
    /// Overrides the upstream's `replica`.
    pub replica: Option<String>,
}

fn default_weight() -> NonZeroU16 {
    NonZeroU16::MIN
}

impl From<EndpointAddress> for EndpointConfig {
    fn from(address: EndpointAddress) -> Self {
        Self { address, zone: None, weight: default_weight(), standby: false, replica: None }
    }
}

/// TLS to the endpoints. Without this table, an `https://` endpoint uses its defaults.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct UpstreamTlsConfig {
    /// A PEM file with the CA certificates to trust, instead of the system's.
    pub ca: Option<PathBuf>,
    /// A PEM file with a client certificate.
    pub cert: Option<PathBuf>,
    /// A PEM file with the client certificate's private key.
    pub key: Option<PathBuf>,
    /// The server name to send (SNI) and to verify. The default is the endpoint's host.
    pub server_name: Option<String>,
    /// Verify the endpoint's certificate.
    pub verify: bool,
}

impl Default for UpstreamTlsConfig {
    fn default() -> Self {
        Self { ca: None, cert: None, key: None, server_name: None, verify: true }
    }
}
