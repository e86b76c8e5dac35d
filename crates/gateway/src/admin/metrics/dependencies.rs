//! Metrics of dependencies, their nodes and their TCP proxies.

use seawall_api::{DependencyStatus, NodeRole, NodeStatus};

use super::{Gauge, MetricsEncoder};
use crate::admin::health;
use crate::runtime_config::RuntimeConfig;

const DEPENDENCY_GAUGES: [Gauge<DependencyStatus>; 2] = [
    Gauge {
        name: "dependency_up",
        help: "Whether a dependency is available.",
        get_value: |status| Some(status.up.into()),
    },
    Gauge {
        name: "dependency_commits_wait",
        help: "Whether commits wait for a replica.",
        get_value: |status| status.is_synchronous.map(f64::from),
    },
];

const NODE_GAUGES: [Gauge<NodeStatus>; 5] = [
    Gauge {
        name: "node_up",
        help: "Whether a node responds to probes.",
        get_value: |node| Some(node.up.into()),
    },
    Gauge {
        name: "node_primary",
        help: "Whether a node reports the primary role.",
        get_value: |node| Some((node.role? == NodeRole::Primary).into()),
    },
    Gauge {
        name: "node_latency_seconds",
        help: "Latency of a node's latest probe.",
        get_value: |node| Some(node.latency_ms? / 1e3),
    },
    Gauge {
        name: "node_replicating",
        help: "Whether a replica is replicating from its primary.",
        get_value: |node| node.replicating.map(f64::from),
    },
    Gauge {
        name: "node_lag_seconds",
        help: "Replication lag of a replica.",
        get_value: |node| node.lag_seconds,
    },
];

impl MetricsEncoder {
    pub(super) fn write_dependency_metrics(&mut self, runtime_config: &RuntimeConfig) {
        let statuses = health::collect_dependency_statuses(runtime_config);
        for Gauge { name, help, get_value } in DEPENDENCY_GAUGES {
            self.start_family(name, "gauge", help);
            for (dependency, status) in &statuses {
                if let Some(value) = get_value(status) {
                    self.write_sample(&[("dependency", dependency)], value);
                }
            }
        }
        for Gauge { name, help, get_value } in NODE_GAUGES {
            self.start_family(name, "gauge", help);
            for (dependency, status) in &statuses {
                for node in &status.nodes {
                    if let Some(value) = get_value(node) {
                        self.write_sample(
                            &[("dependency", dependency), ("node", &node.address)],
                            value,
                        );
                    }
                }
            }
        }
        self.start_family("port_sessions", "gauge", "Open sessions on a TCP port.");
        for (dependency, status) in &statuses {
            for port in &status.ports {
                self.write_sample(
                    &[("dependency", dependency), ("port", &port.name)],
                    port.sessions,
                );
            }
        }
        let help = "Client connections to a TCP port that Seawall closed.";
        self.start_family("port_closed_total", "counter", help);
        for (dependency, status) in &statuses {
            for port in &status.ports {
                for (reason, count) in [
                    ("full", port.refused_full),
                    ("no_node", port.refused_no_node),
                    ("evicted", port.evicted),
                ] {
                    self.write_sample(
                        &[("dependency", dependency), ("port", &port.name), ("reason", reason)],
                        count,
                    );
                }
            }
        }
    }
}
