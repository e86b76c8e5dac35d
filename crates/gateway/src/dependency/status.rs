//! A dependency's status, for `/healthz` and the metrics. It identifies nodes by host and port
//! only, because their URLs may contain credentials.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use seawall_api::{self as api, DependencyKind, DependencyStatus, NodeRole, NodeStatus};
use seawall_policy::dependency::{self as policy, LagTrend, Role};

use super::{Dependency, Node};
use crate::config::dependency::NodeProtocol;

impl Dependency {
    pub(crate) fn get_status(&self) -> DependencyStatus {
        let node_set = self.state.node_set.borrow();
        let primary = node_set.nodes().iter().find(|node| Some(&node.key) == node_set.primary());
        DependencyStatus {
            kind: match self.kind {
                NodeProtocol::Mysql => DependencyKind::Mysql,
                NodeProtocol::Postgres => DependencyKind::Postgres,
                NodeProtocol::Redis => DependencyKind::Redis,
                NodeProtocol::Kafka => DependencyKind::Kafka,
                NodeProtocol::Http => DependencyKind::Http,
                NodeProtocol::Tcp => DependencyKind::Tcp,
            },
            up: node_set.is_up(),
            affects_readiness: self.settings.readiness,
            primary: primary.map(|node| node.key.to_string()),
            is_split_brain: node_set.is_split_brain(),
            is_synchronous: primary.and_then(|node| node.last_probe()?.is_synchronous),
            nodes: node_set.nodes().iter().map(build_node_status).collect(),
            ports: self
                .list_enabled_proxies()
                .map(|(settings, proxy)| proxy.get_status(settings))
                .collect(),
        }
    }
}

fn build_node_status(node: &policy::Node<Arc<Node>>) -> NodeStatus {
    let reading = node.last_probe();
    NodeStatus {
        address: node.key.to_string(),
        up: !node.is_down(),
        fresh: node.key.is_fresh(),
        error: node.last_error().map(String::from),
        latency_ms: reading.map(|_| node.key.latency.lock().as_micros() as f64 / 1e3),
        role: reading.map(|reading| match reading.role {
            Role::Primary => NodeRole::Primary,
            Role::Replica => NodeRole::Replica,
            Role::Peer => NodeRole::Peer,
        }),
        replicating: reading
            .filter(|reading| reading.role == Role::Replica)
            .map(|reading| reading.is_replicating),
        lag_seconds: reading
            .and_then(|reading| reading.lag)
            .map(|lag| lag.as_millis() as f64 / 1e3),
        lag_trend: node.trend().map(|trend| match trend {
            LagTrend::Growing => api::LagTrend::Growing,
            LagTrend::Steady => api::LagTrend::Steady,
            LagTrend::Shrinking => api::LagTrend::Shrinking,
        }),
        under_replicated: reading.and_then(|reading| reading.under_replicated),
        sessions: node.key.open_sessions.load(Relaxed),
    }
}
