//! Settings of dependencies: the databases, brokers and other services that upstreams use.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroU32;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::Deserialize;
use url::Url;

use super::{
    ConfigDuration, ListenAddress, NonZeroDuration, OneOrMany, ResourceName, ScalarOrTable,
    SpannedValue, keywords, parse_literal, text_value,
};

/// The default connection limit of Redis, which exceeds that of any SQL server.
const DEFAULT_MAX_CONNECTIONS: NonZeroU32 = NonZeroU32::new(10_000).unwrap();

/// A database, a broker or another service that upstreams depend on.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DependencyConfig {
    /// The URL of each node. The scheme selects the probe's protocol.
    pub nodes: SpannedValue<OneOrMany<NodeUrl>>,
    /// The interval at which each node is probed.
    pub every: NonZeroDuration,
    /// The timeout of one probe, including the connection.
    pub timeout: NonZeroDuration,
    /// The maximum replication lag. A replica that exceeds it receives no reads.
    pub max_lag: NonZeroDuration,
    /// Which node must be up for the dependency to be up. The default is "primary" if there is a
    /// `primary` port, otherwise "any".
    pub up_when: Option<UpWhen>,
    /// Fail this gateway's readiness probe while the dependency is down.
    pub readiness: bool,
    /// The nodes in each zone, as `host:port`, for `seawall check`.
    pub zones: BTreeMap<ResourceName, OneOrMany<String>>,
    /// A TCP proxy to the current primary.
    pub primary: Option<SpannedValue<ScalarOrTable<ListenAddress, TcpProxyConfig>>>,
    /// A TCP proxy that balances across the replicas within `max_lag`, or uses the primary if there
    /// are none.
    pub replicas: Option<SpannedValue<ScalarOrTable<ListenAddress, TcpProxyConfig>>>,
}

impl Default for DependencyConfig {
    fn default() -> Self {
        Self {
            nodes: SpannedValue::default(),
            every: parse_literal("1s"),
            timeout: parse_literal("1s"),
            max_lag: parse_literal("30s"),
            up_when: None,
            readiness: false,
            zones: BTreeMap::new(),
            primary: None,
            replicas: None,
        }
    }
}

keywords!(
    /// The condition under which a dependency counts as up.
    UpWhen {
        /// Its primary is up.
        Primary = "primary",
        /// At least one of its nodes is up.
        Any = "any",
    }
);

/// A TCP proxy to the nodes of a dependency.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TcpProxyConfig {
    /// The address to listen on.
    pub listen: ListenAddress,
    /// The maximum number of concurrent connections.
    #[serde(default = "default_max_connections")]
    pub max_connections: NonZeroU32,
    /// The maximum time that a client waits for a connection permit and an available node.
    #[serde(default = "default_wait")]
    pub wait: ConfigDuration,
}

fn default_max_connections() -> NonZeroU32 {
    DEFAULT_MAX_CONNECTIONS
}

fn default_wait() -> ConfigDuration {
    parse_literal("2s")
}

impl From<ListenAddress> for TcpProxyConfig {
    fn from(listen: ListenAddress) -> Self {
        Self { listen, max_connections: DEFAULT_MAX_CONNECTIONS, wait: default_wait() }
    }
}

/// The protocol with which a node is probed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum NodeProtocol {
    /// MySQL or MariaDB.
    Mysql,
    /// PostgreSQL.
    Postgres,
    /// Redis, with or without TLS.
    Redis,
    /// Kafka.
    Kafka,
    /// HTTP or HTTPS.
    Http,
    /// A plain TCP connection.
    Tcp,
}

/// The address and credentials of a node. `Display` and `Debug` show only its host and port.
#[derive(Clone)]
pub struct NodeUrl {
    /// The protocol that the URL's scheme selects.
    pub protocol: NodeProtocol,
    /// The host in lower case. An IPv6 address has no brackets.
    pub host: String,
    /// The URL's port, or the protocol's default.
    pub port: u16,
    /// The complete URL. It may contain a password, so it must never be logged.
    pub secret_url: Url,
}

impl FromStr for NodeUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const EXPECTED: &str = r#"expected a URL such as "postgres://user:password@db:5432/shop", with any / ? # or @ in the password percent-encoded"#;
        let url = Url::parse(text).or(Err(EXPECTED))?;
        // Otherwise part of a password could be parsed as the host, and displayed.
        if url[url::Position::BeforePath..].contains('@') {
            return Err(EXPECTED.into());
        }
        let (kind, default_port) = match url.scheme() {
            "mysql" | "mariadb" => (NodeProtocol::Mysql, Some(3306)),
            "postgres" | "postgresql" => (NodeProtocol::Postgres, Some(5432)),
            "redis" | "rediss" => (NodeProtocol::Redis, Some(6379)),
            "kafka" => (NodeProtocol::Kafka, Some(9092)),
            "http" | "https" => (NodeProtocol::Http, url.port_or_known_default()),
            "tcp" => (NodeProtocol::Tcp, None),
            _ => return Err("the scheme must be mysql, postgres, redis, kafka, http or tcp".into()),
        };
        let has_credentials = !url.username().is_empty() || url.password().is_some();
        if has_credentials
            && matches!(kind, NodeProtocol::Kafka | NodeProtocol::Http | NodeProtocol::Tcp)
        {
            return Err("this probe does not log in: remove the user and the password".into());
        }
        let host = url.host_str().ok_or(EXPECTED)?.trim_matches(['[', ']']).to_ascii_lowercase();
        let port = url.port().or(default_port).filter(|&port| port != 0);
        let port = port.ok_or("expected a port from 1 to 65535 after the host")?;
        Ok(Self { protocol: kind, host, port, secret_url: url })
    }
}

impl fmt::Display for NodeUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port, .. } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

impl fmt::Debug for NodeUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

text_value!(NodeUrl);
