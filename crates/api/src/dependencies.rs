//! The status of dependencies. Nodes are identified by host and port only, because their URLs may
//! contain credentials.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::labeled_enum::labeled_enum;

/// The response of `/healthz`.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct DependencyHealth {
    /// Whether every dependency is up.
    #[serde(rename = "healthy")]
    pub is_healthy: bool,
    /// The dependencies, by name.
    pub dependencies: BTreeMap<String, DependencyStatus>,
}

/// The status of a database, a broker or another dependency.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct DependencyStatus {
    /// The protocol with which its nodes are probed.
    pub kind: DependencyKind,
    /// Whether the dependency is available.
    pub up: bool,
    /// Whether the gateway's readiness depends on it.
    #[serde(rename = "readiness")]
    pub affects_readiness: bool,
    /// The address of the primary node.
    pub primary: Option<String>,
    /// Whether two nodes report the primary role.
    #[serde(rename = "two_primaries")]
    pub is_split_brain: bool,
    /// Whether the primary confirms a commit only once a replica has it: an RPO of zero.
    #[serde(rename = "commits_wait")]
    pub is_synchronous: Option<bool>,
    /// Its nodes.
    pub nodes: Vec<NodeStatus>,
    /// Its TCP proxies.
    pub ports: Vec<ProxyStatus>,
}

/// The status of one node of a dependency.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct NodeStatus {
    /// The host and port.
    pub address: String,
    /// Whether the node responds to probes.
    pub up: bool,
    /// Whether its replication lag is low enough to serve reads.
    pub fresh: bool,
    /// The latest probe error.
    pub error: Option<String>,
    /// The latency of the latest probe, in milliseconds.
    pub latency_ms: Option<f64>,
    /// The role that the node reported.
    pub role: Option<NodeRole>,
    /// Whether a replica is replicating. Null for other roles.
    pub replicating: Option<bool>,
    /// The replication lag, in seconds.
    pub lag_seconds: Option<f64>,
    /// The direction in which the lag changes.
    pub lag_trend: Option<LagTrend>,
    /// The number of under-replicated Kafka partitions.
    pub under_replicated: Option<u32>,
    /// The number of open proxied sessions.
    pub sessions: u64,
}

/// The status of a dependency's TCP proxy.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct ProxyStatus {
    /// `primary` or `replicas`.
    pub name: String,
    /// The number of open sessions.
    pub sessions: usize,
    /// The maximum number of open sessions.
    pub max_connections: u32,
    /// The number of queued clients.
    pub waiting: usize,
    /// Clients that were refused because the proxy was full.
    pub refused_full: u64,
    /// Clients that were refused because no node was available.
    pub refused_no_node: u64,
    /// Sessions that were closed because their node was demoted, down or lagging.
    pub evicted: u64,
}

labeled_enum! {
    /// The protocol of a dependency.
    DependencyKind {
        /// MySQL or MariaDB.
        Mysql = "mysql",
        /// PostgreSQL.
        Postgres = "postgres",
        /// Redis.
        Redis = "redis",
        /// Kafka.
        Kafka = "kafka",
        /// HTTP or HTTPS.
        Http = "http",
        /// A plain TCP connection.
        Tcp = "tcp",
    }
}

labeled_enum! {
    /// The replication role of a node.
    NodeRole {
        /// Accepts writes.
        Primary = "primary",
        /// Replicates from the primary.
        Replica = "replica",
        /// One of several equivalent nodes.
        Peer = "peer",
    }
}

labeled_enum! {
    /// The direction in which a replica's lag changes.
    LagTrend {
        /// The lag increases.
        Growing = "growing",
        /// The lag is constant.
        Steady = "steady",
        /// The lag decreases.
        Shrinking = "shrinking",
    }
}
