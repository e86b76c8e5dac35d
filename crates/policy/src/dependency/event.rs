//! The events that the monitoring of a dependency reports.

use std::fmt;
use std::time::Duration;

/// A state change of a dependency. `K` identifies a node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NodeSetEvent<K> {
    /// The dependency is available again.
    Up,
    /// The dependency is unavailable.
    Down,
    /// The node responds again.
    NodeUp(K),
    /// The node failed consecutive probes, with this error.
    NodeDown(K, String),
    /// The node became the primary.
    PrimaryChanged(K),
    /// No node is the primary.
    NoPrimary,
    /// These nodes each claim to be the primary.
    SplitBrain(Vec<K>),
    /// At most one node claims to be the primary again.
    SplitBrainResolved,
    /// The replica stopped replicating.
    ReplicationStopped(K),
    /// The replica is replicating again.
    ReplicationResumed(K),
    /// The replica has this lag, which exceeds the limit.
    ReplicaLagging(K, Duration),
    /// The replica's lag is within the limit again.
    ReplicaCaughtUp(K),
    /// Commits on the node no longer wait for a replica.
    SynchronousCommitLost(K),
}

impl<K> NodeSetEvent<K> {
    /// The event name in metrics and logs.
    pub fn label(&self) -> &'static str {
        match self {
            Self::Up => "up",
            Self::Down => "down",
            Self::NodeUp(_) => "node_up",
            Self::NodeDown(..) => "node_down",
            Self::PrimaryChanged(_) => "primary",
            Self::NoPrimary => "no_primary",
            Self::SplitBrain(_) => "two_primaries",
            Self::SplitBrainResolved => "two_primaries_ended",
            Self::ReplicationStopped(_) => "replication_stopped",
            Self::ReplicationResumed(_) => "replication_resumed",
            Self::ReplicaLagging(..) => "replica_behind",
            Self::ReplicaCaughtUp(_) => "replica_caught_up",
            Self::SynchronousCommitLost(_) => "commits_stopped_waiting",
        }
    }

    /// Whether the event reports a fault, as opposed to a recovery.
    pub fn is_fault(&self) -> bool {
        !matches!(
            self,
            Self::Up
                | Self::NodeUp(_)
                | Self::PrimaryChanged(_)
                | Self::SplitBrainResolved
                | Self::ReplicationResumed(_)
                | Self::ReplicaCaughtUp(_)
        )
    }
}

impl<K: fmt::Display> fmt::Display for NodeSetEvent<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Up => write!(f, "it is up"),
            Self::Down => write!(f, "it is down"),
            Self::NodeUp(node) => write!(f, "{node} is up"),
            Self::NodeDown(node, reason) => write!(f, "{node} is down: {reason}"),
            Self::PrimaryChanged(node) => write!(f, "{node} is the primary"),
            Self::NoPrimary => write!(f, "there is no primary"),
            Self::SplitBrain(nodes) => {
                let nodes = nodes.iter().map(K::to_string).collect::<Vec<_>>().join(" and ");
                write!(f, "{nodes} each claim to be the primary; at most one gets writes")
            }
            Self::SplitBrainResolved => {
                write!(f, "multiple nodes no longer claim to be the primary")
            }
            Self::ReplicationStopped(node) => write!(f, "{node} is not replicating"),
            Self::ReplicationResumed(node) => write!(f, "{node} is replicating again"),
            Self::ReplicaLagging(node, lag) => {
                write!(f, "{node} lags by {lag:.1?}, and gets no reads")
            }
            Self::ReplicaCaughtUp(node) => write!(f, "{node} has caught up"),
            Self::SynchronousCommitLost(node) => {
                write!(
                    f,
                    "commits on {node} no longer wait for a replica: a failover can lose them"
                )
            }
        }
    }
}
